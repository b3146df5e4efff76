//! One view's turn in a pass.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use penstock_project::STATE_FOLDER;
use penstock_store::Snapshot;
use penstock_timeline::{Instant, RangeSet};
use penstock_views::{Materialized, Refresh, RefreshReport, Schedule, Standing, Standings};

use super::{Pace, Pass};
use crate::state::Place;
use crate::status::blocker;
use crate::troubles::Job;
use crate::{AuditStatus, Span, ViewRun};

pub(super) struct Turn<'a> {
    pub pass: &'a Pass<'a>,
    pub at: usize,
    pub inputs: &'a Standings,
    pub now: Instant,
    /// The pass has the claim on the view. If not, it only looks.
    pub is_claimed: bool,
    pub retries_failed: bool,
    pub restates: bool,
}

impl Turn<'_> {
    fn view(&self) -> &Materialized {
        &self.pass.engine.views[self.at]
    }

    /// With what this pass leaves for later taken out.
    fn schedule(&self, snapshot: &Snapshot) -> Schedule {
        let (troubles, name) = (&self.pass.writer.troubles, &self.view().name);
        let is_retry_due =
            |job| troubles.error(name, job).is_some() && !troubles.is_backing_off(name, job);
        let mut schedule = Schedule::new(self.view(), snapshot, self.inputs, self.now);
        let retries =
            self.retries_failed || is_retry_due(Job::Refresh) || is_retry_due(Job::Script);
        schedule.due =
            schedule.due.subtract(if retries { &schedule.refused } else { &schedule.resting });
        if !self.restates {
            schedule.due = schedule.due.subtract(&schedule.state.published);
        }
        if !self.pass.backfills {
            schedule.backfill = RangeSet::default();
        }
        schedule
    }

    /// Refreshes what is due. Also gives the view as an input.
    pub fn take(&self, mut snapshot: Arc<Snapshot>) -> (ViewRun, Standing) {
        let (Pass { engine, writer, pace, .. }, view) = (self.pass, self.view());
        let (mut schedule, started) = (self.schedule(&snapshot), engine.stopwatch());
        let (was_due_rebuild, backfill) = (schedule.is_rebuild, schedule.backfill.clone());
        let held_by = blocker(view, &schedule, self.inputs);
        let restores = was_due_rebuild && view.own_previous(&snapshot).is_some();
        let is_backing_off =
            *pace == Pace::Continuous && writer.troubles.is_backing_off(&view.name, Job::Refresh);
        let (mut done, before) = (RefreshReport::default(), snapshot.clone());
        if self.is_claimed && (restores || schedule.has_work()) && !is_backing_off {
            let attempt = |current: &mut Arc<Snapshot>| {
                // A later pass has refreshed it meanwhile, from inputs that may be newer than these.
                if *pace == Pace::Continuous && !current.ledger.has_read_as(&snapshot.ledger) {
                    return Ok(());
                }
                let refreshed = self.refresh(current, &mut schedule);
                snapshot = current.clone();
                done = refreshed?;
                // Late events could set off a failing rebuild again and again, so like a lack of
                // memory it needs a pause.
                let is_rebuild =
                    schedule.is_rebuild && *pace == Pace::Continuous && !done.has_script_failed;
                let passing = done.failures.summary().filter(|_| is_rebuild || done.lacked_memory);
                passing.map_or(Ok(()), |error| Err(anyhow!("{error}")))
            };
            let outcome = writer.troubles.attempt(&view.name, Job::Refresh, || {
                engine.change(Place::Derived(self.at), attempt)
            });
            if let Some(error) = outcome.err().filter(|_| done.failures.failed.is_empty()) {
                done.failures.error = Some(match engine.winding_down.is_cancelled() {
                    true => {
                        "it was cut short, as the server is stopping or changing its definitions"
                            .into()
                    }
                    false => format!("{error:#}"),
                });
            }
            // A script may fail for a passing reason. Its retries wait, but new intervals do not.
            if done.has_script_failed || schedule.state.failures.error.is_none() {
                let error = done.failures.error.as_ref().filter(|_| done.has_script_failed);
                let _ = writer.troubles.attempt(&view.name, Job::Script, || {
                    error.map_or(Ok(()), |it| Err(anyhow!("{it}")))
                });
            }
            engine.note_refresh(&view.name, started, &done);
        }
        // What an audit refuses is not computed again, but it still fails the run.
        let refusals = schedule
            .state
            .failures
            .findings
            .iter()
            .filter(|it| it.blocks && !schedule.is_withdrawn);
        let warnings =
            done.failures.findings.iter().filter(|it| !it.blocks && !schedule.is_rebuild);
        let is_news = !done.restated.is_empty() || !done.failures.failed.is_empty();
        let run = ViewRun {
            name: view.name.to_string(),
            was_rebuilt: was_due_rebuild && !restores && !schedule.is_rebuild,
            was_restored: restores && !schedule.is_rebuild,
            was_backfilled: schedule.backfill != backfill,
            awaits_rebuild: schedule.is_rebuild,
            is_rolled_back: schedule.is_withdrawn,
            is_whole: view.is_whole(),
            rows: done.rows,
            published: Span::all(&done.published),
            restated: Span::all(&done.restated),
            failed: Span::all(&done.failures.failed.subtract(&done.failures.blocked_by_audits())),
            audits: refusals.chain(warnings).map(AuditStatus::of).collect(),
            late_events: done.late_events,
            extent: if is_news {
                schedule.occupied.union(&before.extent(&before.files).map(|it| view.intervals(it)))
            } else {
                RangeSet::default()
            },
            error: done.failures.error,
            held_by,
            open: engine.open_intervals(self.at, &schedule, self.inputs),
        };
        (run, schedule.standing(&snapshot, false))
    }

    /// As the view's committer.
    fn refresh(
        &self,
        current: &mut Arc<Snapshot>,
        schedule: &mut Schedule,
    ) -> Result<RefreshReport> {
        let (Pass { engine, pace, progress, .. }, view) = (self.pass, self.view());
        *schedule = self.schedule(current);
        if let Some(previous) = view.own_previous(current).filter(|_| schedule.is_rebuild) {
            let started = engine.stopwatch();
            *current = current.commit(current.restore(previous)?)?;
            engine.note_rollback(&view.name, started, current.rows());
            *schedule = self.schedule(current);
        }
        if !schedule.has_work() {
            return Ok(RefreshReport::default());
        }
        let root = &engine.project.root;
        let evidence = root.join(STATE_FOLDER).join("failed").join(view.name.to_string());
        let refresh = Refresh {
            session: &engine.session.until(&engine.winding_down),
            view,
            inputs: self.inputs,
            progress: *progress,
            folders: (root, &evidence),
            commits_once: *pace == Pace::Continuous,
        };
        let report = refresh.run(current, schedule)?;
        if view.is_script() && schedule.state.failures.error.is_none() {
            let _ = fs_err::remove_dir_all(&evidence);
        }
        Ok(report)
    }
}
