//! Rewrites that run before and after DataFusion's type coercion. Neither changes an
//! expression's name, and applying one twice changes nothing.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Cast, Expr, ExprSchemable, LogicalPlan, TryCast, cast};
use datafusion::optimizer::{Analyzer, AnalyzerRule};

use crate::functions::{CheckedArithmetic, Conversion};

type Rewrite = fn(Expr, &DFSchema) -> Transformed<Expr>;

pub(crate) fn analyzer_rules() -> Vec<Arc<dyn AnalyzerRule + Send + Sync>> {
    let mut rules = Analyzer::new().rules;
    rules.insert(0, Arc::new(Rule("compare_as_instants", compare_as_instants)));
    rules.push(Arc::new(Rule("exact_operations", exact_operations)));
    rules
}

pub(crate) fn apply(rewrite: Rewrite, expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    expr.transform_up(|expr| Ok(rewrite(expr, schema)))
}

#[derive(Debug)]
struct Rule(&'static str, Rewrite);

impl AnalyzerRule for Rule {
    fn name(&self) -> &str {
        self.0
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|node| {
            let schema = merge_schema(&node.inputs());
            node.map_expressions(|expr| apply(self.1, expr, &schema))?
                .map_data(LogicalPlan::recompute_schema)
        });
        Ok(rewritten?.data)
    }
}

/// Text or a DATE that is compared with a timestamp takes the timestamp's type. Left alone, a
/// DATE would be midnight in UTC, and text would force the column to nanoseconds.
pub(crate) fn compare_as_instants(mut expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    let operands: Vec<&mut Expr> = match &mut expr {
        Expr::BinaryExpr(it) if it.op.swap().is_some() && !it.op.is_numerical_operators() => {
            vec![&mut it.left, &mut it.right]
        }
        Expr::Between(it) => vec![&mut it.expr, &mut it.low, &mut it.high],
        Expr::InList(it) => std::iter::once(&mut *it.expr).chain(&mut it.list).collect(),
        _ => return Transformed::no(expr),
    };
    let types: Vec<Option<DataType>> = operands.iter().map(|it| it.get_type(schema).ok()).collect();
    let instant = types.iter().flatten().find(|it| matches!(it, DataType::Timestamp(_, Some(_))));
    let mut changed = false;
    for (operand, given) in operands.into_iter().zip(&types) {
        if let (Some(instant), Some(given)) = (instant, given)
            && (given.is_string() || *given == DataType::Date32)
        {
            *operand = cast(std::mem::take(operand), instant.clone());
            changed = true;
        }
    }
    Transformed::new_transformed(expr, changed)
}

/// Swaps the casts and operators that can give a wrong value for ones that cannot.
pub(crate) fn exact_operations(expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    let is_integer = |operand: &Expr| operand.get_type(schema).is_ok_and(|it| it.is_integer());
    let replacement = match &expr {
        Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field }) => {
            let lenient = matches!(expr, Expr::TryCast(_));
            value
                .get_type(schema)
                .ok()
                .and_then(|from| Conversion::replacing(value, &from, field.data_type(), lenient))
        }
        Expr::BinaryExpr(it)
            if it.op.is_numerical_operators() && is_integer(&it.left) && is_integer(&it.right) =>
        {
            CheckedArithmetic::replacing(it)
        }
        _ => None,
    };
    replacement.map_or_else(|| Transformed::no(expr), Transformed::yes)
}
