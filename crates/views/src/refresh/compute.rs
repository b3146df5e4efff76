//! Runs slices side by side, and tries smaller or slower ways with those that fail.

use std::collections::VecDeque;
use std::sync::Mutex;

use anyhow::Result;
use datafusion::common::DataFusionError;
use penstock_ingest::Progress;
use penstock_query::{Effort, Session, conform, is_out_of_memory, message};
use penstock_store::threads::{lock, on_threads};
use penstock_store::{DataFile, Snapshot, TableWriter, Written};
use penstock_timeline::RangeSet;

use crate::slices::{self, Slice};
use crate::{Materialized, Standings};

/// Each running slice buffers its output, so more cores go to each slice and not to more slices.
const MAX_CONCURRENT_SLICES: usize = 4;
/// A query that fails everywhere must not be run once for every interval.
const MAX_SPLITS: usize = 64;

pub(super) struct Computation<'a> {
    pub session: &'a Session,
    pub view: &'a Materialized,
    pub snapshot: &'a Snapshot,
    pub inputs: &'a Standings,
    pub occupied: &'a RangeSet,
    /// Takes the rows of slices that are too small for files of their own.
    pub rest: &'a TableWriter,
    pub progress: &'a dyn Progress,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub done: RangeSet,
    pub files: Vec<DataFile>,
    pub touched: RangeSet,
    pub rows: u64,
    pub failed: RangeSet,
    pub error: Option<String>,
    pub lacked_memory: bool,
}

#[derive(Default)]
struct Work {
    queue: VecDeque<Slice>,
    /// Slices that ran out of memory and cannot be cut further.
    oversized: Vec<Slice>,
    splits: usize,
    outcome: Outcome,
}

/// The outer error is a failure to write, the inner one a failure of the query.
type Attempt = Result<Result<(Written, u64), DataFusionError>>;

impl Computation<'_> {
    pub fn run(&self, slices: Vec<Slice>) -> Result<Outcome> {
        let threads = self.session.threads;
        let workers = slices.len().clamp(1, threads.min(MAX_CONCURRENT_SLICES));
        let work = Mutex::new(Work { queue: slices.into(), ..Work::default() });
        let effort = Effort { threads: threads / workers, hash_joins: true };
        let finished = on_threads(workers, || self.drain(&work, effort));
        let Work { oversized, mut outcome, .. } = std::mem::take(&mut *lock(&work));
        let sort_merge = |slice| {
            let attempt = self.attempt(slice, Effort { threads, hash_joins: false })?;
            self.settle(&mut outcome, slice, attempt)
        };
        match finished.and_then(|()| oversized.into_iter().try_for_each(sort_merge)) {
            Ok(()) => Ok(outcome),
            Err(error) => {
                self.snapshot.discard(&outcome.files);
                Err(error)
            }
        }
    }

    fn drain(&self, work: &Mutex<Work>, effort: Effort) -> Result<()> {
        loop {
            let Some(slice) = lock(work).queue.pop_front() else { return Ok(()) };
            let attempt = self.attempt(slice, effort).inspect_err(|_| lock(work).queue.clear())?;
            let mut work = lock(work);
            let may_split = attempt.as_ref().is_err_and(|error| !is_storage_failure(error))
                && work.splits < MAX_SPLITS;
            match may_split.then(|| slices::split(self.view, slice, self.occupied)).flatten() {
                Some(parts) => {
                    work.splits += 1;
                    work.queue.extend(parts);
                }
                None if attempt.as_ref().is_err_and(is_out_of_memory) => work.oversized.push(slice),
                None => self.settle(&mut work.outcome, slice, attempt)?,
            }
        }
    }

    fn attempt(&self, slice: Slice, effort: Effort) -> Attempt {
        let (view, zone) = (self.view, self.snapshot.lake.zone);
        let plan = slices::limit(view, view.plan.clone(), slice.range, self.inputs, zone, false);
        let batches = match plan.and_then(|plan| self.session.run(&plan, effort)) {
            Ok(batches) => batches,
            Err(error) => return Ok(Err(error)),
        };
        let writer = TableWriter::new(self.snapshot, &self.view.spec)
            .one_of(self.session.threads / effort.threads);
        let mut rows = 0;
        for batch in batches {
            match batch.and_then(|batch| conform(&batch, &self.view.spec.schema)) {
                Ok(batch) => {
                    rows += batch.num_rows() as u64;
                    writer.push(rows, batch)?;
                }
                Err(error) => return Ok(Err(error)),
            }
        }
        let order = slice.range.start.abs_diff(i64::MIN);
        Ok(Ok((writer.finish_into(self.rest, order, effort.threads)?, rows)))
    }

    fn settle(
        &self,
        outcome: &mut Outcome,
        slice: Slice,
        attempt: Result<(Written, u64), DataFusionError>,
    ) -> Result<()> {
        self.progress.advance(slice.bytes);
        match attempt {
            Ok((written, rows)) => {
                outcome.done = outcome.done.union(&slice.range.into());
                outcome.touched = outcome.touched.union(&written.touched);
                outcome.files.extend(written.files);
                outcome.rows += rows;
            }
            Err(error) if is_storage_failure(&error) => return Err(error.into()),
            Err(error) => {
                outcome.failed = outcome.failed.union(&slice.range.into());
                outcome.lacked_memory |= is_out_of_memory(&error);
                outcome.error.get_or_insert_with(|| match is_out_of_memory(&error) {
                    true => {
                        "the query needs more memory than `refresh_memory` in penstock.toml allows"
                            .into()
                    }
                    false => message(&error),
                });
            }
        }
        Ok(())
    }
}

fn is_storage_failure(error: &DataFusionError) -> bool {
    use DataFusionError::{IoError, ObjectStore, ParquetError};
    matches!(error.find_root(), IoError(_) | ObjectStore(_) | ParquetError(_))
}
