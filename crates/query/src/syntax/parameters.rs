//! A query's parameters. Each becomes a literal in the syntax tree, so it is typed as a literal
//! is, and text can never turn into SQL.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Array, Expr, Statement, Value, visit_expressions_mut};
use penstock_project::{Diagnostic, Site};
use serde_json::value::RawValue;

/// JSON values, by the name that follows the `$`.
pub type Parameters = BTreeMap<String, Box<RawValue>>;

pub fn bind(
    statement: &mut Statement,
    parameters: &Parameters,
    site: &Site,
) -> Result<(), Diagnostic> {
    let mut unused: BTreeSet<&str> = parameters.keys().map(String::as_str).collect();
    let outcome = visit_expressions_mut(statement, |expr| {
        let Expr::Value(value) = expr else { return ControlFlow::Continue(()) };
        let Value::Placeholder(name) = &value.value else { return ControlFlow::Continue(()) };
        let site = site.narrow(value.span);
        let Some(given) = parameters.get(&name[1..]) else {
            let help = "give `params` as an array for $1, $2 and so on, or as an object for $name";
            return ControlFlow::Break(
                site.error(format!("the parameter {name} has no value")).help(help),
            );
        };
        unused.remove(&name[1..]);
        match literal(given, true) {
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
