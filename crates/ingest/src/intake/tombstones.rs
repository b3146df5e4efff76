//! Deletes whose key is in a message's key, and not in its value.

use penstock_project::{Table, hidden};
use penstock_wire::Message;
use serde_json::{Value, json};

/// The value to read in the message's place, if there is one.
pub(super) fn rewritten(table: &Table, message: &Message) -> Option<Vec<u8>> {
    let key = message.key.filter(|_| table.is_keyed() && message.fault.is_none())?;
    if table.is_debezium() {
        // Its tombstones follow a delete, and only serve compaction.
        let fields = message.value.trim_ascii_start().strip_prefix(b"{")?;
        memchr::memmem::find(fields, br#""d""#)?;
        let key = serde_json::from_slice::<&serde_json::value::RawValue>(key)
            .ok()?
            .get()
            .replace('\n', " ");
        return Some([br#"{"key":"#, key.as_bytes(), b",", fields].concat());
    }
    if !message.value.is_empty() {
        return None;
    }
    let mut record = match (serde_json::from_slice(key), &table.key[..]) {
        (Ok(Value::Object(mut fields)), _) => {
            match fields.contains_key("schema").then(|| fields.remove("payload")).flatten() {
                Some(payload @ Value::Object(_)) => payload,
                _ => Value::Object(fields),
            }
        }
        (_, &[at]) if table.columns[at].metadata.is_some() => json!({}),
        (Ok(text @ Value::String(_)), &[at]) => json!({&table.columns[at].member.name: text}),
        (_, &[at]) => json!({&table.columns[at].member.name: String::from_utf8_lossy(key)}),
        _ => json!({"key": String::from_utf8_lossy(key)}),
    };
    record[hidden::OPERATION] = "delete".into();
    Some(record.to_string().into())
}
