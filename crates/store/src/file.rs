use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// A Parquet file of a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DataFile {
    /// Within the table's folder.
    pub name: String,
    pub bytes: u64,
    pub rows: u64,
    /// The time column's least and greatest value as stored: microseconds, or days for a DATE.
    /// Delta's own statistics hold only milliseconds.
    pub time_bounds: Option<(i64, i64)>,
    pub has_null_time: bool,
    /// Delta's statistics, as JSON.
    pub(crate) stats: String,
}

impl DataFile {
    /// The values that an integer column may have in this file.
    pub fn integer_bounds(&self, column: &str) -> RangeInclusive<i64> {
        let stats: serde_json::Value = serde_json::from_str(&self.stats).unwrap_or_default();
        let bound = |side: &str| stats[side][column].as_i64();
        bound("minValues").unwrap_or(i64::MIN)..=bound("maxValues").unwrap_or(i64::MAX)
    }
}
