//! Makes a query mean what a client of PostgreSQL expects.

use std::collections::HashSet;
use std::ops::ControlFlow;

use penstock_pgcatalog::{Database, column_name};
use penstock_project::{Name, normalize, relations_read};
use sqlparser::ast::{
    BinaryOperator, CastKind, DataType, Expr, Function, FunctionArg, FunctionArgExpr,
    FunctionArguments, Ident, ObjectNamePart, OrderByKind, Query, SelectItem, SetExpr, Spanned,
    Statement, TimezoneInfo, Value, visit_expressions_mut, visit_relations_mut,
};

/// What follows it in a column's name only keeps that apart from others, which DataFusion needs.
const MARK: char = '\u{1}';

pub(super) fn shown_name(name: &str) -> &str {
    name.split(MARK).next().unwrap_or(name)
}

/// `session` needs no relations.
pub(super) fn adapt(statement: &mut Statement, session: &Database, exists: impl Fn(&Name) -> bool) {
    if session.search_path != ["public"] {
        qualify(statement, &session.search_path, exists);
    }
    if let Statement::Query(query) = statement {
        name_columns(query);
    }
    let _ = visit_expressions_mut(statement, |expr| {
        let replacement = match expr {
            Expr::Function(call) => in_place_of(call, session),
            Expr::BinaryOp { left, op: BinaryOperator::Multiply, right } => {
                scaled(left, right).or_else(|| scaled(right, left))
            }
            _ => None,
        };
        replacement.into_iter().for_each(|it| *expr = it);
        ControlFlow::<()>::Continue(())
    });
}

fn qualify(statement: &mut Statement, path: &[String], exists: impl Fn(&Name) -> bool) {
    // Not those of common table expressions and functions.
    let places = Vec::from_iter(relations_read(statement).iter().map(Spanned::span));
    let _ = visit_relations_mut(statement, |name| {
        if let [ObjectNamePart::Identifier(table)] = &name.0[..]
            && places.contains(&name.span())
        {
            let found = path
                .iter()
                .find(|it| exists(&Name::new(Some(it), &normalize(table))))
                .or(path.first());
            let schema =
                Ident::with_quote_and_span('"', table.span, found.map_or("pg_catalog", |it| it));
            name.0.insert(0, ObjectNamePart::Identifier(schema));
        }
        ControlFlow::<()>::Continue(())
    });
}

fn name_columns(query: &mut Query) {
    let sorted_by: Vec<String> = match query.order_by.as_ref().map(|it| &it.kind) {
        Some(OrderByKind::Expressions(terms)) => terms
            .iter()
            .filter(|it| matches!(it.expr, Expr::Identifier(_)))
            .map(|it| column_name(&it.expr))
            .collect(),
        _ => Vec::new(),
    };
    let mut body = &mut *query.body;
    while let SetExpr::SetOperation { left, .. } = body {
        body = left;
    }
    let SetExpr::Select(select) = body else { return };
    let is_wildcard =
        |it: &SelectItem| matches!(it, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..));
    let (has_wildcard, mut taken) = (select.projection.iter().any(is_wildcard), HashSet::new());
    for (at, item) in select.projection.iter_mut().enumerate() {
        let (expr, name, may_be_named) = match &*item {
            SelectItem::ExprWithAlias { expr, alias } => (expr, normalize(alias), true),
            SelectItem::UnnamedExpr(expr @ (Expr::Identifier(_) | Expr::CompoundIdentifier(_))) => {
                if !has_wildcard && taken.insert(column_name(expr)) {
                    continue;
                }
                (expr, column_name(expr), false)
            }
            SelectItem::UnnamedExpr(expr) => {
                (expr, column_name(expr), sorted_by.contains(&column_name(expr)))
            }
            _ => continue,
        };
        let alias = if may_be_named && taken.insert(name.clone()) {
            name
        } else {
            format!("{name}{MARK}{at}")
        };
        *item =
            SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::with_quote('"', alias) };
    }
}

fn cast(expr: Expr, data_type: DataType) -> Expr {
    Expr::Cast { kind: CastKind::Cast, expr: expr.into(), data_type, format: None }
}

fn text(text: String) -> Expr {
    Expr::value(Value::SingleQuotedString(text))
}

fn string_of(expr: &Expr) -> Option<String> {
    if let Expr::Value(it) = expr { it.value.clone().into_string() } else { None }
}

fn in_place_of(call: &mut Function, session: &Database) -> Option<Expr> {
    if call.name.0.len() == 2
        && call.name.0[0].as_ident().is_some_and(|it| normalize(it) == "pg_catalog")
    {
        call.name.0.remove(0);
    }
    let arguments = match &call.args {
        FunctionArguments::List(list) => &list.args[..],
        _ => &[],
    };
    let plain = |it: &FunctionArg| {
        if let FunctionArg::Unnamed(FunctionArgExpr::Expr(it)) = it {
            Some(it.clone())
        } else {
            None
        }
    };
    let name = call.name.to_string().to_lowercase();
    let kind = match name.as_str() {
        "to_timestamp" => DataType::Timestamp(None, TimezoneInfo::None),
        "to_date" => DataType::Date,
        _ => return session.session_value(&name).filter(|_| arguments.is_empty()).map(text),
    };
    // BI tools write their bounds in this format, which a cast reads too.
    let [value, format] = arguments else { return None };
    let format = string_of(&plain(format)?)?;
    (format.len() >= "YYYY-MM-DD".len() && "YYYY-MM-DD HH24:MI:SS.US".starts_with(&format))
        .then_some(cast(plain(value)?, kind))
}

/// `INTERVAL '15 minutes' * n`, which DataFusion has no operator for.
fn scaled(interval: &Expr, factor: &Expr) -> Option<Expr> {
    let Expr::Interval(interval) = interval else { return None };
    let written = string_of(&interval.value)?;
    let (amount, unit) = written
        .trim()
        .split_once(' ')
        .filter(|it| it.0.parse::<u32>().is_ok() && !it.1.contains(' '))?;
    let binary =
        |left: Expr, op, right: Expr| Expr::BinaryOp { left: left.into(), op, right: right.into() };
    let amount = binary(
        Expr::Nested(factor.clone().into()),
        BinaryOperator::Multiply,
        Expr::value(Value::Number(amount.into(), false)),
    );
    let spelled = binary(
        cast(amount, DataType::Text),
        BinaryOperator::StringConcat,
        text(format!(" {unit}")),
    );
    Some(cast(spelled, DataType::Interval { fields: None, precision: None }))
}
