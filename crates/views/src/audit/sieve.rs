//! Clears a slice of `unique` as its rows go by. Only one in which two hashes meet needs the query.

use arrow::array::RecordBatch;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use penstock_store::instants;
use penstock_timeline::{Bucket, Range};

use crate::Materialized;

/// A slice with more is left to the query, which can spill.
const MOST_ROWS: usize = 4 << 20;

pub(crate) struct Sieve<'a> {
    columns: &'a [String],
    time: Option<(usize, Bucket)>,
    /// `None` once it cannot tell.
    hashes: Option<Vec<u64>>,
}

impl<'a> Sieve<'a> {
    pub fn of(view: &'a Materialized) -> Self {
        let columns = view.audits.list.iter().find_map(|audit| audit.unique.as_deref());
        let time = view.spec.time_position().zip(view.time.map(|time| time.interval));
        Sieve { columns: columns.unwrap_or_default(), time, hashes: columns.map(|_| Vec::new()) }
    }

    pub fn add(&mut self, rows: &RecordBatch) {
        let Some(mut all) = self.hashes.take().filter(|it| it.len() < MOST_ROWS) else { return };
        let start = all.len();
        all.resize(start + rows.num_rows(), 0);
        let (keys, hashes) = (self.columns.iter().map(|name| &rows[name]), &mut all[start..]);
        let is_hashed = create_hashes(keys, &RandomState::default(), hashes).is_ok();
        if let Some((time, interval)) = self.time {
            let mut around = Range::new(0, 0);
            for (hash, time) in hashes.iter_mut().zip(&instants(rows.column(time), interval.zone)) {
                around = if around.contains(*time) { around } else { interval.around(*time) };
                *hash ^= around.start as u64;
            }
        }
        self.hashes = is_hashed.then_some(all);
    }

    pub fn clears(self) -> bool {
        self.hashes.is_some_and(|mut hashes| {
            hashes.sort_unstable();
            hashes.is_sorted_by(|a, b| a < b)
        })
    }
}
