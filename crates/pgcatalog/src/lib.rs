//! Answers the queries with which PostgreSQL's clients browse a database.
//!
//! They lean on correlated subqueries, `regclass` and functions that give sets, which DataFusion
//! cannot plan. They also read few rows, so this crate interprets their syntax row by row. It sees
//! only the list that it is given, and so cannot tell of anything else.

mod eval;
mod functions;
mod join;
mod select;
mod standard;
mod tables;
mod value;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use arrow::array::RecordBatch;
use penstock_project::{Listed, normalize, relations_read};
use regex::Regex;
use sqlparser::ast::{
    self, AccessExpr, Expr, ObjectName, Statement, visit_expressions, visit_expressions_mut,
};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::parser::Parser;

use value::Table;

pub use select::column_name;

pub const DATABASE: &str = "penstock";
/// The release whose catalog this follows.
pub const SERVER_VERSION: &str = concat!("15.0 (Penstock ", env!("CARGO_PKG_VERSION"), ")");

const MAX_SQL_BYTES: usize = 256 << 10;
/// In values that are computed or copied.
const BUDGET: usize = 50_000_000;
const MAX_DEPTH: usize = 200;

/// What one connection sees.
pub struct Database {
    /// In the order of their names.
    pub relations: Vec<Listed>,
    pub user: String,
    pub search_path: Vec<String>,
    /// By their names in lower case.
    pub settings: BTreeMap<String, String>,
}

/// A query that reads only the catalog, or asks only about the session.
pub struct Query(Box<ast::Query>);

fn last_part(name: &ObjectName) -> String {
    name.0.last().and_then(|it| it.as_ident()).map(normalize).unwrap_or_default()
}

/// The name of a catalog's table, with its schema unless that is `pg_catalog`.
fn catalog_table(name: &ObjectName) -> Option<String> {
    let table = last_part(name);
    match name.0.iter().rev().nth(1).and_then(|it| it.as_ident()).map(normalize).as_deref() {
        Some("information_schema") => Some(format!("information_schema.{table}")),
        Some("pg_catalog") => Some(table),
        None => tables::exists(&table).then_some(table),
        Some(_) => None,
    }
}

impl Query {
    /// `None` for any other statement.
    pub fn recognise(sql: &str) -> Option<Query> {
        let text = Some(sql).filter(|it| it.len() <= MAX_SQL_BYTES)?.to_lowercase();
        let hints = [
            "pg_",
            "information_schema",
            "current_s",
            "_description",
            "_privilege",
            "format_type",
            "to_reg",
        ];
        hints.iter().any(|it| text.contains(it)).then_some(())?;
        let Statement::Query(mut query) =
            Parser::parse_sql(&PostgreSqlDialect {}, sql).ok()?.pop()?
        else {
            return None;
        };
        let read = relations_read(&query);
        let asks = visit_expressions(&query, |expr| match expr {
            Expr::Function(it) if functions::is_of_catalog(&last_part(&it.name)) => {
                ControlFlow::Break(())
            }
            Expr::Identifier(it) if normalize(it) == "current_schema" => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        });
        let is_ours = read.iter().all(|it| catalog_table(it).is_some())
            && (!read.is_empty() || asks.is_break() || text.contains("pg_get_keywords"));
        // The parser reads `t.list[1]` as the field `list` of a column `t`.
        let _ = visit_expressions_mut(&mut query, |expr| {
            if let Expr::CompoundFieldAccess { root, access_chain } = expr
                && let (Expr::Identifier(table), Some(AccessExpr::Dot(Expr::Identifier(column)))) =
                    (&**root, access_chain.first())
            {
                **root = Expr::CompoundIdentifier(vec![table.clone(), column.clone()]);
                access_chain.remove(0);
            }
            ControlFlow::<()>::Continue(())
        });
        is_ours.then_some(Query(query))
    }

    pub fn syntax(&self) -> &ast::Query {
        &self.0
    }

    /// `parameters` are in PostgreSQL's text.
    pub fn run(&self, database: &Database, parameters: &[Option<String>]) -> Result<RecordBatch> {
        Run::new(database, parameters, false).query(&self.0, None)?.to_batch()
    }

    /// A batch with the names and types that its results have, whatever the parameters.
    pub fn sample(&self, database: &Database) -> Result<RecordBatch> {
        Run::new(database, &[], true).query(&self.0, None)?.to_batch()
    }
}

impl Database {
    /// Of a function such as `current_user`, which takes no argument and gives text.
    pub fn session_value(&self, function: &str) -> Option<String> {
        Some(match function {
            "current_user" | "session_user" | "current_role" | "user" => self.user.clone(),
            "current_database" | "current_catalog" => DATABASE.into(),
            "current_schema" => self.search_path.first()?.clone(),
            "version" => format!("PostgreSQL {SERVER_VERSION}"),
            _ => return None,
        })
    }
}

/// One query's execution.
struct Run<'a> {
    database: &'a Database,
    parameters: &'a [Option<String>],
    /// Each table has one row, and every condition holds. Only the values' types mean anything.
    is_sample: bool,
    spent: Cell<usize>,
    depth: Cell<usize>,
    built: RefCell<HashMap<String, Table>>,
    /// The common table expressions in scope, innermost last.
    named: RefCell<Vec<(String, Table)>>,
    patterns: RefCell<HashMap<String, Regex>>,
}

impl<'a> Run<'a> {
    fn new(database: &'a Database, parameters: &'a [Option<String>], is_sample: bool) -> Self {
        let (spent, depth, built, named, patterns) = Default::default();
        Run { database, parameters, is_sample, spent, depth, built, named, patterns }
    }

    fn spend(&self, amount: usize) -> Result<()> {
        self.spent.update(|it| it.saturating_add(amount));
        ensure!(self.spent.get() <= BUDGET, "this query of the catalog takes too much work");
        Ok(())
    }

    fn nested<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        ensure!(self.depth.get() < MAX_DEPTH, "this query of the catalog is nested too deeply");
        self.spend(1)?;
        self.depth.update(|it| it + 1);
        let outcome = work();
        self.depth.update(|it| it - 1);
        outcome
    }
}
