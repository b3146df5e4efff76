//! Retention: which rows are old enough to go, and when no view needs them any more.

use anyhow::Result;
use penstock_project::{Diagnostic, Name};
use penstock_store::{Snapshot, instants};
use penstock_timeline::{BEGINNING, Bucket, Instant, Period, Range, RangeSet};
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
    Range::new(BEGINNING, floor).into()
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
            let needs_past = |scan: &&penstock_views::Scan| {
                scan.map.earliest.is_none() && expiring.contains(&scan.input)
            };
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

    /// The floor moves in steps, so that the files that straddle it are rewritten now and then only.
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

    /// The floor that the retention asks for, if there are rows under it.
    pub(crate) fn wanted_floor(
        &self,
        place: Place,
        table: &Snapshot,
        now: Instant,
    ) -> Option<Instant> {
        let retention = self.retention(place)?;
        let floor =
            self.floor_step(place, retention).floor(retention.negated().after(now, self.zone())?);
        table.files_within(&before(floor)).next().map(|_| floor)
    }

    /// The first view that has yet to compute an interval from rows of `input` under `floor`.
    pub(crate) fn view_needing(
        &self,
        input: &Name,
        floor: Instant,
        forecast: &Forecast,
    ) -> Option<&Name> {
        let needs = |(at, view): &(usize, &penstock_views::Materialized)| {
            view.scans.iter().filter(|scan| scan.input == *input).any(|scan| {
                !view
                    .affected(scan, &before(floor))
                    .subtract(&forecast.schedule(*at).state.current)
                    .is_empty()
            })
        };
        self.views.iter().enumerate().find(needs).map(|(_, view)| &view.name)
    }

    /// Deletes what is old enough and has been consumed.
    pub(crate) fn expire(&self, name: &Name, place: Place) -> Result<Option<Expiry>> {
        self.change(place, |table| {
            // Pinned under the table's lock, so that the table cannot make a view stale meanwhile.
            let state = self.state()?;
            let Some((wanted, retention)) =
                self.wanted_floor(place, table, state.now).zip(self.retention(place))
            else {
                return Ok(None);
            };
            let forecast = self.forecast(&state, |_| true);
            let (mut safe, mut needed) = (BEGINNING, wanted + 1);
            while safe + 1 < needed {
                let middle = if needed > wanted && safe == BEGINNING {
                    wanted
                } else {
                    safe.midpoint(needed)
                };
                *(if self.view_needing(name, middle, &forecast).is_none() {
                    &mut safe
                } else {
                    &mut needed
                }) = middle;
            }
            let floor = self.floor_step(place, retention).floor(safe);
            let may_expire = || match place {
                Place::Table { at, part: 0 } => {
                    self.writer.iter().all(|it| it.tables[at].intake.raise_floor(floor))
                }
                _ => true,
            };
            if table.files_within(&before(floor)).next().is_none() || !may_expire() {
                return Ok(None);
            }
            let rows = table.rows();
            *table = table.commit(table.expire(floor)?)?;
            Ok(Some(Expiry { before: Time(floor), rows: rows - table.rows() }))
        })
    }

    /// What the retention deletes once the views have caught up.
    pub(crate) fn coming_expiry(
        &self,
        place: Place,
        table: &Snapshot,
        now: Instant,
    ) -> Result<Option<Expiry>> {
        let Some((floor, time)) =
            self.wanted_floor(place, table, now).zip(table.spec.time_position())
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
