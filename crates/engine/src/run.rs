//! The commands that write: `run` and `load`.

use std::io::Read;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use penstock_ingest::{Input, LoadReport, Loader, Progress, Selection, Stored};
use penstock_project::{Diagnostic, Name, OnChange, Table};
use penstock_query::Rules;
use penstock_views::{Materialized, Schedule, Standings, refresh};

use crate::state::State;
use crate::status::{Open, blocker};
use crate::{Engine, Span};

#[derive(Default)]
pub struct RunReport {
    pub tables: Vec<TableRun>,
    pub views: Vec<ViewRun>,
}

pub struct TableRun {
    pub name: String,
    /// What applying the definition did.
    pub changes: Vec<String>,
    /// The table's `files`, if they match nothing and never have.
    pub unmatched: Option<String>,
    pub load: Result<LoadReport>,
}

#[derive(Default)]
pub struct ViewRun {
    pub name: String,
    pub was_rebuilt: bool,
    /// The view's inputs give it no intervals, so it is computed whole.
    pub is_whole: bool,
    pub rows: u64,
    pub published: Vec<Span>,
    pub restated: Vec<Span>,
    pub failed: Vec<Span>,
    pub error: Option<String>,
    /// The input whose failure holds some intervals back.
    pub held_by: Option<String>,
    pub open: Option<Open>,
}

impl RunReport {
    pub fn succeeded(&self) -> bool {
        self.tables.iter().all(|table| table.load.is_ok())
            && self.views.iter().all(|view| view.error.is_none())
    }
}

pub enum LoadSource {
    File(PathBuf),
    Stream(Box<dyn Read>),
}

impl Engine {
    /// Applies the definitions, loads what is new in every table's `files`, and refreshes what is
    /// stale. One table's or view's failure is in the report, and stops only its dependents.
    pub fn run(&self, progress: &dyn Progress) -> Result<RunReport> {
        let (mut state, changes) = self.state_for_writing()?;
        let mut report = RunReport::default();
        for ((table, stored), changes) in
            self.project.definitions.tables.iter().zip(&mut state.tables).zip(changes)
        {
            let inputs = self.folder.matching(&table.files);
            let matches_nothing =
                inputs.as_ref().is_ok_and(Vec::is_empty) && stored.appended.ledger.files.is_empty();
            let unmatched =
                (matches_nothing && !table.files.is_empty()).then(|| table.files.join(", "));
            let load = inputs.and_then(|inputs| {
                self.load_into(table, stored, inputs, Selection::Pattern, progress)
            });
            report.tables.push(TableRun { name: table.name.to_string(), changes, unmatched, load });
        }
        let mut standings = self.table_standings(&state, |at| report.tables[at].load.is_ok());
        for (at, snapshot) in state.views.iter_mut().enumerate() {
            let view = &self.views[at];
            let mut schedule = Schedule::new(view, snapshot, &standings);
            let mut run = self.refresh_view(view, snapshot, &mut schedule, &standings, progress);
            run.open = self.open_intervals(at, &schedule, &standings);
            standings.insert(view.name.clone(), schedule.standing(snapshot, false));
            report.views.push(run);
        }
        Ok(report)
    }

    fn refresh_view(
        &self,
        view: &Materialized,
        snapshot: &mut penstock_store::Snapshot,
        schedule: &mut Schedule,
        inputs: &Standings,
        progress: &dyn Progress,
    ) -> ViewRun {
        let (name, was_due_rebuild) = (view.name.to_string(), schedule.is_rebuild);
        let run = ViewRun {
            name,
            is_whole: view.is_whole(),
            held_by: blocker(view, schedule, inputs),
            ..ViewRun::default()
        };
        match refresh(&self.session, view, snapshot, schedule, inputs, progress) {
            Ok(done) => ViewRun {
                was_rebuilt: was_due_rebuild && !schedule.is_rebuild,
                rows: done.rows,
                published: Span::all(&done.published),
                restated: Span::all(&done.restated),
                failed: Span::all(&done.failed),
                error: done.error,
                ..run
            },
            Err(error) => ViewRun { error: Some(format!("{error:#}")), ..run },
        }
    }

    /// Loads `sources` into one table, all or nothing. Views catch up at the next `run`.
    pub fn load(
        &self,
        table: &str,
        sources: Vec<LoadSource>,
        on_change: Option<OnChange>,
        progress: &dyn Progress,
    ) -> Result<LoadReport> {
        let (name, definitions) = (Name::parse(table), &self.project.definitions);
        let Some(at) = definitions.tables.iter().position(|table| table.name == name) else {
            let known = definitions.tables.iter().map(|table| table.name.to_string());
            return Err(match definitions.views.iter().any(|view| view.name == name) {
                true => Diagnostic::new(format!("`{name}` is a view; only a table can be loaded")),
                false => Diagnostic::new(format!("unknown table `{table}`")).suggest(table, known),
            }
            .into());
        };
        // A stream is copied first, as telling known content from new may take a second look.
        let mut copies = Vec::new();
        let locate = |source| match source {
            LoadSource::File(path) if !path.exists() || path.is_file() || path.is_dir() => {
                self.folder.named(&path)
            }
            LoadSource::File(pipe) => self.copy_stream(&mut fs_err::File::open(pipe)?, &mut copies),
            LoadSource::Stream(mut stream) => self.copy_stream(&mut stream, &mut copies),
        };
        let inputs = sources.into_iter().map(locate).collect::<Result<_>>()?;
        let (mut state, _) = self.state_for_writing()?;
        self.load_into(
            &definitions.tables[at],
            &mut state.tables[at],
            inputs,
            Selection::Named(on_change),
            progress,
        )
    }

    fn copy_stream(
        &self,
        stream: &mut dyn Read,
        copies: &mut Vec<tempfile::NamedTempFile>,
    ) -> Result<Input> {
        let copy = copies.push_mut(tempfile::NamedTempFile::new()?);
        std::io::copy(stream, copy)?;
        Ok(Input { name: "stdin".into(), is_transient: true, ..self.folder.named(copy.path())? })
    }

    fn state_for_writing(&self) -> Result<(State, Vec<Vec<String>>)> {
        ensure!(self.lock.is_some(), "the project was opened for reading only");
        let state = self.state()?;
        let changes = self.check_definitions(&state)?;
        Ok((state, changes))
    }

    fn load_into(
        &self,
        table: &Table,
        stored: &mut Stored,
        inputs: Vec<Input>,
        selection: Selection,
        progress: &dyn Progress,
    ) -> Result<LoadReport> {
        self.apply_definition(table, stored)?;
        let (rules, threads) = (&Rules::new(&self.session, table)?, self.session.threads);
        Loader { table, folder: &self.folder, rules, sorter: &self.session, progress, threads }
            .load(stored, inputs, selection)
    }
}
