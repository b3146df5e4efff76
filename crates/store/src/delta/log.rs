//! The files in a table's `_delta_log`, and the actions in them.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;

use super::{Action, checkpoint};
use crate::{Error, Lake, Result};

const CONCURRENT_READS: usize = 16;

pub(crate) struct DeltaLog {
    pub folder: Path,
}

#[derive(Default)]
pub(crate) struct Listing {
    pub commits: BTreeSet<u64>,
    pub checkpoints: BTreeSet<u64>,
    pub others: Vec<Path>,
}

/// A commit, or a checkpoint that stands for all commits up to its version.
pub(crate) struct Entry {
    pub version: u64,
    pub path: Path,
    pub actions: Vec<Action>,
}

impl DeltaLog {
    pub fn of(table: &Path) -> Self {
        DeltaLog { folder: table.clone().join("_delta_log") }
    }

    pub fn commit(&self, version: u64) -> Path {
        self.folder.clone().join(format!("{version:020}.json"))
    }

    pub fn checkpoint(&self, version: u64) -> Path {
        self.folder.clone().join(format!("{version:020}.checkpoint.parquet"))
    }

    pub async fn list(&self, lake: &Lake) -> Result<Listing> {
        let mut listing = Listing::default();
        for path in lake.list(&self.folder).await? {
            let number = |ending| path.filename()?.strip_suffix(ending)?.parse::<u64>().ok();
            match (number(".json"), number(".checkpoint.parquet")) {
                (Some(version), _) => drop(listing.commits.insert(version)),
                (_, Some(version)) => drop(listing.checkpoints.insert(version)),
                _ => listing.others.push(path),
            }
        }
        Ok(listing)
    }

    /// The entries from a checkpoint, or else from the first commit, through `latest`.
    pub async fn read(&self, lake: &Lake, base: Option<u64>, latest: u64) -> Result<Vec<Entry>> {
        let read = |version| async move {
            let is_checkpoint = Some(version) == base;
            let path = if is_checkpoint { self.checkpoint(version) } else { self.commit(version) };
            let mut lines = lake.read(&path).await?;
            if is_checkpoint {
                lines = checkpoint::read(lines).map_err(|why| Error::unreadable(&path, why))?;
            }
            let actions: Result<_, _> =
                serde_json::Deserializer::from_slice(&lines).into_iter().collect();
            let actions = actions.map_err(|why| Error::unreadable(&path, why))?;
            Ok(Entry { version, path, actions })
        };
        // Named by number, not from the listing, so that a gap in the log is an error.
        let versions = futures::stream::iter(base.unwrap_or(0)..=latest);
        versions.map(read).buffered(CONCURRENT_READS).try_collect().await
    }
}
