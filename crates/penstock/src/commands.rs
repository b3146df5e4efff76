//! The commands that a running server carries out in this process's place.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use penstock_engine::{Engine, LoadSource, Progress, RunReport, Service, parse_time};
use penstock_project::{Name, OnChange};
use penstock_timeline::{BEGINNING, END, NULL_TIME, Range, Zone};
use serde::{Deserialize, Serialize};

use crate::arguments::{Backfill, Replay, ReportFormat, Times};
use crate::show;

#[derive(Serialize, Deserialize)]
pub enum Order {
    Run {
        trusts_clock: bool,
        drops: Vec<String>,
    },
    /// Paths are absolute. Those that are marked hold the copy of a stream.
    Load {
        table: String,
        files: Vec<(PathBuf, bool)>,
        append: bool,
        replace: bool,
    },
    Status {
        format: ReportFormat,
    },
    Backfill(Backfill),
    Rollback {
        view: String,
        undo: bool,
    },
    Replay(Replay),
    /// Prints an `Outstanding`, as JSON.
    Outstanding {
        relation: String,
        through: String,
    },
}

/// What a command prints.
#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    pub stdout: String,
    pub stderr: String,
    pub has_failed: bool,
}

pub enum Executor<'a> {
    Own(Arc<Engine>),
    Server(&'a Service),
}

impl Executor<'_> {
    fn engine(&self) -> Arc<Engine> {
        match self {
            Executor::Own(engine) => engine.clone(),
            Executor::Server(service) => service.engine(),
        }
    }

    /// On the definitions that are running.
    fn write<T>(&self, command: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
        match self {
            Executor::Own(engine) => command(engine),
            Executor::Server(service) => service.write(command),
        }
    }

    /// On the definitions on disk.
    fn apply_edits(
        &self,
        command: impl FnOnce(&Engine) -> Result<()>,
        progress: &dyn Progress,
    ) -> Result<()> {
        match self {
            Executor::Own(engine) => command(engine),
            Executor::Server(service) => service.apply_edits(command, progress),
        }
    }

    fn run(
        &self,
        trusts_clock: bool,
        drops: &[String],
        progress: &dyn Progress,
    ) -> Result<RunReport> {
        let first = |engine: &Engine| {
            trusts_clock.then(|| engine.trust_clock());
            (!drops.is_empty()).then(|| engine.drop_undefined(drops)).transpose()?;
            drops.iter().for_each(|name| progress.say(&show::text([format!("{name}: dropped")])));
            Ok(())
        };
        match self {
            Executor::Own(engine) => first(engine).and_then(|()| engine.run(progress)),
            Executor::Server(service) => service.run(first, progress),
        }
    }

    fn backfill(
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
    fn rollback(&self, view: &str, undoes: bool, progress: &dyn Progress) -> Result<RunReport> {
        self.write(|engine| match undoes {
            true => engine.undo_rollback(view),
            false => engine
                .rollback(view)
                .map(|it| progress.say(&show::rollback(view, &it, engine.zone()))),
        })?;
        self.apply_edits(|_| Ok(()), progress)?;
        self.engine().catch_up(view, progress)
    }

    fn replay(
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

impl Times {
    fn range(&self, zone: Zone) -> Result<Range> {
        let read =
            |text: &Option<String>, or| text.as_ref().map_or(Ok(or), |it| parse_time(it, zone));
        let range = Range::new(
            read(&self.from, if self.to.is_some() { BEGINNING } else { NULL_TIME })
                .map_err(Error::msg)?,
            read(&self.to, END).map_err(Error::msg)?,
        );
        ensure!(!range.is_empty(), "--to must be after --from, as it is left out");
        Ok(range)
    }
}

impl Order {
    pub fn writes(&self) -> bool {
        !matches!(
            self,
            Order::Status { .. }
                | Order::Outstanding { .. }
                | Order::Backfill(Backfill { dry_run: true, .. })
        )
    }

    pub fn carry_out(self, executor: &Executor, progress: &dyn Progress) -> Result<Outcome> {
        let (zone, started) = (executor.engine().zone(), Instant::now());
        let printing = |stdout| Ok(Outcome { stdout, ..Outcome::default() });
        let follows_work = !matches!(&self, Order::Run { drops, .. } if drops.is_empty());
        let reporting = |report: RunReport| {
            let stderr =
                show::run(&report, executor.engine().zone(), started.elapsed(), follows_work);
            Ok(Outcome { stderr, has_failed: report.failures().count() > 0, ..Outcome::default() })
        };
        match self {
            Order::Run { trusts_clock, drops } => {
                reporting(executor.run(trusts_clock, &drops, progress)?)
            }
            Order::Load { table, files, append, replace } => {
                let source = |(path, is_copy)| {
                    if is_copy { LoadSource::Copy(path) } else { LoadSource::File(path) }
                };
                let sources = files.into_iter().map(source).collect();
                let on_change =
                    append.then_some(OnChange::Append).or(replace.then_some(OnChange::Replace));
                let report =
                    executor.write(|engine| engine.load(&table, sources, on_change, progress))?;
                Ok(Outcome { stderr: show::load(&table, &report), ..Outcome::default() })
            }
            Order::Status { format } => {
                let status = match executor {
                    Executor::Own(engine) => engine.status()?,
                    Executor::Server(service) => service.status()?,
                };
                printing(format.render(&status, || show::status(&status, zone))?)
            }
            Order::Backfill(Backfill { view, times, dry_run: true, .. }) => {
                printing(show::backfill(
                    &executor.engine().plan_backfill(&view, times.range(zone)?)?,
                    zone,
                    true,
                ))
            }
            Order::Backfill(Backfill { view, times, ignore_audits, .. }) => {
                reporting(executor.backfill(&view, times.range(zone)?, ignore_audits, progress)?)
            }
            Order::Rollback { view, undo } => reporting(executor.rollback(&view, undo, progress)?),
            Order::Replay(Replay { table, reparse, times }) => reporting(executor.replay(
                &table,
                reparse.then(|| times.range(zone)).transpose()?,
                progress,
            )?),
            Order::Outstanding { relation, through } => {
                let through = parse_time(&through, zone).map_err(Error::msg)?;
                printing(serde_json::to_string(
                    &executor.engine().outstanding(&relation, through)?,
                )?)
            }
        }
    }
}

/// Names each file in a way that any process can follow. A stream is copied first, as telling
/// known content from new may take a second look; its copy lasts as long as `copies` does.
pub fn locate(
    paths: Vec<PathBuf>,
    copies: &mut Vec<tempfile::NamedTempFile>,
) -> Result<Vec<(PathBuf, bool)>> {
    let locate = |path: PathBuf| {
        let mut stream: Box<dyn std::io::Read> = match path.as_os_str() {
            name if name == "-" => Box::new(std::io::stdin()),
            _ if fs_err::metadata(&path).map(|it| it.is_file() || it.is_dir())? => {
                return Ok((std::path::absolute(path)?, false));
            }
            _ => Box::new(fs_err::File::open(path)?),
        };
        let copy = copies.push_mut(tempfile::NamedTempFile::new()?);
        std::io::copy(&mut stream, copy)?;
        Ok((copy.path().into(), true))
    };
    paths.into_iter().map(locate).collect()
}
