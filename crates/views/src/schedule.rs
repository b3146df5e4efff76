//! Which of a view's intervals are open, stale, held back or due. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use penstock_store::{Position, Snapshot, Touched, ViewState};
use penstock_timeline::{BEGINNING, Instant, Range, RangeSet};

use crate::{Materialized, Scan, Standing, Standings, late};

impl Scan {
    /// What has changed in `input`, as far as this scan reads it, since it was `consumed`.
    pub(crate) fn changes(
        &self,
        input: &Snapshot,
        consumed: &BTreeMap<String, Position>,
    ) -> RangeSet {
        let consumed = consumed.get(&self.input.to_string());
        let is_altered =
            |name| input.ledger.column_changes.get(name) > consumed.map(|it| &it.version);
        if self.is_ignored {
            return RangeSet::default();
        }
        if self.columns.iter().any(|column| is_altered(column.name())) {
            return RangeSet::all();
        }
        match input.touched_since(consumed) {
            Some(touched) if self.is_history || self.reads.is_some() => self.read_of(&touched),
            None if self.is_history => RangeSet::all(),
            _ => input.changed_since(consumed),
        }
    }

    fn read_of(&self, touched: &Touched) -> RangeSet {
        touched.for_reader(|name| {
            self.reads.as_ref().is_none_or(|all| all.iter().any(|it| it == name))
        })
    }

    /// The same for what is about to change.
    fn pending(&self, input: &Standing) -> RangeSet {
        match input.pinned.touched() {
            _ if self.is_ignored => RangeSet::default(),
            Some(touched) if self.is_history || !input.pinned.snapshot.spec.key.is_empty() => {
                self.read_of(touched)
            }
            _ => input.pending.clone(),
        }
    }
}

#[derive(Default)]
pub struct Schedule {
    /// Stored rows are of another definition, and all go in one commit.
    pub is_rebuild: bool,
    /// A rollback has taken the definition back, so nothing is computed.
    pub is_withdrawn: bool,
    /// The stored state, less what the inputs' changes have made stale.
    pub state: ViewState,
    pub open: RangeSet,
    pub blocked: RangeSet,
    /// Closed, computable, and either never published or stale.
    pub due: RangeSet,
    /// What a backfill has yet to do, and can.
    pub backfill: RangeSet,
    /// Frozen, expired, kept or final. It counts as current, whatever its inputs do.
    pub settled: RangeSet,
    /// The part of that which only a backfill computes again.
    pub is_final: RangeSet,
    /// Failed, with no change in its inputs since, so it would only fail again.
    pub resting: RangeSet,
    /// The part of that which even `run` leaves alone, as an audit is why.
    pub refused: RangeSet,
    /// Current, and with all that the audits read complete.
    pub(crate) auditable: RangeSet,
    /// Final or kept, whether or not something else has settled it.
    pub(crate) closed_to_events: RangeSet,
    pub occupied: RangeSet,
    /// The ledger needs a commit even if nothing is computed.
    pub has_news: bool,
}

/// The intervals that the `ranges` of some inputs bear on.
fn reach<'a>(
    view: &Materialized,
    scans: impl IntoIterator<Item = &'a Scan>,
    inputs: &Standings,
    ranges: impl Fn(&Scan, &Standing) -> Option<RangeSet>,
) -> RangeSet {
    let affected =
        |scan: &Scan| Some(view.affected(&scan.map, &ranges(scan, &inputs[&scan.input])?));
    scans.into_iter().filter_map(affected).fold(RangeSet::default(), |all, more| all.union(&more))
}

impl Schedule {
    pub fn new(view: &Materialized, snapshot: &Snapshot, inputs: &Standings, now: Instant) -> Self {
        let stored = snapshot.ledger.view.as_ref();
        // An input with no latest time holds nothing open, and a clock set back reopens nothing.
        let open = reach(view, view.all_scans(), inputs, |scan, input| {
            scan.map.latest.as_ref().map(|_| input.open.clone())
        });
        if let Some(state) = stored.filter(|_| view.is_withdrawn(snapshot)).cloned() {
            let open = open.subtract(&state.published);
            let blocked = open.union(&state.current).complement();
            return Schedule { is_withdrawn: true, state, open, blocked, ..Schedule::default() };
        }
        let mut schedule = Schedule::of_stored(view, snapshot);
        let attempt = stored.and_then(|it| it.failed_rebuild.as_ref());
        let attempt = attempt
            .filter(|it| it.definition == view.definition.hash && it.audits == view.audits.hash);
        let changes = |scans: &mut dyn Iterator<Item = &Scan>, own: &BTreeMap<String, Position>| {
            let consumed = attempt.map_or(own, |attempt| &attempt.consumed);
            reach(view, scans, inputs, |scan, input| {
                Some(scan.changes(&input.pinned.snapshot, consumed).union(&scan.pending(input)))
            })
        };
        let stale = changes(&mut view.scans.iter(), &snapshot.ledger.consumed);
        let may_pass_now = changes(&mut view.audit_scans(), &schedule.state.audited)
            .union(&view.audited_beside(&stale))
            .union(&stale);
        schedule.settle(view, snapshot, &stale, &open, inputs, now);

        let Schedule { state, settled, is_rebuild, .. } = &mut schedule;
        state.failures = attempt.map_or(state.failures.clone(), |it| it.failures.clone());
        state.failures.forget(&may_pass_now.union(&state.current), &RangeSet::default());
        let (mut resting, mut refused) =
            (state.failures.failed.clone(), state.failures.blocked_by_audits());
        let held =
            reach(view, view.all_scans(), inputs, |scan, input| Some(input.blocked_for(scan)));
        let open = open.subtract(&state.published);
        let blocked = held.subtract(&open.union(settled));
        let mut due = open.union(&blocked).union(&state.current).complement();
        if *is_rebuild {
            // It must not lose an interval that is published.
            let is_fatal = |it: &RangeSet| stored.is_some_and(|stored| it.meets(&stored.published));
            [resting, refused] = [resting, refused]
                .map(|it| if is_fatal(&it) { RangeSet::all() } else { RangeSet::default() });
            due = if is_fatal(&blocked) { RangeSet::default() } else { due };
        }
        let occupied = match view.scans.iter().any(|scan| scan.map.is_bounded()) {
            true => reach(view, &view.scans, inputs, |scan, input| {
                scan.map.is_bounded().then(|| input.occupied.clone())
            }),
            false => RangeSet::all(),
        };
        let backfill = state.backfill.left.subtract(&held);
        let incomplete = reach(view, view.audit_scans(), inputs, |scan, input| {
            let open = scan.map.latest.as_ref().map(|_| input.open.clone());
            Some(input.blocked_for(scan).union(&open.unwrap_or_default()))
        });
        let auditable = state.current.subtract(settled).subtract(&incomplete);
        Schedule { open, blocked, due, backfill, resting, refused, auditable, occupied, ..schedule }
    }

    /// The stored state under today's definition, before any input is looked at.
    fn of_stored(view: &Materialized, snapshot: &Snapshot) -> Self {
        let own = view.own_state(snapshot);
        let mut state = own.cloned().unwrap_or_else(|| view.first_state(snapshot));
        let has_new_audits = state.audits != view.audits.hash;
        if has_new_audits {
            state.failures.forget(&state.failures.blocked_by_audits(), &RangeSet::all());
            state.unaudited = if view.audits.hash.is_empty() {
                RangeSet::default()
            } else {
                state.published.clone()
            };
        }
        let is_outdated = state.withdrawn.take().is_some() | state.failed_rebuild.take().is_some();
        (state.definition, state.text) =
            (view.definition.hash.clone(), view.definition.text.clone());
        state.interval = view.time.map(|time| (time.interval.grid, time.interval.zone.to_string()));
        state.audits = view.audits.hash.clone();
        let ignored: BTreeSet<String> =
            view.scans.iter().filter(|it| it.is_ignored).map(|it| it.input.to_string()).collect();
        // What an input that is no longer ignored has changed meanwhile is not known.
        if !state.ignored.is_subset(&ignored) {
            state.current = RangeSet::default();
        }
        let is_outdated =
            is_outdated | (std::mem::replace(&mut state.ignored, ignored) != state.ignored);
        Schedule {
            is_rebuild: own.is_none() && snapshot.version.is_some(),
            has_news: own.is_some()
                && (has_new_audits || is_outdated || snapshot.spec != view.spec),
            state,
            ..Schedule::default()
        }
    }

    /// Marks what is `stale`, apart from the intervals that no longer follow their inputs.
    fn settle(
        &mut self,
        view: &Materialized,
        snapshot: &Snapshot,
        stale: &RangeSet,
        open: &RangeSet,
        inputs: &Standings,
        now: Instant,
    ) {
        let state = &mut self.state;
        state.frozen =
            state.frozen.union(&view.frozen(|input| inputs[input].pinned.snapshot.expired()));
        let expired = if snapshot.spec.time == view.spec.time {
            snapshot.expired()
        } else {
            RangeSet::default()
        };
        let fixed = state.frozen.union(&expired).union(&state.kept);
        self.closed_to_events =
            view.final_at(now).intersect(&state.published).union(&state.kept).subtract(&expired);
        self.is_final = self.closed_to_events.subtract(&fixed);
        self.settled = fixed.union(&self.is_final);
        // A `final_after` that is longer now, or gone, lets in what it had kept out.
        let let_in = state.late.ranges.subtract(&self.settled);
        state.late.forget(&let_in);
        state.current = state.current.subtract(stale).subtract(&let_in);
        let overruled = self.is_final.subtract(&state.current);
        state.late.ranges = state.late.ranges.union(&overruled);
        // A long window can freeze intervals whose time has not come.
        let closed = self.settled.subtract(&open.subtract(&state.published).subtract(&state.kept));
        (state.current, state.published) =
            (state.current.union(&closed), state.published.union(&closed));
        state.backfill.left = state.backfill.left.subtract(&fixed);
        let is_behind = !overruled.is_empty()
            || late::is_behind(view, &state.late, &self.closed_to_events, inputs);
        self.has_news |= is_behind && view.own_state(snapshot).is_some();
    }

    /// Published intervals that the next commit puts through audits which are newer than they are.
    pub fn unaudited(&self) -> RangeSet {
        self.state.unaudited.intersect(&self.auditable)
    }

    pub fn has_work(&self) -> bool {
        !self.due.is_empty()
            || !self.backfill.is_empty()
            || self.has_news
            || !self.unaudited().is_empty()
    }

    /// The end of what has been published without a gap. A restatement does not move it back.
    pub fn published_through(&self) -> Instant {
        let real = self.state.published.union(&Range::NULL.into());
        real.iter().next().map_or(BEGINNING, |range| range.end)
    }

    /// The view as an input. With `is_forecast`, what is due counts as about to be refreshed,
    /// unless it failed last time.
    pub fn standing(&self, snapshot: &Arc<Snapshot>, is_forecast: bool) -> Standing {
        let coming = match is_forecast {
            true => self.due.subtract(&self.refused),
            false => RangeSet::default(),
        };
        let stored = snapshot.extent(&snapshot.files);
        let usable = self.state.current.union(&coming.subtract(&self.resting));
        // Until the swap, even what a rebuild keeps has the old columns.
        let usable = if self.is_rebuild && coming.is_empty() { coming.clone() } else { usable };
        Standing {
            open: self.open.clone(),
            blocked: self.open.union(&usable).complement().union(&self.blocked),
            pending: coming.intersect(&self.occupied.union(&stored)),
            occupied: self.occupied.subtract(&self.state.current).union(&stored),
            wait: None,
            is_withdrawn: self.is_withdrawn,
            pinned: snapshot.clone().into(),
        }
    }
}
