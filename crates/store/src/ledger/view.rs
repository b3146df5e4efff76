//! The part of a ledger that only a materialized view has.

use std::collections::{BTreeMap, BTreeSet};

use penstock_timeline::{Grid, Instant, RangeSet};
use serde::{Deserialize, Serialize};

use crate::{Arrivals, Position};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ViewState {
    /// A hash of everything that decides what the view's rows are.
    pub definition: String,
    /// The same, for people.
    pub text: String,
    /// With the name of its zone.
    pub interval: Option<(Grid, String)>,
    pub published: RangeSet,
    /// The published ranges that equal the query at the `consumed` versions. The rest are stale.
    pub current: RangeSet,
    /// Intervals whose inputs have expired, so that nothing can compute them again.
    pub frozen: RangeSet,
    /// Intervals that an earlier definition published, and `rebuild_from` has left as they were.
    pub kept: RangeSet,
    pub rebuild_from: Option<Instant>,
    /// What those intervals were computed from, and the view no longer reads.
    pub former_inputs: BTreeSet<String>,
    #[serde(flatten)]
    pub failures: Failures,
    /// A hash of the audits.
    pub audits: String,
    /// Published before the audits were these, and not examined since.
    pub unaudited: RangeSet,
    /// The versions of what those audits read besides the view.
    pub audited: BTreeMap<String, Position>,
    /// Intervals in which a failing audit only warns.
    pub waived: RangeSet,
    pub backfill: Backfill,
    pub late: Late,
    /// The definition that a rollback has taken back. It is not applied while the project has it.
    pub withdrawn: Option<String>,
    pub failed_rebuild: Option<FailedRebuild>,
    /// The inputs in `ignore_changes`.
    pub ignored: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Failures {
    /// Ranges that their last refresh did not publish, for an error or an audit.
    pub failed: RangeSet,
    pub error: Option<String>,
    pub findings: Vec<Finding>,
}

/// The intervals that fail one audit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub audit: String,
    /// If not, they were published all the same.
    pub blocks: bool,
    pub ranges: RangeSet,
    /// Some offending rows, each after its time.
    pub samples: Vec<(Instant, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Backfill {
    /// Empty once nothing is left. Until then, asking for it again does not start it again.
    pub asked: RangeSet,
    pub left: RangeSet,
    /// Why it has left final intervals as they were. Those do not count as failed.
    pub failure: Option<String>,
}

/// What `final_after` and `rebuild_from` have kept out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Late {
    /// Such intervals whose input has changed since they were computed.
    pub ranges: RangeSet,
    /// How many events, by the start of their interval.
    pub events: Vec<(Instant, u64)>,
    /// For each table beneath the view: the version that is counted, and its arrivals.
    pub counted: BTreeMap<String, (Position, Arrivals)>,
}

/// An attempt at another definition, which has left the stored rows as they were.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailedRebuild {
    pub definition: String,
    pub audits: String,
    pub consumed: BTreeMap<String, Position>,
    pub failures: Failures,
}

impl Failures {
    /// The ranges that an audit keeps from being published.
    pub fn blocked_by_audits(&self) -> RangeSet {
        self.findings.iter().filter(|it| it.blocks).flat_map(|it| it.ranges.iter()).collect()
    }

    /// Why `failed` has anything.
    pub fn summary(&self) -> Option<String> {
        let audits: Vec<String> = self
            .findings
            .iter()
            .filter(|it| it.blocks)
            .map(|it| format!("`{}`", it.audit))
            .collect();
        let noun = if audits.len() == 1 { "audit" } else { "audits" };
        self.error
            .clone()
            .or((!audits.is_empty())
                .then(|| format!("the {noun} {} did not pass", audits.join(", "))))
    }

    /// Forgets what is known of `ranges`, apart from warnings outside `rewritten`.
    pub fn forget(&mut self, ranges: &RangeSet, rewritten: &RangeSet) {
        self.failed = self.failed.subtract(ranges);
        self.findings.retain_mut(|it| {
            it.ranges = it.ranges.subtract(if it.blocks { ranges } else { rewritten });
            it.samples.retain(|(time, _)| it.ranges.contains(*time));
            !it.ranges.is_empty()
        });
        if self.failed.subtract(&self.blocked_by_audits()).is_empty() {
            self.error = None;
        }
    }

    pub fn add(&mut self, more: Failures) {
        self.failed = self.failed.union(&more.failed);
        self.error = more.error.or(self.error.take());
        for finding in more.findings {
            let is_same =
                |it: &&mut Finding| (&it.audit, it.blocks) == (&finding.audit, finding.blocks);
            match self.findings.iter_mut().find(is_same) {
                Some(known) => {
                    known.ranges = known.ranges.union(&finding.ranges);
                    known.samples.splice(..0, finding.samples);
                    known.samples.truncate(Finding::MOST_SAMPLES);
                }
                None => self.findings.push(finding),
            }
        }
    }
}

impl Finding {
    pub const MOST_SAMPLES: usize = 12;
}

impl Backfill {
    pub fn advance(&mut self, attempted: &RangeSet) {
        self.left = self.left.subtract(attempted);
        if self.left.is_empty() {
            self.asked = RangeSet::default();
        }
    }
}

impl Late {
    pub fn forget(&mut self, ranges: &RangeSet) {
        self.ranges = self.ranges.subtract(ranges);
        self.events.retain(|(time, _)| !ranges.contains(*time));
    }
}
