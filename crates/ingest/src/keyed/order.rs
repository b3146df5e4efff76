//! Which of two changes to a key is the newer.

use anyhow::Result;
use arrow::array::{Array, AsArray, RecordBatch, StringArray};
use arrow::buffer::ScalarBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use penstock_decode::LogPosition;
use penstock_store::instants;
use penstock_timeline::{NULL_TIME, Zone};
use serde_json::Value;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rank<'a> {
    /// Arrival decides.
    Unknown,
    Version(i64),
    Position(&'a str),
}

impl<'a> Rank<'a> {
    /// Among equals, the later arrival wins.
    pub fn is_before(self, held: Rank) -> bool {
        match (self, held) {
            (Rank::Version(own), Rank::Version(held)) => own < held,
            (Rank::Position(own), Rank::Position(held)) => LogPosition::is_before(own, held),
            _ => false,
        }
    }

    /// A delete carries the version of the row that it deletes, which must not come back.
    pub fn is_deleted_by(self, delete: Rank) -> bool {
        self.is_before(delete) || matches!(self, Rank::Version(_)) && self == delete
    }

    pub fn of_json(value: &'a Value) -> Self {
        let position = value.as_str().map(Rank::Position);
        position.or(value.as_i64().map(Rank::Version)).unwrap_or(Rank::Unknown)
    }

    pub fn to_json(self) -> Value {
        match self {
            Rank::Unknown => Value::Null,
            Rank::Version(version) => version.into(),
            Rank::Position(position) => position.into(),
        }
    }
}

/// The rank of each row of a batch.
pub(super) enum Ranks {
    Unknown,
    Versions(ScalarBuffer<i64>),
    Positions(StringArray),
}

impl Ranks {
    pub fn of(rows: &RecordBatch, column: Option<&str>, zone: Zone) -> Result<Self> {
        let Some(values) = column.and_then(|it| rows.column_by_name(it)) else {
            return Ok(Ranks::Unknown);
        };
        Ok(match values.data_type() {
            DataType::Utf8 => Ranks::Positions(values.as_string().clone()),
            kind if kind.is_temporal() => Ranks::Versions(instants(values, zone)),
            _ => {
                let numbers = cast(values, &DataType::Int64)?;
                let numbers = numbers.as_primitive::<Int64Type>().iter();
                Ranks::Versions(numbers.map(|it| it.unwrap_or(NULL_TIME)).collect())
            }
        })
    }

    pub fn at(&self, row: usize) -> Rank<'_> {
        match self {
            Ranks::Versions(all) if all[row] != NULL_TIME => Rank::Version(all[row]),
            Ranks::Positions(all) if all.is_valid(row) => Rank::Position(all.value(row)),
            _ => Rank::Unknown,
        }
    }
}
