//! `NAME_live`: the published rows where they are current, and the view's own SELECT everywhere
//! else, reading its inputs live in turn.

mod merging;
mod partials;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, TableScan, ident, lit,
};
use penstock_project::Name;
use penstock_query::{Session, StoredTable};
use penstock_store::Pinned;
use penstock_timeline::{Instant, Range, RangeSet};

pub use partials::Partials;

use crate::slices::{self, Limit};
use crate::{Materialized, Scan, Schedule, Standings, wanted};

/// Each range is a branch of the plan. Past this many, the narrowest gaps are computed too.
pub(crate) const MAX_RANGES: usize = 6;

pub struct Live<'a> {
    session: &'a Session,
    standings: Standings,
    views: HashMap<&'a Name, (&'a Materialized, Schedule)>,
    partials: Option<&'a Partials>,
}

impl<'a> Live<'a> {
    /// `views` are in dependency order. In `tables`, what the tails touch must be pending.
    pub fn new(
        session: &'a Session,
        tables: Standings,
        views: impl Iterator<Item = (&'a Materialized, &'a Pinned)>,
        partials: Option<&'a Partials>,
        now: Instant,
    ) -> Self {
        let mut live = Live { session, standings: tables, views: HashMap::new(), partials };
        for (view, Pinned { snapshot, .. }) in views {
            let schedule = Schedule::new(view, snapshot, &live.standings, now);
            let mut standing = schedule.standing(snapshot, false);
            // Staleness is transitive: whatever is computed here may differ from what readers of
            // this view have published.
            standing.pending = schedule.state.current.complement();
            live.standings.insert(view.name.clone(), standing);
            live.views.insert(&view.name, (view, schedule));
        }
        live
    }

    /// With its inputs read live.
    pub fn schedule(&self, view: &Name) -> &Schedule {
        &self.views[view].1
    }

    /// Optimises `plan`, and writes out each live view for the times that are asked of it.
    pub fn expand(&self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        let expanded = self.session.optimize(plan)?.transform_up_with_subqueries(|node| {
            if let LogicalPlan::TableScan(scan) = &node
                && let Some(table) = StoredTable::of_scan(scan).filter(|table| table.is_live)
            {
                return self.expand(&self.in_place_of(scan, table)?).map(Transformed::yes);
            }
            Ok(Transformed::no(node))
        });
        Ok(expanded?.data)
    }

    fn in_place_of(&self, scan: &TableScan, mut table: StoredTable) -> Result<LogicalPlan> {
        let unknown = || plan_datafusion_err!("`{}` is not a materialized view", table.name);
        let (view, schedule) = self.views.get(&table.name).ok_or_else(unknown)?;
        self.check(view, schedule)?;
        let (zone, time) = (self.session.lake.zone, view.time.map(|time| time.column));
        let wanted = match view.spec.time.as_deref() {
            Some(time) => wanted::range(&scan.filters, time, zone).into(),
            None => RangeSet::all(),
        };
        let computed = schedule.state.current.complement().intersect(&wanted).coarsen(MAX_RANGES);
        let computed = computed.subtract(&schedule.settled);

        table.is_live = false;
        table.pinned = self.standings[&view.name].pinned.clone();
        let stored = LogicalPlanBuilder::scan(
            scan.table_name.clone(),
            provider_as_source(Arc::new(table)),
            None,
        )?;
        let schema = stored.schema().clone();
        let mut published = wanted.subtract(&computed);
        if schedule.is_rebuild {
            published = published.intersect(&schedule.state.kept);
        }
        let conditions =
            published.iter().map(|range| slices::condition(&schema, time, range, zone));
        let mut rows = stored.filter(conditions.reduce(Expr::or).unwrap_or(lit(false)))?;
        for range in computed.iter() {
            let select = self.select(view, range)?;
            let as_stored = schema.fields().iter().map(|field| {
                Ok(ident(field.name())
                    .cast_to(field.data_type(), select.schema())?
                    .alias(field.name()))
            });
            let as_stored = as_stored.collect::<Result<Vec<_>>>()?;
            rows = rows.union(LogicalPlanBuilder::from(select).project(as_stored)?.build()?)?;
        }

        rows = rows.alias(scan.table_name.table())?;
        let is_plain = |filter: &&Expr| !has_subquery(filter);
        let filters = scan.filters.iter().filter(is_plain).cloned();
        if let Some(filter) = conjunction(filters.map(unnormalize_col)) {
            rows = rows.filter(filter)?;
        }
        let columns = scan.projected_schema.iter().map(|(qualifier, field)| {
            ident(field.name()).alias_qualified(qualifier.cloned(), field.name())
        });
        rows.project(columns)?.build()
    }

    /// It fails rather than answer with anything but the view's SELECT.
    fn check(&self, view: &Materialized, schedule: &Schedule) -> Result<()> {
        let is_unapplied = |scan: &&Scan| {
            !self.views.contains_key(&scan.input)
                && !scan.fits(&self.standings[&scan.input].pinned.snapshot.spec)
        };
        let why = match view.scans.iter().find(is_unapplied) {
            _ if view.is_script() => "it is a script step".into(),
            _ if schedule.is_withdrawn => {
                "it is rolled back; restore its definition in the project".into()
            }
            Some(scan) => format!(
                "the columns of `{}` have changed; apply that with `penstock run`",
                scan.input
            ),
            None => return Ok(()),
        };
        Err(plan_datafusion_err!("`{}` cannot be read live: {why}", view.name))
    }

    fn select(&self, view: &Materialized, range: Range) -> Result<LogicalPlan> {
        let plan = match self.partials {
            Some(partials) => partials.apply(self.session, view, range, &self.standings)?,
            None => view.plan.clone(),
        };
        let limit = Limit { reads_live: true, ..Limit::of(view, self.session.lake.zone) };
        limit.apply(plan, range, |name| self.standings[name].pinned.clone())
    }
}

pub(crate) fn has_subquery(expr: &Expr) -> bool {
    use Expr::{Exists, InSubquery, OuterReferenceColumn, ScalarSubquery, SetComparison};
    let is_one = |expr: &Expr| {
        Ok(matches!(
            expr,
            ScalarSubquery(_)
                | InSubquery(_)
                | Exists(_)
                | SetComparison(_)
                | OuterReferenceColumn(..)
        ))
    };
    expr.exists(is_one).unwrap_or(true)
}
