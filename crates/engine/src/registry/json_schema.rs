//! A version as JSON Schema 2020-12: each value in its plainest form. A table takes more than
//! that, such as numbers in quotes.

use penstock_project::{ColumnType, Name};
use serde_json::{Map, Value, json};

use super::SchemaVersion;

pub(super) fn of(table: &Name, version: &SchemaVersion) -> Value {
    let (mut properties, mut required) = (Map::new(), Vec::new());
    for column in version.shape.columns.iter().filter(|it| it.generated.is_none()) {
        let mut schema = of_type(&column.member.kind, !column.not_null);
        column.comment.iter().for_each(|text| schema["description"] = json!(text));
        properties.insert(column.member.name.clone(), schema);
        required
            .extend((column.not_null && column.default.is_none()).then_some(&column.member.name));
    }
    let mut schema = json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": format!("{table}, version {}", version.version),
        "type": "object",
        "properties": properties,
        "required": required,
    });
    version.shape.comment.iter().for_each(|text| schema["description"] = json!(text));
    schema
}

fn of_type(kind: &ColumnType, is_nullable: bool) -> Value {
    let integer = |bits: u32| json!({"type": "integer", "minimum": i64::MIN >> (64 - bits), "maximum": i64::MAX >> (64 - bits)});
    let mut schema = match kind {
        ColumnType::Boolean => json!({"type": "boolean"}),
        ColumnType::TinyInt => integer(8),
        ColumnType::SmallInt => integer(16),
        ColumnType::Int => integer(32),
        ColumnType::BigInt => integer(64),
        ColumnType::Real | ColumnType::Double => json!({"type": "number"}),
        ColumnType::Decimal { precision, scale } => {
            let limit = 10f64.powi((precision - scale).into());
            json!({"type": "number", "exclusiveMinimum": -limit, "exclusiveMaximum": limit})
        }
        ColumnType::Text | ColumnType::Binary => json!({"type": "string"}),
        ColumnType::Date => json!({"type": "string", "format": "date"}),
        ColumnType::Timestamp => json!({"type": "string", "format": "date-time"}),
        ColumnType::Json if is_nullable => return json!({}),
        ColumnType::Json => return json!({"not": {"type": "null"}}),
        ColumnType::Array(element) => json!({"type": "array", "items": of_type(element, true)}),
        ColumnType::Struct(members) => {
            let properties = members.iter().map(|it| (it.name.clone(), of_type(&it.kind, true)));
            json!({"type": "object", "properties": Map::from_iter(properties)})
        }
    };
    if is_nullable {
        schema["type"] = json!([schema["type"], "null"]);
    }
    schema
}
