//! Takes an aggregate's calls apart into totals, and puts the parts' totals together again.

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::functions::expr_fn::coalesce;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{
    Aggregate, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, cast, ident, lit,
};
use penstock_query::Session;

use super::part::{Part, Total, key_name, total_name};

pub(super) struct Merge {
    /// How many of the parts' keys are the aggregate's own. The others feed `distinct`.
    groups: usize,
    totals: Vec<Total>,
    /// Calls that need each value once, and so take their arguments from further keys.
    distinct: Vec<Expr>,
    /// One for each of the aggregate's columns.
    results: Vec<Expr>,
}

fn position<T: PartialEq>(all: &mut Vec<T>, item: T) -> usize {
    all.iter().position(|it| *it == item).unwrap_or_else(|| {
        all.push(item);
        all.len() - 1
    })
}

impl Merge {
    pub fn of(session: &Session, aggregate: &Aggregate) -> Option<(Self, Part)> {
        let (mut part, calls) = Part::of(session, aggregate)?;
        let groups = part.keys.len();
        let results = (0..groups).map(|at| ident(key_name(at))).collect();
        let mut merge = Merge { groups, totals: Vec::new(), distinct: Vec::new(), results };
        let schema = part.schema()?;
        for call in calls {
            let Expr::AggregateFunction(call) = call else { return None };
            let result = merge.result_of(call, &schema, &mut part.keys)?;
            merge.results.push(result);
        }
        part.totals = merge.totals.clone();
        Some((merge, part))
    }

    fn result_of(
        &mut self,
        mut call: AggregateFunction,
        schema: &DFSchema,
        keys: &mut Vec<Expr>,
    ) -> Option<Expr> {
        let mut column = |total| ident(total_name(position(&mut self.totals, total)));
        if let Some(total) = Total::of(&call, schema) {
            return Some(match total.function {
                "count" => coalesce(vec![column(total), lit(0i64)]),
                _ => column(total),
            });
        }
        match (call.func.name(), call.params.distinct, &call.params.args[..]) {
            ("avg", false, [argument]) => {
                let (kind, filter) =
                    (argument.get_type(schema).ok()?, call.params.filter.as_deref());
                let value = match argument {
                    Expr::Cast(it)
                        if kind == DataType::Float64
                            && it.expr.get_type(schema).ok()?.is_integer() =>
                    {
                        &it.expr
                    }
                    other => other,
                };
                let [sum, count] =
                    ["sum", "count"].map(|it| column(Total::new(it, value, filter, schema)));
                match kind {
                    DataType::Float64 => {
                        Some(cast(sum, DataType::Float64) / cast(count, DataType::Float64))
                    }
                    DataType::Decimal128(..) => {
                        Some(sum / cast(count, DataType::Decimal128(20, 0)))
                    }
                    _ => None,
                }
            }
            ("count" | "sum" | "avg", true, _) | ("approx_distinct", ..)
                if call.params.order_by.is_empty() =>
            {
                for read in call.params.args.iter_mut().chain(call.params.filter.as_deref_mut()) {
                    *read = ident(key_name(position(keys, read.clone())));
                }
                let name = format!("distinct {}", self.distinct.len());
                self.distinct.push(Expr::AggregateFunction(call).alias(&name));
                Some(ident(name))
            }
            _ => None,
        }
    }

    /// `None` unless it has just the columns of `schema`.
    pub fn plan(
        self,
        session: &Session,
        parts: Vec<Part>,
        schema: &DFSchema,
    ) -> Option<LogicalPlan> {
        let build = || {
            let is_final = parts.len() == 1 && self.distinct.is_empty();
            let mut plans = parts.into_iter().map(|it| session.analyze(it.plan(session)?));
            let first = LogicalPlanBuilder::from(plans.next().expect("a rollup's part")?);
            let mut rows = plans.try_fold(first, |rows, more| rows.union(more?))?;
            if !is_final {
                let merged = self.totals.iter().enumerate().map(|(at, it)| {
                    Ok(it.merged(&total_name(at)).call(session)?.alias(total_name(at)))
                });
                let calls =
                    merged.chain(self.distinct.into_iter().map(Ok)).collect::<Result<Vec<_>>>()?;
                rows = LogicalPlanBuilder::from(session.analyze(rows.build()?)?)
                    .aggregate((0..self.groups).map(|at| ident(key_name(at))), calls)?;
            }
            let columns =
                self.results.into_iter().zip(schema.iter()).map(|(it, (qualifier, field))| {
                    cast(it, field.data_type().clone())
                        .alias_qualified(qualifier.cloned(), field.name())
                });
            session.analyze(rows.project(columns)?.build()?)
        };
        build().ok().filter(|it| it.schema().logically_equivalent_names_and_types(schema))
    }
}
