use serde::{Deserialize, Serialize};

use crate::{Range, RangeSet};

/// The most pieces kept, so that a commit costs the same after a year as after a day.
const MAX_PIECES: usize = 512;
/// The most pieces that one scattered change may take up.
const MAX_PIECES_PER_CHANGE: usize = 128;

/// For each range of a table's time, the last version that changed it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes(Vec<(Range, u64)>);

impl Changes {
    /// The ranges that changed after `version`, or for a long-lagging reader a few more.
    pub fn since(&self, version: u64) -> RangeSet {
        self.0.iter().filter(|(_, changed)| *changed > version).map(|(range, _)| *range).collect()
    }

    pub fn record(&mut self, version: u64, changed: &RangeSet) {
        let changed = changed.coarsen(MAX_PIECES_PER_CHANGE);
        let mut pieces: Vec<(Range, u64)> = changed.iter().map(|range| (range, version)).collect();
        for &(range, earlier) in &self.0 {
            if changed.overlaps(range) {
                let left = RangeSet::from(range).subtract(&changed);
                pieces.extend(left.iter().map(|range| (range, earlier)));
            } else {
                pieces.push((range, earlier));
            }
        }
        pieces.sort();
        while pieces.len() > MAX_PIECES {
            // Readers have most likely passed the oldest neighbours already.
            let merged_version = |at: &usize| pieces[*at].1.max(pieces[at + 1].1);
            let at = (0..pieces.len() - 1).min_by_key(merged_version).unwrap_or(0);
            pieces[at] = (pieces[at].0.hull(pieces[at + 1].0), merged_version(&at));
            pieces.remove(at + 1);
        }
        self.0 = pieces;
    }
}
