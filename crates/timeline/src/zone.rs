use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, FixedOffset, NaiveDateTime, Offset, TimeZone};
use chrono_tz::Tz;

use crate::{BEGINNING, CALENDAR, DAY, END, Instant, NULL_TIME, Range, SECOND};

/// A time zone. "Local" values are wall-clock readings, in microseconds since 1970-01-01 00:00.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    Fixed { offset_seconds: i32 },
    Named(Tz),
}

impl Zone {
    pub const UTC: Zone = Zone::Fixed { offset_seconds: 0 };

    /// How far the wall clock is ahead of UTC at `instant`, in microseconds.
    pub fn offset(self, instant: Instant) -> i64 {
        let seconds = match self {
            Zone::Fixed { offset_seconds } => offset_seconds,
            Zone::Named(zone) => {
                zone.offset_from_utc_datetime(&naive(instant)).fix().local_minus_utc()
            }
        };
        i64::from(seconds) * SECOND
    }

    pub fn local(self, instant: Instant) -> i64 {
        instant.saturating_add(self.offset(instant))
    }

    /// The instant of a wall-clock reading. A reading that occurs twice is the first. One that a
    /// clock change skips is read with the offset before the change, as in RFC 5545.
    pub fn instant(self, local: i64) -> Instant {
        let (before, after) = (self.offset(local - DAY), self.offset(local + DAY));
        let only_after = before != after
            && self.offset(local - before) != before
            && self.offset(local - after) == after;
        local - if only_after { after } else { before }
    }

    /// The first instant at which the wall clock reads `local` or later.
    pub(crate) fn first_reaching(self, local: i64) -> Instant {
        let instant = self.instant(local);
        match self.local(instant) - local {
            0 => instant,
            skipped => self.clock_change(instant - skipped.abs(), instant),
        }
    }

    /// The first instant in `(after, through]` with another offset than `after` has.
    pub(crate) fn clock_change(self, mut after: Instant, mut through: Instant) -> Instant {
        let offset = self.offset(after);
        while through - after > 1 {
            let middle = after.midpoint(through);
            if self.offset(middle) == offset { after = middle } else { through = middle }
        }
        through
    }

    /// The instant at which the day `date` (days since 1970) begins.
    pub fn day_start(self, date: i32) -> Instant {
        let local = i64::from(date).saturating_mul(DAY);
        self.first_reaching(local.clamp(CALENDAR.start, CALENDAR.end))
    }

    /// The local day of `instant`, in days since 1970.
    pub fn date(self, instant: Instant) -> i32 {
        self.local(instant).div_euclid(DAY) as i32
    }

    /// A wall-clock reading for people, to the second.
    pub fn format(self, instant: Instant) -> String {
        match instant {
            NULL_TIME | BEGINNING => "the beginning".into(),
            END => "the end".into(),
            _ => {
                let text = naive(self.local(instant)).format("%Y-%m-%d %H:%M:%S").to_string();
                text.strip_suffix(":00").unwrap_or(&text).to_owned()
            }
        }
    }

    pub fn format_range(self, range: Range) -> String {
        match range {
            Range::ALL => "all time".into(),
            Range::NULL => "rows without a time".into(),
            Range { start: NULL_TIME | BEGINNING, end } => format!("up to {}", self.format(end)),
            Range { start, end: END } => format!("from {}", self.format(start)),
            Range { start, end } => format!("{} to {}", self.format(start), self.format(end)),
        }
    }
}

/// The calendar reading of `micros`, held within the years that the calendar covers.
pub(crate) fn naive(micros: i64) -> NaiveDateTime {
    let micros = micros.clamp(CALENDAR.start - 2 * DAY, CALENDAR.end + 2 * DAY);
    DateTime::from_timestamp_micros(micros).expect("within the calendar").naive_utc()
}

impl FromStr for Zone {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match (name, name.parse::<FixedOffset>()) {
            ("UTC" | "Etc/UTC", _) => Ok(Zone::UTC),
            (_, Ok(offset)) => Ok(Zone::Fixed { offset_seconds: offset.local_minus_utc() }),
            _ => name.parse().map(Zone::Named).map_err(|_| format!("unknown time zone `{name}`")),
        }
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Zone::UTC => out.write_str("UTC"),
            Zone::Fixed { offset_seconds } => {
                FixedOffset::east_opt(offset_seconds).ok_or(fmt::Error)?.fmt(out)
            }
            Zone::Named(zone) => out.write_str(zone.name()),
        }
    }
}
