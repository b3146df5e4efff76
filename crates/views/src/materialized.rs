//! A materialized view, ready to be scheduled and computed.

use std::collections::HashMap;

use arrow::datatypes::FieldRef;
use datafusion::logical_expr::LogicalPlan;
use penstock_project::{Name, Retention, Site};
use penstock_store::{Previous, Snapshot, TableSpec, ViewState};
use penstock_timeline::{Bucket, Instant, Period, Range, RangeSet, TimeMap};

use crate::audit::Audits;
use crate::rollup::Rollup;
use crate::script::Step;

pub struct Materialized {
    pub name: Name,
    pub spec: TableSpec,
    pub definition: Definition,
    /// A view without time is one interval.
    pub time: Option<ViewTime>,
    pub scans: Vec<Scan>,
    pub retention: Option<Retention>,
    pub rebuild_from: Option<Instant>,
    pub final_after: Option<Period>,
    pub site: Site,
    pub(crate) plan: LogicalPlan,
    pub(crate) audits: Audits,
    pub(crate) step: Option<Step>,
    pub(crate) rollup: Option<Rollup>,
    /// The tables of events beneath it, through any views between.
    pub(crate) origins: Vec<(Name, TimeMap)>,
}

pub struct Definition {
    /// Changes exactly when the view must be rebuilt.
    pub hash: String,
    /// What ledgers of formats 1 and 2 hold instead. Letter case changes it.
    pub(crate) literal_hash: String,
    pub text: String,
}

#[derive(Clone, Copy)]
pub struct ViewTime {
    /// In the SELECT.
    pub column: usize,
    pub interval: Bucket,
    /// The buckets of the SELECT itself, if it has any.
    pub bucket: Option<Bucket>,
}

/// One place where the view reads a table or another materialized view.
pub struct Scan {
    pub input: Name,
    pub map: TimeMap,
    /// Why the map is unknown.
    pub cause: Option<String>,
    /// The columns of the input that the query may read, as they are declared.
    pub(crate) columns: Vec<FieldRef>,
    /// For a keyed table, just those whose values it does read.
    pub reads: Option<Vec<String>>,
    /// It reads a keyed table's changes as `NAME_history`, so its map leads to the times from which
    /// they hold.
    pub is_history: bool,
    /// The view lists the input in `ignore_changes`.
    pub is_ignored: bool,
    pub(crate) time: Option<String>,
    pub(crate) id: usize,
}

impl Scan {
    pub fn may_read(&self, column: &str) -> bool {
        self.columns.iter().any(|it| it.name() == column)
    }

    /// Whether a change restates only some intervals.
    pub(crate) fn is_mapped(&self) -> bool {
        self.map.is_bounded() || self.is_history && self.map.latest.is_some()
    }

    /// Whether `stored` has the columns that the query was planned for.
    pub(crate) fn fits(&self, stored: &TableSpec) -> bool {
        self.time == stored.time
            && self.columns.iter().all(|it| stored.schema.fields()[..].contains(it))
    }
}

impl Materialized {
    /// No input has a time map, so any change recomputes all of it.
    pub fn is_whole(&self) -> bool {
        self.scans.iter().all(|scan| scan.map.is_unknown())
    }

    pub(crate) fn leaves_events_out(&self) -> bool {
        self.final_after.is_some() || self.rebuild_from.is_some()
    }

    /// The table or view whose aggregates this one can answer.
    pub fn rolls_up(&self) -> Option<&Name> {
        self.rollup.as_ref().map(|_| &self.scans[0].input)
    }

    pub fn is_script(&self) -> bool {
        self.step.is_some()
    }

    /// Its own scans, and then those of its audits that read something else.
    pub fn all_scans(&self) -> impl Iterator<Item = &Scan> {
        self.scans.iter().chain(self.audit_scans())
    }

    pub fn audit_scans(&self) -> impl Iterator<Item = &Scan> {
        self.audits.scans().filter(|scan| scan.input != self.name)
    }

    /// The intervals whose audits compare them with the view's own `ranges`, as one with the day
    /// before does.
    pub(crate) fn audited_beside(&self, ranges: &RangeSet) -> RangeSet {
        let beside = self.audits.scans().filter(|it| {
            it.input == self.name && it.map.is_bounded() && it.map != TimeMap::IDENTITY
        });
        beside.fold(RangeSet::default(), |all, it| all.union(&self.affected(&it.map, ranges)))
    }

    /// What this definition starts from: of another's state, only what `rebuild_from` keeps.
    pub(crate) fn first_state(&self, stored: &Snapshot) -> ViewState {
        let (before, kept) = (stored.ledger.view.clone().unwrap_or_default(), self.keeps(stored));
        let inputs = before.former_inputs.into_iter().chain(stored.ledger.consumed.keys().cloned());
        let is_former = |input: &String| {
            !kept.is_empty() && self.scans.iter().all(|it| it.input.to_string() != *input)
        };
        ViewState {
            former_inputs: inputs.filter(is_former).collect(),
            frozen: before.frozen.intersect(&kept),
            waived: before.waived,
            rebuild_from: self.rebuild_from,
            kept,
            ..ViewState::default()
        }
    }

    /// The stored state, if it is of this definition.
    pub fn own_state<'a>(&self, stored: &'a Snapshot) -> Option<&'a ViewState> {
        stored.ledger.view.as_ref().filter(|state| self.is_known_by(&state.definition))
    }

    fn is_known_by(&self, hash: &str) -> bool {
        hash == self.definition.hash || hash == self.definition.literal_hash
    }

    /// A rollback has taken this definition back.
    pub fn is_withdrawn(&self, stored: &Snapshot) -> bool {
        stored.ledger.view.as_ref().and_then(|it| it.withdrawn.as_ref())
            == Some(&self.definition.hash)
    }

    /// The rows that were set aside, if they are of this definition.
    pub fn own_previous<'a>(&self, stored: &'a Snapshot) -> Option<&'a Previous> {
        stored.ledger.previous.as_ref().filter(|it| self.is_known_by(&it.definition))
    }

    /// What a rebuild leaves as it was published.
    pub fn keeps(&self, stored: &Snapshot) -> RangeSet {
        let kept = stored.ledger.view.as_ref().zip(self.rebuild_from);
        kept.map(|(state, from)| state.published.intersect(&Range::before(from).into()))
            .unwrap_or_default()
    }

    /// The intervals that are final at `now`, once they are published.
    pub fn final_at(&self, now: Instant) -> RangeSet {
        let end = |(period, time): (Period, ViewTime)| {
            Some(time.interval.floor(period.negated().after(now, time.interval.zone)?))
        };
        self.final_after.zip(self.time).and_then(end).map(Range::before).into_iter().collect()
    }

    /// The intervals that need input which has `expired`.
    pub fn frozen(&self, expired: impl Fn(&Name) -> RangeSet) -> RangeSet {
        // A view that needs all earlier input cannot stand over a retention, so it is newer than
        // that expiry, and is of the rows that are left.
        let scans = self.scans.iter().filter(|scan| scan.map.earliest.is_some());
        scans.fold(RangeSet::default(), |all, it| {
            all.union(&self.affected(&it.map, &expired(&it.input)))
        })
    }

    /// The intervals that a change in `ranges` of an input can alter.
    pub fn affected(&self, map: &TimeMap, ranges: &RangeSet) -> RangeSet {
        ranges.map(|range| self.intervals(map.affects(range)))
    }

    /// The same for `changes` in any of its inputs.
    pub fn affected_by(&self, changes: &HashMap<&Name, RangeSet>) -> RangeSet {
        let affected = |scan: &Scan| Some(self.affected(&scan.map, changes.get(&scan.input)?));
        self.scans
            .iter()
            .filter(|it| !it.is_ignored)
            .filter_map(affected)
            .fold(RangeSet::default(), |all, it| all.union(&it))
    }

    /// The whole intervals that `range` touches.
    pub fn intervals(&self, range: Range) -> Range {
        self.time.map_or(Range::ALL, |time| time.interval.round_out(range))
    }
}
