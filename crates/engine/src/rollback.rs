//! The way back to a view's previous definition.

use anyhow::{Context, Result, bail, ensure};
use penstock_store::{Commit, Previous, Snapshot, ViewState};
use penstock_timeline::Instant;
use penstock_views::Materialized;

use crate::redefine::rows_end;
use crate::state::{Place, State};
use crate::{Engine, Time};

/// What `rollback` did.
pub struct RolledBack {
    /// When the definition that is back had been replaced. `None` if it was back already.
    pub replaced_at: Option<Time>,
    /// That definition, unless the project has it already.
    pub to_restore: Option<String>,
}

impl Engine {
    /// Puts back the rows of the view's previous definition. While the project still has the
    /// definition that this takes back, the view stays as it is.
    pub fn rollback(&self, view: &str) -> Result<RolledBack> {
        let (at, state) = (self.view_named(view)?, self.state()?);
        let view = &self.views[at];
        // A rebuild under way holds the committer.
        self.way_back(view, &state.derived[at].snapshot, &state)?;
        self.change(Place::Derived(at), |stored| {
            let previous = self.way_back(view, stored, &state)?.cloned();
            if let Some(previous) = &previous {
                let (started, mut commit) = (self.stopwatch(), stored.restore(previous)?);
                let withdrawn =
                    view.own_previous(stored).is_none().then(|| view.definition.hash.clone());
                commit.ledger.view = commit.ledger.view.map(|it| ViewState { withdrawn, ..it });
                *stored = stored.commit(commit)?;
                self.note_rollback(&view.name, started, stored.rows());
            }
            Ok(RolledBack {
                replaced_at: previous.map(|it| Time(it.replaced_at)),
                to_restore: stored
                    .ledger
                    .view
                    .as_ref()
                    .filter(|_| view.is_withdrawn(stored))
                    .map(|it| it.text.clone()),
            })
        })
    }

    /// `None` if the view has been rolled back already.
    fn way_back<'a>(
        &self,
        view: &Materialized,
        stored: &'a Snapshot,
        state: &State,
    ) -> Result<Option<&'a Previous>> {
        let (name, previous) = (&view.name, stored.ledger.previous.as_ref());
        if view.is_withdrawn(stored)
            || previous.is_some_and(|it| it.is_newer) && view.own_state(stored).is_some()
        {
            return Ok(None);
        }
        let is_earlier = |it: &&Previous| !it.is_newer;
        if stored.version.is_some()
            && view.own_state(stored).is_none()
            && view.own_previous(stored).filter(is_earlier).is_none()
        {
            bail!(
                "the project's definition of `{name}` has not been applied, so the view still has the rows from before it"
            );
        }
        let previous = previous.with_context(|| {
            format!("`{name}` has no previous definition to return to; one is kept for `rollback_window` after a change")
        })?;
        if let Some(end) =
            rows_end(stored, &self.frozen(view, stored, state).subtract(&previous.published))
        {
            bail!(
                "a rollback would lose intervals of `{name}` whose input has expired\n\
                 help: restore the definition in the project, with a `rebuild_from` of {} or later",
                self.zone().format(end)
            );
        }
        Ok(Some(previous))
    }

    /// Lets the definition that a rollback took back apply again.
    pub fn undo_rollback(&self, view: &str) -> Result<()> {
        let at = self.view_named(view)?;
        self.change(Place::Derived(at), |stored| {
            ensure!(self.views[at].is_withdrawn(stored), "`{view}` is not held by a rollback");
            let mut commit = Commit { changes_data: false, ..stored.begin("RESTORE") };
            commit.ledger.view.iter_mut().for_each(|it| it.withdrawn = None);
            *stored = stored.commit(commit)?;
            Ok(())
        })
    }

    /// Until when the previous definition's rows are kept. They do not outstay a retention.
    pub(crate) fn rollback_until(&self, view: &Materialized, stored: &Snapshot) -> Option<Instant> {
        let retention = view.retention.as_ref().map_or(i64::MAX, |it| it.period.nominal());
        let previous = stored.ledger.previous.as_ref()?;
        Some(previous.replaced_at.saturating_add(self.settings().rollback_window.min(retention)))
    }

    /// Leaves those rows to vacuum once their time is up.
    pub(crate) fn forget_previous(&self, place: Place) -> Result<()> {
        let Some(view) = self.view_at(place) else { return Ok(()) };
        let is_past = |stored: &Snapshot| {
            self.rollback_until(view, stored).is_some_and(|it| it < self.timekeeper.read().now)
        };
        if !is_past(&self.writer()?.latest(place)) {
            return Ok(());
        }
        self.change(place, |stored| {
            let mut commit = stored.begin("VACUUM");
            commit.ledger.previous.take_if(|_| is_past(stored));
            *stored = stored.commit(commit)?;
            Ok(())
        })
    }
}
