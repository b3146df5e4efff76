//! What a Kafka message has around its value, and the columns that hold it.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::*;
use arrow::compute::cast;
use penstock_decode::Decoded;
use penstock_project::{ColumnType, Metadata, Table};
use penstock_timeline::Zone;
use serde::{Deserialize, Serialize};

/// Starts an envelope in `_header`. No CSV header does.
const MARK: &str = "\n";

#[derive(Serialize, Deserialize)]
pub(crate) struct Envelope<'a> {
    pub partition: i32,
    pub offset: i64,
    /// In milliseconds.
    pub timestamp: Option<i64>,
    pub key: Option<Cow<'a, [u8]>>,
    /// Of the CSV file that a relay has taken the message from.
    pub header: Option<Cow<'a, str>>,
    /// It had no value, and is kept as a delete in JSON.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_tombstone: bool,
}

impl Envelope<'_> {
    /// As it is kept with a record, so that a replay can fill the same columns.
    pub fn to_header(&self) -> String {
        MARK.to_owned() + &serde_json::to_string(self).expect("plain data")
    }

    pub fn from_header(header: &str) -> Option<Self> {
        serde_json::from_str(header.strip_prefix(MARK)?).ok()
    }
}

/// Adds the metadata columns to rows that were decoded without them. Returns the rows that cannot
/// be stored, and why.
pub(crate) fn fill<'a>(
    decoded: &mut Decoded,
    table: &Table,
    zone: Zone,
    envelopes: impl Iterator<Item = &'a Envelope<'a>> + Clone,
) -> Result<Vec<(usize, String)>> {
    let (read, mut failures) =
        (table.columns.iter().filter(|it| it.generated.is_none()), Vec::new());
    for (at, column) in read.enumerate() {
        let (Some(metadata), each) = (column.metadata, envelopes.clone()) else { continue };
        let values: ArrayRef = match metadata {
            Metadata::Key => Arc::new(BinaryArray::from_iter(each.map(|it| it.key.as_deref()))),
            Metadata::Partition => {
                Arc::new(Int32Array::from_iter_values(each.map(|it| it.partition)))
            }
            Metadata::Offset => Arc::new(Int64Array::from_iter_values(each.map(|it| it.offset))),
            Metadata::Timestamp => {
                Arc::new(Int64Array::from_iter(each.map(|it| it.timestamp?.checked_mul(1000))))
            }
        };
        let typed = cast(&values, &column.member.kind.arrow(zone))?;
        if column.member.kind == ColumnType::Text && typed.null_count() > values.null_count() {
            let why =
                format!("column `{}`: the key is not UTF-8; declare it BINARY", column.member.name);
            let broken =
                (0..typed.len()).filter(|row| typed.is_null(*row) && values.is_valid(*row));
            failures.extend(broken.map(|row| (row, why.clone())));
        }
        decoded.absent.insert(at, typed.nulls().map(|nulls| !nulls.inner()));
        decoded.columns.insert(at, typed);
    }
    Ok(failures)
}
