//! How complete each relation is, and what holds it back.

mod exceptions;
mod outstanding;
mod senders;

use anyhow::Result;
use penstock_project::Name;
use penstock_store::{Failures, Pinned};
use penstock_timeline::{RangeSet, is_finite};
use penstock_views::{Materialized, Schedule, Standings, closes_at};
use serde::Serialize;

pub use exceptions::{AuditStatus, BackfillStatus, Drift, LateStatus};
pub use outstanding::Outstanding;
pub use senders::{SenderState, SenderStatus};

use crate::state::{Forecast, State};
use crate::troubles::Job;
use crate::{Engine, Span, Time};

#[derive(Serialize)]
pub struct Status {
    pub now: Time,
    /// A server has the project open, and answered.
    pub is_served: bool,
    pub relations: Vec<RelationStatus>,
    /// What is wrong beyond any one relation's completeness.
    pub notes: Vec<String>,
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
    /// Intervals before this stay as they are, as their inputs have expired.
    pub frozen_before: Option<Time>,
    /// The `retention` has deleted the rows before this.
    pub expired_before: Option<Time>,
    pub audits: Vec<AuditStatus>,
    /// Intervals before this are as an earlier definition published them.
    pub kept_before: Option<Time>,
    /// Late events no longer restate the intervals before this.
    pub final_before: Option<Time>,
    pub late: Option<LateStatus>,
    pub backfill: Option<BackfillStatus>,
    /// Until when the rows of its previous definition are kept.
    pub rollback_until: Option<Time>,
    pub drift: Vec<Drift>,
    pub topic: Option<String>,
    pub senders: Vec<SenderStatus>,
    /// What its topics have lost.
    pub warnings: Vec<String>,
    /// The inputs whose changes leave its published intervals as they are.
    pub ignores_changes: Vec<String>,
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
    fn stored(name: impl ToString, kind: Kind, stored: &Pinned) -> Self {
        RelationStatus {
            name: name.to_string(),
            kind,
            rows: Some(stored.rows()),
            bytes: Some(stored.snapshot.bytes()),
            expired_before: stored.snapshot.ledger.floor.map(Time),
            ..RelationStatus::default()
        }
    }
}

impl Engine {
    pub fn status(&self) -> Result<Status> {
        let (state, definitions) = (self.exact_state()?, &self.project.definitions);
        let tables = definitions.tables.iter().zip(&state.tables).enumerate().map(
            |(at, (table, stored))| {
                Ok(RelationStatus {
                    drift: exceptions::drift(table, stored),
                    ..self.table_status(at, &state)?
                })
            },
        );
        let mut relations = tables.collect::<Result<Vec<_>>>()?;
        let forecast = self.forecast(&state, |_| true);
        let mut materialized = 0..;
        for view in definitions.views.iter().filter(|it| !it.is_history()) {
            let mut status = match view.materialized.then(|| materialized.next()).flatten() {
                Some(at) => self.view_status(at, &state.derived[at], &forecast),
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
        let mut notes: Vec<String> =
            state.pause.iter().cloned().chain(self.flush_troubles()).collect();
        notes.extend(self.writer.iter().flat_map(|it| it.troubles.describe(Job::Housekeeping)));
        notes.extend(self.sink_troubles());
        for (name, place, stored) in self.relations(&state) {
            let failure =
                stored.snapshot.ledger.view.as_ref().and_then(|it| it.backfill.failure.as_ref());
            notes.extend(failure.map(|why| {
                format!("the last backfill of {name} has left final intervals as they were: {why}")
            }));
            if self.local.has_log_elsewhere(&stored.snapshot.id) {
                notes.push(format!("{name} has unflushed events under another `lake` path; if the lake was moved, move it back for one `penstock run`"));
            }
            let floor = self.wanted_floor(&name, place, &stored.snapshot, state.now);
            let view = floor.and_then(|floor| self.view_needing(&name, floor, &forecast));
            notes.extend(view.map(|view| {
                format!("the expiry of {name} waits until {view} has published those rows")
            }));
        }
        Ok(Status { now: Time(state.now), is_served: self.serving.is_some(), relations, notes })
    }

    fn trouble(&self, relation: &Name, job: Job) -> Option<String> {
        let error = self.writer.as_ref()?.troubles.error(relation, job)?;
        Some(format!("failed: {error}"))
    }

    fn table_status(&self, at: usize, state: &State) -> Result<RelationStatus> {
        let (table, stored) = (&self.project.definitions.tables[at], &state.tables[at]);
        let unread = self.folder.unread(&table.files, &stored.appended.snapshot.ledger.files)?;
        let held_back_by = self.trouble(&table.name, Job::Load).or(match &unread[..] {
            [] => stored.appended.snapshot.version.is_none().then(|| "not created yet".into()),
            [file] => Some(format!("{} is not loaded yet", file.name)),
            [file, more @ ..] => {
                Some(format!("{} and {} more are not loaded yet", file.name, more.len()))
            }
        });
        let resends = self.awaiting_resends(at, state.now).filter(|_| !table.is_keyed());
        let (senders, ledger) = (self.senders(at, state.now), &stored.appended.snapshot.ledger);
        let held_back_by = held_back_by
            .or(self.held_by_senders(at, &senders))
            .or(table
                .replica
                .as_ref()
                .filter(|_| ledger.replica.is_none())
                .map(|it| format!("{it} is not copied yet")))
            .or(resends.map(|_| "waiting for producers to resend what the outage held up".into()));
        let kind = if table.is_keyed() { Kind::KeyedTable } else { Kind::Table };
        // Only a server knows when it last found nothing unread.
        let is_known = table.time_column().is_some()
            && (held_back_by.is_none() && table.topic.is_none() && table.replica.is_none()
                || self.serving.is_some());
        let through = state.complete_at(at).saturating_sub(table.wait);
        Ok(RelationStatus {
            rejected: Some(stored.rejected.rows()),
            complete_through: (is_known && is_finite(through)).then_some(Time(through)),
            is_current: held_back_by.is_none(),
            held_back_by,
            topic: table.topic.as_ref().map(|it| it.name.clone()),
            senders,
            warnings: senders::topic_warnings(ledger, state.now)
                .into_iter()
                .chain(senders::change_warnings(ledger, state.now))
                .collect(),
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
        stored: &Pinned,
        forecast: &Forecast,
    ) -> RelationStatus {
        let (schedule, standings) = (forecast.schedule(at), &forecast.standings);
        let (view, state, snapshot) = (&self.views[at], &schedule.state, &stored.snapshot);
        let due = &standings[&view.name].pending;
        let failures = if schedule.is_withdrawn { &Failures::default() } else { &state.failures };
        let held_back_by = self.trouble(&view.name, Job::Refresh).or(match failures.summary() {
            _ if snapshot.version.is_none() => Some("not built yet".into()),
            _ if schedule.is_withdrawn => Some(
                "rolled back, and not refreshed until its definition is restored in the project"
                    .into(),
            ),
            Some(why) if schedule.is_rebuild => {
                Some(format!("its new definition is not applied: {why}"))
            }
            _ if schedule.is_rebuild => {
                Some(match blocker(view, schedule, standings).filter(|_| schedule.due.is_empty()) {
                    Some(input) => format!("its new definition is held back by {input}"),
                    None => "its definition has changed".into(),
                })
            }
            Some(why) if schedule.resting.meets(&state.published) => {
                Some(format!("stale, with its earlier rows: {why}"))
            }
            Some(why) => Some(format!("failed: {why}")),
            _ if due.is_empty() => {
                blocker(view, schedule, standings).map(|input| format!("held back by {input}"))
            }
            _ if due.intersect(&state.published).is_empty() => {
                Some("closed intervals are not published yet".into())
            }
            _ => Some("stale: its inputs have changed".into()),
        });
        let ignored: Vec<_> = state.ignored.iter().cloned().collect();
        let finite = |instant| is_finite(instant).then_some(Time(instant));
        let end_of = |ranges: &RangeSet| ranges.hull().and_then(|it| finite(it.end));
        let is_undoable = snapshot.ledger.previous.as_ref().is_some_and(|it| !it.is_newer);
        RelationStatus {
            complete_through: finite(schedule.published_through())
                .filter(|_| !schedule.is_withdrawn),
            frozen_before: end_of(&state.frozen),
            ignores_changes: ignored,
            kept_before: end_of(&state.kept),
            final_before: end_of(&schedule.is_final),
            audits: failures.findings.iter().map(AuditStatus::of).collect(),
            late: LateStatus::of(&state.late),
            backfill: BackfillStatus::of(&state.backfill, &schedule.occupied),
            rollback_until: self.rollback_until(view, snapshot).filter(|_| is_undoable).map(Time),
            is_current: held_back_by.is_none(),
            held_back_by,
            open: self.open_intervals(at, schedule, standings),
            due: Span::all(due),
            failed: Span::all(&failures.failed),
            ..RelationStatus::stored(&view.name, Kind::MaterializedView, stored)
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
        view.affected(&scan.map, &inputs[&scan.input].blocked_for(scan)).meets(&schedule.blocked)
    };
    view.all_scans()
        .find(blocks)
        .filter(|_| !schedule.is_withdrawn)
        .map(|scan| scan.input.to_string())
}
