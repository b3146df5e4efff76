//! An aggregate over one table, split into a partial aggregate of any of its rows, and the merging
//! of such results.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{
    Aggregate, AggregateUDF, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, TableScan, cast,
    ident,
};
use penstock_query::{Session, StoredTable};
use penstock_store::Pinned;

use super::has_subquery;

/// These merge their own results.
const SELF_MERGING: [&str; 9] =
    ["sum", "min", "max", "bool_and", "bool_or", "bit_and", "bit_or", "bit_xor", "hll_union_agg"];

pub(super) struct Mergeable<'a> {
    aggregate: &'a Aggregate,
    pub scan: &'a TableScan,
    table: StoredTable,
    /// Each partial call, and the function that merges its results.
    calls: Vec<(Expr, Arc<AggregateUDF>)>,
    /// The aggregate's own results, from the merged ones.
    results: Vec<Expr>,
}

fn key_name(at: usize) -> String {
    format!("key_{at}")
}

fn partial_name(at: usize) -> String {
    format!("partial_{at}")
}

/// The one scan under `plan`, if each of its rows passes on its own.
fn row_by_row(plan: &LogicalPlan) -> Option<&TableScan> {
    match plan {
        LogicalPlan::TableScan(scan) => Some(scan),
        _ if plan.expressions().iter().any(has_subquery) => None,
        LogicalPlan::Filter(_) | LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) => {
            row_by_row(plan.inputs()[0])
        }
        _ => None,
    }
}

impl<'a> Mergeable<'a> {
    pub fn of(session: &Session, aggregate: &'a Aggregate) -> Option<Self> {
        let scan = row_by_row(&aggregate.input)?;
        let table = StoredTable::of_scan(scan).filter(|table| !table.is_view)?;
        let is_unusual = |expr: &Expr| has_subquery(expr) || matches!(expr, Expr::GroupingSet(_));
        if aggregate.group_expr.iter().chain(&aggregate.aggr_expr).any(is_unusual) {
            return None;
        }
        let (sum, count) = (session.aggregate("sum")?, session.aggregate("count")?);
        let mut calls = Vec::new();
        let mut results: Vec<Expr> =
            (0..aggregate.group_expr.len()).map(key_name).map(ident).collect();
        for expr in &aggregate.aggr_expr {
            let Expr::AggregateFunction(call) = expr.clone().unalias() else { return None };
            if call.params.distinct || !call.params.order_by.is_empty() {
                return None;
            }
            let mut add = |func: &Arc<AggregateUDF>, merger: &Arc<AggregateUDF>| {
                let partial = AggregateFunction { func: func.clone(), params: call.params.clone() };
                calls.push((Expr::AggregateFunction(partial), merger.clone()));
                ident(partial_name(calls.len() - 1))
            };
            let is_double = *aggregate.schema.field(results.len()).data_type() == DataType::Float64;
            results.push(match call.func.name() {
                "count" => add(&count, &sum),
                "hll_sketch_agg" => add(&call.func, &session.aggregate("hll_union_agg")?),
                "avg" if is_double => add(&sum, &sum) / cast(add(&count, &sum), DataType::Float64),
                name if SELF_MERGING.contains(&name) => add(&call.func, &call.func),
                _ => return None,
            });
        }
        Some(Mergeable { aggregate, scan, table, calls, results })
    }

    /// The partial results for `rows`, merged with the `earlier` ones.
    pub fn partial(&self, rows: Pinned, earlier: Vec<LogicalPlan>) -> Result<LogicalPlan> {
        let mut table = self.table.clone();
        table.pinned = rows;
        let scan = TableScan { source: provider_as_source(Arc::new(table)), ..self.scan.clone() };
        let input = LogicalPlan::clone(&self.aggregate.input).transform_up(|node| match node {
            LogicalPlan::TableScan(_) => Ok(Transformed::yes(LogicalPlan::TableScan(scan.clone()))),
            other => Ok(Transformed::no(other)),
        });
        let keys = self.aggregate.group_expr.iter().zip(0..);
        let calls = self.calls.iter().zip(0..);
        let own = LogicalPlan::Aggregate(Aggregate::try_new(
            Arc::new(input?.data),
            keys.clone().map(|(key, at)| key.clone().unalias().alias(key_name(at))).collect(),
            calls.clone().map(|((call, _), at)| call.clone().alias(partial_name(at))).collect(),
        )?);
        if earlier.is_empty() {
            return Ok(own);
        }
        let all =
            earlier.into_iter().try_fold(LogicalPlanBuilder::from(own), |all, it| all.union(it))?;
        let merged = calls.map(|((_, merger), at)| {
            merger.call(vec![ident(partial_name(at))]).alias(partial_name(at))
        });
        all.aggregate(keys.map(|(_, at)| ident(key_name(at))), merged)?.build()
    }

    /// The aggregate's own output, from partial results that are merged already.
    pub fn finish(&self, partial: LogicalPlan) -> Result<LogicalPlan> {
        let columns = self.results.iter().zip(self.aggregate.schema.iter());
        let columns = columns.map(|(result, (qualifier, field))| {
            let result = result.clone().cast_to(field.data_type(), partial.schema())?;
            Ok(result.alias_qualified(qualifier.cloned(), field.name()))
        });
        let columns = columns.collect::<Result<Vec<_>>>()?;
        LogicalPlanBuilder::from(partial).project(columns)?.build()
    }
}
