//! The tables in the schema `system`, and the logs and metrics that tell the same story. Rows wait
//! in memory for a few seconds, so a crash can lose the last of them.

mod tables;

use std::sync::{Arc, Mutex};

use anyhow::{Error, Result};
use arrow::array::RecordBatch;
use arrow::json::ReaderBuilder;
use penstock_ingest::{LoadReport, ReplayReport};
use penstock_project::Name;
use penstock_store::threads::lock;
use penstock_store::{TableSpec, TableWriter, Written};
use penstock_timeline::{Clock, Instant, MINUTE, Range, is_finite};
use penstock_views::RefreshReport;
use serde_json::{Value, json};

pub(crate) use tables::{
    QUERIES, READS, SCHEMA, STALE_READS, names, retentions, schema, specs, stale_reads,
};

use crate::state::Place;
use crate::writer::Custody;
use crate::{Chore, Engine};
use tables::{DELIVERIES, RESTATEMENTS, RUNS, TABLES};

/// How long after its time a row is still waited for.
pub(crate) const WAIT: i64 = MINUTE;
/// While the lake cannot be written, further rows are dropped.
const MAX_WAITING: usize = 100_000;
const MAX_TEXT_BYTES: usize = 4096;

pub(crate) fn batch_of(rows: &[Value], spec: &TableSpec) -> Result<Option<RecordBatch>> {
    let mut decoder = ReaderBuilder::new(spec.schema.clone())
        .with_batch_size(rows.len().max(1))
        .build_decoder()?;
    decoder.serialize(rows)?;
    Ok(decoder.flush()?)
}

/// The rows that are not written yet.
#[derive(Default)]
pub(crate) struct History([Mutex<Vec<Value>>; TABLES.len()]);

impl History {
    pub fn add(&self, table: usize, row: Value) {
        let mut rows = lock(&self.0[table]);
        if rows.len() < MAX_WAITING {
            rows.push(row);
        }
    }
}

#[derive(Clone)]
pub(crate) struct Stopwatch {
    clock: Arc<dyn Clock>,
    pub started_at: Instant,
    elapsed_then: i64,
}

impl Stopwatch {
    pub fn milliseconds(&self) -> f64 {
        (self.clock.elapsed() - self.elapsed_then) as f64 / 1000.0
    }
}

pub(crate) fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

/// `None` at an end that has no bound.
pub(crate) fn ends(range: Option<Range>) -> [Option<Instant>; 2] {
    [range.map(|it| it.start), range.map(|it| it.end)].map(|end| end.filter(|it| is_finite(*it)))
}

impl Custody {
    fn note_run(
        &self,
        relation: &Name,
        kind: &str,
        started: &Stopwatch,
        rows: Option<u64>,
        range: Option<Range>,
        error: Option<&str>,
    ) {
        let ([from, to], duration_ms) = (ends(range), started.milliseconds());
        if error.is_none() {
            tracing::info!(%relation, rows, duration_ms, "{kind} done");
        }
        self.history.add(RUNS, json!({
            "started_at": started.started_at, "relation": relation.to_string(), "kind": kind,
            "duration_ms": duration_ms, "rows": rows, "range_from": from, "range_to": to,
            "outcome": if error.is_some() { "failed" } else { "ok" }, "error": error.map(shortened),
        }));
    }
}

impl Engine {
    pub(crate) fn stopwatch(&self) -> Stopwatch {
        let clock = self.session.lake.clock.clone();
        Stopwatch { started_at: clock.now(), elapsed_then: clock.elapsed(), clock }
    }

    fn custody(&self) -> Option<&Custody> {
        self.writer.as_ref().map(|writer| &*writer.custody)
    }

    pub(crate) fn note_load(&self, table: &Name, started: Stopwatch, loaded: &Result<LoadReport>) {
        let Some(custody) = self.custody() else { return };
        match loaded {
            Ok(report) if report.files == 0 && report.topic.is_none() => {}
            Ok(report) => {
                custody.metrics.events_of(table).add(report.accepted, report.rejected, 0);
                custody.note_run(table, "load", &started, Some(report.accepted), None, None);
            }
            Err(error) => {
                custody.note_run(table, "load", &started, None, None, Some(&format!("{error:#}")))
            }
        }
    }

    pub(crate) fn note_copy(&self, table: &Name, started: &Stopwatch, report: &LoadReport) {
        let custody = self.custody().filter(|_| report.source_table.is_some());
        custody
            .inspect(|it| it.note_run(table, "load", started, Some(report.accepted), None, None));
    }

    pub(crate) fn note_replay(
        &self,
        table: &Name,
        started: Stopwatch,
        replayed: &Result<ReplayReport>,
    ) {
        let (rows, error) =
            (replayed.as_ref().ok(), replayed.as_ref().err().map(|it| format!("{it:#}")));
        self.custody().inspect(|it| {
            it.note_run(
                table,
                "replay",
                &started,
                rows.map(|it| it.accepted),
                None,
                error.as_deref(),
            )
        });
    }

    pub(crate) fn note_rollback(&self, view: &Name, started: Stopwatch, rows: u64) {
        self.custody()
            .inspect(|it| it.note_run(view, "rollback", &started, Some(rows), None, None));
    }

    pub(crate) fn note_refresh(&self, view: &Name, started: Stopwatch, done: &RefreshReport) {
        let Some(custody) = self.custody() else { return };
        let (failed, error) = (&done.failures.failed, done.failures.summary());
        let computed = done.published.union(&done.restated).union(failed);
        if done.late_events > 0 {
            custody.metrics.count_late(view, done.late_events);
            tracing::warn!(relation = %view, events = done.late_events, "left late events out of intervals that no longer change");
        }
        for finding in &done.failures.findings {
            custody.metrics.count_audit_failure(view, &finding.audit);
            tracing::warn!(relation = %view, audit = finding.audit, blocks = finding.blocks, "an audit did not pass");
        }
        // Intervals with no rows close all the time.
        if computed.is_empty() && error.is_none() {
            return;
        }
        if let Some(error) = error.as_ref().filter(|_| !failed.is_empty()) {
            tracing::error!(relation = %view, error, "intervals failed");
        }
        custody.metrics.count_refresh(view, error.is_none(), !done.restated.is_empty());
        custody.note_run(
            view,
            "refresh",
            &started,
            Some(done.rows),
            computed.hull(),
            error.as_deref(),
        );
        let causes: Vec<&str> = done.causes.iter().map(String::as_str).collect();
        let cause = (!causes.is_empty()).then(|| causes.join(", "));
        for range in done.restated.iter() {
            let ([from, to], now) = (ends(Some(range)), started.clock.now());
            custody.history.add(RESTATEMENTS, json!({
                "restated_at": now, "relation": view.to_string(), "range_from": from, "range_to": to, "cause": cause,
            }));
        }
    }

    /// `what` is a range and its revision, unless the destination could not be opened.
    pub(crate) fn note_delivery(
        &self,
        sink: &str,
        started: &Stopwatch,
        what: Option<(Range, i64)>,
        rows: Result<u64, &Error>,
    ) {
        let Some(custody) = self.custody() else { return };
        let ((range, revision), error) = (what.unzip(), rows.err().map(|it| format!("{it:#}")));
        let [from, to] = ends(range);
        custody.history.add(DELIVERIES, json!({
            "started_at": started.started_at, "sink": sink, "relation": self.settings().sinks[sink].view().to_string(),
            "range_from": from, "range_to": to, "revision": revision, "rows": rows.ok(),
            "duration_ms": started.milliseconds(), "outcome": if error.is_some() { "failed" } else { "ok" },
            "error": error.as_deref().map(shortened),
        }));
    }

    /// Not of the history itself, whose upkeep would then never end.
    pub(crate) fn note_chore(&self, table: &Name, started: Stopwatch, chore: &Chore) {
        let Some(custody) = self.custody().filter(|_| table.schema != SCHEMA) else { return };
        if let Some(expired) = &chore.expired {
            let range = Range::new(i64::MIN, expired.before.0);
            custody.note_run(table, "expiry", &started, Some(expired.rows), Some(range), None);
        }
        if chore.files_merged > 0 {
            custody.note_run(table, "compaction", &started, None, None, None);
        }
        if chore.error.is_some() {
            custody.note_run(table, "housekeeping", &started, None, None, chore.error.as_deref());
        }
    }

    /// Rows whose commit fails are lost: it may have landed, so trying again could double them.
    pub(crate) fn write_history(&self) -> Result<()> {
        let Some(writer) = &self.writer else { return Ok(()) };
        for ((at, waiting), (_, spec)) in
            writer.custody.history.0.iter().enumerate().zip(specs(self.zone()))
        {
            let place = Place::Derived(self.views.len() + at);
            // An earlier release stored fewer columns.
            let lacks_columns =
                |it: &TableSpec| it.schema.fields().len() < spec.schema.fields().len();
            if lock(waiting).is_empty() && !lacks_columns(&writer.latest(place).spec) {
                continue;
            }
            self.change(place, |table| {
                let batch = batch_of(&std::mem::take(&mut *lock(waiting)), &spec)?;
                let mut commit = table.begin("WRITE");
                if lacks_columns(&table.spec) {
                    commit.spec = spec.clone();
                } else if batch.is_none() {
                    return Ok(());
                }
                let writer = TableWriter::new(table, &spec);
                batch.map(|it| writer.push(0, it)).transpose()?;
                Written { files: commit.add, touched: commit.changed } = writer.finish(1)?;
                *table = table.commit(commit)?;
                Ok(())
            })?;
        }
        Ok(())
    }
}
