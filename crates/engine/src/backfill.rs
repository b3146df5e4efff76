//! A backfill is a note in a view's ledger. Refreshes work it off, so it outlives any process, and
//! what they commit makes the dependents stale.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use penstock_ingest::Progress;
use penstock_store::{Commit, Snapshot};
use penstock_timeline::{Range, RangeSet};
use penstock_views::input_bytes;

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
    let backfill = stored.ledger.view.as_ref().map(|state| &state.backfill);
    backfill.map(|it| it.asked.subtract(&it.left).intersect(range)).unwrap_or_default()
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
            let reached = view
                .scans
                .iter()
                .filter_map(|it| Some(view.affected(&it.map, changing.get(&it.input)?)));
            let own = if at == first { asked.subtract(&done) } else { RangeSet::default() };
            let rows = stored.extent(&stored.files).map(|it| view.intervals(it));
            let with_rows = schedule.occupied.union(&rows).subtract(&Range::NULL.into()).hull();
            let reached = reached.fold(own, |all, more| all.union(&more)).subtract(&schedule.open);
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
            state.failed_rebuild = None;
            *stored = stored.commit(commit)?;
            Ok(plan)
        })
    }

    /// The bytes of input that the view's backfill has yet to read, or `None` once it has ended.
    fn backfill_left(&self, view: &str) -> Result<Option<u64>> {
        let (at, forecast) = (self.view_named(view)?, self.forecast(&self.state()?, |_| true));
        let (view, left) = (&self.views[at], &forecast.schedule(at).backfill);
        if let Some(error) = self.writer()?.troubles.error(&view.name, Job::Refresh) {
            bail!("the backfill fails for now, and the server keeps trying: {error}");
        }
        Ok((!left.is_empty()).then(|| input_bytes(view, left, &forecast.standings)))
    }

    pub fn is_backfilling(&self, view: &str) -> Result<bool> {
        Ok(self.has_backfill(self.view_named(view)?))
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
        let Some(mut before) = self.engine().backfill_left(view)? else { return Ok(()) };
        progress.start(&format!("backfilling {view}"), before);
        while let Some(left) = self.engine().backfill_left(view)? {
            progress.advance(before.saturating_sub(left));
            before = before.min(left);
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        Ok(())
    }
}
