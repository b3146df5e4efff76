//! Users' queries.

use std::collections::HashSet;

use anyhow::{Result, anyhow};
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::tokenizer::{Span as SqlSpan, Token, Tokenizer};
use penstock_ingest::{RejectNote, specs};
use penstock_project::{Name, Site, SourceFile, SqlDialect};
use penstock_query::{
    Catalog, Effort, FileRejects, FileTable, Rows, StoredTable, is_out_of_memory, message,
};

use crate::state::State;
use crate::{Engine, Open};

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
        let site = Site { file: SourceFile::new("query", sql), span: SqlSpan::empty() };
        Ok(penstock_query::parse(&site.file)?
            .into_iter()
            .map(|syntax| Statement { syntax, site: site.clone() })
            .collect())
    }
}

/// A query's rows, computed as they are read.
pub struct Answer {
    pub schema: SchemaRef,
    first: Option<RecordBatch>,
    rest: Rows,
    caveats: Vec<Caveat>,
    file_rejects: FileRejects,
}

/// Something that the rows leave out.
pub enum Caveat {
    Open { view: String, open: Open },
    Behind { relation: String, why: String },
    Rejected { count: u64, first: RejectNote },
}

impl Answer {
    /// Complete once the rows have been read.
    pub fn into_caveats(mut self) -> Vec<Caveat> {
        self.caveats.extend(
            self.file_rejects
                .take()
                .into_iter()
                .map(|(count, first)| Caveat::Rejected { count, first }),
        );
        self.caveats
    }
}

impl Iterator for Answer {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        self.first.take().map(Ok).or_else(|| Some(self.rest.next()?.map_err(query_error)))
    }
}

fn query_error(error: datafusion::common::DataFusionError) -> anyhow::Error {
    match is_out_of_memory(&error) {
        true => anyhow!("the query needs more memory than `query_memory` in penstock.toml allows"),
        false => anyhow!(message(&error)),
    }
}

impl Engine {
    /// Runs a statement on what the lake holds now.
    pub fn query(&self, Statement { mut syntax, site }: Statement) -> Result<Answer> {
        let state = self.state()?;
        let (mut catalog, file_rejects) = (self.stored_catalog(&state), FileRejects::default());
        FileTable::add_all(
            &self.session,
            &mut syntax,
            &site,
            &self.folder,
            &mut catalog,
            &file_rejects,
        )?;
        let plan = self.session.plan(&catalog, syntax, &site)?;
        let start = |effort| {
            file_rejects.take();
            let mut rows = self.session.run(&plan, effort)?;
            Ok((rows.next().transpose()?, rows))
        };
        // A hash join fills its table before it gives a row, so it can still be swapped unseen.
        let (first, rest) = match start(self.session.full_effort()) {
            Err(error) if is_out_of_memory(&error) => {
                start(Effort { hash_joins: false, ..self.session.full_effort() })
            }
            started => started,
        }
        .map_err(query_error)?;
        let caveats = self.caveats(&state, &relations_scanned(&plan));
        Ok(Answer { schema: rest.schema.clone(), first, rest, caveats, file_rejects })
    }

    /// Everything with the columns that it is stored with, which a `run` may be about to change.
    fn stored_catalog(&self, state: &State) -> Catalog {
        let (mut catalog, definitions) = (Catalog::default(), &self.project.definitions);
        for (table, stored) in definitions.tables.iter().zip(&state.tables) {
            for ((name, _), snapshot) in
                specs(table, self.zone()).into_iter().zip(stored.snapshots())
            {
                catalog.add_table(name, snapshot.clone());
            }
        }
        for (view, snapshot) in self.views.iter().zip(&state.views) {
            catalog.add_materialized_view(view.name.clone(), snapshot.clone(), None);
        }
        for view in definitions.views.iter().filter(|view| !view.materialized) {
            match self.session.plan(&catalog, ast::Statement::Query(view.query.clone()), &view.site)
            {
                Ok(plan) => catalog.add_view(view.name.clone(), plan, view.query.to_string()),
                Err(_) => catalog.add_unavailable(view.name.clone()),
            }
        }
        catalog
    }

    fn caveats(&self, state: &State, scanned: &HashSet<Name>) -> Vec<Caveat> {
        let behind = |name: &Name, why: String| Caveat::Behind { relation: name.to_string(), why };
        let tables = self.project.definitions.tables.iter().zip(&state.tables);
        let unborn = tables.filter(|(table, stored)| {
            scanned.contains(&table.name) && stored.appended.version.is_none()
        });
        let mut caveats: Vec<Caveat> =
            unborn.map(|(table, _)| behind(&table.name, "not created yet".into())).collect();
        let (schedules, standings) = self.forecast(state);
        for (at, view) in
            self.views.iter().enumerate().filter(|(_, view)| scanned.contains(&view.name))
        {
            let status = self.view_status(at, &state.views[at], &schedules[at], &standings);
            caveats.extend(status.held_back_by.map(|why| behind(&view.name, why)));
            caveats.extend(status.open.map(|open| Caveat::Open { view: status.name, open }));
        }
        caveats
    }
}

fn relations_scanned(plan: &LogicalPlan) -> HashSet<Name> {
    let mut names = HashSet::new();
    let _ = plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            names.extend(StoredTable::of_scan(scan).map(|table| table.name));
        }
        Ok(TreeNodeRecursion::Continue)
    });
    names
}
