//! From a statement to the plan that runs, with rollups and live views written out.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use anyhow::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{LogicalPlan, TableScan};
use datafusion::sql::sqlparser::ast;
use penstock_project::Name;
use penstock_query::{Catalog, Session, StoredTable};
use penstock_timeline::Range;
use penstock_views::{Candidate, Live, Rollups, wanted};

use super::Statement;
use super::answer::query_error;
use crate::state::State;
use crate::{Caller, Engine, Fault};

/// What a query reads.
pub(crate) struct Reading {
    /// As it is written, each with whether it is read live.
    pub scanned: HashSet<(Name, bool)>,
    /// Those, and all beneath them.
    pub needed: HashSet<Name>,
    /// The views that answer in their place.
    pub rollups: BTreeSet<Name>,
    /// The published rows that the plan takes.
    pub published: BTreeSet<(Name, Range)>,
}

fn scans(plan: &LogicalPlan, mut visit: impl FnMut(&TableScan, StoredTable)) {
    let _ = plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            StoredTable::of_scan(scan).into_iter().for_each(|table| visit(scan, table));
        }
        Ok(TreeNodeRecursion::Continue)
    });
}

fn scanned_by(plan: &LogicalPlan) -> HashSet<(Name, bool)> {
    let mut names = HashSet::new();
    scans(plan, |_, table| names.extend([(table.name, table.is_live)]));
    names
}

fn has_aggregate(plan: &LogicalPlan) -> bool {
    let search = plan.apply_with_subqueries(|node| match node {
        LogicalPlan::Aggregate(_) => Ok(TreeNodeRecursion::Stop),
        _ => Ok(TreeNodeRecursion::Continue),
    });
    matches!(search, Ok(TreeNodeRecursion::Stop))
}

impl Engine {
    /// The optimised plan.
    pub(super) fn prepare(
        &self,
        session: &Session,
        state: &State,
        catalog: &Catalog,
        Statement { syntax, site }: Statement,
        caller: &Caller,
    ) -> Result<(LogicalPlan, Arc<Reading>)> {
        let explained = match &syntax {
            ast::Statement::Explain { statement, .. } => Some(self.named_by(statement)),
            _ => None,
        };
        let mut plan = session.plan(catalog, syntax, &site)?;
        let scanned = scanned_by(&plan);
        let names = |is_wanted: fn(bool) -> bool| -> HashSet<Name> {
            scanned.iter().filter(|it| is_wanted(it.1)).map(|it| it.0.clone()).collect()
        };
        let (needed, computed) = (self.upstream(names(|_| true)), self.upstream(names(|it| it)));
        // A plan shows names, definitions, filters and the counts of rows that they leave out.
        let shown = explained.iter().flatten().flatten().chain(&computed);
        if explained.is_some()
            && !shown.chain(scanned.iter().map(|it| &it.0)).all(|it| caller.rights.reads_all_of(it))
        {
            return Err(Fault::Forbidden
                .error("EXPLAIN needs the right to read every row beneath the plan"));
        }

        let mut usable = Vec::new();
        if self.settings().rewrites_to_rollups && has_aggregate(&plan) {
            let mut reached = names(|_| true);
            let may_use = |name| match explained {
                Some(_) => caller.rights.reads_all_of(name),
                None => catalog.has(name),
            };
            for (at, view) in self.views.iter().enumerate() {
                if view.rolls_up().is_some_and(|it| reached.contains(it)) && may_use(&view.name) {
                    reached.insert(view.name.clone());
                    usable.push(at);
                }
            }
        }
        let rollups = usable.iter().map(|at| self.views[*at].name.clone());
        let involved = self.upstream(rollups.chain(needed.iter().cloned()).collect());
        let live = (!computed.is_empty()).then(|| {
            let tables = self.table_standings(state, |it| involved.contains(it), |_| true);
            let views = self.views.iter().zip(&state.derived);
            let views = views.filter(|it| involved.contains(&it.0.name));
            let partials = self.serving.as_ref().map(|it| &it.partials);
            Live::new(session, tables, views, partials, state.now)
        });
        if !usable.is_empty() {
            let forecast = self.forecast(state, |it| involved.contains(it));
            let candidate = |&at: &usize| Candidate {
                view: &self.views[at],
                pinned: &state.derived[at],
                schedule: forecast.schedule(at),
                live_schedule: live.as_ref().map(|it| it.schedule(&self.views[at].name)),
            };
            let rollups = Rollups { session, candidates: usable.iter().map(candidate).collect() };
            let within = |it| rollups.rewrite(session.analyze(it)?).map(Transformed::yes);
            plan = match explained {
                Some(_) => plan.map_children(within).map(|it| it.data),
                None => rollups.rewrite(plan),
            }
            .map_err(query_error)?;
        }
        let rollups = scanned_by(&plan).into_iter().filter(|it| !scanned.contains(it));
        let rollups = rollups.map(|it| it.0).collect();
        let plan = live.map_or_else(|| session.optimize(&plan), |it| it.expand(&plan));
        let (plan, mut published) = (plan.map_err(query_error)?, BTreeSet::new());
        scans(&plan, |scan, table| {
            let time = table.pinned.snapshot.spec.time.as_deref().unwrap_or_default();
            let range = wanted::range(&scan.filters, time, self.zone());
            if table.is_view && explained.is_none() && !range.is_empty() {
                published.insert((table.name, range));
            }
        });
        Ok((plan, Arc::new(Reading { scanned, needed, rollups, published })))
    }
}
