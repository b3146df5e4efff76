//! From a request's bytes to the rows and rejects that it would add.

use arrow::array::RecordBatch;
use bytes::Bytes;
use penstock_decode::{Body, Compression, Content, Reject, Target};
use penstock_project::{Format, Table};
use penstock_store::{ReplicaState, instants};
use penstock_timeline::{END, Instant, NULL_TIME, Range};
use penstock_wire::{Identity, Parcel, Request, content_hash};

use super::Lease;
use super::entry::{Entry, LARGE_BYTES};
use super::keys::Key;
use super::sources::Stream;
use crate::rows::{Provenance, RowMaker};
use crate::{RowRules, Stored};

/// The `_source` of events whose producer names none.
const UNNAMED_SOURCE: &str = "http";
/// Loads of files count from 1.
pub(super) const NO_LOAD: i64 = 0;

/// Decoding it takes less time than handing it to another thread would.
pub fn is_quick(Request { body, record_start, .. }: &Request) -> bool {
    let is_packed =
        Compression::of(body).is_some() || body.ends_with(b"PAR1") || body.starts_with(b"Obj");
    body.len() <= 8 << 10 && !is_packed && record_start.is_none()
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
            Io(_) => Refusal::Invalid(format!("the body cannot be unpacked: {error}")),
            _ => Refusal::Invalid(error.to_string()),
        }
    }
}

/// What decoding a table's requests needs.
pub struct Intaker {
    pub table: Table,
    pub target: Target,
    pub message_target: Target,
    pub rules: Box<dyn RowRules>,
}

/// A decoded request.
pub(super) struct Batch {
    pub entry: Entry,
    /// The entry as the log holds it, if it is large.
    pub encoded: Option<Vec<u8>>,
    pub claim: Option<Claim>,
    /// With a claim: where in its stream each row is, and each reject.
    pub places: [Vec<Range>; 2],
    pub earliest: Instant,
    pub lease: Lease,
}

/// The positions that a request covers.
pub(super) struct Claim {
    pub stream: Stream,
    pub range: Range,
    pub lost: u64,
    /// For the messages that a relay has written: each one's offset, and its place in its origin.
    pub forwarded: Vec<(Origin, Vec<(i64, Range)>)>,
}

pub(super) enum Origin {
    /// A request with a key: that, the hash of its content, and its length.
    Key(String, u64, i64),
    Stream(Stream),
}

impl Batch {
    pub fn new(lease: Lease) -> Self {
        let (entry, encoded, claim, places) = Default::default();
        Batch { entry, encoded, claim, places, earliest: END, lease }
    }

    fn finish(mut self) -> Result<Self, Refusal> {
        if self.entry.bytes() >= LARGE_BYTES {
            self.encoded = Some(self.entry.encode().map_err(Refusal::failed)?);
        }
        Ok(self)
    }

    pub fn add_rows(&mut self, rows: RecordBatch, maker: &RowMaker) -> Result<(), Refusal> {
        if let Some(time) = maker.table.time {
            let times = instants(rows.column(time), maker.zone);
            let real = times.iter().copied().filter(|time| *time != NULL_TIME);
            self.earliest = real.fold(self.earliest, Instant::min);
        }
        if rows.num_rows() > 0 {
            self.lease.grow(self.entry.rows.push_mut(rows).get_array_memory_size())?;
        }
        Ok(())
    }

    pub fn add_rejects(
        &mut self,
        rejects: &[Reject],
        maker: &RowMaker,
        from: &Provenance,
    ) -> Result<(), Refusal> {
        if !rejects.is_empty() {
            let rejects = maker.rejects(rejects, from).map_err(Refusal::failed)?;
            self.lease.grow(self.entry.rejects.push_mut(rejects).get_array_memory_size())?;
        }
        Ok(())
    }
}

impl Intaker {
    pub(super) fn maker(&self, stored: &Stored, floor: Option<Instant>) -> RowMaker<'_> {
        let mut maker =
            RowMaker::new(&self.table, &*self.rules, &stored.appended, &stored.rejected);
        maker.floor = floor;
        maker
    }

    /// `received_to` is where the part of its source ends that the table has already.
    pub(super) fn decode(
        &self,
        parcel: Parcel,
        received_to: Option<i64>,
        maker: &RowMaker,
        lease: Lease,
    ) -> Result<Batch, Refusal> {
        let mut batch = Batch::new(lease);
        batch.lease.grow(0)?;
        match parcel {
            Parcel::Events(request) => {
                self.fill_from_request(&mut batch, request, received_to, maker)?
            }
            Parcel::Messages(messages) => self.fill_from_messages(&mut batch, &messages, maker)?,
            Parcel::Heartbeat(_) => {}
        }
        batch.finish()
    }

    pub(super) fn decode_changes(
        &self,
        source: &str,
        lines: Bytes,
        state: ReplicaState,
        maker: &RowMaker,
        lease: Lease,
    ) -> Result<Batch, Refusal> {
        let mut batch = Batch::new(lease);
        batch.entry.marks.replica = Some(state);
        self.fill(&mut batch, &Body::of_json_lines(lines), Some(source), None, maker)?;
        batch.finish()
    }

    fn fill_from_request(
        &self,
        batch: &mut Batch,
        request: Request,
        received_to: Option<i64>,
        maker: &RowMaker,
    ) -> Result<(), Refusal> {
        let (content, source) = (Content::of_request(&request)?, request.identity.source());
        let Some(mut body) = Body::open(content, request.format.map(Format::from), &self.target)?
        else {
            return Ok(());
        };
        let text_start = body.content.text_start().ok_or_else(|| {
            Refusal::Invalid(match request.identity {
                Identity::File { .. } => {
                    "an agent ships only UTF-8 text; use `penstock load` for this file".into()
                }
                _ => {
                    "a position needs a body of UTF-8 text; send an Idempotency-Key instead".into()
                }
            })
        });
        // Past a source's start, a body repeats what tells its layout. That takes up no place.
        let position = match request.identity {
            Identity::None => None,
            Identity::Key(key) => {
                batch.entry.marks.keys.push(Key::new(
                    &key,
                    content_hash(&body.content.bytes),
                    maker.now,
                ));
                None
            }
            Identity::Numbered { stream, number } => {
                let (stream, range) = (Stream::Numbered(stream), Range::new(number, number + 1));
                batch.claim = Some(Claim { stream, range, lost: 0, forwarded: Vec::new() });
                None
            }
            Identity::Position { source, offset } => {
                let (text_start, header) = (text_start?, body.header_bytes());
                let repeated = if offset > 0 && header > 0 { text_start + header } else { 0 };
                Some((Stream::Named(source), offset, repeated, text_start))
            }
            Identity::File { generation, offset, repeated } => {
                Some((Stream::File(generation), offset, repeated, text_start?))
            }
        };
        // Part of a request with a key may have come through a topic.
        let text_offset = body.content.text_start().unwrap_or(0) as i64;
        let (mut skipped, mut text_offset) =
            (0, (!batch.entry.marks.keys.is_empty()).then_some(text_offset));
        if let Some((stream, offset, repeated, text_start)) = position {
            let content_offset = offset - repeated as i64;
            let range = Range::new(offset, content_offset + body.content.bytes.len() as i64);
            batch.claim = Some(Claim { stream, range, lost: 0, forwarded: Vec::new() });
            (skipped, text_offset) =
                (repeated.saturating_sub(text_start), Some(content_offset + text_start as i64));
        }
        let cut =
            received_to.zip(text_offset).and_then(|(end, start)| usize::try_from(end - start).ok());
        body.frame(skipped, request.record_start.as_deref(), cut)?;
        self.fill(batch, &body, source.as_deref(), text_offset, maker)
    }

    /// `text_offset` is where in its source the body's text starts.
    pub(super) fn fill(
        &self,
        batch: &mut Batch,
        body: &Body,
        source: Option<&str>,
        text_offset: Option<i64>,
        maker: &RowMaker,
    ) -> Result<(), Refusal> {
        let from =
            Provenance { source: source.unwrap_or(UNNAMED_SOURCE), load: NO_LOAD, sequence: 0 };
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
            batch.add_rows(rows, maker)?;
            batch.add_rejects(&rejects, maker, &from)
        })
    }
}
