//! Answers an aggregate from the views that have computed most of it already.
//!
//! An aggregate is a [`Part`]: groups over some times of one relation. A rollup takes over the times
//! in which it equals its query, and what it gives is a part again, for the rollups above it.

mod merge;
mod part;
mod translate;

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::LogicalPlan;
use penstock_query::{Session, StoredTable};
use penstock_store::Pinned;
use penstock_timeline::{Range, RangeSet};

pub(crate) use translate::Rollup;

use crate::live::MAX_RANGES;
use crate::{Materialized, Schedule};
use merge::Merge;
use part::Part;

/// A rollup that the caller may read.
pub struct Candidate<'a> {
    pub view: &'a Materialized,
    pub pinned: &'a Pinned,
    /// Against its input as that is stored.
    pub schedule: &'a Schedule,
    /// Against its input's `_live`.
    pub live_schedule: Option<&'a Schedule>,
}

pub struct Rollups<'a> {
    pub session: &'a Session,
    pub candidates: Vec<Candidate<'a>>,
}

impl Rollups<'_> {
    /// `plan` is typed, and not optimised.
    pub fn rewrite(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|node| {
            let rewritten = || {
                let LogicalPlan::Aggregate(aggregate) = &node else { return None };
                let (merge, whole) = Merge::of(self.session, aggregate)?;
                merge.plan(self.session, self.cheaper(&whole)?, &aggregate.schema)
            };
            Ok(rewritten().map_or(Transformed::no(node), Transformed::yes))
        });
        Ok(rewritten?.data)
    }

    /// The parts with the fewest rows that add up to `part`, unless they have more than it has.
    fn cheaper(&self, part: &Part) -> Option<Vec<Part>> {
        let rows = |parts: &Vec<Part>| parts.iter().map(Part::rows).sum::<u64>();
        let of_it =
            self.candidates.iter().filter(|it| it.view.rolls_up() == Some(&part.table.name));
        of_it
            .filter_map(|it| self.through(it, part))
            .min_by_key(rows)
            .filter(|it| rows(it) <= part.rows())
    }

    fn through(&self, candidate: &Candidate, part: &Part) -> Option<Vec<Part>> {
        let Candidate { view, pinned, .. } = *candidate;
        let (rollup, base) = (view.rollup.as_ref()?, &part.table.pinned);
        let schedule =
            if part.table.is_live { candidate.live_schedule? } else { candidate.schedule };
        // Unflushed deletes show only in what a keyed table's changes touch.
        let knows_changes = base.unfolded.is_none() || base.touched().is_some();
        let is_applied = view.own_state(&pinned.snapshot).is_some()
            && (part.table.is_live || view.scans[0].fits(&base.snapshot.spec));
        (knows_changes && is_applied).then_some(())?;

        let exact = schedule.state.current.subtract(&schedule.settled);
        let lacking = match rollup.bucket {
            Some(bucket) => {
                let lacking = exact.intersect(&rollup.times).intersect(&part.times).complement();
                lacking.coarsen(MAX_RANGES).map(|it| bucket.round_out(it))
            }
            None if exact == RangeSet::all() && part.times == rollup.times => RangeSet::default(),
            None => return None,
        };
        let table = StoredTable::of_view(view.name.clone(), pinned.clone());
        let covered = rollup.translate(part, table, lacking.complement())?;
        let mut parts = self.cheaper(&covered).unwrap_or(vec![covered]);

        let rest = part.times.intersect(&lacking);
        let within = |times| Part { times, ..part.clone() };
        if part.table.is_live {
            // A live view is computed for one range at a time.
            parts.extend(rest.iter().map(|range: Range| within(range.into())));
        } else if rest.meets(&base.snapshot.extent(&base.snapshot.files).union(&base.tail_times()))
        {
            parts.push(within(rest));
        }
        Some(parts)
    }
}
