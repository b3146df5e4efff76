//! Delta's schema JSON, to and from Arrow.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, TimeUnit};
use penstock_timeline::Zone;
use serde_json::{Value, json};

use crate::{Error, Result};

type Comments = BTreeMap<String, String>;

const SIMPLE_TYPES: [(&str, DataType); 10] = [
    ("boolean", DataType::Boolean),
    ("byte", DataType::Int8),
    ("short", DataType::Int16),
    ("integer", DataType::Int32),
    ("long", DataType::Int64),
    ("float", DataType::Float32),
    ("double", DataType::Float64),
    ("string", DataType::Utf8),
    ("binary", DataType::Binary),
    ("date", DataType::Date32),
];

pub(super) fn to_json(fields: &Fields, comments: &Comments) -> Result<Value> {
    let field = |field: &Arc<Field>| {
        let (name, kind) = (field.name(), type_to_json(field.data_type())?);
        let metadata = comments.get(name).map_or(json!({}), |comment| json!({"comment": comment}));
        Ok(json!({"name": name, "type": kind, "nullable": true, "metadata": metadata}))
    };
    Ok(json!({"type": "struct", "fields": fields.iter().map(field).collect::<Result<Value>>()?}))
}

fn type_to_json(data_type: &DataType) -> Result<Value> {
    Ok(match data_type {
        DataType::Timestamp(TimeUnit::Microsecond, Some(_)) => json!("timestamp"),
        DataType::Decimal128(precision, scale) => json!(format!("decimal({precision},{scale})")),
        DataType::List(element) => {
            json!({"type": "array", "elementType": type_to_json(element.data_type())?, "containsNull": true})
        }
        DataType::Struct(fields) => to_json(fields, &Comments::new())?,
        other => match SIMPLE_TYPES.iter().find(|(_, simple)| simple == other) {
            Some((name, _)) => json!(name),
            None => return Err(Error::UnsupportedType(other.clone())),
        },
    })
}

pub(super) fn from_json(json: &Value, zone: Zone) -> Option<(Schema, Comments)> {
    let (mut fields, mut comments) = (Vec::new(), Comments::new());
    for field in json["fields"].as_array()? {
        let name = field["name"].as_str()?;
        fields.push(Field::new(name, type_from_json(&field["type"], zone)?, true));
        comments
            .extend(field["metadata"]["comment"].as_str().map(|text| (name.into(), text.into())));
    }
    Some((Schema::new(fields), comments))
}

fn type_from_json(json: &Value, zone: Zone) -> Option<DataType> {
    Some(match json.as_str().or(json["type"].as_str())? {
        "timestamp" => DataType::Timestamp(TimeUnit::Microsecond, Some(zone.to_string().into())),
        "array" => DataType::List(
            Field::new("element", type_from_json(&json["elementType"], zone)?, true).into(),
        ),
        "struct" => DataType::Struct(from_json(json, zone)?.0.fields),
        name => match name.strip_prefix("decimal(") {
            Some(digits) => {
                let (precision, scale) = digits.strip_suffix(')')?.split_once(',')?;
                DataType::Decimal128(precision.parse().ok()?, scale.parse().ok()?)
            }
            None => SIMPLE_TYPES.iter().find(|(simple, _)| *simple == name)?.1.clone(),
        },
    })
}
