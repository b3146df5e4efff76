//! Turns loaded rows into changes. A row that equals the stored one is no change.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray, make_comparator};
use penstock_project::hidden;
use penstock_store::{Commit, Snapshot, TableWriter, Written};

use super::runs::{Run, each_key, take_rows};
use crate::rows::{DELETE, RowMaker, UPSERT};
use crate::{KeyedChanges, Loader};

pub(super) struct Comparison<'a> {
    pub loader: &'a Loader<'a>,
    pub maker: &'a RowMaker<'a>,
    pub load: i64,
    /// Keys that the loaded rows lack are deleted.
    pub is_whole: bool,
}

impl Comparison<'_> {
    /// The changes that `rows` make, in a writer that is not finished yet.
    pub fn of(
        &self,
        rows: TableWriter,
        changes: &Snapshot,
        folded: &Snapshot,
    ) -> Result<(TableWriter, KeyedChanges)> {
        let staged = changes.with_files(rows.finish(self.loader.threads)?.files);
        let differences = TableWriter::new(changes, &changes.spec);
        let counts = self.write(folded, &staged, &differences);
        staged.discard(&staged.files);
        Ok((differences, counts?))
    }

    pub fn add_to(
        &self,
        commit: &mut Commit,
        differences: TableWriter,
        counts: &KeyedChanges,
    ) -> Result<()> {
        Written { files: commit.add, touched: commit.changed } =
            differences.finish(self.loader.threads)?;
        commit.ledger.unchanged_at =
            (counts.unchanged > 0).then_some(self.maker.now).or(commit.ledger.unchanged_at);
        Ok(())
    }

    fn write(
        &self,
        folded: &Snapshot,
        loaded: &Snapshot,
        changes: &TableWriter,
    ) -> Result<KeyedChanges> {
        let mut counts = KeyedChanges::default();
        each_key(self.loader, folded, loaded, |batch, runs| {
            let declared = batch.columns()[..folded.spec.schema.fields().len()].iter();
            let comparators =
                declared.map(|column| make_comparator(column, column, Default::default()));
            let comparators = comparators.collect::<Result<Vec<_>, _>>()?;
            let differ = |a, b| comparators.iter().any(|compare| compare(a, b).is_ne());
            let change = |run: &Run| {
                let (count, row, operation) = match (run.stored, run.newest) {
                    (None, Some(new)) => (&mut counts.inserted, new, UPSERT),
                    (Some(old), Some(new)) if differ(old, new) => {
                        (&mut counts.updated, new, UPSERT)
                    }
                    (Some(old), None) if self.is_whole => (&mut counts.deleted, old, DELETE),
                    (_, newest) => {
                        counts.unchanged += u64::from(newest.is_some());
                        return None;
                    }
                };
                *count += 1;
                Some((row, operation))
            };
            let (rows, operations): (Vec<usize>, Vec<&str>) =
                runs.iter().filter_map(change).unzip();
            Ok(changes.push(0, self.as_changes(&take_rows(batch, rows)?, operations)?)?)
        })?;
        Ok(counts)
    }

    fn as_changes(&self, rows: &RecordBatch, operations: Vec<&str>) -> Result<RecordBatch> {
        let operations: ArrayRef = Arc::new(StringArray::from(operations));
        let fields = rows.schema_ref().fields().iter().zip(rows.columns());
        let columns = fields.map(|(field, column)| match field.name().as_str() {
            hidden::OPERATION => operations.clone(),
            hidden::INGESTED_AT => self.maker.now(field, rows.num_rows()),
            hidden::LOAD => Arc::new(Int64Array::from_value(self.load, rows.num_rows())),
            _ => column.clone(),
        });
        Ok(RecordBatch::try_new(rows.schema(), columns.collect())?)
    }
}
