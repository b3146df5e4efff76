use std::collections::BTreeMap;

use arrow::datatypes::{DataType, SchemaRef};

/// What a table's Delta metadata says.
#[derive(Clone, Debug, PartialEq)]
pub struct TableSpec {
    /// Every field is nullable: constraints apply on the way in, so changing one rewrites nothing.
    pub schema: SchemaRef,
    pub time: Option<String>,
    /// The columns that a keyed table's snapshot is sorted by.
    pub key: Vec<String>,
    pub description: Option<String>,
    pub comments: BTreeMap<String, String>,
}

impl TableSpec {
    pub fn new(schema: SchemaRef, time: Option<&str>) -> Self {
        let time = time.map(str::to_owned);
        TableSpec { schema, time, key: Vec::new(), description: None, comments: BTreeMap::new() }
    }

    pub fn time_position(&self) -> Option<usize> {
        self.schema.index_of(self.time.as_ref()?).ok()
    }
}

/// A stored type as SQL spells it.
pub fn type_name(data_type: &DataType) -> String {
    let name = match data_type {
        DataType::Int8 => "TINYINT",
        DataType::Int16 => "SMALLINT",
        DataType::Int32 => "INT",
        DataType::Int64 => "BIGINT",
        DataType::Float32 => "REAL",
        DataType::Float64 => "DOUBLE",
        DataType::Utf8 | DataType::Utf8View => "TEXT",
        DataType::Date32 => "DATE",
        DataType::Timestamp(..) => "TIMESTAMP",
        DataType::Decimal128(precision, scale) => &format!("DECIMAL({precision}, {scale})"),
        DataType::List(element) => &format!("ARRAY<{}>", type_name(element.data_type())),
        DataType::Struct(fields) => {
            let fields =
                fields.iter().map(|it| format!("{} {}", it.name(), type_name(it.data_type())));
            &format!("STRUCT<{}>", fields.collect::<Vec<_>>().join(", "))
        }
        other => &other.to_string().to_uppercase(),
    };
    name.into()
}
