use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Field, TimeUnit};
use penstock_timeline::Zone;
use serde::{Deserialize, Serialize};
use sqlparser::ast::{self, ArrayElemTypeDef, ExactNumberInfo, Ident};

use crate::{Diagnostic, Site, normalize, quote};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ColumnType {
    Boolean,
    TinyInt,
    SmallInt,
    Int,
    BigInt,
    Real,
    Double,
    Decimal { precision: u8, scale: u8 },
    Text,
    Json,
    Binary,
    Date,
    Timestamp,
    Array(Box<ColumnType>),
    Struct(Vec<Member>),
}

/// A column, or a field of a struct.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    /// A quoted name matches only input fields in the same letter case.
    pub quoted: bool,
    pub kind: ColumnType,
    /// Other names that input may have for it, such as the one that it was renamed from.
    #[serde(skip)]
    pub aliases: Vec<String>,
}

const TYPE_NAMES: [&str; 15] = [
    "BOOLEAN",
    "TINYINT",
    "SMALLINT",
    "INT",
    "BIGINT",
    "REAL",
    "DOUBLE",
    "DECIMAL",
    "TEXT",
    "JSON",
    "BINARY",
    "DATE",
    "TIMESTAMP",
    "ARRAY",
    "STRUCT",
];

impl Member {
    pub(crate) fn from_sql(
        name: &Ident,
        sql: &ast::DataType,
        site: &Site,
    ) -> Result<Self, Diagnostic> {
        let kind = ColumnType::from_sql(sql, site)?;
        Ok(Member {
            name: normalize(name),
            quoted: name.quote_style.is_some(),
            kind,
            aliases: Vec::new(),
        })
    }

    /// The member that a stored column stands for. JSON is stored as text, and comes back as that.
    pub fn of_field(field: &Field) -> Self {
        let kind = match field.data_type() {
            DataType::Boolean => ColumnType::Boolean,
            DataType::Int8 => ColumnType::TinyInt,
            DataType::Int16 => ColumnType::SmallInt,
            DataType::Int32 => ColumnType::Int,
            DataType::Int64 => ColumnType::BigInt,
            DataType::Float32 => ColumnType::Real,
            DataType::Float64 => ColumnType::Double,
            &DataType::Decimal128(precision, scale) => {
                ColumnType::Decimal { precision, scale: scale as u8 }
            }
            DataType::Binary => ColumnType::Binary,
            DataType::Date32 => ColumnType::Date,
            DataType::Timestamp(..) => ColumnType::Timestamp,
            DataType::List(element) => ColumnType::Array(Member::of_field(element).kind.into()),
            DataType::Struct(fields) => {
                ColumnType::Struct(fields.iter().map(|it| Member::of_field(it)).collect())
            }
            _ => ColumnType::Text,
        };
        Member { name: field.name().clone(), quoted: false, kind, aliases: Vec::new() }
    }

    pub fn field(&self, zone: Zone) -> Field {
        Field::new(&self.name, self.kind.arrow(zone), true)
    }

    /// The position of the member that an input field of this name belongs to.
    pub fn find(members: &[Member], field: &str) -> Option<usize> {
        let ignoring_case = |it: &Member| !it.quoted && it.name.eq_ignore_ascii_case(field);
        let exact = members.iter().position(|member| member.name == field);
        let by_alias = |it: &Member| it.aliases.iter().any(|name| name.eq_ignore_ascii_case(field));
        exact
            .or_else(|| members.iter().position(ignoring_case))
            .or_else(|| members.iter().position(by_alias))
    }

    /// A name that occurs twice. Delta Lake ignores letter case in names, so this does too.
    pub fn repeated<'a>(names: impl IntoIterator<Item = &'a str>) -> Option<usize> {
        let mut seen = std::collections::HashSet::new();
        names.into_iter().position(|name| !seen.insert(name.to_lowercase()))
    }
}

impl ColumnType {
    pub fn arrow(&self, zone: Zone) -> DataType {
        match self {
            ColumnType::Boolean => DataType::Boolean,
            ColumnType::TinyInt => DataType::Int8,
            ColumnType::SmallInt => DataType::Int16,
            ColumnType::Int => DataType::Int32,
            ColumnType::BigInt => DataType::Int64,
            ColumnType::Real => DataType::Float32,
            ColumnType::Double => DataType::Float64,
            ColumnType::Decimal { precision, scale } => {
                DataType::Decimal128(*precision, *scale as i8)
            }
            ColumnType::Text | ColumnType::Json => DataType::Utf8,
            ColumnType::Binary => DataType::Binary,
            ColumnType::Date => DataType::Date32,
            ColumnType::Timestamp => {
                DataType::Timestamp(TimeUnit::Microsecond, Some(zone.to_string().into()))
            }
            ColumnType::Array(element) => {
                DataType::List(Arc::new(Field::new("element", element.arrow(zone), true)))
            }
            ColumnType::Struct(members) => {
                DataType::Struct(members.iter().map(|member| member.field(zone)).collect())
            }
        }
    }

    pub fn is_nested(&self) -> bool {
        matches!(self, ColumnType::Array(_) | ColumnType::Struct(_))
    }

    fn from_sql(sql: &ast::DataType, site: &Site) -> Result<Self, Diagnostic> {
        use ast::DataType as Sql;
        Ok(match sql {
            Sql::Boolean | Sql::Bool => ColumnType::Boolean,
            Sql::TinyInt(_) => ColumnType::TinyInt,
            Sql::SmallInt(_) | Sql::Int2(_) => ColumnType::SmallInt,
            Sql::Int(_) | Sql::Integer(_) | Sql::Int4(_) => ColumnType::Int,
            Sql::BigInt(_) | Sql::Int8(_) | Sql::Int64 => ColumnType::BigInt,
            Sql::Real | Sql::Float4 | Sql::Float(ExactNumberInfo::None) => ColumnType::Real,
            Sql::Double(_) | Sql::DoublePrecision | Sql::Float8 | Sql::Float64 => {
                ColumnType::Double
            }
            Sql::Decimal(digits) | Sql::Numeric(digits) | Sql::Dec(digits) => {
                decimal(digits, site)?
            }
            Sql::Text | Sql::String(_) | Sql::Uuid => ColumnType::Text,
            Sql::Varchar(_) | Sql::CharacterVarying(_) | Sql::Char(_) => ColumnType::Text,
            Sql::JSON | Sql::JSONB => ColumnType::Json,
            Sql::Binary(_) | Sql::Varbinary(_) | Sql::Bytea | Sql::Blob(_) => ColumnType::Binary,
            Sql::Date => ColumnType::Date,
            Sql::Timestamp(..) | Sql::Datetime(_) => ColumnType::Timestamp,
            Sql::Array(
                ArrayElemTypeDef::AngleBracket(element)
                | ArrayElemTypeDef::SquareBracket(element, _),
            ) => ColumnType::Array(Box::new(Self::from_sql(element, site)?)),
            Sql::Struct(fields, _) if !fields.is_empty() => structure(fields, site)?,
            other => {
                let name = other.to_string();
                return Err(site
                    .error(format!("unknown type `{name}`"))
                    .suggest(&name, TYPE_NAMES));
            }
        })
    }
}

fn decimal(digits: &ExactNumberInfo, site: &Site) -> Result<ColumnType, Diagnostic> {
    let (precision, scale) = match *digits {
        ExactNumberInfo::None => (38, 10),
        ExactNumberInfo::Precision(precision) => (precision, 0),
        ExactNumberInfo::PrecisionAndScale(precision, scale) => (precision, scale),
    };
    if !(1..=DECIMAL128_MAX_PRECISION.into()).contains(&precision)
        || !(0..=precision as i64).contains(&scale)
    {
        return Err(site
            .error(format!("DECIMAL({precision}, {scale}) is out of range"))
            .help("the precision is 1 to 38, and the scale is 0 to the precision"));
    }
    Ok(ColumnType::Decimal { precision: precision as u8, scale: scale as u8 })
}

fn structure(fields: &[ast::StructField], site: &Site) -> Result<ColumnType, Diagnostic> {
    let member = |field: &ast::StructField| match &field.field_name {
        Some(name) => Member::from_sql(name, &field.field_type, &site.narrow(name.span)),
        None => Err(site.error("a STRUCT field needs a name").help("write STRUCT<name TEXT>")),
    };
    let members = fields.iter().map(member).collect::<Result<Vec<_>, _>>()?;
    match Member::repeated(members.iter().map(|member| member.name.as_str())) {
        Some(at) => Err(site.error(format!("the field `{}` is declared twice", members[at].name))),
        None => Ok(ColumnType::Struct(members)),
    }
}

impl fmt::Display for ColumnType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ColumnType::Decimal { precision, scale } => {
                write!(out, "DECIMAL({precision}, {scale})")
            }
            ColumnType::Array(element) => write!(out, "ARRAY<{element}>"),
            ColumnType::Struct(members) => {
                let members: Vec<String> =
                    members.iter().map(|it| format!("{} {}", it.sql_name(), it.kind)).collect();
                write!(out, "STRUCT<{}>", members.join(", "))
            }
            simple => out.write_str(&format!("{simple:?}").to_uppercase()),
        }
    }
}

impl Member {
    /// The member that an input field of this name calls for.
    pub fn for_field(field: &str, kind: ColumnType) -> Self {
        let quoted = quote(field) != field;
        Member {
            name: if quoted { field.into() } else { field.to_ascii_lowercase() },
            quoted,
            kind,
            aliases: Vec::new(),
        }
    }

    pub fn sql_name(&self) -> String {
        if self.quoted { Ident::with_quote('"', &self.name).to_string() } else { self.name.clone() }
    }
}
