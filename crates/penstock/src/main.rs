//! The command line. Data goes to stdout; progress, summaries and notes go to stderr.

mod arguments;
mod demo;
mod output;
mod progress;
mod shell;
mod show;

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use penstock_engine::{Access, Engine, Host, LoadSource};
use penstock_project::{OnChange, SETTINGS_FILE};

use arguments::{Arguments, Command, ReportFormat};
use progress::Bars;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    match execute(Arguments::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        // The reader of our output, such as `head`, has seen enough.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            show::error(&error);
            ExitCode::FAILURE
        }
    }
}

/// Says whether the command succeeded. If not, it has already said why.
fn execute(Arguments { directory, env, command }: Arguments) -> Result<bool> {
    if let Some(directory) = &directory {
        if matches!(command, Command::Init { .. }) {
            fs_err::create_dir_all(directory)?;
        }
        std::env::set_current_dir(directory)
            .with_context(|| format!("cannot enter {}", directory.display()))?;
    }
    let (root, host) = (Path::new("."), Host::default());
    let open = |access| Engine::open(root, env.as_deref(), access, &host);
    match command {
        Command::Demo(demo) => return demo::run(&demo, &host),
        Command::Run => return run(&open(Access::Write)?),
        Command::Init { files } => show::started(&penstock_engine::init(root, &files, &host)?),
        Command::Plan { format } => {
            let engine = open(Access::Read)?;
            let plan = engine.plan()?;
            report(format, &plan, || show::plan(&plan, engine.zone()))?;
        }
        Command::Status { format } => {
            let engine = open(Access::Read)?;
            let status = engine.status()?;
            report(format, &status, || show::status(&status, engine.zone()))?;
        }
        Command::Load { table, files, append, replace } => {
            let source = |path| match path {
                path if path == Path::new("-") => LoadSource::Stream(Box::new(io::stdin())),
                path => LoadSource::File(path),
            };
            let on_change =
                append.then_some(OnChange::Append).or(replace.then_some(OnChange::Replace));
            let sources = files.into_iter().map(source).collect();
            let loaded = open(Access::Write)?.load(&table, sources, on_change, &Bars::new())?;
            show::load(&table, &loaded);
        }
        Command::Sql { query, output } => {
            let is_project = root.join(SETTINGS_FILE).exists() || env.is_some();
            let engine = if is_project {
                open(Access::Read)?
            } else {
                Engine::without_project(root, &host)?
            };
            match query {
                Some(sql) => shell::answer(&engine, &sql, output)?,
                None if io::stdin().is_terminal() => shell::interact(&engine, output)?,
                None => shell::answer(&engine, &io::read_to_string(io::stdin())?, output)?,
            }
        }
    }
    Ok(true)
}

fn run(engine: &Engine) -> Result<bool> {
    let started = Instant::now();
    let report = engine.run(&Bars::new())?;
    show::run(&report, engine.zone(), started.elapsed());
    Ok(report.succeeded())
}

fn report(
    format: ReportFormat,
    value: &impl serde::Serialize,
    text: impl FnOnce() -> String,
) -> Result<()> {
    let text = match format {
        ReportFormat::Text => text(),
        ReportFormat::Json => serde_json::to_string_pretty(value)? + "\n",
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
