//! What the ledgers of a keyed table hold.

use std::collections::BTreeMap;

use penstock_timeline::{Changes, DAY, Instant, RangeSet};
use serde::{Deserialize, Serialize};

use crate::{DataFile, Position};

/// The ranges of time that some changes have altered. In `NAME_changes` they are the times from
/// which the changes hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Touched {
    /// Where rows came or went.
    pub rows: RangeSet,
    /// Where the other rows got new values.
    pub columns: BTreeMap<String, RangeSet>,
}

impl Touched {
    pub fn add(&mut self, more: Touched) {
        self.rows = self.rows.union(&more.rows);
        for (name, ranges) in more.columns {
            let known = self.columns.entry(name).or_default();
            *known = known.union(&ranges);
        }
    }

    pub fn all(&self) -> RangeSet {
        self.for_reader(|_| true)
    }

    pub fn for_reader(&self, reads: impl Fn(&str) -> bool) -> RangeSet {
        let read = self.columns.iter().filter(|(name, _)| reads(name));
        read.fold(self.rows.clone(), |all, (_, ranges)| all.union(ranges))
    }
}

/// What each version after `start` has [`Touched`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TouchLog {
    start: u64,
    rows: Changes,
    columns: BTreeMap<String, Changes>,
}

impl TouchLog {
    pub fn after(start: u64) -> Self {
        TouchLog { start, ..TouchLog::default() }
    }

    pub fn record(&mut self, version: u64, touched: &Touched) {
        self.rows.record(version, &touched.rows);
        for (name, ranges) in &touched.columns {
            self.columns.entry(name.clone()).or_default().record(version, ranges);
        }
    }

    pub fn since(&self, version: u64) -> Option<Touched> {
        let columns = self.columns.iter().map(|(name, it)| (name.clone(), it.since(version)));
        (version >= self.start)
            .then(|| Touched { rows: self.rows.since(version), columns: columns.collect() })
    }
}

/// The commit to `NAME` that belongs to one of `NAME_changes`. It is decided with that, and made
/// after it, if need be by the next writer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PairedFold {
    /// The version of `NAME_changes` that decided it.
    pub version: u64,
    /// The version of `NAME` that it follows.
    pub base: Option<Position>,
    pub add: Vec<DataFile>,
    pub remove: Vec<String>,
    pub touched: Touched,
}

/// What an old change must lose to, though no row is there to say so.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Deletions {
    /// The column that orders changes.
    pub by: String,
    /// Largest first.
    pub files: Vec<DeletedKeys>,
    /// The position of the last truncate.
    pub truncated: Option<String>,
}

/// An attachment with sorted keys, and the version or position of each one's delete.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeletedKeys {
    pub name: String,
    pub rows: usize,
    /// A change that loses to none of these loses to nothing in the file.
    pub latest: Vec<serde_json::Value>,
}

/// How often something has happened to a keyed table, and when it last did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub count: u64,
    pub last_at: Instant,
}

impl Tally {
    /// A day without any starts the count afresh.
    pub fn recent(&self, now: Instant) -> u64 {
        if self.last_at > now - DAY { self.count } else { 0 }
    }

    pub fn add(&mut self, count: u64, now: Instant) {
        if count > 0 {
            *self = Tally { count: self.recent(now) + count, last_at: now };
        }
    }
}

/// How far a copy of a PostgreSQL table has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplicaState {
    /// The database and the slot that `next` is a position of.
    pub stream: String,
    /// A hash of what the source table was like. Once that differs, the stream cannot be trusted.
    pub shape: String,
    /// Every transaction that commits before this position is in the table, and no other is.
    pub next: u64,
    /// The oid of each partition, and of its file. The log does not show one emptied or taken away.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub partitions: BTreeMap<u32, u32>,
    /// The database was once seen at an earlier position.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_gone_back: bool,
}

impl ReplicaState {
    pub fn slot(&self) -> &str {
        self.stream.rsplit('/').next().unwrap_or_default()
    }
}
