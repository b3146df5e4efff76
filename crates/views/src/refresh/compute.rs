//! Runs slices side by side, and tries smaller or slower ways with those that fail.

use std::collections::VecDeque;
use std::sync::Mutex;

use anyhow::Result;
use penstock_query::{Effort, conform, is_out_of_memory, is_storage_failure, message};
use penstock_store::threads::{lock, on_threads};
use penstock_store::{DataFile, Failures, Snapshot, TableWriter, Written};
use penstock_timeline::RangeSet;

use super::Refresh;
use crate::audit::Sieve;
use crate::script::Failure;
use crate::slices::{self, Limit, Slice};

/// Each running slice buffers its output, so more cores go to each slice and not to more slices.
const MAX_CONCURRENT_SLICES: usize = 4;
/// A query that fails everywhere must not be run once for every interval.
const MAX_SPLITS: usize = 64;
/// Nor must a script that hangs wait out its timeout for every slice.
const MAX_SCRIPT_FAILURES: usize = 3;

pub(super) struct Computation<'a> {
    pub refresh: &'a Refresh<'a>,
    pub snapshot: &'a Snapshot,
    pub occupied: &'a RangeSet,
    /// Takes the rows of slices that are too small for files of their own.
    pub rest: &'a TableWriter,
    /// In elapsed time. After it, no further slice is begun.
    pub deadline: Option<i64>,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub done: RangeSet,
    pub files: Vec<DataFile>,
    pub touched: RangeSet,
    /// Known to pass `check` and `unique`.
    pub sieved: RangeSet,
    pub rows: u64,
    pub failures: Failures,
    pub lacked_memory: bool,
    pub script_failures: usize,
}

impl Outcome {
    pub fn has_given_up(&self) -> bool {
        self.script_failures >= MAX_SCRIPT_FAILURES
    }
}

#[derive(Default)]
struct Work {
    queue: VecDeque<Slice>,
    /// Of slices that have failed. These are finished whatever the deadline.
    parts: VecDeque<Slice>,
    /// Slices that ran out of memory and cannot be cut further.
    oversized: Vec<Slice>,
    splits: usize,
    outcome: Outcome,
}

struct Computed {
    written: Written,
    rows: u64,
    is_sieved: bool,
}

type Attempt = Result<Computed, Failure>;

impl Computation<'_> {
    /// Takes slices from the front of `queue`.
    pub fn run(&self, queue: &mut VecDeque<Slice>) -> Result<Outcome> {
        let threads = self.refresh.session.threads;
        let workers = queue.len().clamp(1, threads.min(MAX_CONCURRENT_SLICES));
        let work = Mutex::new(Work { queue: std::mem::take(queue), ..Work::default() });
        let effort = Effort { threads: threads / workers, hash_joins: true };
        let finished = on_threads(workers, || self.drain(&work, effort));
        let Work { queue: left, oversized, mut outcome, .. } = std::mem::take(&mut *lock(&work));
        *queue = left;
        let sort_merge = |slice| {
            let attempt = self.attempt(slice, Effort { threads, hash_joins: false }, false)?;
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

    fn next(&self, work: &mut Work) -> Option<Slice> {
        let is_late = self.deadline.is_some_and(|it| it <= self.snapshot.lake.clock.elapsed());
        let stops = is_late && !work.outcome.done.is_empty() || work.outcome.has_given_up();
        work.parts.pop_front().or_else(|| work.queue.pop_front_if(|_| !stops))
    }

    fn parts(&self, slice: Slice) -> Option<Vec<Slice>> {
        slices::split(self.refresh.view, slice, self.occupied)
    }

    fn drain(&self, work: &Mutex<Work>, effort: Effort) -> Result<()> {
        loop {
            let Some(slice) = self.next(&mut lock(work)) else { return Ok(()) };
            let attempt = self.attempt(slice, effort, false).and_then(|attempt| match &attempt {
                // The row that is why may be a neighbour's.
                Err(Failure::Query(error))
                    if !is_storage_failure(error)
                        && !is_out_of_memory(error)
                        && self.parts(slice).is_none() =>
                {
                    self.attempt(slice, effort, true)
                }
                _ => Ok(attempt),
            });
            let attempt = attempt.inspect_err(|_| lock(work).queue.clear())?;
            let mut work = lock(work);
            let error = if let Err(Failure::Query(error)) = &attempt { Some(error) } else { None };
            let may_split =
                error.is_some_and(|it| !is_storage_failure(it)) && work.splits < MAX_SPLITS;
            match self.parts(slice).filter(|_| may_split) {
                Some(parts) => {
                    work.splits += 1;
                    work.parts.extend(parts);
                }
                None if error.is_some_and(is_out_of_memory) => work.oversized.push(slice),
                None => self.settle(&mut work.outcome, slice, attempt)?,
            }
        }
    }

    /// An error is a failure to write.
    fn attempt(&self, slice: Slice, effort: Effort, isolates: bool) -> Result<Attempt> {
        let Refresh { session, view, inputs, .. } = self.refresh;
        let limit = Limit { isolates, ..Limit::of(view, session.lake.zone) };
        let plan = limit.apply(view.plan.clone(), slice.range, |name| inputs[name].pinned.clone());
        let schema = view.step.as_ref().map_or(&view.spec.schema, |step| &step.takes);
        let batches = match plan.and_then(|plan| session.run(&plan, effort)) {
            Ok(batches) => batches.map(|batch| conform(&batch?, schema)),
            Err(error) => return Ok(Err(Failure::Query(error))),
        };
        let writer =
            TableWriter::new(self.snapshot, &view.spec).one_of(session.threads / effort.threads);
        let (mut rows, mut sieve) = (0, Sieve::of(view));
        let mut keep = |batch: arrow::array::RecordBatch| {
            rows += batch.num_rows() as u64;
            sieve.add(&batch);
            anyhow::Ok(writer.push(rows, batch)?)
        };
        if let Some(step) = &view.step {
            let with_rows = self.occupied.intersect(&slice.range.into()).real_hull();
            if let Err(failure) =
                step.pipe(session, view, with_rows.unwrap_or(slice.range), batches, keep)?
            {
                return Ok(Err(failure));
            }
        } else {
            for batch in batches {
                match batch {
                    Ok(batch) => keep(batch)?,
                    Err(error) => return Ok(Err(Failure::Query(error))),
                }
            }
        }
        let order = slice.range.start.abs_diff(i64::MIN);
        let written = writer.finish_into(self.rest, order, effort.threads)?;
        Ok(Ok(Computed { written, rows, is_sieved: sieve.clears() }))
    }

    fn settle(&self, outcome: &mut Outcome, slice: Slice, attempt: Attempt) -> Result<()> {
        self.refresh.progress.advance(slice.bytes);
        let failure = match attempt {
            Ok(Computed { written, rows, is_sieved }) => {
                outcome.sieved =
                    outcome.sieved.union(&is_sieved.then_some(slice.range).into_iter().collect());
                outcome.done = outcome.done.union(&slice.range.into());
                outcome.touched = outcome.touched.union(&written.touched);
                outcome.files.extend(written.files);
                outcome.rows += rows;
                return Ok(());
            }
            Err(Failure::Query(error)) if is_storage_failure(&error) => return Err(error.into()),
            Err(failure) => failure,
        };
        outcome.failures.failed = outcome.failures.failed.union(&slice.range.into());
        outcome.lacked_memory |=
            matches!(&failure, Failure::Query(error) if is_out_of_memory(error));
        outcome.script_failures += usize::from(matches!(failure, Failure::Script(_)));
        outcome.failures.error.get_or_insert_with(|| match failure {
            Failure::Script(failure) => {
                failure.report(self.refresh.folders.1, self.refresh.folders.0)
            }
            Failure::Query(error) if is_out_of_memory(&error) => {
                "the query needs more memory than `refresh_memory` in penstock.toml allows".into()
            }
            Failure::Query(error) => message(&error),
        });
        Ok(())
    }
}
