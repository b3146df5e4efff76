//! Which rows a window function needs: those of its partition, and of its frame.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, Window, WindowFrameBound, WindowFrameUnits,
    WindowFunctionDefinition,
};
use penstock_query::{period_of, wall_clock_of, zone_of};
use penstock_timeline::{Bucket, Step, TimeMap};

use super::{Bound, Demand, Walk};

impl Walk<'_> {
    pub(super) fn window(&self, window: &Window, mut demand: Demand) -> Demand {
        let mut seen = Vec::new();
        for function in &window.window_expr {
            let Expr::WindowFunction(call) = function.clone().unalias() else {
                return demand.lose_all("a window function may cross intervals");
            };
            let (params, input) = (&call.params, &*window.input);
            let frame = self.frame(&call, input);
            // Functions over the same rows need them once.
            let rows = (params.partition_by.clone(), frame.clone());
            if seen.contains(&rows) {
                continue;
            }
            seen.push(rows);
            demand = demand.translate(|bound| {
                let partition = self.by_partition(bound, &params.partition_by, input)?;
                // A frame with no start takes in every real time when NULLs sort last.
                let keeps_nulls_apart = |reach: &TimeMap| {
                    reach.earliest.is_some() || partition.is_some() || params.order_by[0].nulls_first
                };
                let is_running_total = frame.as_ref().is_some_and(|(key, reach)| self.by_key(bound, key, reach, input).is_some());
                let frame = frame.as_ref().filter(|(_, reach)| keeps_nulls_apart(reach));
                let frame = frame.and_then(|(key, reach)| self.by_key(bound, key, reach, input));
                let bounds: Vec<Bound> = frame.into_iter().chain(partition).collect();
                match bounds.is_empty() {
                    true if is_running_total => Err(format!("the window `{}() OVER …` runs over all time, and needs ORDER BY … NULLS FIRST to go interval by interval", call.fun.name())),
                    true => Err(format!(
                        "the window `{}() OVER …` is not partitioned by time, and has no RANGE of time",
                        call.fun.name()
                    )),
                    false => Ok(bounds),
                }
            });
            demand = demand.merged();
        }
        demand
    }

    /// The first sort key, and how far from a row's own value its frame reaches.
    fn frame(&self, call: &WindowFunction, input: &LogicalPlan) -> Option<(Expr, TimeMap)> {
        let (order, frame) =
            (call.params.order_by.first().filter(|it| it.asc)?, &call.params.window_frame);
        let key = wall_clock_of(&order.expr).unwrap_or(&order.expr);
        let kind = key.get_type(input.schema()).ok()?;
        let zone = zone_of(&kind).unwrap_or(self.lineage.0.lake.zone);
        // The wall clock can run backwards, but within a day.
        let slack =
            Vec::from_iter(wall_clock_of(&order.expr).map(|_| Step::Bucket(Bucket::day(zone))));
        let is_range = frame.units == WindowFrameUnits::Range;
        let shift = |offset: &ScalarValue, is_back: bool| {
            let period = period_of(offset)
                .filter(|it| is_range && (it.micros == 0 || kind != DataType::Date32))?;
            Some(
                [&slack[..], &[Step::Shift(if is_back { period.negated() } else { period }, zone)]]
                    .concat(),
            )
        };
        let looks_back =
            |offset: &Expr| matches!(offset.as_literal(), Some(ScalarValue::Int64(Some(0..))));
        let reach = match (&call.fun, call.fun.name()) {
            (WindowFunctionDefinition::AggregateUDF(_), _)
            | (_, "first_value" | "last_value" | "nth_value") => TimeMap {
                earliest: match &frame.start_bound {
                    WindowFrameBound::Preceding(offset) => shift(offset, true),
                    _ => is_range.then(|| slack.clone()),
                },
                latest: match &frame.end_bound {
                    WindowFrameBound::Following(offset) => shift(offset, false),
                    _ => Some(slack.clone()),
                },
            },
            // These ignore the frame.
            (_, "row_number" | "rank" | "dense_rank") => {
                TimeMap { earliest: None, latest: Some(slack) }
            }
            (_, "lag") if call.params.args.get(1).is_none_or(looks_back) => {
                TimeMap { earliest: None, latest: Some(slack) }
            }
            _ => return None,
        };
        // A frame with no end takes in the rows without a time.
        reach.latest.is_some().then(|| (key.clone(), reach))
    }

    /// A row needs every row of its partition, so a bound survives on a partition key.
    pub(super) fn by_partition(
        &self,
        bound: &Bound,
        keys: &[Expr],
        input: &LogicalPlan,
    ) -> Result<Option<Bound>, String> {
        if bound.column >= input.schema().fields().len() {
            return Err("the time is the result of a window function".into());
        }
        Ok(keys.iter().find_map(|key| self.by_key(bound, key, &TimeMap::IDENTITY, input)))
    }

    /// The bound on the rows whose `key` is within `reach` of a wanted row's.
    fn by_key(
        &self,
        bound: &Bound,
        key: &Expr,
        reach: &TimeMap,
        input: &LogicalPlan,
    ) -> Option<Bound> {
        let (origin, to_origin) = self.lineage.origin(input, bound.column);
        let (column, to_column) = self.lineage.column(key, input.schema())?;
        let (key_origin, further) = self.lineage.origin(input, column);
        let to_key = Step::reverse(&[&to_column[..], &further].concat());
        let map = bound.map.then(&to_origin).then(&to_key).through(reach).then(&to_column);
        (key_origin == origin && !map.is_unknown()).then(|| Bound::new(column, map))
    }
}
