//! Avro becomes JSON, by the schema that it was written with. From there it is read, kept and
//! replayed as JSON is, and fields match columns by name across versions of a schema.

mod connect;
mod container;
mod datum;

use std::collections::HashMap;

use apache_avro::schema::{InnerDecimalSchema, Name, ResolvedSchema, UuidSchema};
use apache_avro::validator::{self, EnumSymbolNameValidator, RecordFieldNameValidator};
use apache_avro::{AvroResult, Schema};
use penstock_project::{ColumnType, Member};
use serde_json::Value;

use crate::infer::is_reserved;

pub(crate) use container::{Container, MAGIC};
pub use datum::HEX_MARK;
pub(crate) use datum::unhex;

/// A schema, ready to read records with.
pub struct AvroSchema {
    root: Kind,
    /// The fields of each record type. They are apart, as a type may contain itself.
    records: Vec<Vec<Field>>,
    /// Its bytes are always marked, as Debezium's text for bytes is base64.
    is_debezium: bool,
    /// For a change event, it goes into each record as `schema`.
    connect_schema: Option<String>,
}

struct Field {
    name: String,
    /// `"name":`
    key: Vec<u8>,
    kind: Kind,
}

/// `None` for bytes that come after their length.
type Size = Option<usize>;

enum Kind {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes(Size),
    Text,
    Array(Box<Kind>),
    Map(Box<Kind>),
    Union(Vec<Kind>),
    Record(usize),
    Enum(Vec<String>),
    Decimal { size: Size, precision: usize, scale: usize },
    BigDecimal,
    Uuid(Size),
    Date,
    Time { per_second: i64 },
    Timestamp { per_second: i64, is_local: bool },
    Duration,
}

struct Compiler<'a> {
    named: &'a HashMap<Name, &'a Schema>,
    positions: HashMap<&'a Name, usize>,
    records: Vec<Vec<Field>>,
}

/// Older writers check neither names nor defaults, and reading needs neither.
struct AnyName;

impl RecordFieldNameValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

impl EnumSymbolNameValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

/// Debezium's times are left as numbers, to be read as its JSON's are.
fn prepared(schema: &str, is_debezium: bool) -> String {
    let Ok(mut json) = serde_json::from_str::<Value>(schema) else { return schema.into() };
    let mut open = vec![&mut json];
    while let Some(value) = open.pop() {
        match value {
            Value::Object(fields) => {
                fields.remove("default");
                if is_debezium && fields.get("logicalType").is_some_and(|it| it != "decimal") {
                    fields.remove("logicalType");
                }
                open.extend(fields.values_mut());
            }
            Value::Array(items) => open.extend(items),
            _ => {}
        }
    }
    json.to_string()
}

impl AvroSchema {
    /// `references` are the schemas whose types it names, each after those that it names in turn.
    pub fn parse(text: &str, references: &[String]) -> Result<Self, String> {
        let invalid = |why: apache_avro::Error| format!("the Avro schema cannot be read: {why}");
        // They can be set only once, and are the same every time.
        let _ = validator::set_record_field_name_validator(Box::new(AnyName));
        let _ = validator::set_enum_symbol_name_validator(Box::new(AnyName));
        let json = serde_json::from_str(text).unwrap_or_default();
        let (is_debezium, connect_schema) =
            (connect::is_debezium(&json), connect::envelope_schema(&json));
        let references = references.iter().map(|it| prepared(it, is_debezium));
        let (root, others) = Schema::parse_str_with_list(&prepared(text, is_debezium), references)
            .map_err(invalid)?;
        let all = ResolvedSchema::new_with_schemata(others.iter().chain([&root]).collect());
        let all = all.map_err(invalid)?;
        let mut compiler =
            Compiler { named: all.get_names(), positions: HashMap::new(), records: Vec::new() };
        Ok(AvroSchema {
            root: compiler.kind(&root)?,
            records: compiler.records,
            is_debezium,
            connect_schema,
        })
    }

    /// The columns that hold its records.
    pub(crate) fn members(&self) -> Vec<Member> {
        match self.column_type(&self.root, &mut Vec::new()) {
            ColumnType::Struct(members) => members,
            _ => Vec::new(),
        }
    }

    /// `within` are the record types around it.
    fn column_type(&self, kind: &Kind, within: &mut Vec<usize>) -> ColumnType {
        const MAX_NESTED_STRUCTS: usize = 4;
        match kind {
            Kind::Boolean => ColumnType::Boolean,
            Kind::Int => ColumnType::Int,
            Kind::Long => ColumnType::BigInt,
            Kind::Float => ColumnType::Real,
            Kind::Double => ColumnType::Double,
            Kind::Bytes(_) => ColumnType::Binary,
            Kind::Date => ColumnType::Date,
            Kind::Timestamp { .. } => ColumnType::Timestamp,
            &Kind::Decimal { precision: precision @ ..=38, scale, .. } => {
                ColumnType::Decimal { precision: precision as u8, scale: scale as u8 }
            }
            Kind::Array(element) => ColumnType::Array(self.column_type(element, within).into()),
            Kind::Union(kinds) => {
                match kinds.iter().filter(|it| !matches!(it, Kind::Null)).collect::<Vec<_>>()[..] {
                    [only] => self.column_type(only, within),
                    _ => ColumnType::Json,
                }
            }
            Kind::Record(at)
                if !within.contains(at)
                    && within.len() <= MAX_NESTED_STRUCTS
                    && !self.records[*at].is_empty() =>
            {
                within.push(*at);
                let mut members: Vec<Member> = Vec::new();
                for Field { name, kind, .. } in
                    self.records[*at].iter().filter(|it| !is_reserved(&it.name))
                {
                    // Of names that differ only in case, the first gets the column and the rest `_extra`.
                    match members.iter_mut().find(|it| it.name.eq_ignore_ascii_case(name)) {
                        Some(first) => {
                            let spelled = self.records[*at]
                                .iter()
                                .find(|it| it.name.eq_ignore_ascii_case(name));
                            (first.name, first.quoted) =
                                (spelled.map_or(name, |it| &it.name).clone(), true);
                        }
                        None => {
                            members.push(Member::for_field(name, self.column_type(kind, within)))
                        }
                    }
                }
                within.pop();
                ColumnType::Struct(members)
            }
            Kind::Record(_) | Kind::Map(_) | Kind::Duration => ColumnType::Json,
            _ => ColumnType::Text,
        }
    }
}

impl<'a> Compiler<'a> {
    fn kind(&mut self, schema: &'a Schema) -> Result<Kind, String> {
        let timestamp = |per_second, is_local| Kind::Timestamp { per_second, is_local };
        Ok(match schema {
            Schema::Null => Kind::Null,
            Schema::Boolean => Kind::Boolean,
            Schema::Int => Kind::Int,
            Schema::Long => Kind::Long,
            Schema::Float => Kind::Float,
            Schema::Double => Kind::Double,
            Schema::Bytes => Kind::Bytes(None),
            Schema::Fixed(fixed) => Kind::Bytes(Some(fixed.size)),
            Schema::String | Schema::Uuid(UuidSchema::String) => Kind::Text,
            Schema::Uuid(UuidSchema::Bytes) => Kind::Uuid(None),
            Schema::Uuid(UuidSchema::Fixed(fixed)) => Kind::Uuid(Some(fixed.size)),
            Schema::Array(array) => Kind::Array(self.kind(&array.items)?.into()),
            Schema::Map(map) => Kind::Map(self.kind(&map.types)?.into()),
            Schema::Union(union) => Kind::Union(
                union.variants().iter().map(|it| self.kind(it)).collect::<Result<_, _>>()?,
            ),
            Schema::Enum(choice) => Kind::Enum(choice.symbols.clone()),
            Schema::Decimal(decimal) => Kind::Decimal {
                size: match &decimal.inner {
                    InnerDecimalSchema::Bytes => None,
                    InnerDecimalSchema::Fixed(fixed) => Some(fixed.size),
                },
                precision: decimal.precision.get(),
                scale: decimal.scale,
            },
            Schema::BigDecimal => Kind::BigDecimal,
            Schema::Date => Kind::Date,
            Schema::TimeMillis => Kind::Time { per_second: 1_000 },
            Schema::TimeMicros => Kind::Time { per_second: 1_000_000 },
            Schema::TimestampMillis => timestamp(1_000, false),
            Schema::TimestampMicros => timestamp(1_000_000, false),
            Schema::TimestampNanos => timestamp(1_000_000_000, false),
            Schema::LocalTimestampMillis => timestamp(1_000, true),
            Schema::LocalTimestampMicros => timestamp(1_000_000, true),
            Schema::LocalTimestampNanos => timestamp(1_000_000_000, true),
            Schema::Duration(_) => Kind::Duration,
            Schema::Ref { name } => {
                let unknown = || format!("the Avro schema names an unknown type `{name}`");
                self.kind(self.named.get(name).ok_or_else(unknown)?)?
            }
            Schema::Record(record) => {
                let next = self.records.len();
                let at = *self.positions.entry(&record.name).or_insert(next);
                if at == next {
                    self.records.push(Vec::new());
                    for field in &record.fields {
                        let key = format!("{}:", serde_json::json!(field.name)).into_bytes();
                        let kind = self.kind(&field.schema)?;
                        self.records[at].push(Field { name: field.name.clone(), key, kind });
                    }
                }
                Kind::Record(at)
            }
        })
    }
}
