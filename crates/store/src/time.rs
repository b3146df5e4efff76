//! Rows as points in time.

use std::collections::BTreeMap;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::{BooleanBuffer, ScalarBuffer};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Date32Type, TimestampMicrosecondType};
use penstock_timeline::{Bucket, Instant, NULL_TIME, Range, RangeSet, Zone};

use crate::Result;

/// The instant of each value in a time column. A DATE stands for the start of its day.
pub fn instants(column: &dyn Array, zone: Zone) -> ScalarBuffer<Instant> {
    if let Some(dates) = column.as_primitive_opt::<Date32Type>() {
        let mut last = (0, zone.day_start(0));
        let mut start = |date| {
            if last.0 != date {
                last = (date, zone.day_start(date));
            }
            last.1
        };
        return dates.iter().map(|date| date.map_or(NULL_TIME, &mut start)).collect();
    }
    let times = column.as_primitive::<TimestampMicrosecondType>();
    match times.null_count() {
        0 => times.values().clone(),
        _ => times.iter().map(|time| time.unwrap_or(NULL_TIME)).collect(),
    }
}

/// The rows of `batch` whose instant, given in `times`, is in `ranges`.
pub fn rows_within(
    batch: &RecordBatch,
    times: &[Instant],
    ranges: &RangeSet,
) -> Result<RecordBatch> {
    let within = BooleanBuffer::collect_bool(times.len(), |row| ranges.contains(times[row]));
    Ok(filter_record_batch(batch, &BooleanArray::from(within))?)
}

/// A few ranges that together hold every value of a time column.
pub fn ranges_of(column: &dyn Array, zone: Zone) -> RangeSet {
    ranges_of_instants(instants(column, zone).into())
}

pub fn ranges_of_instants(mut times: Vec<Instant>) -> RangeSet {
    const MOST: usize = 32;
    times.sort_unstable();
    times.dedup();
    times
        .into_iter()
        .map(|time| Range::new(time, time.saturating_add(1)))
        .collect::<RangeSet>()
        .coarsen(MOST)
}

/// Counts `times` into `counts`, by the start of their intervals.
pub fn intervals_of(times: &[Instant], interval: Bucket, counts: &mut BTreeMap<Instant, u64>) {
    let mut rest = times;
    while let Some(&first) = rest.first() {
        let range = interval.around(first);
        let rows = 1 + rest[1..].iter().take_while(|time| range.contains(**time)).count();
        *counts.entry(range.start).or_default() += rows as u64;
        rest = &rest[rows..];
    }
}

/// What each hour holds, by its start.
#[derive(Default)]
pub(crate) struct Hours {
    pub sizes: BTreeMap<Instant, usize>,
    pub touched: RangeSet,
}

impl Hours {
    pub fn of(mut times: &[Instant], row_bytes: usize, zone: Zone) -> Self {
        let mut hours: BTreeMap<Instant, (usize, Range)> = BTreeMap::new();
        while let Some(&first) = times.first() {
            let hour = Bucket::hour(zone).around(first);
            let (mut rows, mut least, mut greatest) = (1, first, first);
            for &time in times[1..].iter().take_while(|&&time| hour.contains(time)) {
                (rows, least, greatest) = (rows + 1, least.min(time), greatest.max(time));
            }
            let touched = Range::new(least, greatest.saturating_add(1));
            let known = hours.entry(hour.start).or_insert((0, touched));
            *known = (known.0 + rows * row_bytes, known.1.hull(touched));
            times = &times[rows..];
        }
        Hours {
            sizes: hours.iter().map(|(start, (bytes, _))| (*start, *bytes)).collect(),
            touched: hours.values().map(|(_, touched)| *touched).collect(),
        }
    }
}
