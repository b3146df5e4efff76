use std::io::Read;
use std::sync::Arc;

use crate::{Error, Layout, MAX_RECORD_BYTES};

/// Small enough that a chunk is still in the processor's cache when it is decoded.
pub(crate) const CHUNK_BYTES: usize = 1 << 20;

/// Whole records, in the buffer given to [`Chunker::next`].
#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    pub length: usize,
    /// How many bytes of the content come before it.
    pub offset: u64,
    pub first_line: u64,
    /// The content ends here without ending its last record, which may yet grow.
    pub unfinished: bool,
}

/// Cuts text into chunks at record boundaries.
pub struct Chunker<R> {
    reader: R,
    layout: Arc<Layout>,
    /// Bytes read past the last boundary.
    carried: Vec<u8>,
    offset: u64,
    line: u64,
    exhausted: bool,
}

impl<R: Read> Chunker<R> {
    /// `reader` is at a record boundary, `offset` bytes and `lines` lines into the content.
    pub fn new(reader: R, layout: Arc<Layout>, offset: u64, lines: u64) -> Self {
        Self { reader, layout, carried: Vec::new(), offset, line: lines + 1, exhausted: false }
    }

    /// How many lines have ended in the chunks so far.
    pub fn lines(&self) -> u64 {
        self.line - 1
    }

    /// Puts the next chunk at the start of `buffer`, which is kept between calls to stay warm.
    pub fn next(&mut self, buffer: &mut Vec<u8>) -> Result<Option<Chunk>, Error> {
        let mut filled = self.carried.len();
        // Reads of one fixed size would often copy to just past a page's start, which is five
        // times slower on AMD processors. Filling to a fixed size lets the alignment wander.
        let mut wanted = CHUNK_BYTES.max(2 * filled);
        buffer.resize(buffer.len().max(wanted), 0);
        buffer[..filled].copy_from_slice(&self.carried);
        let whole = loop {
            while filled < wanted && !self.exhausted {
                let read = self.reader.read(&mut buffer[filled..wanted])?;
                self.exhausted = read == 0;
                filled += read;
            }
            let whole = self.layout.whole_records(&buffer[..filled], self.offset);
            if whole > 0 || self.exhausted {
                break whole;
            }
            if filled > MAX_RECORD_BYTES {
                return Err(Error::RecordTooLong { line: self.line });
            }
            wanted = (2 * wanted).min(MAX_RECORD_BYTES + 1);
            buffer.resize(buffer.len().max(wanted), 0);
        };
        let length = if whole > 0 { whole } else { filled };
        let chunk =
            Chunk { length, offset: self.offset, first_line: self.line, unfinished: whole == 0 };
        self.carried.clear();
        self.carried.extend_from_slice(&buffer[length..filled]);
        self.offset += length as u64;
        self.line += memchr::memchr_iter(self.layout.newline(), &buffer[..whole]).count() as u64;
        Ok((length > 0).then_some(chunk))
    }
}
