//! Parses a statement, and changes it before DataFusion plans it.

pub(crate) mod literals;
pub(crate) mod parameters;
mod using;
pub(crate) mod wildcards;

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{
    Expr, LimitClause, Query, Select, SelectItem, Spanned, Statement, TableFactor, Value, Visit,
    VisitMut, Visitor, VisitorMut, visit_expressions,
};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use penstock_project::{Diagnostic, Site, SourceFile, SqlDialect};

/// A chain of operators is a tree as deep as it is long, which the parser's own limit misses.
const MAX_WORDS_AND_OPERATORS: usize = 10_000;
/// Planning cannot be interrupted, and takes seconds at this depth.
const MAX_DEPTH: usize = 1000;

pub fn parse(file: &Arc<SourceFile>) -> Result<Vec<Statement>, Diagnostic> {
    use Token::{Comma, LParen, Number, RParen, SingleQuotedString, Whitespace};
    let tokens = Tokenizer::new(&SqlDialect, &file.text).tokenize_with_location();
    let mut tokens = tokens.map_err(|error| Diagnostic::syntax(file, error.into()))?;
    let unnumbered =
        tokens.iter_mut().filter(|it| matches!(&it.token, Token::Placeholder(name) if name == "?"));
    unnumbered
        .zip(1..)
        .for_each(|(it, number)| it.token = Token::Placeholder(format!("${number}")));
    for statement in tokens.split(|it| it.token == Token::SemiColon) {
        let is_flat = |token: &Token| {
            matches!(
                token,
                Whitespace(_) | Comma | LParen | RParen | Number(..) | SingleQuotedString(_)
            )
        };
        if statement.iter().filter(|it| !is_flat(&it.token)).count() > MAX_WORDS_AND_OPERATORS {
            let message =
                format!("the statement has over {MAX_WORDS_AND_OPERATORS} words and operators");
            return Err(Diagnostic::new(message).help("the values of an IN list do not count"));
        }
    }
    let mut parser = Parser::new(&SqlDialect).with_tokens_with_locations(tokens);
    let statements = parser.parse_statements().map_err(|error| Diagnostic::syntax(file, error))?;
    match Visit::visit(&statements, &mut Depth(0)) {
        ControlFlow::Break(()) => {
            Err(Diagnostic::new(format!("an expression is over {MAX_DEPTH} operators deep"))
                .help("write a long chain of OR as an IN list"))
        }
        ControlFlow::Continue(()) => Ok(statements),
    }
}

struct Depth(usize);

impl Visitor for Depth {
    type Break = ();

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.0 += 1;
        if self.0 > MAX_DEPTH { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.0 -= 1;
        ControlFlow::Continue(())
    }
}

/// Rewrites or refuses what DataFusion would accept and then get wrong.
pub(crate) fn repair(statement: &mut Statement, site: &Site) -> Result<(), Diagnostic> {
    literals::keep_digits(statement);
    VisitMut::visit(statement, &mut Repairer(site)).break_value().map_or(Ok(()), Err)
}

struct Repairer<'a>(&'a Site);

impl VisitorMut for Repairer<'_> {
    type Break = Diagnostic;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Diagnostic> {
        // The standard's spelling of LIMIT.
        if let Some(fetch) = query.fetch.take_if(|it| !it.with_ties && !it.percent) {
            let offset = match query.limit_clause.take() {
                Some(LimitClause::LimitOffset { limit: None, offset, .. }) => offset,
                Some(_) => return ControlFlow::Break(self.0.error("give either LIMIT or FETCH")),
                None => None,
            };
            let limit = fetch.quantity.or(Some(Expr::value(Value::Number("1".into(), false))));
            query.limit_clause =
                Some(LimitClause::LimitOffset { limit, offset, limit_by: Vec::new() });
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Diagnostic> {
        // `FROM t` alone.
        if select.projection.is_empty() {
            select.projection.push(SelectItem::Wildcard(Default::default()));
        }
        using::merge_keys(select, self.0).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Diagnostic> {
        let is_column = |expr: &Expr| match expr {
            Expr::Identifier(_) | Expr::CompoundIdentifier(_) => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        };
        let (message, help) = match &*factor {
            TableFactor::Table { sample: Some(_), .. }
            | TableFactor::Derived { sample: Some(_), .. } => {
                ("TABLESAMPLE is not supported", "filter on random(), or on a hash of a key")
            }
            TableFactor::UNNEST { array_exprs, .. }
                if visit_expressions(array_exprs, is_column).is_break() =>
            {
                (
                    "unnest in FROM cannot read a column",
                    "put it in the select list: SELECT id, unnest(tags) AS tag FROM …",
                )
            }
            _ => return ControlFlow::Continue(()),
        };
        ControlFlow::Break(self.0.narrow(factor.span()).error(message).help(help))
    }
}
