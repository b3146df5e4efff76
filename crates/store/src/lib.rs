//! Delta Lake tables: Parquet files, commits, and the ledger that each commit carries.
//!
//! The API blocks. All lake I/O goes through an `ObjectStore`, on a runtime that the lake is given.

mod commit;
mod compact;
mod cut;
mod delta;
mod document;
mod encode;
mod extras;
mod file;
mod first_key;
mod lake;
mod ledger;
mod local;
mod previous;
mod snapshot;
mod spec;
mod tail;
pub mod threads;
mod time;
mod vacuum;
mod writer;

pub use commit::Commit;
pub use compact::{Merge, Merged};
pub use document::{read_json, write_json};
pub use extras::Extras;
pub use file::DataFile;
pub use lake::{Held, Lake};
pub use ledger::keyed::{
    DeletedKeys, Deletions, PairedFold, ReplicaState, Tally, TouchLog, Touched,
};
pub use ledger::view::{Backfill, FailedRebuild, Failures, Finding, Late, ViewState};
pub use ledger::{
    Arrivals, Digest, KeyFile, KnownFile, Ledger, LoadedFile, PairedRejects, PartitionState,
    Position, SchemaLog, SourceState, Stamp, Unfinished,
};
pub use local::{DurableFolder, WriterLock};
pub use previous::Previous;
pub use snapshot::Snapshot;
pub use spec::{TableSpec, type_name};
pub use tail::{Chunk, Pinned, Unfolded, with_schema};
pub use time::{instants, intervals_of, ranges_of, ranges_of_instants, rows_within};
pub use writer::{TableWriter, Written};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Storage(#[from] object_store::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Parquet(#[from] parquet::errors::ParquetError),
    #[error(transparent)]
    Arrow(#[from] arrow::error::ArrowError),
    /// Nothing was committed. Open the table again before retrying.
    #[error("another writer committed to {0} first")]
    Conflict(String),
    #[error(
        "another penstock process is writing to the lake at {0}; wait for it, or if it is a server, name its project and --env"
    )]
    Locked(String),
    /// The lake holds something that this release must not interpret or overwrite.
    #[error("cannot open {path}: {why}")]
    Unreadable { path: String, why: String },
    #[error("Delta Lake has no type for {0}")]
    UnsupportedType(arrow::datatypes::DataType),
}

impl Error {
    fn unreadable(path: impl ToString, why: impl ToString) -> Self {
        Error::Unreadable { path: path.to_string(), why: why.to_string() }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
