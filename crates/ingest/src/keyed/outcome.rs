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
use super::pool::{CHANGES, Place, Pool, Row, STORED};

/// From when the rows hold that a table started with.
const ALWAYS: Instant = 0;
const FILE_ROWS: usize = 256 << 10;
const FILE_BYTES: usize = 32 << 20;

/// What becomes a [`Touched`].
struct Times<'a> {
    pool: &'a Pool,
    rows: Vec<Instant>,
    columns: Vec<Vec<Instant>>,
}

impl<'a> Times<'a> {
    fn new(pool: &'a Pool) -> Self {
        Times { pool, rows: Vec::new(), columns: vec![Vec::new(); pool.schema.fields().len()] }
    }

    /// Unless it is an `update` of one row to another, a row came or went at `time`.
    fn add(&mut self, update: Option<(&Row, &Row)>, time: Instant) {
        match update {
            Some((old, new)) => {
                self.pool.differences(old, new).for_each(|at| self.columns[at].push(time))
            }
            None => self.rows.push(time),
        }
    }

    fn into_touched(self, ranges: impl Fn(Vec<Instant>) -> RangeSet) -> Touched {
        let columns =
            self.pool.schema.fields().iter().zip(self.columns).filter(|(_, it)| !it.is_empty());
        Touched {
            rows: ranges(self.rows),
            columns: columns.map(|(field, it)| (field.name().clone(), ranges(it))).collect(),
        }
    }
}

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
        let mut touched = Times::new(pool);
        for edit in &self.edits {
            let old = edit.replaces.then(|| Row::at((STORED, edit.at)));
            match old
                .as_ref()
                .zip(edit.row.as_ref())
                .filter(|(old, new)| time_of(old) == time_of(new))
            {
                Some((old, new)) => touched.add(Some((old, new)), time_of(new)),
                None => old.iter().chain(&edit.row).for_each(|row| touched.add(None, time_of(row))),
            }
        }
        touched.into_touched(|times| match time {
            None if !times.is_empty() => RangeSet::all(),
            _ => ranges_of_instants(times),
        })
    }

    /// The rows for `NAME_changes`, and the times from which they hold.
    pub fn step_rows(&self, merge: &Merge) -> Result<(RecordBatch, Touched)> {
        let (steps, schema, zone) =
            (&self.steps, &merge.changes.spec.schema, merge.changes.lake.zone);
        if steps.is_empty() {
            return Ok((RecordBatch::new_empty(schema.clone()), Touched::default()));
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
        let changes = steps
            .iter()
            .zip(starts)
            .map(|(step, start)| (step.before.as_ref().map(|it| (it, &step.row)), start));
        let mut times = Times::new(&self.pool);
        changes.for_each(|(update, start)| times.add(update, start));
        Ok((rows, times.into_touched(ranges_of_instants)))
    }
}
