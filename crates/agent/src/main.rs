use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use clap::{Parser, ValueEnum};
use penstock_agent::{Input, Metrics, Mode, Settings, Shipper, StateFolder, Tailer, Waker};
use penstock_wire::MediaType;
use regex::bytes::Regex;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

/// A request under way gets this long at a stop. Nothing is lost without it.
const STOP_WAIT: Duration = Duration::from_secs(2);
const MOST_OPEN_FILES: u64 = 16_384;

/// Tails log files, and ships every line to Penstock once.
#[derive(Parser)]
#[command(name = "penstock-agent", version, arg_required_else_help = true)]
#[command(
    after_help = "The token is read from PENSTOCK_TOKEN, unless a config file or --token-file gives one."
)]
struct Arguments {
    /// Files to follow. Quote a pattern, so that later files match it too
    #[arg(value_name = "GLOB", requires = "table", required_unless_present = "config")]
    files: Vec<String>,
    /// A server or relay; repeat it for addresses to fail over to
    #[arg(long, value_name = "URL", required_unless_present = "config")]
    to: Vec<String>,
    /// The table that the files go to
    #[arg(long, value_name = "NAME", requires = "files")]
    table: Option<String>,
    /// A folder for what has been sent
    #[arg(long, value_name = "DIR", required_unless_present = "config")]
    state: Option<PathBuf>,
    /// A TOML file with these settings and several inputs
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Ship what is there, and exit
    #[arg(long)]
    once: bool,
    /// The files are whole: send a last line that has no newline too
    #[arg(long, requires = "once")]
    complete: bool,
    /// Lines that do not match this continue the record before them
    #[arg(long, value_name = "REGEX", requires = "files")]
    record_start: Option<Regex>,
    /// What the files are, where neither their names nor the table say
    #[arg(long, value_enum, requires = "files")]
    format: Option<Format>,
    /// What this agent is called in `_source` and `status` [default: the host's name]
    #[arg(long)]
    name: Option<String>,
    /// A file that holds the token
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Trust these PEM certificates in place of the system's
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Serve GET /metrics here, such as 127.0.0.1:4143
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Json,
    Csv,
}

impl Arguments {
    /// Flags override the config file.
    fn settings(self) -> Result<Settings> {
        let mut file = self.config.as_deref().map(Settings::read).transpose()?.unwrap_or_default();
        if let Some(table) = self.table {
            let format = self.format.map(|it| match it {
                Format::Json => MediaType::Json,
                Format::Csv => MediaType::Csv,
            });
            let input = Input { table, files: self.files, format, record_start: self.record_start };
            file.inputs.push_mut(input).anchor(&std::env::current_dir()?);
        }
        let token = self.token_file.map(fs_err::read_to_string).transpose()?;
        Ok(Settings {
            to: if self.to.is_empty() { file.to } else { self.to },
            token: token
                .map(|it| it.trim().into())
                .or(file.token)
                .or(penstock_wire::token_from_environment()),
            tls_ca: self.tls_ca.or(file.tls_ca),
            state: self.state.or(file.state),
            name: self.name.or(file.name),
            metrics: self.metrics.or(file.metrics),
            inputs: file.inputs,
        })
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let logs = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
    logs.with_ansi(std::io::stderr().is_terminal()).log_internal_errors(false).init();
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    let outcome = runtime.block_on(run(arguments));
    runtime.shutdown_background();
    outcome
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn run(arguments: Arguments) -> Result<()> {
    let (mode, are_complete) =
        (if arguments.once { Mode::Once } else { Mode::Follow }, arguments.complete);
    let settings = arguments.settings()?;
    let (upstream, tables) = (Arc::new(settings.upstream()?), settings.inputs_by_table()?);
    let state = settings
        .state
        .context("name a folder for the state, with --state DIR or `state` in the config file")?;
    let (folder, metrics) =
        (StateFolder::open(&state, settings.name.as_deref())?, Arc::new(Metrics::default()));
    if let Some(address) = &settings.metrics {
        serve_metrics(address, metrics.clone())
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
    }
    let open_limit = rlimit::increase_nofile_limit(MOST_OPEN_FILES)?.min(MOST_OPEN_FILES) as usize
        / 2
        / tables.len();
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (mut shippers, mut wakers) = (JoinSet::new(), Vec::new());
    for inputs in tables {
        let tailer =
            Tailer::open(inputs, folder.clone(), are_complete, open_limit, penstock_wire::now())?;
        let (upstream, metrics, waker) =
            (upstream.clone(), metrics.clone(), Waker::clone(wakers.push_mut(Waker::default())));
        shippers
            .spawn_blocking(move || Shipper::new(tailer, &upstream, &metrics, waker, mode).run());
    }
    let mut outcome = Ok(());
    loop {
        tokio::select! {
            ended = shippers.join_next() => {
                let Some(ended) = ended else { return outcome };
                outcome = outcome.and(ended?);
                if mode == Mode::Follow { break }
            }
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    wakers.iter().for_each(Waker::stop);
    let _ = tokio::time::timeout(STOP_WAIT, shippers.join_all()).await;
    if mode == Mode::Once { Err(anyhow!("stopped before all was sent")) } else { outcome }
}

async fn serve_metrics(address: &str, metrics: Arc<Metrics>) -> Result<()> {
    let listener = tokio::net::TcpListener::bind(address).await?;
    tracing::info!(url = format!("http://{}/metrics", listener.local_addr()?), "listening");
    let answer =
        async move || ([(CONTENT_TYPE, penstock_wire::METRICS_MEDIA_TYPE)], metrics.text());
    tokio::spawn(
        axum::serve(listener, axum::Router::new().route("/metrics", get(answer))).into_future(),
    );
    Ok(())
}
