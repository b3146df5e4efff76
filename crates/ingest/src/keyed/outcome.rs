//! A decision as rows, and as the ranges of time that it touches.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::*;
use arrow::compute::kernels::zip::zip;
use arrow::compute::{cast, nullif};
use arrow::datatypes::FieldRef;
use penstock_decode::Operation;
use penstock_project::hidden;
use penstock_store::{Touched, instants, ranges_of_instants};
use penstock_timeline::{Instant, NULL_TIME, RangeSet};

use super::decide::{Decision, Edit};
use super::merge::Merge;
use super::pool::{CHANGES, Place, Row, STORED};

/// From when the rows hold that a table started with.
const ALWAYS: Instant = 0;
const FILE_ROWS: usize = 256 << 10;
const FILE_BYTES: usize = 32 << 20;

impl Decision<'_> {
    /// The rows that take the file's place, for one new file at a time.
    pub fn rewrite(&self, mut write: impl FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let [stored, changes, _] = &self.pool.batches;
        let (mut places, mut exceptions, mut next) =
            (Vec::with_capacity(stored.num_rows()), Vec::new(), 0);
        for Edit { at, replaces, row } in &self.edits {
            places.extend((next..*at).map(|row| (STORED, row)));
            if let Some(row) = row {
                exceptions.extend((!row.inherited.is_empty()).then_some((places.len(), row)));
                places.push(row.place);
            }
            next = at + usize::from(*replaces);
        }
        places.extend((next..stored.num_rows()).map(|row| (STORED, row)));
        let bytes = super::units::bytes_of(stored) + super::units::bytes_of(changes);
        let bytes = bytes / (stored.num_rows() + changes.num_rows()).max(1) * places.len();
        let files = places.len().div_ceil(FILE_ROWS).max(bytes.div_ceil(FILE_BYTES)).max(1);
        let size = places.len().div_ceil(files).max(1);
        for (start, part) in (0..).step_by(size).zip(places.chunks(size)) {
            let own = exceptions.iter().filter(|(at, _)| (start..start + size).contains(at));
            write(
                self.pool
                    .rows(part, &own.map(|(at, row)| (at - start, *row)).collect::<Vec<_>>())?,
            )?;
        }
        Ok(())
    }

    pub fn new_rows(&self) -> Result<RecordBatch> {
        self.pool.rows_of(self.edits.iter().filter_map(|it| it.row.as_ref()))
    }

    /// The keys that are left deleted, each followed by its delete's rank.
    pub fn deleted_keys(&self, merge: &Merge) -> Result<Option<Vec<ArrayRef>>> {
        let Some(order) = merge.order.filter(|_| !self.deleted.is_empty()) else { return Ok(None) };
        let (keys, ranks): (Vec<Place>, Vec<Place>) = self.deleted.iter().copied().unzip();
        let key = merge.folded.spec.key.iter().map(|name| self.pool.gather(name, &keys));
        key.chain([self.pool.gather(order, &ranks)]).collect::<Result<_>>().map(Some)
    }

    pub fn touched(&self, merge: &Merge) -> Touched {
        let (pool, time) = (&self.pool, merge.folded.spec.time_position());
        let times = time.map(|at| {
            [STORED, CHANGES].map(|batch| {
                instants(&pool.batches[batch][pool.schema.field(at).name()], merge.folded.lake.zone)
            })
        });
        let time_of = |row: &Row| match time.map(|at| row.cell(at)).zip(times.as_ref()) {
            Some(((batch, row), times)) => times[batch][row],
            None => NULL_TIME,
        };
        let (mut rows, mut columns) = (Vec::new(), vec![Vec::new(); pool.schema.fields().len()]);
        for edit in &self.edits {
            let old = edit.replaces.then(|| Row::at((STORED, edit.at)));
            match old
                .as_ref()
                .zip(edit.row.as_ref())
                .filter(|(old, new)| time_of(old) == time_of(new))
            {
                Some((old, new)) => {
                    pool.differences(old, new).for_each(|at| columns[at].push(time_of(new)))
                }
                None => rows.extend(old.iter().chain(&edit.row).map(time_of)),
            }
        }
        let ranges = |times: Vec<Instant>| match time {
            None if !times.is_empty() => RangeSet::all(),
            _ => ranges_of_instants(times),
        };
        let columns = pool.schema.fields().iter().zip(columns).filter(|(_, it)| !it.is_empty());
        Touched {
            rows: ranges(rows),
            columns: columns.map(|(field, it)| (field.name().clone(), ranges(it))).collect(),
        }
    }

    /// The rows for `NAME_changes`, and the times from which they hold.
    pub fn step_rows(&self, merge: &Merge) -> Result<(RecordBatch, RangeSet)> {
        let (steps, schema, zone) =
            (&self.steps, &merge.changes.spec.schema, merge.changes.lake.zone);
        if steps.is_empty() {
            return Ok((RecordBatch::new_empty(schema.clone()), RangeSet::default()));
        }
        let values = self.pool.rows_of(steps.iter().map(|it| &it.row))?;
        let has_no_cause: BooleanArray = steps.iter().map(|it| Some(it.cause.is_none())).collect();
        let causes: Vec<Place> = steps.iter().map(|it| it.cause.unwrap_or((CHANGES, 0))).collect();
        let of_cause = |name: &str| match self.pool.batches[CHANGES].column_by_name(name) {
            Some(column) if !has_no_cause.has_false() => {
                Ok(new_null_array(column.data_type(), steps.len()))
            }
            _ => anyhow::Ok(nullif(&self.pool.gather(name, &causes)?, &has_no_cause)?),
        };
        let or_time = |times: ArrayRef, when: &BooleanArray, time: Instant| {
            let time = cast(&Int64Array::from(vec![time]), times.data_type())?;
            anyhow::Ok(zip(when, &Scalar::new(time), &times)?)
        };
        let column = |field: &FieldRef| -> Result<ArrayRef> {
            Ok(match field.name().as_str() {
                hidden::OPERATION => {
                    let operation =
                        |is_delete| if is_delete { Operation::Delete } else { Operation::Upsert };
                    Arc::new(StringArray::from_iter_values(
                        steps.iter().map(|it| operation(it.is_delete).word()),
                    ))
                }
                hidden::LOAD => Arc::new(Int64Array::from_value(merge.load, steps.len())),
                hidden::SEQUENCE => of_cause(hidden::LOAD)?,
                name @ hidden::INGESTED_AT => or_time(of_cause(name)?, &has_no_cause, merge.now)?,
                name @ hidden::CHANGED_AT => or_time(
                    of_cause(name)?,
                    &steps.iter().map(|it| Some(it.is_initial)).collect(),
                    ALWAYS,
                )?,
                name if hidden::ALL.contains(&name) => of_cause(name)?,
                name => values[name].clone(),
            })
        };
        let rows = RecordBatch::try_new(
            schema.clone(),
            schema.fields().iter().map(column).collect::<Result<_>>()?,
        )?;
        let mut starts = instants(&rows[hidden::INGESTED_AT], zone).to_vec();
        if let Some(changed) = rows.column_by_name(hidden::CHANGED_AT) {
            let changed = instants(changed, zone);
            starts
                .iter_mut()
                .zip(&changed)
                .filter(|(_, it)| **it != NULL_TIME)
                .for_each(|(start, it)| *start = *it);
        }
        Ok((rows, ranges_of_instants(starts)))
    }
}
