//! A keyed table's rows and newer rows, side by side, key by key.

use anyhow::Result;
use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, partition, take_record_batch};
use penstock_project::hidden;
use penstock_store::Snapshot;

use crate::Loader;

/// The rows of one key, as positions in a batch. At least one is there.
pub(super) struct Run {
    pub stored: Option<usize>,
    pub newest: Option<usize>,
}

/// Hands `visit` every key of `folded` and `newer`, in order. Batches have the schema of `newer`,
/// whose `_load` orders its rows.
pub(super) fn each_key(
    loader: &Loader,
    folded: &Snapshot,
    newer: &Snapshot,
    mut visit: impl FnMut(&RecordBatch, &[Run]) -> Result<()>,
) -> Result<()> {
    let schema = &newer.spec.schema;
    // Read with this schema, the stored rows have a NULL `_load`, which sorts first.
    let stored = Snapshot { spec: newer.spec.clone(), ..folded.clone() };
    let order: Vec<&str> =
        folded.spec.key.iter().map(String::as_str).chain([hidden::LOAD]).collect();
    let load = schema.index_of(hidden::LOAD)?;
    let mut batches = loader.sorter.sort(&[stored, newer.clone()], &order)?.peekable();
    let mut unfinished = RecordBatch::new_empty(schema.clone());
    while let Some(batch) = batches.next() {
        let batch = concat_batches(schema, [&unfinished, &batch?])?;
        let key: Vec<ArrayRef> = folded.spec.key.iter().map(|name| batch[name].clone()).collect();
        let mut ranges = partition(&key)?.ranges();
        // The last key may go on in the next batch. Only its first and last row matter.
        if let Some(range) = ranges.pop_if(|_| batches.peek().is_some()) {
            let ends = UInt32Array::from(vec![range.start as u32, range.end as u32 - 1]);
            unfinished = take_record_batch(&batch, &ends)?;
        }
        let is_stored = |row: &usize| batch.column(load).is_null(*row);
        let run = |range: std::ops::Range<usize>| Run {
            stored: Some(range.start).filter(is_stored),
            newest: Some(range.end - 1).filter(|row| !is_stored(row)),
        };
        visit(&batch, &ranges.into_iter().map(run).collect::<Vec<_>>())?;
    }
    Ok(())
}

pub(super) fn take_rows(
    batch: &RecordBatch,
    rows: impl IntoIterator<Item = usize>,
) -> Result<RecordBatch> {
    Ok(take_record_batch(
        batch,
        &UInt32Array::from_iter_values(rows.into_iter().map(|row| row as u32)),
    )?)
}
