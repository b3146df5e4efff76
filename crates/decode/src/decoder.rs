use std::sync::Arc;

use penstock_project::Format;
use penstock_timeline::Instant;

use crate::csv::CsvReader;
use crate::debezium::DebeziumReader;
use crate::decoded::{Origin, Span};
use crate::fault::Fault;
use crate::json::{self, Framing};
use crate::nginx::NginxReader;
use crate::pattern::PatternReader;
use crate::rows::Rows;
use crate::syslog::SyslogReader;
use crate::{Decoded, Error, Layout, Piece, Target, parquet};

/// Decodes the pieces of one file, in any order. Each thread has its own.
pub struct Decoder {
    rows: Rows,
    reader: Reader,
    newline: u8,
    header: Option<Arc<str>>,
}

enum Reader {
    /// With what unwraps its records, if they are change events.
    Json(Framing, Option<Box<DebeziumReader>>),
    Csv(CsvReader),
    Nginx(NginxReader),
    Syslog(Box<SyslogReader>),
    Regex(PatternReader),
    Parquet,
}

/// How many records each of several inputs gives.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Yield {
    One,
    Any,
}

impl Decoder {
    /// `written_at` is when the input was last written, which dates lines that have no year.
    pub fn new(target: &Target, layout: &Layout, written_at: Instant) -> Self {
        let reader = match layout {
            Layout::Json(framing) => {
                let is_debezium = target.options.format == Some(Format::Debezium);
                Reader::Json(*framing, is_debezium.then(|| DebeziumReader::new(target).into()))
            }
            Layout::Csv(csv) => Reader::Csv(CsvReader::new(csv, target)),
            Layout::Nginx(format) => Reader::Nginx(NginxReader::new(format, &target.members)),
            Layout::Syslog => Reader::Syslog(Box::new(SyslogReader::new(target, written_at))),
            Layout::Regex(pattern) => Reader::Regex(PatternReader::new(pattern, &target.members)),
            Layout::Parquet => Reader::Parquet,
        };
        let header = match layout {
            Layout::Csv(csv) => Some(String::from_utf8_lossy(&csv.header_line).into()),
            _ => None,
        };
        Decoder { rows: Rows::new(target), reader, newline: layout.newline(), header }
    }

    /// `buffer` is the one that the piece was read into.
    pub fn decode<'a>(&mut self, piece: &'a Piece, buffer: &'a [u8]) -> Result<Decoded<'a>, Error> {
        let chunk = match piece {
            Piece::Text(chunk) => chunk,
            Piece::Rows { batch, first_row } => {
                return Ok(parquet::read(batch, *first_row, &mut self.rows)?);
            }
        };
        let bytes = &buffer[..chunk.length];
        self.reader.read(bytes, chunk.offset, &mut self.rows);
        self.finish(bytes, chunk.first_line)
    }

    pub(crate) fn decode_each<'a>(
        &mut self,
        bytes: &'a [u8],
        spans: &[Span],
        expected: Yield,
    ) -> Result<Decoded<'a>, Error> {
        const PAST_ANY_HEADER: u64 = u64::MAX;
        self.rows.spans_lines = true;
        // Usually each message is one line of JSON, and all can be read in one go.
        if expected == Yield::Any
            && matches!(self.reader, Reader::Json(Framing::Lines, _))
            && memchr::memchr_iter(b'\n', bytes).count() == spans.len()
            && spans.iter().all(|span| bytes[span.start] == b'{')
        {
            self.reader.read(bytes, PAST_ANY_HEADER, &mut self.rows);
            return self.finish(bytes, 1);
        }
        for span in spans {
            let record = &bytes[span.bytes()];
            if let Reader::Json(framing, _) = &mut self.reader {
                *framing = match record.contains(&b'\n') {
                    true => Framing::Documents,
                    false if expected == Yield::Any => Framing::detect(record),
                    false => Framing::Lines,
                };
            }
            let is_cut_off = matches!(self.reader, Reader::Json(Framing::Documents, _))
                && record.trim_ascii().starts_with(b"[")
                && !record.trim_ascii().ends_with(b"]");
            let read = |rows: &mut Rows| self.reader.read(record, PAST_ANY_HEADER, rows);
            match expected {
                Yield::One => self.rows.one_record(*span, read),
                Yield::Any if is_cut_off => {
                    self.rows.end(*span, Err(Fault::record("invalid JSON: cut off, expected `]`")))
                }
                Yield::Any => self.rows.starting_at(span.start, read),
            }
        }
        self.finish(bytes, 1)
    }

    fn finish<'a>(&mut self, bytes: &'a [u8], first_line: u64) -> Result<Decoded<'a>, Error> {
        let decoded =
            self.rows.finish(Origin::Text { bytes, first_line, newline: self.newline })?;
        Ok(Decoded { header: self.header.clone(), ..decoded })
    }
}

impl Reader {
    fn read(&mut self, bytes: &[u8], offset: u64, rows: &mut Rows) {
        match self {
            Reader::Json(framing, None) => json::read(bytes, *framing, rows),
            Reader::Json(framing, Some(reader)) => reader.read(bytes, *framing, rows),
            Reader::Csv(reader) => reader.read(bytes, offset, rows),
            Reader::Nginx(reader) => reader.read(bytes, rows),
            Reader::Syslog(reader) => reader.read(bytes, rows),
            Reader::Regex(reader) => reader.read(bytes, rows),
            Reader::Parquet => unreachable!("Parquet comes as rows"),
        }
    }
}
