//! Counts the events that `final_after` and `rebuild_from` keep out of a view.

use std::collections::BTreeMap;

use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{ident, lit, not};
use penstock_project::hidden;
use penstock_query::{Session, StoredTable};
use penstock_store::{Late, instants};
use penstock_timeline::{BEGINNING, Instant, Range, RangeSet};

use crate::{Materialized, Standings, slices};

/// Past this many intervals with late events, the oldest share a count.
const MOST_COUNTS: usize = 256;

/// Whether a table beneath the view may have late events that `late` lacks.
pub(crate) fn is_behind(
    view: &Materialized,
    late: &Late,
    closed_to: &RangeSet,
    inputs: &Standings,
) -> bool {
    view.leaves_events_out()
        && view.origins.iter().any(|(name, map)| {
            let table = &inputs[name].pinned.snapshot;
            match late.counted.get(&name.to_string()) {
                Some((counted, _)) => {
                    view.affected(map, &table.changed_since(Some(counted))).meets(closed_to)
                }
                None => table.version.is_some(),
            }
        })
}

/// Adds the events that have arrived for the intervals `closed_to` them since the last count, and says
/// how many.
pub(crate) fn count(
    session: &Session,
    view: &Materialized,
    late: &mut Late,
    closed_to: &RangeSet,
    inputs: &Standings,
) -> Result<u64> {
    let (earlier, mut added) = (std::mem::take(&mut late.counted), 0);
    let mut events = BTreeMap::from_iter(late.events.drain(..));
    for (name, map) in view.origins.iter().filter(|_| view.leaves_events_out()) {
        let (table, zone) = (&inputs[name].pinned.snapshot, session.lake.zone);
        late.counted
            .extend(table.position().map(|it| (name.to_string(), (it, table.ledger.arrived))));
        let Some((counted, through)) = earlier.get(&name.to_string()) else { continue };
        let changed =
            table.changed_since(Some(counted)).intersect(&closed_to.map(|it| map.needs(it)));
        let is_of_events = table.spec.schema.index_of(hidden::INGESTED_AT).is_ok();
        let Some((range, time)) =
            changed.hull().zip(table.spec.time_position()).filter(|_| is_of_events)
        else {
            continue;
        };
        let rows = StoredTable::scan_of(
            table.with_files(table.files_within(&changed).cloned().collect()).into(),
        )?;
        let after = |mark: Option<Instant>| {
            let mark = ScalarValue::TimestampMicrosecond(
                mark.or(Some(BEGINNING)),
                Some(zone.to_string().into()),
            );
            ident(hidden::INGESTED_AT).gt(lit(mark))
        };
        let is_loaded = || ident(hidden::LOAD).gt(lit(0i64));
        let is_new =
            is_loaded().and(after(through.loaded)).or(not(is_loaded()).and(after(through.sent)));
        let is_new = is_new.and(slices::condition(rows.schema(), Some(time), range, zone));
        let plan =
            rows.filter(is_new)?.project([ident(table.spec.schema.field(time).name())])?.build()?;
        for batch in session.run(&plan, session.full_effort())? {
            for time in
                instants(batch?.column(0), zone).iter().filter(|time| changed.contains(**time))
            {
                let reach = view.intervals(map.affects(Range::new(*time, time + 1)));
                if let Some(first) = closed_to.intersect(&reach.into()).hull() {
                    *events.entry(first.start).or_default() += 1;
                    added += 1;
                }
            }
        }
    }
    late.ranges = late
        .ranges
        .union(&events.keys().map(|it| view.intervals(Range::new(*it, it + 1))).collect());
    late.events = events.into_iter().collect();
    let merged: u64 =
        late.events.drain(..late.events.len().saturating_sub(MOST_COUNTS)).map(|it| it.1).sum();
    late.events.iter_mut().take(1).for_each(|first| first.1 += merged);
    Ok(added)
}
