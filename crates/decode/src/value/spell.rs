//! Numbers that stand for times and decimals, as the text that columns read.

use chrono::{DateTime, Datelike, SecondsFormat, Utc};
use num_bigint::BigInt;

const MAX_DECIMAL_BYTES: usize = 1024;

fn instant(count: i64, per_second: i64) -> Option<DateTime<Utc>> {
    let nanos = count.rem_euclid(per_second) * (1_000_000_000 / per_second);
    DateTime::from_timestamp(count.div_euclid(per_second), nanos as u32)
        .filter(|it| (0..=9999).contains(&it.year()))
}

/// One that no calendar has becomes text that no time column takes.
fn or_out_of_range(count: i64, text: Option<String>) -> String {
    text.unwrap_or_else(|| format!("{count} (out of range)"))
}

pub(crate) fn date(days: i64) -> String {
    let start = days.checked_mul(86_400).and_then(|it| instant(it, 1));
    or_out_of_range(days, start.map(|it| it.date_naive().to_string()))
}

/// One that `is_local` is a reading of a wall clock, and names no zone.
pub(crate) fn timestamp(count: i64, per_second: i64, is_local: bool) -> String {
    let text = instant(count, per_second).map(|it| it.to_rfc3339_opts(SecondsFormat::AutoSi, true));
    or_out_of_range(count, text.map(|it| it[..it.len() - usize::from(is_local)].into()))
}

/// MySQL's can be negative, or longer than a day.
pub(crate) fn time(count: i64, per_second: i64) -> String {
    let (sign, size) = (if count < 0 { "-" } else { "" }, count.saturating_abs());
    let (hours, rest) = (size / (3600 * per_second), size % (3600 * per_second));
    let within = instant(rest, per_second).unwrap_or_default().time().to_string();
    format!("{sign}{hours:02}{}", &within[2..])
}

/// With all its digits. `unscaled` is in two's complement, with the high byte first.
pub(crate) fn decimal(unscaled: &[u8], scale: i64) -> Result<String, &'static str> {
    if unscaled.len() > MAX_DECIMAL_BYTES || scale.unsigned_abs() > 3 * MAX_DECIMAL_BYTES as u64 {
        return Err("a decimal is longer than the limit of 1,024 bytes");
    }
    Ok(apache_avro::BigDecimal::new(BigInt::from_signed_bytes_be(unscaled), scale)
        .to_plain_string())
}

/// `None` unless it is a number with more than `scale` decimal places.
pub fn rounded(number: &[u8], scale: u8) -> Option<String> {
    let places = number.len() - memchr::memchr(b'.', number)? - 1;
    let number =
        (places > scale.into()).then(|| apache_avro::BigDecimal::parse_bytes(number, 10))??;
    Some(number.round(scale.into()).to_plain_string())
}
