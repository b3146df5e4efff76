use crate::{Bucket, END, Instant, NULL_TIME, Period, Range, Zone};

/// Which input times the rows at an output time can depend on.
///
/// Each end of the needed range has its own chain of steps from the output time, because a join
/// states its two bounds separately. An end with no chain is unbounded. Every answer is rounded
/// outward: a map may name too much, never too little.
#[derive(Clone, Debug, PartialEq)]
pub struct TimeMap {
    pub earliest: Option<Vec<Step>>,
    pub latest: Option<Vec<Step>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Shift(Period, Zone),
    /// Anywhere in the same bucket.
    Bucket(Bucket),
}

impl TimeMap {
    pub const IDENTITY: TimeMap = TimeMap { earliest: Some(Vec::new()), latest: Some(Vec::new()) };
    pub const UNKNOWN: TimeMap = TimeMap { earliest: None, latest: None };

    pub fn is_bounded(&self) -> bool {
        self.earliest.is_some() && self.latest.is_some()
    }

    pub fn is_unknown(&self) -> bool {
        *self == TimeMap::UNKNOWN
    }

    /// This map, continued by `steps` at both ends.
    pub fn then(&self, steps: &[Step]) -> TimeMap {
        let extend = |chain: &Option<Vec<Step>>| Some([chain.as_deref()?, steps].concat());
        TimeMap { earliest: extend(&self.earliest), latest: extend(&self.latest) }
    }

    /// This map, continued by the one from its input's time to the time of an input of that.
    pub fn through(&self, next: &TimeMap) -> TimeMap {
        let join = |first: &Option<Vec<Step>>, second: &Option<Vec<Step>>| {
            Some([first.as_deref()?, second.as_deref()?].concat())
        };
        TimeMap {
            earliest: join(&self.earliest, &next.earliest),
            latest: join(&self.latest, &next.latest),
        }
    }

    /// This map, with any unbounded end taken from `other`. Both must hold.
    pub fn or(self, other: TimeMap) -> TimeMap {
        TimeMap { earliest: self.earliest.or(other.earliest), latest: self.latest.or(other.latest) }
    }

    /// The input range that the output range `output` is computed from.
    pub fn needs(&self, output: Range) -> Range {
        let run = |chain: &[Step], from, round: fn(Step, Instant) -> Instant| {
            chain.iter().fold(from, |instant, &step| round(step, instant))
        };
        Range::new(
            self.earliest.as_ref().map_or(NULL_TIME, |chain| run(chain, output.start, Step::down)),
            self.latest.as_ref().map_or(END, |chain| run(chain, output.end, Step::up)),
        )
    }

    /// The output range that a change in the input range `input` can alter.
    pub fn affects(&self, input: Range) -> Range {
        let reverse = |chain: &Option<Vec<Step>>| chain.as_deref().map(Step::reverse);
        TimeMap { earliest: reverse(&self.latest), latest: reverse(&self.earliest) }.needs(input)
    }
}

impl Step {
    /// The chain that leads back from where `steps` ends.
    pub fn reverse(steps: &[Step]) -> Vec<Step> {
        let inverse = |step: &Step| match *step {
            Step::Shift(period, zone) => Step::Shift(period.negated(), zone),
            bucket => bucket,
        };
        steps.iter().rev().map(inverse).collect()
    }

    fn down(self, instant: Instant) -> Instant {
        match self {
            Step::Shift(period, zone) => period.move_boundary(instant, zone).0,
            Step::Bucket(bucket) => bucket.floor(instant),
        }
    }

    fn up(self, instant: Instant) -> Instant {
        match self {
            Step::Shift(period, zone) => period.move_boundary(instant, zone).1,
            Step::Bucket(bucket) => bucket.ceil(instant),
        }
    }
}
