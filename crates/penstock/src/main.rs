//! The command line. Data goes to stdout; progress, summaries and notes go to stderr.

mod arguments;
mod cases;
mod commands;
mod control;
mod demo;
mod executor;
mod output;
mod progress;
mod relay;
mod serve;
mod shell;
mod show;
mod tokens;
mod wait;

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use penstock_engine::{Access, Caller, Engine, Host};
use penstock_project::SETTINGS_FILE;

use arguments::{Arguments, Command};
use commands::{Order, Outcome};
use control::Client;
use executor::Executor;
use progress::Bars;
use shell::Backend;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let thread = Caller::thread().spawn(|| execute(arguments)).expect("room for a thread");
    match thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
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
            eprint!("{}", show::error(&error));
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
    let (root, host, env) = (Path::new("."), Host::default(), env.as_deref());
    let open = |access| Engine::open(root, env, access, &host);
    match command {
        Command::Demo(demo) => return demo::run(&demo, &host),
        Command::Init { from: Some(url), .. } => {
            show::copied(&penstock_engine::init_from(root, &url)?)
        }
        Command::Init { files, .. } => show::started(&penstock_engine::init(root, &files, &host)?),
        Command::Serve(options) => {
            serve::run(&options, env, &host, tracing::Level::INFO, |_| Ok(()))?
        }
        Command::Relay(options) => relay::run(options, &host)?,
        Command::Plan { format, offline } => {
            let engine =
                if offline { Engine::offline(root, env, &host)? } else { open(Access::Read)? };
            let plan = engine.plan()?;
            io::stdout().write_all(
                format.render(&plan, || show::plan(&plan, engine.zone(), offline))?.as_bytes(),
            )?;
        }
        Command::Run { trust_clock, drop, resnapshot } => {
            return order(
                Order::Run { trusts_clock: trust_clock, drops: drop, resnapshots: resnapshot },
                env,
                &host,
            );
        }
        Command::Backfill(backfill) => return order(Order::Backfill(backfill), env, &host),
        Command::Rollback { view, undo } => {
            return order(Order::Rollback { view, undo }, env, &host);
        }
        Command::Replay(replay) => return order(Order::Replay(replay), env, &host),
        Command::Token(command) => return order(Order::Token(command), env, &host),
        Command::Wait(wait) => wait::run(wait, env, &host)?,
        Command::Test { filter } => return cases::run(filter.as_deref(), env, &host),
        Command::Schema { table, version } => {
            writeln!(io::stdout(), "{:#}", open(Access::Read)?.json_schema(&table, version)?)?
        }
        Command::Status { format } => return order(Order::Status { format }, env, &host),
        Command::Load { table, files, append, replace } => {
            let mut copies = Vec::new();
            let files = commands::locate(files, &mut copies)?;
            return order(Order::Load { table, files, append, replace }, env, &host);
        }
        Command::Sql { query, output } => {
            let backend = match Client::find(env)? {
                Some(server) => Backend::Server(server),
                None if root.join(SETTINGS_FILE).exists() || env.is_some() => {
                    Backend::Own(open(Access::Read)?.into())
                }
                None => Backend::Own(Engine::without_project(root, &host)?.into()),
            };
            match query {
                Some(sql) => backend.answer(&sql, output)?,
                None if io::stdin().is_terminal() => shell::interact(&backend, output)?,
                None => backend.answer(&io::read_to_string(io::stdin())?, output)?,
            }
        }
    }
    Ok(true)
}

fn order(order: Order, environment: Option<&str>, host: &Host) -> Result<bool> {
    let outcome = outcome(order, environment, host)?;
    eprint!("{}", outcome.stderr);
    io::stdout().write_all(outcome.stdout.as_bytes())?;
    Ok(!outcome.has_failed)
}

/// Through the project's server, if one is running.
fn outcome(order: Order, environment: Option<&str>, host: &Host) -> Result<Outcome> {
    if let Some(server) = Client::find(environment)? {
        return server.order(order, &Bars::new());
    }
    let access = if order.writes() { Access::Write } else { Access::Read };
    let engine = Engine::open(Path::new("."), environment, access, host)?;
    order.carry_out(&Executor::Own(engine.into()), &Bars::new())
}
