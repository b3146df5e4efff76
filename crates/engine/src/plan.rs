//! What `run` would do, and what a new event costs each view.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use object_store::path::Path;
use penstock_project::Name;
use penstock_timeline::{Instant, Range, is_finite};
use penstock_views::{Materialized, Scan};
use serde::Serialize;

use crate::state::Forecast;
use crate::{Engine, Expiry, Span};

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
    pub time: Option<String>,
    pub every: Option<String>,
    pub inputs: Vec<EventCost>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ViewAction {
    Build,
    Rebuild,
    Refresh,
    None,
}

#[derive(PartialEq, Serialize)]
pub struct EventCost {
    pub input: String,
    #[serde(flatten)]
    pub reach: Reach,
}

/// What one new event in an input makes stale.
#[derive(PartialEq, Serialize)]
#[serde(tag = "restates", rename_all = "snake_case")]
pub enum Reach {
    Intervals { at_most: u64 },
    EarlierIntervals,
    LaterIntervals,
    Everything { because: String },
}

impl Engine {
    pub fn plan(&self) -> Result<Plan> {
        let (state, definitions) = (self.state()?, &self.project.definitions);
        let (mut tables, mut changing) = (Vec::new(), HashSet::new());
        for ((table, stored), changes) in
            definitions.tables.iter().zip(&state.tables).zip(self.check_definitions(&state)?)
        {
            let unread =
                self.folder.unread(&table.files, &stored.appended.snapshot.ledger.files)?;
            if !unread.is_empty() {
                changing.extend(table.stored_names());
            }
            let bytes = unread.iter().map(|input| input.stamp.size).sum();
            let files = unread.into_iter().map(|input| input.name).collect();
            tables.push(TablePlan { name: table.name.to_string(), changes, files, bytes });
        }
        let Forecast { schedules, standings } = self.forecast(&state, |_| true);
        let mut views = Vec::new();
        for ((view, stored), schedule) in
            self.views.iter().zip(&state.derived).zip(schedules.into_iter().flatten())
        {
            let due = Span::all(&standings[&view.name].pending);
            let action = match stored.snapshot.version {
                None => ViewAction::Build,
                Some(_) if schedule.is_rebuild => ViewAction::Rebuild,
                Some(_)
                    if due.is_empty()
                        && view.scans.iter().all(|it| !changing.contains(&it.input)) =>
                {
                    ViewAction::None
                }
                Some(_) => ViewAction::Refresh,
            };
            changing.extend((action != ViewAction::None).then(|| view.name.clone()));
            let mut inputs: Vec<EventCost> =
                view.scans.iter().map(|scan| cost(view, scan, state.now)).collect();
            inputs.dedup();
            let time = view.time.filter(|_| !view.is_whole());
            views.push(ViewPlan {
                name: view.name.to_string(),
                action,
                due,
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
        Ok(Plan {
            tables,
            views,
            expiring,
            undefined: self.undefined(&standings.into_keys().collect())?,
        })
    }

    fn undefined(&self, defined: &HashSet<Name>) -> Result<Vec<String>> {
        let lake = &self.session.lake;
        let folders = |within: Option<&Path>| {
            anyhow::Ok(
                lake.runtime.block_on(lake.storage.list_with_delimiter(within))?.common_prefixes,
            )
        };
        let mut names = Vec::new();
        for schema in folders(None)? {
            let tables = folders(Some(&schema))?;
            names.extend(
                tables
                    .iter()
                    .filter_map(|table| Some(Name::new(schema.filename(), table.filename()?))),
            );
        }
        Ok(names.iter().filter(|name| !defined.contains(name)).map(Name::to_string).collect())
    }
}

/// Tries an event at either end of the present interval.
fn cost(view: &Materialized, scan: &Scan, now: Instant) -> EventCost {
    let reach = match (view.time, &scan.cause) {
        (Some(time), None) => {
            let present = time.interval.around(now);
            let stale = [present.start, present.end - 1]
                .map(|at| time.interval.round_out(scan.map.affects(Range::new(at, at + 1))));
            let count = |range: Range| {
                range.end.abs_diff(range.start) as f64 / time.interval.nominal_width() as f64
            };
            match (is_finite(stale[0].start), is_finite(stale[0].end)) {
                (true, true) => Reach::Intervals {
                    at_most: count(stale[0]).max(count(stale[1])).round() as u64,
                },
                (true, false) => Reach::LaterIntervals,
                (false, _) => Reach::EarlierIntervals,
            }
        }
        (_, cause) => Reach::Everything { because: cause.clone().unwrap_or_default() },
    };
    EventCost { input: scan.input.to_string(), reach }
}
