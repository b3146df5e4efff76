//! All that a table holds: what is committed, and what the log has beyond that.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use penstock_store::{Chunk, Pinned, ReplicaState, Snapshot, SourceState, with_schema};
use penstock_timeline::{END, Instant};
use penstock_wal::{Segments, Sequence};

use super::entry::Entry;
use super::keys::{KeyFiles, Keys};
use super::senders::Senders;
use super::sources::Sources;
use crate::{Stored, Unflushed, keyed};

/// This many small chunks in a row are merged, so that a query has few to visit.
const SMALL_CHUNKS_MERGED: usize = 32;

pub(super) struct Contents {
    pub stored: Stored,
    log_id: String,
    /// The last record of the log.
    pub last: Sequence,
    rows: Tail,
    rejects: Tail,
    /// A keyed table's `rows`, shared by the queries that see the same ones.
    unflushed: Option<Arc<Unflushed>>,
    /// With the record that it is from.
    replica: Option<(Sequence, ReplicaState)>,
    pub keys: Keys,
    pub sources: Sources,
    pub senders: Senders,
    /// Runs ahead of the ledger's while rows are being expired.
    pub floor: Option<Instant>,
    pub earliest_being_logged: Instant,
    /// The last record that a flush has taken, and when. No chunk may straddle it.
    sealed: (Sequence, i64),
    /// The last record that this process has seen a commit succeed for. A commit that it has only
    /// found may not be synced, so the log is not trimmed for that.
    pub confirmed: Sequence,
    waiting_since: Option<i64>,
}

/// Chunks, each with the last record that it has rows of.
#[derive(Default)]
struct Tail(Vec<(Sequence, Arc<Chunk>)>);

/// The tables behind one `CREATE TABLE`, at one moment.
#[derive(Clone)]
pub struct PinnedTable {
    pub appended: Pinned,
    pub rejected: Pinned,
    pub folded: Option<Pinned>,
    pub unflushed: Option<Arc<Unflushed>>,
}

/// What awaits a flush.
pub struct Backlog {
    pub bytes: usize,
    /// In microseconds.
    pub age: i64,
}

/// What one flush commits.
pub(crate) struct Sealed {
    pub log_id: String,
    pub through: Sequence,
    pub rows: Vec<Arc<Chunk>>,
    pub rejects: Vec<Arc<Chunk>>,
    pub keys: KeyFiles,
    pub sources: BTreeMap<String, SourceState>,
    pub senders: BTreeMap<String, Instant>,
    pub replica: Option<ReplicaState>,
}

impl PinnedTable {
    /// For a process that only reads. `segments` must have been read before `stored` was opened.
    pub fn recover(stored: Stored, log_id: &str, segments: &Segments) -> Result<Self> {
        Ok(Contents::new(stored, log_id, Keys::default()).replay(segments)?.pin())
    }

    /// In the order of [`crate::specs`].
    pub fn parts(&self) -> impl Iterator<Item = &Pinned> {
        [&self.appended, &self.rejected].into_iter().chain(&self.folded)
    }
}

impl From<Stored> for PinnedTable {
    fn from(Stored { appended, rejected, folded }: Stored) -> Self {
        let completed = |folded: Arc<Snapshot>| match keyed::pending(&appended, &folded) {
            Some(commit) => Arc::new(folded.as_if(commit)),
            None => folded,
        };
        PinnedTable {
            folded: folded.map(completed).map(Pinned::from),
            appended: appended.into(),
            rejected: rejected.into(),
            unflushed: None,
        }
    }
}

impl Contents {
    pub fn new(stored: Stored, log_id: &str, keys: Keys) -> Self {
        let ledger = &stored.appended.ledger;
        Contents {
            log_id: log_id.into(),
            last: ledger.flushed_of(log_id),
            rows: Tail::default(),
            rejects: Tail::default(),
            unflushed: None,
            replica: None,
            keys,
            sources: Sources(ledger.sources.clone()),
            senders: Senders::resume(&ledger.senders, stored.appended.lake.clock.now()),
            floor: ledger.floor,
            earliest_being_logged: END,
            sealed: (0, 0),
            confirmed: 0,
            waiting_since: None,
            stored,
        }
    }

    pub fn replay(mut self, segments: &Segments) -> Result<Self> {
        self.waiting_since = (!segments.is_empty()).then(|| self.elapsed());
        for record in segments.records(self.flushed())? {
            let mut bytes = &record.payload[..];
            while !bytes.is_empty() {
                let entry = Entry::decode(&mut bytes);
                entry.and_then(|entry| self.apply(record.sequence, entry)).with_context(|| {
                    format!(
                        "record {} in the log of {}",
                        record.sequence, self.stored.appended.folder
                    )
                })?;
            }
        }
        Ok(self)
    }

    /// A flush commits the rejects first, so the table's own position holds for both.
    fn flushed(&self) -> Sequence {
        self.stored.appended.ledger.flushed_of(&self.log_id)
    }

    fn elapsed(&self) -> i64 {
        self.stored.appended.lake.clock.elapsed()
    }

    pub fn apply(&mut self, sequence: Sequence, entry: Entry) -> Result<()> {
        self.last = sequence;
        self.waiting_since = self.waiting_since.or(Some(self.elapsed()));
        entry.marks.keys.into_iter().for_each(|key| self.keys.add(key));
        entry.marks.deliveries.into_iter().for_each(|delivery| self.sources.apply(delivery));
        self.replica = entry.marks.replica.map(|it| (sequence, it)).or(self.replica.take());
        self.unflushed.take_if(|_| !entry.rows.is_empty());
        self.rows.add(sequence, entry.rows, &self.stored.appended, self.sealed.0)?;
        if sequence > self.stored.rejected.ledger.flushed_of(&self.log_id) {
            self.rejects.add(sequence, entry.rejects, &self.stored.rejected, self.sealed.0)?;
        }
        Ok(())
    }

    pub fn publish(&mut self, stored: Stored) {
        for (tail, table) in
            [(&mut self.rows, &stored.appended), (&mut self.rejects, &stored.rejected)]
        {
            let flushed = table.ledger.flushed_of(&self.log_id);
            tail.0.retain(|(sequence, _)| *sequence > flushed);
        }
        let is_same =
            stored.snapshots().zip(self.stored.snapshots()).all(|(a, b)| Arc::ptr_eq(a, b));
        self.unflushed.take_if(|_| !is_same);
        self.stored = stored;
    }

    pub fn replica(&self) -> Option<ReplicaState> {
        let logged = self.replica.as_ref().filter(|(sequence, _)| *sequence > self.flushed());
        logged.map(|it| &it.1).or(self.stored.appended.ledger.replica.as_ref()).cloned()
    }

    /// The flush that was sealed last has been committed.
    pub fn confirm(&mut self) {
        self.confirmed = self.sealed.0;
        self.waiting_since = (self.confirmed < self.last).then_some(self.sealed.1);
    }

    pub fn pin(&mut self) -> PinnedTable {
        let mut pinned = PinnedTable::from(self.stored.clone());
        pinned.rejected.tail = self.rejects.chunks();
        match pinned.folded {
            None => pinned.appended.tail = self.rows.chunks(),
            Some(_) if self.rows.0.is_empty() => {}
            Some(_) => {
                pinned.unflushed = Some(
                    self.unflushed
                        .get_or_insert_with(|| Unflushed::new(self.rows.chunks()))
                        .clone(),
                );
            }
        }
        pinned
    }

    pub fn bytes(&self) -> usize {
        self.rows.0.iter().chain(&self.rejects.0).map(|(_, chunk)| chunk.bytes).sum()
    }

    pub fn backlog(&self) -> Option<Backlog> {
        Some(Backlog { age: self.elapsed() - self.waiting_since?, bytes: self.bytes() })
    }

    /// A sender that has come or let go calls for a flush, so that a restart knows.
    pub fn review_senders(&mut self, now: Instant, timeout: i64) {
        if !self.senders.review(now, timeout).keys().eq(self.stored.appended.ledger.senders.keys())
        {
            self.waiting_since = self.waiting_since.or(Some(self.elapsed()));
        }
    }

    pub fn seal(&mut self, now: Instant, source_timeout: i64) -> Option<Sealed> {
        self.waiting_since?;
        self.sources.prune(now);
        self.sealed = (self.last, self.elapsed());
        Some(Sealed {
            log_id: self.log_id.clone(),
            through: self.last,
            rows: self.rows.chunks(),
            rejects: self.rejects.chunks(),
            keys: self.keys.store(&self.stored.appended.ledger.keys, now),
            sources: self.sources.0.clone(),
            senders: self.senders.review(now, source_timeout),
            replica: self.replica(),
        })
    }
}

impl Tail {
    fn chunks(&self) -> Vec<Arc<Chunk>> {
        self.0.iter().map(|(_, chunk)| chunk.clone()).collect()
    }

    fn add(
        &mut self,
        sequence: Sequence,
        batches: Vec<RecordBatch>,
        table: &Snapshot,
        sealed: Sequence,
    ) -> Result<()> {
        let schema = &table.spec.schema;
        for mut batch in batches {
            if !Arc::ptr_eq(batch.schema_ref(), schema) {
                batch = with_schema(&batch, schema)?;
            }
            self.0.push((sequence, Chunk::new(batch, table)));
        }
        let is_loose = |(at, chunk): &&(Sequence, Arc<Chunk>)| {
            *at > sealed && chunk.is_small() && Arc::ptr_eq(chunk.batch.schema_ref(), schema)
        };
        let loose = self.0.iter().rev().take_while(is_loose).count();
        if loose >= SMALL_CHUNKS_MERGED {
            let first = self.0.len() - loose;
            let merged = concat_batches(schema, self.0[first..].iter().map(|(_, it)| &it.batch))?;
            self.0.splice(first.., [(sequence, Chunk::new(merged, table))]);
        }
        Ok(())
    }
}
