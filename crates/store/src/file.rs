use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Extras;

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
    /// The undeclared fields in `_extra`. `None` in a file from before they were counted.
    #[serde(default)]
    pub extras: Option<Extras>,
    /// In a keyed table: its first row's key, as text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) first_key: Option<Vec<String>>,
    /// Delta's statistics, as JSON.
    pub(crate) stats: String,
}

const ENDING: &str = ".zstd.parquet";

impl DataFile {
    pub(crate) fn new_name() -> String {
        format!("{}{ENDING}", Uuid::new_v4())
    }

    /// Whether Penstock could have given a file this name.
    pub(crate) fn is_name(name: &str) -> bool {
        name.strip_suffix(ENDING).is_some_and(|id| Uuid::try_parse(id).is_ok())
    }

    /// Compaction may merge it with others.
    pub fn is_small(&self) -> bool {
        self.bytes < 2 << 20 && self.rows < 100_000
    }

    /// The values that an integer column may have in this file.
    pub fn integer_bounds(&self, column: &str) -> RangeInclusive<i64> {
        let stats: serde_json::Value = serde_json::from_str(&self.stats).unwrap_or_default();
        let bound = |side: &str| stats[side][column].as_i64();
        bound("minValues").unwrap_or(i64::MIN)..=bound("maxValues").unwrap_or(i64::MAX)
    }
}
