use std::sync::LazyLock;

use chrono::NaiveDate;
use chrono::format::{Fixed, Item, Parsed, StrftimeItems};
use penstock_project::{EpochUnit, InputOptions};
use penstock_timeline::{CALENDAR, DAY, HOUR, Instant, MINUTE, SECOND, Zone};

use super::number;

const MONTHS: [&[u8]; 12] = [
    b"Jan", b"Feb", b"Mar", b"Apr", b"May", b"Jun", b"Jul", b"Aug", b"Sep", b"Oct", b"Nov", b"Dec",
];

/// Unambiguous spellings other than ISO 8601, RFC 2822 and that of access logs.
const OTHER_FORMATS: [&str; 11] = [
    "%Y%m%dT%H%M%S%.f%#z",
    "%Y%m%dT%H%M%S%.f",
    "%Y-%m-%d %I:%M:%S %p",
    "%Y-%m-%d %H:%M:%S%.f",
    "%Y-%m-%d %H:%M",
    "%Y-%m-%d",
    "%d %B %Y %H:%M:%S%.f",
    "%d %B %Y",
    "%d-%b-%Y",
    "%B %d, %Y %H:%M:%S%.f",
    "%B %d, %Y",
];

/// A wall-clock reading, and its offset from UTC if the text gave one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Reading {
    pub local: i64,
    pub offset: Option<i64>,
}

/// Reads one column's times. It remembers the last few results, as neighbours are alike.
#[derive(Clone)]
pub struct TimeParser {
    zone: Zone,
    epoch: Option<EpochUnit>,
    format: Option<Vec<Item<'static>>>,
    last_date: ([u8; 10], i64),
    /// A wall-clock minute, and the zone's offset in it.
    last_offset: (i64, i64),
}

/// Continues a sentence about the value.
type Problem = &'static str;

const OUT_OF_RANGE: Problem = "is outside the years 1 to 9999";

impl TimeParser {
    pub fn new(zone: Zone, options: &InputOptions) -> Self {
        let format = options.time_format.as_deref();
        Self {
            zone,
            epoch: options.epoch,
            format: format.and_then(|format| StrftimeItems::new(format).parse_to_owned().ok()),
            last_date: (*b"1970-01-01", 0),
            last_offset: (i64::MIN, 0),
        }
    }

    #[inline]
    pub fn instant(&mut self, text: &[u8]) -> Result<Instant, Problem> {
        let reading = self.reading(text)?;
        let instant = self.resolve(reading);
        if CALENDAR.contains(instant) { Ok(instant) } else { Err(OUT_OF_RANGE) }
    }

    /// Days since 1970.
    pub(crate) fn date(&mut self, text: &[u8]) -> Result<i32, Problem> {
        match self.reading(text)?.local {
            local if !CALENDAR.contains(local) => Err(OUT_OF_RANGE),
            local if local % DAY == 0 => Ok((local / DAY) as i32),
            _ => Err("has a time of day, which a DATE would lose"),
        }
    }

    #[inline]
    pub(crate) fn resolve(&mut self, Reading { local, offset }: Reading) -> Instant {
        if let Some(offset) = offset {
            return local - offset;
        }
        let minute = local.div_euclid(MINUTE);
        if self.last_offset.0 != minute {
            self.last_offset = (minute, local - self.zone.instant(local));
        }
        local - self.last_offset.1
    }

    #[inline]
    fn reading(&mut self, text: &[u8]) -> Result<Reading, Problem> {
        let by_format = self.format.as_ref().and_then(|items| spelled(text, items));
        match by_format.or_else(|| self.iso(text)) {
            Some(reading) => Ok(reading),
            None => self.not_iso(text),
        }
    }

    fn not_iso(&mut self, text: &[u8]) -> Result<Reading, Problem> {
        if let Some(reading) = self.access_log(text) {
            return Ok(reading);
        }
        match number::integer_prefix(text) {
            Some((whole, length)) if length == text.len() => self.epoch(whole, 0),
            _ => match number::truncated(text, 6) {
                Ok((millionths, _)) => {
                    let whole = i64::try_from(millionths.div_euclid(1_000_000));
                    self.epoch(
                        whole.map_err(|_| OUT_OF_RANGE)?,
                        millionths.rem_euclid(1_000_000) as i64,
                    )
                }
                Err(_) => self.other_format(text),
            },
        }
    }

    /// `01/Mar/2024:12:00:00 +0000`
    fn access_log(&mut self, text: &[u8]) -> Option<Reading> {
        let &[d1, d2, b'/', m1, m2, m3, b'/', y1, y2, y3, y4, b':', ref rest @ ..] = text else {
            return None;
        };
        let month = month_number(&[m1, m2, m3])? as u8;
        self.at_time(
            [y1, y2, y3, y4, b'-', b'0' + month / 10, b'0' + month % 10, b'-', d1, d2],
            rest,
        )
    }

    fn other_format(&self, text: &[u8]) -> Result<Reading, Problem> {
        // `%Y` would also take the 03 of 03-04-24 for a year.
        let has_full_year = |reading: &Reading| reading.local > -354_285 * DAY;
        static FORMATS: LazyLock<[Vec<Item>; 11]> =
            LazyLock::new(|| OTHER_FORMATS.map(|it| StrftimeItems::new(it).collect()));
        let formats = FORMATS.iter().map(Vec::as_slice).chain([&[Item::Fixed(Fixed::RFC2822)][..]]);
        let mut readings = formats.filter_map(|items| spelled(text, items));
        readings.find(has_full_year).ok_or(match number::digits(text) {
            _ if self.format.is_some() => "does not match `time_format`",
            ([_] | [_, _], [b'/' | b'.' | b'-', b'0'..=b'9', ..]) => {
                "is ambiguous as to day and month: set `time_format`, such as '%d/%m/%Y'"
            }
            _ => "is not a time that Penstock can read: write ISO 8601, or set `time_format`",
        })
    }

    fn epoch(&self, whole: i64, millionths: i64) -> Result<Reading, Problem> {
        let unit = match (self.epoch, whole.unsigned_abs()) {
            (Some(unit), _) => unit,
            (None, ..100_000_000) => {
                return Err(
                    "is too small to be taken for an epoch time: set `epoch` or `time_format`",
                );
            }
            (None, ..100_000_000_000) => EpochUnit::Seconds,
            (None, ..100_000_000_000_000) => EpochUnit::Milliseconds,
            (None, ..100_000_000_000_000_000) => EpochUnit::Microseconds,
            (None, _) => EpochUnit::Nanoseconds,
        };
        let local = match unit {
            EpochUnit::Seconds => whole.saturating_mul(SECOND).saturating_add(millionths),
            EpochUnit::Milliseconds => whole.saturating_mul(1000).saturating_add(millionths / 1000),
            EpochUnit::Microseconds => whole,
            EpochUnit::Nanoseconds => whole.div_euclid(1000),
        };
        Ok(Reading { local, offset: Some(0) })
    }

    /// `2024-03-01`, then optionally a time, then optionally an offset.
    #[inline]
    pub(crate) fn iso(&mut self, text: &[u8]) -> Option<Reading> {
        match text.split_first_chunk()? {
            (date, []) => Some(Reading { local: self.midnight(*date)?, offset: None }),
            (date, [b'T' | b' ' | b't', time @ ..]) => self.at_time(*date, time),
            _ => None,
        }
    }

    #[inline(always)]
    fn at_time(&mut self, date: [u8; 10], text: &[u8]) -> Option<Reading> {
        let (time, rest) = time_of_day(text)?;
        let offset = match rest {
            [b'Z' | b'z'] => Some(0),
            [] => None,
            _ => Some(offset(rest.trim_ascii_start())?),
        };
        Some(Reading { local: self.midnight(date)? + time, offset })
    }

    #[inline(always)]
    fn midnight(&mut self, date: [u8; 10]) -> Option<i64> {
        if date != self.last_date.0 {
            let [y1, y2, y3, y4, dash @ (b'-' | b'/'), m1, m2, again, d1, d2] = date else {
                return None;
            };
            let year = pair(y1, y2)? * 100 + pair(y3, y4)?;
            let day =
                NaiveDate::from_ymd_opt(year as i32, pair(m1, m2)? as u32, pair(d1, d2)? as u32);
            let days = day.filter(|_| again == dash)?.to_epoch_days();
            self.last_date = (date, i64::from(days) * DAY);
        }
        Some(self.last_date.1)
    }
}

/// 1 for `Jan`.
#[inline]
pub(crate) fn month_number(name: &[u8]) -> Option<u32> {
    let name: [u8; 3] = name.try_into().ok()?;
    Some(MONTHS.iter().position(|month| *month == name)? as u32 + 1)
}

#[inline(always)]
fn pair(tens: u8, ones: u8) -> Option<i64> {
    let (tens, ones) = (tens.wrapping_sub(b'0'), ones.wrapping_sub(b'0'));
    (tens < 10 && ones < 10).then(|| i64::from(tens) * 10 + i64::from(ones))
}

/// `12:00`, `12:00:00` or `12:00:00.123`, and what follows it.
#[inline]
pub(crate) fn time_of_day(text: &[u8]) -> Option<(i64, &[u8])> {
    let &[h1, h2, b':', m1, m2, ref rest @ ..] = text else { return None };
    let (hour, minute) = (pair(h1, h2)?, pair(m1, m2)?);
    let (second, mut rest) = match *rest {
        [b':', s1, s2, ref rest @ ..] => (pair(s1, s2)?, rest),
        _ => (0, rest),
    };
    let mut time = hour * HOUR + minute * MINUTE + second * SECOND;
    if let [b'.' | b',', fraction @ ..] = rest {
        let (digits, after) = number::digits(fraction);
        let places = [100_000, 10_000, 1000, 100, 10, 1];
        time +=
            digits.iter().zip(places).map(|(it, place)| i64::from(it - b'0') * place).sum::<i64>();
        rest = after;
    }
    (hour < 24 && minute < 60 && second <= 60).then_some((time, rest))
}

fn offset(text: &[u8]) -> Option<i64> {
    let (sign, hours, minutes) = match *text.strip_suffix(b" UTC").unwrap_or(text) {
        [b'Z'] | [b'U', b'T', b'C'] | [b'G', b'M', b'T'] => return Some(0),
        [sign, h1, h2] => (sign, pair(h1, h2)?, 0),
        [sign, h1, h2, m1, m2] | [sign, h1, h2, b':', m1, m2] => {
            (sign, pair(h1, h2)?, pair(m1, m2)?)
        }
        _ => return None,
    };
    let size = (hours < 24 && minutes < 60).then_some(hours * HOUR + minutes * MINUTE)?;
    match sign {
        b'+' => Some(size),
        b'-' => Some(-size),
        _ => None,
    }
}

fn spelled(text: &[u8], format: &[Item]) -> Option<Reading> {
    let mut parsed = Parsed::new();
    chrono::format::parse(&mut parsed, str::from_utf8(text).ok()?, format.iter()).ok()?;
    let from_epoch = parsed.timestamp().map(|_| 0);
    if from_epoch.is_none() {
        if parsed.hour_mod_12().is_none() {
            parsed.set_hour(0).ok()?;
        }
        if parsed.minute().is_none() {
            parsed.set_minute(0).ok()?;
        }
    }
    let offset = parsed.offset().or(from_epoch);
    let local = parsed.to_naive_datetime_with_offset(offset.unwrap_or(0)).ok()?;
    let offset = offset.map(|seconds| i64::from(seconds) * SECOND);
    Some(Reading { local: local.and_utc().timestamp_micros(), offset })
}
