//! Debezium's encodings of values, as the plain JSON that columns read.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use num_bigint::BigUint;
use penstock_project::{ColumnType, EpochUnit, InputOptions, Member};
use serde::Serialize;
use serde_json::Value;

use super::logical::Logical;
use super::{cursor_at, each_field};
use crate::avro::{HEX_MARK, unhex};
use crate::fault::{Fault, Outcome};
use crate::value::{number, spell};

/// From base64, or from what Avro's bytes have become.
pub(super) fn bytes(text: &[u8]) -> Option<Vec<u8>> {
    text.starts_with(HEX_MARK.as_bytes())
        .then(|| unhex(text))
        .or_else(|| BASE64_STANDARD.decode(text).ok())
}

pub(super) struct Converter<'a> {
    pub options: &'a InputOptions,
    pub out: &'a mut Vec<u8>,
}

impl Converter<'_> {
    fn json(&mut self, value: impl Serialize) {
        serde_json::to_writer(&mut *self.out, &value).expect("writing to memory");
    }

    /// Writes `"name":value,`.
    pub fn field(
        &mut self,
        name: &str,
        value: &[u8],
        logical: &Logical,
        column: Option<&ColumnType>,
    ) -> Outcome {
        self.json(name);
        self.out.push(b':');
        self.value(value, logical, column).map_err(|fault| fault.within(name))?;
        self.out.push(b',');
        Ok(())
    }

    fn value(&mut self, value: &[u8], logical: &Logical, column: Option<&ColumnType>) -> Outcome {
        use ColumnType::{BigInt, Binary, Boolean, Date, Int, Json, SmallInt, Timestamp, TinyInt};
        let value: &[u8] = match (value, column) {
            (br#""infinity""# | b"9223372036825200000", Some(Date | Timestamp)) => {
                br#""9999-12-31""#
            }
            (br#""-infinity""# | b"-9223372036832400000", Some(Date | Timestamp)) => {
                br#""0001-01-01""#
            }
            _ => value,
        };
        let implied;
        let logical = match (logical, column) {
            (Logical::Unknown, Some(column)) => {
                implied = self.implied(value, column)?;
                &implied
            }
            _ => logical,
        };
        let is_integer = matches!(column, Some(TinyInt | SmallInt | Int | BigInt));
        let count = || number::integer(value).ok().filter(|_| !is_integer);
        let decoded = || {
            bytes(&cursor_at(value).string()?).ok_or_else(|| Fault::value(value, "is not base64"))
        };
        match (logical, value[0]) {
            (Logical::Json, b'"') if column.is_some_and(|it| *it == Json || it.is_nested()) => {
                let text = cursor_at(value).string()?;
                let mut inner = cursor_at(text.trim_ascii());
                let is_json = inner.skip_value().and_then(|_| inner.expect_end()).is_ok();
                self.out.extend_from_slice(if is_json { inner.bytes } else { value });
            }
            (Logical::Bits { .. }, b'"')
                if is_integer || matches!(column, Some(Boolean | ColumnType::Decimal { .. })) =>
            {
                let _ = write!(self.out, "{}", BigUint::from_bytes_le(&decoded()?));
            }
            (&Logical::Bits { length }, b'"') if column != Some(&Binary) => {
                let bytes = decoded()?;
                // One of varying length gives the largest integer as its length.
                let width = if length > u16::MAX.into() { 0 } else { length };
                self.json(format!("{:0width$b}", BigUint::from_bytes_le(&bytes)));
            }
            (Logical::Bytes | Logical::Bits { .. }, b'"') if column == Some(&Binary) => {
                self.json(format!("{HEX_MARK}{}", hex::encode(decoded()?)))
            }
            (Logical::Bytes, b'"') if value[1..].starts_with(HEX_MARK.as_bytes()) => {
                self.json(BASE64_STANDARD.encode(decoded()?))
            }
            (Logical::WallClock, b'"') if let Some(time) = value.strip_suffix(b"Z\"") => {
                self.out.extend([time, b"\""].concat())
            }
            (&Logical::Decimal { scale }, b'"') => self.decimal(value, &decoded()?, scale)?,
            (Logical::AnyDecimal, b'{') => {
                let parts: Value = serde_json::from_slice(value).unwrap_or_default();
                let unscaled = parts["value"].as_str().and_then(|it| bytes(it.as_bytes()));
                let (unscaled, scale) = unscaled
                    .zip(parts["scale"].as_i64())
                    .ok_or_else(|| Fault::value(value, "is not a number"))?;
                self.decimal(value, &unscaled, scale)?
            }
            (Logical::Date, _) if let Some(days) = count() => self.json(spell::date(days)),
            (&Logical::Time { per_second }, _) if let Some(count) = count() => {
                self.json(spell::time(count, per_second))
            }
            (&Logical::Timestamp { per_second }, _) if let Some(count) = count() => {
                self.json(spell::timestamp(count, per_second, true))
            }
            (Logical::Struct(_), b'{') => {
                let members =
                    if let Some(ColumnType::Struct(members)) = column { &members[..] } else { &[] };
                self.out.push(b'{');
                each_field(&mut cursor_at(value), |name, cursor| {
                    let name = String::from_utf8_lossy(&name);
                    let column = Member::find(members, &name).map(|at| &members[at].kind);
                    self.field(&name, cursor.skip_value()?, logical.field(0, &name), column)
                })?;
                self.close(b'}');
            }
            (Logical::Array(element), b'[') => {
                let column =
                    if let Some(ColumnType::Array(kind)) = column { Some(&**kind) } else { None };
                let mut cursor = cursor_at(value);
                let mut more = cursor.open(b']');
                self.out.push(b'[');
                while more {
                    self.value(cursor.skip_value()?, element, column)?;
                    self.out.push(b',');
                    more = cursor.separator(b']')?;
                }
                self.close(b']');
            }
            _ => self.out.extend_from_slice(value),
        }
        Ok(())
    }

    /// An element of an array that has this type and column.
    pub fn number(
        &mut self,
        element: &[u8],
        array: &Logical,
        column: Option<&ColumnType>,
    ) -> Option<f64> {
        number::float(element).ok().or_else(|| {
            let (start, logical) = (
                self.out.len(),
                if let Logical::Array(it) = array { it } else { &Logical::Unknown },
            );
            let column =
                if let Some(ColumnType::Array(kind)) = column { Some(&**kind) } else { None };
            let outcome = self.value(element, logical, column);
            let text = self.out.split_off(start);
            outcome.ok().and_then(|()| {
                number::float(
                    text.strip_prefix(b"\"").and_then(|it| it.strip_suffix(b"\"")).unwrap_or(&text),
                )
                .ok()
            })
        })
    }

    fn close(&mut self, bracket: u8) {
        self.out.pop_if(|last| *last == b',');
        self.out.push(bracket);
    }

    fn decimal(&mut self, value: &[u8], unscaled: &[u8], scale: i64) -> Outcome {
        spell::decimal(unscaled, scale)
            .map(|it| self.out.extend_from_slice(it.as_bytes()))
            .map_err(|_| Fault::value(value, "has too many digits, or too large a scale"))
    }

    fn implied(&self, value: &[u8], column: &ColumnType) -> Outcome<Logical> {
        Ok(match (column, value) {
            (ColumnType::Json, _) | (ColumnType::Array(_) | ColumnType::Struct(_), [b'"', ..]) => Logical::Json,
            (ColumnType::Binary, _) => Logical::Bytes,
            (ColumnType::Date, _) => Logical::Date,
            (ColumnType::Array(_), _) => Logical::Array(Logical::Unknown.into()),
            (ColumnType::Struct(_), _) => Logical::Struct(Vec::new()),
            (ColumnType::Timestamp, _) if let Ok(count) = number::integer(value) => {
                Logical::Timestamp { per_second: self.unit_of(count).ok_or_else(|| {
                    Fault::value(value, "could be milliseconds or microseconds; set `epoch`, or send the events with their schemas")
                })? }
            }
            (ColumnType::Decimal { .. } | ColumnType::Double | ColumnType::Real, [b'{', ..]) => Logical::AnyDecimal,
            (&ColumnType::Decimal { scale, .. }, [b'"', text @ .., b'"']) => {
                let is_digits = text.iter().all(u8::is_ascii_digit);
                let is_base64 = text.len() % 4 == 0 && !text.iter().any(|it| b".-".contains(it));
                match self.options.decimals_are_digits {
                    None if is_digits && is_base64 => {
                        return Err(Fault::value(value, "could be digits or base64; set `decimal_handling` as the connector's decimal.handling.mode is"));
                    }
                    Some(true) => Logical::Plain,
                    _ if is_base64 || text.contains(&b'\\') => Logical::Decimal { scale: scale.into() },
                    _ => Logical::Plain,
                }
            }
            _ => Logical::Plain,
        })
    }

    /// By its size: milliseconds from 1900 to 2200, and on the last day of 9999.
    fn unit_of(&self, count: i64) -> Option<i64> {
        Some(match (self.options.epoch, count) {
            (Some(EpochUnit::Seconds), _) => 1,
            (Some(EpochUnit::Milliseconds), _) => 1_000,
            (Some(EpochUnit::Microseconds), _) => 1_000_000,
            (Some(EpochUnit::Nanoseconds), _) => 1_000_000_000,
            (
                None,
                -2_208_988_800_000..7_258_118_400_000 | 253_402_214_400_000..253_402_300_800_000,
            ) => 1_000,
            (None, -62_135_596_800_000..253_402_214_400_000) => return None,
            (None, -62_135_596_800_000_000..253_402_300_800_000_000) => 1_000_000,
            (None, _) => 1_000_000_000,
        })
    }
}
