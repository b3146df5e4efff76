//! The statements that give rows.

use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow::array::{ArrayRef, RecordBatch, StringArray};
use penstock_engine::{Fault, Parameter, Parameters, Statement, parameter_names};
use penstock_pgcatalog::Database;
use penstock_render::postgres::{Scalar, Type};
use penstock_store::threads::lock;
use sqlparser::ast::{Expr, Value, visit_expressions};

use super::command::Command;
use super::dialect;
use super::extended::Portal;
use super::failure::{UNSUPPORTED, coded};
use super::rows::{Columns, Formats, Rows, columns_of};
use super::session::Session;
use crate::parameters;
use crate::queries::Visit;

type Values = [(Option<Type>, Option<String>)];

/// A client may send values for numbers that the statement skips.
fn bound(
    statement: Statement,
    value: impl Fn(usize) -> Option<Result<Parameter>>,
) -> Result<Statement> {
    let named = |name: String| {
        Some(value(name.parse::<usize>().ok()?.checked_sub(1)?)?.map(|it| (name, it)))
    };
    let values = parameter_names(&statement.syntax)
        .into_iter()
        .filter_map(named)
        .collect::<Result<Parameters>>()?;
    statement.bound(&values)
}

fn of_catalog(error: anyhow::Error) -> anyhow::Error {
    if Fault::of(&error) == Fault::Other { coded(UNSUPPORTED, error) } else { error }
}

impl Session {
    fn visit(&self) -> Result<Visit> {
        let (login, queries) = (&self.login, &self.shared.queries);
        queries.visit(
            "postgres",
            &login.credential,
            login.settings.time_limit(),
            Some(&self.closed),
        )
    }

    /// With no relations and settings.
    fn identity(&self) -> Database {
        let (relations, settings) = Default::default();
        Database {
            user: self.login.user.clone(),
            search_path: self.login.settings.search_path(),
            relations,
            settings,
        }
    }

    fn database(&self) -> Result<Database> {
        let Visit { engine, caller, wanted: _wanted } = self.visit()?;
        Ok(Database {
            relations: engine.listing(&caller)?,
            settings: self.login.settings.all(),
            ..self.identity()
        })
    }

    fn adapted(&self, statement: &Statement, visit: &Visit) -> Statement {
        let mut statement = statement.clone();
        dialect::adapt(&mut statement.syntax, &self.identity(), |it| {
            visit.engine.has_relation(it, &visit.caller)
        });
        statement
    }

    /// Adds the types that follow from the statement. If it has a mistake, running it says so.
    pub fn infer(&self, statement: &Statement, mut kinds: Vec<Option<Type>>) -> Vec<Option<Type>> {
        let described = self
            .visit()
            .and_then(|it| it.engine.describe(self.adapted(statement, &it), &it.caller));
        let mut found = Vec::from_iter(
            described.into_iter().flat_map(|it| it.parameters).map(|it| (it.0, Type::of(&it.1))),
        );
        let _ = visit_expressions(&statement.syntax, |expr| {
            if let Expr::AnyOp { right, .. } | Expr::AllOp { right, .. } = expr
                && let Expr::Value(it) = &**right
                && let Value::Placeholder(name) = &it.value
            {
                let known = found
                    .iter()
                    .find(|it| it.0 == name[1..])
                    .map_or(Scalar::Text.into(), |it| it.1);
                found.insert(0, (name[1..].into(), Type { is_array: true, ..known }));
            }
            ControlFlow::<()>::Continue(())
        });
        for (kind, number) in kinds.iter_mut().zip(1u32..) {
            *kind = kind.or(found.iter().find(|it| it.0 == number.to_string()).map(|it| it.1));
        }
        kinds
    }

    /// A statement's columns, before it has values.
    pub fn foresee(&self, command: &Command, kinds: &[Option<Type>]) -> Result<Option<Columns>> {
        Ok(Some(match command {
            Command::Query(statement) => {
                let (visit, text) = (self.visit()?, Type::from(Scalar::Text));
                let stand_in =
                    |kind: Type| parameters::from_text(Some(kind), kind.is_array.then_some("{}"));
                let statement = bound(self.adapted(statement, &visit), |at| {
                    Some(stand_in(kinds.get(at)?.unwrap_or(text)))
                })?;
                columns_of(&visit.engine.describe(statement, &visit.caller)?.columns)
            }
            Command::Catalog(query) => {
                columns_of(&query.sample(&self.database()?).map_err(of_catalog)?.schema())
            }
            Command::Show(name) => self.show(name)?.columns,
            Command::Fetch { name, is_move: false, .. } => {
                return Ok(self.cursor(name).map(|it| it.0));
            }
            _ => return Ok(None),
        }))
    }

    fn cursor(&self, name: &str) -> Option<(Columns, Formats)> {
        let portal = self.portals.get(name)?;
        Some((portal.rows.as_ref()?.columns.clone(), portal.formats.clone()))
    }

    fn show(&self, name: &str) -> Result<Rows> {
        let column = |values: Vec<&str>| -> ArrayRef { Arc::new(StringArray::from(values)) };
        let columns = match (self.login.settings.get(name), self.login.settings.all()) {
            (Some(value), _) => vec![(name, column(vec![value]))],
            (None, all) if name == "all" => {
                let (names, values) = all.iter().map(|it| (it.0.as_str(), it.1.as_str())).unzip();
                vec![("name", column(names)), ("setting", column(values))]
            }
            _ => {
                return Err(coded(
                    "42704",
                    format!("unrecognized configuration parameter \"{name}\""),
                ));
            }
        };
        Ok(Rows::whole(RecordBatch::try_from_iter(columns)?))
    }

    fn start(&self, command: &Command, values: &Values) -> Result<Option<Rows>> {
        Ok(Some(match command {
            Command::Query(statement) => {
                let visit = self.visit()?;
                let value = |at: usize| {
                    values.get(at).map(|(kind, text)| parameters::from_text(*kind, text.as_deref()))
                };
                let statement = bound(self.adapted(statement, &visit), value)?;
                *lock(&self.login.running) = Some(visit.caller.stop.clone());
                Rows::running(visit.engine.query(statement, &visit.caller)?, visit)
            }
            Command::Catalog(query) => {
                let values = Vec::from_iter(values.iter().map(|it| it.1.clone()));
                Rows::whole(query.run(&self.database()?, &values).map_err(of_catalog)?)
            }
            Command::Show(name) => self.show(name)?,
            _ => return Ok(None),
        }))
    }

    /// Starts the portal's query unless it has begun, and gives its columns if it has any.
    pub fn open(&mut self, portal: &mut Portal) -> Result<Option<Columns>> {
        let command = &portal.prepared.parsed.command;
        self.check_transaction(command)?;
        if let Command::Fetch { name, is_move: false, .. } = command {
            let (columns, formats) = self.cursor(name).unzip();
            if portal.formats.0.is_empty() {
                portal.formats = formats.unwrap_or_default();
            }
            return Ok(columns);
        }
        if portal.rows.is_none() {
            portal.rows = self.start(command, &portal.values)?;
            if let Some((rows, promised)) = portal.rows.as_mut().zip(portal.prepared.promised.get())
            {
                let is_same =
                    rows.columns.iter().map(|it| &it.0).eq(promised.iter().map(|it| &it.0));
                ensure!(is_same, coded(UNSUPPORTED, "cached plan must not change result type"));
                rows.columns.clone_from(promised);
            }
        }
        Ok(portal.rows.as_ref().map(|it| it.columns.clone()))
    }

    /// Runs an open portal, for `most` rows.
    pub fn run(&mut self, portal: &mut Portal, most: Option<u64>) -> Result<()> {
        let parsed = &portal.prepared.parsed;
        match (&mut portal.rows, &parsed.command) {
            (Some(rows), command) => {
                match rows.send(
                    &mut self.out,
                    Some(&portal.formats),
                    most.unwrap_or(u64::MAX),
                    &self.login.running,
                )? {
                    count if Some(count) == most => self.out.put(b's', &[]),
                    _ if matches!(command, Command::Show(_)) => self.complete(parsed.tag),
                    count => self.complete(&format!("SELECT {count}")),
                }
            }
            (_, Command::Empty) => self.out.put(b'I', &[]),
            (_, Command::Declare { name, is_held, is_binary, query }) => {
                let cursor = Portal::new(
                    portal.prepared.clone(),
                    Vec::new(),
                    Formats(vec![(*is_binary).into()]),
                );
                self.add_portal(
                    name,
                    Portal {
                        rows: self.start(query, &portal.values)?,
                        is_held: *is_held,
                        ..cursor
                    },
                )?;
                self.complete(parsed.tag);
            }
            (_, Command::Fetch { name, count, is_move }) => {
                let formats = (!is_move).then_some(&portal.formats);
                let count = self.with_portal(name, |session, cursor| match &mut cursor.rows {
                    Some(rows) => {
                        rows.send(&mut session.out, formats, *count, &session.login.running)
                    }
                    None => Ok(0),
                })?;
                self.complete(&format!("{} {count}", parsed.tag));
            }
            _ => self.change(parsed)?,
        }
        Ok(())
    }
}
