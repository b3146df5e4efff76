//! The value of an expression for one row.

use std::cell::Cell;
use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use penstock_project::normalize;
use regex::Regex;
use sqlparser::ast::{
    self, AccessExpr, BinaryOperator, DuplicateTreatment, Expr, Function, FunctionArg,
    FunctionArgExpr, FunctionArgumentClause, FunctionArguments, Ident, Subscript, TrimWhereField,
    UnaryOperator,
};

use crate::value::{Column, Row, Value, position};
use crate::{Run, last_part};

pub const AGGREGATES: [&str; 8] =
    ["count", "sum", "min", "max", "bool_and", "bool_or", "array_agg", "string_agg"];
pub const SET_FUNCTIONS: [&str; 4] =
    ["unnest", "generate_series", "generate_subscripts", "_pg_expandarray"];

#[derive(Clone, Copy, Default)]
pub struct Scope<'a> {
    pub columns: &'a [Column],
    pub row: &'a [Value],
    pub outer: Option<&'a Scope<'a>>,
    /// What aggregates go over.
    pub group: &'a [Row],
    pub row_number: usize,
    /// Which element the functions that give sets are to give, and the most that any has.
    pub element: Option<(usize, &'a Cell<usize>)>,
}

impl Scope<'_> {
    fn column(&self, name: &[Ident]) -> Option<Value> {
        match position(self.columns, name) {
            Some(at) => Some(self.row.get(at).cloned().unwrap_or_default()),
            None => self.outer?.column(name),
        }
    }
}

pub fn expressions(arguments: &[FunctionArg]) -> impl Iterator<Item = &Expr> {
    arguments.iter().filter_map(|it| match it {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(it)) => Some(it),
        _ => None,
    })
}

/// Three-valued OR, or with `decisive` false, AND.
fn either(
    truths: impl Iterator<Item = Result<Option<bool>>>,
    decisive: bool,
) -> Result<Option<bool>> {
    let mut outcome = Some(!decisive);
    for truth in truths {
        match truth? {
            Some(it) if it == decisive => return Ok(Some(decisive)),
            known => outcome = known.and(outcome),
        }
    }
    Ok(outcome)
}

fn like_as_regex(pattern: &str, escape: Option<char>) -> String {
    let (mut regex, mut letters) = (String::from("(?s)^"), pattern.chars());
    while let Some(letter) = letters.next() {
        regex += &match letter {
            _ if Some(letter) == escape => regex::escape(&String::from_iter(letters.next())),
            '%' => ".*".into(),
            '_' => ".".into(),
            _ => regex::escape(&letter.to_string()),
        };
    }
    regex + "$"
}

impl Run<'_> {
    pub fn holds(&self, condition: &Expr, scope: &Scope) -> Result<bool> {
        Ok(self.is_sample || self.eval(condition, scope)?.truth() == Some(true))
    }

    pub fn eval_all<'e>(
        &self,
        all: impl IntoIterator<Item = &'e Expr>,
        scope: &Scope,
    ) -> Result<Row> {
        all.into_iter().map(|it| self.eval(it, scope)).collect()
    }

    pub fn eval(&self, expr: &Expr, scope: &Scope) -> Result<Value> {
        let value = self.nested(|| self.compute(expr, scope))?;
        self.spend(value.weight())?;
        Ok(value)
    }

    fn compute(&self, expr: &Expr, scope: &Scope) -> Result<Value> {
        let eval = |it: &Expr| self.eval(it, scope);
        let first_column = |query| anyhow::Ok(self.query(query, Some(scope))?.first_column());
        let among = |value: Value, all: &[Value], negated: bool| {
            Ok(self
                .quantified(&value, &BinaryOperator::Eq, all, true)?
                .map(|it| it != negated)
                .into())
        };
        Ok(match expr {
            Expr::Identifier(name) => {
                let column = scope.column(std::slice::from_ref(name));
                column.unwrap_or_else(|| self.database.session_value(&normalize(name)).into())
            }
            Expr::CompoundIdentifier(name) => scope.column(name).into(),
            Expr::Value(it) => self.literal(&it.value)?,
            Expr::Nested(it) | Expr::Collate { expr: it, .. } => eval(it)?,
            Expr::Cast { expr, data_type, .. } => {
                self.database.cast(eval(expr)?, &data_type.to_string().to_lowercase())?
            }
            Expr::IsNull(it) => eval(it)?.is_null().into(),
            Expr::IsNotNull(it) => (!eval(it)?.is_null()).into(),
            Expr::IsTrue(it) => (eval(it)?.truth() == Some(true)).into(),
            Expr::IsNotTrue(it) => (eval(it)?.truth() != Some(true)).into(),
            Expr::IsFalse(it) => (eval(it)?.truth() == Some(false)).into(),
            Expr::IsNotFalse(it) => (eval(it)?.truth() != Some(false)).into(),
            Expr::IsDistinctFrom(one, other) => (eval(one)?.key() != eval(other)?.key()).into(),
            Expr::IsNotDistinctFrom(one, other) => (eval(one)?.key() == eval(other)?.key()).into(),
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => {
                eval(expr)?.truth().map(|it| !it).into()
            }
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => {
                eval(expr)?.int().and_then(i64::checked_neg).into()
            }
            Expr::BinaryOp { left, op: op @ (BinaryOperator::And | BinaryOperator::Or), right } => {
                let truth = either(
                    [left, right].into_iter().map(|it| Ok(eval(it)?.truth())),
                    *op == BinaryOperator::Or,
                )?;
                truth.or(self.is_sample.then_some(true)).into()
            }
            Expr::BinaryOp { left, op, right } => self.operate(&eval(left)?, op, &eval(right)?)?,
            Expr::Between { expr, negated, low, high } => {
                let (value, ends) =
                    (eval(expr)?, [(BinaryOperator::GtEq, low), (BinaryOperator::LtEq, high)]);
                let tests =
                    ends.iter().map(|(op, end)| Ok(self.operate(&value, op, &eval(end)?)?.truth()));
                either(tests, false)?.map(|it| it != *negated).into()
            }
            Expr::InList { expr, list, negated } => {
                return among(eval(expr)?, &self.eval_all(list, scope)?, *negated);
            }
            Expr::InSubquery { expr, subquery, negated } => {
                return among(eval(expr)?, &first_column(subquery)?, *negated);
            }
            Expr::AnyOp { left, compare_op, right, .. }
            | Expr::AllOp { left, compare_op, right } => {
                let all = match &**right {
                    Expr::Subquery(query) => Some(first_column(query)?.into()),
                    other => eval(other)?.elements().map(|it| it.1),
                };
                let (value, is_any) = (eval(left)?, matches!(expr, Expr::AnyOp { .. }));
                all.map(|all| self.quantified(&value, compare_op, &all, is_any))
                    .transpose()?
                    .flatten()
                    .into()
            }
            Expr::Like { negated, expr: text, pattern, escape_char, .. }
            | Expr::ILike { negated, expr: text, pattern, escape_char, .. } => {
                let escape = escape_char.as_deref().map(eval).transpose()?.and_then(|it| it.text());
                let escape = escape.map_or(Some('\\'), |it| it.chars().next());
                let regex = eval(pattern)?.text().map(|it| like_as_regex(&it, escape));
                self.matches(&eval(text)?, regex, matches!(expr, Expr::ILike { .. }), *negated)?
            }
            Expr::Case { operand, conditions, else_result, .. } => {
                let operand = operand.as_deref().map(eval).transpose()?;
                if self.is_sample {
                    let results =
                        conditions.iter().map(|it| &it.result).chain(else_result.as_deref());
                    return Ok(results
                        .filter_map(|it| eval(it).ok())
                        .find(|it| !it.is_null())
                        .into());
                }
                for case in conditions {
                    let test = eval(&case.condition)?;
                    if operand.as_ref().map_or(test.truth(), |it| Some(it.compare(&test)?.is_eq()))
                        == Some(true)
                    {
                        return eval(&case.result);
                    }
                }
                else_result.as_deref().map(eval).transpose()?.into()
            }
            Expr::Exists { subquery, negated } => {
                (self.query(subquery, Some(scope))?.rows.is_empty() == *negated).into()
            }
            Expr::Subquery(query) => first_column(query)?.into_iter().next().into(),
            Expr::Array(it) => self.eval_all(&it.elem, scope)?.into(),
            Expr::CompoundFieldAccess { root, access_chain } => {
                access_chain.iter().try_fold(eval(root)?, |value, access| {
                    let index = match access {
                        AccessExpr::Subscript(Subscript::Index { index }) => eval(index)?.int(),
                        // The only records are those of `_pg_expandarray`.
                        AccessExpr::Dot(Expr::Identifier(field)) => {
                            Some(if normalize(field) == "x" { 1 } else { 2 })
                        }
                        _ => bail!("`{access}` is not supported in a query of the catalog"),
                    };
                    let element = || {
                        let (first, all) = value.elements()?;
                        all.get(usize::try_from(index?.checked_sub(first)?).ok()?).cloned()
                    };
                    Ok(element().into())
                })?
            }
            Expr::Trim { expr, trim_where, trim_what, .. } => {
                let cut = trim_what
                    .as_deref()
                    .map(eval)
                    .transpose()?
                    .and_then(|it| it.text())
                    .unwrap_or(" ".into());
                let trim = |text: &str| match trim_where {
                    Some(TrimWhereField::Leading) => {
                        text.trim_start_matches(|it| cut.contains(it)).to_owned()
                    }
                    Some(TrimWhereField::Trailing) => {
                        text.trim_end_matches(|it| cut.contains(it)).to_owned()
                    }
                    _ => text.trim_matches(|it| cut.contains(it)).to_owned(),
                };
                eval(expr)?.text().map(|it| trim(&it)).into()
            }
            Expr::Substring { expr, substring_from, substring_for, .. } => {
                let number = |it: &Option<Box<Expr>>| {
                    anyhow::Ok(it.as_deref().map(eval).transpose()?.and_then(|it| it.int()))
                };
                let start = number(substring_from)?.unwrap_or(1);
                let kept = start..start.saturating_add(number(substring_for)?.unwrap_or(i64::MAX));
                let part = |text: &str| {
                    String::from_iter(
                        (1..).zip(text.chars()).filter(|it| kept.contains(&it.0)).map(|it| it.1),
                    )
                };
                eval(expr)?.text().map(|it| part(&it)).into()
            }
            Expr::Function(call) => self.function(call, scope)?,
            _ => bail!("this kind of expression is not supported in a query of the catalog"),
        })
    }

    fn literal(&self, literal: &ast::Value) -> Result<Value> {
        Ok(match literal {
            ast::Value::Null => Value::Null,
            ast::Value::Boolean(it) => (*it).into(),
            ast::Value::Number(digits, _) => {
                digits.parse::<i64>().map_or(digits.into(), Value::Int)
            }
            ast::Value::Placeholder(_) if self.is_sample => Value::Null,
            ast::Value::Placeholder(name) => {
                let given = name[1..]
                    .parse::<usize>()
                    .ok()
                    .and_then(|it| self.parameters.get(it.checked_sub(1)?));
                given.with_context(|| format!("no value is given for {name}"))?.as_ref().into()
            }
            other => other.clone().into_string().into(),
        })
    }

    fn quantified(
        &self,
        value: &Value,
        op: &BinaryOperator,
        all: &[Value],
        is_any: bool,
    ) -> Result<Option<bool>> {
        either(all.iter().map(|it| Ok(self.operate(value, op, it)?.truth())), is_any)
    }

    fn operate(&self, left: &Value, op: &BinaryOperator, right: &Value) -> Result<Value> {
        use BinaryOperator::*;
        let order = |test: fn(std::cmp::Ordering) -> bool| {
            left.compare(right).map(test).or(self.is_sample.then_some(true)).into()
        };
        let number = |work: fn(i64, i64) -> Option<i64>| {
            left.int().zip(right.int()).and_then(|it| work(it.0, it.1)).into()
        };
        self.spend(1)?;
        Ok(match op {
            Eq => order(|it| it.is_eq()),
            NotEq => order(|it| it.is_ne()),
            Lt => order(|it| it.is_lt()),
            LtEq => order(|it| it.is_le()),
            Gt => order(|it| it.is_gt()),
            GtEq => order(|it| it.is_ge()),
            Plus => number(i64::checked_add),
            Minus => number(i64::checked_sub),
            Multiply => number(i64::checked_mul),
            Divide => number(i64::checked_div),
            Modulo => number(i64::checked_rem),
            BitwiseAnd => number(|one, other| Some(one & other)),
            PGBitwiseShiftRight => number(|one, other| one.checked_shr(other.try_into().ok()?)),
            StringConcat if [left, right].iter().any(|it| matches!(it, Value::Array(..))) => {
                let parts = [left, right].into_iter().filter(|it| !it.is_null());
                Vec::from_iter(
                    parts.flat_map(|it| it.elements().map_or(vec![it.clone()], |it| it.1.to_vec())),
                )
                .into()
            }
            StringConcat => {
                left.text().zip(right.text()).map(|(one, other)| format!("{one}{other}")).into()
            }
            _ => {
                let symbol = match op {
                    PGCustomBinaryOperator(parts) => parts.last().cloned().unwrap_or_default(),
                    other => other.to_string(),
                };
                let (pattern, is_negated) = (right.text(), symbol.starts_with('!'));
                let regex = match symbol.trim_matches(['!', '*']) {
                    "=" => return self.operate(left, if is_negated { &NotEq } else { &Eq }, right),
                    "~" => pattern.map(|it| it.to_string()),
                    "~~" => pattern.map(|it| like_as_regex(&it, Some('\\'))),
                    _ => bail!("the operator {symbol} is not supported in a query of the catalog"),
                };
                self.matches(left, regex, symbol.ends_with('*'), is_negated)?
            }
        })
    }

    fn matches(
        &self,
        text: &Value,
        regex: Option<String>,
        ignores_case: bool,
        is_negated: bool,
    ) -> Result<Value> {
        /// What a compiled pattern is charged.
        const PATTERN: usize = 100_000;
        let Some((text, regex)) = text.text().zip(regex) else { return Ok(Value::Null) };
        let (regex, mut known) = (
            format!("{}{regex}", if ignores_case { "(?i)" } else { "" }),
            self.patterns.borrow_mut(),
        );
        if !known.contains_key(&regex) {
            self.spend(PATTERN)?;
            let compiled: Regex = regex::RegexBuilder::new(&regex).size_limit(1 << 20).build()?;
            known.insert(regex.clone(), compiled);
        }
        Ok((known[&regex].is_match(&text) != is_negated).into())
    }

    /// The rows of a function that gives a set.
    pub fn set(&self, function: &str, arguments: &[Value]) -> Result<Vec<Value>> {
        let (first, all) = arguments.first().and_then(Value::elements).unwrap_or_default();
        Ok(match (function, arguments) {
            ("unnest", _) => all.to_vec(),
            ("generate_subscripts", _) => (first..).take(all.len()).map(Value::Int).collect(),
            ("_pg_expandarray", _) => {
                all.iter().zip(1..).map(|(it, n)| vec![it.clone(), Value::Int(n)].into()).collect()
            }
            ("generate_series", [start, end]) => {
                let (start, end) = start.int().zip(end.int()).unwrap_or((1, 0));
                self.spend(
                    usize::try_from(end.saturating_sub(start)).unwrap_or(0).saturating_mul(4),
                )?;
                (start..=end).map(Value::Int).collect()
            }
            ("pg_get_keywords" | "pg_options_to_table" | "aclexplode", _) => Vec::new(),
            _ => bail!("the function {function} is not supported in a query of the catalog"),
        })
    }

    fn function(&self, call: &Function, scope: &Scope) -> Result<Value> {
        let name = last_part(&call.name);
        let list = match &call.args {
            FunctionArguments::Subquery(query) => {
                return Ok(self.query(query, Some(scope))?.first_column().into());
            }
            FunctionArguments::List(list) => list,
            FunctionArguments::None => return self.database.call(&name, &[]),
        };
        if call.over.is_some() {
            ensure!(
                name == "row_number",
                "the window function {name} is not supported in a query of the catalog"
            );
            return Ok(scope.row_number.into());
        }
        if !AGGREGATES.contains(&name.as_str()) {
            let arguments = self.eval_all(expressions(&list.args), scope)?;
            let Some((at, most)) = scope.element.filter(|_| SET_FUNCTIONS.contains(&name.as_str()))
            else {
                return self.database.call(&name, &arguments);
            };
            let set = self.set(&name, &arguments)?;
            most.update(|it| it.max(set.len()));
            return Ok(set.get(at).cloned().into());
        }
        let order = list.clauses.iter().find_map(|it| match it {
            FunctionArgumentClause::OrderBy(order) => Some(&order[..]),
            _ => None,
        });
        let (order, mut inputs, mut seen) = (order.unwrap_or_default(), Vec::new(), HashSet::new());
        for row in scope.group {
            let scope = &Scope { row, group: &[], ..*scope };
            if call.filter.as_deref().map_or(Ok(true), |it| self.holds(it, scope))? {
                let arguments = self.eval_all(expressions(&list.args), scope)?;
                if list.duplicate_treatment != Some(DuplicateTreatment::Distinct)
                    || seen.insert(arguments.first().map(Value::key))
                {
                    inputs
                        .push((self.eval_all(order.iter().map(|it| &it.expr), scope)?, arguments));
                }
            }
        }
        crate::select::sort(&mut inputs, order);
        Ok(aggregate(&name, inputs.into_iter().map(|it| it.1).collect()))
    }
}

/// `inputs` are each row's arguments.
fn aggregate(function: &str, inputs: Vec<Row>) -> Value {
    let all = inputs.iter().map(|it| it.first().cloned().unwrap_or(Value::Bool(true)));
    let known = all.clone().filter(|it| !it.is_null());
    match function {
        "count" => known.count().into(),
        "sum" => known.filter_map(|it| it.int()).reduce(i64::saturating_add).into(),
        "min" | "bool_and" => known.min_by_key(Value::sort_key).into(),
        "max" | "bool_or" => known.max_by_key(Value::sort_key).into(),
        "array_agg" => (!inputs.is_empty()).then(|| Vec::from_iter(all)).into(),
        _ => {
            let between = inputs.first().and_then(|it| it.get(1)?.text()).unwrap_or_default();
            let texts = Vec::from_iter(known.filter_map(|it| it.text()));
            (!texts.is_empty()).then(|| texts.join(&between)).into()
        }
    }
}
