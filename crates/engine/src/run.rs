//! The commands that write: `run`, `load` and `replay`.

use std::path::PathBuf;

use anyhow::Result;
use penstock_ingest::{Input, LoadReport, Progress, ReplayReport, Selection};
use penstock_project::{Name, OnChange};
use penstock_timeline::Range;

use crate::pass::Pace;
use crate::{Engine, RunReport};

pub enum LoadSource {
    File(PathBuf),
    /// A file that holds what a stream gave, and will not be there again.
    Copy(PathBuf),
}

impl Engine {
    /// Applies the definitions, loads what is new in every table's `files`, refreshes what is
    /// stale and tidies up. One table's or view's failure is in the report, and stops only its
    /// dependents.
    pub fn run(&self, progress: &dyn Progress) -> Result<RunReport> {
        let changes = self.check_definitions(&self.state()?)?;
        let mut report = self.refresh_all(None, progress)?.with_changes(changes);
        report.sinks = self.deliver_all()?;
        report.chores = self.keep_house(Pace::Thorough)?;
        Ok(report)
    }

    /// As much of a `run` as a change in one table or view calls for: its dependents, and what
    /// they read.
    pub fn catch_up(&self, relation: &str, progress: &dyn Progress) -> Result<RunReport> {
        let name = Name::parse(relation);
        self.check_definitions(&self.state()?)?;
        let scope = self.upstream(self.downstream(&name).into_iter().chain([name]).collect());
        let mut report = self.refresh_all(Some(scope), progress)?;
        report.sinks = self.deliver_all()?;
        self.write_history().map(|()| report)
    }

    /// Loads `sources` into one table, all or nothing. Views catch up at the next `run`.
    pub fn load(
        &self,
        table: &str,
        sources: Vec<LoadSource>,
        on_change: Option<OnChange>,
        progress: &dyn Progress,
    ) -> Result<LoadReport> {
        let at = self.table_named(table)?;
        self.project.definitions.tables[at].refuse_other_input().map_err(anyhow::Error::msg)?;
        let locate = |source| match source {
            LoadSource::File(path) => self.folder.named(&path),
            LoadSource::Copy(path) => {
                Ok(Input { name: "stdin".into(), is_transient: true, ..self.folder.named(&path)? })
            }
        };
        let inputs = sources.into_iter().map(locate).collect::<Result<_>>()?;
        self.check_definitions(&self.state()?)?;
        let claim = self.writer()?.pacing.claim(&self.project.definitions.tables[at].name);
        let loaded = self.load_into(at, inputs, Selection::Named(on_change), progress);
        drop(claim);
        let noted = self.write_history();
        loaded.and_then(|report| noted.map(|()| report))
    }

    /// Runs a table's rejected records through today's definition, or with `reparse` its rows in
    /// that range. Views catch up at the next `run`.
    pub fn replay(
        &self,
        table: &str,
        reparse: Option<Range>,
        progress: &dyn Progress,
    ) -> Result<ReplayReport> {
        let (at, started) = (self.table_named(table)?, self.stopwatch());
        let (table, writer) = (&self.project.definitions.tables[at], self.writer()?);
        self.check_definitions(&self.state()?)?;
        let _claim = writer.pacing.claim(&table.name);
        let replayed = self.change_table(at, progress, |loader, stored| {
            self.apply_definition(at, loader, stored)?;
            loader.flush(stored, &writer.tables[at].intake, self.timekeeper.read().now)?;
            match reparse {
                Some(range) => loader.reparse(stored, &range.into()),
                None if table.is_its_files() => {
                    loader.reload(stored, self.folder.matching(&table.files)?)
                }
                None => loader.replay(stored),
            }
        });
        self.note_replay(&table.name, started, &replayed);
        replayed
    }

    pub(crate) fn load_into(
        &self,
        at: usize,
        inputs: Vec<Input>,
        selection: Selection,
        progress: &dyn Progress,
    ) -> Result<LoadReport> {
        let (name, started) = (&self.project.definitions.tables[at].name, self.stopwatch());
        let loaded = self.change_table(at, progress, |loader, stored| {
            self.apply_definition(at, loader, stored)?;
            loader.load(stored, inputs, selection)
        });
        self.note_load(name, started, &loaded);
        loaded
    }
}
