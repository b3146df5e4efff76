//! Access logs, as an nginx `log_format` describes them.

use penstock_project::{LogFormat, Member};

use crate::decoded::Span;
use crate::fault::{Fault, Outcome};
use crate::rows::{Rows, Slot, each_line};
use crate::search;

/// The columns that `$request` gives.
pub(crate) const REQUEST_PARTS: [&str; 3] = ["method", "path", "protocol"];

pub(crate) struct NginxReader {
    prefix: Vec<u8>,
    fields: Vec<Field>,
    unescaped: Vec<u8>,
}

struct Field {
    variable: String,
    followed_by: Vec<u8>,
    slot: Slot,
    /// For `$request`, where its parts go.
    parts: Option<[Slot; 3]>,
}

impl NginxReader {
    pub fn new(format: &LogFormat, members: &[Member]) -> Self {
        let fields = format.parts.iter().map(|part| Field {
            variable: part.variable.clone(),
            followed_by: part.followed_by.clone().into(),
            slot: Slot::named(&part.variable, members),
            parts: (part.variable == "request")
                .then(|| REQUEST_PARTS.map(|it| Slot::named(it, members))),
        });
        NginxReader {
            prefix: format.prefix.clone().into(),
            fields: fields.collect(),
            unescaped: Vec::new(),
        }
    }

    pub fn read(&mut self, chunk: &[u8], rows: &mut Rows) {
        each_line(chunk, rows, |rows, line| self.read_line(chunk, line, rows));
    }

    #[inline]
    fn read_line(&mut self, chunk: &[u8], line: Span, rows: &mut Rows) -> Outcome {
        if !chunk[line.bytes()].starts_with(&self.prefix) {
            return Err(mismatch("it starts with other text".into()));
        }
        let mut at = line.start + self.prefix.len();
        for field in &self.fields {
            let (end, escaped) = field.end(chunk, at, line.end).ok_or_else(|| {
                let expected = String::from_utf8_lossy(&field.followed_by);
                mismatch(format!("no `{expected}` after ${}", field.variable))
            })?;
            let text = if escaped {
                unescape(&chunk[at..end], &mut self.unescaped)
            } else {
                &chunk[at..end]
            };
            at = end + field.followed_by.len();
            match (text, &field.parts) {
                (b"-", _) => {}
                (_, Some(parts)) => put_request(text, &field.slot, parts, rows)?,
                (b"", None)
                    if field.slot.column.is_none_or(|it| !rows.record.columns[it].is_text()) => {}
                (_, None) => rows.put(&field.slot, text)?,
            }
        }
        match chunk[at..line.end].trim_ascii() {
            [] => Ok(()),
            _ => Err(mismatch("more text follows its last field".into())),
        }
    }
}

impl Field {
    /// Where the value that starts at `at` ends, and whether it holds a backslash.
    #[inline(always)]
    fn end(&self, chunk: &[u8], mut at: usize, line_end: usize) -> Option<(usize, bool)> {
        let Some((&first, rest)) = self.followed_by.split_first() else {
            return Some((line_end, search::any_of(chunk, at, *b"\\\n") < line_end));
        };
        let mut escaped = false;
        loop {
            at = search::any_of(chunk, at, [first, b'\\', b'\n']);
            let after = chunk.get(at + 1..line_end)?;
            if chunk[at] == first
                && after.len() >= rest.len()
                && rest.iter().zip(after).all(|(a, b)| a == b)
            {
                return Some((at, escaped));
            }
            escaped |= chunk[at] == b'\\';
            at += 1 + usize::from(chunk[at] == b'\\');
        }
    }
}

#[cold]
fn mismatch(detail: String) -> Fault {
    Fault::record(format!("the line does not match `log_format`: {detail}"))
}

/// Stores a request once: as its parts if it has them, and whole if it is malformed.
#[inline]
fn put_request(request: &[u8], whole: &Slot, slots: &[Slot; 3], rows: &mut Rows) -> Outcome {
    let parts = split_request(request);
    if whole.column.is_some() || parts.is_none() && !request.is_empty() {
        rows.put(whole, request)?;
    }
    for (slot, text) in slots.iter().zip(parts.unwrap_or_default()) {
        if !text.is_empty() && (slot.column.is_some() || whole.column.is_none()) {
            rows.put(slot, text)?;
        }
    }
    Ok(())
}

#[inline]
fn split_request(request: &[u8]) -> Option<[&[u8]; 3]> {
    let method_end =
        request.iter().position(|it| !it.is_ascii_uppercase() && !b"-_".contains(it))?;
    let (method, rest) = request.split_at(method_end);
    let rest = rest.strip_prefix(b" ").filter(|_| !method.is_empty())?;
    match rest.iter().rposition(|&byte| byte == b' ') {
        Some(at) if rest[at + 1..].starts_with(b"HTTP/") => {
            Some([method, &rest[..at], &rest[at + 1..]])
        }
        // HTTP/0.9 names no protocol.
        _ => rest.starts_with(b"/").then_some([method, rest, b""]),
    }
}

/// Undoes the escapes of nginx (`\x22`) and Apache (`\"`). Binary data stays as it was written.
fn unescape<'a>(text: &'a [u8], out: &'a mut Vec<u8>) -> &'a [u8] {
    let hex = |digit: &u8| char::from(*digit).to_digit(16);
    let mut rest = text;
    out.clear();
    while let [first, after @ ..] = rest {
        let (byte, after) = match (first, after) {
            (b'\\', [byte @ (b'"' | b'\\'), after @ ..]) => (*byte, after),
            (b'\\', [b't', after @ ..]) => (b'\t', after),
            (b'\\', [b'x', high, low, rest @ ..]) => match hex(high).zip(hex(low)) {
                Some((high, low)) => ((high << 4 | low) as u8, rest),
                None => (*first, after),
            },
            _ => (*first, after),
        };
        out.push(byte);
        rest = after;
    }
    let is_text = |text: &str| !text.contains(|it: char| it.is_control() && it != '\t');
    if str::from_utf8(out).is_ok_and(is_text) { out } else { text }
}
