use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::DataFusionError;
use penstock_ingest::RejectNote;
use penstock_query::{FileRejects, Rows, is_out_of_memory, message};
use penstock_store::Snapshot;

use crate::history::Stopwatch;
use crate::writer::Custody;
use crate::{Caller, Open, Time};

/// A query's rows, computed as they are read.
pub struct Answer {
    pub schema: SchemaRef,
    /// Everything that the query reads is there up to this time.
    pub complete_through: Option<Time>,
    pub(super) first: Option<RecordBatch>,
    pub(super) rest: Rows,
    pub(super) caveats: Vec<Caveat>,
    pub(super) file_rejects: FileRejects,
    pub(super) entry: Option<LogEntry>,
    /// Keeps vacuum from the files that are being read.
    pub(super) _pins: Vec<Arc<Snapshot>>,
}

/// Something that the rows leave out.
pub enum Caveat {
    Open { view: String, open: Open, has_live: bool },
    Behind { relation: String, why: String, needs_run: bool },
    Rejected { count: u64, first: RejectNote },
}

impl Answer {
    /// Complete once the rows have been read.
    pub fn into_caveats(mut self) -> Vec<Caveat> {
        let rejects = self.file_rejects.take().into_iter();
        self.caveats.extend(rejects.map(|(count, first)| Caveat::Rejected { count, first }));
        self.caveats
    }
}

impl Iterator for Answer {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let next =
            self.first.take().map(Ok).or_else(|| Some(self.rest.next()?.map_err(query_error)));
        match (&next, self.entry.as_mut()) {
            (Some(Ok(batch)), Some(entry)) => entry.rows += batch.num_rows() as u64,
            (ended, _) => {
                let error = ended.as_ref().and_then(|it| it.as_ref().err());
                self.entry.take().into_iter().for_each(|entry| entry.end(error));
            }
        }
        next
    }
}

pub(super) fn query_error(error: DataFusionError) -> anyhow::Error {
    match is_out_of_memory(&error) {
        true => anyhow!("the query needs more memory than `query_memory` in penstock.toml allows"),
        false => anyhow!(message(&error)),
    }
}

/// A query's row in `system.queries`, which is added when this is dropped.
pub(super) struct LogEntry {
    pub custody: Arc<Custody>,
    pub started: Stopwatch,
    pub caller: Caller,
    pub sql: String,
    pub rows: u64,
    /// `None` if it did not run to its end.
    pub outcome: Option<Result<(), String>>,
}

impl LogEntry {
    pub fn end(mut self, error: Option<&anyhow::Error>) {
        let outcome = error.map_or(Ok(()), |error| Err(format!("{error:#}")));
        self.outcome = Some(outcome).filter(|it| it.is_ok() || !self.caller.stop.is_cancelled());
    }
}

impl Drop for LogEntry {
    fn drop(&mut self) {
        let (outcome, error) = match &self.outcome {
            Some(Ok(())) => ("ok", None),
            Some(Err(error)) => ("failed", Some(error.as_str())),
            None if self.caller.deadline.is_some_and(|it| it <= Instant::now()) => {
                ("timeout", None)
            }
            None => ("cancelled", None),
        };
        self.custody.note_query(
            &self.started,
            self.caller.interface,
            &self.sql,
            self.rows,
            outcome,
            error,
        );
    }
}
