//! An aggregate over one relation, with every expression in that relation's own columns.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, plan_datafusion_err};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    Aggregate, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, ident, lit,
};
use penstock_query::{Session, StoredTable, fence};
use penstock_store::DataFile;
use penstock_timeline::{Range, RangeSet};

use crate::live::has_subquery;
use crate::{slices, wanted};

#[derive(Clone)]
pub(super) struct Part {
    pub table: StoredTable,
    pub times: RangeSet,
    /// A role's row filter, which goes before `filters`.
    pub fenced: Vec<Expr>,
    pub filters: Vec<Expr>,
    pub keys: Vec<Expr>,
    pub totals: Vec<Total>,
}

/// An aggregate whose results for parts of a group give that of the whole.
#[derive(Clone, PartialEq)]
pub(super) struct Total {
    pub function: &'static str,
    pub argument: Expr,
    pub filter: Option<Expr>,
}

impl Total {
    pub fn of(call: &AggregateFunction, schema: &DFSchema) -> Option<Self> {
        let functions = ["count", "sum", "min", "max", "bool_and", "bool_or"];
        let function = functions.into_iter().find(|it| *it == call.func.name())?;
        let [argument] = &call.params.args[..] else { return None };
        let total = Total::new(function, argument, call.params.filter.as_deref(), schema);
        Some(total).filter(|it| !call.params.distinct || it.ignores_repeats())
    }

    /// In one spelling, without the casts that change no value.
    pub fn new(
        function: &'static str,
        argument: &Expr,
        filter: Option<&Expr>,
        schema: &DFSchema,
    ) -> Self {
        let argument = match argument {
            Expr::Literal(value, _) if function == "count" && !value.is_null() => lit(1i64),
            Expr::Cast(cast) => match (cast.expr.get_type(schema), cast.field.data_type()) {
                (Ok(DataType::Float32), DataType::Float64) => *cast.expr.clone(),
                (Ok(from), DataType::Int64) if from.is_signed_integer() => *cast.expr.clone(),
                _ => argument.clone(),
            },
            _ => argument.clone(),
        };
        Total { function, argument, filter: filter.cloned() }
    }

    pub fn ignores_repeats(&self) -> bool {
        !matches!(self.function, "count" | "sum")
    }

    /// The total of a `column` that holds this one for parts of each group.
    pub fn merged(&self, column: &str) -> Total {
        let function = if self.function == "count" { "sum" } else { self.function };
        Total { function, argument: ident(column), filter: None }
    }

    pub fn call(&self, session: &Session) -> Result<Expr> {
        let function = session
            .aggregate(self.function)
            .ok_or_else(|| plan_datafusion_err!("no {}", self.function))?;
        let (arguments, filter) = (vec![self.argument.clone()], self.filter.clone().map(Box::new));
        Ok(Expr::AggregateFunction(AggregateFunction::new_udf(
            function,
            arguments,
            false,
            filter,
            Vec::new(),
            None,
        )))
    }
}

/// `expr`, which reads a node with this `schema`, in terms of what that node's `columns` are.
pub(super) fn inline(expr: &Expr, schema: &DFSchema, columns: &[Expr]) -> Option<Expr> {
    let inlined = expr.clone().transform_up(|expr| match expr {
        Expr::Alias(alias) => Ok(Transformed::yes(*alias.expr)),
        Expr::Column(column) => {
            Ok(Transformed::yes(columns[schema.index_of_column(&column)?].clone()))
        }
        other => Ok(Transformed::no(other)),
    });
    let is_plain =
        !expr.is_volatile() && !has_subquery(expr) && !matches!(expr, Expr::GroupingSet(_));
    inlined.ok().filter(|_| is_plain).map(|it| it.data)
}

/// Follows a plan down to its one scan, and says what its columns are.
pub(super) fn descend(plan: &LogicalPlan, scanned: &mut Option<Part>) -> Option<Vec<Expr>> {
    match plan {
        LogicalPlan::TableScan(scan) if scan.filters.is_empty() && scan.fetch.is_none() => {
            let (table, times) = (StoredTable::of_scan(scan)?, RangeSet::all());
            let (fenced, filters, keys, totals) = Default::default();
            *scanned = Some(Part { table, times, fenced, filters, keys, totals });
            Some(scan.projected_schema.fields().iter().map(|it| ident(it.name())).collect())
        }
        LogicalPlan::SubqueryAlias(alias) => descend(&alias.input, scanned),
        LogicalPlan::Projection(it) => {
            let columns = descend(&it.input, scanned)?;
            it.expr.iter().map(|expr| inline(expr, it.input.schema(), &columns)).collect()
        }
        LogicalPlan::Filter(it) => {
            let columns = descend(&it.input, scanned)?;
            scanned.as_mut()?.filters.push(inline(&it.predicate, it.input.schema(), &columns)?);
            Some(columns)
        }
        LogicalPlan::Limit(it) if fence::is_fence(it) => {
            let (columns, part) = (descend(&it.input, scanned)?, scanned.as_mut()?);
            part.fenced.append(&mut part.filters);
            Some(columns)
        }
        _ => None,
    }
}

impl Part {
    /// It has no totals yet: the aggregate's calls come beside it.
    pub fn of(session: &Session, aggregate: &Aggregate) -> Option<(Part, Vec<Expr>)> {
        let mut scanned = None;
        let columns = descend(&aggregate.input, &mut scanned)?;
        let mut part = scanned?;
        let simplifier = session.simplifier(&part.schema()?);
        let simplify = |expr: Expr| simplifier.simplify(expr).ok();
        let [keys, calls] = [&aggregate.group_expr, &aggregate.aggr_expr].map(|all| {
            all.iter()
                .map(|it| simplify(inline(it, aggregate.input.schema(), &columns)?))
                .collect::<Option<Vec<_>>>()
        });
        part.keys = keys?;
        let time = part.table.pinned.snapshot.spec.time.as_deref().unwrap_or_default();
        for conditions in [&mut part.fenced, &mut part.filters] {
            for condition in std::mem::take(conditions) {
                for condition in split_conjunction_owned(simplify(condition)?) {
                    match wanted::exactly(&condition, time, session.lake.zone) {
                        Some(range) => part.times = part.times.intersect(&range.into()),
                        None => conditions.push(condition),
                    }
                }
            }
        }
        Some((part, calls?))
    }

    pub fn schema(&self) -> Option<DFSchema> {
        self.table.schema().try_into().ok()
    }

    /// About how many it reads.
    pub fn rows(&self) -> u64 {
        let (pinned, width) = (&self.table.pinned, |it: Range| it.end.abs_diff(it.start) as f64);
        let of_file = |file: &DataFile| {
            let extent = pinned.snapshot.times(file);
            let share = extent.intersect(&self.times).iter().map(width).sum::<f64>()
                / extent.iter().map(width).sum::<f64>();
            (file.rows as f64 * share).ceil() as u64
        };
        let unflushed = pinned.tail.iter().filter(|it| it.times.meets(&self.times));
        pinned
            .snapshot
            .files_within(&self.times)
            .map(of_file)
            .chain(unflushed.map(|it| it.batch.num_rows() as u64))
            .sum()
    }

    /// Its columns are named by [`key_name`] and [`total_name`].
    pub fn plan(self, session: &Session) -> Result<LogicalPlan> {
        let Part { table, times, fenced, filters, keys, totals } = self;
        let time = table
            .pinned
            .snapshot
            .spec
            .time
            .as_ref()
            .and_then(|it| table.schema().index_of(it).ok());
        let mut rows = LogicalPlanBuilder::scan(
            table.name.name.clone(),
            provider_as_source(Arc::new(table)),
            None,
        )?;
        let ranges =
            times.iter().map(|it| slices::condition(rows.schema(), time, it, session.lake.zone));
        let within = ranges.reduce(Expr::or).unwrap_or(lit(false));
        rows = rows.filter(within)?;
        if let Some(condition) = conjunction(fenced) {
            rows = fence::around(rows.filter(condition)?)?;
        }
        if let Some(condition) = conjunction(filters) {
            rows = rows.filter(condition)?;
        }
        let keys = keys.into_iter().enumerate().map(|(at, it)| it.alias(key_name(at)));
        let totals =
            totals.iter().enumerate().map(|(at, it)| Ok(it.call(session)?.alias(total_name(at))));
        rows.aggregate(keys, totals.collect::<Result<Vec<_>>>()?)?.build()
    }
}

pub(super) fn key_name(at: usize) -> String {
    format!("key {at}")
}

pub(super) fn total_name(at: usize) -> String {
    format!("total {at}")
}
