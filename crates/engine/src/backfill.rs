//! A backfill is a note in a view's ledger. Refreshes work it off, so it outlives any process, and
//! what they commit makes the dependents stale.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use penstock_ingest::Progress;
use penstock_store::{Backfill, Commit, Snapshot};
use penstock_timeline::{Range, RangeSet};
use penstock_views::{Schedule, input_bytes};

use crate::state::Place;
use crate::troubles::Job;
use crate::{Engine, Span};

#[derive(Default)]
pub struct BackfillPlan {
    /// The view itself, and then those that depend on it.
    pub steps: Vec<BackfillStep>,
    /// It goes on from where an earlier command for this range got to.
    pub is_resumed: bool,
}

pub struct BackfillStep {
    pub view: String,
    pub ranges: Vec<Span>,
    pub input_bytes: u64,
    /// Intervals with rows that stay as they are, by the reason.
    pub spared: Vec<(&'static str, Vec<Span>)>,
}

/// What of `range` an unfinished backfill has done already.
fn done_before(stored: &Snapshot, range: &RangeSet) -> RangeSet {
    let backfill =
        stored.ledger.view.as_ref().map(|state| &state.backfill).filter(|it| it.left.meets(range));
    backfill.map(|it| it.asked.subtract(&it.left).intersect(range)).unwrap_or_default()
}

/// Of the time that has rows.
pub(crate) fn share_left(backfill: &Backfill, occupied: &RangeSet) -> f64 {
    let within: RangeSet = occupied.real_hull().into_iter().collect();
    let length = |ranges: &RangeSet| {
        ranges.intersect(&within).iter().map(|it| it.end.abs_diff(it.start) as f64).sum::<f64>()
    };
    length(&backfill.left) / length(&backfill.asked).max(1.0)
}

impl Engine {
    pub fn plan_backfill(&self, view: &str, range: Range) -> Result<BackfillPlan> {
        let (first, state) = (self.view_named(view)?, self.state()?);
        self.check_definitions(&state)?;
        let (forecast, stored) = (self.forecast(&state, |_| true), &state.derived[first].snapshot);
        ensure!(
            !forecast.schedule(first).is_withdrawn,
            "`{view}` is rolled back; restore its definition in the project first"
        );
        let asked = RangeSet::from(self.views[first].intervals(range));
        let done = done_before(stored, &asked);
        let mut plan = BackfillPlan { is_resumed: !done.is_empty(), ..BackfillPlan::default() };
        let mut changing = HashMap::new();
        for (at, view) in self.views.iter().enumerate().skip(first) {
            let (schedule, stored) = (forecast.schedule(at), &state.derived[at].snapshot);
            let own = if at == first { asked.subtract(&done) } else { RangeSet::default() };
            let rows = stored.extent(&stored.files).map(|it| view.intervals(it));
            let with_rows = schedule.occupied.union(&rows).real_hull();
            let reached = view.affected_by(&changing).union(&own).subtract(&schedule.open);
            let reached =
                reached.intersect(&with_rows.map(|it| view.intervals(it)).into_iter().collect());
            let is_final =
                if at == first { RangeSet::default() } else { schedule.is_final.clone() };
            let spared = [
                ("frozen", schedule.state.frozen.clone()),
                ("kept by `rebuild_from`", schedule.state.kept.clone()),
                ("final", is_final),
            ];
            let ranges = spared
                .iter()
                .fold(reached.subtract(&stored.expired()), |left, (_, it)| left.subtract(it));
            let spared = spared.map(|(why, it)| (why, Span::all(&it.intersect(&reached))));
            if at == first || !reached.is_empty() {
                plan.steps.push(BackfillStep {
                    view: view.name.to_string(),
                    ranges: Span::all(&ranges),
                    input_bytes: input_bytes(view, &ranges, &forecast.standings),
                    spared: spared.into_iter().filter(|(_, it)| !it.is_empty()).collect(),
                });
                changing.insert(&view.name, ranges);
            }
        }
        Ok(plan)
    }

    /// Notes the backfill durably. With `waives_audits`, an audit that fails there only warns.
    pub fn start_backfill(
        &self,
        view: &str,
        range: Range,
        waives_audits: bool,
    ) -> Result<BackfillPlan> {
        let (plan, at) = (self.plan_backfill(view, range)?, self.view_named(view)?);
        let (view, forecast) = (&self.views[at], self.forecast(&self.state()?, |_| true));
        let schedule = forecast.schedule(at);
        let asked = RangeSet::from(view.intervals(range)).subtract(&schedule.open);
        self.change(Place::Derived(at), |stored| {
            let mut commit = Commit { changes_data: false, ..stored.begin("BACKFILL") };
            let state = commit.ledger.view.get_or_insert_with(|| schedule.state.clone());
            let fixed = schedule.settled.subtract(&schedule.is_final);
            let wanted = asked.intersect(&state.published).subtract(&fixed);
            state.backfill.left =
                state.backfill.left.union(&wanted.subtract(&done_before(stored, &asked)));
            state.backfill.asked = state.backfill.asked.union(&wanted);
            state.waived = if waives_audits {
                state.waived.union(&asked)
            } else {
                state.waived.subtract(&asked)
            };
            // What has failed is tried again.
            state.failures.forget(&asked, &RangeSet::default());
            (state.failed_rebuild, state.backfill.failure) = (None, None);
            *stored = stored.commit(commit)?;
            self.writer()?.troubles.forget(&view.name);
            Ok(plan)
        })
    }

    /// The share of the view's backfill that is left, and the bytes that all of it reads. `None`
    /// once it can get no further.
    fn backfill_left(&self, view: &str) -> Result<Option<(f64, u64)>> {
        let at = self.view_named(view)?;
        let (view, read) =
            (&self.views[at], self.upstream(HashSet::from([self.views[at].name.clone()])));
        let troubles = &self.writer()?.troubles;
        if read.iter().any(|name| {
            [Job::Load, Job::Flush, Job::Refresh]
                .iter()
                .any(|job| troubles.error(name, *job).is_some())
        }) {
            return Ok(None);
        }
        let forecast = self.forecast(&self.state()?, |name| read.contains(name));
        let Schedule { backfill, state, occupied, .. } = forecast.schedule(at);
        let bytes = input_bytes(view, &state.backfill.asked, &forecast.standings);
        Ok((!backfill.is_empty()).then(|| (share_left(&state.backfill, occupied), bytes)))
    }

    /// Why the view's backfill has not done all that was asked, where no failed interval says so.
    pub fn backfill_shortfall(&self, view: &str) -> Result<Option<String>> {
        let (at, writer) = (self.view_named(view)?, self.writer()?);
        let failure = writer
            .latest(Place::Derived(at))
            .ledger
            .view
            .as_ref()
            .and_then(|it| it.backfill.failure.clone());
        let held = self.has_backfill(at).then(|| {
            "the backfill is not finished, and goes on once what holds it back has passed".into()
        });
        Ok(failure
            .map(|why| format!("the backfill has left final intervals as they were: {why}"))
            .or(held))
    }

    pub(crate) fn has_backfill(&self, at: usize) -> bool {
        let stored = self.writer.as_ref().map(|writer| writer.latest(Place::Derived(at)));
        stored.is_some_and(|it| {
            it.ledger.view.as_ref().is_some_and(|it| !it.backfill.left.is_empty())
        })
    }
}

impl crate::Service {
    /// Waits until the server has worked off what it can of a view's backfill.
    pub fn await_backfill(&self, view: &str, progress: &dyn Progress) -> Result<()> {
        let Some((_, total)) = self.engine().backfill_left(view)? else { return Ok(()) };
        progress.start(&format!("backfilling {view}"), total);
        let mut shown = 0;
        while let Some((left, _)) = self.engine().backfill_left(view)? {
            let done = shown.max(((1.0 - left) * total as f64) as u64);
            progress.advance(done - std::mem::replace(&mut shown, done));
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        Ok(())
    }
}
