//! A `RANGE` of days or months goes by the wall clock. DataFusion counts from the instant, and where
//! a clock change skips or repeats the frame's edge, it keeps the frame of the row before.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::compute::cast;
use arrow::datatypes::TimestampMicrosecondType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlan, Volatility, Window, WindowFrameBound,
    WindowFrameUnits, create_udf,
};
use datafusion::optimizer::AnalyzerRule;
use penstock_project::ColumnType;
use penstock_timeline::Zone;

use crate::functions::{map_values, period_of, zone_of};

const NAME: &str = "wall_clock";

#[derive(Debug)]
pub(crate) struct WallClockFrames;

/// The time whose wall-clock reading a window is ordered by.
pub fn wall_clock_of(key: &Expr) -> Option<&Expr> {
    match key {
        Expr::ScalarFunction(call) if call.name() == NAME => call.args.first(),
        _ => None,
    }
}

impl AnalyzerRule for WallClockFrames {
    fn name(&self) -> &str {
        "penstock_frames"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|node| {
            let LogicalPlan::Window(Window { input, window_expr, .. }) = &node else {
                return Ok(Transformed::no(node));
            };
            let changed: Vec<_> =
                window_expr.iter().map(|it| by_wall_clock(it, input.schema())).collect();
            if changed.iter().all(Option::is_none) {
                return Ok(Transformed::no(node));
            }
            // The functions of one node must share their order.
            let stack = |input, (own, changed): (&Expr, Option<Expr>)| {
                Window::try_new(vec![changed.unwrap_or(own.clone())], Arc::new(input))
                    .map(LogicalPlan::Window)
            };
            window_expr
                .iter()
                .zip(changed)
                .try_fold(LogicalPlan::clone(input), stack)
                .map(Transformed::yes)
        });
        Ok(rewritten?.data)
    }
}

fn by_wall_clock(function: &Expr, schema: &DFSchema) -> Option<Expr> {
    let Expr::WindowFunction(mut call) = function.clone().unalias() else { return None };
    let (frame, key) = (&call.params.window_frame, call.params.order_by.first_mut()?);
    let follows_calendar = |bound: &WindowFrameBound| match bound {
        WindowFrameBound::Preceding(offset) | WindowFrameBound::Following(offset) => {
            period_of(offset).is_some_and(|it| it.months != 0 || it.days != 0)
        }
        WindowFrameBound::CurrentRow => false,
    };
    let given = key.expr.get_type(schema).ok()?;
    let zone = zone_of(&given).filter(|zone| matches!(zone, Zone::Named(_)))?;
    let is_affected = follows_calendar(&frame.start_bound) || follows_calendar(&frame.end_bound);
    (frame.units == WindowFrameUnits::Range && is_affected).then_some(())?;
    let reading = move |arguments: &[ColumnarValue]| {
        map_values(&arguments[0], |times| {
            let times = cast(times, &ColumnType::Timestamp.arrow(zone))?;
            let local = times
                .as_primitive::<TimestampMicrosecondType>()
                .unary::<_, TimestampMicrosecondType>(|it| zone.local(it));
            Ok(Arc::new(local.with_data_type(ColumnType::Timestamp.arrow(Zone::UTC))))
        })
    };
    let gives = ColumnType::Timestamp.arrow(Zone::UTC);
    key.expr = create_udf(NAME, vec![given], gives, Volatility::Immutable, Arc::new(reading))
        .call(vec![key.expr.clone()]);
    Some(Expr::WindowFunction(call).alias(function.qualified_name().1))
}
