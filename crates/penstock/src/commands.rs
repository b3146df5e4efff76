//! The commands that a running server carries out in this process's place.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use penstock_engine::{Engine, LoadSource, Progress, Service};
use penstock_project::OnChange;
use serde::{Deserialize, Serialize};

use crate::arguments::ReportFormat;
use crate::show;

#[derive(Serialize, Deserialize)]
pub enum Order {
    Run {
        trusts_clock: bool,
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
}

/// What a command prints.
#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    pub stdout: String,
    pub stderr: String,
    pub has_failed: bool,
}

pub enum Executor<'a> {
    Own(Box<Engine>),
    Server(&'a Service),
}

impl Order {
    pub fn carry_out(self, executor: &Executor, progress: &dyn Progress) -> Result<Outcome> {
        use Executor::{Own, Server};
        let zone = || match executor {
            Own(engine) => engine.zone(),
            Server(service) => service.engine().zone(),
        };
        Ok(match self {
            Order::Run { trusts_clock } => {
                let started = Instant::now();
                let report = match executor {
                    Own(engine) => {
                        trusts_clock.then(|| engine.trust_clock());
                        engine.run(progress)?
                    }
                    Server(service) => service.run(trusts_clock, progress)?,
                };
                let (stderr, has_failed) =
                    (show::run(&report, zone(), started.elapsed()), report.failures().count() > 0);
                Outcome { stderr, has_failed, ..Outcome::default() }
            }
            Order::Load { table, files, append, replace } => {
                let source = |(path, is_copy)| {
                    if is_copy { LoadSource::Copy(path) } else { LoadSource::File(path) }
                };
                let sources = files.into_iter().map(source).collect();
                let on_change =
                    append.then_some(OnChange::Append).or(replace.then_some(OnChange::Replace));
                let report = match executor {
                    Own(engine) => engine.load(&table, sources, on_change, progress)?,
                    Server(service) => service.load(&table, sources, on_change, progress)?,
                };
                Outcome { stderr: show::load(&table, &report), ..Outcome::default() }
            }
            Order::Status { format } => {
                let status = match executor {
                    Own(engine) => engine.status()?,
                    Server(service) => service.status()?,
                };
                Outcome {
                    stdout: format.render(&status, || show::status(&status, zone()))?,
                    ..Outcome::default()
                }
            }
        })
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
