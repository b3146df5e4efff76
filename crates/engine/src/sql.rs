//! Users' queries.

mod answer;
mod cache;
mod completeness;
mod listing;
mod planning;
mod record;
mod relations;

use std::sync::Arc;

use anyhow::{Result, bail};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use penstock_project::{Name, Settings, Site, SqlDialect};
use penstock_query::{Effort, FileRejects, FileTable, Parameters, Session, is_out_of_memory};
use penstock_store::Lake;
use penstock_views::Partials;

pub use answer::{Answer, Caveat};

use crate::workloads::Workloads;
use crate::{Caller, Engine};
use answer::query_error;
use cache::{Cache, Filling};
use record::Record;

/// What only a server has.
pub(crate) struct Serving {
    workloads: Workloads,
    partials: Partials,
    cache: Arc<Cache>,
}

impl Serving {
    pub fn new(settings: &Settings, lake: &Lake, threads: usize) -> Result<Self> {
        Ok(Serving {
            workloads: Workloads::new(settings, lake, threads)?,
            partials: Partials::default(),
            cache: Cache::new(settings.result_cache).into(),
        })
    }
}

/// One parsed statement.
#[derive(Clone)]
pub struct Statement {
    pub syntax: ast::Statement,
    pub(crate) site: Site,
}

impl Statement {
    /// Whether `sql` ends with a semicolon that is not in a string or a comment.
    pub fn is_finished(sql: &str) -> bool {
        let tokens = Tokenizer::new(&SqlDialect, sql).tokenize().unwrap_or_default();
        tokens.iter().rfind(|token| !matches!(token, Token::Whitespace(_)))
            == Some(&Token::SemiColon)
    }

    pub fn parse(sql: &str) -> Result<Vec<Statement>> {
        let site = Site::of_text("query", sql);
        Ok(penstock_query::parse(&site.file)?
            .into_iter()
            .map(|syntax| Statement { syntax, site: site.clone() })
            .collect())
    }

    pub fn one(sql: &str) -> Result<Statement> {
        let Ok([statement]) = <[_; 1]>::try_from(Statement::parse(sql)?) else {
            bail!("expected one statement");
        };
        Ok(statement)
    }

    pub fn bound(mut self, parameters: &Parameters) -> Result<Statement> {
        penstock_query::bind(&mut self.syntax, parameters, &self.site)?;
        Ok(self)
    }
}

/// What a statement gives and takes.
pub struct Description {
    pub columns: SchemaRef,
    /// The types that follow from the statement, by the name after the `$`.
    pub parameters: Vec<(String, DataType)>,
}

impl Engine {
    /// Runs a statement on everything that has been acknowledged by now.
    pub fn query(&self, statement: Statement, caller: &Caller) -> Result<Answer> {
        let sql = statement.site.file.clone();
        self.recorded(&sql.text, caller, || Ok(statement))
    }

    /// The same for the one statement in `sql`.
    pub fn query_text(
        &self,
        sql: &str,
        parameters: &Parameters,
        caller: &Caller,
    ) -> Result<Answer> {
        self.recorded(sql, caller, || Statement::one(sql)?.bound(parameters))
    }

    /// Plans a statement, and runs nothing.
    pub fn describe(
        &self,
        Statement { syntax, site }: Statement,
        caller: &Caller,
    ) -> Result<Description> {
        let session = self.session_of(caller);
        let catalog =
            self.catalog(&session, &self.state()?, self.named_by(&syntax).as_ref(), caller)?;
        let plan = session.plan(&catalog, syntax, &site)?;
        let types = plan.get_parameter_types().map_err(query_error)?.into_iter();
        Ok(Description {
            columns: plan.schema().inner().clone(),
            parameters: types.filter_map(|(name, kind)| Some((name[1..].into(), kind?))).collect(),
        })
    }

    fn session_of(&self, caller: &Caller) -> Session {
        let session =
            self.serving.as_ref().map_or(&self.session, |it| it.workloads.session(caller));
        session.until(&caller.stop)
    }

    fn recorded(
        &self,
        sql: &str,
        caller: &Caller,
        statement: impl FnOnce() -> Result<Statement>,
    ) -> Result<Answer> {
        let answer = || self.answer(statement()?, caller);
        let Some((serving, writer)) = self.serving.as_ref().zip(self.writer.as_ref()) else {
            return answer();
        };
        Record::new(&writer.custody, self.stopwatch(), caller, sql)
            .around(&serving.workloads, answer)
    }

    fn answer(&self, Statement { mut syntax, site }: Statement, caller: &Caller) -> Result<Answer> {
        let (session, named) = (self.session_of(caller), self.named_by(&syntax));
        if named.iter().flatten().any(|name| name.is_system() && caller.rights.reads_some_of(name))
        {
            // History that cannot be written must not keep anyone from reading why.
            let _ = self.write_history();
        }
        let (mut state, file_rejects) = (self.state()?, FileRejects::default());
        let details = self.details_for(&syntax, named.as_ref());
        self.apply_unflushed(&mut state, details)?;
        let slot = self.cache_slot(&session, &syntax, named.as_ref(), caller);
        if let Some(known) = slot.as_ref().and_then(|it| self.cached(it, &state)) {
            let (caveats, complete_through) = self.completeness(&state, &known.reading);
            let rows = Box::new(known.batches.clone().into_iter().map(Ok));
            let answer = Answer::new(known.schema.clone(), rows, known.reading.clone());
            return Ok(Answer { caveats, complete_through, is_cached: true, ..answer });
        }

        let mut catalog = self.catalog(&session, &state, named.as_ref(), caller)?;
        if caller.limits.is_none() {
            FileTable::add_all(
                &session,
                &mut syntax,
                &site,
                &self.folder,
                &mut catalog,
                &file_rejects,
            )?;
        }
        let (plan, reading) =
            self.prepare(&session, &state, &catalog, Statement { syntax, site }, caller)?;
        let start = |effort| {
            file_rejects.take();
            let mut rows = session.execute(&plan, effort)?;
            Ok((rows.next().transpose()?, rows))
        };
        // A hash join fills its table before it gives a row, so it can still be swapped unseen.
        let (first, rest) = match start(session.full_effort()) {
            Err(error) if is_out_of_memory(&error) => {
                start(Effort { hash_joins: false, ..session.full_effort() })
            }
            started => started,
        }
        .map_err(query_error)?;
        let (caveats, complete_through) = self.completeness(&state, &reading);
        let is_read = |name: &Name| reading.needed.contains(name) || reading.rollups.contains(name);
        let pins =
            self.relations(&state).filter(|it| is_read(&it.0)).map(|it| it.2.snapshot.clone());
        let (schema, rows) = (rest.schema.clone(), first.map(Ok).into_iter().chain(rest));
        Ok(Answer {
            caveats,
            complete_through,
            file_rejects,
            _pins: pins.collect(),
            filling: slot.and_then(|it| Filling::new(self, it, &state, &schema, &reading)),
            ..Answer::new(schema, Box::new(rows), reading.clone())
        })
    }
}
