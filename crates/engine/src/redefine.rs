//! What a view's changed definition may do to its published rows.

use std::collections::HashMap;

use penstock_project::{Diagnostic, Name};
use penstock_store::{Snapshot, ViewState, type_name};
use penstock_timeline::{Bucket, Instant, RangeSet, is_finite};
use penstock_views::{Materialized, can_carry};

use crate::Engine;
use crate::evolve::refusal;
use crate::state::State;

impl Engine {
    /// The position of a materialized view.
    pub(crate) fn view_named(&self, view: &str) -> Result<usize, Diagnostic> {
        let name = Name::parse(view);
        self.views.iter().position(|it| it.name == name).ok_or_else(|| {
            let known = self.views.iter().map(|it| it.name.to_string());
            Diagnostic::new(format!("`{view}` is not a materialized view")).suggest(view, known)
        })
    }

    pub(crate) fn check_view(&self, at: usize, state: &State) -> Result<(), Diagnostic> {
        let (view, snapshot) = (&self.views[at], &*state.derived[at].snapshot);
        let Some(stored) = &snapshot.ledger.view else {
            let is_free =
                (snapshot.files.is_empty() && !self.local.has_log(&snapshot.id)).then_some(());
            return is_free.ok_or_else(|| {
                refusal(&view.site, &view.name, "the lake holds a table of this name", None)
            });
        };
        if view.own_state(snapshot).is_some() || view.is_withdrawn(snapshot) {
            return Ok(());
        }
        let previous = view.own_previous(snapshot);
        let spared = previous.map_or(view.keeps(snapshot), |it| it.published.clone());
        let refuse = |ranges: RangeSet, what: &str| {
            let Some(end) = rows_end(snapshot, &ranges.subtract(&spared)) else { return Ok(()) };
            let message =
                format!("`{}` cannot be rebuilt for this definition: it has {what}", view.name);
            Err(view.site.error(message).help(match view.time {
                Some(time) => format!(
                    "keep them as they are with rebuild_from = '{}', or a later time",
                    self.zone().format(time.interval.ceil(end))
                ),
                None => "undo the change, and give the new query a name of its own".into(),
            }))
        };
        let frozen = self.frozen(view, snapshot, state);
        let horizon =
            frozen.hull().map(|it| it.end).filter(|end| is_finite(*end) && *end > state.now);
        if let Some(end) = horizon.filter(|_| previous.is_none() && !snapshot.files.is_empty()) {
            let message = format!(
                "`{}` cannot be rebuilt for this definition: up to {} it would need input that has expired",
                view.name,
                self.zone().format(end)
            );
            return Err(view.site.error(message).help("lengthen the input's `retention`, and make this change with a `rebuild_from` once it holds enough"));
        }
        refuse(frozen, "frozen intervals, whose input has expired")?;
        if previous.is_some() {
            return Ok(());
        }
        // A `rebuild_from` that is left from an earlier change says nothing about this one.
        if view.rebuild_from.is_none() || view.rebuild_from == stored.rebuild_from {
            refuse(
                view.final_at(state.now).intersect(&stored.published),
                "intervals that `final_after` has made final",
            )?;
        }
        let kept =
            view.rebuild_from.map(|from| check_kept(view, snapshot, stored, from, state.now));
        kept.unwrap_or(Ok(())).map_err(|(why, help)| {
            view.site
                .error(format!(
                    "`{}` cannot keep its intervals before `rebuild_from`: {why}",
                    view.name
                ))
                .help(help)
        })
    }

    /// The ledger knows what was frozen at its last commit; more may have expired since.
    pub(crate) fn frozen(
        &self,
        view: &Materialized,
        snapshot: &Snapshot,
        state: &State,
    ) -> RangeSet {
        let expired: HashMap<String, RangeSet> = self
            .relations(state)
            .map(|(name, _, it)| (name.to_string(), it.snapshot.expired()))
            .collect();
        let of = |input: &String| expired.get(input).cloned().unwrap_or_default();
        let Some(stored) = &snapshot.ledger.view else { return RangeSet::default() };
        // What is no longer defined may be dropped, so rows that came from it count as frozen.
        let former = stored
            .former_inputs
            .iter()
            .map(|it| expired.get(it).map_or(stored.kept.clone(), |it| it.intersect(&stored.kept)));
        let is_unmapped = |input: &&String| {
            !view
                .scans
                .iter()
                .any(|it| it.input.to_string() == **input && it.map.earliest.is_some())
        };
        let all = snapshot
            .ledger
            .consumed
            .keys()
            .filter(is_unmapped)
            .map(of)
            .chain(former)
            .chain([view.frozen(|it| of(&it.to_string()))]);
        all.fold(stored.frozen.clone(), |all, more| all.union(&more))
    }
}

/// The end of `ranges`, if the view has rows in them.
pub(crate) fn rows_end(stored: &Snapshot, ranges: &RangeSet) -> Option<Instant> {
    stored.files_within(ranges).next().and(ranges.hull()).map(|it| it.end)
}

/// Whether the stored rows can stand beside the new ones. If not, why, and what to do.
fn check_kept(
    view: &Materialized,
    snapshot: &Snapshot,
    stored: &ViewState,
    from: Instant,
    now: Instant,
) -> Result<(), (String, String)> {
    if from > now {
        return Err((
            "that time has not come, so some are not published yet".into(),
            "make this change once it has".into(),
        ));
    }
    if rows_end(snapshot, &view.keeps(snapshot)).is_none() {
        return Ok(());
    }
    if snapshot.spec.time != view.spec.time {
        let time = snapshot.spec.time.as_deref().unwrap_or("no column");
        return Err((format!("they go by {time}"), "keep the time column's name".into()));
    }
    let interval = stored
        .interval
        .as_ref()
        .and_then(|(grid, zone)| Some(Bucket { grid: *grid, zone: zone.parse().ok()? }));
    if let Some(around) = interval.map(|it| it.around(from)).filter(|it| it.start != from) {
        let why = format!(
            "that time is inside the published interval {}",
            snapshot.lake.zone.format_range(around)
        );
        return Err((why, "name a time at which both the old and the new intervals start".into()));
    }
    for field in snapshot.spec.schema.fields() {
        let (name, kind) = (field.name(), type_name(field.data_type()));
        let Ok(now) = view.spec.schema.field_with_name(name) else {
            return Err((
                format!("they have a column `{name}`"),
                format!("keep it, if need be as CAST(NULL AS {kind}) AS {name}"),
            ));
        };
        can_carry(field.data_type(), now.data_type()).map_err(|why| {
            (
                format!("their `{name}` is {kind}, and {why}"),
                "cast it, or add a column of another name".into(),
            )
        })?;
    }
    Ok(())
}
