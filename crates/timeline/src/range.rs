use serde::{Deserialize, Serialize};

use crate::{BEGINNING, END, Instant, NULL_TIME};

/// The instants from `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(Instant, Instant)", into = "(Instant, Instant)")]
pub struct Range {
    pub start: Instant,
    pub end: Instant,
}

impl Range {
    pub const ALL: Range = Range::new(NULL_TIME, END);
    /// Holds only the rows whose time is NULL.
    pub const NULL: Range = Range::new(NULL_TIME, BEGINNING);

    pub const fn new(start: Instant, end: Instant) -> Self {
        Self { start, end }
    }

    /// All real time before `end`.
    pub const fn before(end: Instant) -> Self {
        Self::new(BEGINNING, end)
    }

    pub fn is_empty(self) -> bool {
        self.start >= self.end
    }

    pub fn contains(self, instant: Instant) -> bool {
        self.start <= instant && instant < self.end
    }

    pub fn covers(self, other: Range) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    pub fn overlaps(self, other: Range) -> bool {
        !self.intersect(other).is_empty()
    }

    pub fn intersect(self, other: Range) -> Range {
        Range::new(self.start.max(other.start), self.end.min(other.end))
    }

    /// The smallest range that covers both.
    pub fn hull(self, other: Range) -> Range {
        Range::new(self.start.min(other.start), self.end.max(other.end))
    }
}

impl From<(Instant, Instant)> for Range {
    fn from((start, end): (Instant, Instant)) -> Self {
        Range::new(start, end)
    }
}

impl From<Range> for (Instant, Instant) {
    fn from(range: Range) -> Self {
        (range.start, range.end)
    }
}

/// Ranges in order, none empty and none touching the next.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RangeSet(Vec<Range>);

impl RangeSet {
    pub fn all() -> Self {
        Range::ALL.into()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Range> + '_ {
        self.0.iter().copied()
    }

    pub fn hull(&self) -> Option<Range> {
        Some(self.0.first()?.hull(*self.0.last()?))
    }

    pub fn contains(&self, instant: Instant) -> bool {
        self.first_ending_after(instant).is_some_and(|range| range.contains(instant))
    }

    pub fn covers(&self, other: Range) -> bool {
        self.first_ending_after(other.start).is_some_and(|range| range.covers(other))
    }

    pub fn overlaps(&self, other: Range) -> bool {
        self.first_ending_after(other.start).is_some_and(|range| range.overlaps(other))
    }

    fn first_ending_after(&self, instant: Instant) -> Option<Range> {
        self.0.get(self.0.partition_point(|range| range.end <= instant)).copied()
    }

    /// The hull without the NULL time.
    pub fn real_hull(&self) -> Option<Range> {
        self.subtract(&Range::NULL.into()).hull()
    }

    pub fn meets(&self, other: &RangeSet) -> bool {
        other.iter().any(|range| self.overlaps(range))
    }

    pub fn union(&self, other: &RangeSet) -> RangeSet {
        self.iter().chain(other.iter()).collect()
    }

    pub fn complement(&self) -> RangeSet {
        let starts = [NULL_TIME].into_iter().chain(self.iter().map(|range| range.end));
        let ends = self.iter().map(|range| range.start).chain([END]);
        starts.zip(ends).map(Range::from).collect()
    }

    pub fn subtract(&self, other: &RangeSet) -> RangeSet {
        self.complement().union(other).complement()
    }

    pub fn intersect(&self, other: &RangeSet) -> RangeSet {
        self.subtract(&other.complement())
    }

    pub fn map(&self, function: impl Fn(Range) -> Range) -> RangeSet {
        self.iter().map(function).collect()
    }

    /// A superset of at most `limit` ranges, made by closing the narrowest gaps.
    pub fn coarsen(&self, limit: usize) -> RangeSet {
        let mut gaps: Vec<Range> =
            self.0.windows(2).map(|pair| Range::new(pair[0].end, pair[1].start)).collect();
        gaps.sort_by_key(|gap| gap.end.abs_diff(gap.start));
        gaps.truncate(self.0.len().saturating_sub(limit));
        self.iter().chain(gaps).collect()
    }
}

impl From<Range> for RangeSet {
    fn from(range: Range) -> Self {
        [range].into_iter().collect()
    }
}

impl FromIterator<Range> for RangeSet {
    fn from_iter<I: IntoIterator<Item = Range>>(ranges: I) -> Self {
        let mut ranges: Vec<Range> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort();
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        RangeSet(ranges)
    }
}
