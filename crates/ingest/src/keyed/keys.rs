//! Compares the keys of rows in two batches.

use std::cmp::Ordering;
use std::ops::Range;

use anyhow::Result;
use arrow::array::{ArrayRef, DynComparator, RecordBatch, UInt32Array, make_comparator};
use arrow::compute::{SortColumn, lexsort_to_indices, take_record_batch};

pub(super) fn columns(rows: &RecordBatch, names: &[String]) -> Vec<ArrayRef> {
    names.iter().map(|name| rows[name].clone()).collect()
}

/// The order of the rows, with NULLs first.
pub(super) fn order(by: Vec<ArrayRef>) -> Result<UInt32Array> {
    let by: Vec<_> = by.into_iter().map(|values| SortColumn { values, options: None }).collect();
    Ok(lexsort_to_indices(&by, None)?)
}

pub(super) fn sorted(rows: &RecordBatch, by: &[String]) -> Result<RecordBatch> {
    Ok(take_record_batch(rows, &order(columns(rows, by))?)?)
}

pub(super) struct Keys(Vec<DynComparator>);

impl Keys {
    pub fn new(left: &[ArrayRef], right: &[ArrayRef]) -> Result<Self> {
        let pairs = left.iter().zip(right).map(|(a, b)| make_comparator(a, b, Default::default()));
        Ok(Keys(pairs.collect::<Result<_, _>>()?))
    }

    pub fn compare(&self, left: usize, right: usize) -> Ordering {
        self.0.iter().map(|it| it(left, right)).find(|it| it.is_ne()).unwrap_or(Ordering::Equal)
    }

    /// The first of some sorted rows on the left that is not before `right`. It is quick if that
    /// is near their start.
    pub fn seek(&self, Range { mut start, end }: Range<usize>, right: usize) -> usize {
        let mut step = 1;
        while start + step <= end && self.compare(start + step - 1, right).is_lt() {
            (start, step) = (start + step, step * 2);
        }
        while step > 1 {
            step /= 2;
            if start + step <= end && self.compare(start + step - 1, right).is_lt() {
                start += step;
            }
        }
        start
    }
}
