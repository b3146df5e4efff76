//! The commands that a running server carries out in this process's place.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use penstock_engine::{LoadSource, Progress, RunReport, parse_time};
use penstock_project::OnChange;
use penstock_timeline::{BEGINNING, END, NULL_TIME, Range, Zone};
use serde::{Deserialize, Serialize};

use crate::arguments::{Backfill, Replay, ReportFormat, Times, TokenCommand};
use crate::executor::Executor;
use crate::{show, tokens};

#[derive(Serialize, Deserialize)]
pub enum Order {
    Run {
        trusts_clock: bool,
        drops: Vec<String>,
        resnapshots: Vec<String>,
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
    Token(TokenCommand),
    /// Prints an `Outstanding`, as JSON.
    Outstanding {
        relation: String,
        through: String,
        since: Option<i64>,
    },
}

/// What a command prints.
#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    pub stdout: String,
    pub stderr: String,
    pub has_failed: bool,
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
                | Order::Token(TokenCommand::List { .. })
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
            Order::Run { trusts_clock, drops, resnapshots } => {
                reporting(executor.run(trusts_clock, &drops, &resnapshots, progress)?)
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
            Order::Token(command) => executor.write(|engine| tokens::carry_out(command, engine)),
            Order::Outstanding { relation, through, since } => {
                let through = parse_time(&through, zone).map_err(Error::msg)?;
                printing(serde_json::to_string(
                    &executor.engine().outstanding(&relation, through, since)?,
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
