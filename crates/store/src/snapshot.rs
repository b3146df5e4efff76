use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Schema};
use bytes::Bytes;
use object_store::path::Path;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use penstock_timeline::{Range, RangeSet};
use uuid::Uuid;

use crate::delta::log::{DeltaLog, Entry};
use crate::delta::{Action, Add, LEDGER_APPLICATION, PROTOCOL};
use crate::{
    DataFile, Error, Extras, Lake, Ledger, Position, Result, TableSpec, Touched, with_schema,
};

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
    pub ledger_id: u64,
    /// The latest checkpoint that this version is known to have.
    pub checkpointed: Option<u64>,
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
            ledger_id: 0,
            checkpointed: None,
        }
    }

    /// The latest version of a table, or an unborn one with the spec `declared` if it has none.
    pub async fn open(
        lake: &Lake,
        schema: &str,
        name: &str,
        declared: TableSpec,
    ) -> Result<Arc<Self>> {
        let mut snapshot = Snapshot::unborn(lake, schema, name, declared);
        let log = DeltaLog::of(&snapshot.folder);
        let listing = log.list(lake).await?;
        snapshot.checkpointed = listing.checkpoints.last().copied();
        snapshot.version = listing.commits.last().copied().max(snapshot.checkpointed);
        if let Some(latest) = snapshot.version {
            snapshot.replay(log.read(lake, snapshot.checkpointed, latest).await?)?;
            snapshot.ledger = snapshot.read_ledger(snapshot.ledger_id).await?;
        }
        Ok(lake.hold(snapshot))
    }

    fn replay(&mut self, entries: Vec<Entry>) -> Result<()> {
        // A rollback adds a file again, so a removal counts only for the additions before it.
        let (mut added, mut removed) = (Vec::new(), HashMap::new());
        for Entry { path, actions, .. } in entries {
            let foreign = || Error::unreadable(&path, "another program wrote this commit");
            let mut ledger_id = None;
            for action in actions {
                match action {
                    Action::Protocol(protocol) if protocol != PROTOCOL => return Err(foreign()),
                    Action::MetaData(metadata) => {
                        self.spec = metadata.spec(self.lake.zone).ok_or_else(foreign)?;
                        self.id = metadata.id;
                    }
                    Action::Txn(txn) if txn.app_id == LEDGER_APPLICATION => {
                        ledger_id = Some(txn.version)
                    }
                    Action::Add(add) => added.push(add),
                    Action::Remove(remove) => drop(removed.insert(remove.path, added.len())),
                    Action::CommitInfo(_) | Action::Protocol(_) | Action::Txn(_) => {}
                }
            }
            self.ledger_id = ledger_id.ok_or_else(foreign)?;
        }
        let is_live =
            |(at, add): &(usize, Add)| removed.get(&add.path).is_none_or(|after| at >= after);
        let files: Option<_> =
            added.into_iter().enumerate().filter(is_live).map(|(_, add)| add.into_file()).collect();
        self.files =
            files.ok_or_else(|| Error::unreadable(&self.folder, "a file has no time bounds"))?;
        Ok(())
    }

    /// Only `files` of this table, for reading.
    pub fn with_files(&self, files: Vec<DataFile>) -> Snapshot {
        let (lake, folder, id) = (self.lake.clone(), self.folder.clone(), self.id.clone());
        Snapshot {
            lake,
            folder,
            id,
            spec: self.spec.clone(),
            files,
            ledger: Ledger::default(),
            ..*self
        }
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
        self.version_at(consumed).map_or_else(RangeSet::all, |it| self.ledger.changes.since(it))
    }

    /// The same in detail, for the tables behind a keyed one, if that is known.
    pub fn touched_since(&self, consumed: Option<&Position>) -> Option<Touched> {
        match &self.ledger.touched {
            Some(log) => log.since(self.version_at(consumed)?),
            None => self.changed_since(consumed).is_empty().then(Touched::default),
        }
    }

    fn version_at(&self, position: Option<&Position>) -> Option<u64> {
        position
            .filter(|it| it.table_id == self.id && Some(it.version) <= self.version)
            .map(|it| it.version)
    }

    pub fn rows(&self) -> u64 {
        self.files.iter().map(|file| file.rows).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.bytes).sum()
    }

    pub fn extras(&self) -> Extras {
        let mut all = Extras::default();
        self.files.iter().flat_map(|file| &file.extras).for_each(|it| all.add(it));
        all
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
        self.files.iter().filter(|file| ranges.meets(&self.times(file)))
    }

    /// The ranges in which any of `files` may have rows.
    pub fn extent<'a>(&self, files: impl IntoIterator<Item = &'a DataFile>) -> RangeSet {
        files.into_iter().flat_map(|file| self.times(file).iter().collect::<Vec<_>>()).collect()
    }

    /// A file's rows, in today's schema: columns added since it was written are NULL.
    pub fn read(&self, file: &DataFile) -> Result<impl Iterator<Item = Result<RecordBatch>>> {
        const BATCH_ROWS: usize = 8192;
        let batches = self.reader(file)?.with_batch_size(BATCH_ROWS).build()?;
        Ok(batches.map(|batch| with_schema(&batch?, &self.spec.schema)))
    }

    /// The same in one batch, with only the `wanted` columns.
    pub fn read_columns(
        &self,
        file: &DataFile,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<RecordBatch> {
        let positions = |schema: &Schema| -> Vec<usize> {
            (0..schema.fields().len()).filter(|at| wanted(schema.field(*at).name())).collect()
        };
        let reader = self.reader(file)?;
        let columns = ProjectionMask::roots(reader.parquet_schema(), positions(reader.schema()));
        let rows =
            reader.with_projection(columns).with_batch_size(file.rows as usize).build()?.next();
        let rows = rows.ok_or_else(|| Error::unreadable(self.path(file), "it has no rows"))??;
        with_schema(&rows, &self.spec.schema.project(&positions(&self.spec.schema))?.into())
    }

    fn reader(&self, file: &DataFile) -> Result<ParquetRecordBatchReaderBuilder<Bytes>> {
        let bytes = self.lake.runtime.block_on(self.lake.read(&self.path(file)))?;
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        Ok(ParquetRecordBatchReaderBuilder::try_new_with_options(bytes, options)?)
    }

    /// Deletes files that were written but never offered to a commit.
    pub fn discard(&self, files: &[DataFile]) {
        self.lake.discard(&self.folder, files);
    }
}
