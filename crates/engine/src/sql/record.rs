//! A server's account of one query.

use std::sync::Arc;

use anyhow::{Error, Result};
use penstock_project::Name;
use penstock_query::Meter;
use penstock_store::threads::lock;
use serde_json::{Value, json};

use super::Answer;
use super::planning::Reading;
use crate::history::{self, Stopwatch, ends, shortened};
use crate::workloads::Workloads;
use crate::writer::Custody;
use crate::{Caller, Fault};

/// Its rows in `system.queries` and `system.reads` are added when this is dropped.
pub(super) struct Record {
    custody: Arc<Custody>,
    started: Stopwatch,
    caller: Caller,
    sql: String,
    pub meter: Arc<Meter>,
    pub rows: u64,
    queued_ms: f64,
    /// With whether the cache had the result.
    reading: Option<(Arc<Reading>, bool)>,
    /// `None` if its reader left before the end.
    outcome: Option<Result<(), (Fault, String)>>,
}

impl Record {
    pub fn new(custody: &Arc<Custody>, started: Stopwatch, caller: &Caller, sql: &str) -> Self {
        Record {
            custody: custody.clone(),
            started,
            caller: caller.clone(),
            sql: shortened(sql).into(),
            meter: Meter::new(caller.limits.and_then(|it| it.scan_bytes)),
            rows: 0,
            queued_ms: 0.0,
            reading: None,
            outcome: None,
        }
    }

    /// Starts the query in its turn.
    pub fn around(
        mut self,
        workloads: &Workloads,
        start: impl FnOnce() -> Result<Answer>,
    ) -> Result<Answer> {
        let turn = workloads.admit(&self.caller);
        self.queued_ms = self.started.milliseconds();
        match turn.and_then(|turn| Ok((self.meter.during(start)?, turn))) {
            Ok((answer, turn)) => {
                *lock(&self.caller.turn) = Some(turn);
                self.reading = Some((answer.reading.clone(), answer.is_cached));
                Ok(Answer { record: Some(self), ..answer })
            }
            Err(error) => Err(self.fail(error)),
        }
    }

    pub fn succeed(mut self) {
        self.outcome = Some(Ok(()));
    }

    /// Gives the cause of `error`, if that is a limit.
    pub fn fail(mut self, error: Error) -> Error {
        let error = if self.caller.stop.is_cancelled() {
            self.caller.interruption()
        } else if self.meter.has_read_too_much() {
            Fault::ScanLimit.error("the query reads more bytes than `max_scan` allows; narrow its time range or columns")
        } else {
            error
        };
        self.outcome = Some(Err((Fault::of(&error), format!("{error:#}"))));
        error
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        lock(&self.caller.turn).take();
        let left = || Err((Fault::of(&self.caller.interruption()), String::new()));
        let (outcome, error) = match self.outcome.take().unwrap_or_else(left) {
            Ok(()) => ("ok", None),
            Err((Fault::Timeout, _)) => ("timeout", None),
            Err((Fault::Cancelled, _)) => ("cancelled", None),
            Err((Fault::Busy, error)) => ("refused", Some(error)),
            Err((_, error)) => ("failed", Some(error)),
        };
        let (Caller { interface, rights, limits, .. }, id) =
            (&self.caller, uuid::Uuid::new_v4().to_string());
        let add = |table, mut row: Value| {
            row["query_id"] = json!(id);
            row["interface"] = json!(interface);
            row["team"] = json!(rights.team());
            row["role"] = json!(rights.token().map(|it| &it.role));
            row["token"] = json!(rights.token().map(|it| &it.name));
            self.custody.history.add(table, row);
        };
        let (reading, is_cached) = self.reading.take().unzip();
        let rollups: Vec<String> =
            reading.iter().flat_map(|it| &it.rollups).map(Name::to_string).collect();
        let (started_at, duration_ms) = (self.started.started_at, self.started.milliseconds());
        self.custody.metrics.count_query(outcome, duration_ms / 1000.0);
        add(
            history::QUERIES,
            json!({
                "started_at": started_at, "sql": self.sql, "duration_ms": duration_ms, "rows": self.rows,
                "outcome": outcome, "error": error.as_deref().map(shortened),
                "class": limits.map(|it| it.class.name()), "cached": is_cached == Some(true),
                "rollups": (!rollups.is_empty()).then(|| rollups.join(", ")), "queued_ms": self.queued_ms,
                "cpu_ms": self.meter.cpu_time().as_secs_f64() * 1000.0, "scanned_bytes": self.meter.bytes(),
            }),
        );
        for (view, range) in reading.iter().flat_map(|it| &it.published) {
            let [from, to] = ends(Some(*range));
            add(
                history::READS,
                json!({
                    "read_at": started_at, "relation": view.to_string(), "range_from": from, "range_to": to,
                }),
            );
        }
    }
}
