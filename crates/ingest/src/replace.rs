//! Takes the rows of given loads out of a table.

use std::collections::BTreeSet;

use anyhow::Result;
use arrow::array::{AsArray, BooleanArray};
use arrow::compute::{filter, filter_record_batch, not};
use arrow::datatypes::Int64Type;
use penstock_project::hidden;
use penstock_store::{Commit, Snapshot, TableWriter, ranges_of};

/// Adds to `commit` the rewriting of every file that has rows of `loads`, and counts those rows.
pub(crate) fn drop_loads(
    table: &Snapshot,
    loads: &[i64],
    commit: &mut Commit,
    threads: usize,
) -> Result<u64> {
    if loads.is_empty() {
        return Ok(0);
    }
    let loads: BTreeSet<i64> = loads.iter().copied().collect();
    let (load_position, time) =
        (table.spec.schema.index_of(hidden::LOAD)?, table.spec.time_position());
    let survivors = TableWriter::new(table, &table.spec);
    let mut total = 0;
    for (sequence, file) in (0..).zip(&table.files) {
        if loads.range(file.integer_bounds(hidden::LOAD)).next().is_none() {
            continue;
        }
        let mut kept = Vec::new();
        for batch in table.read(file)? {
            let batch = batch?;
            let load_column = batch.column(load_position).as_primitive::<Int64Type>();
            let is_dropped = BooleanArray::from_unary(load_column, |load| loads.contains(&load));
            if let Some(time) = time {
                let times = filter(batch.column(time), &is_dropped)?;
                commit.changed = commit.changed.union(&ranges_of(&times, table.lake.zone));
            }
            kept.push(filter_record_batch(&batch, &not(&is_dropped)?)?);
        }
        let dropped = file.rows - kept.iter().map(|batch| batch.num_rows() as u64).sum::<u64>();
        if dropped > 0 {
            total += dropped;
            commit.remove.push(file.clone());
            kept.into_iter().try_for_each(|batch| survivors.push(sequence, batch))?;
        }
    }
    commit.add.extend(survivors.finish(threads)?.files);
    Ok(total)
}
