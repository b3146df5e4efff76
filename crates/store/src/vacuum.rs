//! Finds and deletes what a table no longer needs: replaced files, files that a crash left, and
//! old ledgers and log entries.

use std::collections::{HashMap, HashSet};

use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use penstock_timeline::{Instant, MILLISECOND};

use crate::delta::log::{DeltaLog, Entry};
use crate::delta::{Action, LEDGER_APPLICATION};
use crate::ledger::files::{name_of, version_of};
use crate::{DataFile, Error, Lake, Ledger, Result, Snapshot, local};

impl Snapshot {
    /// Keeps every version that was the latest at some time after `horizon`, and every snapshot
    /// that this process still holds. Nothing may be writing files into the table, as those would
    /// look like a crash's.
    pub fn garbage(&self, horizon: Instant) -> Result<Vec<Path>> {
        self.lake.runtime.block_on(self.find_garbage(horizon / MILLISECOND))
    }

    async fn find_garbage(&self, horizon_millis: i64) -> Result<Vec<Path>> {
        let (lake, log) = (&self.lake, DeltaLog::of(&self.folder));
        let listing = log.list(lake).await?;
        if listing.commits.last().copied() != self.version {
            return Err(Error::Conflict(self.folder.to_string()));
        }
        let Some(latest) = self.version else { return Ok(Vec::new()) };
        // A vacuum that was cut off may have left gaps before some checkpoint.
        let unbroken = (0..=latest).rev().take_while(|it| listing.commits.contains(it)).last();
        let base = unbroken
            .filter(|first| *first > 0)
            .and_then(|first| listing.checkpoints.range(first - 1..).next().copied());

        let entries = log.read(lake, base, latest).await?;
        // By the last such commit, as an earlier one may bear the time of a wrong clock.
        let is_past = |action: &Action| matches!(action, Action::CommitInfo(it) if it["timestamp"].as_i64() <= Some(horizon_millis));
        let oldest = entries.iter().rfind(|entry| entry.actions.iter().any(is_past));
        let oldest = oldest.map(|entry| entry.version).or(base).unwrap_or(0);
        let (mut needed, mut ledgers) = (HashSet::new(), HashMap::new());
        for Entry { version, actions, .. } in entries {
            for action in actions {
                match action {
                    Action::Txn(txn) if txn.app_id == LEDGER_APPLICATION => {
                        ledgers.insert(version, txn.version);
                    }
                    Action::Add(add) => drop(needed.insert(add.path)),
                    Action::Remove(remove) if version <= oldest => _ = needed.remove(&remove.path),
                    _ => {}
                }
            }
        }
        for held in lake.held().iter().filter(|held| held.folder == self.folder) {
            needed.extend(held.files.iter().map(|file| file.name.clone()));
        }

        needed.extend(self.previous_files().await?.into_iter().map(|file| file.name));

        let name = |path: &Path| path.filename().unwrap_or_default().to_owned();
        let mut garbage = lake.list(&self.folder).await?;
        garbage.retain(|it| {
            DataFile::is_name(&name(it)) && !needed.contains(&name(it)) || local::is_draft(it)
        });
        garbage.extend(listing.others.into_iter().filter(local::is_draft));

        let mut needed: HashSet<String> =
            (oldest..=latest).filter_map(|it| Some(name_of(*ledgers.get(&it)?, "json"))).collect();
        needed.extend(self.ledger.attachments());
        if let Some(&id) = ledgers.get(&oldest).filter(|_| oldest < latest) {
            // A vacuum with a later horizon may have taken it.
            needed.extend(self.read_ledger(id).await.iter().flat_map(Ledger::attachments));
        }
        let is_spent = |path: &Path| match name(path).split_once('.') {
            _ if needed.contains(&name(path)) => false,
            Some((id, ending)) if let Ok(id) = id.parse() => {
                ending == "json" || !(oldest + 1..=latest).contains(&version_of(id))
            }
            _ => local::is_draft(path),
        };
        garbage.extend(lake.list(&self.ledger_folder()).await?.into_iter().filter(is_spent));

        if let Some(&kept) = listing.checkpoints.range(..=oldest).next_back() {
            garbage.extend(listing.commits.range(..kept).map(|it| log.commit(*it)));
            garbage.extend(listing.checkpoints.range(..kept).map(|it| log.checkpoint(*it)));
        }
        Ok(garbage)
    }
}

impl Lake {
    /// Deletes a table for good. The log goes last, so a table that is half deleted never opens as
    /// an earlier version of itself.
    pub fn delete_table(&self, folder: &Path) -> Result<()> {
        let listing = self.storage.list(Some(folder)).map_ok(|object| object.location);
        let paths: Vec<Path> = self.runtime.block_on(listing.try_collect())?;
        let (mut log, others): (Vec<_>, _) =
            paths.into_iter().partition(|path| path.prefix_matches(&DeltaLog::of(folder).folder));
        log.sort();
        self.delete(others)?;
        self.delete(log)
    }

    pub fn delete(&self, paths: Vec<Path>) -> Result<()> {
        let deleted = self.storage.delete_stream(futures::stream::iter(paths).map(Ok).boxed());
        Ok(self.runtime.block_on(deleted.try_for_each(async |_| Ok(())))?)
    }
}
