//! Users' queries.

mod answer;
mod relations;

use std::collections::HashSet;

use anyhow::{Result, bail};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use penstock_project::{Name, Site, SqlDialect};
use penstock_query::{
    Effort, FileRejects, FileTable, Parameters, STACK_BYTES, Stop, StoredTable, is_out_of_memory,
};
use penstock_timeline::{END, Instant, RangeSet, is_finite};
use penstock_views::Live;

pub use answer::{Answer, Caveat};

use crate::state::{Forecast, Place, State};
use crate::{Engine, Time, history};
use answer::{LogEntry, query_error};

/// One parsed statement.
pub struct Statement {
    syntax: ast::Statement,
    site: Site,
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

    fn one(sql: &str, parameters: &Parameters) -> Result<Statement> {
        let Ok([mut statement]) = <[_; 1]>::try_from(Statement::parse(sql)?) else {
            bail!("expected one statement");
        };
        penstock_query::bind(&mut statement.syntax, parameters, &statement.site)?;
        Ok(statement)
    }
}

/// Who asks.
#[derive(Clone)]
pub struct Caller {
    pub interface: &'static str,
    pub may_read_files: bool,
    pub stop: Stop,
    /// When the caller will cancel `stop`, if the query has not ended.
    pub deadline: Option<std::time::Instant>,
}

impl Caller {
    /// The user who runs Penstock.
    pub fn command_line() -> Self {
        Caller { interface: "cli", may_read_files: true, stop: Stop::new(), deadline: None }
    }

    /// For the thread that is to call the engine.
    pub fn thread() -> std::thread::Builder {
        std::thread::Builder::new().stack_size(STACK_BYTES)
    }

    /// Such a thread, which nobody joins. It does not end before it is detached: glibc can read the
    /// freed stack of one that ends just then (its bug 19951).
    pub fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
        let (_attached, detached) = std::sync::mpsc::channel::<()>();
        let thread = Self::thread().spawn(move || {
            work();
            let _ = detached.recv();
        });
        thread.map(drop)
    }
}

impl Engine {
    /// Runs a statement on everything that has been acknowledged by now.
    pub fn query(&self, statement: Statement, caller: &Caller) -> Result<Answer> {
        let sql = statement.site.file.clone();
        self.logged(&sql.text, caller, || self.answer(statement, caller))
    }

    /// The same for the one statement in `sql`.
    pub fn query_text(
        &self,
        sql: &str,
        parameters: &Parameters,
        caller: &Caller,
    ) -> Result<Answer> {
        self.logged(sql, caller, || self.answer(Statement::one(sql, parameters)?, caller))
    }

    fn logged(
        &self,
        sql: &str,
        caller: &Caller,
        answer: impl FnOnce() -> Result<Answer>,
    ) -> Result<Answer> {
        let entry =
            self.writer.as_ref().filter(|_| self.serving.is_some()).map(|writer| LogEntry {
                custody: writer.custody.clone(),
                started: self.stopwatch(),
                caller: caller.clone(),
                sql: sql.into(),
                rows: 0,
                outcome: None,
            });
        match answer() {
            Ok(answer) => Ok(Answer { entry, ..answer }),
            Err(error) => {
                entry.into_iter().for_each(|entry| entry.end(Some(&error)));
                Err(error)
            }
        }
    }

    fn answer(&self, Statement { mut syntax, site }: Statement, caller: &Caller) -> Result<Answer> {
        let session =
            self.serving.as_ref().map_or(&self.session, |it| &it.session).until(&caller.stop);
        let named = self.named_by(&syntax);
        if named.iter().flatten().any(|name| name.schema == history::SCHEMA) {
            // History that cannot be written must not keep anyone from reading why.
            let _ = self.write_history();
        }
        let (mut state, file_rejects) = (self.state()?, FileRejects::default());
        let details = self.details_for(&syntax, named.as_ref());
        self.apply_unflushed(&mut state, details)?;
        let mut catalog = self.stored_catalog(&session, &state, named)?;
        if caller.may_read_files {
            FileTable::add_all(
                &session,
                &mut syntax,
                &site,
                &self.folder,
                &mut catalog,
                &file_rejects,
            )?;
        }
        let plan = session.plan(&catalog, syntax, &site)?;
        let scanned = tables_scanned(&plan);
        let needed = self.upstream(scanned.iter().map(|(name, _)| name.clone()).collect());
        let is_needed = |name: &Name| needed.contains(name);
        let optimized = if scanned.iter().any(|(_, is_live)| *is_live) {
            let views =
                self.views.iter().zip(&state.derived).filter(|(view, _)| is_needed(&view.name));
            let partials = self.serving.as_ref().map(|serving| &serving.partials);
            let tables = self.table_standings(&state, is_needed, |_| true);
            Live::new(&session, tables, views, partials, state.now).expand(&plan)
        } else {
            session.optimize(&plan)
        };
        let plan = optimized.map_err(query_error)?;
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
        let (caveats, complete_through) =
            self.completeness(&state, &self.forecast(&state, is_needed), &scanned);
        let pins = self
            .relations(&state)
            .filter(|(name, ..)| is_needed(name))
            .map(|(.., it)| it.snapshot.clone());
        let schema = rest.schema.clone();
        Ok(Answer {
            schema,
            complete_through,
            first,
            rest,
            caveats,
            file_rejects,
            entry: None,
            _pins: pins.collect(),
        })
    }

    fn has_live(&self, view: &Name, forecast: &Forecast) -> bool {
        let read = self.upstream(HashSet::from([view.clone()]));
        !self.views.iter().any(|it| {
            read.contains(&it.name) && (it.is_script() || forecast.standings[&it.name].is_withdrawn)
        })
    }

    /// What the `scanned` relations leave out, and through when they are all complete.
    fn completeness(
        &self,
        state: &State,
        forecast: &Forecast,
        scanned: &HashSet<(Name, bool)>,
    ) -> (Vec<Caveat>, Option<Time>) {
        let (mut caveats, mut through) = (Vec::new(), END);
        let first_of = |open: &RangeSet| open.iter().next().map_or(END, |range| range.start);
        for (name, place, pinned) in self.relations(state) {
            let behind = |why| Caveat::Behind {
                relation: name.to_string(),
                why,
                needs_run: self.serving.is_none() && !forecast.standings[&name].is_withdrawn,
            };
            let is_scanned = |is_live| scanned.contains(&(name.clone(), is_live));
            if is_scanned(true) || is_scanned(false) {
                through = through.min(first_of(&forecast.standings[&name].open));
            }
            match place {
                _ if !is_scanned(false) => {}
                Place::Derived(at) if at < self.views.len() => {
                    let status = self.view_status(at, pinned, forecast);
                    through = through.min(forecast.schedule(at).published_through());
                    caveats.extend(status.held_back_by.map(behind));
                    caveats.extend(status.open.map(|open| Caveat::Open {
                        view: status.name,
                        open,
                        has_live: self.has_live(&name, forecast),
                    }));
                }
                Place::Table { .. } if pinned.snapshot.version.is_none() => {
                    caveats.push(behind("not created yet".into()))
                }
                _ => {}
            }
        }
        (caveats, Some(through).filter(|it: &Instant| is_finite(*it)).map(Time))
    }
}

/// Each with whether it is read live.
fn tables_scanned(plan: &LogicalPlan) -> HashSet<(Name, bool)> {
    let mut names = HashSet::new();
    let _ = plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            names.extend(StoredTable::of_scan(scan).map(|table| (table.name, table.is_live)));
        }
        Ok(TreeNodeRecursion::Continue)
    });
    names
}
