//! Rows that are acknowledged, but not in a commit yet.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{RecordBatch, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{FieldRef, SchemaRef};
use penstock_timeline::{END, NULL_TIME, RangeSet};

use crate::time::Hours;
use crate::{DataFile, Result, Snapshot, Touched, instants};

/// Some rows of a tail. Like a file, it never changes.
#[derive(Debug)]
pub struct Chunk {
    /// No other chunk in this process has it.
    pub id: u64,
    pub batch: RecordBatch,
    pub bytes: usize,
    /// The ranges of the table's time in which it may have rows.
    pub times: RangeSet,
}

impl Chunk {
    /// `batch` has the schema of `table`.
    pub fn new(batch: RecordBatch, table: &Snapshot) -> Arc<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let zone = table.lake.zone;
        let times = table.spec.time_position().map_or_else(RangeSet::all, |time| {
            Hours::of(&instants(batch.column(time), zone), 0, zone).touched
        });
        let (id, bytes) = (MADE.fetch_add(1, Ordering::Relaxed), batch.get_array_memory_size());
        Arc::new(Chunk { id, batch, bytes, times })
    }

    /// It may yet be merged with its neighbours.
    pub fn is_small(&self) -> bool {
        self.batch.num_rows() < 1024 && self.bytes < 1 << 20
    }

    /// Of the rows that have a time.
    pub fn earliest(&self) -> i64 {
        self.times.iter().map(|range| range.start).find(|it| *it != NULL_TIME).unwrap_or(END)
    }
}

/// A table at one moment: a Delta version, and the tail after that version's log position.
#[derive(Clone, Debug)]
pub struct Pinned {
    pub snapshot: Arc<Snapshot>,
    pub tail: Vec<Arc<Chunk>>,
    pub unfolded: Option<Arc<Unfolded>>,
}

/// What a keyed table's unflushed changes do to it, beyond the rows that they put in its tail.
#[derive(Debug, Default)]
pub struct Unfolded {
    /// By a file's name, the positions of its rows that are replaced or deleted, in order.
    pub outdated: HashMap<String, Vec<u32>>,
    /// `None` unless they were compared with the stored rows.
    pub touched: Option<Touched>,
}

impl Pinned {
    pub fn rows(&self) -> u64 {
        let outdated = self.snapshot.files.iter().map(|it| self.outdated(it).len()).sum::<usize>();
        let unflushed = self.tail.iter().map(|it| it.batch.num_rows()).sum::<usize>();
        self.snapshot.rows() + unflushed as u64 - outdated as u64
    }

    pub fn touched(&self) -> Option<&Touched> {
        self.unfolded.as_ref()?.touched.as_ref()
    }

    pub fn outdated(&self, file: &DataFile) -> &[u32] {
        self.unfolded.as_ref().and_then(|it| it.outdated.get(&file.name)).map_or(&[], |it| it)
    }

    pub fn tail_times(&self) -> RangeSet {
        self.tail.iter().flat_map(|chunk| chunk.times.iter()).collect()
    }
}

impl From<Arc<Snapshot>> for Pinned {
    fn from(snapshot: Arc<Snapshot>) -> Self {
        Pinned { snapshot, tail: Vec::new(), unfolded: None }
    }
}

/// The columns of `batch` that `schema` names, in its types. Those that it lacks are NULL.
pub fn with_schema(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let column = |field: &FieldRef| match batch.column_by_name(field.name()) {
        Some(column) => cast(column, field.data_type()),
        None => Ok(new_null_array(field.data_type(), batch.num_rows())),
    };
    let columns = schema.fields().iter().map(column).collect::<Result<_, _>>()?;
    let rows = arrow::array::RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &rows)?)
}
