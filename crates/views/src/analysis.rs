//! Finds, for each scan of a view, the map from the view's time to that input's time.
//!
//! The walk goes down the plan carrying [`Bound`]s, and keeps one promise at every node: if the
//! node's input is exact for the rows within the input's bounds, its output is exact for the rows
//! within its own. Rows outside may be wrong or missing, and the refresh drops them. A bound
//! passes only the operators listed here. Losing one is slow, never wrong.

mod conditions;
mod history;
mod lineage;
mod windows;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::{DFSchema, JoinType};
use datafusion::logical_expr::{Distinct, Expr, Join, LogicalPlan, TableScan, TableSource};
use penstock_query::{Session, StoredTable};
use penstock_timeline::TimeMap;

use conditions::Comparison;
pub(crate) use history::{hides_boundaries, history_scans};
pub(crate) use lineage::Lineage;

/// Only rows whose `column` lies in what `map` needs can matter to a range of the view's time.
#[derive(Clone)]
struct Bound {
    column: usize,
    map: TimeMap,
    /// Comes from `coalesce` over both sides of a join's equality, so it holds on either side.
    is_shared: bool,
}

#[derive(Clone, Default)]
struct Demand {
    bounds: Vec<Bound>,
    /// Why a bound was lost on the way down, for `plan` to show.
    cause: Option<String>,
}

impl Demand {
    fn lost(cause: impl Into<String>) -> Self {
        Demand { bounds: Vec::new(), cause: Some(cause.into()) }
    }

    fn lose_all(self, cause: &str) -> Self {
        if self.bounds.is_empty() { self } else { Demand::lost(cause) }
    }

    /// Replaces each bound with the one that `translate` gives, or notes why it gives none.
    fn translate(self, translate: impl Fn(&Bound) -> Result<Vec<Bound>, String>) -> Self {
        let mut translated = Demand { bounds: Vec::new(), cause: self.cause };
        for bound in &self.bounds {
            match translate(bound) {
                Ok(bounds) => translated.bounds.extend(bounds),
                Err(cause) => translated.cause = Some(cause),
            }
        }
        translated
    }

    /// With one bound for each column, so that they do not multiply from one window to the next.
    fn merged(self) -> Self {
        let mut bounds: Vec<Bound> = Vec::new();
        for bound in self.bounds {
            match bounds.iter_mut().find(|it| it.column == bound.column) {
                Some(known) => known.map = known.map.clone().or(bound.map),
                None => bounds.push(bound),
            }
        }
        Demand { bounds, ..self }
    }

    fn map_of(&self, column: usize) -> TimeMap {
        let own = self.bounds.iter().filter(|bound| bound.column == column && !bound.is_shared);
        own.fold(TimeMap::UNKNOWN, |map, bound| map.or(bound.map.clone()))
    }
}

impl Bound {
    fn new(column: usize, map: TimeMap) -> Self {
        Bound { column, map, is_shared: false }
    }
}

/// A scan, by the address of its source, which compiling has made unique.
pub(crate) fn scan_id(source: &Arc<dyn TableSource>) -> usize {
    Arc::as_ptr(source).addr()
}

/// For each scan outside a subquery, its map if the view's time is `column`, or why it has none.
pub(crate) fn time_maps(
    session: &Session,
    plan: &LogicalPlan,
    column: usize,
) -> HashMap<usize, Result<TimeMap, String>> {
    let mut walk = Walk { lineage: Lineage(session), maps: HashMap::new(), is_as_of: true };
    walk.is_as_of = history::is_read_as_of(&walk.lineage, plan);
    walk.visit(plan, Demand { bounds: vec![Bound::new(column, TimeMap::IDENTITY)], cause: None });
    walk.maps
}

struct Walk<'a> {
    lineage: Lineage<'a>,
    maps: HashMap<usize, Result<TimeMap, String>>,
    /// Histories are read only for the row that was valid at some time.
    is_as_of: bool,
}

impl Walk<'_> {
    fn visit(&mut self, plan: &LogicalPlan, demand: Demand) {
        let demand = match plan {
            _ if history::is_history(plan) => return self.reach_history(plan, demand),
            LogicalPlan::TableScan(scan) => return self.reach(scan, demand),
            LogicalPlan::Join(join) => return self.join(join, demand),
            LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Union(_)
            | LogicalPlan::Distinct(Distinct::All(_)) => demand,
            LogicalPlan::Sort(sort) if sort.fetch.is_none() => demand,
            LogicalPlan::Sort(_) | LogicalPlan::Limit(_) => {
                demand.lose_all("LIMIT or OFFSET counts rows across intervals")
            }
            LogicalPlan::Filter(filter) => {
                let comparisons =
                    Comparison::all(&self.lineage, &filter.predicate, filter.input.schema());
                conditions::derive(demand, &comparisons)
            }
            LogicalPlan::Projection(projection) => {
                self.through(demand, &projection.expr, &projection.input)
            }
            LogicalPlan::Aggregate(aggregate)
                if matches!(aggregate.group_expr[..], [Expr::GroupingSet(_), ..]) =>
            {
                demand.lose_all("ROLLUP, CUBE or GROUPING SETS can total across intervals")
            }
            LogicalPlan::Aggregate(aggregate) => {
                let outputs = [&aggregate.group_expr[..], &aggregate.aggr_expr].concat();
                self.through(demand, &outputs, &aggregate.input)
            }
            LogicalPlan::Window(window) => self.window(window, demand),
            LogicalPlan::Distinct(Distinct::On(distinct)) => {
                self.through(demand, &distinct.select_expr, &distinct.input).translate(|bound| {
                    let bound = self.by_partition(bound, &distinct.on_expr, &distinct.input)?;
                    Ok(vec![bound.ok_or("DISTINCT ON lists no time or time bucket")?])
                })
            }
            LogicalPlan::Unnest(unnest) => {
                demand.translate(|bound| match lineage::unnested_from(unnest, bound.column) {
                    Some(column) => Ok(vec![Bound::new(column, bound.map.clone())]),
                    None => Err("the time comes out of unnest".into()),
                })
            }
            _ => demand.lose_all("it is read through an operator that may cross intervals"),
        };
        for input in plan.inputs() {
            self.visit(input, demand.clone());
        }
    }

    /// Bounds on the results of `exprs`, as bounds on the columns of `input` that they read.
    fn through(&self, demand: Demand, exprs: &[Expr], input: &LogicalPlan) -> Demand {
        demand.translate(|bound| {
            let expr = &exprs[bound.column];
            let (base, steps) = self.lineage.peel(expr, input.schema());
            let map = bound.map.then(&steps);
            if let Some(column) = lineage::column_of(base, input.schema()) {
                return Ok(vec![Bound::new(column, map)]);
            }
            match self.coalesced_join_key(base, input) {
                Some(sides) => Ok(sides
                    .map(|column| Bound { column, map: map.clone(), is_shared: true })
                    .into()),
                None => Err(format!(
                    "`{}` is not a bucket or a fixed shift of a time",
                    expr.clone().unalias().human_display()
                )),
            }
        })
    }

    /// The two columns of `coalesce(a.t, b.t)`, if `input` joins on `a.t = b.t`.
    fn coalesced_join_key(&self, expr: &Expr, mut input: &LogicalPlan) -> Option<[usize; 2]> {
        while let LogicalPlan::Filter(filter) = input {
            input = &filter.input;
        }
        let (LogicalPlan::Join(join), Some([a, b])) = (input, lineage::coalesced(expr)) else {
            return None;
        };
        let sides = [lineage::column_of(a, &join.schema)?, lineage::column_of(b, &join.schema)?];
        let left_width = join.left.schema().fields().len();
        let is_joined_on = self.join_comparisons(join).iter().any(|it| it.equates(sides));
        (is_joined_on && (sides[0] < left_width) != (sides[1] < left_width)).then_some(sides)
    }

    fn join_comparisons(&self, join: &Join) -> Vec<Comparison> {
        let Ok(both): Result<DFSchema, _> = join.left.schema().join(join.right.schema()) else {
            return Vec::new();
        };
        let equalities = join.on.iter().map(|(left, right)| left.clone().eq(right.clone()));
        equalities
            .chain(join.filter.clone())
            .flat_map(|it| Comparison::all(&self.lineage, &it, &both))
            .collect()
    }

    fn join(&mut self, join: &Join, demand: Demand) {
        use JoinType::{Inner, Left, LeftAnti, LeftSemi, Right, RightAnti, RightSemi};
        let left_width = join.left.schema().fields().len();
        // A side's bounds hold only if no row of the other side can come out padded with NULLs.
        let (keeps_left, keeps_right, first_column) = match join.join_type {
            Inner => (true, true, 0),
            Left | LeftSemi | LeftAnti => (true, false, 0),
            Right => (false, true, 0),
            RightSemi | RightAnti => (false, true, left_width),
            _ => (false, false, 0),
        };
        let is_kept = |column: usize| if column < left_width { keeps_left } else { keeps_right };
        let demand = demand.translate(|bound| match bound.column + first_column {
            column if bound.is_shared || is_kept(column) => {
                Ok(vec![Bound::new(column, bound.map.clone())])
            }
            _ => Err("the time comes from a side that the outer join may leave NULL".into()),
        });
        // In an outer join, ON decides which rows match, never which preserved rows come out.
        let mut comparisons = self.join_comparisons(join);
        comparisons
            .retain(|it| join.join_type == Inner || (keeps_left || keeps_right) && !is_kept(it.to));
        let Demand { bounds, cause } = conditions::derive(demand, &comparisons);
        let unbounded = "the join does not bound its time from the other side's";
        let cause = cause.or((!bounds.is_empty()).then(|| unbounded.into()));
        let (left, right): (Vec<_>, Vec<_>) =
            bounds.into_iter().partition(|bound| bound.column < left_width);
        let right = right
            .into_iter()
            .map(|bound| Bound::new(bound.column - left_width, bound.map))
            .collect();
        self.visit(&join.left, Demand { bounds: left, cause: cause.clone() });
        self.visit(&join.right, Demand { bounds: right, cause });
    }

    fn reach(&mut self, scan: &TableScan, demand: Demand) {
        let Some(table) = StoredTable::of_scan(scan) else { return };
        let time = table.pinned.snapshot.spec.time.as_ref();
        let column =
            time.and_then(|time| scan.projected_schema.index_of_column_by_name(None, time));
        let map = column.map_or(TimeMap::UNKNOWN, |column| demand.map_of(column));
        let outcome = match (time, demand.bounds.first()) {
            _ if !map.is_unknown() => Ok(map),
            (None, _) => Err("it has no time column".into()),
            (Some(time), Some(bound)) => {
                let bounded = scan.projected_schema.field(bound.column).name();
                Err(format!(
                    "the view's time comes from `{bounded}`, but this input's time is `{time}`"
                ))
            }
            (Some(_), None) => {
                Err(demand.cause.unwrap_or_else(|| "nothing bounds its time".into()))
            }
        };
        self.maps.insert(scan_id(&scan.source), outcome);
    }
}
