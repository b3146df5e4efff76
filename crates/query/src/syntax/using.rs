//! Outer joins with `USING`. In SQL their key is one column, with the value of whichever side has
//! a row. DataFusion picks a side regardless, so the join is spelled out with `ON` here.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, Ident, Join, JoinConstraint, JoinOperator, ObjectName, Query, Select,
    SelectItem, SelectItemQualifiedWildcardKind, Spanned, VisitMut, VisitorMut,
};
use datafusion::sql::sqlparser::parser::Parser;
use penstock_project::{Diagnostic, Site, SqlDialect, normalize};

use super::wildcards::{excluding, qualifier};

#[derive(Clone, Copy, PartialEq)]
enum Preserved {
    Neither,
    Left,
    Right,
    Both,
}

fn parts(join: &mut Join) -> Option<(Preserved, &mut JoinConstraint)> {
    match &mut join.join_operator {
        JoinOperator::Join(on) | JoinOperator::Inner(on) => Some((Preserved::Neither, on)),
        JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => Some((Preserved::Left, on)),
        JoinOperator::Right(on) | JoinOperator::RightOuter(on) => Some((Preserved::Right, on)),
        JoinOperator::FullOuter(on) => Some((Preserved::Both, on)),
        _ => None,
    }
}

pub(super) fn merge_keys(select: &mut Select, site: &Site) -> Result<(), Diagnostic> {
    let joins = select.from.iter_mut().flat_map(|from| &mut from.joins).filter_map(parts);
    let by_name =
        joins.filter(|(_, on)| matches!(on, JoinConstraint::Using(_) | JoinConstraint::Natural));
    let outer: Vec<Preserved> =
        by_name.map(|(side, _)| side).filter(|side| *side != Preserved::Neither).collect();
    let has_wildcard = select.projection.iter().any(|item| matches!(item, SelectItem::Wildcard(_)));
    // Named on its own, a key is the left side's.
    if outer.is_empty() || !has_wildcard && outer.iter().all(|side| *side == Preserved::Left) {
        return Ok(());
    }
    let span = select.from[0].span();
    spell_out(select).ok_or_else(|| {
        let help = "join with ON, and select the key as coalesce(a.key, b.key)";
        site.narrow(span)
            .error("cannot tell which tables this outer join's keys come from")
            .help(help)
    })
}

fn spell_out(select: &mut Select) -> Option<()> {
    let [from] = &mut select.from[..] else { return None };
    let column = |table: &ObjectName, key: &Ident| {
        Expr::CompoundIdentifier(
            table.0.iter().filter_map(|part| part.as_ident()).chain([key]).cloned().collect(),
        )
    };
    // Each table with the keys that it gives, and each key with its merged value.
    let mut tables: Vec<(ObjectName, Vec<Ident>)> = vec![(qualifier(&from.relation)?, Vec::new())];
    let mut keys: Vec<(Ident, Expr)> = Vec::new();
    for join in &mut from.joins {
        let (table, mut own_keys, mut conditions) =
            (qualifier(&join.relation)?, Vec::new(), Vec::new());
        match parts(join) {
            Some((_, JoinConstraint::Natural)) => return None,
            Some((preserved, on)) => {
                let JoinConstraint::Using(names) = on else {
                    tables.push((table, Vec::new()));
                    continue;
                };
                for key in names.iter().filter_map(|name| name.0.last()?.as_ident()) {
                    let known =
                        keys.iter().position(|(known, _)| normalize(known) == normalize(key));
                    let (_, left) = match (known, &mut tables[..]) {
                        (Some(at), _) => &mut keys[at],
                        (None, [(first, its_keys)]) => {
                            its_keys.push(key.clone());
                            keys.push_mut((key.clone(), column(first, key)))
                        }
                        _ => return None,
                    };
                    let right = column(&table, key);
                    conditions.push(binary(left.clone(), BinaryOperator::Eq, right.clone()));
                    match preserved {
                        Preserved::Right => *left = right,
                        Preserved::Both => *left = parse(&format!("coalesce({left}, {right})"))?,
                        Preserved::Left | Preserved::Neither => {}
                    }
                    own_keys.push(key.clone());
                }
                *on = JoinConstraint::On(
                    conditions.into_iter().reduce(|a, b| binary(a, BinaryOperator::And, b))?,
                );
            }
            None => {}
        }
        tables.push((table, own_keys));
    }
    let named = |(key, value): &(Ident, Expr)| SelectItem::ExprWithAlias {
        expr: value.clone(),
        alias: key.clone(),
    };
    let expand = |item: SelectItem| match item {
        SelectItem::Wildcard(options) => {
            let rest = tables.iter().map(|(table, keys)| {
                let keys: Vec<String> = keys.iter().map(normalize).collect();
                let table = SelectItemQualifiedWildcardKind::ObjectName(table.clone());
                SelectItem::QualifiedWildcard(table, excluding(options.clone(), &keys))
            });
            keys.iter().map(named).chain(rest).collect()
        }
        SelectItem::UnnamedExpr(Expr::Identifier(name)) => {
            let key = keys.iter().find(|(key, _)| normalize(key) == normalize(&name));
            vec![key.map_or(SelectItem::UnnamedExpr(Expr::Identifier(name)), named)]
        }
        other => vec![other],
    };
    select.projection =
        std::mem::take(&mut select.projection).into_iter().flat_map(expand).collect();
    let _ = select.visit(&mut KeyReplacer { keys: &keys, depth: 0 });
    Some(())
}

fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: left.into(), op, right: right.into() }
}

fn parse(sql: &str) -> Option<Expr> {
    Parser::new(&SqlDialect).try_with_sql(sql).ok()?.parse_expr().ok()
}

/// Puts each key's merged value where its bare name stands, outside subqueries.
struct KeyReplacer<'a> {
    keys: &'a [(Ident, Expr)],
    depth: usize,
}

impl VisitorMut for KeyReplacer<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if let (Expr::Identifier(name), 0) = (&*expr, self.depth)
            && let Some((_, value)) =
                self.keys.iter().find(|(key, _)| normalize(key) == normalize(name))
        {
            *expr = value.clone();
        }
        ControlFlow::Continue(())
    }
}
