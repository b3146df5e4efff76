//! What `wait` waits for.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use penstock_project::{Diagnostic, Name};
use penstock_timeline::{BEGINNING, END, Instant, Range, RangeSet};
use serde::{Deserialize, Serialize};

use crate::Engine;
use crate::state::{Forecast, State};

#[derive(Serialize, Deserialize)]
pub struct Outstanding {
    /// Not published, or not current.
    pub ranges: RangeSet,
    pub why: String,
    pub now: Instant,
}

impl Engine {
    /// What a table or a materialized view lacks before `through`, of the files that were there
    /// `since`, or now.
    pub fn outstanding(
        &self,
        relation: &str,
        through: Instant,
        since: Option<Instant>,
    ) -> Result<Outstanding> {
        let state = self.exact_state()?;
        let (name, known) =
            (Name::parse(relation), self.project.definitions.tables.iter().map(|it| &it.name));
        let known: Vec<&Name> = known.chain(self.views.iter().map(|it| &it.name)).collect();
        if !known.contains(&&name) {
            let error =
                Diagnostic::new(format!("`{relation}` is not a table or a materialized view"));
            return Err(error.suggest(relation, known.iter().map(|it| it.to_string())).into());
        }
        let (ranges, why) = match self.table_named(relation) {
            Ok(at) => self.table_lacks(at, &state)?,
            Err(_) => self.view_lacks(self.view_named(relation)?, &state, through, since)?,
        };
        Ok(Outstanding {
            ranges: ranges.intersect(&Range::before(through).into()),
            why: why.unwrap_or("that time has not closed yet".into()),
            now: state.now,
        })
    }

    fn table_lacks(&self, at: usize, state: &State) -> Result<(RangeSet, Option<String>)> {
        let status = self.table_status(at, state)?;
        let complete =
            status.complete_through.map(|it| it.0).or(status.is_current.then_some(state.now));
        Ok((Range::new(complete.unwrap_or(BEGINNING), END).into(), status.held_back_by))
    }

    fn view_lacks(
        &self,
        at: usize,
        state: &State,
        through: Instant,
        since: Option<Instant>,
    ) -> Result<(RangeSet, Option<String>)> {
        let (name, forecast) = (&self.views[at].name, self.forecast(state, |_| true));
        let (schedule, status) =
            (forecast.schedule(at), self.view_status(at, &state.derived[at], &forecast));
        let unread = self.unread_beneath(name, state, since)?;
        if schedule.is_rebuild || schedule.is_withdrawn || unread.is_some() {
            return Ok((RangeSet::all(), status.held_back_by.or(unread)));
        }
        let backfilling = self.yet_to_backfill(at, &forecast);
        let why = match backfilling.overlaps(Range::before(through)) && status.failed.is_empty() {
            true => Some("a backfill is under way".into()),
            false => status.held_back_by,
        };
        let lacking =
            schedule.state.current.complement().union(&schedule.blocked).union(&backfilling);
        Ok((lacking.union(&self.yet_to_come(name, &forecast)), why))
    }

    /// Why a table beneath the view lacks some of its files.
    fn unread_beneath(
        &self,
        view: &Name,
        state: &State,
        since: Option<Instant>,
    ) -> Result<Option<String>> {
        // A file that grows all the time is never read to its end for long.
        let is_read =
            |at: usize| self.serving.is_some() && state.read_through[at] >= since.or(Some(END));
        let (upstream, tables) =
            (self.upstream(HashSet::from([view.clone()])), &self.project.definitions.tables);
        let unsure = (0..tables.len()).filter(|at| {
            !is_read(*at) && tables[*at].stored_names().iter().any(|it| upstream.contains(it))
        });
        unsure
            .map(|at| Ok(self.table_status(at, state)?.held_back_by))
            .find_map(Result::transpose)
            .transpose()
    }

    /// What the backfills of this view, and of those beneath it, are going to compute again.
    fn yet_to_backfill(&self, last: usize, forecast: &Forecast) -> RangeSet {
        let mut coming: HashMap<&Name, RangeSet> = HashMap::new();
        for (at, view) in self.views[..=last].iter().enumerate() {
            let schedule = forecast.schedule(at);
            let reached = view.affected_by(&coming).subtract(&schedule.settled);
            coming.insert(&view.name, reached.union(&schedule.state.backfill.left));
        }
        coming.remove(&self.views[last].name).unwrap_or_default()
    }

    /// A view that is computed whole holds nothing open, so its inputs must tell.
    fn yet_to_come(&self, name: &Name, forecast: &Forecast) -> RangeSet {
        let whole = self.views.iter().filter(|view| {
            view.name == *name && view.scans.iter().all(|it| it.map.latest.is_none())
        });
        let inputs =
            whole.flat_map(|view| &view.scans).map(|scan| self.yet_to_come(&scan.input, forecast));
        inputs.fold(forecast.standings[name].open.clone(), |all, more| all.union(&more))
    }
}
