use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::buffer::BooleanBuffer;

/// The rows of one piece of input, and the records that did not become rows.
pub struct Decoded<'a> {
    /// One for each of the target's members.
    pub columns: Vec<ArrayRef>,
    /// For each column, the rows whose input left the field out, if there are any.
    pub absent: Vec<Option<BooleanBuffer>>,
    /// Each row's undeclared fields, as a JSON object.
    pub extra: ArrayRef,
    /// For CSV: the header line, which is empty if there is none.
    pub header: Option<Arc<str>>,
    pub(crate) origin: Origin<'a>,
    pub(crate) spans: Vec<Span>,
    pub(crate) rejects: Vec<(Span, String)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reject {
    pub raw: Vec<u8>,
    pub reason: String,
    /// The line where the record starts; in Parquet, its row. Both count from 1.
    pub line: u64,
    /// Its bytes within its piece of input.
    pub place: Range<usize>,
    pub header: Option<Arc<str>>,
}

pub(crate) enum Origin<'a> {
    Text { bytes: &'a [u8], first_line: u64, newline: u8 },
    Rows { batch: &'a RecordBatch, first_row: u64 },
}

/// A record's place in its origin: bytes of text, or one row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    /// The line from `start` to its newline at `end`, without a carriage return.
    #[inline]
    pub fn line(bytes: &[u8], start: usize, end: usize) -> Span {
        Span { start, end: end - usize::from(end > start && bytes[end - 1] == b'\r') }
    }

    #[inline]
    pub fn bytes(self) -> Range<usize> {
        self.start..self.end
    }
}

impl Decoded<'_> {
    pub fn rows(&self) -> usize {
        self.spans.len()
    }

    /// Each row's bytes within its piece of input.
    pub fn places(&self) -> impl Iterator<Item = Range<usize>> {
        self.spans.iter().map(|span| span.bytes())
    }

    /// Each row's record as it was written.
    pub fn raw(&self) -> ArrayRef {
        let text = |&span: &Span| String::from_utf8_lossy(&self.record(span)).into_owned();
        Arc::new(StringArray::from_iter_values(self.spans.iter().map(text)))
    }

    /// Adds a decoded row to the rejects. The caller leaves it out of what it stores.
    pub fn reject(&mut self, row: usize, reason: String) {
        self.rejects.push((self.spans[row], reason));
    }

    /// The rejects, in the order of the input.
    pub fn into_rejects(mut self) -> Vec<Reject> {
        let mut rejects = std::mem::take(&mut self.rejects);
        rejects.sort_by_key(|(span, _)| span.start);
        let (mut counted_to, mut lines) = (0, 0);
        let locate = |(span, reason): (Span, String)| {
            let line = match self.origin {
                Origin::Text { bytes, first_line, newline } => {
                    lines += memchr::memchr_iter(newline, &bytes[counted_to..span.start]).count();
                    counted_to = span.start;
                    first_line + lines as u64
                }
                Origin::Rows { first_row, .. } => first_row + span.start as u64,
            };
            let (raw, header) = (self.record(span).into_owned(), self.header.clone());
            Reject { raw, reason, line, place: span.bytes(), header }
        };
        rejects.into_iter().map(locate).collect()
    }

    fn record(&self, span: Span) -> Cow<'_, [u8]> {
        match self.origin {
            Origin::Text { bytes, .. } => bytes[span.bytes()].into(),
            Origin::Rows { batch, .. } => crate::parquet::row_as_json(batch, span.start).into(),
        }
    }
}
