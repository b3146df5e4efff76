use std::path::PathBuf;
use std::time::Duration;

use chrono::{DateTime, Utc};
use clap::builder::PossibleValuesParser;
use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum, value_parser};
use penstock_timeline::{Period, Zone};
use penstock_workload::EXAMPLES;
use serde::{Deserialize, Serialize};

/// Raw events to trusted, fresh reports, from a folder of SQL.
#[derive(Parser)]
#[command(name = "penstock", version)]
pub struct Arguments {
    /// Run as if started in this folder
    #[arg(short = 'C', value_name = "DIR", global = true)]
    pub directory: Option<PathBuf>,

    /// Use the [env.NAME] section of penstock.toml
    #[arg(long, value_name = "NAME", global = true)]
    pub env: Option<String>,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make an example project with history, and serve it while traffic flows in
    Demo(Demo),
    /// Start a project, with a table inferred from each sample file
    Init {
        /// JSON, CSV, Parquet, Avro or log files, plain, gzip or zstd
        files: Vec<PathBuf>,
        /// Define a live copy of each table in this PostgreSQL database instead
        #[arg(long, value_name = "URL", conflicts_with = "files")]
        from: Option<String>,
    },
    /// Check the project; show what `run` would change and what a new event costs each view
    Plan {
        #[arg(long, value_enum, default_value_t)]
        format: ReportFormat,
        /// Check the project alone, with no lake, files or secrets
        #[arg(long)]
        offline: bool,
    },
    /// Apply the definitions, load new files, messages and changes, and refresh what is stale
    Run {
        /// Believe a clock that has jumped far ahead, so that closing and expiry go on
        #[arg(long)]
        trust_clock: bool,
        /// Delete the data of a table or view that is no longer defined; may be repeated
        #[arg(long, value_name = "NAME")]
        drop: Vec<String>,
        /// Copy a PostgreSQL table again, or all tables of a connection; may be repeated
        #[arg(long, value_name = "NAME")]
        resnapshot: Vec<String>,
    },
    /// Run continuously, and take events and queries
    Serve(Serve),
    /// Take events as a server does, and pass them on to servers or Kafka topics
    Relay(RelayOptions),
    /// Load files into a table, all or nothing, skipping content that is already loaded
    Load {
        table: String,
        /// Files to load, or - for standard input
        #[arg(required = true)]
        files: Vec<PathBuf>,
        /// Keep the rows loaded earlier from a file that has changed, and add the new ones
        #[arg(long, conflicts_with = "replace")]
        append: bool,
        /// Swap the rows loaded earlier from a file that has changed for the new ones
        #[arg(long)]
        replace: bool,
    },
    /// Query tables, views or files (FROM 'events.jsonl'); with no query, open a shell
    Sql {
        query: Option<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Show each relation's rows and rejects, how complete it is, and what holds it back
    Status {
        #[arg(long, value_enum, default_value_t)]
        format: ReportFormat,
    },
    /// Compute a view's published intervals again, and then the views that depend on them
    Backfill(Backfill),
    /// Return a view to the rows of its previous definition, without computing them
    Rollback {
        view: String,
        /// Apply the definition that a rollback took back after all
        #[arg(long)]
        undo: bool,
    },
    /// Run a table's rejected records through today's definition
    Replay(Replay),
    /// Block until a view or table is complete through a time
    Wait(Wait),
    /// Create, list or revoke the tokens of roles
    #[command(subcommand)]
    Token(TokenCommand),
    /// Print a table's columns as JSON Schema
    Schema {
        table: String,
        /// [default: the latest]
        #[arg(long, value_name = "N")]
        version: Option<usize>,
    },
    /// Run the cases in tests/, with no lake or secrets
    Test {
        /// Only the cases whose file, name or view has this in it
        filter: Option<String>,
    },
}

#[derive(Subcommand, Serialize, Deserialize)]
pub enum TokenCommand {
    /// Print a new token, which cannot be shown again
    Create {
        /// What the token is called in lists and in the history, and its user over Postgres
        name: String,
        /// A [roles.NAME] section of penstock.toml
        #[arg(long)]
        role: String,
        /// A value for $NAME in the role's filters; may be repeated
        #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
        set: Vec<(String, String)>,
        /// How long it lasts, such as '90 days' [default: until it is revoked]
        #[arg(long, value_name = "LENGTH", value_parser = length)]
        expires: Option<Duration>,
    },
    /// Show each token's role, values and expiry
    List {
        #[arg(long, value_enum, default_value_t)]
        format: ReportFormat,
    },
    /// End a token at once
    Revoke { name: String },
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("expected NAME=VALUE")
}

#[derive(Args, Serialize, Deserialize)]
pub struct Times {
    /// The start, such as 2024-03-01 or 2024-03-01T12:00:00Z [default: the beginning]
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub from: Option<String>,
    /// The end, which is left out [default: the end]
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub to: Option<String>,
}

#[derive(Args, Serialize, Deserialize)]
pub struct Backfill {
    pub view: String,
    #[command(flatten)]
    pub times: Times,
    /// Only show what would be computed
    #[arg(long)]
    pub dry_run: bool,
    /// Publish these intervals of this view even where an audit fails
    #[arg(long)]
    pub ignore_audits: bool,
}

#[derive(Args, Serialize, Deserialize)]
#[command(group(ArgGroup::new("range").args(["from", "to"]).multiple(true).requires("reparse")))]
pub struct Replay {
    pub table: String,
    /// Instead, read the stored rows again from what `keep_raw` kept
    #[arg(long)]
    pub reparse: bool,
    #[command(flatten)]
    pub times: Times,
}

#[derive(Args)]
pub struct Wait {
    #[arg(value_name = "VIEW")]
    pub relation: String,
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub through: String,
    /// Fail after this long, such as 90s or '2 hours' [default: never]
    #[arg(long, value_name = "LENGTH", value_parser = length)]
    pub timeout: Option<Duration>,
}

/// It stays text until the project's zone is known.
fn time(text: &str) -> Result<String, String> {
    penstock_engine::parse_time(text, Zone::UTC).map(|_| text.into())
}

fn length(text: &str) -> Result<Duration, &'static str> {
    let period: Period = text.parse().map_err(|()| "expected an amount and a unit, such as 90s")?;
    Ok(Duration::from_micros(period.nominal() as u64))
}

#[derive(Args)]
pub struct Demo {
    /// Where to make the project [default: penstock-demo]
    pub folder: Option<PathBuf>,
    #[arg(long, default_value = EXAMPLES[0].name, value_parser = PossibleValuesParser::new(EXAMPLES.map(|it| it.name)))]
    pub example: String,
    /// How many events the main table gets
    #[arg(long, default_value_t = 50_000)]
    pub rows: u64,
    /// How many hours they are spread over
    #[arg(long, default_value_t = 72, value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub hours: u32,
    /// The first event's time, in RFC 3339 [default: so that the last is about now]
    #[arg(long)]
    pub start: Option<DateTime<Utc>>,
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Only write the project and its data
    #[arg(long)]
    pub no_run: bool,
    /// Run the project, print a report and exit, without serving
    #[arg(long, conflicts_with = "no_run")]
    pub once: bool,
    /// Where to listen [default: 127.0.0.1:4141]
    #[arg(long, value_name = "ADDR")]
    pub http: Option<String>,
}

#[derive(Args)]
pub struct Serve {
    /// Where to listen [default: `http` in penstock.toml, or 127.0.0.1:4141]
    #[arg(long, value_name = "ADDR")]
    pub http: Option<String>,
    /// Also speak PostgreSQL's protocol here, such as 127.0.0.1:5432 [default: `postgres` in penstock.toml]
    #[arg(long, value_name = "ADDR")]
    pub postgres: Option<String>,
    /// Also speak Arrow Flight SQL here, such as 127.0.0.1:4143 [default: `flight` in penstock.toml]
    #[arg(long, value_name = "ADDR")]
    pub flight: Option<String>,
    /// Apply edits to the project as they are saved
    #[arg(long)]
    pub watch: bool,
    /// [default: text on a terminal, otherwise json]
    #[arg(long, value_enum)]
    pub log_format: Option<LogFormat>,
}

#[derive(Args)]
#[command(group = ArgGroup::new("upstream").required(true).args(["to", "config"]))]
pub struct RelayOptions {
    /// Pass every table on to this server or relay; repeat it for addresses to fail over to.
    /// If PENSTOCK_TOKEN is set, it is sent there and required here
    #[arg(long, value_name = "URL")]
    pub to: Vec<String>,
    /// A TOML file with connections, routes and topics to read
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where to listen [default: 127.0.0.1:4142]
    #[arg(long, value_name = "ADDR")]
    pub http: Option<String>,
    /// Acknowledge from a log in this folder, and deliver from there
    #[arg(long, value_name = "DIR")]
    pub spool: Option<PathBuf>,
    /// What this relay is called in `status` [default: the host's name]
    #[arg(long)]
    pub name: Option<String>,
    /// Trust these PEM certificates for --to, in place of the system's
    #[arg(long, value_name = "FILE", conflicts_with = "config")]
    pub tls_ca: Option<PathBuf>,
    /// [default: text on a terminal, otherwise json]
    #[arg(long, value_enum)]
    pub log_format: Option<LogFormat>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Args, Clone, Copy, Default)]
pub struct Output {
    #[arg(long, value_enum, default_value_t)]
    pub format: RowFormat,
    /// In CSV, do not put ' before text that a spreadsheet would run as a formula
    #[arg(long)]
    pub verbatim: bool,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum RowFormat {
    #[default]
    Table,
    Csv,
    Jsonl,
    Parquet,
}

#[derive(Clone, Copy, Default, ValueEnum, Serialize, Deserialize)]
pub enum ReportFormat {
    #[default]
    Text,
    Json,
}

impl ReportFormat {
    pub fn render(
        self,
        report: &impl Serialize,
        text: impl FnOnce() -> String,
    ) -> anyhow::Result<String> {
        Ok(match self {
            ReportFormat::Text => text(),
            ReportFormat::Json => serde_json::to_string_pretty(report)? + "\n",
        })
    }
}
