//! The write-ahead log: checksummed segments, group commit and recovery. It stores bytes, and
//! knows nothing of tables.

mod disk;
mod group;
mod log;
mod segment;

use std::path::PathBuf;

pub use disk::{Appender, Disk, LocalDisk};
pub use group::GroupCommit;
pub use log::{Log, Record, Segments};

/// Numbers the records of one log, from 1.
pub type Sequence = u64;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(
        "the log of acknowledged events is damaged: {} {why}\n\
         help: restore the file, or move its folder away to go on without the events in it",
        path.display()
    )]
    Damaged { path: PathBuf, why: String },
    #[error("{} has format {format}, which is from a newer release of Penstock", path.display())]
    Newer { path: PathBuf, format: u32 },
}
