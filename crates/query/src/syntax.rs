//! Changes to a statement before DataFusion plans it.

pub(crate) mod literals;
pub(crate) mod parameters;
mod using;
pub(crate) mod wildcards;

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    Expr, Select, SelectItem, Spanned, Statement, TableFactor, VisitMut, VisitorMut,
    visit_expressions,
};
use penstock_project::{Diagnostic, Site};

/// Rewrites or refuses what DataFusion would accept and then get wrong.
pub(crate) fn repair(statement: &mut Statement, site: &Site) -> Result<(), Diagnostic> {
    literals::keep_digits(statement);
    statement.visit(&mut Repairer(site)).break_value().map_or(Ok(()), Err)
}

struct Repairer<'a>(&'a Site);

impl VisitorMut for Repairer<'_> {
    type Break = Diagnostic;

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
