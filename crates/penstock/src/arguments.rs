use std::path::PathBuf;

use chrono::{DateTime, Utc};
use clap::builder::PossibleValuesParser;
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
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
        /// JSON, CSV, Parquet or log files, plain, gzip or zstd
        files: Vec<PathBuf>,
    },
    /// Check the project; show what `run` would change and what a new event costs each view
    Plan {
        #[arg(long, value_enum, default_value_t)]
        format: ReportFormat,
    },
    /// Apply the definitions, load new files and refresh what is stale
    Run {
        /// Believe a clock that has jumped far ahead, so that closing and expiry go on
        #[arg(long)]
        trust_clock: bool,
    },
    /// Run continuously, and take events and queries over HTTP
    Serve(Serve),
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
    /// Apply edits to the project as they are saved
    #[arg(long)]
    pub watch: bool,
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
