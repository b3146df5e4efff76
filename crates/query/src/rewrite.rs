//! Rewrites around DataFusion's type coercion, which keep times in their zone and numbers exact.
//! Applying them twice changes nothing.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    BinaryExpr, Cast, Expr, ExprSchemable, LogicalPlan, Operator, TryCast, cast, lit,
};
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;
use datafusion::optimizer::{Analyzer, AnalyzerRule};
use penstock_project::ColumnType;
use penstock_timeline::Zone;

use crate::functions::{CheckedArithmetic, Conversion, Shifting, period_of};
use crate::syntax::literals;
use crate::wall_clock::WallClockFrames;

/// Gives a replacement for one expression, if it needs one. `instant` is the project's TIMESTAMP.
type Rewrite = fn(&Expr, &DFSchema, instant: &DataType) -> Option<Expr>;

#[derive(Debug)]
struct Rule {
    rewrite: Rewrite,
    instant: DataType,
}

/// Type coercion runs between each two.
fn rules(zone: Zone) -> [Rule; 3] {
    let rewrites: [Rewrite; 3] = [choose_types, keep_zone, exact_operations];
    rewrites.map(|rewrite| Rule { rewrite, instant: ColumnType::Timestamp.arrow(zone) })
}

type SharedRule = Arc<dyn AnalyzerRule + Send + Sync>;

pub(crate) fn analyzer_rules(zone: Zone) -> Vec<SharedRule> {
    let [first, second, third] = rules(zone).map(|rule| Arc::new(rule) as SharedRule);
    let after = [second, Arc::new(TypeCoercion::new()), third, Arc::new(WallClockFrames)];
    [first].into_iter().chain(Analyzer::new().rules).chain(after).collect()
}

/// The same for an expression outside a plan.
pub(crate) fn analyze(
    expr: Expr,
    schema: &DFSchema,
    zone: Zone,
    coerce: impl Fn(Expr) -> Result<Expr>,
) -> Result<Expr> {
    let [first, second, third] = rules(zone);
    let expr = coerce(first.apply(expr, schema)?.data)?;
    let expr = coerce(second.apply(expr, schema)?.data)?;
    Ok(third.apply(expr, schema)?.data)
}

impl Rule {
    fn apply(&self, expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
        expr.transform_up(|expr| {
            Ok((self.rewrite)(&expr, schema, &self.instant)
                .map_or(Transformed::no(expr), Transformed::yes))
        })
    }
}

impl AnalyzerRule for Rule {
    fn name(&self) -> &str {
        "penstock_types"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|node| {
            let (schema, names) = (merge_schema(&node.inputs()), NamePreserver::new(&node));
            let keeping_name = |expr: Expr| {
                let name = names.save(&expr);
                Ok(self.apply(expr, &schema)?.update_data(|expr| name.restore(expr)))
            };
            let node = node.map_expressions(|expr| match expr {
                Expr::GroupingSet(_) => expr.map_children(keeping_name),
                _ => keeping_name(expr),
            });
            node?.map_data(LogicalPlan::recompute_schema)
        });
        Ok(rewritten?.data)
    }
}

/// Steers coercion where its own choice would lose something.
fn choose_types(expr: &Expr, schema: &DFSchema, instant: &DataType) -> Option<Expr> {
    let type_of = |expr: &Expr| expr.get_type(schema).ok();
    let as_instant = |expr: &Expr| cast(expr.clone(), instant.clone());
    match expr {
        // These would read or write the wall clock in UTC.
        Expr::ScalarFunction(call) => match (call.name(), &call.args[..]) {
            ("to_timestamp" | "from_unixtime", [seconds]) if type_of(seconds)?.is_numeric() => {
                Some(as_instant(seconds))
            }
            ("to_unixtime", [time])
                if type_of(time).is_some_and(|it| it.is_string() || it == DataType::Date32) =>
            {
                Some(call.func.call(vec![as_instant(time)]))
            }
            _ => None,
        },
        // A DATE would drop the hours.
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: op @ (Operator::Plus | Operator::Minus),
            right,
        }) => {
            let has_hours =
                period_of(right.as_literal()?)?.micros != 0 && type_of(left)? == DataType::Date32;
            has_hours.then(|| {
                Expr::BinaryExpr(BinaryExpr::new(as_instant(left).into(), *op, right.clone()))
            })
        }
        Expr::BinaryExpr(it) if it.op.swap().is_some() && !it.op.is_numerical_operators() => {
            compare_exactly(expr, schema)
        }
        Expr::Between(_) | Expr::InList(_) => compare_exactly(expr, schema),
        _ => None,
    }
}

/// Text beside a timestamp would force it to nanoseconds, and `19.99` beside a DECIMAL would make
/// both doubles.
fn compare_exactly(comparison: &Expr, schema: &DFSchema) -> Option<Expr> {
    let mut types = Vec::new();
    let _ = comparison.apply_children(|operand| {
        types.extend(operand.get_type(schema).ok());
        Ok(TreeNodeRecursion::Continue)
    });
    let instant = types.iter().find(|it| matches!(it, DataType::Timestamp(_, Some(_))));
    let has_decimal = types.iter().any(DataType::is_decimal);
    let exact = |operand: &Expr| match operand.as_literal() {
        Some(ScalarValue::Float64(Some(number))) if has_decimal => {
            let (precision, scale) = literals::decimal_size(&number.to_string())?;
            Some(cast(lit(number.to_string()), DataType::Decimal128(precision, scale as i8)))
        }
        _ => operand
            .get_type(schema)
            .ok()?
            .is_string()
            .then_some(cast(operand.clone(), instant?.clone())),
    };
    (instant.is_some() || has_decimal).then_some(())?;
    let changed = comparison
        .clone()
        .map_children(|it| Ok(exact(&it).map_or(Transformed::no(it), Transformed::yes)))
        .ok()?;
    changed.transformed.then_some(changed.data)
}

/// Where a DATE meets a timestamp, coercion takes the zone from both. They become instants instead.
fn keep_zone(expr: &Expr, _: &DFSchema, instant: &DataType) -> Option<Expr> {
    match expr {
        Expr::Cast(Cast { expr, field })
            if matches!(field.data_type(), DataType::Timestamp(_, None)) =>
        {
            Some(cast(*expr.clone(), instant.clone()))
        }
        _ => None,
    }
}

/// Swaps the casts and operators that can give a wrong value for ones that cannot.
fn exact_operations(expr: &Expr, schema: &DFSchema, _: &DataType) -> Option<Expr> {
    match expr {
        Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field }) => {
            let lenient = matches!(expr, Expr::TryCast(_));
            Conversion::replacing(value, &value.get_type(schema).ok()?, field.data_type(), lenient)
        }
        Expr::BinaryExpr(it) if it.op.is_numerical_operators() => {
            match [it.left.get_type(schema).ok()?, it.right.get_type(schema).ok()?] {
                [left, right] if left.is_integer() && right.is_integer() => {
                    CheckedArithmetic::replacing(it)
                }
                [left, right] => Shifting::replacing(it, [&left, &right]),
            }
        }
        _ => None,
    }
}
