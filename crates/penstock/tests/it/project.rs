//! A project in a temporary folder, with a clock that the test moves.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, bail};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use chrono::{DateTime, Utc};
use penstock_engine::{
    Access, Caller, Engine, Host, Identity, Outcomes, Parcel, Receipt, Refusal, Request, RunReport,
    Statement,
};
use penstock_timeline::{Instant, ManualClock};

pub struct Project {
    folder: tempfile::TempDir,
    pub clock: Arc<ManualClock>,
    pub host: Host,
}

pub fn instant(rfc_3339: &str) -> Instant {
    rfc_3339.parse::<DateTime<Utc>>().unwrap().timestamp_micros()
}

pub fn iso(instant: Instant) -> String {
    format!("{:?}", DateTime::from_timestamp_micros(instant).unwrap())
}

impl Project {
    pub fn empty() -> Self {
        let clock = Arc::new(ManualClock::new(instant("2025-01-01T00:00:00Z")));
        let host = Host { clock: clock.clone(), threads: 2, ..Host::default() };
        Project { folder: tempfile::tempdir().unwrap(), clock, host }
    }

    pub fn new(definitions: &str) -> Self {
        let project = Project::empty();
        project.write("penstock.toml", "");
        project.write("project.sql", definitions);
        project
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The file looks long finished, so no load waits for it to settle.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self.set_modified(name, instant("2025-01-01T00:00:00Z"));
    }

    pub fn append(&self, name: &str, content: impl AsRef<[u8]>) {
        let mut file = fs::File::options().create(true).append(true).open(self.path(name)).unwrap();
        file.write_all(content.as_ref()).unwrap();
    }

    pub fn set_modified(&self, name: &str, at: Instant) {
        let time = DateTime::from_timestamp_micros(at).unwrap();
        fs::File::open(self.path(name)).unwrap().set_modified(time.into()).unwrap();
    }

    pub fn open(&self, access: Access) -> Result<Engine> {
        Engine::open(self.folder.path(), None, access, &self.host)
    }

    /// Fails with the first table's or view's failure.
    pub fn run(&self) -> Result<RunReport> {
        succeeded(self.open(Access::Write)?.run(&())?)
    }

    pub fn rows(&self, sql: &str) -> Vec<String> {
        rows(&self.open(Access::Read).unwrap(), sql).unwrap()
    }

    /// The program itself, on the real clock.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_penstock"));
        command.arg("-C").arg(self.folder.path()).args(arguments).env("TZ", "Pacific/Chatham");
        command
    }
}

/// Each row as its values with spaces between.
pub fn rows(engine: &Engine, sql: &str) -> Result<Vec<String>> {
    let options = FormatOptions::default().with_null("NULL");
    let mut rows = Vec::new();
    for batch in engine.query(Statement::parse(sql)?.remove(0), &Caller::command_line())? {
        let batch = batch?;
        let columns =
            batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        let cell = |column: &ArrayFormatter, row| match column.value(row).to_string() {
            text if text.is_empty() => "(empty)".into(),
            text => text.replace('\n', "\\n").replace('\r', "\\r"),
        };
        let row =
            |row| columns.iter().map(|column| cell(column, row)).collect::<Vec<_>>().join(" ");
        rows.extend((0..batch.num_rows()).map(row));
    }
    Ok(rows)
}

pub fn send(
    engine: &Engine,
    table: &str,
    body: impl Into<Vec<u8>>,
    identity: Identity,
) -> Result<Receipt, Refusal> {
    futures::executor::block_on(
        engine.ingest(table, Request { body: body.into().into(), identity, ..Request::default() }),
    )
}

pub fn send_parcels(engine: &Engine, table: &str, parcels: Vec<Parcel>) -> Outcomes {
    futures::executor::block_on(engine.ingest_parcels(table, parcels)).unwrap()
}

/// What a server's threads do, once each.
pub fn tick(engine: &Engine) -> Result<RunReport> {
    engine.review_senders()?;
    engine.flush_due()?;
    let report = engine.refresh_due()?;
    engine.backfill_due()?;
    Ok(RunReport { chores: engine.keep_house_due()?, ..report })
}

pub fn succeeded(report: RunReport) -> Result<RunReport> {
    if let Some((_, error)) = report.failures().next() {
        bail!(error);
    }
    Ok(report)
}

pub fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}
