//! Typed parameters, from PostgreSQL's text for them. Flight's are spelled that way first.

use anyhow::{Context, Result};
use arrow::array::ArrayRef;
use chrono::{NaiveDateTime, NaiveTime};
use penstock_engine::{Fault, Parameter};
use penstock_render::postgres::{Encoder, Scalar, Type, parse_array, parse_bool};

const MAX_DIGITS: usize = 38;

/// Without a type, text takes the type of what it meets.
pub(crate) fn from_text(kind: Option<Type>, text: Option<&str>) -> Result<Parameter> {
    let Some(kind) = kind else { return Ok(Parameter::new(&text, None)) };
    let read = || {
        let values = match text {
            Some(text) if kind.is_array => parse_array(text)?,
            _ => vec![text.map(String::from)],
        };
        let values = values
            .iter()
            .map(|it| it.as_deref().map_or(Some(None), |it| spelled(kind.scalar, it).map(Some)));
        let values = values.collect::<Option<Vec<_>>>()?;
        let cast = match kind.scalar {
            Scalar::Numeric => decimal_for(values.iter().flatten()),
            Scalar::Text | Scalar::Json => "TEXT".into(),
            Scalar::Timestamp | Scalar::Timestamptz => "TIMESTAMP".into(),
            Scalar::Time => "TIME".into(),
            other => Type::from(other).to_string().to_uppercase(),
        };
        Some(match text {
            None if kind.is_array => Parameter::new(&(), None),
            // A plain literal, as some functions want one.
            Some(text) if kind == Scalar::Text.into() => Parameter::new(&text, None),
            _ if kind.is_array => Parameter::new(&values, Some(&cast)),
            _ => Parameter::new(&values[0], Some(&cast)),
        })
    };
    read().ok_or_else(|| Fault::BadValue.error(format!("a parameter is not a valid {kind}")))
}

/// The first value of `array`.
pub(crate) fn from_arrow(array: &ArrayRef) -> Result<Parameter> {
    let (kind, mut field) = (Type::of(array.data_type()), Vec::new());
    Encoder::new(array, kind, false)?.field(0, &mut field)?;
    let text = str::from_utf8(&field[4..]).context("a parameter is not UTF-8")?;
    let is_null = array.logical_null_count() > 0;
    from_text((!array.data_type().is_null()).then_some(kind), (!is_null).then_some(text))
}

/// As a cast reads it.
fn spelled(kind: Scalar, text: &str) -> Option<String> {
    Some(match kind {
        Scalar::Bool => parse_bool(text)?.to_string(),
        Scalar::Bytea => text.strip_prefix("\\x").map_or_else(|| hex::encode(text), String::from),
        // JDBC adds an offset.
        Scalar::Date => text.split_whitespace().next()?.into(),
        Scalar::Timestamptz => in_utc(text).unwrap_or_else(|| text.into()),
        Scalar::Numeric => without_exponent(text.trim()).unwrap_or_else(|| text.into()),
        Scalar::Interval => Vec::from_iter(text.split_whitespace().map(clock_in_words)).join(" "),
        _ => text.into(),
    })
}

/// For an offset with seconds, which ISO 8601 does not have.
fn in_utc(time: &str) -> Option<String> {
    let (local, offset) = time.split_at_checked(time.len().checked_sub("+00:00:00".len())?)?;
    let length = NaiveTime::parse_from_str(offset.strip_prefix(['+', '-'])?, "%H:%M:%S").ok()?
        - NaiveTime::MIN;
    let local = NaiveDateTime::parse_from_str(local, "%Y-%m-%d %H:%M:%S%.f").ok()?;
    Some(
        local
            .checked_sub_signed(if offset.starts_with('-') { -length } else { length })?
            .and_utc()
            .to_rfc3339(),
    )
}

fn without_exponent(number: &str) -> Option<String> {
    let (digits, exponent) = number.split_once(['e', 'E'])?;
    let (sign, digits) = digits.strip_prefix('-').map_or(("", digits), |it| ("-", it));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let point = whole.len() as isize + isize::from(exponent.parse::<i8>().ok()?);
    let zeros = "0".repeat((1 - point).max(0) as usize);
    let (padded, point) = (format!("{zeros}{whole}{fraction}"), point.max(1) as usize);
    let padded = format!("{padded:0<point$}");
    let (whole, fraction) = padded.split_at_checked(point)?;
    Some(format!("{sign}{whole}{}{fraction}", if fraction.is_empty() { "" } else { "." }))
}

/// `-01:02:03.5` within an interval.
fn clock_in_words(word: &str) -> String {
    if !word.contains(':') {
        return word.trim_end_matches(',').into();
    }
    let sign = if word.starts_with('-') { "-" } else { "" };
    let parts = word.trim_start_matches(['+', '-']).split(':').zip(["hours", "minutes", "seconds"]);
    Vec::from_iter(parts.map(|(amount, unit)| format!("{sign}{amount} {unit}"))).join(" ")
}

/// The type that holds all these numbers exactly, if there is one.
fn decimal_for<'a>(numbers: impl Iterator<Item = &'a String>) -> String {
    let (mut before, mut scale, mut is_plain) = (1, 0, true);
    for number in numbers.map(|it| it.trim_start_matches(['+', '-'])) {
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        (before, scale) = (before.max(whole.len()), scale.max(fraction.len()));
        is_plain &= number.bytes().all(|it| it.is_ascii_digit() || it == b'.');
    }
    match before + scale {
        precision @ ..=MAX_DIGITS if is_plain => format!("DECIMAL({precision},{scale})"),
        _ => "DOUBLE".into(),
    }
}
