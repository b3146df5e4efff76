//! Joins to the row of `NAME_history` that was valid at a fact's time.
//!
//! A change at time t ends one row and starts another at t. A query that asks of `valid_to` only
//! whether it is after x, of rows with `valid_from` up to x, sees no difference for x before t. The
//! bound on x travels down to the history as a bound on `valid_to`.

use std::collections::HashSet;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Between, BinaryExpr, Expr, LogicalPlan, Operator};
use penstock_project::HISTORY_MARK;
use penstock_timeline::{DAY, Instant, TimeMap};

use super::{Demand, Lineage, Walk, scan_id};

const START: &str = "valid_from";
const END: &str = "valid_to";
/// A stand-in for an open end must be after about the year 2100.
const FAR_FUTURE: Instant = 130 * 365 * DAY;

pub(super) fn is_history(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::Projection(it)
        if matches!(&*it.input, LogicalPlan::SubqueryAlias(it) if it.alias.table() == HISTORY_MARK))
}

pub(crate) fn history_scans(plan: &LogicalPlan) -> HashSet<usize> {
    let mut scans = HashSet::new();
    let _ = plan.apply_with_subqueries(|node| {
        let mut below = Some(node).filter(|it| is_history(it));
        while let Some(node) = below {
            if let LogicalPlan::TableScan(scan) = node {
                scans.insert(scan_id(&scan.source));
            }
            below = node.inputs().first().copied();
        }
        Ok(TreeNodeRecursion::Continue)
    });
    scans
}

fn uncast(expr: &Expr) -> &Expr {
    match expr {
        Expr::Cast(it)
            if matches!(it.field.data_type(), DataType::Timestamp(TimeUnit::Microsecond, _)) =>
        {
            uncast(&it.expr)
        }
        _ => expr,
    }
}

fn is_column(expr: &Expr, name: &str) -> bool {
    uncast(expr).try_as_col().is_some_and(|it| it.name == name)
}

fn mentions(expr: &Expr, name: &str) -> bool {
    let is_it = |it: &Expr| matches!(it, Expr::Column(it) | Expr::OuterReferenceColumn(_, it) if it.name == name);
    expr.exists(|it| Ok(is_it(it))).unwrap_or(true)
}

/// The two sides of `a < b` or `a <= b`, whichever way round it is written.
fn ordered(expr: &Expr) -> Option<[&Expr; 2]> {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Lt | Operator::LtEq, right }) => {
            Some([left, right])
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Gt | Operator::GtEq, right }) => {
            Some([right, left])
        }
        _ => None,
    }
}

/// The time and `valid_to`, if `condition` says that the one is before the other or that is NULL.
pub(super) fn before_end<'e>(
    lineage: &Lineage,
    condition: &'e Expr,
) -> Option<(&'e Expr, &'e Expr)> {
    let [time, end] = match condition {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            let ((Expr::IsNull(open), other) | (other, Expr::IsNull(open))) = (&**left, &**right)
            else {
                return None;
            };
            let [time, end] = ordered(other)?;
            return (is_column(end, END) && uncast(end) == uncast(open)).then_some((time, end));
        }
        Expr::Between(Between { expr, negated: false, high, .. }) => [&**expr, &**high],
        _ => ordered(condition)?,
    };
    let [end, open] = super::lineage::coalesced(uncast(end))?;
    let open = lineage
        .0
        .constant(open)
        .ok()?
        .cast_to(&DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())));
    let is_far = matches!(open, Ok(ScalarValue::TimestampMicrosecond(Some(FAR_FUTURE..), _)));
    (is_column(end, END) && is_far).then_some((time, end))
}

/// Whether `valid_to` has no use in the plan but one such test for each history, beside one that
/// the same time is not before `valid_from`.
pub(super) fn is_read_as_of(lineage: &Lineage, plan: &LogicalPlan) -> bool {
    let mut tested = HashSet::new();
    let mentions_end = |expr: &Expr| mentions(expr, END);
    let outcome = plan.apply_with_subqueries(|node| {
        if is_history(node) {
            return Ok(TreeNodeRecursion::Jump);
        }
        let is_condition = matches!(node, LogicalPlan::Join(_) | LogicalPlan::Filter(_));
        node.apply_expressions(|expr| {
            let parts = split_conjunction(expr);
            let is_allowed = |part: &&Expr| {
                let Some((time, end)) = before_end(lineage, part).filter(|_| is_condition) else {
                    return false;
                };
                let relation = |it: &Expr| uncast(it).try_as_col().map(|it| it.relation.clone());
                let has_started = |part: &&Expr| {
                    let sides = match part {
                        Expr::Between(it) if !it.negated => Some([&*it.low, &*it.expr]),
                        _ => ordered(part),
                    };
                    sides.is_some_and(|[start, same]| {
                        is_column(start, START) && relation(start) == relation(end) && same == time
                    })
                };
                !mentions_end(time) && parts.iter().any(has_started) && tested.insert(relation(end))
            };
            let is_fine = parts.iter().filter(|it| mentions_end(it)).all(is_allowed);
            Ok(if is_fine { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Stop })
        })
    });
    outcome.is_ok_and(|it| it != TreeNodeRecursion::Stop)
}

/// For a plan that [`is_read_as_of`]: whether each time meets just one row, and `valid_from` has no
/// other use. Then a change to columns that it does not read shows nowhere.
pub(crate) fn hides_boundaries(plan: &LogicalPlan) -> bool {
    let (mut starts, mut ends, mut is_half_open) = (0, 0, true);
    let includes_equal = |expr: &Expr| {
        let is_it = |it: &Expr| {
            matches!(
                it,
                Expr::Between(_)
                    | Expr::BinaryExpr(BinaryExpr { op: Operator::LtEq | Operator::GtEq, .. })
            )
        };
        expr.exists(|it| Ok(is_it(it))).unwrap_or(true)
    };
    let _ = plan.apply_with_subqueries(|node| {
        if is_history(node) {
            return Ok(TreeNodeRecursion::Jump);
        }
        node.apply_expressions(|expr| {
            for part in split_conjunction(expr) {
                let [has_start, has_end] = [START, END].map(|name| mentions(part, name));
                (starts, ends) = (starts + u32::from(has_start), ends + u32::from(has_end));
                is_half_open &= if includes_equal(part) { !has_end } else { !has_start };
            }
            Ok(TreeNodeRecursion::Continue)
        })
    });
    is_half_open && starts == ends
}

impl Walk<'_> {
    pub(super) fn reach_history(&mut self, plan: &LogicalPlan, demand: Demand) {
        let end = plan.schema().index_of_column_by_name(None, END).filter(|_| self.is_as_of);
        let outcome = match end.and_then(|column| demand.map_of(column).latest) {
            latest @ Some(_) => Ok(TimeMap { earliest: None, latest }),
            None => Err("it is not joined on `t >= valid_from AND (t < valid_to OR valid_to IS NULL)` alone, with the view's time as t".into()),
        };
        self.maps.extend(history_scans(plan).into_iter().map(|scan| (scan, outcome.clone())));
    }
}
