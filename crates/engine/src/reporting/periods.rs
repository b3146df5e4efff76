//! A report's time: its range, its buckets, and the period that it is compared with.

use anyhow::{Context, Error, Result, ensure};
use penstock_decode::parse_time;
use penstock_timeline::{Bucket, Instant, Period, Range, SECOND, Zone, is_finite, to_rfc_3339};

use super::{Report, Subject, identifier, is_date, list};

const GRAINS: [&str; 7] = ["minute", "hour", "day", "week", "month", "quarter", "year"];
const MAX_COMPARED_BUCKETS: usize = 10_000;

pub(super) struct Periods {
    pub zone: Zone,
    pub range: Range,
    pub earlier: Option<Range>,
    project_zone: Zone,
    /// In SQL, as an instant.
    time: String,
    grain: Option<(String, Bucket)>,
}

fn starts(bucket: Bucket, range: Range) -> impl Iterator<Item = Instant> {
    let all = std::iter::successors(Some(bucket.floor(range.start)), move |it| {
        Some(bucket.around(*it).end)
    });
    all.take_while(move |it| *it < range.end)
}

/// In whole months or days, if it is that.
fn length(range: Range, zone: Zone) -> Period {
    let fits = |it: &Bucket| it.round_out(range) == range;
    let count = |unit| {
        Bucket::truncating(unit, zone).filter(fits).map(|it| starts(it, range).count() as i32)
    };
    let months = count("month").map(|months| Period { months, ..Period::ZERO });
    let days = || count("day").map(|days| Period { days, ..Period::ZERO });
    months.or_else(days).unwrap_or(Period::micros(range.end - range.start))
}

impl Periods {
    pub fn of(report: &Report, subject: &Subject, column: Option<String>) -> Result<Self> {
        let project_zone = subject.project_zone;
        let mut zone = match &report.zone {
            Some(given) => given.parse().ok().with_context(|| format!("unknown zone `{given}`"))?,
            None => project_zone,
        };
        let mut time = String::new();
        if [&report.time, &report.from, &report.to, &report.grain].iter().any(|it| it.is_some()) {
            let column = column.with_context(|| {
                format!("`{}` has no time; name a column as `time`", subject.name)
            })?;
            time = identifier(&column);
            // A date is the same day in every zone.
            if is_date(subject.column(&column)?)? {
                (zone, time) = (project_zone, format!("CAST({time} AS TIMESTAMP)"));
            }
        }
        let read = |given: &Option<String>, or| {
            given.as_ref().map_or(Ok(or), |it| parse_time(it, zone).map_err(Error::msg))
        };
        let range =
            Range::new(read(&report.from, Range::ALL.start)?, read(&report.to, Range::ALL.end)?);
        ensure!(!range.is_empty(), "`to` must be after `from`, as it is left out");
        let grain = report.grain.as_ref().map(|unit| {
            let bucket = Bucket::truncating(unit, zone).filter(|_| GRAINS.contains(&unit.as_str()));
            anyhow::Ok((
                unit.clone(),
                bucket.with_context(|| format!("`grain` is one of {}", GRAINS.join(", ")))?,
            ))
        });
        let earlier = report.compare.as_deref().map(|given| {
            ensure!(
                is_finite(range.start) && is_finite(range.end),
                "`compare` needs `from` and `to`"
            );
            let shift =
                if given == "previous" { Some(length(range, zone)) } else { given.parse().ok() };
            let shift = shift.context("`compare` is `previous`, or a length such as `1 year`")?;
            let back = |it| shift.negated().after(it, zone).filter(|it| to_rfc_3339(*it).is_some());
            back(range.start)
                .zip(back(range.end))
                .map(|it| Range::new(it.0, it.1))
                .context("`compare` leaves the calendar")
        });
        Ok(Periods {
            zone,
            range,
            earlier: earlier.transpose()?,
            project_zone,
            time,
            grain: grain.transpose()?,
        })
    }

    pub fn in_zone(&self, time: &str) -> String {
        if self.zone == self.project_zone {
            time.into()
        } else {
            format!("{time} AT TIME ZONE '{}'", self.zone)
        }
    }

    pub fn bucket_sql(&self) -> Option<String> {
        Some(format!("date_trunc('{}', {})", self.grain.as_ref()?.0, self.in_zone(&self.time)))
    }

    pub fn conditions(&self, range: Range) -> impl Iterator<Item = String> {
        [(">=", range.start), ("<", range.end)].into_iter().filter_map(|(operator, end)| {
            Some(format!("{} {operator} CAST('{}' AS TIMESTAMP)", self.time, to_rfc_3339(end)?))
        })
    }

    /// The starts of the nth earlier and the nth later bucket, in seconds, as rows of VALUES.
    pub fn pairs(&self) -> Result<String> {
        let ((_, bucket), earlier) =
            self.grain.as_ref().zip(self.earlier).context("nothing is compared")?;
        let pairs = starts(*bucket, earlier)
            .zip(starts(*bucket, self.range))
            .take(MAX_COMPARED_BUCKETS + 1);
        let pairs: Vec<_> = pairs
            .map(|(earlier, later)| format!("({}, {})", earlier / SECOND, later / SECOND))
            .collect();
        ensure!(
            pairs.len() <= MAX_COMPARED_BUCKETS,
            "`compare` takes up to {MAX_COMPARED_BUCKETS} buckets; choose a wider `grain`"
        );
        Ok(list(pairs))
    }
}
