use std::sync::Arc;

use anyhow::{Result, anyhow};
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::DataFusionError;
use penstock_ingest::RejectNote;
use penstock_query::{FileRejects, is_out_of_memory, is_storage_failure, message};
use penstock_store::Snapshot;

use super::cache::Filling;
use super::planning::Reading;
use super::record::Record;
use crate::{Fault, Open, Time};

type Batches = Box<dyn Iterator<Item = Result<RecordBatch, DataFusionError>> + Send>;

/// A query's rows, computed as they are read.
pub struct Answer {
    pub schema: SchemaRef,
    /// Everything that the query reads is there up to this time.
    pub complete_through: Option<Time>,
    pub(super) batches: Batches,
    pub(super) reading: Arc<Reading>,
    pub(super) is_cached: bool,
    pub(super) filling: Option<Filling>,
    pub(super) caveats: Vec<Caveat>,
    pub(super) file_rejects: FileRejects,
    pub(super) record: Option<Record>,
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
    pub(super) fn new(schema: SchemaRef, batches: Batches, reading: Arc<Reading>) -> Self {
        let (complete_through, is_cached, filling, caveats, file_rejects, record, _pins) =
            Default::default();
        Answer {
            schema,
            complete_through,
            batches,
            reading,
            is_cached,
            filling,
            caveats,
            file_rejects,
            record,
            _pins,
        }
    }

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
        let next = match &self.record {
            Some(record) => record.meter.during(|| self.batches.next()),
            None => self.batches.next(),
        };
        let filling = self.filling.take();
        match next {
            Some(Ok(batch)) => {
                self.filling = filling.and_then(|it| it.with(&batch));
                self.record.iter_mut().for_each(|it| it.rows += batch.num_rows() as u64);
                Some(Ok(batch))
            }
            Some(Err(error)) => Some(Err(self
                .record
                .take()
                .into_iter()
                .fold(query_error(error), |error, it| it.fail(error)))),
            None => {
                filling.into_iter().for_each(Filling::finish);
                self.record.take().into_iter().for_each(Record::succeed);
                None
            }
        }
    }
}

pub(super) fn query_error(error: DataFusionError) -> anyhow::Error {
    if is_out_of_memory(&error) {
        let setting = "`query_memory` in penstock.toml, or its role's `memory`,";
        Fault::OutOfMemory.error(format!("the query needs more memory than {setting} allows"))
    } else if is_storage_failure(&error) {
        Fault::Storage.error(message(&error))
    } else {
        anyhow!(message(&error))
    }
}
