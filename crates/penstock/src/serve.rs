//! `penstock serve`, in the project that is the working directory.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::Result;
use penstock_engine::{Host, Service, Stop};
use penstock_project::Project;
use penstock_server::Door;
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::arguments::{LogFormat, Serve};
use crate::control::Socket;

/// Serves until a signal comes. `beside` is given the URL, and its result lasts until then.
pub fn run<T>(
    options: &Serve,
    environment: Option<&str>,
    host: &Host,
    level: Level,
    beside: impl FnOnce(&str) -> Result<T>,
) -> Result<()> {
    let root = Path::new(".");
    let project = Project::read(root, environment)?;
    let mut settings = project.settings.listeners.clone();
    settings.http = options.http.clone().unwrap_or(settings.http);
    settings.postgres = options.postgres.clone().or(settings.postgres);
    settings.flight = options.flight.clone().or(settings.flight);
    let door = Door::open(&settings, !project.settings.roles.is_empty(), root)?;
    start_logs(options.log_format, level);
    let service = Service::start(project, environment, host)?;
    let socket = Socket::open(environment, &service)?;
    let watch = options.watch.then(|| service.watch()).transpose()?;
    let mut server = door.serve(service.clone(), host.threads)?;
    let mut next_signal = server.signals()?;
    tracing::info!(url = server.url, "listening");
    let companion = beside(&server.url)?;

    next_signal(&service.failed);
    tracing::info!("stopping");
    // Every acknowledged event is in the log, so a second signal can end the process at once.
    std::thread::spawn(move || {
        next_signal(&Stop::new());
        std::process::exit(1);
    });
    drop(companion);
    server.drain();
    let stopped = service.stop();
    drop((watch, socket));
    // Its runtime still serves the wait for a second signal.
    std::mem::forget(server);
    stopped?;
    tracing::info!("stopped");
    Ok(())
}

pub fn start_logs(format: Option<LogFormat>, level: Level) {
    let is_terminal = io::stderr().is_terminal();
    let logs = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    // That library logs each message, and errors that it also returns.
    let wanted = Targets::new().with_default(level).with_target("pg_walstream", LevelFilter::OFF);
    let wanted = tracing_subscriber::registry().with(wanted);
    match format.unwrap_or(if is_terminal { LogFormat::Text } else { LogFormat::Json }) {
        LogFormat::Text => wanted.with(logs.with_ansi(is_terminal)).init(),
        LogFormat::Json => wanted.with(logs.json().flatten_event(true)).init(),
    }
}
