//! What Debezium sends for a large value that an update has left as it was.

use serde_json::Value;

use super::convert::bytes;
use super::cursor_at;

const TEXT: &str = "__debezium_unavailable_value";
const AS_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";

/// In each form that it takes. `number` reads an element of the array that `value` may be.
pub(super) fn is_it(value: &[u8], number: impl FnMut(&[u8]) -> Option<f64>) -> bool {
    let could_be = matches!(value, [b'"', b'_' | b'X' | b'{', ..] | [b'[' | b'{', ..])
        || value.starts_with(b"\"avro:");
    let is_short = (TEXT.len()..128).contains(&value.len());
    could_be
        && (is_short && serde_json::from_slice(value).is_ok_and(|it| holds_text(&it))
            || spells_text(value, number))
}

fn holds_text(value: &Value) -> bool {
    match value {
        Value::String(text) => {
            text == TEXT
                || *text == format!(r#"{{"{TEXT}":"{TEXT}"}}"#)
                || bytes(text.as_bytes()).is_some_and(|it| it == TEXT.as_bytes())
        }
        Value::Array(items) => matches!(&items[..], [only] if holds_text(only) || only == AS_UUID),
        Value::Object(fields) => fields.len() == 1 && fields.contains_key(TEXT),
        _ => false,
    }
}

/// An array of numbers or times has an element for each byte.
fn spells_text(value: &[u8], mut number: impl FnMut(&[u8]) -> Option<f64>) -> bool {
    let mut cursor = cursor_at(value);
    let mut more = value[0] == b'[' && cursor.open(b']');
    let mut is_next = |byte: u8| {
        let element = more.then(|| cursor.skip_value().ok()).flatten();
        more = element.is_some() && cursor.separator(b']').unwrap_or(false);
        element.and_then(&mut number) == Some(byte.into())
    };
    TEXT.bytes().all(&mut is_next) && !more
}
