//! A query's clauses, but for FROM and WHERE.

use std::cell::Cell;
use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use anyhow::{Result, bail, ensure};
use penstock_project::normalize;
use sqlparser::ast::{
    AccessExpr, Distinct, Expr, Function, GroupByExpr, LimitClause, OrderByExpr, OrderByKind,
    OrderBySort, Query, Select, SelectItem, SelectItemQualifiedWildcardKind, SetExpr, SetOperator,
    SetQuantifier, Visit, Visitor, WindowSpec, WindowType,
};

use crate::eval::{AGGREGATES, SET_FUNCTIONS, Scope};
use crate::value::{Row, Table, Value, is_called};
use crate::{Run, last_part};

/// What PostgreSQL calls a result column that has no alias.
pub fn column_name(mut expr: &Expr) -> String {
    loop {
        expr = match expr {
            Expr::Nested(inner)
            | Expr::Cast { expr: inner, .. }
            | Expr::Collate { expr: inner, .. } => inner,
            Expr::CompoundFieldAccess { root, access_chain } => match access_chain.last() {
                Some(AccessExpr::Dot(field)) => field,
                _ => root,
            },
            Expr::Identifier(name) => return normalize(name),
            Expr::CompoundIdentifier(parts) => {
                return parts.last().map(normalize).unwrap_or_default();
            }
            Expr::Function(call) => return last_part(&call.name),
            Expr::Case { .. } => return "case".into(),
            _ => return "?column?".into(),
        }
    }
}

/// By their keys, which come first.
pub fn sort<T>(rows: &mut [(Row, T)], order: &[OrderByExpr]) {
    let compare = |(term, (one, other)): (&OrderByExpr, (&Value, &Value))| {
        let is_descending = term.options.sort == Some(OrderBySort::Desc);
        let (nulls, values) =
            (one.is_null().cmp(&other.is_null()), one.sort_key().cmp(&other.sort_key()));
        let nulls =
            if term.options.nulls_first.unwrap_or(is_descending) { nulls.reverse() } else { nulls };
        nulls.then(if is_descending { values.reverse() } else { values })
    };
    rows.sort_by(|one, other| {
        order
            .iter()
            .zip(one.0.iter().zip(&other.0))
            .map(compare)
            .fold(Ordering::Equal, Ordering::then)
    });
}

fn keys(row: &[Value]) -> Vec<Option<std::rc::Rc<str>>> {
    row.iter().map(Value::key).collect()
}

/// Visits the calls in `syntax` that are in no subquery.
fn each_call(syntax: &impl Visit, visit: impl FnMut(&Function)) {
    struct Calls<F>(usize, F);
    impl<F: FnMut(&Function)> Visitor for Calls<F> {
        type Break = ();

        fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
            self.0 += 1;
            ControlFlow::Continue(())
        }

        fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
            self.0 -= 1;
            ControlFlow::Continue(())
        }

        fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
            if let (0, Expr::Function(call)) = (self.0, expr) {
                self.1(call);
            }
            ControlFlow::Continue(())
        }
    }
    let _ = syntax.visit(&mut Calls(0, visit));
}

/// The result column that a term of ORDER BY or GROUP BY stands for.
fn output_named(term: &Expr, names: &[String]) -> Option<usize> {
    match term {
        Expr::Identifier(name) => names.iter().position(|it| is_called(name, it)),
        Expr::Value(it) => {
            it.to_string().parse::<usize>().ok()?.checked_sub(1).filter(|at| *at < names.len())
        }
        _ => None,
    }
}

enum Output<'a> {
    Computed(&'a Expr),
    Copied(usize),
}

/// The names of the result's columns, and their values.
fn outputs<'a>(select: &'a Select, source: &Table) -> Result<(Vec<String>, Vec<Output<'a>>)> {
    let mut outputs = Vec::new();
    for item in &select.projection {
        let copied = |table: Option<String>| {
            let all = source
                .columns
                .iter()
                .enumerate()
                .filter(move |it| table.as_ref().is_none_or(|name| *it.1.table == *name));
            all.map(|(at, it)| (it.name.to_string(), Output::Copied(at)))
        };
        match item {
            SelectItem::UnnamedExpr(expr) => {
                outputs.push((column_name(expr), Output::Computed(expr)))
            }
            SelectItem::ExprWithAlias { expr, alias } => {
                outputs.push((normalize(alias), Output::Computed(expr)))
            }
            SelectItem::Wildcard(_) => outputs.extend(copied(None)),
            SelectItem::QualifiedWildcard(
                SelectItemQualifiedWildcardKind::ObjectName(table),
                _,
            ) => outputs.extend(copied(Some(last_part(table)))),
            _ => bail!("this kind of column is not supported in a query of the catalog"),
        }
    }
    Ok(outputs.into_iter().unzip())
}

impl Run<'_> {
    pub fn query(&self, query: &Query, outer: Option<&Scope>) -> Result<Table> {
        let in_scope = self.named.borrow().len();
        for it in query.with.iter().flat_map(|it| &it.cte_tables) {
            let table = self.query(&it.query, outer)?.aliased("", Some(&it.alias));
            self.named.borrow_mut().push((normalize(&it.alias.name), table));
        }
        let order = match query.order_by.as_ref().map(|it| &it.kind) {
            Some(OrderByKind::Expressions(terms)) => &terms[..],
            _ => &[],
        };
        let mut table = self.body(&query.body, order, outer)?;
        self.named.borrow_mut().truncate(in_scope);
        if let Some(LimitClause::LimitOffset { limit, offset, .. }) =
            query.limit_clause.as_ref().filter(|_| !self.is_sample)
        {
            let count = |it: Option<&Expr>| {
                anyhow::Ok(
                    self.eval_all(it, &Scope::default())?
                        .pop()
                        .and_then(|it| usize::try_from(it.int()?).ok()),
                )
            };
            let rows =
                table.rows.iter().skip(count(offset.as_ref().map(|it| &it.value))?.unwrap_or(0));
            table.rows =
                Vec::from_iter(rows.take(count(limit.as_ref())?.unwrap_or(usize::MAX)).cloned())
                    .into();
        }
        Ok(table)
    }

    fn body(&self, body: &SetExpr, order: &[OrderByExpr], outer: Option<&Scope>) -> Result<Table> {
        let unsorted = |it| self.nested(|| self.body(it, &[], outer));
        let table = match body {
            SetExpr::Select(select) => return self.nested(|| self.select(select, order, outer)),
            SetExpr::Query(query) => self.query(query, outer)?,
            SetExpr::Values(values) => {
                let width = values.rows.first().map_or(0, |it| it.content.len());
                ensure!(
                    values.rows.iter().all(|it| it.content.len() == width),
                    "the rows of VALUES differ in length"
                );
                let rows = values
                    .rows
                    .iter()
                    .map(|it| self.eval_all(&it.content, &Scope { outer, ..Scope::default() }));
                Table::new(
                    (1..=width).map(|at| format!("column{at}")),
                    rows.collect::<Result<Vec<_>>>()?,
                )
            }
            SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier, right } => {
                let (left, right, mut seen) = (unsorted(left)?, unsorted(right)?, HashSet::new());
                ensure!(
                    left.columns.len() == right.columns.len(),
                    "the sides of a UNION differ in their columns"
                );
                let rows = left.rows.iter().chain(right.rows.iter());
                let rows = rows
                    .filter(|it| *set_quantifier == SetQuantifier::All || seen.insert(keys(it)));
                Table { rows: Vec::from_iter(rows.cloned()).into(), columns: left.columns.clone() }
            }
            _ => bail!("this kind of query is not supported on the catalog"),
        };
        let names = Vec::from_iter(table.columns.iter().map(|it| it.name.to_string()));
        let keyed = |row: &Row| {
            self.spend(row.len())?;
            let scope = Scope { columns: &table.columns, row, outer, ..Scope::default() };
            Ok((self.sort_keys(order, &names, row, &scope)?, row.clone()))
        };
        let mut rows = table.rows.iter().map(keyed).collect::<Result<Vec<_>>>()?;
        sort(&mut rows, order);
        Ok(Table::new(names, rows.into_iter().map(|it| it.1)))
    }

    fn sort_keys(
        &self,
        order: &[OrderByExpr],
        names: &[String],
        result: &Row,
        scope: &Scope,
    ) -> Result<Row> {
        let key = |term: &Expr| {
            output_named(term, names)
                .map_or_else(|| self.eval(term, scope), |at| Ok(result[at].clone()))
        };
        order.iter().map(|it| key(&it.expr)).collect()
    }

    fn select(
        &self,
        select: &Select,
        order: &[OrderByExpr],
        outer: Option<&Scope>,
    ) -> Result<Table> {
        let source = self.source(select, outer)?;
        let (names, outputs) = outputs(select, &source)?;
        let scope = Scope { columns: &source.columns, outer, ..Scope::default() };
        let (mut has_aggregate, mut has_set, mut numbers) =
            (select.having.is_some(), false, Ok(Vec::new()));
        each_call(&select.projection, |call| match &call.over {
            Some(WindowType::WindowSpec(window)) => {
                numbers = self.row_numbers(window, &source.rows, scope)
            }
            _ => {
                has_aggregate |= AGGREGATES.contains(&last_part(&call.name).as_str());
                has_set |= SET_FUNCTIONS.contains(&last_part(&call.name).as_str());
            }
        });
        let terms = match &select.group_by {
            GroupByExpr::Expressions(terms, _) => &terms[..],
            GroupByExpr::All(_) => bail!("GROUP BY ALL is not supported in a query of the catalog"),
        };
        let terms =
            terms.iter().map(|term| match output_named(term, &names).map(|at| &outputs[at]) {
                Some(Output::Computed(expr))
                    if !source.columns.iter().any(|it| *it.name == column_name(term)) =>
                {
                    expr
                }
                _ => term,
            });
        let terms = Vec::from_iter(terms);
        let grouped = (has_aggregate || !terms.is_empty())
            .then(|| self.groups(&terms, &source.rows, scope))
            .transpose()?;
        let groups: Vec<&[Row]> = match &grouped {
            Some(groups) => groups.iter().map(|it| &it[..]).collect(),
            None => source.rows.chunks(1).collect(),
        };

        let (mut rows, numbers) = (Vec::new(), numbers?);
        for (at, group) in groups.into_iter().enumerate() {
            let (row, row_number) =
                (group.first().map_or(&[][..], |it| it), numbers.get(at).copied().unwrap_or(0));
            let (scope, count) = (
                Scope { row, group, row_number, ..scope },
                Cell::new(usize::from(!has_set || self.is_sample)),
            );
            if !select.having.as_ref().map_or(Ok(true), |it| self.holds(it, &scope))? {
                continue;
            }
            for element in (0..).take_while(|it| *it < count.get().max(1)) {
                let scope = Scope { element: Some((element, &count)), ..scope };
                let value = |output: &Output| match output {
                    Output::Computed(expr) => self.eval(expr, &scope),
                    Output::Copied(at) => self.spend(1).map(|()| row.get(*at).cloned().into()),
                };
                let result = outputs.iter().map(value).collect::<Result<Row>>()?;
                if element < count.get() {
                    rows.push((self.sort_keys(order, &names, &result, &scope)?, result));
                }
            }
        }
        sort(&mut rows, order);
        ensure!(
            !matches!(select.distinct, Some(Distinct::On(_))),
            "DISTINCT ON is not supported in a query of the catalog"
        );
        let (rows, mut seen) = (rows.into_iter().map(|it| it.1), HashSet::new());
        Ok(Table::new(
            names,
            rows.filter(|it| select.distinct != Some(Distinct::Distinct) || seen.insert(keys(it))),
        ))
    }

    fn groups(&self, terms: &[&Expr], rows: &[Row], scope: Scope) -> Result<Vec<Vec<Row>>> {
        if terms.is_empty() {
            return Ok(vec![rows.to_vec()]);
        }
        let (mut groups, mut places) = (Vec::<Vec<Row>>::new(), HashMap::new());
        for row in rows {
            let key = keys(&self.eval_all(terms.iter().copied(), &Scope { row, ..scope })?);
            let at = *places.entry(key).or_insert(groups.len());
            groups.resize_with(places.len(), Vec::new);
            groups[at].push(row.clone());
        }
        Ok(groups)
    }

    fn row_numbers(&self, window: &WindowSpec, rows: &[Row], scope: Scope) -> Result<Vec<usize>> {
        let keyed = |(at, row): (usize, &Row)| {
            let scope = Scope { row, ..scope };
            let partition = keys(&self.eval_all(&window.partition_by, &scope)?);
            Ok((self.eval_all(window.order_by.iter().map(|it| &it.expr), &scope)?, (at, partition)))
        };
        let mut sorted = rows.iter().enumerate().map(keyed).collect::<Result<Vec<_>>>()?;
        sort(&mut sorted, &window.order_by);
        let (mut numbers, mut counts) = (vec![0; rows.len()], HashMap::new());
        for (_, (at, partition)) in sorted {
            numbers[at] = *counts.entry(partition).and_modify(|it| *it += 1).or_insert(1);
        }
        Ok(numbers)
    }
}
