use std::fmt;

use chrono::{Datelike, NaiveDate};
use serde::{Deserialize, Serialize};

use crate::zone::naive;
use crate::{
    BEGINNING, CALENDAR, DAY, END, HOUR, Instant, MILLISECOND, MINUTE, NULL_TIME, Period, Range,
    SECOND, Zone, is_finite,
};

/// A division of time into consecutive buckets. SQL's `date_trunc` and `date_bin` are computed
/// by this type too, so a view's intervals and its query cannot disagree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bucket {
    pub grid: Grid,
    pub zone: Zone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Grid {
    /// Equal lengths of elapsed time, counted from an instant.
    Elapsed { width: i64, origin: Instant },
    /// Starts whenever the wall clock reads a multiple of `width`.
    WallClock { width: i64 },
    /// Local days, counted from the day `origin`.
    Days { count: i64, origin: i64 },
    /// Local months, counted from the month `origin` (months since the year 0).
    Months { count: i64, origin: i64 },
}

const JANUARY_1970: i64 = 1970 * 12;
const A_MONDAY: i64 = 4;

impl Bucket {
    pub fn hour(zone: Zone) -> Self {
        Self { grid: Grid::WallClock { width: HOUR }, zone }
    }

    pub fn day(zone: Zone) -> Self {
        Self { grid: Grid::Days { count: 1, origin: 0 }, zone }
    }

    /// The buckets of `date_trunc(unit, …)`.
    pub fn truncating(unit: &str, zone: Zone) -> Option<Self> {
        let months = |count| Grid::Months { count, origin: JANUARY_1970 };
        let grid = match unit.to_ascii_lowercase().as_str() {
            "microsecond" => Grid::WallClock { width: 1 },
            "millisecond" => Grid::WallClock { width: MILLISECOND },
            "second" => Grid::WallClock { width: SECOND },
            "minute" => Grid::WallClock { width: MINUTE },
            "hour" => Grid::WallClock { width: HOUR },
            "day" => Grid::Days { count: 1, origin: 0 },
            "week" => Grid::Days { count: 7, origin: A_MONDAY },
            "month" => months(1),
            "quarter" => months(3),
            "year" => months(12),
            _ => return None,
        };
        Some(Self { grid, zone })
    }

    /// The buckets of `date_bin(stride, …, origin)`, if that stride and origin make any.
    pub fn binning(stride: Period, origin: Option<Instant>, zone: Zone) -> Option<Self> {
        let Period { months, days, micros } = stride;
        let width = i64::from(days).checked_mul(DAY)?.checked_add(micros)?;
        let local = origin.map_or(0, |origin| zone.local(origin));
        let at_midnight = local % DAY == 0;
        let grid = match origin {
            _ if months > 0 && width == 0 && at_midnight && naive(local).day() == 1 => {
                Grid::Months { count: months.into(), origin: month_number(local) }
            }
            _ if months != 0 || width <= 0 || width > CALENDAR.end => return None,
            _ if micros == 0 && at_midnight => {
                Grid::Days { count: days.into(), origin: local / DAY }
            }
            None if width == DAY => Grid::Days { count: 1, origin: 0 },
            None if DAY % width == 0 => Grid::WallClock { width },
            _ => Grid::Elapsed { width, origin: origin.unwrap_or_else(|| zone.instant(0)) },
        };
        Some(Self { grid, zone })
    }

    /// The bucket that holds `instant`. NULL has its own, and so has either side of the calendar.
    pub fn around(&self, instant: Instant) -> Range {
        match instant {
            NULL_TIME => Range::NULL,
            _ if instant < CALENDAR.start => {
                Range::new(BEGINNING, self.within_calendar(CALENDAR.start).end)
            }
            _ if instant >= CALENDAR.end => {
                Range::new(self.within_calendar(CALENDAR.end - 1).start, END)
            }
            _ => self.within_calendar(instant),
        }
    }

    /// The last boundary at or before `instant`.
    pub fn floor(&self, instant: Instant) -> Instant {
        if is_finite(instant) { self.around(instant).start } else { instant }
    }

    /// The first boundary at or after `instant`.
    pub fn ceil(&self, instant: Instant) -> Instant {
        if is_finite(instant) { self.around(instant - 1).end } else { instant }
    }

    /// The whole buckets that `range` touches.
    pub fn round_out(&self, range: Range) -> Range {
        Range::new(self.floor(range.start), self.ceil(range.end))
    }

    /// About how long a bucket is.
    pub fn nominal_width(&self) -> i64 {
        match self.grid {
            Grid::Elapsed { width, .. } | Grid::WallClock { width } => width,
            Grid::Days { count, .. } => count * DAY,
            Grid::Months { count, .. } => count.saturating_mul(30 * DAY),
        }
    }

    fn within_calendar(&self, instant: Instant) -> Range {
        match self.grid {
            Grid::Elapsed { width, origin } => {
                let start = align(instant, width, origin);
                Range::new(start, start + width)
            }
            Grid::WallClock { width } => {
                Range::new(self.wall_floor(instant, width), self.wall_next(instant, width))
            }
            Grid::Days { count, origin } => {
                let first = align(self.zone.date(instant).into(), count, origin);
                self.calendar_range(instant, |nth| (first + nth * count) * DAY)
            }
            Grid::Months { count, origin } => {
                let first = align(month_number(self.zone.local(instant)), count, origin);
                self.calendar_range(instant, |nth| month_start(first + nth * count))
            }
        }
    }

    fn calendar_range(&self, instant: Instant, local_start: impl Fn(i64) -> i64) -> Range {
        let boundary = |nth| self.zone.first_reaching(local_start(nth));
        let end = boundary(1);
        // A clock set back just after midnight shows yesterday's date again.
        if instant < end { Range::new(boundary(0), end) } else { Range::new(end, boundary(2)) }
    }

    fn wall_floor(&self, instant: Instant, width: i64) -> Instant {
        let offset = self.zone.offset(instant);
        let reading = align(instant + offset, width, 0);
        let earlier_offset = self.zone.offset(reading - offset);
        if earlier_offset == offset {
            return reading - offset;
        }
        let change = self.zone.clock_change(reading - offset, instant);
        let was_skipped = reading >= change + earlier_offset;
        if was_skipped { change } else { self.wall_floor(change - 1, width) }
    }

    fn wall_next(&self, instant: Instant, width: i64) -> Instant {
        let offset = self.zone.offset(instant);
        let next = align(instant + offset, width, 0) + width - offset;
        if self.zone.offset(next) == offset {
            return next;
        }
        let change = self.zone.clock_change(instant, next);
        let starts_bucket = self.wall_floor(change, width) == change;
        if starts_bucket { change } else { self.wall_next(change, width) }
    }
}

fn align(value: i64, step: i64, origin: i64) -> i64 {
    value - (value - origin.rem_euclid(step)).rem_euclid(step)
}

fn month_number(local: i64) -> i64 {
    let date = naive(local);
    i64::from(date.year()) * 12 + i64::from(date.month0())
}

fn month_start(month: i64) -> i64 {
    let year = month.div_euclid(12).clamp(-100_000, 100_000) as i32;
    let date = NaiveDate::from_ymd_opt(year, month.rem_euclid(12) as u32 + 1, 1);
    i64::from(date.expect("the first of a month").to_epoch_days()) * DAY
}

impl fmt::Display for Bucket {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.grid {
            Grid::Elapsed { width, .. } | Grid::WallClock { width } => Period::micros(width),
            Grid::Days { count, .. } => Period { days: count as i32, ..Period::ZERO },
            Grid::Months { count, .. } => Period { months: count as i32, ..Period::ZERO },
        }
        .fmt(out)
    }
}
