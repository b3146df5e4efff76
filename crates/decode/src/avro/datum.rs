//! One Avro record in binary, as one line of JSON.

use std::io::Write;

use serde::Serialize;

use super::{AvroSchema, Kind, Size};
use crate::MAX_RECORD_BYTES;
use crate::value::spell;

const MAX_DEPTH: usize = 128;
/// Starts bytes that JSON cannot hold as text. A BINARY column gets them back, also from a reject
/// or from `_extra`.
pub const HEX_MARK: &str = "avro:hex:";

type Outcome<T = ()> = Result<T, &'static str>;

const CUT_OFF: &str = "it is cut off";

/// A variable-length, zigzag-coded integer.
#[inline]
pub(super) fn long(mut next: impl FnMut() -> Option<u8>) -> Outcome<i64> {
    let mut bits = 0u64;
    for shift in (0..64).step_by(7) {
        let byte = next().ok_or(CUT_OFF)?;
        bits |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok((bits >> 1) as i64 ^ -((bits & 1) as i64));
        }
    }
    Err("a number is too long")
}

/// The bytes that a value of Avro's `bytes` or `fixed` stands for, once it is JSON text.
pub(crate) fn unhex(text: &[u8]) -> Vec<u8> {
    text.strip_prefix(HEX_MARK.as_bytes())
        .and_then(|it| hex::decode(it).ok())
        .unwrap_or_else(|| text.into())
}

struct Writer<'a> {
    schema: &'a AvroSchema,
    rest: &'a [u8],
    out: &'a mut Vec<u8>,
    /// An array of nulls takes no input, so only this ends it.
    out_limit: usize,
}

impl AvroSchema {
    /// Writes the record that `bytes` starts with, and says how long it was.
    pub(super) fn write_next(&self, bytes: &[u8], out: &mut Vec<u8>) -> Outcome<usize> {
        let out_limit = out.len() + MAX_RECORD_BYTES;
        let mut writer = Writer { schema: self, rest: bytes, out, out_limit };
        writer.value(&self.root, MAX_DEPTH)?;
        let length = bytes.len() - writer.rest.len();
        if let Some(schema) = &self.connect_schema {
            out.pop();
            out.extend([br#","schema":"#, schema.as_bytes(), b"}"].concat());
        }
        Ok(length)
    }

    /// `bytes` must be one record.
    pub fn write_json(&self, bytes: &[u8], out: &mut Vec<u8>) -> Outcome {
        match self.write_next(bytes, out)? == bytes.len() {
            true => Ok(()),
            false => Err("bytes are left over"),
        }
    }
}

impl<'a> Writer<'a> {
    #[inline(always)]
    fn long(&mut self) -> Outcome<i64> {
        long(|| self.rest.split_off_first().copied())
    }

    fn bytes(&mut self, size: Size) -> Outcome<&'a [u8]> {
        let size = match size {
            Some(size) => size,
            None => self.long()?.try_into().map_err(|_| "a length is negative")?,
        };
        self.rest.split_off(..size).ok_or(CUT_OFF)
    }

    fn array<const N: usize>(&mut self) -> Outcome<[u8; N]> {
        self.bytes(Some(N))?.try_into().map_err(|_| CUT_OFF)
    }

    fn choice<T>(&mut self, choices: &'a [T]) -> Outcome<&'a T> {
        choices.get(self.long()? as usize).ok_or("a union or an enum has no such choice")
    }

    fn json(&mut self, value: impl Serialize) {
        serde_json::to_writer(&mut *self.out, &value).expect("writing to memory");
    }

    fn quoted(&mut self, value: impl std::fmt::Display) {
        write!(self.out, "\"{value}\"").expect("writing to memory");
    }

    /// What is not UTF-8 stays as it is, so that its record alone is rejected.
    fn text(&mut self) -> Outcome {
        let bytes = self.bytes(None)?;
        // Without an early exit, this test takes many bytes at a time.
        if bytes.iter().fold(true, |is_plain, it| {
            is_plain & (b' '..=b'~').contains(it) & (*it != b'"') & (*it != b'\\')
        }) {
            self.out.push(b'"');
            self.out.extend_from_slice(bytes);
            self.out.push(b'"');
            return Ok(());
        }
        match str::from_utf8(bytes) {
            Ok(text) => self.json(text),
            Err(_) => {
                self.out.push(b'"');
                for chunk in bytes.utf8_chunks() {
                    let valid = serde_json::json!(chunk.valid()).to_string();
                    self.out
                        .extend([&valid.as_bytes()[1..valid.len() - 1], chunk.invalid()].concat());
                }
                self.out.push(b'"');
            }
        }
        Ok(())
    }

    fn float(&mut self, value: f64) {
        if value.is_finite() { self.json(value) } else { self.quoted(value) }
    }

    fn value(&mut self, kind: &'a Kind, depth_left: usize) -> Outcome {
        let deeper =
            || depth_left.checked_sub(1).ok_or("it is nested deeper than the limit of 128");
        if self.out.len() > self.out_limit {
            return Err("as JSON it is longer than the limit of 64 MiB");
        }
        match kind {
            Kind::Null => self.out.extend_from_slice(b"null"),
            Kind::Boolean => match self.array()? {
                [byte @ (0 | 1)] => self.json(byte == 1),
                _ => return Err("a boolean is neither 0 nor 1"),
            },
            Kind::Int | Kind::Long => self.long().map(|it| self.json(it))?,
            Kind::Float => match f32::from_le_bytes(self.array()?) {
                value if value.is_finite() => self.json(value),
                value => self.float(value.into()),
            },
            Kind::Double => self.array().map(|it| self.float(f64::from_le_bytes(it)))?,
            Kind::Text => self.text()?,
            Kind::Bytes(size) => {
                let bytes = self.bytes(*size)?;
                match str::from_utf8(bytes) {
                    Ok(text) if !text.starts_with(HEX_MARK) && !self.schema.is_debezium => {
                        self.json(text)
                    }
                    _ => self.quoted(format_args!("{HEX_MARK}{}", hex::encode(bytes))),
                }
            }
            Kind::Enum(symbols) => self.choice(symbols).map(|it| self.json(it))?,
            Kind::Union(kinds) => self.choice(kinds).and_then(|it| self.value(it, depth_left))?,
            Kind::Array(element) => self.blocks(*b"[]", |it| it.value(element, deeper()?))?,
            Kind::Map(value) => self.blocks(*b"{}", |it| {
                it.text()?;
                it.out.push(b':');
                it.value(value, deeper()?)
            })?,
            Kind::Record(at) => {
                self.out.push(b'{');
                for field in &self.schema.records[*at] {
                    self.out.extend_from_slice(&field.key);
                    // Most fields may be null, and choosing here saves a call for each.
                    let kind = if let Kind::Union(kinds) = &field.kind {
                        self.choice(kinds)?
                    } else {
                        &field.kind
                    };
                    self.value(kind, deeper()?)?;
                    self.out.push(b',');
                }
                self.close(b'}');
            }
            _ => self.logical(kind)?,
        }
        Ok(())
    }

    fn close(&mut self, bracket: u8) {
        self.out.pop_if(|last| *last == b',');
        self.out.push(bracket);
    }

    fn blocks(&mut self, [open, close]: [u8; 2], item: impl Fn(&mut Self) -> Outcome) -> Outcome {
        self.out.push(open);
        loop {
            let count = self.long()?;
            if count == 0 {
                self.close(close);
                return Ok(());
            }
            // A negative count is followed by the block's size.
            (count < 0).then(|| self.long()).transpose()?;
            for _ in 0..count.unsigned_abs() {
                item(self)?;
                self.out.push(b',');
            }
        }
    }

    fn logical(&mut self, kind: &Kind) -> Outcome {
        match *kind {
            Kind::Decimal { size, scale, .. } => {
                let unscaled = self.bytes(size)?;
                self.decimal(unscaled, scale as i64)?
            }
            Kind::BigDecimal => {
                let (inner, after) = (self.bytes(None)?, self.rest);
                self.rest = inner;
                let (unscaled, scale) = (self.bytes(None)?, self.long()?);
                self.rest = after;
                self.decimal(unscaled, scale)?
            }
            Kind::Uuid(size) => {
                let uuid = apache_avro::Uuid::from_slice(self.bytes(size)?);
                self.quoted(uuid.map_err(|_| "a UUID is not 16 bytes long")?)
            }
            Kind::Date => self.long().map(|it| self.json(spell::date(it)))?,
            Kind::Time { per_second } => {
                self.long().map(|it| self.json(spell::time(it, per_second)))?
            }
            Kind::Timestamp { per_second, is_local } => {
                self.long().map(|it| self.json(spell::timestamp(it, per_second, is_local)))?
            }
            _ => {
                let mut part = || self.array().map(u32::from_le_bytes);
                let (months, days, milliseconds) = (part()?, part()?, part()?);
                self.json(serde_json::json!({"months": months, "days": days, "milliseconds": milliseconds}))
            }
        }
        Ok(())
    }

    fn decimal(&mut self, unscaled: &[u8], scale: i64) -> Outcome {
        spell::decimal(unscaled, scale).map(|it| self.out.extend_from_slice(it.as_bytes()))
    }
}
