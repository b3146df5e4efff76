//! The rows that one file's outcome is put together from.

use anyhow::Result;
use arrow::array::{Array, ArrayRef, DynComparator, RecordBatch, make_comparator};
use arrow::compute::interleave;
use arrow::datatypes::SchemaRef;

/// A batch of the [`Pool`], and a row of that.
pub(super) type Place = (usize, usize);

pub(super) const STORED: usize = 0;
pub(super) const CHANGES: usize = 1;
pub(super) const TRUNCATES: usize = 2;

/// A row of the table.
#[derive(Clone)]
pub(super) struct Row {
    pub place: Place,
    /// The columns that it has left unchanged, and where their values are.
    pub inherited: Vec<(usize, Place)>,
}

impl Row {
    pub fn at(place: Place) -> Self {
        Row { place, inherited: Vec::new() }
    }

    pub fn cell(&self, column: usize) -> Place {
        self.inherited.iter().find(|it| it.0 == column).map_or(self.place, |it| it.1)
    }
}

pub(super) struct Pool {
    /// Of the table. Columns are counted in it.
    pub schema: SchemaRef,
    pub batches: [RecordBatch; 3],
    /// For each column, and each pair of stored rows and changes.
    comparators: Vec<[DynComparator; 3]>,
}

impl Pool {
    /// The first `compared` columns can be.
    pub fn new(schema: SchemaRef, batches: [RecordBatch; 3], compared: usize) -> Result<Self> {
        let mut comparators = Vec::new();
        for field in &schema.fields()[..compared] {
            let between = |a: usize, b: usize| {
                make_comparator(
                    &batches[a][field.name()],
                    &batches[b][field.name()],
                    Default::default(),
                )
            };
            comparators.push([
                between(STORED, STORED)?,
                between(STORED, CHANGES)?,
                between(CHANGES, CHANGES)?,
            ]);
        }
        Ok(Pool { schema, batches, comparators })
    }

    pub fn differ_in(&self, column: usize, a: &Row, b: &Row) -> bool {
        let (a, b) = (a.cell(column), b.cell(column));
        let (a, b) = (a.min(b), a.max(b));
        self.comparators[column][a.0 + b.0](a.1, b.1).is_ne()
    }

    pub fn differences<'a>(&'a self, a: &'a Row, b: &'a Row) -> impl Iterator<Item = usize> {
        (0..self.comparators.len()).filter(|column| self.differ_in(*column, a, b))
    }

    /// No place may be in a batch that lacks the column.
    pub fn gather(&self, name: &str, places: &[Place]) -> Result<ArrayRef> {
        let own = &self.batches[CHANGES][name];
        let sources = self
            .batches
            .each_ref()
            .map(|it| &**it.column_by_name(name).unwrap_or(own) as &dyn Array);
        Ok(interleave(&sources, places)?)
    }

    /// The table's columns at `places`. `exceptions` are the rows among them that inherit values.
    pub fn rows(&self, places: &[Place], exceptions: &[(usize, &Row)]) -> Result<RecordBatch> {
        let column = |(at, field): (usize, &arrow::datatypes::FieldRef)| {
            let mut places = std::borrow::Cow::from(places);
            for (position, row) in exceptions.iter().filter(|(_, row)| row.cell(at) != row.place) {
                places.to_mut()[*position] = row.cell(at);
            }
            self.gather(field.name(), &places)
        };
        let columns = self.schema.fields().iter().enumerate().map(column);
        Ok(RecordBatch::try_new(self.schema.clone(), columns.collect::<Result<_>>()?)?)
    }

    pub fn rows_of<'a>(&self, rows: impl Iterator<Item = &'a Row> + Clone) -> Result<RecordBatch> {
        let exceptions: Vec<_> =
            rows.clone().enumerate().filter(|(_, it)| !it.inherited.is_empty()).collect();
        self.rows(&rows.map(|it| it.place).collect::<Vec<_>>(), &exceptions)
    }
}
