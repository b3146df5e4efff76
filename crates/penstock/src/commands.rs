//! The commands that a running server carries out in this process's place.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use penstock_engine::{Engine, LoadSource, Progress, Service, parse_time};
use penstock_project::OnChange;
use penstock_timeline::{END, NULL_TIME, Range, Zone};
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

    /// A `run` of the definitions on disk, after `first`. What that says is not lost if the run fails.
    fn run(
        &self,
        first: impl FnOnce(&Engine) -> Result<String>,
        progress: &dyn Progress,
    ) -> Outcome {
        let (started, mut said) = (Instant::now(), String::new());
        let first = |engine: &Engine| first(engine).map(|text| said = text);
        let report = match self {
            Executor::Own(engine) => first(engine).and_then(|()| engine.run(progress)),
            Executor::Server(service) => service.run(first, progress),
        };
        let (ending, has_failed) = match report {
            Ok(it) => {
                (show::run(&it, self.engine().zone(), started.elapsed()), it.failures().count() > 0)
            }
            Err(error) => (show::error(&error), true),
        };
        Outcome { stderr: said + &ending, has_failed, ..Outcome::default() }
    }

    /// The same, after something that has been done already.
    fn run_after(&self, said: String, progress: &dyn Progress) -> Outcome {
        let outcome = self.run(|_| Ok(String::new()), progress);
        Outcome { stderr: said + &outcome.stderr, ..outcome }
    }

    fn backfill(
        &self,
        Backfill { view, times, dry_run, ignore_audits }: Backfill,
        progress: &dyn Progress,
    ) -> Result<Outcome> {
        let zone = self.engine().zone();
        let range = times.range(zone)?;
        if dry_run {
            let stdout = show::backfill(&self.engine().plan_backfill(&view, range)?, zone, true);
            return Ok(Outcome { stdout, ..Outcome::default() });
        }
        let start = |engine: &Engine| {
            Ok(show::backfill(&engine.start_backfill(&view, range, ignore_audits)?, zone, false))
        };
        let mut outcome = match self {
            Executor::Own(_) => self.run(start, progress),
            Executor::Server(service) => {
                let said = service.apply_edits(start, progress)?;
                service.await_backfill(&view, progress)?;
                self.run_after(said, progress)
            }
        };
        if !outcome.has_failed && self.engine().is_backfilling(&view)? {
            outcome.stderr +=
                "error: the backfill is held back, and goes on once its input is complete\n";
            outcome.has_failed = true;
        }
        Ok(outcome)
    }
}

impl Times {
    fn range(&self, zone: Zone) -> Result<Range> {
        let read =
            |text: &Option<String>, or| text.as_ref().map_or(Ok(or), |it| parse_time(it, zone));
        let range = Range::new(
            read(&self.from, NULL_TIME).map_err(Error::msg)?,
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
        let (zone, printing) =
            (executor.engine().zone(), |stdout| Ok(Outcome { stdout, ..Outcome::default() }));
        match self {
            Order::Run { trusts_clock, drops } => {
                let first = |engine: &Engine| {
                    trusts_clock.then(|| engine.trust_clock());
                    (!drops.is_empty()).then(|| engine.drop_undefined(&drops)).transpose()?;
                    Ok(show::text(drops.iter().map(|name| format!("{name}: dropped"))))
                };
                Ok(executor.run(first, progress))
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
            Order::Backfill(backfill) => executor.backfill(backfill, progress),
            Order::Rollback { view, undo: true } => Ok(executor
                .run(|engine| engine.undo_rollback(&view).map(|()| String::new()), progress)),
            Order::Rollback { view, .. } => {
                let done = executor.write(|engine| engine.rollback(&view))?;
                Ok(executor.run_after(show::rollback(&view, &done, zone), progress))
            }
            Order::Replay(Replay { table, reparse, times }) => {
                let range = reparse.then(|| times.range(zone)).transpose()?;
                let replay = |engine: &Engine| {
                    Ok(show::replay(&table, &engine.replay(&table, range, progress)?, reparse))
                };
                Ok(executor.run(replay, progress))
            }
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
