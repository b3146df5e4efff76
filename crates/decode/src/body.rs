//! Input that is whole in memory, such as the body of a request.

use std::io::{Cursor, Read};

use bytes::Bytes;
use penstock_project::Format;
use penstock_timeline::Instant;

use crate::chunks::CHUNK_BYTES;
use crate::layout::HEAD_BYTES;
use crate::{
    Chunk, Compression, Decoded, Decoder, Error, Layout, MAX_RECORD_BYTES, Piece, Source, Target,
    text,
};

/// The most that a body may hold once it is decompressed.
pub const MAX_CONTENT_BYTES: usize = 256 << 20;

pub struct Body {
    /// Decompressed, and otherwise as it was sent.
    pub content: Bytes,
    text: Bytes,
    layout: Layout,
}

impl Body {
    /// `labelled` is the format that its media type gives. `None` if there is nothing in it.
    pub fn open(
        sent: Bytes,
        labelled: Option<Format>,
        target: &Target,
    ) -> Result<Option<Self>, Error> {
        let content = match Compression::of(&sent) {
            Some(compression) => read_all(compression.reader(Cursor::new(sent))?)?,
            None => sent,
        };
        let text = match content[..] {
            [0xef, 0xbb, 0xbf, ..] => content.slice(3..),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => read_all(text::as_utf8(&*content))?,
            _ => content.clone(),
        };
        if text.trim_ascii_start().is_empty() {
            return Ok(None);
        }
        let layout =
            Layout::of_head(&text[..text.len().min(HEAD_BYTES as usize)], labelled, target)
                .map_err(|error| match target.options.format.or(labelled) {
                    Some(_) => error,
                    None => Error::Unreadable(format!(
                        "{error}. If it is not CSV, send its Content-Type"
                    )),
                })?;
        Ok(Some(Body { content, text, layout }))
    }

    pub fn of_json_lines(content: Bytes) -> Self {
        Body { text: content.clone(), content, layout: Layout::json_lines() }
    }

    /// How many bytes of the content come before the text, if the text is the rest of it.
    pub fn text_start(&self) -> Option<usize> {
        let is_shared = self.content.as_ptr_range().end == self.text.as_ptr_range().end;
        (is_shared && !matches!(self.layout, Layout::Parquet))
            .then(|| self.content.len() - self.text.len())
    }

    /// How many bytes of the text come before its records.
    pub fn header_bytes(&self) -> usize {
        match &self.layout {
            Layout::Csv(csv) => csv.body_offset as usize,
            _ => 0,
        }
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
        let (mut offset, mut first_line) = (0, 1);
        while offset < self.text.len() {
            let rest = &self.text[offset..];
            let length =
                self.piece_length(offset).ok_or(Error::RecordTooLong { line: first_line })?;
            let chunk = Chunk { length, offset: offset as u64, first_line, unfinished: false };
            visit(decoder.decode(&Piece::Text(chunk), rest)?, offset)?;
            offset += length;
            if offset < self.text.len() {
                first_line +=
                    memchr::memchr_iter(self.layout.newline(), &rest[..length]).count() as u64;
            }
        }
        Ok(())
    }

    /// `None` if the record at `offset` is over the limit.
    fn piece_length(&self, offset: usize) -> Option<usize> {
        let rest = &self.text[offset..];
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
        let builder = crate::parquet::reader(self.content.clone())?;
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
