//! From a request's bytes to the rows and rejects that it would add.

use arrow::array::RecordBatch;
use bytes::Bytes;
use penstock_decode::{Body, Compression, Target};
use penstock_project::{Format, Table};
use penstock_store::instants;
use penstock_timeline::{END, Instant, NULL_TIME, Range};
use serde::Serialize;

use super::Lease;
use super::entry::{Delivery, Entry, LARGE_BYTES};
use super::keys::Key;
use crate::rows::{Provenance, RowMaker};
use crate::{RowRules, Stored};

/// The `_source` of events whose producer names none.
const UNNAMED_SOURCE: &str = "http";
/// Loads of files count from 1.
const NO_LOAD: i64 = 0;

#[derive(Clone)]
pub struct Request {
    /// Plain, gzip or zstd.
    pub body: Bytes,
    /// What the body's media type says. The table's `format` overrides it.
    pub format: Option<Format>,
    pub identity: Identity,
}

/// How a resend is told from new events.
#[derive(Clone)]
pub enum Identity {
    None,
    Key(String),
    /// The body's first byte is at `offset` in the source.
    Position {
        source: String,
        offset: i64,
    },
}

impl Request {
    pub fn is_compressed(&self) -> bool {
        Compression::of(&self.body).is_some()
    }

    /// Decoding it takes less time than handing it to another thread would.
    pub fn is_quick(&self) -> bool {
        self.body.len() <= 8 << 10 && !self.is_compressed() && !self.body.ends_with(b"PAR1")
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Receipt {
    pub accepted: u64,
    pub rejected: u64,
    pub duplicate: u64,
    /// The first few.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rejects: Vec<Rejection>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Rejection {
    pub line: i64,
    pub reason: String,
}

/// Why a request was not acknowledged, by what its sender should do.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    UnknownTable(String),
    #[error("{0}")]
    Invalid(String),
    #[error("the body is too large: {0}; send it in parts")]
    TooLarge(String),
    #[error("this Idempotency-Key came with another body before")]
    KeyReused,
    #[error("`ingest_memory` is full of events that wait for a flush")]
    MemoryFull,
    #[error("the disk is nearly full: {0}")]
    DiskFull(String),
    /// Nothing was stored.
    #[error("the server is stopping or changing its definitions")]
    Closed,
    /// The events may have been stored. A retry with the same identity is safe.
    #[error("{0}")]
    Failed(String),
}

impl Refusal {
    pub(super) fn of_disk(error: std::io::Error) -> Self {
        use std::io::ErrorKind::{QuotaExceeded, StorageFull};
        match error.kind() {
            StorageFull | QuotaExceeded => Refusal::DiskFull(error.kind().to_string()),
            _ => Refusal::Failed(format!("cannot write the log: {error}")),
        }
    }

    pub fn failed(error: impl Into<anyhow::Error>) -> Self {
        Refusal::Failed(format!("{:#}", error.into()))
    }
}

impl From<penstock_decode::Error> for Refusal {
    fn from(error: penstock_decode::Error) -> Self {
        use penstock_decode::Error::{Io, RecordTooLong, TooLarge};
        match error {
            RecordTooLong { .. } | TooLarge => Refusal::TooLarge(error.to_string()),
            Io(_) => Refusal::Invalid(format!("the body cannot be decompressed: {error}")),
            _ => Refusal::Invalid(error.to_string()),
        }
    }
}

/// What decoding a table's requests needs.
pub struct Intaker {
    pub table: Table,
    pub target: Target,
    pub rules: Box<dyn RowRules>,
}

/// A decoded request.
pub(super) struct Batch {
    pub entry: Entry,
    /// The entry as the log holds it, if it is large.
    pub encoded: Option<Vec<u8>>,
    /// With a position: where in the source each row is, and each reject.
    pub places: [Vec<Range>; 2],
    pub earliest: Instant,
    pub lease: Lease,
}

impl Batch {
    pub fn new(lease: Lease) -> Self {
        Batch {
            entry: Entry::default(),
            encoded: None,
            places: Default::default(),
            earliest: END,
            lease,
        }
    }
}

impl Intaker {
    pub(super) fn decode(
        &self,
        request: Request,
        stored: &Stored,
        floor: Option<Instant>,
        lease: Lease,
    ) -> Result<Batch, Refusal> {
        let mut batch = Batch::new(lease);
        batch.lease.grow(0)?;
        if let Some(body) = Body::open(request.body, request.format, &self.target)? {
            self.fill(&mut batch, &body, &request.identity, stored, floor)?;
        }
        if batch.entry.bytes() >= LARGE_BYTES {
            batch.encoded = Some(batch.entry.encode().map_err(Refusal::failed)?);
        }
        Ok(batch)
    }

    pub(super) fn fill(
        &self,
        batch: &mut Batch,
        body: &Body,
        identity: &Identity,
        stored: &Stored,
        floor: Option<Instant>,
    ) -> Result<(), Refusal> {
        let mut maker =
            RowMaker::new(&self.table, &*self.rules, &stored.appended, &stored.rejected);
        maker.floor = floor;
        let (mut source, mut text_offset) = (UNNAMED_SOURCE, None);
        match identity {
            Identity::None => {}
            Identity::Key(key) => {
                batch.entry.marks.keys.push(Key::new(key, &body.content, maker.now))
            }
            Identity::Position { source: name, offset } => {
                let (bytes, text) = locate(body, *offset)?;
                batch.entry.marks.deliveries.push(Delivery {
                    source: name.clone(),
                    bytes,
                    at: maker.now,
                });
                (source, text_offset) = (name, Some(text));
            }
        }
        let from = Provenance { source, load: NO_LOAD, sequence: 0 };
        body.decode(&self.target, maker.now, |decoded, piece_offset| {
            let row_places: Vec<_> = text_offset.iter().flat_map(|_| decoded.places()).collect();
            let (rows, rejects) = maker.rows(decoded, &from).map_err(Refusal::failed)?;
            if let Some(start) = text_offset.map(|text| text + piece_offset as i64) {
                let in_source = |it: &std::ops::Range<usize>| {
                    Range::new(start + it.start as i64, start + it.end as i64)
                };
                let is_kept = |it: &&std::ops::Range<usize>| {
                    rejects.binary_search_by_key(&it.start, |reject| reject.place.start).is_err()
                };
                batch.places[0].extend(row_places.iter().filter(is_kept).map(in_source));
                batch.places[1].extend(rejects.iter().map(|reject| in_source(&reject.place)));
            }
            if let Some(time) = self.table.time {
                let times = instants(rows.column(time), maker.zone);
                let real = times.iter().copied().filter(|time| *time != NULL_TIME);
                batch.earliest = real.fold(batch.earliest, Instant::min);
            }
            keep(rows, &mut batch.entry.rows, &mut batch.lease)?;
            if !rejects.is_empty() {
                let rejects = maker.rejects(&rejects, &from).map_err(Refusal::failed)?;
                keep(rejects, &mut batch.entry.rejects, &mut batch.lease)?;
            }
            Ok(())
        })
    }
}

fn keep(
    rows: RecordBatch,
    batches: &mut Vec<RecordBatch>,
    lease: &mut Lease,
) -> Result<(), Refusal> {
    if rows.num_rows() > 0 {
        lease.grow(batches.push_mut(rows).get_array_memory_size())?;
    }
    Ok(())
}

/// The bytes of the source that a body covers, and where in the source its text starts. Past a
/// source's start, a CSV body repeats the header, which takes up no place.
fn locate(body: &Body, offset: i64) -> Result<(Range, i64), Refusal> {
    let not_text = || {
        Refusal::Invalid(
            "a position needs a body of UTF-8 text; send an Idempotency-Key instead".into(),
        )
    };
    let text_start = body.text_start().ok_or_else(not_text)?;
    let repeated =
        if offset > 0 && body.header_bytes() > 0 { text_start + body.header_bytes() } else { 0 };
    let content_offset = offset - repeated as i64;
    let end = content_offset + body.content.len() as i64;
    Ok((Range::new(offset, end), content_offset + text_start as i64))
}
