//! A table's bookkeeping. Each commit writes a new ledger and names it in a Delta `txn` action,
//! so data and bookkeeping change together or not at all.

use std::collections::BTreeMap;

use penstock_timeline::{Changes, RangeSet};
use serde::{Deserialize, Serialize};

use crate::DataFile;

/// Raised whenever an older release would misread a ledger, or drop part of it when committing.
const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// Kept by commits.
    pub changes: Changes,
    /// The highest `_load` given out; in a keyed table's snapshot, the highest folded in.
    pub last_load: i64,
    pub files: Vec<LoadedFile>,
    /// For a keyed table: the last load was taken as its whole content.
    pub files_are_whole: bool,
    pub rejects: Option<PairedRejects>,
    /// For each table that this one is derived from, the version that it reflects.
    pub consumed: BTreeMap<String, Position>,
    pub view: Option<ViewState>,
}

/// A version of one table. The id tells it from a later table of the same name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub table_id: String,
    pub version: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ViewState {
    /// A hash of everything that decides what the view's rows are.
    pub definition: String,
    pub published: RangeSet,
    /// The published ranges that equal the query at the `consumed` versions. The rest are stale.
    pub current: RangeSet,
    /// Ranges whose last refresh failed, and why.
    pub failed: RangeSet,
    pub error: Option<String>,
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
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    pub tail: Option<Tail>,
}

impl LoadedFile {
    /// All that was loaded, an unfinished last record included.
    pub fn content(&self) -> &Digest {
        self.tail.as_ref().map_or(&self.body, |tail| &tail.through)
    }

    /// The `_load` values that its rows carry.
    pub fn loads(&self) -> impl Iterator<Item = i64> + use<> {
        self.tail.as_ref().map(|tail| tail.load).into_iter().chain([self.load])
    }
}

/// A last record without its newline. Its row is replaced if the file grows from there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tail {
    /// Of the content from its start through the tail.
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

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    ledger: T,
}

impl Ledger {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(&Versioned { format: FORMAT, ledger: self }).expect("plain data")
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self, String> {
        let stored: Versioned<&serde_json::value::RawValue> =
            serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        match stored.format {
            FORMAT => serde_json::from_str(stored.ledger.get()).map_err(|error| error.to_string()),
            newer => Err(format!("its format {newer} is from a newer release of Penstock")),
        }
    }
}
