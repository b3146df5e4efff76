//! Hides the `_` columns from `*`. DataFusion expands `*` while it plans, so a table shows a hidden
//! column only to statements that name it, and their wildcards then exclude it.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    ExceptSelectItem, Expr, Ident, ObjectName, Select, SelectItem, SelectItemQualifiedWildcardKind,
    Spanned, Statement, TableFactor, TableWithJoins, VisitMut, VisitorMut,
    WildcardAdditionalOptions, visit_expressions,
};
use datafusion::sql::sqlparser::tokenizer::Span;
use penstock_project::{Name, hidden, normalize, relations_read};

use crate::Catalog;

/// Rewrites the wildcards of `statement`, and returns the hidden columns that it names.
pub(crate) fn hide_columns(statement: &mut Statement, catalog: &Catalog) -> Vec<&'static str> {
    let mut names = Vec::new();
    let _ = visit_expressions(statement, |expr| {
        match expr {
            Expr::Identifier(name) => names.push(normalize(name)),
            Expr::CompoundIdentifier(parts) => names.extend(parts.last().map(normalize)),
            _ => {}
        }
        ControlFlow::<()>::Continue(())
    });
    let named: Vec<&str> =
        hidden::ALL.into_iter().filter(|column| names.iter().any(|it| it == column)).collect();
    if !named.is_empty() {
        let tables = relations_read(statement).iter().map(Spanned::span).collect();
        let _ = statement.visit(&mut Hider { catalog, named: &named, tables });
    }
    named
}

struct Hider<'a> {
    catalog: &'a Catalog,
    named: &'a [&'static str],
    /// Where a name means a relation, as opposed to a common table expression.
    tables: Vec<Span>,
}

/// Something in a FROM clause: the name that qualifies it, and the hidden columns that it shows.
type Source = (Option<ObjectName>, Vec<&'static str>);

impl Hider<'_> {
    fn sources(&self, from: &TableWithJoins, sources: &mut Vec<Source>) {
        for factor in
            [&from.relation].into_iter().chain(from.joins.iter().map(|join| &join.relation))
        {
            let exposed = match factor {
                TableFactor::NestedJoin { table_with_joins, alias: None } => {
                    self.sources(table_with_joins, sources);
                    continue;
                }
                TableFactor::Table { name, .. } if self.tables.contains(&name.span()) => {
                    Name::from_sql(name).map(|table| self.catalog.exposed(&table, self.named))
                }
                _ => None,
            };
            sources.push((qualifier(factor), exposed.unwrap_or_default()));
        }
    }
}

/// The name that stands before the columns of something in a FROM clause.
pub(super) fn qualifier(factor: &TableFactor) -> Option<ObjectName> {
    match factor {
        TableFactor::Table { alias: Some(alias), .. }
        | TableFactor::Derived { alias: Some(alias), .. } => Some(alias.name.clone().into()),
        TableFactor::Table { name, args: None, .. } => Some(name.clone()),
        _ => None,
    }
}

pub(super) fn excluding(
    mut options: WildcardAdditionalOptions,
    columns: &[impl AsRef<str>],
) -> WildcardAdditionalOptions {
    let listed = options
        .opt_except
        .take()
        .map(|it| [vec![it.first_element], it.additional_elements].concat());
    let mut names = listed.unwrap_or_default();
    for column in columns.iter().map(AsRef::as_ref) {
        if names.iter().all(|name| normalize(name) != column) {
            names.push(Ident::new(column));
        }
    }
    let except = |(first, rest): (&Ident, &[Ident])| ExceptSelectItem {
        first_element: first.clone(),
        additional_elements: rest.into(),
    };
    WildcardAdditionalOptions { opt_except: names.split_first().map(except), ..options }
}

impl VisitorMut for Hider<'_> {
    type Break = ();

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        use SelectItemQualifiedWildcardKind as Qualifier;
        let mut sources = Vec::new();
        select.from.iter().for_each(|from| self.sources(from, &mut sources));
        let showing: Vec<&Source> =
            sources.iter().filter(|(_, exposed)| !exposed.is_empty()).collect();
        let qualified = |name: &ObjectName, options, exposed: &[&str]| {
            SelectItem::QualifiedWildcard(
                Qualifier::ObjectName(name.clone()),
                excluding(options, exposed),
            )
        };
        let last_part =
            |name: &ObjectName| name.0.last().and_then(|part| part.as_ident()).map(normalize);
        let rewrite = |item: SelectItem| match (item, &showing[..]) {
            (SelectItem::Wildcard(options), [(_, exposed)]) => {
                vec![SelectItem::Wildcard(excluding(options, exposed))]
            }
            // One EXCEPT would be ambiguous between the tables.
            (SelectItem::Wildcard(options), [_, _, ..])
                if sources.iter().all(|(name, _)| name.is_some()) =>
            {
                let each =
                    sources.iter().filter_map(|(name, exposed)| Some((name.as_ref()?, exposed)));
                each.map(|(name, exposed)| qualified(name, options.clone(), exposed)).collect()
            }
            (SelectItem::QualifiedWildcard(Qualifier::ObjectName(name), options), _) => {
                let source = showing
                    .iter()
                    .find(|(it, _)| it.as_ref().map(last_part) == Some(last_part(&name)));
                vec![qualified(&name, options, source.map_or(&[], |(_, exposed)| exposed))]
            }
            (other, _) => vec![other],
        };
        select.projection =
            std::mem::take(&mut select.projection).into_iter().flat_map(rewrite).collect();
        ControlFlow::Continue(())
    }
}
