//! Batches in, Parquet files out, from any number of threads and in bounded memory.

mod buffer;

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{cast, max, min};
use arrow::datatypes::{DataType, Int64Type};
use object_store::path::Path;
use penstock_timeline::RangeSet;
use tokio::task::JoinHandle;

use crate::threads::{lock, on_threads};
use crate::{DataFile, Extras, Lake, Result, Snapshot, TableSpec, encode, first_key};
use buffer::{Buffer, FilePlan, Piece};

/// Files being written and synced while the next ones are encoded.
const MAX_UPLOADS: usize = 4;

/// Writes files into a table's folder. They belong to the table only once a commit adds them.
/// A writer dropped before it has finished deletes what it wrote.
pub struct TableWriter {
    lake: Lake,
    folder: Path,
    spec: TableSpec,
    is_clustered: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    buffer: Buffer,
    planned: VecDeque<(usize, FilePlan)>,
    plans_made: usize,
    files: Vec<(usize, DataFile)>,
    uploads: VecDeque<JoinHandle<Result<()>>>,
}

#[derive(Default)]
pub struct Written {
    pub files: Vec<DataFile>,
    /// The ranges of time in which rows were pushed.
    pub touched: RangeSet,
}

impl TableWriter {
    pub fn new(table: &Snapshot, spec: &TableSpec) -> Self {
        let (lake, folder) = (table.lake.clone(), table.folder.clone());
        // A keyed table's rows come sorted by key, and stay so.
        let is_clustered = spec.key.is_empty();
        TableWriter { lake, folder, spec: spec.clone(), is_clustered, state: Mutex::default() }
    }

    /// Makes this one of `count` writers that together buffer as much as one does.
    pub fn one_of(self, count: usize) -> Self {
        self.state().buffer.siblings = count - 1;
        self
    }

    /// Keeps the rows in their order, and does not give busy hours files of their own.
    pub(crate) fn unclustered(mut self) -> Self {
        self.is_clustered = false;
        self
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Adds rows in the spec's schema. Within a file, batches stand in the order of `sequence`.
    /// The calling thread encodes any files that are due.
    pub fn push(&self, sequence: u64, batch: RecordBatch) -> Result<()> {
        if batch.num_rows() > 0 {
            let (piece, hours) =
                Piece::new(sequence, batch, &self.spec, self.lake.zone, self.is_clustered);
            let mut state = self.state();
            let plans = state.buffer.add(piece, hours);
            state.plan(plans);
        }
        self.write_planned()
    }

    /// Writes `rows` as one file, on this thread. They do not count as touched.
    pub fn write_apart(&self, rows: RecordBatch) -> Result<()> {
        let count = rows.num_rows();
        let page = |start| rows.slice(start, encode::PAGE_ROWS.min(count - start));
        self.write_file(0, &(0..count).step_by(encode::PAGE_ROWS).map(page).collect::<Vec<_>>())?;
        self.await_uploads(MAX_UPLOADS)
    }

    /// Writes what is left, on up to `threads` threads, and waits until every file is durable.
    pub fn finish(self, threads: usize) -> Result<Written> {
        let planned = {
            let mut state = self.state();
            let plans = state.buffer.drain();
            state.plan(plans);
            state.planned.len()
        };
        on_threads(threads.min(planned), || self.write_planned())?;
        self.await_uploads(0)?;
        let mut state = self.state();
        state.files.sort_by_key(|(number, _)| *number);
        let files = state.files.drain(..).map(|(_, file)| file).collect();
        Ok(Written { files, touched: std::mem::take(&mut state.buffer.touched) })
    }

    /// Like [`TableWriter::finish`], but rows too few for a file of their own go on to `rest`.
    pub fn finish_into(self, rest: &TableWriter, sequence: u64, threads: usize) -> Result<Written> {
        let few = self.state().buffer.take_if_small();
        let written = self.finish(threads)?;
        for plan in few {
            plan.batches()?.into_iter().try_for_each(|batch| rest.push(sequence, batch))?;
        }
        Ok(written)
    }

    fn write_planned(&self) -> Result<()> {
        loop {
            let Some((number, plan)) = self.state().planned.pop_front() else { return Ok(()) };
            self.write_file(number, &plan.batches()?)?;
            self.await_uploads(MAX_UPLOADS)?;
        }
    }

    fn write_file(&self, number: usize, batches: &[RecordBatch]) -> Result<()> {
        let rows = batches.iter().map(|batch| batch.num_rows() as u64).sum();
        let Some(first) = batches.iter().find(|it| it.num_rows() > 0) else { return Ok(()) };
        let key = Some(&self.spec.key).filter(|it| !it.is_empty());
        let (content, stats) = encode::file(&self.spec, batches)?;
        let mut file = DataFile {
            name: DataFile::new_name(),
            bytes: content.len() as u64,
            rows,
            time_bounds: None,
            has_null_time: false,
            extras: Some(Extras::of(batches)),
            first_key: key.map(|key| first_key::of_rows(first, key)).transpose()?,
            stats,
        };
        let time = self.spec.time_position();
        for column in batches.iter().filter_map(|batch| Some(batch.column(time?))) {
            let values = cast(column, &DataType::Int64)?;
            let values = values.as_primitive::<Int64Type>();
            let bounds = min(values).zip(max(values)).into_iter().chain(file.time_bounds);
            file.time_bounds = bounds.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
            file.has_null_time |= column.null_count() > 0;
        }
        let (lake, path) = (self.lake.clone(), self.folder.clone().join(file.name.as_str()));
        let mut state = self.state();
        state.files.push((number, file));
        state
            .uploads
            .push_back(self.lake.runtime.spawn(async move { lake.create(&path, content).await }));
        Ok(())
    }

    fn await_uploads(&self, leaving: usize) -> Result<()> {
        loop {
            let mut state = self.state();
            let too_many = state.uploads.len() > leaving;
            let Some(upload) = state.uploads.pop_front_if(|_| too_many) else { return Ok(()) };
            drop(state);
            self.lake.runtime.block_on(upload).map_err(object_store::Error::from)??;
        }
    }
}

impl State {
    fn plan(&mut self, plans: Vec<FilePlan>) {
        let first = self.plans_made;
        self.plans_made += plans.len();
        self.planned.extend((first..).zip(plans));
    }
}

impl Drop for TableWriter {
    fn drop(&mut self) {
        while self.await_uploads(0).is_err() {}
        self.lake.discard(&self.folder, self.state().files.iter().map(|(_, file)| file));
    }
}
