use std::collections::HashSet;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use futures::{StreamExt, TryStreamExt};
use object_store::ObjectStoreExt;
use object_store::path::Path;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use penstock_timeline::{MILLISECOND, Range, RangeSet};
use serde_json::json;
use uuid::Uuid;

use crate::delta::{
    self, Action, Add, LEDGER_APPLICATION, LOG_FOLDER, Metadata, PROTOCOL, Remove, Txn,
};
use crate::{DataFile, Error, Lake, Ledger, Position, Result, TableSpec};

const CONCURRENT_READS: usize = 16;
/// A ledger's id is its version and this many random bits, so no two attempts share a name.
const LEDGER_NONCE_BITS: u32 = 24;

/// One version of a table. It never changes: a commit gives the next one.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub lake: Lake,
    pub folder: Path,
    pub id: String,
    /// `None` for a table that its first commit will create.
    pub version: Option<u64>,
    pub spec: TableSpec,
    /// In the order in which they were added.
    pub files: Vec<DataFile>,
    pub ledger: Ledger,
}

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
}

impl Snapshot {
    /// A table that does not exist yet. Its first commit creates it.
    pub fn unborn(lake: &Lake, schema: &str, name: &str, spec: TableSpec) -> Self {
        Snapshot {
            lake: lake.clone(),
            folder: Path::from_iter([schema, name]),
            id: Uuid::new_v4().to_string(),
            version: None,
            spec,
            files: Vec::new(),
            ledger: Ledger::default(),
        }
    }

    /// The latest version of a table, or an unborn one with the spec `declared` if it has none.
    pub async fn open(lake: &Lake, schema: &str, name: &str, declared: TableSpec) -> Result<Self> {
        let mut snapshot = Snapshot::unborn(lake, schema, name, declared);
        let commits = snapshot.commit_paths().await?;
        let reads = futures::stream::iter(&commits).map(|path| lake.read(path));
        let contents: Vec<_> = reads.buffered(CONCURRENT_READS).try_collect().await?;
        let (mut added, mut removed, mut ledger_id) = (Vec::new(), HashSet::new(), 0);
        for (path, content) in commits.iter().zip(contents) {
            let foreign = || Error::unreadable(path, "another program wrote this commit");
            let mut commit_ledger = None;
            for action in serde_json::Deserializer::from_slice(&content).into_iter() {
                match action.map_err(|error| Error::unreadable(path, error))? {
                    Action::Protocol(protocol) if protocol != PROTOCOL => return Err(foreign()),
                    Action::MetaData(metadata) => {
                        snapshot.spec = metadata.spec(lake.zone).ok_or_else(foreign)?;
                        snapshot.id = metadata.id;
                    }
                    Action::Txn(txn) if txn.app_id == LEDGER_APPLICATION => {
                        commit_ledger = Some(txn.version)
                    }
                    Action::Add(add) => added.push(add),
                    Action::Remove(remove) => drop(removed.insert(remove.path)),
                    Action::CommitInfo(_) | Action::Protocol(_) | Action::Txn(_) => {}
                }
            }
            ledger_id = commit_ledger.ok_or_else(foreign)?;
        }
        if let Some(latest) = commits.last() {
            let live = added.into_iter().filter(|add| !removed.contains(&add.path));
            let files: Option<_> = live.map(Add::into_file).collect();
            snapshot.files =
                files.ok_or_else(|| Error::unreadable(latest, "a file has no time bounds"))?;
            snapshot.version = Some(commits.len() as u64 - 1);
            let path = snapshot.ledger_path(ledger_id);
            let ledger = Ledger::from_bytes(&lake.read(&path).await?);
            snapshot.ledger = ledger.map_err(|why| Error::unreadable(path, why))?;
        }
        Ok(snapshot)
    }

    async fn commit_paths(&self) -> Result<Vec<Path>> {
        let log = self.folder.clone().join(LOG_FOLDER);
        let listing = self.lake.storage.list_with_delimiter(Some(&log)).await?;
        let version = |path: &Path| path.filename()?.strip_suffix(".json")?.parse::<u64>().ok();
        let latest = listing.objects.iter().filter_map(|object| version(&object.location)).max();
        // Named by number, not from the listing, so that a gap in the log is an error.
        let versions = latest.into_iter().flat_map(|latest| 0..=latest);
        Ok(versions.map(|version| log.clone().join(delta::commit_name(version))).collect())
    }

    fn ledger_path(&self, id: u64) -> Path {
        self.folder.clone().join("_penstock").join(format!("{id:020}.json"))
    }

    pub fn path(&self, file: &DataFile) -> Path {
        self.folder.clone().join(file.name.as_str())
    }

    pub fn next_version(&self) -> u64 {
        self.version.map_or(0, |version| version + 1)
    }

    pub fn position(&self) -> Option<Position> {
        Some(Position { table_id: self.id.clone(), version: self.version? })
    }

    /// The ranges that changed after `consumed`: all of them if that was of another table.
    pub fn changed_since(&self, consumed: Option<&Position>) -> RangeSet {
        match consumed.filter(|it| it.table_id == self.id && Some(it.version) <= self.version) {
            Some(consumed) => self.ledger.changes.since(consumed.version),
            None => RangeSet::all(),
        }
    }

    pub fn rows(&self) -> u64 {
        self.files.iter().map(|file| file.rows).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.bytes).sum()
    }

    /// The ranges of the table's time in which `file` may have rows.
    pub fn times(&self, file: &DataFile) -> RangeSet {
        let Some(time) = self.spec.time_position() else { return RangeSet::all() };
        let day_start = |date: i64| self.lake.zone.day_start(date as i32);
        let range = |(least, greatest): (i64, i64)| match self.spec.schema.field(time).data_type() {
            DataType::Date32 => Range::new(day_start(least), day_start(greatest) + 1),
            _ => Range::new(least, greatest.saturating_add(1)),
        };
        file.time_bounds
            .map(range)
            .into_iter()
            .chain(file.has_null_time.then_some(Range::NULL))
            .collect()
    }

    /// The files that may have rows in `ranges`.
    pub fn files_within<'a>(&'a self, ranges: &'a RangeSet) -> impl Iterator<Item = &'a DataFile> {
        self.files.iter().filter(|file| self.times(file).iter().any(|range| ranges.overlaps(range)))
    }

    /// The ranges in which any of `files` may have rows.
    pub fn extent<'a>(&self, files: impl IntoIterator<Item = &'a DataFile>) -> RangeSet {
        files.into_iter().flat_map(|file| self.times(file).iter().collect::<Vec<_>>()).collect()
    }

    /// A file's rows, in today's schema: columns added since it was written are NULL.
    pub fn read(&self, file: &DataFile) -> Result<impl Iterator<Item = Result<RecordBatch>>> {
        const BATCH_ROWS: usize = 8192;
        let bytes = self.lake.runtime.block_on(self.lake.read(&self.path(file)))?;
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let reader = ParquetRecordBatchReaderBuilder::try_new_with_options(bytes, options)?;
        let schema = &self.spec.schema;
        Ok(reader.with_batch_size(BATCH_ROWS).build()?.map(|batch| {
            let batch = batch?;
            let columns =
                schema.fields().iter().map(|field| match batch.column_by_name(field.name()) {
                    Some(column) => arrow::compute::cast(column, field.data_type()),
                    None => Ok(arrow::array::new_null_array(field.data_type(), batch.num_rows())),
                });
            Ok(RecordBatch::try_new(schema.clone(), columns.collect::<Result<_, _>>()?)?)
        }))
    }

    /// Deletes files that were written but never offered to a commit. One left behind is only
    /// wasted space, so failures are ignored.
    pub fn discard(&self, files: &[DataFile]) {
        for file in files {
            let _ = self.lake.runtime.block_on(self.lake.storage.delete(&self.path(file)));
        }
    }

    /// A commit that changes nothing yet.
    pub fn begin(&self, operation: &'static str) -> Commit {
        let (spec, ledger) = (self.spec.clone(), self.ledger.clone());
        Commit {
            operation,
            spec,
            add: Vec::new(),
            remove: Vec::new(),
            changed: RangeSet::default(),
            ledger,
        }
    }

    /// Makes `commit` the next version, durably, if this is still the latest. After any other
    /// error than a conflict the commit may have landed: open the table again to see.
    pub fn commit(&self, commit: Commit) -> Result<Snapshot> {
        let Commit { operation, spec, add, remove, changed, mut ledger } = commit;
        let version = self.next_version();
        let removed: HashSet<&str> = remove.iter().map(|file| file.name.as_str()).collect();
        let kept = self.files.iter().filter(|file| !removed.contains(file.name.as_str()));
        let mut files: Vec<DataFile> = kept.cloned().collect();
        if files.len() + removed.len() != self.files.len() {
            return Err(Error::Conflict(self.folder.to_string()));
        }
        ledger.changes.record(version, &changed);
        let nonce = Uuid::new_v4().as_u64_pair().1 & ((1 << LEDGER_NONCE_BITS) - 1);
        let ledger_id = version << LEDGER_NONCE_BITS | nonce;

        let now = self.lake.clock.now() / MILLISECOND;
        let engine = concat!("Penstock/", env!("CARGO_PKG_VERSION"));
        let mut actions = vec![
            Action::CommitInfo(
                json!({"timestamp": now, "operation": operation, "engineInfo": engine}),
            ),
            Action::Txn(Txn { app_id: LEDGER_APPLICATION.into(), version: ledger_id }),
        ];
        if version == 0 {
            actions.push(Action::Protocol(PROTOCOL));
        }
        if version == 0 || spec != self.spec {
            actions.push(Action::MetaData(Metadata::new(&self.id, &spec)?));
        }
        actions.extend(remove.iter().map(|file| Action::Remove(Remove::new(file, now))));
        actions.extend(add.iter().map(|file| Action::Add(Add::new(file, now))));
        let lines: String = actions.iter().map(|action| format!("{}\n", json!(action))).collect();

        let entry = self.folder.clone().join(LOG_FOLDER).join(delta::commit_name(version));
        self.lake.runtime.block_on(async {
            self.lake.create(&self.ledger_path(ledger_id), ledger.to_bytes()).await?;
            self.lake.create(&entry, lines.into()).await.map_err(|error| match error {
                Error::Storage(object_store::Error::AlreadyExists { .. }) => {
                    Error::Conflict(self.folder.to_string())
                }
                other => other,
            })
        })?;
        files.extend(add);
        let (lake, folder, id) = (self.lake.clone(), self.folder.clone(), self.id.clone());
        Ok(Snapshot { lake, folder, id, version: Some(version), spec, files, ledger })
    }
}
