//! CSV's cells and records.
//!
//! A general CSV reader lets one stray quote swallow the lines after it, and cannot tell `""`
//! from a missing value. Here a broken quote costs only its own line.

use std::borrow::Cow;

use crate::decoded::Span;
use crate::fault::{Fault, Outcome};
use crate::search;

/// A quote that is still open after this many bytes was a stray one.
const MAX_QUOTED_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Dialect {
    pub delimiter: u8,
    pub newline: u8,
}

#[derive(Clone, Copy)]
pub(crate) struct Cell {
    span: Span,
    pub quoted: bool,
    has_doubled_quotes: bool,
}

impl Cell {
    #[inline]
    pub fn text<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        let text = &bytes[self.span.bytes()];
        if !self.has_doubled_quotes {
            return text.into();
        }
        let mut is_second = true;
        let keep = |byte: &u8| {
            is_second ^= *byte == b'"';
            *byte != b'"' || is_second
        };
        text.iter().copied().filter(keep).collect()
    }

    #[inline]
    pub fn is_blank(&self, bytes: &[u8]) -> bool {
        bytes[self.span.bytes()].trim_ascii_start().is_empty()
    }
}

enum Quoted {
    /// The cell, and the position of the delimiter or newline after it.
    Closed(Cell, usize),
    Broken,
    Open,
}

impl Dialect {
    /// Splits the record at `at` into `cells`, and moves `at` to the next record.
    #[inline]
    pub fn record(self, bytes: &[u8], at: &mut usize, cells: &mut Vec<Cell>) -> (Span, Outcome) {
        let start = *at;
        cells.clear();
        let (end, outcome) = loop {
            let mut end = search::any_of(bytes, *at, [self.delimiter, self.newline, b'"']);
            let mut quoted = None;
            if bytes.get(end) == Some(&b'"') {
                match self.opens_cell(bytes, end).then(|| self.quoted(bytes, end)) {
                    Some(Quoted::Closed(cell, after)) => (quoted, end) = (Some(cell), after),
                    Some(_) => {
                        let fault =
                            Fault::record("a quoted cell is not closed, or text follows it");
                        break (search::any_of(bytes, end, [self.newline]), Err(fault));
                    }
                    None => end = search::any_of(bytes, end, [self.delimiter, self.newline]),
                }
            }
            let is_last = bytes.get(end) != Some(&self.delimiter);
            let span = if is_last { Span::line(bytes, *at, end) } else { Span { start: *at, end } };
            cells.push(quoted.unwrap_or(Cell { span, quoted: false, has_doubled_quotes: false }));
            if is_last {
                break (end, Ok(()));
            }
            *at = end + 1;
        };
        *at = end + 1;
        (Span::line(bytes, start, end), outcome)
    }

    /// The length of the finished records that `bytes` starts with.
    pub fn whole_records(self, bytes: &[u8]) -> usize {
        let (mut whole, mut at) = (0, 0);
        loop {
            let quote = memchr::memchr(b'"', &bytes[at..]).map_or(bytes.len(), |found| at + found);
            if let Some(newline) = memchr::memrchr(self.newline, &bytes[at..quote]) {
                whole = at + newline + 1;
            }
            if quote == bytes.len() {
                return whole;
            }
            at = match self.opens_cell(bytes, quote).then(|| self.quoted(bytes, quote)) {
                None => quote + 1,
                Some(Quoted::Closed(_, after)) => after,
                Some(Quoted::Broken) => search::any_of(bytes, quote, [self.newline]),
                Some(Quoted::Open) => return whole,
            };
        }
    }

    /// A quote in the middle of a cell, as in `5" disk`, is just a character.
    #[inline]
    fn opens_cell(self, bytes: &[u8], quote: usize) -> bool {
        let before = bytes[..quote].iter().rfind(|&&byte| byte != b' ' || byte == self.delimiter);
        before.is_none_or(|&byte| byte == self.delimiter || byte == self.newline)
    }

    #[inline]
    fn quoted(self, bytes: &[u8], open: usize) -> Quoted {
        let (mut close, mut has_doubled_quotes) = (open, false);
        loop {
            close = search::any_of(bytes, close + 1, *b"\"");
            if close - open > MAX_QUOTED_BYTES {
                return Quoted::Broken;
            }
            if close == bytes.len() {
                return Quoted::Open;
            }
            if bytes.get(close + 1) != Some(&b'"') {
                break;
            }
            (close, has_doubled_quotes) = (close + 1, true);
        }
        let ends_cell = |byte: &u8| *byte == self.delimiter || *byte == self.newline;
        let is_padding = |byte: &&u8| matches!(byte, b' ' | b'\r') && !ends_cell(byte);
        let after = close + 1 + bytes[close + 1..].iter().take_while(is_padding).count();
        let cell =
            Cell { span: Span { start: open + 1, end: close }, quoted: true, has_doubled_quotes };
        if bytes.get(after).is_none_or(ends_cell) {
            Quoted::Closed(cell, after)
        } else {
            Quoted::Broken
        }
    }
}
