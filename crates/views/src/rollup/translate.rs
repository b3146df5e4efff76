//! What a rollup holds, and a part's expressions in its columns.

use arrow::datatypes::DataType;
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, plan_err};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, cast, ident, lit};
use penstock_query::{Session, StoredTable, bucket_of_call, zone_of};
use penstock_timeline::{Bucket, Range, RangeSet};

use super::part::{Part, Total, inline};
use crate::ViewTime;
use crate::wanted::is_time;

/// Past this many buckets, finding out whether they nest is not worth it.
const MAX_BUCKETS: usize = 100_000;

/// A view that is one GROUP BY over one relation.
pub(crate) struct Rollup {
    pub(super) times: RangeSet,
    /// Of the input's time, if the view has a time.
    pub(super) bucket: Option<Bucket>,
    filters: Vec<Expr>,
    /// Each with the column that holds it.
    keys: Vec<(Expr, String)>,
    totals: Vec<(Total, String)>,
}

/// The aggregate beneath some projections, and their columns in terms of its own, by position.
fn aggregate_beneath(plan: &LogicalPlan) -> Option<(&LogicalPlan, Vec<Expr>)> {
    match plan {
        LogicalPlan::Aggregate(it) => {
            Some((plan, (0..it.schema.fields().len()).map(|at| ident(at.to_string())).collect()))
        }
        LogicalPlan::SubqueryAlias(it) => aggregate_beneath(&it.input),
        LogicalPlan::Sort(it) if it.fetch.is_none() => aggregate_beneath(&it.input),
        LogicalPlan::Projection(it) => {
            let (aggregate, columns) = aggregate_beneath(&it.input)?;
            let columns = it.expr.iter().map(|expr| inline(expr, it.input.schema(), &columns));
            Some((aggregate, columns.collect::<Option<_>>()?))
        }
        _ => None,
    }
}

/// The buckets whose start `expr` gives for the column `time`.
fn floor_of(expr: &Expr, time: &str, schema: &DFSchema) -> Option<Bucket> {
    match expr {
        Expr::Cast(it) if *it.field.data_type() == DataType::Date32 && is_time(&it.expr, time) => {
            Some(Bucket::day(zone_of(&it.expr.get_type(schema).ok()?)?))
        }
        Expr::ScalarFunction(call) => {
            let zone =
                zone_of(&call.args.get(1).filter(|it| is_time(it, time))?.get_type(schema).ok()?)?;
            let origin = call.args.get(2).map_or(Some(None), |it| it.as_literal().map(Some))?;
            bucket_of_call(call.name(), call.args[0].as_literal()?, origin, zone)
        }
        _ => None,
    }
}

/// Buckets of the column `time` within each of which `expr` has one value.
fn constant_within(expr: &Expr, time: &str, schema: &DFSchema) -> Option<Bucket> {
    let Expr::ScalarFunction(call) = expr else { return floor_of(expr, time, schema) };
    let ("date_part", [unit, value]) = (call.name(), &call.args[..]) else {
        return floor_of(expr, time, schema);
    };
    let zone = zone_of(&value.get_type(schema).ok()?).filter(|_| is_time(value, time))?;
    match unit.as_literal()?.try_as_str()??.to_lowercase().as_str() {
        "dow" | "isodow" | "doy" => Some(Bucket::day(zone)),
        unit @ ("minute" | "hour" | "day" | "week" | "month" | "quarter" | "year") => {
            Bucket::truncating(unit, zone)
        }
        _ => None,
    }
}

/// Whether no `coarse` bucket starts inside a `fine` one that starts in `range`.
fn nests(fine: Bucket, coarse: Bucket, range: Range) -> bool {
    let starts =
        std::iter::successors(Some(range.start), |it| Some(coarse.around(*it).end)).skip(1);
    let mut starts = starts.take_while(|it| *it < fine.ceil(range.end)).enumerate();
    fine == coarse || starts.all(|(count, it)| count < MAX_BUCKETS && fine.floor(it) == it)
}

impl Rollup {
    pub(crate) fn of(
        session: &Session,
        plan: &LogicalPlan,
        time: Option<ViewTime>,
    ) -> Option<Self> {
        let (LogicalPlan::Aggregate(aggregate), columns) = aggregate_beneath(plan)? else {
            return None;
        };
        // Without groups it has a row even where its input has none.
        let (part, calls) = Part::of(session, aggregate).filter(|it| !it.0.keys.is_empty())?;
        let (schema, mut keys, mut totals) = (part.schema()?, Vec::new(), Vec::new());
        for (column, field) in columns.iter().zip(plan.schema().fields()) {
            let at = column.try_as_col().and_then(|it| it.name.parse().ok());
            // A time without a zone is stored as an instant.
            let at = at.filter(|_| !matches!(field.data_type(), DataType::Timestamp(_, None)));
            match at.and_then(|at| part.keys.iter().chain(&calls).nth(at)) {
                Some(Expr::AggregateFunction(call)) => {
                    totals.extend(Total::of(call, &schema).map(|it| (it, field.name().clone())))
                }
                key => keys.extend(key.map(|it| (it.clone(), field.name().clone()))),
            }
        }
        let bucket = time.map(|time| {
            let field = plan.schema().field(time.column);
            let (key, _) = keys.iter().find(|it| it.1 == *field.name())?;
            let bucket = floor_of(key, part.table.pinned.snapshot.spec.time.as_deref()?, &schema)?;
            Some(bucket)
                .filter(|it| *field.data_type() != DataType::Date32 || it.zone == session.lake.zone)
        });
        let bucket = bucket.map_or(Some(None), |it| it.map(Some))?;
        Some(Rollup { times: part.times, bucket, filters: part.filters, keys, totals })
    }

    /// `part`, read from the `times` of this rollup's `table`.
    pub(super) fn translate(
        &self,
        part: &Part,
        table: StoredTable,
        times: RangeSet,
    ) -> Option<Part> {
        let is_asked = |filter| part.filters.contains(filter) || part.fenced.contains(filter);
        (self.filters.iter().all(is_asked) && !times.is_empty()).then_some(())?;
        let stored = &table.pinned.snapshot;
        let occupied = stored.extent(&stored.files).intersect(&times).real_hull();
        let words =
            Translation { rollup: self, schema: part.schema()?, part, table: &table, occupied };
        let conditions = |all: &[Expr]| {
            all.iter()
                .filter(|it| !self.filters.contains(it))
                .map(|it| words.expr(it))
                .collect::<Option<_>>()
        };
        Some(Part {
            fenced: conditions(&part.fenced)?,
            filters: conditions(&part.filters)?,
            keys: part.keys.iter().map(|it| words.expr(it)).collect::<Option<_>>()?,
            totals: part.totals.iter().map(|it| words.total(it)).collect::<Option<_>>()?,
            times,
            table,
        })
    }
}

struct Translation<'a> {
    rollup: &'a Rollup,
    part: &'a Part,
    schema: DFSchema,
    table: &'a StoredTable,
    /// Where the rollup has rows that are to be read.
    occupied: Option<Range>,
}

impl Translation<'_> {
    /// `None` unless it has one value for each of the rollup's groups.
    fn expr(&self, expr: &Expr) -> Option<Expr> {
        let translated = expr.clone().transform_down(|expr| {
            match self.key(&expr).or_else(|| self.coarser(&expr)) {
                Some(found) => Ok(Transformed::new(found, true, TreeNodeRecursion::Jump)),
                None if matches!(expr, Expr::Column(_)) => plan_err!("not a key"),
                None => Ok(Transformed::no(expr)),
            }
        });
        translated.ok().map(|it| it.data)
    }

    fn stored_type(&self, column: &str) -> Option<DataType> {
        Some(self.table.schema().field_with_name(column).ok()?.data_type().clone())
    }

    fn key(&self, expr: &Expr) -> Option<Expr> {
        let (_, column) = self.rollup.keys.iter().find(|it| it.0 == *expr)?;
        let kind = expr.get_type(&self.schema).ok()?;
        Some(if self.stored_type(column)? == kind {
            ident(column)
        } else {
            cast(ident(column), kind)
        })
    }

    /// A function of time gives for a bucket's start what it gives for any time in it.
    fn coarser(&self, expr: &Expr) -> Option<Expr> {
        let [time, own] =
            [&self.part.table, self.table].map(|it| it.pinned.snapshot.spec.time.as_deref());
        let (coarse, fine, own) =
            (constant_within(expr, time?, &self.schema)?, self.rollup.bucket?, own?);
        (self.stored_type(own)? != DataType::Date32
            && self.occupied.is_none_or(|it| nests(fine, coarse, it)))
        .then_some(())?;
        let renamed = expr.clone().transform_up(|it| match it {
            Expr::Column(_) => Ok(Transformed::yes(ident(own))),
            other => Ok(Transformed::no(other)),
        });
        renamed.ok().map(|it| it.data)
    }

    fn total(&self, total: &Total) -> Option<Total> {
        let stored = |wanted: &Total| {
            self.rollup.totals.iter().find(|it| it.0 == *wanted).map(|it| wanted.merged(&it.1))
        };
        if let Some(found) = stored(total) {
            return Some(found);
        }
        let filter = total.filter.as_ref().map_or(Some(None), |it| self.expr(it).map(Some))?;
        if let Some(found) = stored(&Total { filter: None, ..total.clone() }) {
            return Some(Total { filter, ..found });
        }
        if total.ignores_repeats() {
            return Some(Total { argument: self.expr(&total.argument)?, filter, ..*total });
        }
        // A count of values is one of the rows that have them.
        let rows = stored(&Total { argument: lit(1i64), filter: None, ..*total })
            .filter(|_| total.function == "count")?;
        let has_value = total.argument.clone().is_not_null();
        let has_value = if self.rollup.filters.contains(&has_value) {
            None
        } else {
            Some(self.expr(&has_value)?)
        };
        Some(Total { filter: filter.into_iter().chain(has_value).reduce(Expr::and), ..rows })
    }
}
