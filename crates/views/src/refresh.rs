//! Recomputes a view's due ranges, audits them, and swaps them in.

mod compute;
mod staging;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use penstock_ingest::Progress;
use penstock_query::Session;
use penstock_store::{
    Commit, FailedRebuild, Failures, Finding, Position, Snapshot, TableWriter, ViewState,
};
use penstock_timeline::{RangeSet, SECOND};

use crate::audit::Examiner;
use crate::slices::{self, Slice};
use crate::{Materialized, Scan, Schedule, Standings, late};
use compute::{Computation, Outcome};

pub use staging::can_carry;

/// A long refresh commits as it goes, so that a crash loses little and fresh work gets a turn.
const COMMIT_AFTER: i64 = 2 * SECOND;
/// So that a backfill of few bytes through a slow script has steps too.
const LEAST_BACKFILL_SLICES: usize = 16;

#[derive(Debug, Default)]
pub struct RefreshReport {
    /// Rows in the ranges that were computed.
    pub rows: u64,
    /// Ranges with rows that were published for the first time.
    pub published: RangeSet,
    /// Ranges that had been published and were computed again.
    pub restated: RangeSet,
    /// What this refresh has met, warnings included.
    pub failures: Failures,
    /// Newly left out of final or kept intervals.
    pub late_events: u64,
    /// Unlike other failures of a query, this may pass with no change in the inputs.
    pub lacked_memory: bool,
    /// So may this.
    pub has_script_failed: bool,
    /// The inputs whose changes the restatements are for, and `backfill`.
    pub causes: BTreeSet<String>,
}

pub struct Refresh<'a> {
    pub session: &'a Session,
    pub view: &'a Materialized,
    pub inputs: &'a Standings,
    pub progress: &'a dyn Progress,
    /// The project's folder, and the one where a failed script's output is kept.
    pub folders: (&'a Path, &'a Path),
    /// What is left after one commit waits for the next refresh.
    pub commits_once: bool,
}

impl Refresh<'_> {
    /// Brings `snapshot` and `schedule` up to date with the inputs. An interval that fails keeps its
    /// old rows and is reported; only a failure of storage is an error.
    pub fn run(
        &self,
        snapshot: &mut Arc<Snapshot>,
        schedule: &mut Schedule,
    ) -> Result<RefreshReport> {
        let mut report =
            RefreshReport { causes: self.causes(snapshot, schedule), ..RefreshReport::default() };
        let mut queue = self.slices(schedule);
        let verb = if schedule.backfill.is_empty() { "refreshing" } else { "backfilling" };
        self.progress
            .start(&format!("{verb} {}", self.view.name), queue.iter().map(|it| it.bytes).sum());
        loop {
            let rest = TableWriter::new(snapshot, &self.view.spec);
            // A new definition's rows go in one commit.
            let deadline =
                (!schedule.is_rebuild).then(|| self.session.lake.clock.elapsed() + COMMIT_AFTER);
            let computation = Computation {
                refresh: self,
                snapshot,
                occupied: &schedule.occupied,
                rest: &rest,
                deadline,
            };
            let outcome = computation.run(&mut queue)?;
            let is_last = queue.is_empty() || self.commits_once || outcome.has_given_up();
            report.lacked_memory |= outcome.lacked_memory;
            report.has_script_failed |= outcome.script_failures > 0;
            *snapshot = self.publish(snapshot, schedule, outcome, rest, &mut report)?;
            if is_last {
                return Ok(report);
            }
        }
    }

    fn causes(&self, snapshot: &Snapshot, schedule: &Schedule) -> BTreeSet<String> {
        let restating = schedule.due.intersect(&schedule.state.published);
        let has_changed = |scan: &&Scan| {
            let changed =
                scan.changes(&self.inputs[&scan.input].pinned.snapshot, &snapshot.ledger.consumed);
            self.view.affected(&scan.map, &changed).meets(&restating)
        };
        let inputs = self.view.scans.iter().filter(has_changed).map(|scan| scan.input.to_string());
        inputs.chain((!schedule.backfill.is_empty()).then(|| "backfill".into())).collect()
    }

    /// What has just closed goes first, and then restatements, backfills and what has failed before.
    fn slices(&self, schedule: &Schedule) -> VecDeque<Slice> {
        let cut = |ranges: &RangeSet, least: usize| {
            let mut slices = slices::cut(self.view, ranges, self.inputs);
            for _ in 0..least.ilog2() {
                let parts = |it: &Slice| {
                    slices::split(self.view, *it, &schedule.occupied).unwrap_or(vec![*it])
                };
                slices = if slices.len() < least {
                    slices.iter().flat_map(parts).collect()
                } else {
                    slices
                };
            }
            // An audit that looks at the interval before needs that computed first.
            if self.view.audited_beside(ranges).is_empty() {
                slices.sort_by_key(|it| {
                    (schedule.state.published.covers(it.range), Reverse(it.range))
                });
            }
            slices
        };
        // A failing script is not narrowed down, so it must not take new intervals with it.
        let retried = schedule.due.intersect(&schedule.resting);
        let retried = if self.view.is_script() && !schedule.is_rebuild {
            retried
        } else {
            RangeSet::default()
        };
        let is_divisible =
            self.view.scans.iter().all(|it| it.map.is_bounded() || it.time.is_none());
        let classes = [
            cut(&schedule.due.subtract(&retried), 1),
            cut(
                &schedule.backfill.subtract(&schedule.due),
                if is_divisible { LEAST_BACKFILL_SLICES } else { 1 },
            ),
            cut(&retried, 1),
        ];
        classes.into_iter().flatten().collect()
    }

    fn publish(
        &self,
        snapshot: &Snapshot,
        schedule: &mut Schedule,
        mut outcome: Outcome,
        rest: TableWriter,
        report: &mut RefreshReport,
    ) -> Result<Arc<Snapshot>> {
        let (view, mut state) = (self.view, schedule.state.clone());
        let with_rows = outcome.touched.map(|it| view.intervals(it));
        let with_rows = if view.time.is_some() { with_rows } else { RangeSet::all() };
        let mut commit = staging::stage(self, snapshot, schedule, &mut outcome, rest)?;
        let beside = view.audited_beside(&outcome.done);
        let standing = schedule.unaudited().union(&beside.intersect(&schedule.auditable));
        let examined = outcome.done.union(&standing);
        let candidate = Arc::new(snapshot.after(&commit));
        let examiner = Examiner {
            session: self.session,
            view,
            candidate,
            inputs: self.inputs,
            sieved: &outcome.sieved,
        };
        let mut failures = examiner.failures(&examined)?;
        report.lacked_memory |= failures.error.is_some();
        failures.findings = waive(&failures, &examined, &mut state.waived);
        failures.failed = failures.failed.union(&failures.blocked_by_audits());
        // What is not published has nothing to warn of.
        failures.forget(&RangeSet::default(), &failures.failed.intersect(&outcome.done));
        failures.add(outcome.failures.clone());
        report.failures.add(failures.clone());

        let was_published =
            snapshot.ledger.view.as_ref().map(|it| it.published.clone()).unwrap_or_default();
        if schedule.is_rebuild && (failures.failed.meets(&was_published) || outcome.has_given_up())
        {
            snapshot.discard(&commit.add);
            schedule.state.failures = failures.clone();
            return self.note_failed_rebuild(snapshot, failures);
        }
        let done = outcome.done.subtract(&failures.failed);
        report.rows += outcome.rows
            - staging::withhold(
                snapshot,
                &mut commit,
                &outcome.done.subtract(&done),
                schedule.is_rebuild,
            )?;
        report.restated = report.restated.union(&done.intersect(&state.published));
        report.published =
            report.published.union(&done.subtract(&state.published).intersect(&with_rows));

        let (attempted, closed_to_events) =
            (examined.union(&failures.failed), schedule.closed_to_events.subtract(&done));
        report.late_events +=
            late::count(self.session, view, &mut state.late, &closed_to_events, self.inputs)?;
        state.late.forget(&done);
        state.published = state.published.union(&done);
        state.current = state.current.union(&done).subtract(&failures.failed);
        state.unaudited = state.unaudited.subtract(&examined).subtract(&schedule.settled);
        state.backfill.advance(&outcome.done.union(&outcome.failures.failed));
        if failures.failed.meets(&schedule.is_final) {
            state.backfill.failure = failures.summary();
        }
        state
            .failures
            .forget(&attempted.union(&view.audited_beside(&done)), &done.union(&standing));
        state.failures.add(failures);
        state.audited = self.positions(view.audit_scans());
        (commit.ledger.view, commit.ledger.consumed) =
            (Some(state.clone()), self.positions(view.scans.iter()));
        if schedule.is_rebuild {
            let shared = if snapshot.spec.schema == view.spec.schema {
                state.kept.clone()
            } else {
                RangeSet::default()
            };
            commit.ledger.previous = snapshot.set_aside(shared, false)?;
        }
        let committed = snapshot.commit(commit)?;
        schedule.auditable = schedule.auditable.union(&done).intersect(&state.current);
        (schedule.state, schedule.is_rebuild) = (state, false);
        (schedule.due, schedule.backfill) =
            (schedule.due.subtract(&done), schedule.backfill.subtract(&attempted));
        Ok(committed)
    }

    /// So that `status` can tell why, and nothing tries again until something has changed.
    fn note_failed_rebuild(
        &self,
        snapshot: &Snapshot,
        failures: Failures,
    ) -> Result<Arc<Snapshot>> {
        let attempt = FailedRebuild {
            definition: self.view.definition.hash.clone(),
            audits: self.view.audits.hash.clone(),
            consumed: self.positions(self.view.all_scans()),
            failures,
        };
        let mut commit = Commit { changes_data: false, ..snapshot.begin("REFRESH") };
        commit.ledger.view =
            commit.ledger.view.map(|it| ViewState { failed_rebuild: Some(attempt), ..it });
        Ok(snapshot.commit(commit)?)
    }

    fn positions<'a>(&self, scans: impl Iterator<Item = &'a Scan>) -> BTreeMap<String, Position> {
        let position = |scan: &Scan| {
            Some((scan.input.to_string(), self.inputs[&scan.input].pinned.snapshot.position()?))
        };
        scans.filter_map(position).collect()
    }
}

/// Makes warnings of what is `waived`. A waiver lasts only where it is needed.
fn waive(failures: &Failures, examined: &RangeSet, waived: &mut RangeSet) -> Vec<Finding> {
    *waived = waived.subtract(&examined.subtract(&failures.blocked_by_audits()));
    let parts = |finding: &Finding| {
        let warned =
            if finding.blocks { finding.ranges.intersect(waived) } else { finding.ranges.clone() };
        [(true, finding.ranges.subtract(&warned)), (false, warned)].map(|(blocks, ranges)| {
            let samples = finding
                .samples
                .iter()
                .filter(|(time, _)| ranges.contains(*time))
                .cloned()
                .collect();
            Finding { audit: finding.audit.clone(), blocks, ranges, samples }
        })
    };
    failures.findings.iter().flat_map(parts).filter(|it| !it.ranges.is_empty()).collect()
}
