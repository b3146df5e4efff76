//! A change of key is a delete and an insert. If the insert leaves a large value out as unchanged,
//! it gets the one that the deleted row had.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{concat_batches, filter_record_batch, take, take_record_batch};
use arrow::row::{RowConverter, Rows, SortField};
use penstock_decode::{LogPosition, Operation};
use penstock_project::hidden;
use penstock_store::{Snapshot, with_schema};

use super::keys;
use super::merge::{Merge, Source, operations};
use super::units::Shelf;

const ROWS_SEARCHED: u64 = 1 << 20;

fn position(rows: &RecordBatch, row: usize) -> Option<&str> {
    let positions = rows.column_by_name(hidden::POSITION)?.as_string::<i32>();
    positions.is_valid(row).then(|| positions.value(row))
}

/// The moves in `source`, as arrivals.
pub(super) fn completed(merge: &Merge, source: &Source) -> Result<RecordBatch> {
    let (schema, key) = (&merge.changes.spec.schema, &merge.folded.spec.key);
    let kinds =
        key.iter().map(|it| Ok(SortField::new(schema.field_with_name(it)?.data_type().clone())));
    let converter = RowConverter::new(kinds.collect::<Result<_>>()?)?;
    let keys_of = |rows: &RecordBatch| converter.convert_columns(&keys::columns(rows, key));

    let pairs = source.with_operation(|it| matches!(it, Operation::Delete | Operation::Move))?;
    let (mut deletes, mut left, mut unpaired) = (HashMap::new(), Vec::new(), HashSet::new());
    for (row, (operation, _)) in operations(&pairs).enumerate() {
        match (operation, position(&pairs, row)) {
            (Operation::Delete, at) if unpaired.remove(&at) => left.push(row as u32),
            (Operation::Delete, at) => drop(deletes.insert(at, row as u32)),
            (_, at) if let Some(delete) = deletes.remove(&at) => left.push(delete),
            (_, at) => drop(unpaired.insert(at)),
        }
    }
    let left = take_record_batch(&pairs, &UInt32Array::from(left))?;
    let left_keys = keys_of(&left)?;
    let left_keys: HashSet<_> = left_keys.iter().collect();
    let was_left = |rows: &RecordBatch| -> Result<BooleanBuffer> {
        Ok(keys_of(rows)?.iter().map(|it| left_keys.contains(&it)).collect())
    };

    let mut batches = Vec::new();
    for file in Shelf::of(merge.folded)?.holding(&keys::columns(&left, key))? {
        let rows = merge.folded.read_columns(file, |_| true)?;
        batches.push(with_schema(&filter_record_batch(&rows, &was_left(&rows)?.into())?, schema)?);
    }
    let changes = source.select(|rows| {
        Ok(&was_left(rows)? | &operations(rows).map(|it| it.0 == Operation::Move).collect())
    })?;
    batches.push(in_log_order(changes)?);
    let earlier = earlier_deletes(merge.changes, unpaired)?;
    let rows = concat_batches(schema, [&earlier].into_iter().chain(&batches))?;
    follow(&rows, &keys_of(&rows)?, earlier.num_rows())
}

/// The two halves of a move have two keys, so a topic's partitions can swap them.
fn in_log_order(changes: RecordBatch) -> Result<RecordBatch> {
    let (mut deleted, mut is_swapped) = (HashSet::new(), false);
    let operations: Vec<Operation> = operations(&changes).map(|it| it.0).collect();
    for (row, operation) in operations.iter().enumerate() {
        deleted.extend((*operation == Operation::Delete).then(|| position(&changes, row)));
        is_swapped |= *operation == Operation::Move && !deleted.contains(&position(&changes, row));
    }
    let mut order: Vec<u32> = (0..changes.num_rows() as u32).collect();
    if is_swapped {
        order.sort_by_key(|row| {
            (position(&changes, *row as usize), operations[*row as usize] == Operation::Move)
        });
    }
    Ok(take_record_batch(&changes, &UInt32Array::from(order))?)
}

/// The recent deletes at these positions, which hold the values that they deleted.
fn earlier_deletes(
    changes: &Snapshot,
    mut positions: HashSet<Option<&str>>,
) -> Result<RecordBatch> {
    let (mut found, mut searched) = (Vec::new(), 0);
    positions.remove(&None);
    for file in changes.files.iter().rev() {
        if positions.is_empty() || searched > ROWS_SEARCHED {
            break;
        }
        for rows in changes.read(file)? {
            let rows = rows?;
            let is_wanted = |(row, (operation, _))| {
                let known = position(&rows, row).filter(|_| operation == Operation::Delete);
                known.is_some_and(|it| HashSet::<Option<&str>>::contains(&positions, &Some(it)))
            };
            let wanted: BooleanBuffer = operations(&rows).enumerate().map(is_wanted).collect();
            let wanted = found.push_mut(filter_record_batch(&rows, &wanted.into())?);
            positions.retain(|it| (0..wanted.num_rows()).all(|row| position(wanted, row) != *it));
        }
        searched += file.rows;
    }
    Ok(concat_batches(&changes.spec.schema, &found)?)
}

/// Goes through the `earlier` deletes, stored rows and then changes, keeping for each key the row that has each value.
fn follow(rows: &RecordBatch, keys: &Rows, earlier: usize) -> Result<RecordBatch> {
    let (mut held, mut deleted, mut moved) = (HashMap::new(), HashMap::new(), Vec::new());
    let mut latest = HashMap::new();
    deleted.extend(
        (0..earlier)
            .map(|row| (position(rows, row), Some(vec![Some(row as u32); rows.num_columns()]))),
    );
    for (row, (operation, unchanged)) in operations(rows).enumerate().skip(earlier) {
        let last = latest.entry(keys.row(row)).or_insert(None);
        if position(rows, row)
            .zip(*last)
            .is_some_and(|(own, last)| LogPosition::is_before(own, last))
        {
            continue;
        }
        *last = position(rows, row);
        let before: Option<Vec<Option<u32>>> = match operation {
            Operation::Delete => {
                deleted.insert(position(rows, row), held.remove(&keys.row(row)));
                continue;
            }
            Operation::Move => deleted.remove(&position(rows, row)).flatten(),
            _ => held.remove(&keys.row(row)),
        };
        let mut cells = vec![Some(row as u32); rows.num_columns()];
        for at in
            Operation::unchanged(unchanged).filter_map(|it| rows.schema_ref().index_of(&it).ok())
        {
            cells[at] = before.as_ref().and_then(|it| it[at]);
        }
        moved.extend((operation == Operation::Move).then(|| cells.clone()));
        held.insert(keys.row(row), cells);
    }
    let fields = rows.schema_ref().fields();
    let spell = |cells: &Vec<Option<u32>>| {
        let missing = fields.iter().zip(cells).filter(|(_, it)| it.is_none());
        Operation::Arrival.leaving_out(missing.map(|(field, _)| field.name().as_str()))
    };
    let column = |(at, values): (usize, &ArrayRef)| match fields[at].name().as_str() {
        hidden::OPERATION => {
            Ok(Arc::new(StringArray::from_iter_values(moved.iter().map(spell))) as _)
        }
        _ => take(values, &moved.iter().map(|it| it[at]).collect::<UInt32Array>(), None),
    };
    let columns = rows.columns().iter().enumerate().map(column);
    Ok(RecordBatch::try_new(rows.schema(), columns.collect::<Result<_, _>>()?)?)
}
