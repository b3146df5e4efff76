//! Debezium's Avro names its logical types in Kafka Connect's way. From those comes the schema
//! that the same event would carry as JSON.

use std::collections::HashMap;

use serde_json::{Value, json};

fn short_name(name: &Value) -> &str {
    name.as_str().and_then(|it| it.rsplit('.').next()).unwrap_or_default()
}

/// Whether it is of change events, or of their keys.
pub(super) fn is_debezium(schema: &Value) -> bool {
    matches!(short_name(&schema["connect.name"]), "Envelope" | "Key")
}

pub(super) fn envelope_schema(schema: &Value) -> Option<String> {
    let fields = schema["fields"]
        .as_array()
        .filter(|_| short_name(&schema["connect.name"]) == "Envelope")?;
    let image = fields.iter().find(|it| it["name"] == "before" || it["name"] == "after")?;
    let mut row = translated(&image["type"], &mut HashMap::new());
    row["field"] = "after".into();
    Some(json!({"fields": [row]}).to_string())
}

fn translated<'a>(avro: &'a Value, named: &mut HashMap<&'a str, Value>) -> Value {
    if let Some(choices) = avro.as_array() {
        return choices
            .iter()
            .find(|it| *it != "null")
            .map_or(json!({}), |it| translated(it, named));
    }
    if avro.is_string() {
        return named.get(short_name(avro)).cloned().unwrap_or(json!({"type": avro}));
    }
    let mut connect = match avro["fields"].as_array() {
        Some(fields) => {
            let field = |it: &'a Value| {
                let mut field = translated(&it["type"], named);
                field["field"] = it["name"].clone();
                field
            };
            json!({"type": "struct", "fields": fields.iter().map(field).collect::<Value>()})
        }
        None if avro["type"] == "array" => {
            json!({"type": "array", "items": translated(&avro["items"], named)})
        }
        None => json!({"type": avro["type"]}),
    };
    for (key, from) in [("name", "connect.name"), ("parameters", "connect.parameters")] {
        avro.get(from).inspect(|it| connect[key] = (*it).clone());
    }
    // Only Debezium's own small types are used twice. Others could double at each level.
    if short_name(&avro["connect.name"]) == "VariableScaleDecimal" {
        named.insert(short_name(&avro["name"]), json!({"name": connect["name"]}));
    }
    connect
}
