//! Tables and views as the inputs of others.

use std::collections::HashMap;

use penstock_project::Name;
use penstock_store::Pinned;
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
    /// Its rows are of an earlier definition than its readers were planned for.
    pub is_withdrawn: bool,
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
            is_withdrawn: false,
            pinned,
        }
    }

    /// What a scan cannot be computed from.
    pub fn blocked_for(&self, scan: &Scan) -> RangeSet {
        match self.is_withdrawn && !scan.fits(&self.pinned.snapshot.spec) {
            true => RangeSet::all(),
            false => self.blocked.clone(),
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
        for scan in view.all_scans().filter(|scan| scan.map.latest.is_some()) {
            let end = scan.map.needs(Range::new(NULL_TIME, time.interval.ceil(end))).end;
            needed.entry(&scan.input).and_modify(|known| *known = end.max(*known)).or_insert(end);
        }
    }
    let complete_at =
        |(name, end): (&Name, Instant)| Some(end.saturating_add(inputs.get(name)?.wait?));
    needed.into_iter().filter_map(complete_at).max().unwrap_or(end)
}
