//! The lake as it is now: one snapshot of every table and materialized view.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use penstock_ingest::{Stored, specs};
use penstock_store::Snapshot;
use penstock_timeline::Instant;
use penstock_views::{Schedule, Standing, Standings};

use crate::Engine;

const CONCURRENT_OPENS: usize = 16;

/// In the order of the project's tables, and of the engine's views.
pub(crate) struct State {
    pub tables: Vec<Stored>,
    pub views: Vec<Snapshot>,
    /// Read before any file is looked for, so that what was written by then is found.
    pub now: Instant,
}

impl Engine {
    pub(crate) fn state(&self) -> Result<State> {
        let (lake, tables) = (&self.session.lake, &self.project.definitions.tables);
        let now = lake.clock.now();
        // Views first: a reader beside a writer then never sees one ahead of its tables.
        let views = self.views.iter().map(|view| (view.name.clone(), view.spec.clone()));
        let wanted = views.chain(tables.iter().flat_map(|table| specs(table, lake.zone)));
        let opening = futures::stream::iter(wanted).map(|(name, spec)| async move {
            Snapshot::open(lake, &name.schema, &name.name, spec).await
        });
        let mut views: Vec<Snapshot> =
            lake.runtime.block_on(opening.buffered(CONCURRENT_OPENS).try_collect())?;
        let mut rest = views.split_off(self.views.len()).into_iter();
        let mut next = || rest.next().expect("one snapshot for each spec");
        let tables = tables.iter().map(|it| Stored {
            appended: next(),
            rejected: next(),
            folded: it.is_keyed().then(&mut next),
        });
        Ok(State { tables: tables.collect(), views, now })
    }

    /// The tables as inputs. `is_current` says, by position, whose sources are known to be read.
    pub(crate) fn table_standings(
        &self,
        state: &State,
        is_current: impl Fn(usize) -> bool,
    ) -> Standings {
        let mut standings = Standings::new();
        for (at, (table, stored)) in
            self.project.definitions.tables.iter().zip(&state.tables).enumerate()
        {
            for ((name, _), snapshot) in
                specs(table, self.zone()).into_iter().zip(stored.snapshots())
            {
                standings.insert(
                    name,
                    Standing::of_table(snapshot, table.wait, state.now, is_current(at)),
                );
            }
        }
        standings
    }

    /// Each view's schedule if a `run` began now and found no new files.
    pub(crate) fn forecast(&self, state: &State) -> (Vec<Schedule>, Standings) {
        let mut standings = self.table_standings(state, |_| true);
        let mut schedules = Vec::new();
        for (view, snapshot) in self.views.iter().zip(&state.views) {
            let schedule = Schedule::new(view, snapshot, &standings);
            standings.insert(view.name.clone(), schedule.standing(snapshot, true));
            schedules.push(schedule);
        }
        (schedules, standings)
    }
}
