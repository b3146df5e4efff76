//! Writes to a table's Delta log: commits and checkpoints.

use std::collections::HashSet;
use std::sync::Arc;

use object_store::ObjectStoreExt;
use penstock_timeline::{MILLISECOND, RangeSet};
use serde_json::json;

use crate::delta::log::DeltaLog;
use crate::delta::{
    self, Action, Add, LEDGER_APPLICATION, Metadata, PROTOCOL, Remove, Txn, checkpoint,
};
use crate::{DataFile, Error, Ledger, Result, Snapshot, TableSpec};

/// Opening a table reads a checkpoint and about this many commits at most.
const COMMITS_PER_CHECKPOINT: u64 = 50;

/// Everything that one commit changes.
pub struct Commit {
    /// Shown in the table's Delta history.
    pub operation: &'static str,
    pub spec: TableSpec,
    pub add: Vec<DataFile>,
    pub remove: Vec<DataFile>,
    /// The ranges of the table's time in which rows came, went or changed.
    pub changed: RangeSet,
    pub ledger: Ledger,
    /// If not, engines that follow the table as a stream skip the commit.
    pub changes_data: bool,
}

impl Commit {
    /// Leaves alone the files that it would both remove and add.
    pub fn cancel_out(&mut self) {
        let names = |files: &[DataFile]| files.iter().map(|it| it.name.clone()).collect();
        let (added, removed): (HashSet<_>, HashSet<_>) = (names(&self.add), names(&self.remove));
        self.add.retain(|file| !removed.contains(&file.name));
        self.remove.retain(|file| !added.contains(&file.name));
    }
}

impl Snapshot {
    /// The rows as `commit` would leave them, for reading.
    pub fn after(&self, commit: &Commit) -> Snapshot {
        let removed: HashSet<&str> = commit.remove.iter().map(|file| file.name.as_str()).collect();
        let kept = self.files.iter().filter(|file| !removed.contains(file.name.as_str()));
        let files = kept.chain(&commit.add).cloned().collect();
        Snapshot { spec: commit.spec.clone(), ..self.with_files(files) }
    }

    /// The version that `commit` is certain to become, for reading.
    pub fn as_if(&self, commit: Commit) -> Snapshot {
        let (after, mut ledger) = (self.after(&commit), commit.ledger);
        ledger.changes.record(self.next_version(), &commit.changed);
        Snapshot { version: Some(self.next_version()), ledger, ..after }
    }

    /// A commit that changes nothing yet.
    pub fn begin(&self, operation: &'static str) -> Commit {
        Commit {
            operation,
            spec: self.spec.clone(),
            add: Vec::new(),
            remove: Vec::new(),
            changed: RangeSet::default(),
            ledger: self.ledger.clone(),
            changes_data: true,
        }
    }

    /// Makes `commit` the next version, durably, if this is still the latest. After any other
    /// error than a conflict the commit may have landed: open the table again to see.
    pub fn commit(&self, commit: Commit) -> Result<Arc<Snapshot>> {
        let Commit { operation, spec, add, remove, changed, mut ledger, changes_data } = commit;
        let version = self.next_version();
        let removed: HashSet<&str> = remove.iter().map(|file| file.name.as_str()).collect();
        let kept = self.files.iter().filter(|file| !removed.contains(file.name.as_str()));
        let mut files: Vec<DataFile> = kept.cloned().collect();
        if files.len() + removed.len() != self.files.len() {
            return Err(Error::Conflict(self.folder.to_string()));
        }
        ledger.changes.record(version, &changed);
        let ledger_id = self.write_ledger(&mut ledger)?;

        let now = self.lake.clock.now() / MILLISECOND;
        let engine = concat!("Penstock/", env!("CARGO_PKG_VERSION"));
        let info = json!({"timestamp": now, "operation": operation, "engineInfo": engine});
        let mut actions = vec![Action::CommitInfo(info), naming_ledger(ledger_id)];
        if version == 0 {
            actions.push(Action::Protocol(PROTOCOL));
        }
        if version == 0 || spec != self.spec {
            actions.push(Action::MetaData(Metadata::new(&self.id, &spec)?));
        }
        actions.extend(remove.iter().map(|it| Action::Remove(Remove::new(it, now, changes_data))));
        actions.extend(add.iter().map(|it| Action::Add(Add::new(it, now, changes_data))));

        let entry = DeltaLog::of(&self.folder).commit(version);
        let created = self.lake.create(&entry, delta::to_lines(&actions).into());
        self.lake.runtime.block_on(created).map_err(|error| match error {
            Error::Storage(object_store::Error::AlreadyExists { .. }) => {
                Error::Conflict(self.folder.to_string())
            }
            other => other,
        })?;
        files.extend(add);
        Ok(self.lake.hold(Snapshot {
            lake: self.lake.clone(),
            folder: self.folder.clone(),
            id: self.id.clone(),
            version: Some(version),
            spec,
            files,
            ledger,
            ledger_id,
            checkpointed: self.checkpointed,
        }))
    }

    pub fn needs_checkpoint(&self) -> bool {
        self.version >= Some(self.checkpointed.unwrap_or(0) + COMMITS_PER_CHECKPOINT)
    }

    /// Writes a checkpoint of this version, and returns the same version, knowing of it.
    pub fn checkpoint(&self) -> Result<Arc<Snapshot>> {
        let (lake, log) = (&self.lake, DeltaLog::of(&self.folder));
        let (version, now) = (self.version.unwrap_or(0), lake.clock.now() / MILLISECOND);
        let mut actions = vec![
            Action::Protocol(PROTOCOL),
            Action::MetaData(Metadata::new(&self.id, &self.spec)?),
            naming_ledger(self.ledger_id),
        ];
        actions.extend(self.files.iter().map(|file| Action::Add(Add::new(file, now, false))));
        let hint = json!({"version": version, "size": actions.len()}).to_string();
        lake.runtime.block_on(async {
            lake.create(&log.checkpoint(version), checkpoint::write(&actions)?).await?;
            Ok::<_, Error>(
                lake.storage.put(&log.folder.join("_last_checkpoint"), hint.into()).await?,
            )
        })?;
        Ok(lake.hold(Snapshot { checkpointed: Some(version), ..self.clone() }))
    }
}

fn naming_ledger(id: u64) -> Action {
    Action::Txn(Txn { app_id: LEDGER_APPLICATION.into(), version: id })
}
