use std::fmt;
use std::str::FromStr;

use chrono::{Datelike, Months, TimeDelta};

use crate::zone::naive;
use crate::{
    BEGINNING, CALENDAR, DAY, END, HOUR, Instant, MILLISECOND, MINUTE, SECOND, Zone, is_finite,
};

/// A length of time, like SQL's `INTERVAL`. Months and days follow the calendar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Period {
    pub months: i32,
    pub days: i32,
    pub micros: i64,
}

impl Period {
    pub const ZERO: Period = Period::micros(0);

    pub const fn micros(micros: i64) -> Self {
        Self { months: 0, days: 0, micros }
    }

    pub fn negated(self) -> Self {
        Self {
            months: self.months.saturating_neg(),
            days: self.days.saturating_neg(),
            micros: self.micros.saturating_neg(),
        }
    }

    /// The length in microseconds, with days of 24 hours and months of 30 days.
    pub fn nominal(self) -> i64 {
        let days = i64::from(self.months) * 30 + i64::from(self.days);
        days.saturating_mul(DAY).saturating_add(self.micros)
    }

    /// The instant this long after `instant`: months and days on the wall clock, then elapsed time.
    pub fn after(self, instant: Instant, zone: Zone) -> Option<Instant> {
        let local = naive(zone.local(CALENDAR.contains(instant).then_some(instant)?));
        let months = Months::new(self.months.unsigned_abs());
        let moved = match self.months {
            0.. => local.checked_add_months(months),
            _ => local.checked_sub_months(months),
        };
        let moved = moved?.checked_add_signed(TimeDelta::try_days(self.days.into())?)?;
        zone.instant(moved.and_utc().timestamp_micros()).checked_add(self.micros)
    }

    /// The earliest and latest that a range's boundary can be after every instant in the range
    /// has moved by this period. They differ only where calendar arithmetic reorders instants:
    /// at the end of a month and around a clock change.
    pub(crate) fn move_boundary(self, boundary: Instant, zone: Zone) -> (Instant, Instant) {
        if !is_finite(boundary) {
            return (boundary, boundary);
        }
        if !CALENDAR.contains(boundary) || self.nominal().unsigned_abs() > CALENDAR.end as u64 {
            return (BEGINNING, END);
        }
        if self.months == 0 && self.days == 0 {
            return (boundary + self.micros, boundary + self.micros);
        }
        let Some(target) = self.after(boundary, zone) else { return (BEGINNING, END) };
        let is_only_months = self.days == 0 && self.micros == 0;
        let month_end_slack = match self.months {
            0 => 0,
            _ if is_only_months && naive(zone.local(boundary)).day() < 27 => 0,
            _ => 4 * DAY,
        };
        let reach = DAY.saturating_add(self.micros.abs()).min(CALENDAR.end);
        let spread = |around: Instant| {
            let offsets = [-reach, -DAY, 0, DAY, reach].map(|away| zone.offset(around + away));
            offsets.iter().max().unwrap_or(&0) - offsets.iter().min().unwrap_or(&0)
        };
        let slack = month_end_slack + spread(boundary) + spread(target);
        (target - slack, target + slack)
    }
}

const UNITS: [(&str, &str, Period); 9] = [
    ("year", "y", Period { months: 12, ..Period::ZERO }),
    ("month", "mon", Period { months: 1, ..Period::ZERO }),
    ("week", "w", Period { days: 7, ..Period::ZERO }),
    ("day", "d", Period { days: 1, ..Period::ZERO }),
    ("hour", "h", Period::micros(HOUR)),
    ("minute", "min", Period::micros(MINUTE)),
    ("second", "s", Period::micros(SECOND)),
    ("millisecond", "ms", Period::micros(MILLISECOND)),
    ("microsecond", "us", Period::micros(1)),
];

impl FromStr for Period {
    type Err = ();

    /// Reads one amount and its unit, as in `15 minutes`, `90s` or `hour`.
    fn from_str(text: &str) -> Result<Self, ()> {
        let text = text.trim().to_ascii_lowercase();
        let name = text.trim_start_matches(|letter: char| letter.is_ascii_digit());
        let count: i32 = match &text[..text.len() - name.len()] {
            "" => 1,
            digits => digits.parse().map_err(drop)?,
        };
        let name = name.trim();
        let names = |long: &str, short: &str| name == short || name.trim_end_matches('s') == long;
        let (.., unit) = UNITS.iter().find(|(long, short, _)| names(long, short)).ok_or(())?;
        Ok(Period {
            months: unit.months.checked_mul(count).ok_or(())?,
            days: unit.days.checked_mul(count).ok_or(())?,
            micros: unit.micros * i64::from(count),
        })
    }
}

impl fmt::Display for Period {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = |period: Period| [period.months.into(), period.days.into(), period.micros];
        let mut words = Vec::new();
        for (index, amount) in parts(*self).into_iter().enumerate() {
            let mut sizes = UNITS.iter().map(|(name, _, unit)| (name, parts(*unit)[index]));
            let whole = sizes.find(|&(_, size)| amount != 0 && size != 0 && amount % size == 0);
            if let Some((name, size)) = whole {
                let plural = if amount.abs() == size { "" } else { "s" };
                words.push(format!("{} {name}{plural}", amount / size));
            }
        }
        if words.is_empty() { out.write_str("0 seconds") } else { out.write_str(&words.join(" ")) }
    }
}
