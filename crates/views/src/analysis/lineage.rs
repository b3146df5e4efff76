//! Where a time value comes from: which column, through which buckets and shifts.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{DFSchema, JoinType};
use datafusion::logical_expr::{
    BinaryExpr, Cast, Distinct, Expr, ExprSchemable, LogicalPlan, Operator, TryCast, Unnest,
};
use penstock_query::{
    Conversion, Session, Shifting, StoredTable, bucket_of_call, period_of, zone_of,
};
use penstock_timeline::{Bucket, Period, Step};

pub(crate) struct Lineage<'a>(pub &'a Session);

/// A column deep in a plan: the input taken at each node on the way down, and its position there.
#[derive(PartialEq)]
pub(super) struct Origin {
    path: Vec<usize>,
    column: usize,
}

impl Lineage<'_> {
    /// The column that `expr` is a monotone function of, and the steps from its value back to it.
    pub(super) fn column(&self, expr: &Expr, schema: &DFSchema) -> Option<(usize, Vec<Step>)> {
        let (base, steps) = self.peel(expr, schema);
        Some((column_of(base, schema)?, steps))
    }

    /// Takes off every layer of `expr` that is known to keep time in order.
    pub(super) fn peel<'e>(&self, mut expr: &'e Expr, schema: &DFSchema) -> (&'e Expr, Vec<Step>) {
        let mut steps = Vec::new();
        while let Some((inner, step)) = self.layer(expr, schema) {
            steps.extend(step);
            expr = inner;
        }
        (expr, steps)
    }

    fn layer<'e>(&self, expr: &'e Expr, schema: &DFSchema) -> Option<(&'e Expr, Option<Step>)> {
        let constant =
            |expr: &Expr| (!expr.any_column_refs()).then(|| self.0.constant(expr).ok()).flatten();
        let project_zone = self.0.lake.zone;
        match expr {
            Expr::Alias(alias) => Some((&alias.expr, None)),
            Expr::Cast(Cast { expr: inner, field })
            | Expr::TryCast(TryCast { expr: inner, field }) => {
                let from = inner.get_type(schema).ok()?;
                let fails_quietly = matches!(expr, Expr::TryCast(_));
                match field.data_type() {
                    DataType::Date32 if from == DataType::Date32 => Some((inner, None)),
                    DataType::Timestamp(TimeUnit::Microsecond, Some(_)) => {
                        zone_of(&from).map(|_| (&**inner, None))
                    }
                    DataType::Timestamp(TimeUnit::Nanosecond, Some(_)) if !fails_quietly => {
                        zone_of(&from).map(|_| (&**inner, None))
                    }
                    // A DATE stands for its first instant in the project's zone, so no other will do.
                    DataType::Date32 if zone_of(&from)? == project_zone => {
                        Some((inner, Some(Step::Bucket(Bucket::day(project_zone)))))
                    }
                    _ => None,
                }
            }
            Expr::ScalarFunction(call)
                if Conversion::day_start_zone(&call.func) == Some(project_zone) =>
            {
                Some((&call.args[0], None))
            }
            Expr::ScalarFunction(call) if matches!(call.name(), "date_trunc" | "date_bin") => {
                let [size, time, origin @ ..] = &call.args[..] else { return None };
                let origin = match origin.first() {
                    Some(origin) => Some(constant(origin)?),
                    None => None,
                };
                let zone = zone_of(&time.get_type(schema).ok()?)?;
                let bucket = bucket_of_call(call.name(), &constant(size)?, origin.as_ref(), zone)?;
                Some((time, Some(Step::Bucket(bucket))))
            }
            Expr::ScalarFunction(call) => {
                let shifting = call.func.inner().downcast_ref::<Shifting>()?;
                let zone = zone_of(&call.args[0].get_type(schema).ok()?)?;
                let back = undoing(period_of(&constant(&call.args[1])?)?, shifting.subtracts);
                Some((&call.args[0], Some(Step::Shift(back, zone))))
            }
            Expr::BinaryExpr(BinaryExpr {
                left: date,
                op: op @ (Operator::Plus | Operator::Minus),
                right,
            }) => {
                let period = period_of(&constant(right)?).filter(|period| period.micros == 0)?;
                let back = Step::Shift(undoing(period, *op == Operator::Minus), project_zone);
                (date.get_type(schema).ok()? == DataType::Date32).then_some((date, Some(back)))
            }
            _ => None,
        }
    }

    /// One node down from a column of `plan`: which input, which of its columns, and by what steps.
    fn below(&self, plan: &LogicalPlan, column: usize) -> Option<(usize, usize, Vec<Step>)> {
        let computed = |expr: Option<&Expr>, input: &LogicalPlan| {
            self.column(expr?, input.schema()).map(|(column, steps)| (0, column, steps))
        };
        match plan {
            LogicalPlan::Projection(it) => computed(it.expr.get(column), &it.input),
            LogicalPlan::Distinct(Distinct::On(it)) => {
                computed(it.select_expr.get(column), &it.input)
            }
            LogicalPlan::Aggregate(it)
                if matches!(it.group_expr[..], [Expr::GroupingSet(_), ..]) =>
            {
                None
            }
            LogicalPlan::Aggregate(it) => computed(it.group_expr.get(column), &it.input),
            LogicalPlan::Window(it) if column >= it.input.schema().fields().len() => None,
            LogicalPlan::Unnest(it) => Some((0, unnested_from(it, column)?, Vec::new())),
            LogicalPlan::Join(it) => match (it.join_type, it.left.schema().fields().len()) {
                (JoinType::LeftMark | JoinType::RightMark, _) => None,
                (JoinType::RightSemi | JoinType::RightAnti, _) => Some((1, column, Vec::new())),
                (_, left_width) if column >= left_width => {
                    Some((1, column - left_width, Vec::new()))
                }
                _ => Some((0, column, Vec::new())),
            },
            LogicalPlan::Filter(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Window(_)
            | LogicalPlan::Sort(_)
            | LogicalPlan::Limit(_)
            | LogicalPlan::Distinct(Distinct::All(_)) => Some((0, column, Vec::new())),
            _ => None,
        }
    }

    /// Two columns with the same origin are, in every row, functions of one value.
    pub(super) fn origin(&self, mut plan: &LogicalPlan, mut column: usize) -> (Origin, Vec<Step>) {
        let (mut path, mut steps) = (Vec::new(), Vec::new());
        while let Some((input, next, more)) = self.below(plan, column) {
            (plan, column) = (plan.inputs()[input], next);
            path.push(input);
            steps.extend(more);
        }
        (Origin { path, column }, steps)
    }

    /// The widest buckets that a column's values are grouped into.
    pub fn bucket(&self, plan: &LogicalPlan, column: usize) -> Option<Bucket> {
        let (steps, deeper) = match (plan, self.below(plan, column)) {
            (_, Some((input, column, steps))) => (steps, self.bucket(plan.inputs()[input], column)),
            (LogicalPlan::Union(union), _) => {
                let each: Option<Vec<Bucket>> =
                    union.inputs.iter().map(|input| self.bucket(input, column)).collect();
                return each?.into_iter().min_by_key(Bucket::nominal_width);
            }
            (LogicalPlan::Projection(projection), _) => {
                let (base, steps) = self.peel(&projection.expr[column], projection.input.schema());
                let first = coalesced(base)
                    .and_then(|[first, _]| column_of(first, projection.input.schema()));
                (steps, first.and_then(|column| self.bucket(&projection.input, column)))
            }
            (LogicalPlan::TableScan(scan), _) => {
                let table = StoredTable::of_scan(scan)?;
                let is_time = table.pinned.snapshot.spec.time.as_ref()
                    == Some(scan.projected_schema.field(column).name());
                return table.bucket.filter(|_| is_time);
            }
            _ => return None,
        };
        let buckets = steps.into_iter().filter_map(|step| match step {
            Step::Bucket(bucket) => Some(bucket),
            Step::Shift(..) => None,
        });
        buckets.chain(deeper).min_by_key(|bucket| -bucket.nominal_width())
    }
}

fn undoing(period: Period, was_subtracted: bool) -> Period {
    if was_subtracted { period } else { period.negated() }
}

/// The position of `expr`, if it is a column that holds times.
pub(super) fn column_of(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    let column = schema.maybe_index_of_column(expr.try_as_col()?)?;
    matches!(schema.field(column).data_type(), DataType::Timestamp(_, Some(_)) | DataType::Date32)
        .then_some(column)
}

pub(super) fn coalesced(expr: &Expr) -> Option<&[Expr; 2]> {
    match expr {
        Expr::ScalarFunction(call) if call.name() == "coalesce" => call.args[..].try_into().ok(),
        _ => None,
    }
}

/// The input column that an `unnest` passes through unchanged as `column`.
pub(super) fn unnested_from(unnest: &Unnest, column: usize) -> Option<usize> {
    let source = *unnest.dependency_indices.get(column)?;
    (unnest.input.schema().field(source).data_type() == unnest.schema.field(column).data_type())
        .then_some(source)
}
