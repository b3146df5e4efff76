//! How complete each relation is, and what holds it back.

use anyhow::Result;
use penstock_ingest::Stored;
use penstock_project::Table;
use penstock_store::Snapshot;
use penstock_timeline::{Instant, NULL_TIME, Range};
use penstock_views::{Materialized, Schedule, Standings, closes_at};
use serde::Serialize;

use crate::{Engine, Span, Time};

#[derive(Serialize)]
pub struct Status {
    pub now: Time,
    pub relations: Vec<RelationStatus>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Table,
    KeyedTable,
    MaterializedView,
    #[default]
    View,
}

#[derive(Default, Serialize)]
pub struct RelationStatus {
    pub name: String,
    pub kind: Kind,
    pub rows: Option<u64>,
    pub rejected: Option<u64>,
    pub bytes: Option<u64>,
    /// Everything before this is there. `None` if nothing is, or if the relation has no intervals.
    pub complete_through: Option<Time>,
    /// Nothing that has closed is missing, stale or failed.
    pub is_current: bool,
    pub held_back_by: Option<String>,
    pub open: Option<Open>,
    /// Closed intervals that the next `run` will publish or restate.
    pub due: Vec<Span>,
    pub failed: Vec<Span>,
}

/// Intervals that have events, but have not closed, so the view does not show them yet.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Open {
    #[serde(flatten)]
    pub span: Span,
    pub first_closes_at: Time,
    pub last_closes_at: Time,
}

impl RelationStatus {
    fn stored(name: impl ToString, kind: Kind, snapshot: &Snapshot) -> Self {
        let (rows, bytes) = (Some(snapshot.rows()), Some(snapshot.bytes()));
        RelationStatus { name: name.to_string(), kind, rows, bytes, ..RelationStatus::default() }
    }
}

impl Engine {
    pub fn status(&self) -> Result<Status> {
        let (state, definitions) = (self.state()?, &self.project.definitions);
        let tables = definitions.tables.iter().zip(&state.tables);
        let mut relations = tables
            .map(|(table, stored)| self.table_status(table, stored, state.now))
            .collect::<Result<Vec<_>>>()?;
        let (schedules, standings) = self.forecast(&state);
        let mut materialized = 0..;
        for view in &definitions.views {
            let mut status = match view.materialized.then(|| materialized.next()).flatten() {
                Some(at) => self.view_status(at, &state.views[at], &schedules[at], &standings),
                None => RelationStatus {
                    name: view.name.to_string(),
                    is_current: true,
                    ..RelationStatus::default()
                },
            };
            let reads = |input: &&RelationStatus| {
                let inputs =
                    self.views.iter().filter(|it| it.name == view.name).flat_map(|it| &it.scans);
                !input.is_current
                    && inputs.map(|scan| scan.input.to_string()).any(|name| name == input.name)
            };
            if let Some(behind) = relations.iter().find(reads).filter(|_| status.is_current) {
                (status.is_current, status.held_back_by) =
                    (false, Some(format!("{} is behind", behind.name)));
            }
            relations.push(status);
        }
        Ok(Status { now: Time(state.now), relations })
    }

    fn table_status(&self, table: &Table, stored: &Stored, now: Instant) -> Result<RelationStatus> {
        let unread = self.folder.unread(&table.files, &stored.appended.ledger.files)?;
        let held_back_by = match &unread[..] {
            [] => stored.appended.version.is_none().then(|| "not created yet".into()),
            [file] => Some(format!("{} is not loaded yet", file.name)),
            [file, more @ ..] => {
                Some(format!("{} and {} more are not loaded yet", file.name, more.len()))
            }
        };
        let kind = if table.is_keyed() { Kind::KeyedTable } else { Kind::Table };
        let has_time = table.time_column().is_some();
        Ok(RelationStatus {
            rejected: Some(stored.rejected.rows()),
            complete_through: (has_time && held_back_by.is_none())
                .then(|| Time(now.saturating_sub(table.wait))),
            is_current: held_back_by.is_none(),
            held_back_by,
            ..RelationStatus::stored(
                &table.name,
                kind,
                stored.folded.as_ref().unwrap_or(&stored.appended),
            )
        })
    }

    pub(crate) fn view_status(
        &self,
        at: usize,
        snapshot: &Snapshot,
        schedule: &Schedule,
        standings: &Standings,
    ) -> RelationStatus {
        let (view, state) = (&self.views[at], &schedule.state);
        let due = &standings[&view.name].pending;
        let failed = state.failed.subtract(&state.current);
        let held_back_by = match &state.error {
            _ if snapshot.version.is_none() => Some("not built yet".into()),
            _ if schedule.is_rebuild => Some("its definition has changed".into()),
            Some(error) if !failed.is_empty() => Some(format!("failed: {error}")),
            _ if due.is_empty() => {
                blocker(view, schedule, standings).map(|input| format!("held back by {input}"))
            }
            _ if due.intersect(&state.published).is_empty() => {
                Some("closed intervals are not published yet".into())
            }
            _ => Some("stale: its inputs have changed".into()),
        };
        let complete = state
            .current
            .iter()
            .next()
            .filter(|range| range.start == NULL_TIME && *range != Range::ALL);
        RelationStatus {
            complete_through: complete.map(|range| Time(range.end)),
            is_current: held_back_by.is_none(),
            held_back_by,
            open: self.open_intervals(at, schedule, standings),
            due: Span::all(due),
            failed: Span::all(&failed),
            ..RelationStatus::stored(&view.name, Kind::MaterializedView, snapshot)
        }
    }

    pub(crate) fn open_intervals(
        &self,
        at: usize,
        schedule: &Schedule,
        standings: &Standings,
    ) -> Option<Open> {
        let interval = self.views[at].time?.interval;
        let range = schedule.open.intersect(&schedule.occupied).hull()?;
        let closing = |end| Time(closes_at(&self.views[..=at], standings, end));
        let first_end = interval.around(range.start).end;
        Some(Open {
            span: range.into(),
            first_closes_at: closing(first_end),
            last_closes_at: closing(range.end),
        })
    }
}

/// The first input that keeps closed intervals of `view` from being computed.
pub(crate) fn blocker(
    view: &Materialized,
    schedule: &Schedule,
    inputs: &Standings,
) -> Option<String> {
    let blocks = |scan: &&penstock_views::Scan| {
        !view.affected(scan, &inputs[&scan.input].blocked).intersect(&schedule.blocked).is_empty()
    };
    view.scans.iter().find(blocks).map(|scan| scan.input.to_string())
}
