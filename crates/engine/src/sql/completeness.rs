//! What an answer leaves out, and through when it is complete.

use std::collections::HashSet;

use penstock_project::Name;
use penstock_timeline::{END, Instant, RangeSet, is_finite};

use super::Caveat;
use super::planning::Reading;
use crate::state::{Forecast, Place, State};
use crate::{Engine, Time};

impl Engine {
    fn has_live(&self, view: &Name, forecast: &Forecast) -> bool {
        let read = self.upstream(HashSet::from([view.clone()]));
        !self.views.iter().any(|it| {
            read.contains(&it.name) && (it.is_script() || forecast.standings[&it.name].is_withdrawn)
        })
    }

    pub(super) fn completeness(
        &self,
        state: &State,
        reading: &Reading,
    ) -> (Vec<Caveat>, Option<Time>) {
        let (scanned, forecast) =
            (&reading.scanned, &self.forecast(state, |it| reading.needed.contains(it)));
        let (mut caveats, mut through) = (Vec::new(), END);
        let first_of = |open: &RangeSet| open.iter().next().map_or(END, |range| range.start);
        for (name, place, pinned) in self.relations(state) {
            let behind = |why| Caveat::Behind {
                relation: name.to_string(),
                why,
                needs_run: self.serving.is_none() && !forecast.standings[&name].is_withdrawn,
            };
            let is_scanned = |is_live| scanned.contains(&(name.clone(), is_live));
            if is_scanned(true) || is_scanned(false) {
                through = through.min(first_of(&forecast.standings[&name].open));
            }
            match place {
                _ if !is_scanned(false) => {}
                Place::Derived(at) if at < self.views.len() => {
                    let status = self.view_status(at, pinned, forecast);
                    through = through.min(forecast.schedule(at).published_through());
                    caveats.extend(status.held_back_by.map(behind));
                    caveats.extend(status.open.map(|open| Caveat::Open {
                        view: status.name,
                        open,
                        has_live: self.has_live(&name, forecast),
                    }));
                }
                Place::Table { .. } if pinned.snapshot.version.is_none() => {
                    caveats.push(behind("not created yet".into()))
                }
                _ => {}
            }
        }
        (caveats, Some(through).filter(|it: &Instant| is_finite(*it)).map(Time))
    }
}
