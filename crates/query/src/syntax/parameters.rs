//! A query's parameters. Each becomes a literal in the syntax tree, so it is typed as a literal
//! is, and text can never turn into SQL.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    Array, Expr, Value, Visit, VisitMut, visit_expressions, visit_expressions_mut,
};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Span;
use penstock_project::{Diagnostic, Site, SqlDialect};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

const LONGEST_TYPE: usize = 20;

/// By the name that follows the `$`.
pub type Parameters = BTreeMap<String, Parameter>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Parameter {
    pub json: Box<RawValue>,
    /// The SQL type to cast it to, or each of its elements. Text that is cast to BYTEA is hexadecimal.
    pub cast: Option<String>,
}

impl From<Box<RawValue>> for Parameter {
    fn from(json: Box<RawValue>) -> Self {
        Parameter { json, cast: None }
    }
}

impl Parameter {
    pub fn new(value: &impl Serialize, cast: Option<&str>) -> Self {
        let json = serde_json::value::to_raw_value(value).expect("a value that JSON can hold");
        Parameter { json, cast: cast.map(String::from) }
    }

    fn to_expr(&self) -> Option<Expr> {
        let value = literal(&self.json, true)?;
        let Some(kind) = self.cast.as_deref() else { return Some(value) };
        // Longer SQL would get past the limits of a statement.
        (kind.len() <= LONGEST_TYPE).then_some(())?;
        let element = |value| match kind {
            "BYTEA" => filled("decode(CAST($1 AS TEXT), 'hex')", value),
            _ => filled(&format!("CAST($1 AS {kind})"), value),
        };
        match value {
            Expr::Array(Array { elem, named }) if !elem.is_empty() => Some(Expr::Array(Array {
                elem: elem.into_iter().map(element).collect::<Option<_>>()?,
                named,
            })),
            Expr::Array(_) => filled(&format!("CAST($1 AS {kind}[])"), value),
            _ => element(value),
        }
    }
}

fn filled(template: &str, value: Expr) -> Option<Expr> {
    let mut expr =
        Parser::new(&SqlDialect).try_with_sql(template).and_then(|mut it| it.parse_expr()).ok()?;
    let _ = visit_expressions_mut(&mut expr, |part| {
        if placeholder(part).is_none() {
            return ControlFlow::Continue(());
        }
        *part = value.clone();
        ControlFlow::Break(())
    });
    Some(expr)
}

fn placeholder(expr: &Expr) -> Option<(&str, Span)> {
    match expr {
        Expr::Value(it) if let Value::Placeholder(name) = &it.value => Some((name, it.span)),
        _ => None,
    }
}

pub fn parameter_names(syntax: &impl Visit) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let _ = visit_expressions(syntax, |expr| {
        names.extend(placeholder(expr).map(|(name, _)| name[1..].to_owned()));
        ControlFlow::<()>::Continue(())
    });
    names
}

pub fn bind(
    statement: &mut impl VisitMut,
    parameters: &Parameters,
    site: &Site,
) -> Result<(), Diagnostic> {
    let mut unused: BTreeSet<&str> = parameters.keys().map(String::as_str).collect();
    let outcome = visit_expressions_mut(statement, |expr| {
        let Some((name, span)) = placeholder(expr) else { return ControlFlow::Continue(()) };
        let site = site.narrow(span);
        let Some(given) = parameters.get(&name[1..]) else {
            let help = "give `params` as an array for $1, $2 and so on, or as an object for $name";
            return ControlFlow::Break(
                site.error(format!("the parameter {name} has no value")).help(help),
            );
        };
        unused.remove(&name[1..]);
        match given.to_expr() {
            Some(literal) => *expr = literal,
            None => {
                let what = "null, true, false, a number, text, or an array of those";
                return ControlFlow::Break(
                    site.error(format!("the parameter {name} must be {what}")),
                );
            }
        }
        ControlFlow::Continue(())
    });
    let unused =
        unused.first().map(|name| Diagnostic::new(format!("the query has no parameter ${name}")));
    outcome.break_value().or(unused).map_or(Ok(()), Err)
}

fn literal(json: &RawValue, may_be_array: bool) -> Option<Expr> {
    let text = json.get();
    Some(Expr::value(match text.as_bytes().first()? {
        b'n' => Value::Null,
        b't' | b'f' => Value::Boolean(text == "true"),
        b'"' => Value::SingleQuotedString(serde_json::from_str(text).ok()?),
        b'[' if may_be_array => {
            let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
            let elem = items.into_iter().map(|item| literal(item, false)).collect::<Option<_>>()?;
            return Some(Expr::Array(Array { elem, named: false }));
        }
        b'[' | b'{' => return None,
        // With its digits as they were written.
        _ => Value::Number(text.into(), false),
    }))
}
