//! JSON's tokens.

use std::borrow::Cow;

use super::Framing;
use crate::fault::{Fault, Outcome, excerpt};
use crate::search;
use crate::value::number::digits;

const MAX_DEPTH: usize = 128;

#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a> {
    pub bytes: &'a [u8],
    pub at: usize,
    /// In JSON lines a newline is no white space: it ends the record, finished or not.
    spans_lines: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8], framing: Framing) -> Self {
        Cursor { bytes, at: 0, spans_lines: framing == Framing::Documents }
    }

    /// Lends a copy of the cursor to code that is not inlined. If the cursor's own address were
    /// passed on, its position would live in memory, and every token would wait for a reload.
    #[inline(always)]
    pub fn aside<T>(&mut self, read: impl FnOnce(&mut Cursor<'a>) -> T) -> T {
        let mut copy = *self;
        let result = read(&mut copy);
        self.at = copy.at;
        result
    }

    /// The next byte, or 0 at the end.
    #[inline(always)]
    pub fn peek(&self) -> u8 {
        self.bytes.get(self.at).copied().unwrap_or(0)
    }

    #[inline(always)]
    pub fn eat<const N: usize>(&mut self, word: &[u8; N]) -> bool {
        if self.bytes.get(self.at..self.at + N) != Some(word) {
            return false;
        }
        self.at += N;
        true
    }

    #[inline(always)]
    pub fn skip_space(&mut self) {
        while self.peek() <= b' ' {
            match self.peek() {
                b' ' | b'\t' | b'\r' => self.at += 1,
                b'\n' if self.spans_lines => self.at += 1,
                _ => break,
            }
        }
    }

    /// Steps into an object or array, and says whether it has a first item.
    #[inline(always)]
    pub fn open(&mut self, close: u8) -> bool {
        self.at += 1;
        self.skip_space();
        !self.eat(&[close])
    }

    /// Steps past an item's comma, or out of its object or array, and says whether more follow.
    #[inline(always)]
    pub fn separator(&mut self, close: u8) -> Outcome<bool> {
        if self.peek() != b',' {
            self.skip_space();
            if self.eat(&[close]) {
                return Ok(false);
            }
            if self.peek() != b',' {
                return Err(self.expected(if close == b'}' { "`,` or `}`" } else { "`,` or `]`" }));
            }
        }
        self.at += 1;
        self.skip_space();
        Ok(true)
    }

    pub fn expect_end(&self) -> Outcome {
        if self.at == self.bytes.len() { Ok(()) } else { Err(self.expected("nothing more")) }
    }

    #[cold]
    pub fn expected(self, what: &str) -> Fault {
        let rest = &self.bytes[self.at..];
        let line = &rest[..search::any_of(rest, 0, *b"\n\r")];
        match line.first() {
            None => Fault::record(format!("invalid JSON: cut off, expected {what}")),
            Some(_) => {
                Fault::record(format!("invalid JSON: expected {what} at `{}`", excerpt(line)))
            }
        }
    }

    /// Reads a field's name and its colon.
    #[inline]
    pub fn key(&mut self) -> Outcome<Cow<'a, [u8]>> {
        if self.peek() != b'"' {
            return Err(self.expected("a field's name in quotes"));
        }
        let name = self.string()?;
        self.skip_space();
        if self.eat(b":") { Ok(name) } else { Err(self.expected("`:`")) }
    }

    /// Reads the string at the cursor.
    #[inline(always)]
    pub fn string(&mut self) -> Outcome<Cow<'a, [u8]>> {
        let start = self.at + 1;
        let end = search::json_string_end(self.bytes, start);
        if self.bytes.get(end) == Some(&b'"') {
            self.at = end + 1;
            return Ok(Cow::Borrowed(&self.bytes[start..end]));
        }
        let mut text = Vec::new();
        self.aside(|cursor| cursor.append_string(&mut text))?;
        Ok(Cow::Owned(text))
    }

    #[inline(always)]
    pub fn append_string(&mut self, out: &mut Vec<u8>) -> Outcome {
        self.at += 1;
        loop {
            self.at = search::copy_json_string(self.bytes, self.at, out);
            if self.peek() == b'"' {
                self.at += 1;
                return Ok(());
            }
            self.aside(|cursor| cursor.append_escape(out))?;
        }
    }

    fn append_escape(&mut self, out: &mut Vec<u8>) -> Outcome {
        let byte = match self.bytes[self.at..] {
            [b'\\', byte @ (b'"' | b'\\' | b'/'), ..] => byte,
            [b'\\', b'n', ..] => b'\n',
            [b'\\', b't', ..] => b'\t',
            [b'\\', b'r', ..] => b'\r',
            [b'\\', b'b', ..] => 0x08,
            [b'\\', b'f', ..] => 0x0c,
            [b'\\', b'u', ..] => return self.append_unicode_escape(out),
            [b'\\', ..] => return Err(self.expected("a known escape")),
            _ => return Err(self.expected("a closing quote")),
        };
        out.push(byte);
        self.at += 2;
        Ok(())
    }

    fn append_unicode_escape(&mut self, out: &mut Vec<u8>) -> Outcome {
        let unit_at = |at: usize| {
            let hex = self.bytes.get(at..at + 6)?.strip_prefix(br"\u")?;
            hex.iter()
                .try_fold(0, |unit, &it| Some(unit << 4 | char::from(it).to_digit(16)? as u16))
        };
        let units = [self.at, self.at + 6].into_iter().map_while(unit_at);
        match char::decode_utf16(units).next() {
            Some(Ok(character)) => {
                out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
                self.at += 6 * character.len_utf16();
                Ok(())
            }
            Some(Err(_)) => Err(self.expected("a whole surrogate pair")),
            None => Err(self.expected("four hexadecimal digits")),
        }
    }

    /// Checks the value at the cursor and returns its text.
    #[inline(always)]
    pub fn skip_value(&mut self) -> Outcome<&'a [u8]> {
        let start = self.at;
        self.aside(|cursor| cursor.skip_nested(MAX_DEPTH))?;
        Ok(&self.bytes[start..self.at])
    }

    fn skip_nested(&mut self, depth_left: usize) -> Outcome {
        let close = match self.peek() {
            b'"' => return self.string().map(drop),
            b'{' => b'}',
            b'[' => b']',
            _ if self.eat(b"true") || self.eat(b"false") || self.eat(b"null") => return Ok(()),
            _ => return self.skip_number(),
        };
        if depth_left == 0 {
            return Err(Fault::record(format!("JSON nested deeper than the limit of {MAX_DEPTH}")));
        }
        let mut more = self.open(close);
        while more {
            if close == b'}' {
                self.key()?;
                self.skip_space();
            }
            self.skip_nested(depth_left - 1)?;
            more = self.separator(close)?;
        }
        Ok(())
    }

    fn skip_number(&mut self) -> Outcome {
        let some_digits = |text: &'a [u8]| Some(digits(text)).filter(|(it, _)| !it.is_empty());
        let after_number = |text: &'a [u8]| {
            let (whole, mut rest) = some_digits(text.strip_prefix(b"-").unwrap_or(text))?;
            if let [b'.', fraction @ ..] = rest {
                rest = some_digits(fraction)?.1;
            }
            if let [b'e' | b'E', b'+' | b'-', power @ ..] | [b'e' | b'E', power @ ..] = rest {
                rest = some_digits(power)?.1;
            }
            (whole.len() == 1 || whole[0] != b'0').then_some(rest)
        };
        let rest = after_number(&self.bytes[self.at..]).ok_or_else(|| self.expected("a value"))?;
        self.at = self.bytes.len() - rest.len();
        Ok(())
    }
}
