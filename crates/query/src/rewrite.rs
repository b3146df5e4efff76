//! Rewrites that run before and after DataFusion's type coercion. Applying one twice changes
//! nothing.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Cast, Expr, ExprSchemable, LogicalPlan, TryCast, cast, lit};
use datafusion::optimizer::{Analyzer, AnalyzerRule};

use crate::functions::{CheckedArithmetic, Conversion, Shifting};
use crate::literals;

type Rewrite = fn(Expr, &DFSchema) -> Transformed<Expr>;

pub(crate) fn analyzer_rules() -> Vec<Arc<dyn AnalyzerRule + Send + Sync>> {
    let mut rules = Analyzer::new().rules;
    rules.insert(0, Arc::new(Rule("compare_exactly", compare_exactly)));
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
            let names = NamePreserver::new(&node);
            node.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(apply(self.1, expr, &schema)?.update_data(|expr| name.restore(expr)))
            })?
            .map_data(LogicalPlan::recompute_schema)
        });
        Ok(rewritten?.data)
    }
}

/// Gives a comparison's operands the type that loses nothing. Left alone, a DATE beside a timestamp
/// would be midnight in UTC, text would force it to nanoseconds, and `19.99` beside a DECIMAL would
/// make both doubles.
pub(crate) fn compare_exactly(mut expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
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
    let has_decimal = types.iter().flatten().any(DataType::is_decimal);
    let mut changed = false;
    for (operand, given) in operands.into_iter().zip(&types) {
        let exact = match (&*operand, given) {
            (Expr::Literal(ScalarValue::Float64(Some(number)), _), _) if has_decimal => {
                let digits = number.to_string();
                literals::decimal_size(&digits).map(|(precision, scale)| {
                    cast(lit(digits), DataType::Decimal128(precision, scale as i8))
                })
            }
            (_, Some(given)) if given.is_string() || *given == DataType::Date32 => {
                instant.map(|instant| cast(operand.clone(), instant.clone()))
            }
            _ => None,
        };
        if let Some(exact) = exact {
            (*operand, changed) = (exact, true);
        }
    }
    Transformed::new_transformed(expr, changed)
}

/// Swaps the casts and operators that can give a wrong value for ones that cannot.
pub(crate) fn exact_operations(expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    let replacement = match &expr {
        Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field }) => {
            let lenient = matches!(expr, Expr::TryCast(_));
            value
                .get_type(schema)
                .ok()
                .and_then(|from| Conversion::replacing(value, &from, field.data_type(), lenient))
        }
        Expr::BinaryExpr(it) if it.op.is_numerical_operators() => {
            match [&it.left, &it.right].map(|it| it.get_type(schema)) {
                [Ok(left), Ok(right)] if left.is_integer() && right.is_integer() => {
                    CheckedArithmetic::replacing(it)
                }
                [Ok(left), Ok(right)] => Shifting::replacing(it, [&left, &right]),
                _ => None,
            }
        }
        _ => None,
    };
    replacement.map_or_else(|| Transformed::no(expr), Transformed::yes)
}
