//! Assembles rows field by field, for any format, and takes a failed row back whole.

use arrow::error::ArrowError;
use penstock_project::{ColumnType, Member};

use crate::Target;
use crate::column::{Column, Record, Values};
use crate::decoded::{Decoded, Origin, Span};
use crate::fault::{Fault, Outcome};

/// Where a named input field goes.
pub(crate) struct Slot {
    pub column: Option<usize>,
    /// `"name":`, for `_extra`.
    key: Vec<u8>,
}

impl Slot {
    pub fn new(name: &str, column: Option<usize>) -> Self {
        let mut key = Vec::new();
        write_json_string(&mut key, name.as_bytes());
        key.push(b':');
        Slot { column, key }
    }

    pub fn named(name: &str, members: &[Member]) -> Self {
        Slot::new(name, Member::find(members, name))
    }
}

fn write_json_string(out: &mut Vec<u8>, text: &[u8]) {
    serde_json::to_writer(out, &String::from_utf8_lossy(text)).expect("writing to memory");
}

pub(crate) struct Rows {
    pub record: Record,
    /// The current row's undeclared fields: `"a":1,"b":2,`.
    pub extra: Vec<u8>,
    extras: Column,
    spans: Vec<Span>,
    rejects: Vec<(Span, String)>,
    /// Input is one record at a time, so a newline does not end it.
    pub spans_lines: bool,
}

impl Rows {
    pub fn new(target: &Target) -> Self {
        Rows {
            record: Record::new(&target.members, target),
            extra: Vec::new(),
            extras: Column::new(&ColumnType::Text, target),
            spans: Vec::new(),
            rejects: Vec::new(),
            spans_lines: false,
        }
    }

    /// The number of the row being assembled.
    #[inline]
    pub fn row(&self) -> usize {
        self.spans.len()
    }

    #[inline(always)]
    pub fn put(&mut self, slot: &Slot, text: &[u8]) -> Outcome {
        let row = self.row();
        match slot.column {
            Some(at) if !self.record.columns[at].kind.is_nested() => {
                let outcome = self.record.columns[at].set_text(row, text, &mut self.extra);
                outcome.map_err(|fault| fault.within(&self.record.members[at].name))
            }
            Some(_) => self.put_with(slot, |column, extra| column.set_text(row, text, extra)),
            None => {
                self.put_extra(slot, |extra| write_json_string(extra, text));
                Ok(())
            }
        }
    }

    /// Lets `set` fill the slot's column, and files what it leaves over under the slot's name.
    pub fn put_with(
        &mut self,
        slot: &Slot,
        set: impl FnOnce(&mut Column, &mut Vec<u8>) -> Outcome,
    ) -> Outcome {
        let Some(at) = slot.column else { return Ok(()) };
        let column = &mut self.record.columns[at];
        let outcome =
            crate::json::nest_extra(&mut self.extra, &slot.key, |extra| set(column, extra));
        outcome.map_err(|fault| fault.within(&self.record.members[at].name))
    }

    pub fn put_extra(&mut self, slot: &Slot, write_json: impl FnOnce(&mut Vec<u8>)) {
        self.extra.extend_from_slice(&slot.key);
        write_json(&mut self.extra);
        self.extra.push(b',');
    }

    /// Keeps the row assembled from the input at `span`, or rejects that input.
    #[inline]
    pub fn end(&mut self, span: Span, outcome: Outcome) {
        let row = self.row();
        match outcome {
            Ok(()) => {
                if let Some((_comma, fields)) = self.extra.split_last() {
                    self.extras.start(row);
                    if let Values::Text(strings) = &mut self.extras.values {
                        strings.bytes.push(b'{');
                        strings.bytes.extend_from_slice(fields);
                        strings.push(b"}");
                    }
                }
                self.spans.push(span);
            }
            Err(fault) => {
                self.record.truncate(row);
                self.rejects.push((span, fault.to_string()));
            }
        }
        self.extra.clear();
    }

    /// Makes what `read` adds one row or one reject, at `span`.
    pub fn one_record(&mut self, span: Span, read: impl FnOnce(&mut Rows)) {
        let (row, rejects) = (self.row(), self.rejects.len());
        read(self);
        let reason = self.rejects.drain(rejects..).next().map(|(_, reason)| reason);
        let reason = reason.or_else(|| (self.row() != row + 1).then(|| "not one record".into()));
        self.spans.truncate(row);
        let Some(reason) = reason else { return self.spans.push(span) };
        self.record.truncate(row);
        self.extras.truncate(row.min(self.extras.len));
        self.rejects.push((span, reason));
    }

    /// Lets `read` add rows and rejects from input that starts at `start`.
    pub fn starting_at(&mut self, start: usize, read: impl FnOnce(&mut Rows)) {
        let (row, rejects) = (self.row(), self.rejects.len());
        read(self);
        let rejects = self.rejects[rejects..].iter_mut().map(|(span, _)| span);
        for span in self.spans[row..].iter_mut().chain(rejects) {
            *span = Span { start: start + span.start, end: start + span.end };
        }
    }

    pub fn finish<'a>(&mut self, origin: Origin<'a>) -> Result<Decoded<'a>, ArrowError> {
        let rows = self.row();
        let columns = &mut self.record.columns;
        Ok(Decoded {
            absent: columns.iter_mut().map(|column| column.absent(rows)).collect(),
            columns: columns
                .iter_mut()
                .map(|column| column.finish(rows))
                .collect::<Result<_, _>>()?,
            extra: self.extras.finish(rows)?,
            header: None,
            origin,
            spans: std::mem::replace(&mut self.spans, Vec::with_capacity(rows + rows / 16)),
            rejects: std::mem::take(&mut self.rejects),
        })
    }
}

/// Checks records for valid UTF-8, at no cost when their whole chunk is valid.
pub(crate) struct Utf8Check<'a> {
    suspect: Option<&'a [u8]>,
}

impl<'a> Utf8Check<'a> {
    pub fn new(chunk: &'a [u8]) -> Self {
        Self { suspect: simdutf8::basic::from_utf8(chunk).is_err().then_some(chunk) }
    }

    #[inline]
    pub fn record(&self, span: Span) -> Outcome {
        match self.suspect.map(|chunk| str::from_utf8(&chunk[span.bytes()])) {
            Some(Err(error)) => Err(Fault::record(format!(
                "invalid UTF-8 at byte {}: save the file as UTF-8",
                error.valid_up_to() + 1
            ))),
            _ => Ok(()),
        }
    }
}

/// Hands `read` the span of each line of `chunk` that is not blank.
#[inline]
pub(crate) fn each_line(
    chunk: &[u8],
    rows: &mut Rows,
    mut read: impl FnMut(&mut Rows, Span) -> Outcome,
) {
    let utf8 = Utf8Check::new(chunk);
    let mut start = 0;
    let divided = if rows.spans_lines { &[] } else { chunk };
    for end in memchr::memchr_iter(b'\n', divided).chain([chunk.len()]) {
        let span = Span::line(chunk, start, end);
        if !chunk[span.bytes()].trim_ascii_start().is_empty() {
            let outcome = utf8.record(span).and_then(|()| read(rows, span));
            rows.end(span, outcome);
        }
        start = end + 1;
    }
}
