use std::fmt;

use arrow::datatypes::{DataType, FieldRef};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Bool,
    Int2,
    Int4,
    Int8,
    Float4,
    Float8,
    Numeric,
    Text,
    Bytea,
    Date,
    Time,
    Timestamp,
    Timestamptz,
    Interval,
    Json,
}

/// Each with its oid, its array's oid, its size, its name in `pg_type` and its name in SQL.
const SCALARS: [(Scalar, u32, u32, i16, &str, &str); 15] = [
    (Scalar::Bool, 16, 1000, 1, "bool", "boolean"),
    (Scalar::Int2, 21, 1005, 2, "int2", "smallint"),
    (Scalar::Int4, 23, 1007, 4, "int4", "integer"),
    (Scalar::Int8, 20, 1016, 8, "int8", "bigint"),
    (Scalar::Float4, 700, 1021, 4, "float4", "real"),
    (Scalar::Float8, 701, 1022, 8, "float8", "double precision"),
    (Scalar::Numeric, 1700, 1231, -1, "numeric", "numeric"),
    (Scalar::Text, 25, 1009, -1, "text", "text"),
    (Scalar::Bytea, 17, 1001, -1, "bytea", "bytea"),
    (Scalar::Date, 1082, 1182, 4, "date", "date"),
    (Scalar::Time, 1083, 1183, 8, "time", "time without time zone"),
    (Scalar::Timestamp, 1114, 1115, 8, "timestamp", "timestamp without time zone"),
    (Scalar::Timestamptz, 1184, 1185, 8, "timestamptz", "timestamp with time zone"),
    (Scalar::Interval, 1186, 1187, 16, "interval", "interval"),
    (Scalar::Json, 114, 199, -1, "json", "json"),
];

impl Scalar {
    pub fn oid(self) -> u32 {
        SCALARS[self as usize].1
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Type {
    pub scalar: Scalar,
    pub is_array: bool,
    /// A numeric's precision and scale, packed as in `atttypmod`; else -1.
    pub modifier: i32,
}

pub(super) fn element_of(kind: &DataType) -> Option<&FieldRef> {
    match kind {
        DataType::List(it) | DataType::LargeList(it) | DataType::FixedSizeList(it, _) => Some(it),
        _ => None,
    }
}

impl From<Scalar> for Type {
    fn from(scalar: Scalar) -> Self {
        Type { scalar, is_array: false, modifier: -1 }
    }
}

impl Type {
    pub fn of(kind: &DataType) -> Self {
        use DataType::*;
        if let Some(element) = element_of(kind).filter(|it| !it.data_type().is_nested()) {
            return Type { is_array: true, ..Type::of(element.data_type()) };
        }
        Type::from(match kind {
            Dictionary(_, values) => return Type::of(values),
            &Decimal128(precision, scale @ 0..) => {
                let modifier = (i32::from(precision) << 16 | i32::from(scale)) + 4;
                return Type { modifier, ..Scalar::Numeric.into() };
            }
            Boolean => Scalar::Bool,
            Int8 | Int16 | UInt8 => Scalar::Int2,
            Int32 | UInt16 => Scalar::Int4,
            Int64 | UInt32 | UInt64 => Scalar::Int8,
            Float16 | Float32 => Scalar::Float4,
            Float64 => Scalar::Float8,
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Scalar::Bytea,
            Date32 | Date64 => Scalar::Date,
            Time32(_) | Time64(_) => Scalar::Time,
            Timestamp(_, None) => Scalar::Timestamp,
            Timestamp(..) => Scalar::Timestamptz,
            Interval(_) | Duration(_) => Scalar::Interval,
            _ if kind.is_decimal() => Scalar::Numeric,
            _ if kind.is_nested() => Scalar::Json,
            _ => Scalar::Text,
        })
    }

    pub fn all() -> impl Iterator<Item = Type> {
        SCALARS.iter().flat_map(|it| [false, true].map(|is_array| Type { is_array, ..it.0.into() }))
    }

    pub fn with_oid(oid: u32) -> Option<Self> {
        Type::all().find(|it| it.oid() == oid)
    }

    pub fn oid(self) -> u32 {
        if self.is_array { SCALARS[self.scalar as usize].2 } else { self.scalar.oid() }
    }

    /// -1 if it varies.
    pub fn size(self) -> i16 {
        if self.is_array { -1 } else { SCALARS[self.scalar as usize].3 }
    }

    pub fn catalog_name(self) -> String {
        format!("{}{}", if self.is_array { "_" } else { "" }, SCALARS[self.scalar as usize].4)
    }

    pub fn precision_and_scale(self) -> Option<(i32, i32)> {
        (self.modifier >= 4).then_some(((self.modifier - 4) >> 16, (self.modifier - 4) & 0xffff))
    }
}

/// As `format_type` gives it.
impl fmt::Display for Type {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(SCALARS[self.scalar as usize].5)?;
        if let Some((precision, scale)) = self.precision_and_scale() {
            write!(out, "({precision},{scale})")?;
        }
        out.write_str(if self.is_array { "[]" } else { "" })
    }
}
