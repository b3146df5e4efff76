//! Parameters that come in binary, as their text.

use anyhow::{Context, Result, ensure};
use chrono::{DateTime, NaiveTime, TimeDelta};
use penstock_render::postgres::{EPOCH_DAYS, Scalar, Type};
use penstock_timeline::DAY;

use super::messages::Fields;

pub(super) fn to_text(kind: Type, bytes: &[u8]) -> Result<String> {
    let mut fields = Fields(bytes);
    let text = if kind.is_array {
        array(kind.scalar, &mut fields)?
    } else {
        scalar(kind.scalar, &mut fields)?
    };
    ensure!(fields.0.is_empty(), "it is too long for a {kind}");
    Ok(text)
}

fn array(kind: Scalar, fields: &mut Fields) -> Result<String> {
    let (dimensions, _has_nulls, _oid) = (fields.int()?, fields.int()?, fields.int()?);
    ensure!(matches!(dimensions, 0 | 1), "an array has one dimension here");
    let (count, _first) = if dimensions == 1 { (fields.int()?, fields.int()?) } else { (0, 1) };
    let element = |_| match fields.value()? {
        Some(bytes) => Ok(format!(
            "\"{}\"",
            to_text(kind.into(), bytes)?.replace('\\', "\\\\").replace('"', "\\\"")
        )),
        None => Ok("NULL".into()),
    };
    Ok(format!("{{{}}}", (0..count).map(element).collect::<Result<Vec<_>>>()?.join(",")))
}

fn scalar(kind: Scalar, fields: &mut Fields) -> Result<String> {
    let moment = |micros: i64| {
        let time =
            DateTime::from_timestamp_micros(micros.saturating_add(i64::from(EPOCH_DAYS) * DAY));
        time.context("it is outside the calendar")
    };
    let long = |fields: &mut Fields| fields.array().map(i64::from_be_bytes);
    Ok(match kind {
        Scalar::Bool => (fields.array()? != [0]).to_string(),
        Scalar::Int2 => fields.short()?.cast_signed().to_string(),
        Scalar::Int4 => fields.int()?.to_string(),
        Scalar::Int8 => long(fields)?.to_string(),
        Scalar::Float4 => format!("{:e}", f32::from_be_bytes(fields.array()?)),
        Scalar::Float8 => format!("{:e}", f64::from_be_bytes(fields.array()?)),
        Scalar::Numeric => numeric(fields)?,
        Scalar::Text | Scalar::Json => str::from_utf8(std::mem::take(&mut fields.0))?.into(),
        Scalar::Bytea => format!("\\x{}", hex::encode(std::mem::take(&mut fields.0))),
        Scalar::Date => {
            moment(i64::from(fields.int()?).saturating_mul(DAY))?.date_naive().to_string()
        }
        Scalar::Time => (NaiveTime::MIN + TimeDelta::microseconds(long(fields)?)).to_string(),
        Scalar::Timestamp => moment(long(fields)?)?.naive_utc().to_string(),
        Scalar::Timestamptz => moment(long(fields)?)?.to_rfc3339(),
        Scalar::Interval => {
            let (micros, days, months) = (long(fields)?, fields.int()?, fields.int()?);
            format!("{months} months {days} days {micros} microseconds")
        }
    })
}

/// Digits in base 10,000, of which the first has the power `weight`.
fn numeric(fields: &mut Fields) -> Result<String> {
    const MAX_GROUPS: i32 = 100;
    let (count, weight) = (fields.short()?, i32::from(fields.short()?.cast_signed()));
    let (sign, scale) = (fields.short()?, usize::from(fields.short()?));
    let digits = (0..count).map(|_| fields.short()).collect::<Result<Vec<_>>>()?;
    ensure!(weight < MAX_GROUPS && scale < 4 * MAX_GROUPS as usize, "it has too many digits");
    let group = |power: i32| {
        format!(
            "{:04}",
            usize::try_from(weight - power).ok().and_then(|at| digits.get(at)).unwrap_or(&0)
        )
    };
    let whole = String::from_iter((0..=weight).rev().map(group));
    let fraction = String::from_iter((1..=scale.div_ceil(4) as i32).map(|it| group(-it)));
    let number = format!(
        "{:0>1}{}{}",
        whole.trim_start_matches('0'),
        if scale > 0 { "." } else { "" },
        &fraction[..scale]
    );
    Ok(match sign {
        0 => number,
        0x4000 => format!("-{number}"),
        0xD000 => "Infinity".into(),
        0xF000 => "-Infinity".into(),
        _ => "NaN".into(),
    })
}
