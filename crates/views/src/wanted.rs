//! The times that a query's filters can let through.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use penstock_timeline::{BEGINNING, END, Instant, Range, Zone};

/// A range that holds the `time` of every row that passes the optimised `filters`.
pub fn range(filters: &[Expr], time: &str, zone: Zone) -> Range {
    filters.iter().fold(Range::ALL, |range, filter| range.intersect(passing(filter, time, zone)))
}

fn passing(filter: &Expr, time: &str, zone: Zone) -> Range {
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            passing(left, time, zone).intersect(passing(right, time, zone))
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            passing(left, time, zone).hull(passing(right, time, zone))
        }
        _ => exactly(filter, time, zone).unwrap_or(Range::ALL),
    }
}

/// The range that a comparison of `time` with a constant stands for.
pub(crate) fn exactly(filter: &Expr, time: &str, zone: Zone) -> Option<Range> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = filter else { return None };
    let (op, value) = match is_time(left, time) {
        true => (*op, right),
        false => (op.swap().filter(|_| is_time(right, time))?, left),
    };
    let at = instant(value, zone)?;
    match op {
        Operator::Eq => Some(Range::new(at, at + 1)),
        Operator::Gt => Some(Range::new(at + 1, END)),
        Operator::GtEq => Some(Range::new(at, END)),
        Operator::Lt => Some(Range::new(BEGINNING, at)),
        Operator::LtEq => Some(Range::new(BEGINNING, at + 1)),
        _ => None,
    }
}

/// The column itself, or the same instants in another zone or in nanoseconds.
pub(crate) fn is_time(expr: &Expr, time: &str) -> bool {
    use TimeUnit::{Microsecond, Nanosecond};
    match expr {
        Expr::Column(column) => column.name == time,
        Expr::Cast(cast) => {
            matches!(cast.field.data_type(), DataType::Timestamp(Microsecond | Nanosecond, Some(_)))
                && is_time(&cast.expr, time)
        }
        _ => false,
    }
}

fn instant(value: &Expr, zone: Zone) -> Option<Instant> {
    let instant = match value.as_literal()? {
        ScalarValue::TimestampMicrosecond(instant, _) => (*instant)?,
        ScalarValue::TimestampNanosecond(Some(nanos), _) if nanos % 1000 == 0 => nanos / 1000,
        ScalarValue::Date32(date) => zone.day_start((*date)?),
        _ => return None,
    };
    penstock_timeline::CALENDAR.contains(instant).then_some(instant)
}
