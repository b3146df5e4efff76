//! The rows of a FROM clause that pass its WHERE.

use std::collections::HashMap;
use std::ops::{ControlFlow, Range};
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use penstock_project::normalize;
use sqlparser::ast::{
    BinaryOperator, Expr, Ident, JoinConstraint, JoinOperator, Select, TableAlias, TableFactor,
    TableWithJoins, visit_expressions,
};

use crate::eval::{Scope, expressions};
use crate::value::{Column, Row, Table, Value, position};
use crate::{Run, catalog_table, last_part};

/// One table, and how it joins those before it.
struct Step<'a> {
    table: Table,
    is_outer: bool,
    constraint: Option<&'a JoinConstraint>,
}

fn conjuncts(condition: &Expr) -> Vec<&Expr> {
    let (mut left, mut found) = (vec![condition], Vec::new());
    while let Some(next) = left.pop() {
        match next {
            Expr::BinaryOp { left: one, op: BinaryOperator::And, right } => {
                left.extend([&**right, &**one])
            }
            Expr::Nested(inner) => left.push(inner),
            other => found.push(other),
        }
    }
    found
}

/// The positions that hold all the `columns` which `expr` reads.
fn reach(expr: &Expr, columns: &[Column]) -> Option<Range<usize>> {
    let mut read = Vec::new();
    let _ = visit_expressions(expr, |part| {
        match part {
            Expr::Identifier(name) => read.extend(position(columns, std::slice::from_ref(name))),
            Expr::CompoundIdentifier(name) => read.extend(position(columns, name)),
            _ => {}
        }
        ControlFlow::<()>::Continue(())
    });
    Some(*read.iter().min()?..read.iter().max()? + 1)
}

impl Table {
    pub fn aliased(mut self, name: &str, alias: Option<&TableAlias>) -> Table {
        let name: Rc<str> = alias.map_or(name.into(), |it| normalize(&it.name).into());
        self.columns.iter_mut().for_each(|it| it.table = name.clone());
        for (column, given) in self.columns.iter_mut().zip(alias.iter().flat_map(|it| &it.columns))
        {
            column.name = normalize(&given.name).into();
        }
        self
    }
}

impl Run<'_> {
    fn factor(&self, factor: &TableFactor, outer: Option<&Scope>) -> Result<Table> {
        let scope = Scope { outer, ..Scope::default() };
        let set =
            |function: &str, arguments: Row, is_numbered: bool, alias: &Option<TableAlias>| {
                let name = alias.as_ref().map_or(function.into(), |it| normalize(&it.name));
                let (names, rows) = (
                    [name.as_str(), "ordinality"],
                    self.set(function, &arguments)?.into_iter().zip(1..),
                );
                let width = 1 + usize::from(is_numbered);
                let rows = rows.map(|(it, number)| [it, Value::Int(number)][..width].to_vec());
                Ok(Table::new(names[..width].iter().copied(), rows).aliased(&name, alias.as_ref()))
            };
        match factor {
            TableFactor::Table { name, alias, args: Some(call), with_ordinality, .. } => set(
                &last_part(name),
                self.eval_all(expressions(&call.args), &scope)?,
                *with_ordinality,
                alias,
            ),
            TableFactor::UNNEST { alias, array_exprs, with_ordinality, .. } => {
                set("unnest", self.eval_all(array_exprs, &scope)?, *with_ordinality, alias)
            }
            TableFactor::Table { name, alias, .. } => {
                let own = last_part(name);
                let named = self
                    .named
                    .borrow()
                    .iter()
                    .rfind(|it| name.0.len() == 1 && it.0 == own)
                    .map(|it| it.1.clone());
                let table = named.or_else(|| self.stored(catalog_table(name)?));
                Ok(table
                    .with_context(|| format!("unknown table `{name}`"))?
                    .aliased(&own, alias.as_ref()))
            }
            TableFactor::Derived { subquery, alias, lateral: false, .. } => {
                Ok(self.query(subquery, outer)?.aliased("", alias.as_ref()))
            }
            TableFactor::NestedJoin { table_with_joins, alias: None } => {
                self.nested(|| self.joined(std::slice::from_ref(table_with_joins), None, outer))
            }
            _ => bail!("this kind of FROM is not supported in a query of the catalog"),
        }
    }

    fn stored(&self, name: String) -> Option<Table> {
        let mut built = self.built.borrow_mut();
        if !built.contains_key(&name) {
            let table = self.database.table(&name)?;
            built.insert(name.clone(), if self.is_sample { table.sample() } else { table });
        }
        built.get(&name).cloned()
    }

    pub fn source(&self, select: &Select, outer: Option<&Scope>) -> Result<Table> {
        self.joined(&select.from, select.selection.as_ref(), outer)
    }

    fn steps<'a>(
        &self,
        from: &'a [TableWithJoins],
        outer: Option<&Scope>,
    ) -> Result<Vec<Step<'a>>> {
        let mut steps = Vec::new();
        for item in from {
            steps.push(Step {
                table: self.factor(&item.relation, outer)?,
                is_outer: false,
                constraint: None,
            });
            for join in &item.joins {
                let (is_outer, constraint) = match &join.join_operator {
                    JoinOperator::Join(it)
                    | JoinOperator::Inner(it)
                    | JoinOperator::CrossJoin(it) => (false, it),
                    JoinOperator::Left(it) | JoinOperator::LeftOuter(it) => (true, it),
                    _ => bail!("only inner and left joins are supported in a query of the catalog"),
                };
                steps.push(Step {
                    table: self.factor(&join.relation, outer)?,
                    is_outer,
                    constraint: Some(constraint),
                });
            }
        }
        Ok(steps)
    }

    /// Each condition is tested as soon as its columns are there.
    fn joined(
        &self,
        from: &[TableWithJoins],
        filter: Option<&Expr>,
        outer: Option<&Scope>,
    ) -> Result<Table> {
        let mut steps = self.steps(from, outer)?;
        let columns: Vec<Column> = steps.iter().flat_map(|it| it.table.columns.clone()).collect();
        let mut waiting = filter.map(conjuncts).unwrap_or_default();
        let mut start = 0;
        for step in &mut steps {
            let own = start..start + step.table.columns.len();
            let is_own = |it: &mut &Expr| {
                reach(it, &columns).is_some_and(|it| own.start <= it.start && it.end <= own.end)
            };
            if !step.is_outer {
                let tests = Vec::from_iter(waiting.extract_if(.., is_own));
                step.table.rows =
                    self.passing(&step.table.rows, &step.table.columns, &tests, outer)?.into();
            }
            start = own.end;
        }
        let is_empty = steps.iter().any(|it| !it.is_outer && it.table.rows.is_empty());
        let (mut rows, mut width) = (vec![Row::new(); usize::from(!is_empty)], 0);
        for step in &steps {
            let known = &columns[..width + step.table.columns.len()];
            let is_ready =
                |it: &mut &Expr| reach(it, &columns).is_none_or(|it| it.end <= known.len());
            let (mut ready, using) =
                (Vec::from_iter(waiting.extract_if(.., is_ready)), step.using(&known[..width])?);
            let mut on = match step.constraint {
                Some(JoinConstraint::On(condition)) => conjuncts(condition),
                _ => using.iter().collect(),
            };
            if !step.is_outer {
                on.append(&mut ready);
            }
            rows = self.join(rows, step, known, on, outer)?;
            if !ready.is_empty() {
                rows = self.passing(&rows, known, &ready, outer)?;
            }
            width = known.len();
        }
        if !waiting.is_empty() {
            rows = self.passing(&rows, &columns, &waiting, outer)?;
        }
        Ok(Table { columns, rows: rows.into() })
    }

    fn passes(&self, tests: &[&Expr], scope: &Scope) -> Result<bool> {
        tests.iter().try_fold(true, |so_far, it| Ok(so_far && self.holds(it, scope)?))
    }

    fn passing(
        &self,
        rows: &[Row],
        columns: &[Column],
        tests: &[&Expr],
        outer: Option<&Scope>,
    ) -> Result<Vec<Row>> {
        let mut kept = Vec::new();
        for row in rows {
            if self.passes(tests, &Scope { columns, row, outer, ..Scope::default() })? {
                self.spend(1 + row.len())?;
                kept.push(row.clone());
            }
        }
        Ok(kept)
    }

    /// By a hash table, on the conditions that equate one side with the other.
    fn join(
        &self,
        left: Vec<Row>,
        step: &Step,
        columns: &[Column],
        on: Vec<&Expr>,
        outer: Option<&Scope>,
    ) -> Result<Vec<Row>> {
        let (width, right) = (columns.len() - step.table.columns.len(), &step.table);
        let side = |it: &Expr| reach(it, columns).map(|it| (it.end <= width, it.start >= width));
        let (mut left_keys, mut right_keys, mut tests) = (Vec::new(), Vec::new(), Vec::new());
        for condition in on {
            if let Expr::BinaryOp { left: one, op: BinaryOperator::Eq, right: other } = condition
                && let Some((one, other)) =
                    [(one, other), (other, one)].into_iter().find(|(one, other)| {
                        !self.is_sample
                            && side(one) == Some((true, false))
                            && side(other) == Some((false, true))
                    })
            {
                left_keys.push(&**one);
                right_keys.push(&**other);
            } else {
                tests.push(condition);
            }
        }
        let key = |keys: &[&Expr], columns, row| {
            let values = self.eval_all(
                keys.iter().copied(),
                &Scope { columns, row, outer, ..Scope::default() },
            )?;
            anyhow::Ok(values.iter().map(Value::key).collect::<Option<Vec<_>>>())
        };
        let mut by_key: HashMap<_, Vec<&Row>> = HashMap::new();
        for row in right.rows.iter() {
            key(&right_keys, &right.columns[..], &row[..])?
                .into_iter()
                .for_each(|it| by_key.entry(it).or_default().push(row));
        }
        let mut joined = Vec::new();
        for row in &left {
            let before = joined.len();
            for other in key(&left_keys, &columns[..width], &row[..])?
                .and_then(|it| by_key.get(&it))
                .into_iter()
                .flatten()
            {
                self.spend(1 + columns.len())?;
                let both = [&row[..], &other[..]].concat();
                if self.passes(&tests, &Scope { columns, row: &both, outer, ..Scope::default() })? {
                    joined.push(both);
                }
            }
            if step.is_outer && joined.len() == before {
                self.spend(columns.len())?;
                joined.push_mut(row.clone()).resize(columns.len(), Value::Null);
            }
        }
        Ok(joined)
    }
}

impl Step<'_> {
    /// Its USING, as conditions.
    fn using(&self, before: &[Column]) -> Result<Vec<Expr>> {
        let names = match self.constraint {
            Some(JoinConstraint::Using(names)) => &names[..],
            Some(JoinConstraint::Natural) => {
                bail!("NATURAL is not supported in a query of the catalog")
            }
            _ => &[],
        };
        let column = |among: &[Column], name: &str| {
            let table = among.iter().find(|it| *it.name == *name).map_or("?", |it| &it.table);
            Box::new(Expr::CompoundIdentifier(
                [table, name].map(|it| Ident::with_quote('"', it)).into(),
            ))
        };
        let equal = |name: String| Expr::BinaryOp {
            left: column(before, &name),
            op: BinaryOperator::Eq,
            right: column(&self.table.columns, &name),
        };
        Ok(names.iter().map(last_part).map(equal).collect())
    }
}
