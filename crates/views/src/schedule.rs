//! Which of a view's intervals are open, stale, held back or due. No I/O.

use std::collections::HashMap;
use std::sync::Arc;

use penstock_project::Name;
use penstock_store::{Pinned, Snapshot, ViewState};
use penstock_timeline::{BEGINNING, END, Instant, NULL_TIME, Range, RangeSet};

use crate::{Materialized, Scan};

/// How far a table or view can be relied on as an input.
#[derive(Clone)]
pub struct Standing {
    pub pinned: Pinned,
    /// Ranges whose time has not come.
    pub open: RangeSet,
    /// Closed ranges that are known to be incomplete. Nothing is computed from them.
    pub blocked: RangeSet,
    /// Ranges that a `run` would change.
    pub pending: RangeSet,
    /// Ranges that have rows or will get them. It serves reports and slicing, never correctness.
    pub occupied: RangeSet,
    /// For a table: how long after its time an event is still waited for.
    pub wait: Option<i64>,
}

pub type Standings = HashMap<Name, Standing>;

impl Standing {
    /// A table is complete through the clock less its `wait`, unless a source is behind.
    pub fn of_table(pinned: Pinned, wait: i64, now: Instant, sources_are_current: bool) -> Self {
        let (snapshot, unflushed) = (&pinned.snapshot, pinned.tail_times());
        let open = snapshot
            .spec
            .time
            .as_ref()
            .map(|_| Range::new(now.saturating_sub(wait).max(BEGINNING), END));
        Standing {
            open: open.into_iter().collect(),
            blocked: if sources_are_current { RangeSet::default() } else { RangeSet::all() },
            occupied: snapshot.extent(&snapshot.files).union(&unflushed),
            pending: unflushed,
            wait: Some(wait),
            pinned,
        }
    }
}

pub struct Schedule {
    /// Stored rows are of another definition, and all go in one commit.
    pub is_rebuild: bool,
    /// The stored state, less what the inputs' changes have made stale.
    pub state: ViewState,
    pub open: RangeSet,
    pub blocked: RangeSet,
    /// Closed, computable, and either never published or stale.
    pub due: RangeSet,
    /// Frozen or expired. It counts as current, whatever its inputs do.
    pub settled: RangeSet,
    /// Failed, with no change in its inputs since, so it would only fail again.
    pub resting: RangeSet,
    pub occupied: RangeSet,
}

impl Schedule {
    pub fn new(view: &Materialized, snapshot: &Snapshot, inputs: &Standings) -> Self {
        let reach = |ranges: &dyn Fn(&Scan, &Standing) -> Option<RangeSet>| {
            let affected = |scan| Some(view.affected(scan, &ranges(scan, &inputs[&scan.input])?));
            view.scans
                .iter()
                .filter_map(affected)
                .fold(RangeSet::default(), |all, more| all.union(&more))
        };
        let stored =
            snapshot.ledger.view.as_ref().filter(|state| state.definition == view.definition);
        let fresh = || ViewState { definition: view.definition.clone(), ..ViewState::default() };
        let mut state = stored.cloned().unwrap_or_else(fresh);
        let stale = reach(&|scan, input| {
            let consumed = snapshot.ledger.consumed.get(&scan.input.to_string());
            Some(input.pinned.snapshot.changed_since(consumed).union(&input.pending))
        });
        let frozen = view.frozen(|input| inputs[input].pinned.snapshot.expired());
        state.frozen = state.frozen.union(&frozen);
        let settled = state.frozen.union(&snapshot.expired());
        state.current = state.current.subtract(&stale).union(&settled);
        state.published = state.published.union(&settled);
        let resting = state.failed.subtract(&stale).subtract(&state.current);
        // An input with no latest time holds nothing open, and a clock set back reopens nothing.
        let open = reach(&|scan, input| scan.map.latest.as_ref().map(|_| input.open.clone()));
        let open = open.subtract(&state.published);
        let blocked =
            reach(&|_, input| Some(input.blocked.clone())).subtract(&open.union(&settled));
        let is_rebuild = stored.is_none() && snapshot.version.is_some();
        let due = match is_rebuild && !blocked.is_empty() {
            true => RangeSet::default(),
            false => open.union(&blocked).union(&state.current).complement(),
        };
        let occupied = match view.scans.iter().any(|scan| scan.map.is_bounded()) {
            true => reach(&|scan, input| scan.map.is_bounded().then(|| input.occupied.clone())),
            false => RangeSet::all(),
        };
        Schedule { is_rebuild, state, open, blocked, due, settled, resting, occupied }
    }

    /// The end of what has been published without a gap. A restatement does not move it back.
    pub fn published_through(&self) -> Instant {
        let real = self.state.published.union(&Range::NULL.into());
        real.iter().next().map_or(BEGINNING, |range| range.end)
    }

    /// The view as an input. With `is_forecast`, what is due counts as about to be refreshed,
    /// unless it failed last time.
    pub fn standing(&self, snapshot: &Arc<Snapshot>, is_forecast: bool) -> Standing {
        let coming = if is_forecast { self.due.clone() } else { RangeSet::default() };
        let stored = snapshot.extent(&snapshot.files);
        Standing {
            open: self.open.clone(),
            blocked: self
                .open
                .union(&self.state.current)
                .union(&coming.subtract(&self.state.failed))
                .complement()
                .union(&self.blocked),
            pending: coming.intersect(&self.occupied.union(&stored)),
            occupied: self.occupied.subtract(&self.state.current).union(&stored),
            wait: None,
            pinned: snapshot.clone().into(),
        }
    }
}

/// When the last of `views` closes its intervals up to `end`. The others are those before it in
/// dependency order.
pub fn closes_at(views: &[Materialized], inputs: &Standings, end: Instant) -> Instant {
    let mut needed: HashMap<&Name, Instant> =
        views.last().map(|view| (&view.name, end)).into_iter().collect();
    for view in views.iter().rev() {
        let (Some(end), Some(time)) = (needed.remove(&view.name), view.time) else { continue };
        for scan in view.scans.iter().filter(|scan| scan.map.latest.is_some()) {
            let end = scan.map.needs(Range::new(NULL_TIME, time.interval.ceil(end))).end;
            needed.entry(&scan.input).and_modify(|known| *known = end.max(*known)).or_insert(end);
        }
    }
    let complete_at =
        |(name, end): (&Name, Instant)| Some(end.saturating_add(inputs.get(name)?.wait?));
    needed.into_iter().filter_map(complete_at).max().unwrap_or(end)
}
