//! Every table and materialized view, pinned at one moment.

use std::sync::Arc;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use penstock_ingest::{Detail, PinnedTable, Stored, specs};
use penstock_project::{Name, Table};
use penstock_store::{Pinned, Snapshot, TableSpec};
use penstock_timeline::{BEGINNING, Instant, MINUTE};
use penstock_views::{Materialized, Schedule, Standing, Standings};

use crate::timekeeper::Reading;
use crate::{Engine, history};

const CONCURRENT_OPENS: usize = 16;
/// Of a keyed table, if a writer commits between the opening of its parts.
const REOPENINGS: usize = 10;
const LONGEST_GRACE: i64 = MINUTE;

pub(crate) struct State {
    /// In the order of the project's tables.
    pub tables: Vec<PinnedTable>,
    /// The engine's views, in their order, and then the history tables.
    pub derived: Vec<Pinned>,
    /// Read before any file is looked for, so that what was written by then is found.
    pub now: Instant,
    pub pause: Option<String>,
    /// When each table's sources were last known to be read.
    pub read_through: Vec<Option<Instant>>,
}

/// Where one Delta table is in a [`State`].
#[derive(Clone, Copy)]
pub(crate) enum Place {
    /// `part` counts in the order of [`specs`].
    Table {
        at: usize,
        part: usize,
    },
    Derived(usize),
}

impl State {
    /// The time that a table's `wait` counts back from.
    pub fn complete_at(&self, table: usize) -> Instant {
        self.read_through[table].unwrap_or(BEGINNING).min(self.now)
    }

    pub fn at(&self, place: Place) -> &Pinned {
        match place {
            Place::Table { at, part } => self.tables[at].parts().nth(part).expect("a part of it"),
            Place::Derived(at) => &self.derived[at],
        }
    }
}

/// The schedules of the views, by position, and everything as an input.
pub(crate) struct Forecast {
    pub schedules: Vec<Option<Schedule>>,
    pub standings: Standings,
}

impl Forecast {
    pub fn schedule(&self, at: usize) -> &Schedule {
        self.schedules[at].as_ref().expect("the forecast was made for this view")
    }
}

impl Engine {
    /// Views are pinned before their inputs, so none is seen ahead of those.
    pub(crate) fn state(&self) -> Result<State> {
        let Reading { now, pause } = self.timekeeper.read();
        let read_through = (0..self.project.definitions.tables.len())
            .map(|at| self.read_through(at, now))
            .collect();
        let (tables, derived) = match &self.writer {
            Some(writer) => writer.pin(),
            None => {
                let derived =
                    self.open_all(self.derived_specs())?.into_iter().map(Pinned::from).collect();
                (self.read_tables()?, derived)
            }
        };
        Ok(State { tables, derived, now, pause, read_through })
    }

    /// With all that keyed tables' unflushed changes do.
    pub(crate) fn exact_state(&self) -> Result<State> {
        let mut state = self.state()?;
        self.apply_unflushed(&mut state, |_| Some(Detail::Changes)).map(|()| state)
    }

    /// Until this is done, keyed tables have only what is committed.
    pub(crate) fn apply_unflushed(
        &self,
        state: &mut State,
        detail: impl Fn(&Table) -> Option<Detail>,
    ) -> Result<()> {
        for (table, pinned) in self.project.definitions.tables.iter().zip(&mut state.tables) {
            if let Some(detail) = pinned.unflushed.as_ref().and_then(|_| detail(table)) {
                pinned.apply_unflushed(table, detail, self.session.threads)?;
            }
        }
        Ok(())
    }

    /// A server's files lag until it has looked at them, and its senders until they say otherwise.
    fn read_through(&self, at: usize, now: Instant) -> Option<Instant> {
        let Some(writer) = self.writer.as_ref().filter(|_| self.serving.is_some()) else {
            return Some(now);
        };
        let table = &self.project.definitions.tables[at];
        let sent_at = writer.tables[at].intake.sent_through(now, table.source_timeout)?;
        let read_at =
            if table.files.is_empty() { now } else { writer.tables[at].files_read_at()? };
        Some(read_at.min(sent_at).min(self.awaiting_resends(at, now).unwrap_or(now)))
    }

    /// Producers that found no server get some time to send again what they have kept. Until then,
    /// this gives the time that their table goes by.
    pub(crate) fn awaiting_resends(&self, at: usize, now: Instant) -> Option<Instant> {
        // A topic keeps its messages, and says for itself how current it is.
        let table = Some(&self.project.definitions.tables[at])
            .filter(|it| it.topic.is_none() && it.replica.is_none())?;
        let grace = table.wait.min(LONGEST_GRACE);
        let held = self
            .timekeeper
            .without_outage(grace)
            .filter(|held| *held < now && self.serving.is_some())?;
        self.writer.as_ref()?.tables[at].intake.has_producers().then_some(held)
    }

    /// With the events that a server has acknowledged and not flushed, even if it was killed.
    fn read_tables(&self) -> Result<Vec<PinnedTable>> {
        let logs = self.local.logs()?;
        let segments = logs.read_all()?;
        let pin = |stored: Stored| match segments.get(&stored.appended.id) {
            Some(segments) => PinnedTable::recover(stored, &logs.id, segments),
            None => Ok(stored.into()),
        };
        let tables = &self.project.definitions.tables;
        let mut opened = self.open_tables(tables)?;
        for (at, stored) in opened.iter_mut().enumerate() {
            for _ in 0..REOPENINGS {
                if !stored.is_of_one_moment() {
                    *stored = self.open_tables(&tables[at..=at])?.remove(0);
                }
            }
        }
        opened.into_iter().map(pin).collect()
    }

    pub(crate) fn derived_specs(&self) -> impl Iterator<Item = (Name, TableSpec)> {
        let views = self.views.iter().map(|view| (view.name.clone(), view.spec.clone()));
        views.chain(history::specs(self.zone()))
    }

    pub(crate) fn open_all(
        &self,
        wanted: impl Iterator<Item = (Name, TableSpec)>,
    ) -> Result<Vec<Arc<Snapshot>>> {
        let lake = &self.session.lake;
        let opening = futures::stream::iter(wanted).map(|(name, spec)| async move {
            Snapshot::open(lake, &name.schema, &name.name, spec).await
        });
        Ok(lake.runtime.block_on(opening.buffered(CONCURRENT_OPENS).try_collect())?)
    }

    pub(crate) fn open_tables(&self, tables: &[Table]) -> Result<Vec<Stored>> {
        let mut opened =
            self.open_all(tables.iter().flat_map(|it| specs(it, self.zone())))?.into_iter();
        let mut next = || opened.next().expect("one snapshot for each spec");
        let stored = |table: &Table| Stored {
            appended: next(),
            rejected: next(),
            folded: table.is_keyed().then(&mut next),
        };
        Ok(tables.iter().map(stored).collect())
    }

    /// Every Delta table.
    pub(crate) fn places(&self) -> impl Iterator<Item = (Name, Place)> {
        let tables = self.project.definitions.tables.iter().enumerate().flat_map(|(at, table)| {
            table.stored_names().into_iter().zip((0..).map(move |part| Place::Table { at, part }))
        });
        let derived = self.views.iter().map(|view| view.name.clone()).chain(history::names());
        tables.chain(derived.zip((0..).map(Place::Derived)))
    }

    pub(crate) fn relations<'a>(
        &self,
        state: &'a State,
    ) -> impl Iterator<Item = (Name, Place, &'a Pinned)> {
        self.places().map(|(name, place)| (name, place, state.at(place)))
    }

    pub(crate) fn view_at(&self, place: Place) -> Option<&Materialized> {
        match place {
            Place::Derived(at) => self.views.get(at),
            Place::Table { .. } => None,
        }
    }

    /// The `wanted` tables as inputs. `is_current` says, by position, whose sources are read.
    pub(crate) fn table_standings(
        &self,
        state: &State,
        wanted: impl Fn(&Name) -> bool,
        is_current: impl Fn(usize) -> bool,
    ) -> Standings {
        let standing = |(name, place, pinned): (Name, Place, &Pinned)| {
            let (wait, now, is_current) = match place {
                Place::Table { at, .. } => (
                    self.project.definitions.tables[at].wait,
                    state.complete_at(at),
                    is_current(at),
                ),
                Place::Derived(at) if at < self.views.len() => return None,
                Place::Derived(_) => (history::WAIT, state.now, true),
            };
            Some((name, Standing::of_table(pinned.clone(), wait, now, is_current)))
        };
        self.relations(state).filter(|(name, ..)| wanted(name)).filter_map(standing).collect()
    }

    /// What a `run` would do if it began now and found no new files. `wanted` must hold for the
    /// inputs of each view that it holds for.
    pub(crate) fn forecast(&self, state: &State, wanted: impl Fn(&Name) -> bool) -> Forecast {
        let mut standings = self.table_standings(state, &wanted, |_| true);
        let mut schedules = Vec::new();
        for (view, Pinned { snapshot, .. }) in self.views.iter().zip(&state.derived) {
            let schedule =
                wanted(&view.name).then(|| Schedule::new(view, snapshot, &standings, state.now));
            standings
                .extend(schedule.iter().map(|it| (view.name.clone(), it.standing(snapshot, true))));
            schedules.push(schedule);
        }
        Forecast { schedules, standings }
    }
}
