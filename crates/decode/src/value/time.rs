use chrono::NaiveDate;
use chrono::format::{Item, Parsed, StrftimeItems};
use penstock_project::EpochUnit;
use penstock_timeline::{CALENDAR, DAY, HOUR, Instant, MINUTE, SECOND, Zone};

use super::number;
use crate::Target;

/// Unambiguous spellings other than ISO 8601. The first is nginx's.
const OTHER_FORMATS: [&str; 14] = [
    "%d/%b/%Y:%H:%M:%S%.f %z",
    "%Y%m%dT%H%M%S%.f%#z",
    "%Y%m%dT%H%M%S%.f",
    "%a, %d %b %Y %H:%M:%S %z",
    "%a, %d %b %Y %H:%M:%S GMT",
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
pub(crate) struct TimeParser {
    zone: Zone,
    epoch: Option<EpochUnit>,
    format: Option<Vec<Item<'static>>>,
    last_date: ([u8; 10], i64),
    last_spelled: (Vec<u8>, Option<Reading>),
    /// A wall-clock minute, and the zone's offset in it.
    last_offset: (i64, i64),
}

type Problem = &'static str;

impl TimeParser {
    pub fn new(target: &Target) -> Self {
        let format = target.options.time_format.as_deref();
        Self {
            zone: target.zone,
            epoch: target.options.epoch,
            format: format.and_then(|format| StrftimeItems::new(format).parse_to_owned().ok()),
            last_date: (*b"1970-01-01", 0),
            last_spelled: (Vec::new(), None),
            last_offset: (i64::MIN, 0),
        }
    }

    #[inline]
    pub fn instant(&mut self, text: &[u8]) -> Result<Instant, Problem> {
        let reading = self.reading(text)?;
        let instant = self.resolve(reading);
        if CALENDAR.contains(instant) { Ok(instant) } else { Err("is outside the years 1 to 9999") }
    }

    /// Days since 1970.
    pub fn date(&mut self, text: &[u8]) -> Result<i32, Problem> {
        match self.reading(text)?.local {
            local if !CALENDAR.contains(local) => Err("is outside the years 1 to 9999"),
            local if local % DAY == 0 => Ok((local / DAY) as i32),
            _ => Err("has a time of day, which a DATE would lose"),
        }
    }

    #[inline]
    pub fn resolve(&mut self, Reading { local, offset }: Reading) -> Instant {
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
    pub fn reading(&mut self, text: &[u8]) -> Result<Reading, Problem> {
        match self.format.is_none().then(|| self.iso(text)) {
            Some(Some(reading)) => Ok(reading),
            _ => self.not_iso(text),
        }
    }

    fn not_iso(&mut self, text: &[u8]) -> Result<Reading, Problem> {
        if let (last, Some(reading)) = &self.last_spelled
            && last == text
        {
            return Ok(*reading);
        }
        let by_format = self.format.as_ref().and_then(|items| spelled(text, items.iter()));
        let reading = match by_format.or_else(|| self.iso(text)) {
            Some(reading) => reading,
            None => match number::truncated(text, 9) {
                Ok((billionths, _)) => return self.epoch(billionths),
                Err(_) => self.other_format(text)?,
            },
        };
        text.clone_into(&mut self.last_spelled.0);
        self.last_spelled.1 = Some(reading);
        Ok(reading)
    }

    fn other_format(&self, text: &[u8]) -> Result<Reading, Problem> {
        // `%Y` would also take the 03 of 03-04-24 for a year.
        let has_full_year = |reading: &Reading| reading.local > -354_285 * DAY;
        let mut readings =
            OTHER_FORMATS.iter().filter_map(|it| spelled(text, StrftimeItems::new(it)));
        readings.find(has_full_year).ok_or(match number::digits(text) {
            _ if self.format.is_some() => "does not match `time_format`",
            ([_] | [_, _], [b'/' | b'.' | b'-', b'0'..=b'9', ..]) => {
                "is ambiguous as to day and month: set `time_format`, such as '%d/%m/%Y'"
            }
            _ => "is not a time that Penstock can read: write ISO 8601, or set `time_format`",
        })
    }

    fn epoch(&self, billionths: i128) -> Result<Reading, Problem> {
        let unit = match (self.epoch, billionths.unsigned_abs() / 1_000_000_000) {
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
        let micros = billionths.div_euclid((1_000_000_000_000 / unit.nanoseconds()).into());
        let local = i64::try_from(micros).map_err(|_| "is outside the years 1 to 9999")?;
        Ok(Reading { local, offset: Some(0) })
    }

    /// `2024-03-01`, then optionally a time, then optionally an offset.
    #[inline]
    pub fn iso(&mut self, text: &[u8]) -> Option<Reading> {
        let (date, rest) = text.split_first_chunk::<10>()?;
        if *date != self.last_date.0 {
            let [y1, y2, y3, y4, dash @ (b'-' | b'/'), m1, m2, again, d1, d2] = *date else {
                return None;
            };
            let year = pair(y1, y2)? * 100 + pair(y3, y4)?;
            let day =
                NaiveDate::from_ymd_opt(year as i32, pair(m1, m2)? as u32, pair(d1, d2)? as u32);
            let days = day.filter(|_| again == dash)?.to_epoch_days();
            self.last_date = (*date, i64::from(days) * DAY);
        }
        let (time, rest) = match rest {
            [] => (0, rest),
            [b'T' | b' ' | b't', rest @ ..] => time_of_day(rest)?,
            _ => return None,
        };
        let offset = match rest {
            [b'Z' | b'z'] => Some(0),
            [] => None,
            _ => Some(offset(rest.trim_ascii_start())?),
        };
        Some(Reading { local: self.last_date.1 + time, offset })
    }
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

fn spelled<'a>(
    text: &[u8],
    format: impl Iterator<Item = impl std::borrow::Borrow<Item<'a>>>,
) -> Option<Reading> {
    let mut parsed = Parsed::new();
    chrono::format::parse(&mut parsed, str::from_utf8(text).ok()?, format).ok()?;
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
