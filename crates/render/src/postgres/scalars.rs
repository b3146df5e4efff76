use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::{Array, ArrayRef, ArrowPrimitiveType, AsArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::*;
use chrono::{DateTime, Datelike, Timelike};
use penstock_timeline::{DAY, HOUR, MINUTE, SECOND, Zone};

use super::{Encode, Scalar, exactly};
use crate::{cells, values};

/// PostgreSQL counts from 2000-01-01.
pub const EPOCH_DAYS: i32 = 10_957;

fn each<T: ArrowPrimitiveType>(
    array: &ArrayRef,
    write: impl Fn(T::Native, &mut Vec<u8>) -> Result<()> + 'static,
) -> Result<Encode> {
    let values = exactly(array, &T::DATA_TYPE)?.as_primitive::<T>().values().clone();
    Ok(Box::new(move |row, out| write(values[row], out)))
}

fn put(bytes: impl AsRef<[u8]>, out: &mut Vec<u8>) -> Result<()> {
    out.extend_from_slice(bytes.as_ref());
    Ok(())
}

pub(super) fn encoder(array: &ArrayRef, kind: Scalar, is_binary: bool) -> Result<Encode> {
    use Scalar::*;
    match (kind, is_binary) {
        (Bool, _) => {
            let (values, words) = (
                exactly(array, &DataType::Boolean)?.as_boolean().clone(),
                if is_binary { [0, 1] } else { *b"ft" },
            );
            Ok(Box::new(move |row, out| put([words[usize::from(values.value(row))]], out)))
        }
        (Int2, true) => each::<Int16Type>(array, |it, out| put(it.to_be_bytes(), out)),
        (Int4, true) => each::<Int32Type>(array, |it, out| put(it.to_be_bytes(), out)),
        (Int8, true) => each::<Int64Type>(array, |it, out| put(it.to_be_bytes(), out)),
        (Int2 | Int4 | Int8, false) => each::<Int64Type>(array, |it, out| Ok(write!(out, "{it}")?)),
        (Float4, true) => each::<Float32Type>(array, |it, out| put(it.to_be_bytes(), out)),
        (Float8, true) => each::<Float64Type>(array, |it, out| put(it.to_be_bytes(), out)),
        (Float4, false) => each::<Float32Type>(array, float),
        (Float8, false) => each::<Float64Type>(array, float),
        (Numeric | Text | Json, _) => {
            let texts = if array.data_type().is_nested() { json(array)? } else { array.clone() };
            let texts = exactly(&texts, &DataType::Utf8View)?.as_string_view().clone();
            Ok(match kind == Numeric && is_binary {
                true => Box::new(move |row, out| binary_numeric(texts.value(row), out)),
                false => Box::new(move |row, out| put(texts.value(row), out)),
            })
        }
        (Bytea, _) => {
            let values = exactly(array, &DataType::Binary)?.as_binary::<i32>().clone();
            Ok(Box::new(move |row, out| match is_binary {
                true => put(values.value(row), out),
                false => Ok(write!(out, "\\x{}", hex::encode(values.value(row)))?),
            }))
        }
        (Date, true) => each::<Date32Type>(array, |it, out| {
            put(it.saturating_sub(EPOCH_DAYS).to_be_bytes(), out)
        }),
        (Date, false) => each::<Date32Type>(array, |it, out| {
            moment(i64::from(it).saturating_mul(DAY), out, |_, _| Ok(()))
        }),
        (Time, true) => each::<Time64MicrosecondType>(array, |it, out| put(it.to_be_bytes(), out)),
        (Time, false) => {
            each::<Time64MicrosecondType>(array, |it, out| clock(it.unsigned_abs(), out))
        }
        (Timestamp | Timestamptz, _) => timestamps(array, kind == Timestamptz, is_binary),
        (Interval, _) => each::<IntervalMonthDayNanoType>(array, move |it, out| {
            let (micros, sign) =
                (it.nanoseconds / 1000, if it.nanoseconds < 0 { '-' } else { '+' });
            if is_binary {
                return put(
                    [&micros.to_be_bytes()[..], &it.days.to_be_bytes(), &it.months.to_be_bytes()]
                        .concat(),
                    out,
                );
            }
            let (mut gap, mut follows_minus) = ("", false);
            let amounts = [(it.months / 12, "year"), (it.months % 12, "mon"), (it.days, "day")];
            for (amount, unit) in amounts.into_iter().filter(|it| it.0 != 0) {
                let plus = if follows_minus && amount > 0 { "+" } else { "" };
                write!(out, "{gap}{plus}{amount} {unit}{}", if amount == 1 { "" } else { "s" })?;
                (gap, follows_minus) = (" ", amount < 0);
            }
            if micros == 0 && !gap.is_empty() {
                return Ok(());
            }
            out.extend(gap.bytes().chain((micros < 0 || follows_minus).then_some(sign as u8)));
            clock(micros.unsigned_abs(), out)
        }),
    }
}

fn float<T: Into<f64> + std::fmt::Display + std::fmt::LowerExp + Copy>(
    value: T,
    out: &mut Vec<u8>,
) -> Result<()> {
    let plain = 1e-4..if size_of::<T>() == 4 { 1e6 } else { 1e15 };
    Ok(match value.into() {
        f64::INFINITY => write!(out, "Infinity"),
        f64::NEG_INFINITY => write!(out, "-Infinity"),
        wide if wide == 0.0 || wide.is_nan() || plain.contains(&wide.abs()) => {
            write!(out, "{value}")
        }
        _ => {
            let text = format!("{value:e}");
            let (digits, exponent) = text.split_once('e').context("it has an exponent")?;
            write!(out, "{digits}e{:+03}", exponent.parse::<i32>()?)
        }
    }?)
}

fn json(array: &ArrayRef) -> Result<ArrayRef> {
    let (field, options) =
        (Arc::new(Field::new("", array.data_type().clone(), true)), values::options());
    let mut print = cells::printer(&field, array, &options)?;
    let texts = (0..array.len()).map(|row| {
        let mut text = String::new();
        array.is_valid(row).then(|| print(row, &mut text).map(|()| text)).transpose()
    });
    Ok(Arc::new(texts.collect::<Result<StringArray>>()?))
}

/// Digits in base 10,000, from a decimal's text.
fn binary_numeric(text: &str, out: &mut Vec<u8>) -> Result<()> {
    let unsigned = text.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let (before, after) = (whole.len().next_multiple_of(4), fraction.len().next_multiple_of(4));
    let padded = format!("{whole:0>before$}{fraction:0<after$}");
    let mut digits = (0..padded.len())
        .step_by(4)
        .map(|at| padded[at..at + 4].parse())
        .collect::<Result<Vec<i16>, _>>()?;
    digits.truncate(digits.iter().rposition(|it| *it != 0).map_or(0, |last| last + 1));
    let zeros = digits.iter().take_while(|it| **it == 0).count();
    let weight = if digits.is_empty() { 0 } else { (before / 4) as i16 - 1 - zeros as i16 };
    let sign = if unsigned.len() < text.len() { 0x4000 } else { 0 };
    let head = [(digits.len() - zeros) as i16, weight, sign, fraction.len() as i16];
    out.extend(head.iter().chain(&digits[zeros..]).flat_map(|it| it.to_be_bytes()));
    Ok(())
}

fn timestamps(array: &ArrayRef, has_zone: bool, is_binary: bool) -> Result<Encode> {
    let label = match array.data_type() {
        DataType::Timestamp(_, label) => label.clone(),
        _ => None,
    };
    let zone = label.as_deref().and_then(|it| it.parse().ok()).unwrap_or(Zone::UTC);
    let micros = cast(
        &exactly(array, &DataType::Timestamp(TimeUnit::Microsecond, label))?,
        &DataType::Int64,
    )?;
    if is_binary {
        return each::<Int64Type>(&micros, |it, out| {
            put(it.saturating_sub(i64::from(EPOCH_DAYS) * DAY).to_be_bytes(), out)
        });
    }
    each::<Int64Type>(&micros, move |instant, out| {
        let offset = zone.offset(instant);
        moment(instant.saturating_add(offset), out, |time, out| {
            out.push(b' ');
            clock(time, out)?;
            let parts =
                [offset.abs() / HOUR, offset.abs() % HOUR / MINUTE, offset.abs() % MINUTE / SECOND];
            let shown =
                if has_zone { 1 + parts.iter().rposition(|it| *it != 0).unwrap_or(0) } else { 0 };
            let marks = [if offset < 0 { b'-' } else { b'+' }, b':', b':'];
            marks
                .into_iter()
                .zip(parts)
                .take(shown)
                .for_each(|(mark, part)| two_digits(mark, part as u64, out));
            Ok(())
        })
    })
}

fn two_digits(mark: u8, number: u64, out: &mut Vec<u8>) {
    out.extend([mark, b'0' + (number / 10) as u8, b'0' + (number % 10) as u8]);
}

/// A date, what `rest` writes for the time of day, and the era.
fn moment(
    local: i64,
    out: &mut Vec<u8>,
    rest: impl FnOnce(u64, &mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    let time = DateTime::from_timestamp_micros(local).context("a time is outside the calendar")?;
    let (is_common_era, year) = time.year_ce();
    write!(out, "{year:04}")?;
    [time.month(), time.day()].into_iter().for_each(|it| two_digits(b'-', it.into(), out));
    rest(
        u64::from(time.num_seconds_from_midnight()) * SECOND as u64
            + u64::from(time.nanosecond() / 1000),
        out,
    )?;
    put(if is_common_era { "" } else { " BC" }, out)
}

fn clock(micros: u64, out: &mut Vec<u8>) -> Result<()> {
    let (seconds, fraction) = (micros / SECOND as u64, micros % SECOND as u64);
    write!(out, "{:02}", seconds / 3600)?;
    [seconds / 60 % 60, seconds % 60].into_iter().for_each(|it| two_digits(b':', it, out));
    if fraction > 0 {
        write!(out, ".{fraction:06}")?;
        while out.pop_if(|it| *it == b'0').is_some() {}
    }
    Ok(())
}
