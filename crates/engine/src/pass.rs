//! One pass over the project: load new files, then refresh the views in dependency order. `run`
//! makes one, and a server makes one after another.

use anyhow::{Result, anyhow};
use penstock_ingest::{LoadReport, Progress, Selection};
use penstock_store::threads::lock;
use penstock_timeline::{Range, RangeSet};
use penstock_views::{RefreshReport, Schedule, Standings, refresh};

use crate::state::{Place, State};
use crate::status::{Open, blocker};
use crate::troubles::Job;
use crate::{Chore, Engine, Span};

/// After a pass that restated, this many times its length goes by before the next does, so that
/// a trickle of late events is repaired in batches and new intervals keep closing.
const RESTATEMENT_REST: i64 = 3;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pace {
    /// Everything that can be done is done now.
    Thorough,
    /// What has just failed, and what is better done in batches, is left for later.
    Continuous,
}

#[derive(Default)]
pub struct RunReport {
    pub tables: Vec<TableRun>,
    pub views: Vec<ViewRun>,
    pub chores: Vec<Chore>,
    /// Why closing and expiry did not follow the clock.
    pub pause: Option<String>,
}

pub struct TableRun {
    pub name: String,
    /// What applying the definition did.
    pub changes: Vec<String>,
    /// The table's `files`, if they match nothing and never have.
    pub unmatched: Option<String>,
    pub load: Result<LoadReport>,
}

#[derive(Default)]
pub struct ViewRun {
    pub name: String,
    pub was_rebuilt: bool,
    /// The view's inputs give it no intervals, so it is computed whole.
    pub is_whole: bool,
    pub rows: u64,
    pub published: Vec<Span>,
    pub restated: Vec<Span>,
    pub failed: Vec<Span>,
    pub error: Option<String>,
    /// The input whose failure holds some intervals back.
    pub held_by: Option<String>,
    pub open: Option<Open>,
}

impl RunReport {
    /// Each relation that failed, and why.
    pub fn failures(&self) -> impl Iterator<Item = (&str, String)> {
        let tables = self
            .tables
            .iter()
            .filter_map(|it| Some((&*it.name, format!("{:#}", it.load.as_ref().err()?))));
        let views = self.views.iter().filter_map(|it| Some((&*it.name, it.error.clone()?)));
        let chores = self.chores.iter().filter_map(|it| Some((&*it.name, it.error.clone()?)));
        tables.chain(views).chain(chores).chain(self.pause.clone().map(|why| ("the clock", why)))
    }
}

impl Engine {
    /// What a server does about once a second.
    pub fn refresh_due(&self) -> Result<RunReport> {
        self.pass(Pace::Continuous, &())
    }

    pub(crate) fn pass(&self, pace: Pace, progress: &dyn Progress) -> Result<RunReport> {
        let (writer, clock) = (self.writer()?, &self.session.lake.clock);
        let mut next_restatement = lock(&writer.next_restatement);
        // The server's first pass tries again what failed before it started.
        let retries_failed = pace == Pace::Thorough || *next_restatement == i64::MIN;
        let began = self.state()?;
        let tables =
            (0..began.tables.len()).map(|at| self.read_sources(at, &began, pace, progress));
        let mut report =
            RunReport { tables: tables.collect(), pause: began.pause, ..RunReport::default() };
        let pin = || anyhow::Ok(State { now: began.now, ..self.state()? });
        self.flush_before_closing(&pin()?);
        let (mut state, started) = (pin()?, clock.elapsed());
        // Views record the versions that they have read, so they read only what is committed.
        let mut unflushed = Vec::new();
        for (table, pinned) in self.project.definitions.tables.iter().zip(&mut state.tables) {
            let is_stuck = writer.troubles.error(&table.name, Job::Flush).is_some();
            unflushed.extend(is_stuck.then(|| (&table.name, pinned.appended.tail_times())));
            (pinned.appended.tail, pinned.rejected.tail) = Default::default();
        }
        let mut standings =
            self.table_standings(&state, |_| true, |at| report.tables[at].load.is_ok());
        for (name, times) in unflushed {
            standings.entry(name.clone()).and_modify(|it| it.blocked = it.blocked.union(&times));
        }
        let restates = pace == Pace::Thorough || started >= *next_restatement;
        for (at, view) in self.views.iter().enumerate() {
            let narrow = |schedule: &mut Schedule| {
                if pace == Pace::Continuous
                    && writer.troubles.is_backing_off(&view.name, Job::Refresh)
                {
                    schedule.due = RangeSet::default();
                }
                if !retries_failed {
                    schedule.due = schedule.due.subtract(&schedule.resting);
                }
                if !restates {
                    schedule.due = schedule.due.subtract(&schedule.state.published);
                }
            };
            report.views.push(self.refresh_view(at, &state, &mut standings, narrow, progress));
        }
        let (ended, has_restated) =
            (clock.elapsed(), report.views.iter().any(|it| !it.restated.is_empty()));
        let rest = if has_restated { RESTATEMENT_REST * (ended - started) } else { 0 };
        *next_restatement = (ended + rest).max(*next_restatement);
        Ok(report)
    }

    fn read_sources(
        &self,
        at: usize,
        state: &State,
        pace: Pace,
        progress: &dyn Progress,
    ) -> TableRun {
        let table = &self.project.definitions.tables[at];
        let mut unmatched = None;
        let mut read = || {
            let writer = self.writer()?;
            let (slot, troubles) = (&writer.tables[at], &writer.troubles);
            if pace == Pace::Continuous && troubles.is_backing_off(&table.name, Job::Load) {
                return Err(anyhow!(troubles.error(&table.name, Job::Load).unwrap_or_default()));
            }
            if pace == Pace::Continuous && table.files.is_empty() {
                return Ok(LoadReport::default());
            }
            let loaded = troubles.attempt(&table.name, Job::Load, || {
                let inputs = self.folder.matching(&table.files)?;
                let is_unmatched =
                    inputs.is_empty() && state.tables[at].appended.snapshot.ledger.files.is_empty();
                unmatched =
                    (is_unmatched && !table.files.is_empty()).then(|| table.files.join(", "));
                self.load_into(at, inputs, Selection::Pattern, progress)
            })?;
            *lock(&slot.files_read_at) = Some(state.now);
            if pace == Pace::Thorough {
                self.flush(at)?;
            }
            Ok(loaded)
        };
        let load = read();
        TableRun { name: table.name.to_string(), changes: Vec::new(), unmatched, load }
    }

    /// An interval that closes now must have the events that were acknowledged for it. Those for
    /// published intervals can wait for their flush.
    fn flush_before_closing(&self, state: &State) {
        let tables = self.project.definitions.tables.iter().zip(&state.tables).enumerate();
        let is_closed = |times: RangeSet, wait: i64| {
            times.overlaps(Range::new(i64::MIN, state.now.saturating_sub(wait)))
        };
        let waiting: Vec<_> = tables
            .filter(|(_, (table, pinned))| {
                pinned.parts().any(|part| is_closed(part.tail_times(), table.wait))
            })
            .collect();
        if waiting.is_empty() {
            return;
        }
        let closes =
            |it: &Schedule| !it.due.subtract(&it.state.published).subtract(&it.resting).is_empty();
        if self.forecast(state, |_| true).schedules.iter().flatten().any(closes) {
            for (at, (table, _)) in waiting {
                if !self.writer.iter().any(|it| it.troubles.is_backing_off(&table.name, Job::Flush))
                {
                    let _ = self.flush(at);
                }
            }
        }
    }

    /// Refreshes what is due after `narrow`, and adds the view to `standings`.
    fn refresh_view(
        &self,
        at: usize,
        state: &State,
        standings: &mut Standings,
        narrow: impl Fn(&mut Schedule),
        progress: &dyn Progress,
    ) -> ViewRun {
        let (view, mut snapshot) = (&self.views[at], state.derived[at].snapshot.clone());
        let plan = |snapshot: &_| {
            let mut schedule = Schedule::new(view, snapshot, standings);
            narrow(&mut schedule);
            schedule
        };
        let (mut schedule, started) = (plan(&snapshot), self.stopwatch());
        let (was_due_rebuild, held_by) = (schedule.is_rebuild, blocker(view, &schedule, standings));
        let mut done = RefreshReport::default();
        let is_idle =
            schedule.due.is_empty() && (schedule.is_rebuild || snapshot.spec == view.spec);
        if let Some(writer) = self.writer.as_ref().filter(|_| !is_idle) {
            let attempt = |current: &mut _| {
                schedule = plan(&*current as &std::sync::Arc<_>);
                let refreshed = refresh(
                    &self.session.until(&self.winding_down),
                    view,
                    current,
                    &mut schedule,
                    standings,
                    progress,
                );
                snapshot = current.clone();
                done = refreshed?;
                // A failed rebuild commits nothing, so only a pause keeps it from running at once again.
                done.error
                    .as_ref()
                    .filter(|_| schedule.is_rebuild)
                    .map_or(Ok(()), |it| Err(anyhow!("{it}")))
            };
            let outcome = writer
                .troubles
                .attempt(&view.name, Job::Refresh, || self.change(Place::Derived(at), attempt));
            done.error = outcome.err().map(|error| format!("{error:#}")).or(done.error);
            self.note_refresh(&view.name, started, &done);
        }
        let open = self.open_intervals(at, &schedule, standings);
        standings.insert(view.name.clone(), schedule.standing(&snapshot, false));
        ViewRun {
            name: view.name.to_string(),
            was_rebuilt: was_due_rebuild && !schedule.is_rebuild,
            is_whole: view.is_whole(),
            rows: done.rows,
            published: Span::all(&done.published),
            restated: Span::all(&done.restated),
            failed: Span::all(&done.failed),
            error: done.error,
            held_by,
            open,
        }
    }
}
