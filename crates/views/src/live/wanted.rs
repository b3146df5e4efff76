//! The times that a query's filters can let through.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use penstock_timeline::{BEGINNING, END, Instant, Range, Zone};

/// A range that holds the `time` of every row that passes the optimised `filters`.
pub(super) fn range(filters: &[Expr], time: &str, zone: Zone) -> Range {
    filters.iter().fold(Range::ALL, |range, filter| range.intersect(passing(filter, time, zone)))
}

fn passing(filter: &Expr, time: &str, zone: Zone) -> Range {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = filter else { return Range::ALL };
    let is_time = |expr: &Expr| expr.try_as_col().is_some_and(|column| column.name == time);
    let (op, value) = match op {
        Operator::And => return passing(left, time, zone).intersect(passing(right, time, zone)),
        Operator::Or => return passing(left, time, zone).hull(passing(right, time, zone)),
        _ if is_time(left) => (Some(*op), right),
        _ if is_time(right) => (op.swap(), left),
        _ => return Range::ALL,
    };
    let Some(at) = instant(value, zone) else { return Range::ALL };
    match op {
        Some(Operator::Eq) => Range::new(at, at + 1),
        Some(Operator::Gt | Operator::GtEq) => Range::new(at, END),
        Some(Operator::Lt) => Range::new(BEGINNING, at),
        Some(Operator::LtEq) => Range::new(BEGINNING, at + 1),
        _ => Range::ALL,
    }
}

fn instant(value: &Expr, zone: Zone) -> Option<Instant> {
    let instant = match value.as_literal()? {
        ScalarValue::TimestampMicrosecond(instant, _) => (*instant)?,
        ScalarValue::Date32(date) => zone.day_start((*date)?),
        _ => return None,
    };
    penstock_timeline::CALENDAR.contains(instant).then_some(instant)
}
