//! Input that is whole in memory, such as the body of a request.

use std::io::{Cursor, Read};

use bytes::Bytes;
use penstock_project::Format;
use penstock_timeline::Instant;
use penstock_wire::{Identity, Request};

use crate::avro::{self, Container};
use crate::chunks::CHUNK_BYTES;
use crate::decoded::Span;
use crate::decoder::Yield;
use crate::layout::{HEAD_BYTES, not_avro};
use crate::split::by_start;
use crate::{
    Chunk, Compression, Decoded, Decoder, Error, Layout, MAX_RECORD_BYTES, Piece, Source, Target,
    text,
};

/// The most that a body may hold once it is decompressed.
pub const MAX_CONTENT_BYTES: usize = 256 << 20;

/// A body before any table has a say in it.
pub struct Content {
    /// Decompressed, and otherwise as it was sent.
    pub bytes: Bytes,
    pub text: Bytes,
    pub is_avro: bool,
}

pub struct Body {
    pub content: Content,
    layout: Layout,
    /// How many bytes of the text serve only to tell its layout.
    skipped: usize,
    /// Where each record is, if they have several lines.
    records: Option<Vec<Span>>,
}

impl Content {
    pub fn open(sent: Bytes) -> Result<Self, Error> {
        let bytes = match Compression::of(&sent) {
            Some(compression) => read_all(compression.reader(Cursor::new(sent))?)?,
            None => sent,
        };
        if bytes.starts_with(avro::MAGIC) {
            let text = read_all(Container::open(&*bytes)?)?;
            return Ok(Content { bytes, text, is_avro: true });
        }
        Self::of_text(bytes)
    }

    /// What an agent sends is text, whatever its first bytes look like.
    pub fn of_request(request: &Request) -> Result<Self, Error> {
        match request.identity {
            Identity::File { .. } => Self::of_text(request.body.clone()),
            _ => Self::open(request.body.clone()),
        }
    }

    fn of_text(bytes: Bytes) -> Result<Self, Error> {
        let text = match bytes[..] {
            [0xef, 0xbb, 0xbf, ..] => bytes.slice(3..),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => read_all(text::as_utf8(&*bytes))?,
            _ => bytes.clone(),
        };
        Ok(Content { bytes, text, is_avro: false })
    }

    /// How many of its bytes come before the text, if the text is the rest of them.
    pub fn text_start(&self) -> Option<usize> {
        let is_shared = self.bytes.as_ptr_range().end == self.text.as_ptr_range().end;
        let is_text =
            (is_shared || self.text.is_empty() && !self.is_avro) && self.parquet_rows().is_none();
        is_text.then(|| self.bytes.len() - self.text.len())
    }

    pub fn parquet_rows(&self) -> Option<u64> {
        let file =
            self.bytes.starts_with(b"PAR1").then(|| crate::parquet::reader(self.bytes.clone()))?;
        file.ok()?.metadata().file_metadata().num_rows().try_into().ok()
    }
}

impl Body {
    /// `labelled` is the format that its media type gives. `None` if there is nothing in it.
    pub fn open(
        content: Content,
        labelled: Option<Format>,
        target: &Target,
    ) -> Result<Option<Self>, Error> {
        let text = &content.text;
        if text.trim_ascii_start().is_empty() {
            return Ok(None);
        }
        let labelled = if content.is_avro { Some(Format::Avro) } else { labelled };
        let layout =
            Layout::of_head(&text[..text.len().min(HEAD_BYTES as usize)], labelled, target)
                .map_err(|error| match target.options.format.or(labelled) {
                    Some(_) => error,
                    None => Error::Unreadable(format!(
                        "{error}. If it is not CSV, send its Content-Type"
                    )),
                })?;
        if target.options.format.or(labelled) == Some(Format::Avro) && !content.is_avro {
            return Err(not_avro());
        }
        Ok(Some(Body { content, layout, skipped: 0, records: None }))
    }

    /// Leaves out the first `skipped` bytes of the text. With a pattern, a record starts only at
    /// a line that matches it, and at `cut`.
    pub fn frame(
        &mut self,
        skipped: usize,
        record_start: Option<&str>,
        cut: Option<usize>,
    ) -> Result<(), Error> {
        self.skipped = skipped;
        let start = skipped.max(self.header_bytes()).min(self.content.text.len());
        if let Some(pattern) = record_start.filter(|_| !matches!(self.layout, Layout::Parquet)) {
            (self.skipped, self.records) = (
                start,
                Some(by_start(
                    &self.content.text[start..],
                    pattern,
                    cut.and_then(|it| it.checked_sub(start)),
                )?),
            );
        }
        Ok(())
    }

    pub fn of_json_lines(bytes: Bytes) -> Self {
        let content = Content { text: bytes.clone(), bytes, is_avro: false };
        Body { content, layout: Layout::json_lines(), skipped: 0, records: None }
    }

    pub fn header_bytes(&self) -> usize {
        self.layout.header_bytes()
    }

    /// The positions of the members that a CSV header names, or else the first name that is none's.
    pub fn columns_in_header(&self, target: &Target) -> Result<Vec<usize>, &str> {
        let Layout::Csv(csv) = &self.layout else { return Ok(Vec::new()) };
        csv.names
            .iter()
            .map(|name| crate::csv::column_for(name, &target.members).ok_or(name.as_str()))
            .collect()
    }

    /// Hands `visit` the rows piece by piece, each with its offset in the text.
    pub fn decode<E: From<Error>>(
        &self,
        target: &Target,
        now: Instant,
        mut visit: impl FnMut(Decoded, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut decoder = Decoder::new(target, &self.layout, now);
        if let Layout::Parquet = self.layout {
            let mut source = self.parquet()?;
            while let Some(piece) = source.next(&mut Vec::new())? {
                visit(decoder.decode(&piece, &[])?, 0)?;
            }
            return Ok(());
        }
        if let Some(records) = &self.records {
            let text = &self.content.text[self.skipped..];
            return visit(decoder.decode_each(text, records, Yield::Any)?, self.skipped);
        }
        let (mut offset, mut first_line) = (self.skipped, 1);
        while offset < self.content.text.len() {
            let rest = &self.content.text[offset..];
            let length =
                self.piece_length(offset).ok_or(Error::RecordTooLong { line: first_line })?;
            let chunk = Chunk { length, offset: offset as u64, first_line, unfinished: false };
            visit(decoder.decode(&Piece::Text(chunk), rest)?, offset)?;
            offset += length;
            if offset < self.content.text.len() {
                first_line +=
                    memchr::memchr_iter(self.layout.newline(), &rest[..length]).count() as u64;
            }
        }
        Ok(())
    }

    /// `None` if the record at `offset` is over the limit.
    fn piece_length(&self, offset: usize) -> Option<usize> {
        let rest = &self.content.text[offset..];
        // A piece is let grow a little, rather than leave a sliver for the next.
        let window = |size: usize| match rest.len() <= MAX_RECORD_BYTES.min(2 * size) {
            true => Some(rest.len()),
            false => {
                Some(self.layout.whole_records(&rest[..size], offset as u64)).filter(|it| *it > 0)
            }
        };
        let sizes = std::iter::successors(Some(CHUNK_BYTES), |size| Some(2 * size));
        sizes.take_while(|size| *size <= MAX_RECORD_BYTES).find_map(window)
    }

    fn parquet(&self) -> Result<Source, Error> {
        let builder = crate::parquet::reader(self.content.bytes.clone())?;
        let columns = builder.metadata().row_groups().iter().flat_map(|group| group.columns());
        let size: i128 = columns.map(|column| i128::from(column.uncompressed_size())).sum();
        if size > MAX_CONTENT_BYTES as i128 {
            return Err(Error::TooLarge);
        }
        Ok(Source::Parquet { reader: builder.build()?, rows: 0 })
    }
}

fn read_all(reader: impl Read) -> Result<Bytes, Error> {
    let mut content = Vec::new();
    reader.take(MAX_CONTENT_BYTES as u64 + 1).read_to_end(&mut content)?;
    if content.len() > MAX_CONTENT_BYTES { Err(Error::TooLarge) } else { Ok(content.into()) }
}
