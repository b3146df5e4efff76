//! Deals sorted changes out to the files that they belong in.

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{concat_batches, take};
use penstock_store::{DataFile, Snapshot};

use super::keys::{self, Keys};
use super::merge::{Merge, Mode};
use crate::Batches;

/// A thread holds about this much of a load at a time.
const UNIT_ROWS: usize = 480_000;
const UNIT_BYTES: usize = 64 << 20;

/// A table's files in the order of their keys.
pub(super) struct Shelf<'a> {
    pub files: Vec<&'a DataFile>,
    first_keys: Vec<ArrayRef>,
}

impl<'a> Shelf<'a> {
    pub fn of(table: &'a Snapshot) -> Result<Self> {
        let first_keys = table.first_keys()?;
        let order = keys::order(first_keys.clone())?;
        let first_keys = first_keys.iter().map(|it| take(it, &order, None));
        Ok(Shelf {
            files: order.values().iter().map(|at| &table.files[*at as usize]).collect(),
            first_keys: first_keys.collect::<Result<_, _>>()?,
        })
    }

    /// The files that may hold any of these keys.
    pub fn holding(&self, key: &[ArrayRef]) -> Result<Vec<&'a DataFile>> {
        let (keys, count) = (Keys::new(&self.first_keys, key)?, self.files.len());
        let place = |row| match keys.seek(0..count, row) {
            at if at < count && keys.compare(at, row).is_eq() => Some(at),
            at => at.checked_sub(1),
        };
        let places: std::collections::BTreeSet<usize> =
            (0..key[0].len()).filter_map(place).collect();
        Ok(places.into_iter().map(|at| self.files[at]).collect())
    }
}

/// All the changes to a range of keys, and where that range is stored.
pub(super) struct Unit<'a> {
    pub file: Option<&'a DataFile>,
    /// If the file has too many changes for one unit, this one's share of its rows.
    pub share: Option<RecordBatch>,
    pub changes: RecordBatch,
}

pub(super) struct Units<'a> {
    merge: &'a Merge<'a>,
    shelf: Shelf<'a>,
    sorted: Batches,
    /// Changes that were read, but not dealt out.
    pending: RecordBatch,
    next_file: usize,
    /// The rows of that file that no unit has, once one has some.
    unshared: Option<RecordBatch>,
}

pub(super) fn bytes_of(rows: &RecordBatch) -> usize {
    rows.columns().iter().map(|it| it.to_data().get_slice_memory_size().unwrap_or(0)).sum()
}

fn split_off(rows: &mut RecordBatch, count: usize) -> RecordBatch {
    let first = rows.slice(0, count);
    *rows = rows.slice(count, rows.num_rows() - count);
    first
}

impl<'a> Units<'a> {
    pub fn new(merge: &'a Merge<'a>, sorted: Batches) -> Result<Self> {
        let pending = RecordBatch::new_empty(merge.changes.spec.schema.clone());
        Ok(Units {
            merge,
            shelf: Shelf::of(merge.folded)?,
            sorted,
            pending,
            next_file: 0,
            unshared: None,
        })
    }

    fn key_of(&self, rows: &RecordBatch) -> Vec<ArrayRef> {
        keys::columns(rows, &self.merge.folded.spec.key)
    }

    /// Each file gets a unit, even one without changes.
    pub fn next(&mut self) -> Result<Option<Unit<'a>>> {
        if self.next_file >= self.shelf.files.len().max(1) {
            return Ok(None);
        }
        let file = self.shelf.files.get(self.next_file).copied();
        loop {
            let (mut changes, is_all) = self.gather()?;
            if is_all {
                self.next_file += 1;
                return Ok(Some(Unit { file, share: self.unshared.take(), changes }));
            }
            // The last key may go on in the next batch.
            let (key, last) = (self.key_of(&changes), changes.num_rows() - 1);
            let finished = Keys::new(&key, &key)?.seek(0..last, last);
            let unit = split_off(&mut changes, finished);
            self.pending = changes;
            if finished > 0 {
                let share = file.map(|file| self.share_before(file, &key, last)).transpose()?;
                return Ok(Some(Unit { file, share, changes: unit }));
            }
            if self.merge.mode != Mode::Steps && self.merge.order.is_none() {
                split_off(&mut self.pending, last);
            }
        }
    }

    /// The next changes to the current file, and whether they are its last.
    fn gather(&mut self) -> Result<(RecordBatch, bool)> {
        let (mut taken, mut rows, mut bytes) = (Vec::new(), 0, 0);
        let least = 2 * self.pending.num_rows();
        let is_all = loop {
            let count = match self.next_file + 1 {
                next if next < self.shelf.files.len() => {
                    let keys = Keys::new(&self.key_of(&self.pending), &self.shelf.first_keys)?;
                    keys.seek(0..self.pending.num_rows(), next)
                }
                _ => self.pending.num_rows(),
            };
            bytes += bytes_of(taken.push_mut(split_off(&mut self.pending, count)));
            rows += count;
            if self.pending.num_rows() > 0 {
                break true;
            }
            // Changes that came as one batch are in memory anyway.
            if taken.len() > 2 && rows > least && (rows > UNIT_ROWS || bytes > UNIT_BYTES) {
                break false;
            }
            let Some(batch) = self.sorted.next() else { break true };
            self.pending = batch?;
        };
        Ok((concat_batches(self.pending.schema_ref(), &taken)?, is_all))
    }

    fn share_before(
        &mut self,
        file: &DataFile,
        key: &[ArrayRef],
        row: usize,
    ) -> Result<RecordBatch> {
        let read = || self.merge.folded.read_columns(file, |_| true);
        let mut rest = self.unshared.take().map_or_else(read, Ok)?;
        let count = Keys::new(&self.key_of(&rest), key)?.seek(0..rest.num_rows(), row);
        let share = split_off(&mut rest, count);
        self.unshared = Some(rest);
        Ok(share)
    }
}
