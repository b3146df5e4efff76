//! DataFusion's errors, in users' words and at their place in the SQL.

use std::ops::ControlFlow;
use std::sync::LazyLock;

use datafusion::common::{DataFusionError, SchemaError, Span as PlanSpan};
use datafusion::sql::sqlparser::ast::{Expr, Spanned, Visit, visit_expressions};
use datafusion::sql::sqlparser::tokenizer::{Location, Span};
use penstock_project::{Diagnostic, Site, normalize};
use regex::{Captures, Regex};

pub fn is_out_of_memory(error: &DataFusionError) -> bool {
    matches!(error.find_root(), DataFusionError::ResourcesExhausted(_))
}

/// Not the query's fault.
pub fn is_storage_failure(error: &DataFusionError) -> bool {
    use DataFusionError::{IoError, ObjectStore, ParquetError};
    matches!(error.find_root(), IoError(_) | ObjectStore(_) | ParquetError(_))
}

/// The root cause, with SQL's names for types.
pub fn message(error: &DataFusionError) -> String {
    static TYPES: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\b(Utf8View|Utf8|Int64|Int32|Float64|Float32|Date32|Decimal128|Boolean)\b|Timestamp\([^)]*\)")
            .expect("a valid pattern")
    });
    let text = match error.find_root() {
        DataFusionError::ArrowError(error, _) => error.to_string(),
        root => root.message().into_owned(),
    };
    let text = text.split("\nThis issue was likely").next().unwrap_or_default();
    let sql_name = |found: &Captures| match &found[0] {
        "Utf8View" | "Utf8" => "TEXT",
        "Int64" => "BIGINT",
        "Int32" => "INT",
        "Float64" => "DOUBLE",
        "Float32" => "REAL",
        "Date32" => "DATE",
        "Decimal128" => "DECIMAL",
        "Boolean" => "BOOLEAN",
        _ => "TIMESTAMP",
    };
    TYPES.replace_all(text.trim(), sql_name).into_owned()
}

/// Explains why `syntax`, which stands at `site`, could not be planned.
pub(crate) fn explain(error: &DataFusionError, syntax: &impl Visit, site: &Site) -> Diagnostic {
    let error = error.iter().next().unwrap_or(error);
    let notes = error.diagnostic();
    let span = notes.and_then(|it| it.span.or_else(|| it.notes.iter().find_map(|note| note.span)));
    let site = &span.map_or(site.clone(), |span| site.narrow(sql_span(span)));
    match error.find_root() {
        DataFusionError::SchemaError(schema_error, _) => match &**schema_error {
            SchemaError::FieldNotFound { field, valid_fields } => {
                let same_table = valid_fields
                    .iter()
                    .filter(|it| field.relation.is_none() || it.relation == field.relation);
                let mut tables: Vec<_> =
                    same_table.clone().filter_map(|column| column.relation.as_ref()).collect();
                tables.dedup();
                let within = match (&field.relation, &tables[..]) {
                    (Some(table), _) | (None, &[table]) => format!(" in `{table}`"),
                    _ => String::new(),
                };
                let named = find(syntax, |expr| match expr {
                    Expr::Identifier(name) => normalize(name) == field.name,
                    Expr::CompoundIdentifier(parts) => {
                        parts.last().is_some_and(|it| normalize(it) == field.name)
                    }
                    _ => false,
                });
                let site =
                    named.filter(|_| span.is_none()).map_or(site.clone(), |span| site.narrow(span));
                site.error(format!("unknown column `{}`{within}", field.name))
                    .suggest(&field.name, same_table.map(|column| &column.name))
            }
            SchemaError::AmbiguousReference { field } => site
                .error(format!("more than one table has a column `{}`", field.name))
                .help(format!("put the table's name or alias before it, as in t.{}", field.name)),
            _ => site.error(message(error)),
        },
        _ => explain_by_message(error, syntax, site, span.is_some()),
    }
}

fn explain_by_message(
    error: &DataFusionError,
    syntax: &impl Visit,
    site: &Site,
    is_located: bool,
) -> Diagnostic {
    let text = message(error);
    let is_about = |expr: &Expr| match expr {
        Expr::Function(call) => {
            let name = call.name.to_string().to_lowercase();
            [format!("'{name}("), format!("'{name}'"), format!("{name} takes")]
                .iter()
                .any(|it| text.contains(it))
        }
        Expr::BinaryOp { op, .. } => text.contains(&format!(" {op} ")) && text.contains("Cannot"),
        _ => false,
    };
    let site = find(syntax, is_about)
        .filter(|_| !is_located)
        .map_or(site.clone(), |span| site.narrow(span));
    let given_help =
        error.diagnostic().and_then(|it| it.helps.first()).map(|help| help.message.as_str());
    let is_about_types = ["coerce", "argument types", "common argument type", "requires"]
        .iter()
        .any(|it| text.contains(it));
    let (first_line, rest) = text.split_once('\n').unwrap_or((&text, ""));
    let diagnostic = site.error(first_line.trim_end_matches('.'));
    match given_help {
        Some(help) => diagnostic.help(help),
        None if is_about_types => diagnostic.help("convert a value with CAST(value AS type)"),
        None if !rest.is_empty() => diagnostic.help(rest.trim()),
        None => diagnostic,
    }
}

fn find(syntax: &impl Visit, is_wanted: impl Fn(&Expr) -> bool) -> Option<Span> {
    let visit = |expr: &Expr| match expr {
        Expr::Function(call) if is_wanted(expr) => ControlFlow::Break(call.name.span()),
        _ if is_wanted(expr) => ControlFlow::Break(expr.span()),
        _ => ControlFlow::Continue(()),
    };
    visit_expressions(syntax, visit).break_value()
}

fn sql_span(span: PlanSpan) -> Span {
    Span::new(
        Location::new(span.start.line, span.start.column),
        Location::new(span.end.line, span.end.column),
    )
}
