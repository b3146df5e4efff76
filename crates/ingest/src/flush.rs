//! Commits a table's tail, with the log position and the marks that belong to it.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use penstock_project::hidden;
use penstock_store::threads::{lock, on_threads};
use penstock_store::{Chunk, KeyFile, Snapshot, TableWriter, Written, instants, with_schema};
use penstock_timeline::{Instant, Zone};

use crate::{Intake, Loader, Stored, keyed};

/// A tail gets a thread for each part of this size.
const BYTES_PER_THREAD: usize = 32 << 20;

impl Loader<'_> {
    /// `stored` must be what `intake` has last been given. It follows each commit that is known to
    /// have landed.
    pub fn flush(&self, stored: &mut Stored, intake: &Intake, now: Instant) -> Result<()> {
        self.complete(stored)?;
        let Some(sealed) = intake.seal(now, self.table.source_timeout) else { return Ok(()) };
        let begin = |table: &Snapshot| {
            let mut commit = table.begin("STREAMING UPDATE");
            commit.ledger.flushed.insert(sealed.log_id.clone(), sealed.through);
            commit
        };
        if !sealed.rejects.is_empty() {
            let mut commit = begin(&stored.rejected);
            Written { files: commit.add, touched: commit.changed } =
                self.write(&stored.rejected, &sealed.rejects)?;
            stored.rejected = stored.rejected.commit(commit)?;
        }
        let mut commit = begin(&stored.appended);
        match &stored.folded {
            Some(folded) => {
                keyed::apply_chunks(self, [&stored.appended, folded], &sealed.rows, &mut commit)?
            }
            None => {
                Written { files: commit.add, touched: commit.changed } =
                    self.write(&stored.appended, &sealed.rows)?
            }
        }
        let latest = |chunk: &Arc<Chunk>| {
            instants(&chunk.batch[hidden::INGESTED_AT], Zone::UTC).iter().copied().max()
        };
        commit.ledger.arrived.sent =
            sealed.rows.iter().map(latest).fold(commit.ledger.arrived.sent, Ord::max);
        (commit.ledger.keys, commit.ledger.sources) = (sealed.keys.kept, sealed.sources);
        (commit.ledger.senders, commit.ledger.replica) = (sealed.senders, sealed.replica);
        if let Some((numbers, content)) = sealed.keys.new {
            let name = stored.appended.attach("keys", content)?;
            commit.ledger.keys.push(KeyFile { name, numbers });
        }
        stored.appended = stored.appended.commit(commit)?;
        intake.confirm();
        self.complete(stored)
    }

    fn write(&self, table: &Snapshot, chunks: &[Arc<Chunk>]) -> Result<Written> {
        let bytes: usize = chunks.iter().map(|chunk| chunk.bytes).sum();
        let threads = self.threads.min(bytes.div_ceil(BYTES_PER_THREAD));
        let (writer, queue) = (TableWriter::new(table, &table.spec), Mutex::new((0..).zip(chunks)));
        on_threads(threads, || {
            loop {
                let Some((sequence, chunk)) = lock(&queue).next() else { return anyhow::Ok(()) };
                writer.push(sequence, with_schema(&chunk.batch, &table.spec.schema)?)?;
            }
        })?;
        Ok(writer.finish(threads)?)
    }
}
