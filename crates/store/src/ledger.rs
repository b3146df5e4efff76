//! A table's bookkeeping. Each commit writes a new ledger and names it in a Delta `txn` action,
//! so data and bookkeeping change together or not at all.

pub(crate) mod files;
pub(crate) mod keyed;
pub(crate) mod view;

use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_timeline::{Changes, DAY, Instant, RangeSet};
use penstock_wire::Partition;
use serde::{Deserialize, Serialize};

use crate::{DataFile, Deletions, PairedFold, Previous, ReplicaState, Tally, TouchLog, ViewState};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// Kept by commits.
    pub changes: Changes,
    /// The highest `_load` given out.
    pub last_load: i64,
    #[serde(skip)]
    pub files: Arc<[LoadedFile]>,
    /// The attachment that holds `files`. Kept by commits.
    pub file_list: Option<String>,
    /// For a keyed table: the last load was taken as its whole content.
    pub files_are_whole: bool,
    pub rejects: Option<PairedRejects>,
    /// For each table that this one is derived from, the version that it reflects.
    pub consumed: BTreeMap<String, Position>,
    pub view: Option<ViewState>,
    /// For each write-ahead log, by its id, the last record that is in the table.
    pub flushed: BTreeMap<String, u64>,
    /// The idempotency keys of those records, oldest first.
    pub keys: Vec<KeyFile>,
    pub sources: BTreeMap<String, SourceState>,
    /// The agents and relays that hold the table open, and at what time.
    pub senders: BTreeMap<String, Instant>,
    /// Rows before this time have expired.
    pub floor: Option<Instant>,
    pub arrived: Arrivals,
    /// When a keyed table last got a row that changed nothing, and so left no trace.
    pub unchanged_at: Option<Instant>,
    /// The same for a delete.
    pub deleted_nothing_at: Option<Instant>,
    /// For each column whose stored values a change of definition has altered, the version that did.
    pub column_changes: BTreeMap<String, u64>,
    pub schemas: Option<SchemaLog>,
    pub previous: Option<Previous>,
    pub fold: Option<PairedFold>,
    pub touched: Option<TouchLog>,
    pub deletions: Option<Deletions>,
    /// Changes that lost to newer ones.
    pub outdated: Tally,
    /// Changes that left a value out as unchanged, where no earlier row had it.
    pub incomplete: Tally,
    pub replica: Option<ReplicaState>,
}

impl Ledger {
    pub fn flushed_of(&self, log_id: &str) -> u64 {
        self.flushed.get(log_id).copied().unwrap_or(0)
    }

    /// Whether both reflect the same versions of every other table.
    pub fn has_read_as(&self, other: &Ledger) -> bool {
        let [own, others] = [self, other]
            .map(|it| it.view.as_ref().map(|view| (&view.audited, &view.late.counted)));
        self.consumed == other.consumed && own == others
    }

    pub(crate) fn has_files_of(&self, other: &Ledger) -> bool {
        Arc::ptr_eq(&self.files, &other.files) || self.files == other.files
    }

    pub(crate) fn attachments(&self) -> impl Iterator<Item = String> {
        let others = [
            self.file_list.as_ref(),
            self.schemas.as_ref().map(|it| &it.attachment),
            self.previous.as_ref().map(|it| &it.attachment),
        ];
        let deleted = self.deletions.iter().flat_map(|it| &it.files).map(|it| &it.name);
        self.keys
            .iter()
            .map(|keys| &keys.name)
            .chain(deleted)
            .chain(others.into_iter().flatten())
            .cloned()
    }
}

/// The latest `_ingested_at` that has been committed. A load can overtake events in the log, so
/// each has its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Arrivals {
    pub loaded: Option<Instant>,
    pub sent: Option<Instant>,
}

/// An attachment that holds idempotency keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyFile {
    pub name: String,
    /// Keys are numbered in the order of their arrival.
    pub numbers: std::ops::Range<u64>,
}

/// What a producer that sends its positions has delivered.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SourceState {
    /// Of bytes or offsets. Batches can arrive out of order.
    pub received: RangeSet,
    pub heard_at: Instant,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<KnownFile>,
    /// The source that this is another name for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub same_as: Option<String>,
    /// Its agent has said that the file no longer exists.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_gone: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<PartitionState>,
}

/// How a generation of a file is recognised once its agent has lost its state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownFile {
    pub agent: String,
    pub path: String,
    /// The state that has claimed it last.
    pub state: u32,
    pub lines: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionState {
    pub partition: Partition,
    /// The offset to read next.
    pub next: i64,
    /// How many offsets were deleted unread, and when that was last found.
    pub lost: Option<(u64, Instant)>,
}

impl PartitionState {
    pub const LOSS_SHOWN: i64 = 7 * DAY;
}

/// A version of one table. The id tells it from a later table of the same name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub table_id: String,
    pub version: u64,
}

/// The attachment that holds every version of a table's columns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SchemaLog {
    pub attachment: String,
    /// A hash of the last version.
    pub latest: String,
}

/// The change to `NAME_rejected` that belongs to a load. It is decided with the load's commit
/// and applied after it, if need be by the next writer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PairedRejects {
    /// The version that the load committed.
    pub version: u64,
    pub add: Vec<DataFile>,
    pub remove: Vec<DataFile>,
}

/// Content that has been loaded, known by its bytes and not by its name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadedFile {
    /// Its path when first loaded, which its rows carry as `_source`.
    pub source: String,
    /// Where it was last seen, or `None` once it is gone.
    pub path: Option<String>,
    /// While this is unchanged, the file is not read.
    pub stamp: Stamp,
    /// The first bytes, to find candidates without reading whole files.
    pub head: Digest,
    /// The finished records.
    pub body: Digest,
    pub lines: u64,
    pub records: u64,
    pub rejected: u64,
    pub load: i64,
    #[serde(rename = "tail")]
    pub unfinished: Option<Unfinished>,
}

impl LoadedFile {
    /// All that was loaded, an unfinished last record included.
    pub fn content(&self) -> &Digest {
        self.unfinished.as_ref().map_or(&self.body, |unfinished| &unfinished.through)
    }

    /// The `_load` values that its rows carry.
    pub fn loads(&self) -> impl Iterator<Item = i64> + use<> {
        self.unfinished.as_ref().map(|unfinished| unfinished.load).into_iter().chain([self.load])
    }
}

/// A last record without its newline. Its row is replaced if the file grows from there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unfinished {
    /// Of the content from its start through this record.
    pub through: Digest,
    pub load: i64,
}

/// The first `length` bytes of decompressed content, by their XXH3-128 hash.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest {
    pub length: u64,
    pub hash: String,
}

/// What the file system says of a file. Any write changes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    pub inode: u64,
    pub modified_nanos: i64,
    pub changed_nanos: i64,
}
