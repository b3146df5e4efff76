//! Who carries a command out: this process's own engine, or a server's.

use std::sync::Arc;

use anyhow::Result;
use penstock_engine::{Engine, Progress, RunReport, Service};
use penstock_project::Name;
use penstock_timeline::Range;

use crate::show;

pub enum Executor<'a> {
    Own(Arc<Engine>),
    Server(&'a Service),
}

impl Executor<'_> {
    pub fn engine(&self) -> Arc<Engine> {
        match self {
            Executor::Own(engine) => engine.clone(),
            Executor::Server(service) => service.engine(),
        }
    }

    /// On the definitions that are running.
    pub fn write<T>(&self, command: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
        match self {
            Executor::Own(engine) => command(engine),
            Executor::Server(service) => service.write(command),
        }
    }

    /// On the definitions on disk.
    pub fn apply_edits(
        &self,
        command: impl FnOnce(&Engine) -> Result<()>,
        progress: &dyn Progress,
    ) -> Result<()> {
        match self {
            Executor::Own(engine) => command(engine),
            Executor::Server(service) => service.apply_edits(command, progress),
        }
    }

    pub fn run(
        &self,
        trusts_clock: bool,
        drops: &[String],
        resnapshots: &[String],
        progress: &dyn Progress,
    ) -> Result<RunReport> {
        let first = |engine: &Engine| {
            trusts_clock.then(|| engine.trust_clock());
            let slots = (!drops.is_empty()).then(|| engine.drop_undefined(drops)).transpose()?;
            drops.iter().for_each(|name| progress.say(&show::text([format!("{name}: dropped")])));
            for slot in slots.iter().flatten() {
                progress.say(&show::text([format!(
                    "warning: PostgreSQL keeps its log until you run SELECT pg_drop_replication_slot('{slot}')"
                )]));
            }
            engine.resnapshot(resnapshots)
        };
        match self {
            Executor::Own(engine) => first(engine).and_then(|()| engine.run(progress)),
            Executor::Server(service) => service.run(first, progress),
        }
    }

    pub fn backfill(
        &self,
        view: &str,
        range: Range,
        ignores_audits: bool,
        progress: &dyn Progress,
    ) -> Result<RunReport> {
        let start = |engine: &Engine| {
            let plan = engine.start_backfill(view, range, ignores_audits)?;
            progress.say(&show::backfill(&plan, engine.zone(), false));
            Ok(())
        };
        self.apply_edits(start, progress)?;
        if let Executor::Server(service) = self {
            service.await_backfill(view, progress)?;
        }
        let mut report = self.engine().catch_up(view, progress)?;
        if let Some(own) =
            report.views.iter_mut().find(|it| it.name == Name::parse(view).to_string())
        {
            own.error = own.error.take().or(self.engine().backfill_shortfall(view)?);
        }
        Ok(report)
    }

    /// An edit that restores the definition is applied only after the rollback.
    pub fn rollback(&self, view: &str, undoes: bool, progress: &dyn Progress) -> Result<RunReport> {
        self.write(|engine| match undoes {
            true => engine.undo_rollback(view),
            false => engine
                .rollback(view)
                .map(|it| progress.say(&show::rollback(view, &it, engine.zone()))),
        })?;
        self.apply_edits(|_| Ok(()), progress)?;
        self.engine().catch_up(view, progress)
    }

    pub fn replay(
        &self,
        table: &str,
        reparse: Option<Range>,
        progress: &dyn Progress,
    ) -> Result<RunReport> {
        let replay = |engine: &Engine| {
            progress.say(&show::replay(
                table,
                &engine.replay(table, reparse, progress)?,
                reparse.is_some(),
            ));
            Ok(())
        };
        self.apply_edits(replay, progress)?;
        self.engine().catch_up(table, progress)
    }
}
