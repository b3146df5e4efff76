//! Where one JSON record ends and the next begins.

use super::Cursor;
use crate::decoded::Span;
use crate::fault::Outcome;
use crate::search;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    /// One object on each line.
    Lines,
    /// Objects laid out freely, one after another or in arrays.
    Documents,
}

impl Framing {
    pub(crate) fn detect(head: &[u8]) -> Self {
        let head = head.trim_ascii_start();
        let line_end = search::any_of(head, 0, *b"\n");
        let mut cursor = Cursor::new(head, Framing::Documents);
        let is_documents = match head {
            [b'[', rest @ ..] => matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]),
            [b'{', ..] if head[1..line_end].trim_ascii().is_empty() => true,
            [b'{', ..] if cursor.skip_value().is_ok() => match head.get(cursor.at..line_end) {
                Some(rest_of_line) => matches!(rest_of_line.trim_ascii(), [b'{' | b',', ..]),
                None => true,
            },
            _ => false,
        };
        if is_documents { Framing::Documents } else { Framing::Lines }
    }

    /// Moves to the start of the next record, if there is one.
    #[inline]
    pub(crate) fn next_record(self, cursor: &mut Cursor) -> bool {
        let between = |byte: &u8| {
            byte.is_ascii_whitespace() || self == Framing::Documents && b"[],".contains(byte)
        };
        cursor.at += cursor.bytes[cursor.at..].iter().take_while(|byte| between(byte)).count();
        // Joining files with `cat` leaves their byte order marks in the middle.
        cursor.eat(b"\xef\xbb\xbf");
        cursor.at < cursor.bytes.len()
    }

    /// Moves past the record that began at `start`, however far reading it got.
    #[inline]
    pub(crate) fn end_record(
        self,
        cursor: &mut Cursor,
        start: usize,
        mut outcome: Outcome,
    ) -> (Span, Outcome) {
        if self == Framing::Lines {
            cursor.skip_space();
            if cursor.peek() != b'\n' {
                outcome = outcome.and_then(|()| cursor.expect_end());
                cursor.at = search::any_of(cursor.bytes, cursor.at, *b"\n");
            }
        } else if outcome.is_err() {
            cursor.at = document_end(cursor.bytes, start).unwrap_or(cursor.bytes.len());
        }
        (Span::line(cursor.bytes, start, cursor.at), outcome)
    }

    /// A last one that is cut off is among them.
    pub(crate) fn documents(bytes: &[u8]) -> impl Iterator<Item = Span> {
        let mut cursor = Cursor::new(bytes, Framing::Documents);
        std::iter::from_fn(move || {
            let start = Framing::Documents.next_record(&mut cursor).then_some(cursor.at)?;
            cursor.at = document_end(bytes, start).unwrap_or(bytes.len());
            Some(Span { start, end: cursor.at })
        })
    }

    pub(crate) fn whole_documents(bytes: &[u8]) -> usize {
        let mut cursor = Cursor::new(bytes, Framing::Documents);
        let mut whole = 0;
        while Framing::Documents.next_record(&mut cursor) {
            let Some(end) = document_end(bytes, cursor.at) else { return whole };
            (cursor.at, whole) = (end, end);
        }
        bytes.len()
    }
}

/// The end of the record at `start`, found by its brackets alone, as it may be malformed.
fn document_end(bytes: &[u8], start: usize) -> Option<usize> {
    if bytes[start] != b'{' {
        let end = search::any_of(bytes, start + 1, *b"\n{");
        return (end < bytes.len()).then_some(end);
    }
    let (mut depth, mut at) = (0usize, start);
    loop {
        at = search::any_of(bytes, at, *b"\"{}");
        match bytes.get(at)? {
            b'"' => loop {
                at = search::any_of(bytes, at + 1, *b"\"\\\n");
                match bytes.get(at)? {
                    b'\\' => at += 1,
                    _ => break,
                }
            },
            b'{' => {
                // Where no value can begin, this is the next record: the last one was cut off.
                let before = bytes[start..at].trim_ascii_end();
                if before.last().is_some_and(|last| !b":[,".contains(last)) {
                    return Some(start + before.len());
                }
                depth += 1;
            }
            _ if depth == 1 => return Some(at + 1),
            _ => depth -= 1,
        }
        at += 1;
    }
}
