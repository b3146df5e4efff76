//! One pass over the project: load new files, then refresh the views in dependency order. `run`
//! makes one, and a server makes one after another.

use std::sync::{Arc, PoisonError};

use anyhow::{Result, anyhow};
use penstock_ingest::{LoadReport, Progress, Selection};
use penstock_project::STATE_FOLDER;
use penstock_store::Snapshot;
use penstock_store::threads::lock;
use penstock_timeline::{Instant, NULL_TIME, Range, RangeSet};
use penstock_views::{Refresh, RefreshReport, Schedule, Standings};

use crate::state::{Place, State};
use crate::status::blocker;
use crate::troubles::Job;
use crate::writer::Writer;
use crate::{AuditStatus, Engine, RunReport, Span, TableRun, ViewRun};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pace {
    /// Everything that can be done is done now.
    Thorough,
    /// What has just failed, and what is better done in batches, is left for later.
    Continuous,
}

struct Pass<'a> {
    engine: &'a Engine,
    writer: &'a Writer,
    pace: Pace,
    /// A server leaves backfills to a thread of their own, which yields to ingest.
    backfills: bool,
    progress: &'a dyn Progress,
}

impl Engine {
    /// What a server does about twice a second. It is safe beside another such pass.
    pub fn refresh_due(&self) -> Result<RunReport> {
        self.continuous_pass(false)
    }

    fn continuous_pass(&self, backfills: bool) -> Result<RunReport> {
        let writer = self.writer()?;
        let _turn = writer.pacing.turn.read().unwrap_or_else(PoisonError::into_inner);
        Pass { engine: self, writer, pace: Pace::Continuous, backfills, progress: &() }.run()
    }

    /// Works on backfills until they are done, or must rest. Each step does the fresh work first.
    pub fn backfill_due(&self) -> Result<()> {
        let (pacing, clock) = (&self.writer()?.pacing, &self.session.lake.clock);
        while pacing.may_backfill(clock.elapsed())
            && (0..self.views.len()).any(|at| self.has_backfill(at))
            && !self.winding_down.is_cancelled()
        {
            let (started, traffic) = (clock.elapsed(), pacing.traffic.read());
            let has_advanced = self.continuous_pass(true)?.views.iter().any(|it| it.was_backfilled);
            let worked = has_advanced.then(|| clock.elapsed() - started);
            pacing.rest_backfill(
                worked,
                pacing.traffic.read() - traffic,
                self.session.threads,
                clock.elapsed(),
            );
        }
        Ok(())
    }

    pub(crate) fn refresh_all(&self, progress: &dyn Progress) -> Result<RunReport> {
        let writer = self.writer()?;
        let _turn = writer.pacing.turn.write().unwrap_or_else(PoisonError::into_inner);
        Pass {
            engine: self,
            writer,
            pace: Pace::Thorough,
            backfills: self.serving.is_none(),
            progress,
        }
        .run()
    }
}

impl Pass<'_> {
    fn elapsed(&self) -> i64 {
        self.engine.session.lake.clock.elapsed()
    }

    fn run(&self) -> Result<RunReport> {
        let (engine, pacing, is_thorough) =
            (self.engine, &self.writer.pacing, self.pace == Pace::Thorough);
        let began = engine.state()?;
        let tables = (0..began.tables.len()).map(|at| self.read_sources(at, &began));
        let mut report =
            RunReport { tables: tables.collect(), pause: began.pause, ..RunReport::default() };
        let pin = || anyhow::Ok(State { now: began.now, ..engine.state()? });
        let stuck = self.flush_before_closing(&pin()?);

        let mut state = pin()?;
        let unflushed: Vec<_> =
            stuck.into_iter().map(|at| (at, state.tables[at].appended.tail_times())).collect();
        // Views record the versions that they have read, so they read only what is committed.
        for table in &mut state.tables {
            (table.appended.tail, table.rejected.tail) = Default::default();
        }
        let is_read =
            |at: usize| report.tables[at].load.is_ok() && state.read_through[at].is_some();
        let mut standings = engine.table_standings(&state, |_| true, is_read);
        for (at, times) in unflushed {
            let name = engine.project.definitions.tables[at].name.clone();
            standings.entry(name).and_modify(|it| it.blocked = it.blocked.union(&times));
        }

        // What failed before the server started is tried once more.
        let retries_failed = pacing.is_first_pass() || is_thorough;
        let (restates, mut restating) =
            (is_thorough || !pacing.is_resting(None, self.elapsed()), 0);
        for (at, stored) in state.derived.iter().take(engine.views.len()).enumerate() {
            let started = self.elapsed();
            let run = self.refresh_view(
                at,
                stored.snapshot.clone(),
                &mut standings,
                state.now,
                retries_failed,
                restates,
            );
            restating += if run.restated.is_empty() || run.was_backfilled {
                0
            } else {
                self.elapsed() - started
            };
            report.views.push(run);
        }
        pacing.rest(None, restating, self.elapsed());
        Ok(report)
    }

    fn read_sources(&self, at: usize, state: &State) -> TableRun {
        let (table, Writer { troubles, pacing, .. }) =
            (&self.engine.project.definitions.tables[at], self.writer);
        let (mut unmatched, started) = (None, self.elapsed());
        let mut read = || {
            let claim = pacing.claim(&table.name);
            if self.pace == Pace::Continuous {
                if troubles.is_backing_off(&table.name, Job::Load) {
                    return Err(anyhow!(
                        troubles.error(&table.name, Job::Load).unwrap_or_default()
                    ));
                }
                if table.files.is_empty()
                    || claim.is_none()
                    || pacing.is_resting(Some(&table.name), started)
                {
                    return Ok(LoadReport::default());
                }
            }
            let loaded = troubles.attempt(&table.name, Job::Load, || {
                let inputs = self.engine.folder.matching(&table.files)?;
                let is_unmatched =
                    inputs.is_empty() && state.tables[at].appended.snapshot.ledger.files.is_empty();
                unmatched =
                    (is_unmatched && !table.files.is_empty()).then(|| table.files.join(", "));
                self.engine.load_into(at, inputs, Selection::Pattern, self.progress)
            })?;
            let mut read_at = lock(&self.writer.tables[at].files_read_at);
            *read_at = read_at.max(Some(state.now));
            drop(read_at);
            pacing.rest(Some(&table.name), self.elapsed() - started, self.elapsed());
            if self.pace == Pace::Thorough {
                self.engine.flush(at)?;
            }
            Ok(loaded)
        };
        let load = read();
        TableRun { name: table.name.to_string(), changes: Vec::new(), unmatched, load }
    }

    /// An interval that closes now must have the events that were acknowledged for it. Those for
    /// published intervals can wait for their flush. Returns the tables that cannot be flushed.
    fn flush_before_closing(&self, state: &State) -> Vec<usize> {
        let tables = &self.engine.project.definitions.tables;
        let has_closed_rows = |at: &usize| {
            let closed = Range::new(NULL_TIME, state.now.saturating_sub(tables[*at].wait));
            state.tables[*at].parts().any(|part| part.tail_times().overlaps(closed))
        };
        let mut waiting: Vec<usize> = (0..tables.len()).filter(has_closed_rows).collect();
        let closes =
            |it: &Schedule| !it.due.subtract(&it.state.published).subtract(&it.resting).is_empty();
        if waiting.is_empty()
            || !self.engine.forecast(state, |_| true).schedules.iter().flatten().any(closes)
        {
            return Vec::new();
        }
        waiting.retain(|&at| {
            self.writer.pacing.is_held_up(&tables[at].name)
                || self.writer.troubles.is_backing_off(&tables[at].name, Job::Flush)
                || self.engine.flush(at).is_err()
        });
        waiting
    }

    /// Refreshes what is due, and adds the view to `standings`.
    fn refresh_view(
        &self,
        at: usize,
        mut snapshot: Arc<Snapshot>,
        standings: &mut Standings,
        now: Instant,
        retries_failed: bool,
        restates: bool,
    ) -> ViewRun {
        let (engine, troubles, view) = (self.engine, &self.writer.troubles, &self.engine.views[at]);
        let retries_failed = retries_failed || troubles.error(&view.name, Job::Refresh).is_some();
        let plan = |snapshot: &Snapshot| {
            let mut schedule = Schedule::new(view, snapshot, standings, now);
            schedule.due = schedule.due.subtract(if retries_failed {
                &schedule.refused
            } else {
                &schedule.resting
            });
            if !restates {
                schedule.due = schedule.due.subtract(&schedule.state.published);
            }
            if !self.backfills {
                schedule.backfill = RangeSet::default();
            }
            schedule
        };
        let (mut schedule, started) = (plan(&snapshot), engine.stopwatch());
        let (was_due_rebuild, held_by) = (schedule.is_rebuild, blocker(view, &schedule, standings));
        let restores = was_due_rebuild && view.own_previous(&snapshot).is_some();
        let is_continuous = self.pace == Pace::Continuous;
        let may_work = !is_continuous || !troubles.is_backing_off(&view.name, Job::Refresh);
        let (mut done, backfill) = (RefreshReport::default(), schedule.backfill.clone());
        if let Some(_claim) = self
            .writer
            .pacing
            .claim(&view.name)
            .filter(|_| (restores || schedule.has_work()) && may_work)
        {
            let attempt = |current: &mut Arc<Snapshot>| {
                // A later pass has refreshed it meanwhile, from inputs that may be newer than these.
                if is_continuous && current.ledger.consumed != snapshot.ledger.consumed {
                    return Ok(());
                }
                if let Some(previous) =
                    view.own_previous(current).filter(|_| plan(current).is_rebuild)
                {
                    *current = current.commit(current.restore(previous)?)?;
                    engine.note_rollback(&view.name, started.clone(), current.rows());
                }
                schedule = plan(current);
                let (root, session) =
                    (&engine.project.root, &engine.session.until(&engine.winding_down));
                let evidence = root.join(STATE_FOLDER).join("failed").join(view.name.to_string());
                let refresh = Refresh {
                    session,
                    view,
                    inputs: standings,
                    progress: self.progress,
                    folders: (root, &evidence),
                    commits_once: is_continuous,
                };
                let refreshed = schedule.has_work().then(|| refresh.run(current, &mut schedule));
                snapshot = current.clone();
                done = refreshed.transpose()?.unwrap_or_default();
                // Late events could set off a failing rebuild again and again, so like a lack of
                // memory it needs a pause.
                let passing = done
                    .failures
                    .summary()
                    .filter(|_| schedule.is_rebuild && is_continuous || done.lacked_memory);
                passing.map_or(Ok(()), |error| Err(anyhow!("{error}")))
            };
            let outcome = troubles
                .attempt(&view.name, Job::Refresh, || engine.change(Place::Derived(at), attempt));
            if let Some(error) = outcome.err().filter(|_| done.failures.failed.is_empty()) {
                done.failures.error = Some(format!("{error:#}"));
            }
            engine.note_refresh(&view.name, started, &done);
        }
        let open = engine.open_intervals(at, &schedule, standings);
        standings.insert(view.name.clone(), schedule.standing(&snapshot, false));
        // What an audit refuses is not computed again, but it still fails the run.
        let refusals = schedule.state.failures.findings.iter().filter(|it| it.blocks);
        let warnings =
            done.failures.findings.iter().filter(|it| !it.blocks && !schedule.is_rebuild);
        ViewRun {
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
            audits: refusals
                .filter(|_| !schedule.is_withdrawn)
                .chain(warnings)
                .map(AuditStatus::of)
                .collect(),
            late_events: done.late_events,
            error: done.failures.error,
            held_by,
            open,
        }
    }
}
