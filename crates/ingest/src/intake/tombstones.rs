//! Deletes whose key is in a message's key, and not in its value.

use std::collections::BTreeMap;

use penstock_decode::HEX_MARK;
use penstock_project::{ColumnType, Table, hidden};
use penstock_wire::Message;
use serde_json::json;
use serde_json::value::RawValue;

/// The value to read in the message's place, if there is one.
pub(super) fn rewritten(table: &Table, message: &Message) -> Option<Vec<u8>> {
    let key = message.key.filter(|_| table.is_keyed() && message.fault.is_none())?;
    if table.is_debezium() {
        // Its tombstones follow a delete, and only serve compaction.
        let fields = message.value.trim_ascii_start().strip_prefix(b"{")?;
        memchr::memmem::find(fields, br#""d""#)?;
        return Some(
            [format!(r#"{{"key":{{{}}},"#, key_fields(table, key).join(",")).as_bytes(), fields]
                .concat(),
        );
    }
    let mut fields = message.value.is_empty().then(|| key_fields(table, key))?;
    fields.push(format!(r#""{}":"delete""#, hidden::OPERATION));
    Some(format!("{{{}}}", fields.join(",")).into())
}

/// Each as `"name":value`. A key that no column can be told for is kept for its reject to show.
fn key_fields(table: &Table, key: &[u8]) -> Vec<String> {
    let field = |name: &str, value: &str| format!("{}:{}", json!(name), value.replace('\n', " "));
    let only = (table.key.len() == 1).then(|| &table.columns[table.key[0]]);
    if only.is_some_and(|it| it.metadata.is_some()) {
        return Vec::new();
    }
    let (mut key, mut is_json) = (key, key.starts_with(b"\""));
    while let Ok(fields) = serde_json::from_slice::<BTreeMap<String, &RawValue>>(key) {
        match fields.get("payload").filter(|_| !is_json && fields.contains_key("schema")) {
            Some(payload) => (key, is_json) = (payload.get().as_bytes(), true),
            None => return fields.iter().map(|(name, value)| field(name, value.get())).collect(),
        }
    }
    let as_hex = || json!(format!("{HEX_MARK}{}", hex::encode(key))).to_string();
    vec![match (only.map(|it| &it.member), str::from_utf8(key)) {
        (Some(column), Ok(text)) if is_json && serde_json::from_str::<&RawValue>(text).is_ok() => {
            field(&column.name, text)
        }
        (Some(column), _) if column.kind == ColumnType::Binary => field(&column.name, &as_hex()),
        (Some(column), Ok(text)) => field(&column.name, &json!(text).to_string()),
        (_, text) => {
            field("message key", &text.map_or_else(|_| as_hex(), |it| json!(it).to_string()))
        }
    }]
}
