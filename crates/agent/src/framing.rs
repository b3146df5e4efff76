//! Where the last whole record ends in the bytes that have been read.

use regex::bytes::Regex;

use crate::SECOND;

pub(crate) enum Framing<'a> {
    Lines,
    /// A newline in a quoted cell ends nothing.
    Csv,
    /// A record goes on until the next line that matches.
    Start(&'a Regex),
}

pub(crate) fn whole_lines(bytes: &[u8]) -> usize {
    memchr::memrchr(b'\n', bytes).map_or(0, |at| at + 1)
}

impl Framing<'_> {
    /// After this much quiet, whole lines are sent even if their record might go on.
    pub fn patience(&self) -> Option<i64> {
        match self {
            Framing::Lines => None,
            Framing::Csv => Some(10 * SECOND),
            Framing::Start(_) => Some(SECOND),
        }
    }

    /// `bytes` start with a record.
    pub fn whole_records(&self, bytes: &[u8]) -> usize {
        match self {
            Framing::Lines => whole_lines(bytes),
            Framing::Csv => whole_csv_records(bytes),
            Framing::Start(pattern) => {
                let mut end = bytes.len();
                let starts_record = |newline: &usize| {
                    let line = &bytes[newline + 1..std::mem::replace(&mut end, *newline)];
                    !line.trim_ascii().is_empty()
                        && pattern.is_match(line.strip_suffix(b"\r").unwrap_or(line))
                };
                memchr::memrchr_iter(b'\n', bytes).find(starts_record).map_or(0, |at| at + 1)
            }
        }
    }
}

fn whole_csv_records(bytes: &[u8]) -> usize {
    let (mut whole, mut outside_from, mut is_quoted) = (0, 0, false);
    let mut pass = |from: usize, to: usize| {
        whole = memchr::memrchr(b'\n', &bytes[from..to]).map_or(whole, |at| from + at + 1);
    };
    for quote in memchr::memchr_iter(b'"', bytes) {
        if is_quoted {
            (is_quoted, outside_from) = (false, quote + 1);
            continue;
        }
        // A quote in the middle of a cell, as in `5" disk`, is just a character.
        let before = bytes[..quote].iter().rfind(|it| **it != b' ');
        if quote == outside_from || before.is_none_or(|it| b",;\t|\n".contains(it)) {
            pass(outside_from, quote);
            is_quoted = true;
        }
    }
    if !is_quoted {
        pass(outside_from, bytes.len());
    }
    whole
}
