//! One pass over the project: load new files, then refresh the views in dependency order. `run`
//! makes one, and a server makes one after another.

mod view;

use std::collections::HashSet;

use anyhow::{Result, anyhow};
use penstock_ingest::{LoadReport, PinnedTable, Progress, Selection};
use penstock_project::{Name, Table};
use penstock_store::threads::lock;
use penstock_timeline::{Instant, NULL_TIME, Range, RangeSet};
use penstock_views::{Schedule, Standings};

use crate::state::{Place, State};
use crate::troubles::Job;
use crate::writer::Writer;
use crate::{Engine, RunReport, TableRun};
use view::Turn;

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
    /// The relations that it works on, with all their inputs. `None` for the whole project.
    scope: Option<HashSet<Name>>,
    progress: &'a dyn Progress,
}

impl Engine {
    /// What a server does about twice a second. It is safe beside another such pass.
    pub fn refresh_due(&self) -> Result<RunReport> {
        self.continuous_pass(false)
    }

    fn continuous_pass(&self, backfills: bool) -> Result<RunReport> {
        let writer = self.writer()?;
        Pass { engine: self, writer, pace: Pace::Continuous, backfills, scope: None, progress: &() }
            .run()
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

    pub(crate) fn refresh_all(
        &self,
        scope: Option<HashSet<Name>>,
        progress: &dyn Progress,
    ) -> Result<RunReport> {
        let (writer, backfills) = (self.writer()?, self.serving.is_none());
        let pass = Pass { engine: self, writer, pace: Pace::Thorough, backfills, scope, progress };
        writer.pacing.hold_passes(pass.elapsed());
        let report = pass.run();
        writer.pacing.end_pass(pass.elapsed());
        report
    }
}

impl Pass<'_> {
    fn elapsed(&self) -> i64 {
        self.engine.session.lake.clock.elapsed()
    }

    fn covers(&self, name: &Name) -> bool {
        self.scope.as_ref().is_none_or(|scope| scope.contains(name))
    }

    fn covers_table(&self, table: &Table) -> bool {
        self.scope.is_none() || table.stored_names().iter().any(|name| self.covers(name))
    }

    fn run(&self) -> Result<RunReport> {
        let (engine, pacing, is_thorough) =
            (self.engine, &self.writer.pacing, self.pace == Pace::Thorough);
        let began = engine.state()?;
        let mut tables: Vec<_> =
            (0..began.tables.len()).map(|at| self.read_sources(at, &began)).collect();
        if is_thorough {
            engine.read_databases(
                |table| self.covers_table(table),
                began.now,
                &mut tables,
                self.progress,
            );
        }
        let mut report = RunReport { tables, pause: began.pause, ..RunReport::default() };
        let stuck = self.flush_before_closing(&State { now: began.now, ..engine.state()? });
        let (state, mut standings) = self.pin(began.now, &report.tables, &stuck, 0)?;

        // What failed before the server started is tried once more.
        let retries_failed = pacing.is_first_pass() || is_thorough;
        let (restates, mut restating) =
            (is_thorough || !pacing.is_resting(None, self.elapsed()), 0);
        for (at, view) in engine.views.iter().enumerate().filter(|(_, it)| self.covers(&it.name)) {
            let claim = if is_thorough {
                Some(pacing.await_claim(&view.name))
            } else {
                pacing.claim(&view.name)
            };
            let mut snapshot = state.derived[at].snapshot.clone();
            let mut newer = None;
            if is_thorough {
                let latest = self.writer.latest(Place::Derived(at));
                // A server's pass has overtaken this one here, with inputs that may be newer.
                if !latest.ledger.has_read_as(&snapshot.ledger) {
                    newer = Some(self.pin(began.now, &report.tables, &stuck, at)?.1);
                }
                snapshot = latest;
            }
            let (is_claimed, started) = (claim.is_some(), self.elapsed());
            let turn = Turn {
                pass: self,
                at,
                inputs: newer.as_ref().unwrap_or(&standings),
                now: began.now,
                is_claimed,
                retries_failed,
                restates,
            };
            let (run, standing) = turn.take(snapshot);
            standings.insert(view.name.clone(), standing);
            if !run.restated.is_empty() && !run.was_backfilled {
                restating += self.elapsed() - started;
            }
            report.views.push(run);
        }
        pacing.rest(None, restating, self.elapsed());
        Ok(report)
    }

    /// With the tables, and the first `views`, as inputs. The `stuck` tables cannot be flushed.
    fn pin(
        &self,
        now: Instant,
        loads: &[TableRun],
        stuck: &[usize],
        views: usize,
    ) -> Result<(State, Standings)> {
        let (engine, mut state) = (self.engine, State { now, ..self.engine.state()? });
        let times = |it: &PinnedTable| {
            it.unflushed.as_ref().map_or_else(|| it.appended.tail_times(), |_| RangeSet::all())
        };
        let unflushed: Vec<_> = stuck.iter().map(|&at| (at, times(&state.tables[at]))).collect();
        // Views record the versions that they have read, so they read only what is committed.
        for table in &mut state.tables {
            (table.appended.tail, table.rejected.tail) = Default::default();
        }
        // Until its first snapshot, a copy says nothing of its source.
        let is_copied = |at: usize| {
            engine.project.definitions.tables[at].replica.is_none()
                || state.tables[at].appended.snapshot.ledger.replica.is_some()
        };
        let is_read =
            |at: usize| loads[at].load.is_ok() && state.read_through[at].is_some() && is_copied(at);
        let mut standings = engine.table_standings(&state, |_| true, is_read);
        for (at, times) in unflushed {
            let name = &engine.project.definitions.tables[at].name;
            for name in [name.clone(), name.changes()] {
                standings.entry(name).and_modify(|it| it.blocked = it.blocked.union(&times));
            }
        }
        for (view, stored) in engine.views[..views].iter().zip(&state.derived) {
            let standing = Schedule::new(view, &stored.snapshot, &standings, now)
                .standing(&stored.snapshot, false);
            standings.insert(view.name.clone(), standing);
        }
        Ok((state, standings))
    }

    fn read_sources(&self, at: usize, state: &State) -> TableRun {
        let (table, Writer { troubles, pacing, .. }) =
            (&self.engine.project.definitions.tables[at], self.writer);
        let (mut unmatched, started) = (None, self.elapsed());
        let mut read = || {
            if !self.covers_table(table) {
                return Ok(LoadReport::default());
            }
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
            let mut loaded = troubles.attempt(&table.name, Job::Load, || {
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
            drop(claim);
            if self.pace == Pace::Thorough {
                self.engine.read_topic(at, state.now, &mut loaded)?;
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
            state.tables[*at].unflushed.is_some()
                || state.tables[*at].parts().any(|part| part.tail_times().overlaps(closed))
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
}
