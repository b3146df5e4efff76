//! What `run` would do, and what a new event costs each view.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use penstock_project::Name;
use penstock_store::Pinned;
use penstock_timeline::{Bucket, Instant, Range, is_finite};
use penstock_views::{Materialized, Scan, input_bytes};
use serde::Serialize;
use similar::TextDiff;

use crate::state::Forecast;
use crate::{Engine, Expiry, Span, Time};

#[derive(Serialize)]
pub struct Plan {
    pub tables: Vec<TablePlan>,
    pub views: Vec<ViewPlan>,
    /// What each retention deletes, once the views that read those rows have published them.
    pub expiring: BTreeMap<String, Expiry>,
    /// In the lake, but no longer defined. Their data stays.
    pub undefined: Vec<String>,
}

#[derive(Serialize)]
pub struct TablePlan {
    pub name: String,
    pub changes: Vec<String>,
    /// Of the stored files that the changes write again.
    pub rewritten_bytes: u64,
    /// Files that are new or have changed, and their size.
    pub files: Vec<String>,
    pub bytes: u64,
}

#[derive(Serialize)]
pub struct ViewPlan {
    pub name: String,
    pub action: ViewAction,
    /// Known to be due. The files still to load may add to it.
    pub due: Vec<Span>,
    /// Of the stored input that this reads.
    pub input_bytes: u64,
    pub stored_rows: u64,
    /// How the definition has changed, as a unified diff.
    pub diff: Option<String>,
    pub kept_before: Option<Time>,
    /// A `rebuild_from` had kept the intervals before this, and the rebuild computes some of them.
    pub replaces_kept_before: Option<Time>,
    /// Part of what is due is a backfill.
    pub has_backfill: bool,
    /// The views that a change of its definition reaches.
    pub downstream: Vec<String>,
    pub time: Option<String>,
    pub every: Option<String>,
    pub inputs: Vec<EventCost>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ViewAction {
    Build,
    Rebuild,
    /// Puts back the rows that were kept from when it had this definition.
    Restore,
    Refresh,
    /// Runs changed audits on the published intervals.
    Audit,
    /// It is rolled back.
    Hold,
    None,
}

#[derive(PartialEq, Serialize)]
pub struct EventCost {
    pub input: String,
    #[serde(flatten)]
    pub reach: Reach,
    /// For a keyed table: the columns that an update must change to cost anything.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub columns: Option<Vec<String>>,
    /// The views that are rebuilt in turn, if everything is restated.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub downstream: Vec<String>,
}

/// What one new event in an input makes stale.
#[derive(PartialEq, Serialize)]
#[serde(tag = "restates", rename_all = "snake_case")]
pub enum Reach {
    Intervals {
        at_most: u64,
    },
    EarlierIntervals,
    LaterIntervals,
    /// A history is joined at the time of each fact.
    FromTheChangeOn,
    /// The view lists the input in `ignore_changes`.
    Nothing,
    Everything {
        because: String,
    },
}

impl Engine {
    pub fn plan(&self) -> Result<Plan> {
        let (state, definitions) = (self.exact_state()?, &self.project.definitions);
        let (mut tables, mut changing, mut altered) = (Vec::new(), HashSet::new(), HashMap::new());
        for ((table, stored), change) in
            definitions.tables.iter().zip(&state.tables).zip(self.check_definitions(&state)?)
        {
            let unread =
                self.folder.unread(&table.files, &stored.appended.snapshot.ledger.files)?;
            if !unread.is_empty() {
                changing.extend(table.stored_names());
            }
            altered.extend(
                table.stored_names().into_iter().map(|name| (name, change.altered.clone())),
            );
            tables.push(TablePlan {
                name: table.name.to_string(),
                changes: change.words,
                rewritten_bytes: change.rewritten_bytes,
                bytes: unread.iter().map(|input| input.stamp.size).sum(),
                files: unread.into_iter().map(|input| input.name).collect(),
            });
        }
        let Forecast { schedules, standings } = self.forecast(&state, |_| true);
        let mut views = Vec::new();
        for ((view, Pinned { snapshot, .. }), schedule) in
            self.views.iter().zip(&state.derived).zip(schedules.into_iter().flatten())
        {
            let is_altered = |scan: &Scan| {
                altered.get(&scan.input).is_some_and(|all| all.iter().any(|it| scan.may_read(it)))
            };
            let mut due = standings[&view.name].pending.union(&schedule.backfill);
            if view.scans.iter().any(is_altered) {
                due = due
                    .union(&schedule.occupied.subtract(&schedule.open).subtract(&schedule.settled));
            }
            let action = match snapshot.version {
                None => ViewAction::Build,
                Some(_) if schedule.is_withdrawn => ViewAction::Hold,
                Some(_) if schedule.is_rebuild && view.own_previous(snapshot).is_some() => {
                    ViewAction::Restore
                }
                Some(_) if schedule.is_rebuild => ViewAction::Rebuild,
                Some(_)
                    if !due.is_empty()
                        || view
                            .scans
                            .iter()
                            .any(|it| !it.is_ignored && changing.contains(&it.input)) =>
                {
                    ViewAction::Refresh
                }
                Some(_) if !schedule.unaudited().is_empty() => ViewAction::Audit,
                Some(_) => ViewAction::None,
            };
            let changes_rows =
                !matches!(action, ViewAction::None | ViewAction::Hold | ViewAction::Audit);
            changing.extend(changes_rows.then(|| view.name.clone()));
            let earlier = snapshot
                .ledger
                .view
                .as_ref()
                .filter(|it| schedule.is_rebuild && !it.text.is_empty());
            let diff = earlier.map(|it| {
                TextDiff::from_lines(&it.text, &view.definition.text)
                    .unified_diff()
                    .context_radius(2)
                    .to_string()
            });
            let mut inputs: Vec<EventCost> = view
                .scans
                .iter()
                .map(|scan| cost(view, scan, state.now, || self.downstream(&view.name)))
                .collect();
            inputs.dedup();
            let time = view.time.filter(|_| !view.is_whole());
            views.push(ViewPlan {
                name: view.name.to_string(),
                action,
                due: Span::all(&due),
                input_bytes: input_bytes(view, &due, &standings),
                stored_rows: snapshot.rows(),
                diff,
                replaces_kept_before: earlier
                    .and_then(|it| it.kept.subtract(&schedule.state.kept).hull())
                    .map(|it| Time(it.end)),
                has_backfill: !schedule.backfill.is_empty(),
                kept_before: schedule.state.kept.hull().map(|it| Time(it.end)),
                downstream: if schedule.is_rebuild {
                    self.downstream(&view.name).iter().map(Name::to_string).collect()
                } else {
                    Vec::new()
                },
                time: time.and(view.spec.time.clone()),
                every: time.map(|time| time.interval.to_string()),
                inputs,
            });
        }
        let mut expiring = BTreeMap::new();
        for (name, place, stored) in self.relations(&state) {
            let expiry = self.coming_expiry(&name, place, &stored.snapshot, state.now)?;
            expiring.extend(expiry.map(|expiry| (name.to_string(), expiry)));
        }
        Ok(Plan { tables, views, expiring, undefined: self.undefined()? })
    }
}

/// Tries an event at either end of the present interval, and of those where a total to date begins.
fn cost(
    view: &Materialized,
    scan: &Scan,
    now: Instant,
    downstream: impl Fn() -> Vec<Name>,
) -> EventCost {
    let reach = match (view.time, &scan.cause) {
        _ if scan.is_ignored => Reach::Nothing,
        (Some(_), None) if scan.is_history => Reach::FromTheChangeOn,
        (Some(time), None) => {
            let starts = ["week", "year"].map(|unit| {
                Bucket::truncating(unit, time.interval.zone).map_or(now, |it| it.floor(now))
            });
            let ends = [now, starts[0], starts[1]]
                .map(|at| time.interval.around(at))
                .map(|it| [it.start, it.end - 1]);
            let stale: Vec<Range> = ends
                .as_flattened()
                .iter()
                .map(|at| view.intervals(scan.map.affects(Range::new(*at, at + 1))))
                .collect();
            let count = |range: Range| {
                range.end.abs_diff(range.start) as f64 / time.interval.nominal_width() as f64
            };
            match (is_finite(stale[0].start), is_finite(stale[0].end)) {
                (true, true) => Reach::Intervals {
                    at_most: stale.iter().map(|it| count(*it)).fold(0.0, f64::max).round() as u64,
                },
                (true, false) => Reach::LaterIntervals,
                (false, _) => Reach::EarlierIntervals,
            }
        }
        (_, cause) => Reach::Everything { because: cause.clone().unwrap_or_default() },
    };
    let input = scan.input.to_string();
    let is_rebuild =
        matches!(reach, Reach::Everything { .. }) && (scan.reads.is_some() || scan.is_history);
    EventCost {
        input: input
            .strip_suffix("_changes")
            .filter(|_| scan.is_history)
            .map_or(input.clone(), |it| format!("{it}_history")),
        columns: scan.reads.clone().filter(|_| !scan.is_ignored),
        downstream: is_rebuild.then(downstream).iter().flatten().map(Name::to_string).collect(),
        reach,
    }
}
