//! Retention: which rows are old enough to go, and when no view needs them any more.

use anyhow::Result;
use penstock_project::{Diagnostic, Name};
use penstock_store::{Snapshot, instants};
use penstock_timeline::{BEGINNING, Bucket, Instant, Period, Range, RangeSet};
use penstock_views::{Scan, Schedule};
use serde::Serialize;

use crate::state::{Forecast, Place};
use crate::{Engine, Time, history};

/// Rows that a retention deletes.
#[derive(Clone, Serialize)]
pub struct Expiry {
    pub before: Time,
    pub rows: u64,
}

fn before(floor: Instant) -> RangeSet {
    Range::before(floor).into()
}

impl Engine {
    pub(crate) fn retention(&self, place: Place) -> Option<Period> {
        let retention = match place {
            Place::Table { at, part } => {
                let table = &self.project.definitions.tables[at];
                *[&table.retention, &table.rejected_retention].get(part)?
            }
            Place::Derived(at) => match self.views.get(at) {
                Some(view) => &view.retention,
                None => return Some(history::retentions(self.settings())[at - self.views.len()]),
            },
        };
        retention.as_ref().map(|it| it.period)
    }

    /// A view that needs all of an input's past would change as that expires.
    pub(crate) fn check_retentions(&self) -> Result<(), Diagnostic> {
        let expiring: Vec<Name> = self
            .places()
            .filter(|(_, it)| self.retention(*it).is_some())
            .map(|(name, _)| name)
            .collect();
        for view in &self.views {
            let needs_past =
                |scan: &&Scan| scan.map.earliest.is_none() && expiring.contains(&scan.input);
            if let Some(scan) = view.scans.iter().find(needs_past) {
                let why = scan.cause.as_deref().unwrap_or("nothing bounds its time from below");
                let message = format!(
                    "`{}` needs all earlier rows of `{}`, but those expire: {why}",
                    view.name, scan.input
                );
                return Err(view.site.error(message).help(
                    "group by a time bucket and total that in a plain view, or remove the `retention`",
                ));
            }
        }
        Ok(())
    }

    /// The floor moves in steps, so that the files that straddle it are seldom rewritten.
    fn floor_step(&self, place: Place, retention: Period) -> Bucket {
        if let Some(time) = self.view_at(place).and_then(|view| view.time) {
            return time.interval;
        }
        let steps = ["hour", "minute", "second"]
            .map(|unit| Bucket::truncating(unit, self.zone()).expect("a unit"));
        steps
            .into_iter()
            .find(|step| 24 * step.nominal_width() <= retention.nominal())
            .unwrap_or(steps[2])
    }

    /// The floor that the retention asks for, if there are rows under it. It stops where the rows
    /// end, with their intervals, so that a wrong clock cannot shut out the events to come.
    pub(crate) fn wanted_floor(
        &self,
        name: &Name,
        place: Place,
        table: &Snapshot,
        now: Instant,
    ) -> Option<Instant> {
        let retention = self.retention(place)?;
        let step = self.floor_step(place, retention);
        let floor = step.floor(retention.negated().after(now, self.zone())?);
        table.files_within(&before(floor)).next()?;
        let rows_end = table.extent(&table.files).hull()?.end;
        let readers =
            self.views.iter().filter(|view| view.scans.iter().any(|it| it.input == *name));
        let ends = readers.filter_map(|view| Some(view.time?.interval.ceil(rows_end)));
        Some(floor.min(step.ceil(ends.fold(rows_end, Instant::max))))
    }

    /// The first view that has yet to compute an interval from rows of `input` under `floor`.
    pub(crate) fn view_needing(
        &self,
        input: &Name,
        floor: Instant,
        forecast: &Forecast,
    ) -> Option<&Name> {
        let needs = |(at, view): &(usize, &penstock_views::Materialized)| {
            let Schedule { state, settled, is_withdrawn, .. } = forecast.schedule(*at);
            let done = state.current.union(settled).subtract(&state.backfill.left);
            let lacks =
                |scan: &Scan| !view.affected(&scan.map, &before(floor)).subtract(&done).is_empty();
            // What the definition that is rolled back to needs is not known.
            let did_read = *is_withdrawn
                && forecast.standings[&view.name]
                    .pinned
                    .snapshot
                    .ledger
                    .consumed
                    .contains_key(&input.to_string());
            let audits = view.audit_scans().filter(|scan| scan.map.is_bounded());
            did_read
                || view.scans.iter().chain(audits).filter(|scan| scan.input == *input).any(lacks)
        };
        self.views.iter().enumerate().find(needs).map(|(_, view)| &view.name)
    }

    /// Deletes what is old enough and has been consumed.
    pub(crate) fn expire(&self, name: &Name, place: Place) -> Result<Option<Expiry>> {
        let now = self.timekeeper.read().now;
        if self.wanted_floor(name, place, &self.writer()?.latest(place), now).is_none() {
            return Ok(None);
        }
        self.change(place, |table| {
            // Pinned under the table's lock, so that the table cannot make a view stale meanwhile.
            let state = self.state()?;
            let wanted = self.wanted_floor(name, place, table, state.now);
            let Some((mut wanted, retention)) = wanted.zip(self.retention(place)) else {
                return Ok(None);
            };
            if let Place::Table { at, part: 0 } = place {
                wanted = wanted.min(self.writer()?.tables[at].intake.raise_floor(wanted));
            }
            let forecast = self.forecast(&state, |_| true);
            let is_free = |floor| self.view_needing(name, floor, &forecast).is_none();
            let (mut free, mut needed) = (if is_free(wanted) { wanted } else { BEGINNING }, wanted);
            while free + 1 < needed {
                let middle = free.midpoint(needed);
                (free, needed) = if is_free(middle) { (middle, needed) } else { (free, middle) };
            }
            let floor = self.floor_step(place, retention).floor(free);
            if table.files_within(&before(floor)).next().is_none() {
                return Ok(None);
            }
            let rows = table.rows();
            *table = table.commit(table.expire(floor)?)?;
            Ok(Some(Expiry { before: Time(floor), rows: rows - table.rows() }))
        })
    }

    /// Writes what has frozen into a view's own ledger, where it outlives its inputs' tables.
    pub(crate) fn record_frozen(&self, place: Place) -> Result<()> {
        let (Some(view), writer) = (self.view_at(place), self.writer()?) else { return Ok(()) };
        let place_of =
            |input: &Name| self.places().find(|(name, _)| name == input).map(|(_, it)| it);
        let frozen = view.frozen(|input| {
            place_of(input).map(|it| writer.latest(it).expired()).unwrap_or_default()
        });
        let is_news = |table: &Snapshot| {
            view.own_state(table).is_some_and(|it| !frozen.subtract(&it.frozen).is_empty())
        };
        if !is_news(&writer.latest(place)) {
            return Ok(());
        }
        self.change(place, |table| {
            let mut commit = table.begin("FREEZE");
            commit.ledger.view.iter_mut().for_each(|it| it.frozen = it.frozen.union(&frozen));
            *table = table.commit(commit)?;
            Ok(())
        })
    }

    /// What the retention deletes once the views have caught up.
    pub(crate) fn coming_expiry(
        &self,
        name: &Name,
        place: Place,
        table: &Snapshot,
        now: Instant,
    ) -> Result<Option<Expiry>> {
        let Some((floor, time)) =
            self.wanted_floor(name, place, table, now).zip(table.spec.time_position())
        else {
            return Ok(None);
        };
        let (old, mut rows) = (before(floor), 0);
        for file in table.files_within(&old) {
            if table.times(file).subtract(&old).is_empty() {
                rows += file.rows;
                continue;
            }
            for batch in table.read(file)? {
                let times = instants(batch?.column(time), self.zone());
                rows += times.iter().filter(|time| old.contains(**time)).count() as u64;
            }
        }
        Ok(Some(Expiry { before: Time(floor), rows }))
    }
}
