//! Times in reports. In JSON they are RFC 3339 in UTC, and `null` where there is no bound.

use penstock_timeline::{Instant, Range, RangeSet};
use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Time(pub Instant);

impl Time {
    pub fn to_rfc_3339(self) -> Option<String> {
        penstock_timeline::to_rfc_3339(self.0)
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_rfc_3339().serialize(serializer)
    }
}

/// From `from` up to, but not including, `to`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Span {
    pub from: Time,
    pub to: Time,
}

impl Span {
    pub(crate) fn all(ranges: &RangeSet) -> Vec<Span> {
        ranges.iter().map(Span::from).collect()
    }

    pub fn range(self) -> Range {
        Range::new(self.from.0, self.to.0)
    }
}

impl From<Range> for Span {
    fn from(range: Range) -> Self {
        Span { from: Time(range.start), to: Time(range.end) }
    }
}
