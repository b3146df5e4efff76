//! Keeps a user's expressions from the rows that a role's filter leaves out. If both were tested
//! together, an error such as a failed cast would tell of those rows.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{
    BinaryExpr, Expr, FetchType, Limit, LogicalPlan, LogicalPlanBuilder, Operator,
};

/// No filter moves past a LIMIT, and no table has this many rows.
const MARK: usize = (1 << 62) + 1;

pub fn around(rows: LogicalPlanBuilder) -> Result<LogicalPlanBuilder> {
    rows.limit(0, Some(MARK))
}

pub fn is_fence(limit: &Limit) -> bool {
    matches!(limit.get_fetch_type(), Ok(FetchType::Literal(Some(MARK))))
}

/// It cannot fail, whatever the row.
fn is_harmless(condition: &Expr) -> bool {
    use Operator::{And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
    match condition {
        Expr::Column(_) | Expr::Literal(..) => true,
        Expr::IsNull(it) | Expr::IsNotNull(it) | Expr::Not(it) => is_harmless(it),
        Expr::InList(it) => is_harmless(&it.expr) && it.list.iter().all(is_harmless),
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: And | Or | Eq | NotEq | Lt | LtEq | Gt | GtEq,
            right,
        }) => is_harmless(left) && is_harmless(right),
        _ => false,
    }
}

/// Copies the harmless conditions of an optimised plan behind each fence, where they prune scans.
pub(crate) fn let_through(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    plan.transform_up_with_subqueries(|node| {
        if let LogicalPlan::Filter(filter) = &node
            && let LogicalPlan::Limit(limit) = &*filter.input
            && is_fence(limit)
            && let Some(harmless) = conjunction(
                split_conjunction(&filter.predicate)
                    .into_iter()
                    .filter(|it| is_harmless(it))
                    .cloned(),
            )
        {
            let behind = LogicalPlanBuilder::from(Arc::clone(&limit.input)).filter(harmless)?;
            return around(behind)?.filter(filter.predicate.clone())?.build().map(Transformed::yes);
        }
        Ok(Transformed::no(node))
    })
}
