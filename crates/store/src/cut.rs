//! Takes ranges of time out of a table.

use penstock_timeline::{Instant, Range, RangeSet};

use crate::{Commit, Result, Snapshot, TableWriter, instants, ranges_of, rows_within};

impl Snapshot {
    /// Adds to `commit` the removal of the files that have rows in `ranges`, and hands their other
    /// rows to `rest`. Returns where rows went.
    pub fn cut(
        &self,
        ranges: &RangeSet,
        rest: &TableWriter,
        commit: &mut Commit,
    ) -> Result<RangeSet> {
        let (zone, outside, mut emptied) = (self.lake.zone, ranges.complement(), Vec::new());
        for file in self.files_within(ranges) {
            let extent = self.times(file);
            let mut dropped = extent.clone();
            if let Some(time) =
                self.spec.time_position().filter(|_| !extent.subtract(ranges).is_empty())
            {
                let mut kept = Vec::new();
                dropped = RangeSet::default();
                for batch in self.read(file)? {
                    let batch = batch?;
                    let times = instants(batch.column(time), zone);
                    let old_times = rows_within(&batch.project(&[time])?, &times, ranges)?;
                    dropped = dropped.union(&ranges_of(old_times.column(0), zone));
                    kept.push(rows_within(&batch, &times, &outside)?);
                }
                if dropped.is_empty() {
                    continue;
                }
                kept.into_iter().try_for_each(|batch| rest.push(0, batch))?;
            }
            emptied.extend(dropped.intersect(ranges).iter());
            commit.remove.push(file.clone());
        }
        Ok(emptied.into_iter().collect())
    }

    /// The range whose rows have expired. Rows without a time never do.
    pub fn expired(&self) -> RangeSet {
        self.ledger.floor.map(Range::before).into_iter().collect()
    }

    /// Deletes the rows before `floor`. Expiry is not a change: it makes no view stale.
    pub fn expire(&self, floor: Instant) -> Result<Commit> {
        let (mut commit, rest) = (self.begin("DELETE"), TableWriter::new(self, &self.spec));
        self.cut(&Range::before(floor).into(), &rest, &mut commit)?;
        commit.add = rest.finish(1)?.files;
        commit.ledger.floor = commit.ledger.floor.max(Some(floor));
        Ok(commit)
    }
}
