//! Keeps every table small and quick to open: expiry, compaction, checkpoints and vacuum.

use anyhow::Result;
use penstock_project::Name;
use penstock_store::threads::lock;
use penstock_timeline::MINUTE;

use crate::pass::Pace;
use crate::state::Place;
use crate::troubles::Job;
use crate::{Engine, Expiry};

const VACUUM_EVERY: i64 = 10 * MINUTE;
const MERGES_PER_COMMIT: usize = 16;

/// What housekeeping did to one Delta table.
#[derive(Default)]
pub struct Chore {
    pub name: String,
    pub expired: Option<Expiry>,
    /// How many fewer files compaction left.
    pub files_merged: usize,
    pub error: Option<String>,
}

impl Engine {
    /// What a server does every few seconds.
    pub fn keep_house_due(&self) -> Result<Vec<Chore>> {
        self.keep_house(Pace::Continuous)
    }

    pub(crate) fn keep_house(&self, pace: Pace) -> Result<Vec<Chore>> {
        let (writer, elapsed) = (self.writer()?, self.session.lake.clock.elapsed());
        let mut next_vacuum = lock(&writer.next_vacuum);
        let vacuums = pace == Pace::Thorough || elapsed >= *next_vacuum;
        if vacuums {
            *next_vacuum = elapsed + VACUUM_EVERY.min(self.settings().vacuum_after);
        }
        let mut chores = Vec::new();
        for (name, place) in self.places() {
            let is_resting = pace == Pace::Continuous
                && writer.troubles.is_backing_off(&name, Job::Housekeeping);
            let owner = match place {
                Place::Table { at, .. } => &self.project.definitions.tables[at].name,
                Place::Derived(_) => &name,
            };
            if writer.latest(place).version.is_none()
                || writer.pacing.is_held_up(owner)
                || is_resting && !vacuums
                || self.winding_down.is_cancelled()
            {
                continue;
            }
            let (mut chore, started) =
                (Chore { name: name.to_string(), ..Chore::default() }, self.stopwatch());
            let outcome = writer.troubles.attempt(&name, Job::Housekeeping, || {
                // No step waits for another to succeed: on a full disk only vacuum can.
                let vacuumed = if vacuums { self.vacuum(place) } else { Ok(()) };
                let expired = self
                    .record_frozen(place)
                    .and(self.forget_previous(place))
                    .and(self.expire(&name, place))
                    .map(|it| chore.expired = it);
                let compacted = self.compact(place, &mut chore);
                vacuumed.and(expired).and(compacted).and(self.checkpoint(place))
            });
            chore.error = outcome.err().map(|error| format!("{error:#}"));
            self.note_chore(&name, started, &chore);
            chores.push(chore);
        }
        if let Err(error) = self.write_history() {
            let name = Name::new(Some("system"), "runs").to_string();
            chores.push(Chore { name, error: Some(format!("{error:#}")), ..Chore::default() });
        }
        Ok(chores)
    }

    fn compact(&self, place: Place, chore: &mut Chore) -> Result<()> {
        loop {
            let table = self.writer()?.latest(place);
            let merges = table.merges(|_| table.spec.key.is_empty()).into_iter();
            let merged = merges
                .take_while(|_| !self.winding_down.is_cancelled())
                .filter_map(|it| table.merge(it).transpose());
            let merged: Vec<_> = merged.take(MERGES_PER_COMMIT).collect::<Result<_, _>>()?;
            if merged.is_empty() {
                return Ok(());
            }
            let fewer = self.change(place, |table| {
                let Some(commit) = table.replace(merged) else { return Ok(0) };
                let fewer = commit.remove.len() - commit.add.len();
                *table = table.commit(commit)?;
                Ok(fewer)
            })?;
            if fewer == 0 {
                return Ok(());
            }
            chore.files_merged += fewer;
        }
    }

    fn checkpoint(&self, place: Place) -> Result<()> {
        if !self.writer()?.latest(place).needs_checkpoint() {
            return Ok(());
        }
        self.change(place, |table| {
            *table = table.checkpoint()?;
            Ok(())
        })
    }

    fn vacuum(&self, place: Place) -> Result<()> {
        let horizon = self.timekeeper.read().now - self.settings().vacuum_after;
        let garbage = self.change(place, |table| Ok(table.garbage(horizon)?))?;
        Ok(self.session.lake.delete(garbage)?)
    }
}
