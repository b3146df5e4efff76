//! `->`, `->>`, `#>` and `#>>`, and what a cast or a comparison makes of `->`.

use arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{Cast, Expr, TryCast};
use datafusion::sql::sqlparser::ast::BinaryOperator;

use super::{Reader, Reading};

#[derive(Debug)]
pub struct Operators;

impl ExprPlanner for Operators {
    fn plan_binary_op(
        &self,
        expr: RawBinaryExpr,
        _: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        let reading = match expr.op {
            BinaryOperator::Arrow | BinaryOperator::HashArrow => Reading::Value,
            BinaryOperator::LongArrow | BinaryOperator::HashLongArrow => Reading::Text,
            _ => return Ok(PlannerResult::Original(expr)),
        };
        let name = format!("{} {} {}", label(&expr.left), expr.op, label(&expr.right));
        Ok(PlannerResult::Planned(reading.function().call(vec![expr.left, expr.right]).alias(name)))
    }
}

/// An operand, as it stands in the name of a result column.
fn label(operand: &Expr) -> String {
    match operand {
        Expr::Column(column) => column.name.clone(),
        Expr::Alias(alias) => alias.name.clone(),
        Expr::Cast(cast) => label(&cast.expr),
        Expr::Literal(value, _) if value.data_type().is_string() => format!("'{value}'"),
        Expr::Literal(value, _) => value.to_string(),
        other => other.to_string(),
    }
}

impl FunctionRewrite for Operators {
    fn name(&self) -> &str {
        "json_operators"
    }

    fn rewrite(&self, expr: Expr, _: &DFSchema, _: &ConfigOptions) -> Result<Transformed<Expr>> {
        let reading = match &expr {
            Expr::Cast(Cast { field, .. }) | Expr::TryCast(TryCast { field, .. }) => {
                match field.data_type() {
                    // The type of `JSON`. `TEXT` is `Utf8View`.
                    DataType::Utf8 => return Ok(Transformed::no(expr)),
                    DataType::Boolean => Reading::Boolean,
                    kind if kind.is_integer() => Reading::Integer,
                    kind if kind.is_numeric() => Reading::Float,
                    _ => Reading::Text,
                }
            }
            Expr::BinaryExpr(_) | Expr::InList(_) | Expr::Like(_) | Expr::Between(_) => {
                Reading::Text
            }
            _ => return Ok(Transformed::no(expr)),
        };
        expr.map_children(|operand| {
            Ok(match arguments_of_arrow(&operand) {
                Some(arguments) => Transformed::yes(reading.function().call(arguments.to_vec())),
                None => Transformed::no(operand),
            })
        })
    }
}

fn arguments_of_arrow(expr: &Expr) -> Option<&[Expr]> {
    match expr {
        Expr::Alias(alias) => arguments_of_arrow(&alias.expr),
        Expr::ScalarFunction(call) => {
            let reader = call.func.inner().downcast_ref::<Reader>()?;
            (reader.reading == Reading::Value).then_some(&call.args)
        }
        _ => None,
    }
}
