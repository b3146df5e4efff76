//! What some changes do to the rows of one file, key by key.

use std::ops::Range;

use anyhow::Result;
use arrow::array::{AsArray, RecordBatch};
use arrow::buffer::ScalarBuffer;
use arrow::compute::partition;
use arrow::datatypes::Int64Type;
use penstock_decode::Operation;
use penstock_project::hidden;
use penstock_store::{DataFile, instants};
use penstock_timeline::Instant;

use super::deletions::{Deleted, Lookup};
use super::keys::{self, Keys};
use super::merge::{Merge, Mode, operations};
use super::order::{Rank, Ranks};
use super::pool::{CHANGES, Place, Pool, Row, STORED, TRUNCATES};
use super::units::Unit;
use crate::KeyedChanges;

pub(super) struct Decision<'a> {
    pub file: Option<&'a DataFile>,
    /// Other decisions have the rest of the file.
    pub is_share: bool,
    pub pool: Pool,
    /// In the order of their keys.
    pub edits: Vec<Edit>,
    pub steps: Vec<Step>,
    /// A change to each key that is left deleted, and the row that has the delete's rank.
    pub deleted: Vec<(Place, Place)>,
    pub counts: KeyedChanges,
    pub traceless: Traceless,
}

/// When the last upsert and the last delete came that changed nothing, and so left no step.
#[derive(Clone, Copy, Default)]
pub(super) struct Traceless {
    pub upsert: Option<Instant>,
    pub delete: Option<Instant>,
}

/// What becomes of one key.
pub(super) struct Edit {
    /// The stored row that it replaces, or else goes before.
    pub at: usize,
    pub replaces: bool,
    pub row: Option<Row>,
}

/// A row of `NAME_changes`. A delete has the values that it deletes.
pub(super) struct Step {
    pub row: Row,
    /// `None` if a whole load lacks the key.
    pub cause: Option<Place>,
    pub is_delete: bool,
    /// The row that an update replaces.
    pub before: Option<Row>,
    /// The row was there before its history was kept.
    pub is_initial: bool,
}

/// One key, as its changes are applied.
struct State {
    row: Option<Row>,
    /// The delete that an older change must lose to.
    deleted_by: Option<Place>,
}

struct Decider<'a, 'b> {
    merge: &'b Merge<'a>,
    decision: Decision<'a>,
    ranks: &'b [Ranks; 3],
    operations: Vec<(Operation, &'b str)>,
    arrivals: [&'b [i64]; 2],
    ingested_at: ScalarBuffer<Instant>,
    truncated: Rank<'b>,
    lookup: Lookup<'b>,
}

impl<'a> Decision<'a> {
    pub fn on(
        merge: &Merge<'a>,
        unit: Unit<'a>,
        truncates: &RecordBatch,
        deleted: &Deleted,
    ) -> Result<Self> {
        let (Unit { file, share, changes }, spec) = (unit, &merge.folded.spec);
        let operations: Vec<_> = operations(&changes).collect();
        let needs_all = merge.compares || operations.iter().any(|it| !it.1.is_empty());
        let is_needed = |name: &str| {
            needs_all || merge.order == Some(name) || spec.key.iter().any(|it| it == name)
        };
        let is_share = share.is_some();
        let stored = match (share, file) {
            (Some(share), _) => share,
            (None, Some(file)) => merge.folded.read_columns(file, is_needed)?,
            (None, None) => RecordBatch::new_empty(spec.schema.clone()),
        };
        let ranks = |rows| Ranks::of(rows, merge.order, merge.folded.lake.zone);
        let ranks = [ranks(&stored)?, ranks(&changes)?, ranks(truncates)?];
        let (key, count) = (keys::columns(&changes, &spec.key), stored.num_rows());
        let keys = Keys::new(&keys::columns(&stored, &spec.key), &key)?;
        let compared = if merge.compares { spec.schema.fields().len() } else { 0 };
        let pool =
            Pool::new(spec.schema.clone(), [stored, changes.clone(), truncates.clone()], compared)?;
        let (edits, steps, newly_deleted, counts, traceless) = Default::default();
        let mut decider = Decider {
            merge,
            decision: Decision {
                file,
                is_share,
                pool,
                edits,
                steps,
                deleted: newly_deleted,
                traceless,
                counts,
            },
            ranks: &ranks,
            operations,
            arrivals: [&changes, truncates]
                .map(|it| &it[hidden::LOAD].as_primitive::<Int64Type>().values()[..]),
            ingested_at: instants(&changes[hidden::INGESTED_AT], merge.folded.lake.zone),
            truncated: deleted.known.truncated.as_deref().map_or(Rank::Unknown, Rank::Position),
            lookup: deleted.lookup(&key),
        };
        let mut next = 0;
        for run in partition(&key)?.ranges() {
            let at = keys.seek(next..count, run.start);
            decider.pass_over(next..at)?;
            let is_stored = at < count && keys.compare(at, run.start).is_eq();
            decider.key(at, is_stored, run)?;
            next = at + usize::from(is_stored);
        }
        decider.pass_over(next..count)?;
        Ok(decider.decision)
    }
}

impl<'b> Decider<'_, 'b> {
    fn rank(&self, (batch, row): Place) -> Rank<'b> {
        self.ranks[batch].at(row)
    }

    /// A position alone is no change to a row.
    fn differ(&self, a: &Row, b: &Row) -> bool {
        let pool = &self.decision.pool;
        !self.merge.compares
            || pool.differences(a, b).any(|at| pool.schema.field(at).name() != hidden::POSITION)
    }

    fn pass_over(&mut self, mut unchanged: Range<usize>) -> Result<()> {
        if self.merge.mode != Mode::Whole && self.arrivals[1].is_empty() {
            return Ok(());
        }
        unchanged.try_for_each(|at| self.key(at, true, 0..0))
    }

    fn key(&mut self, at: usize, is_stored: bool, changes: Range<usize>) -> Result<()> {
        let stored = is_stored.then(|| Row::at((STORED, at)));
        let (mut state, mut truncates) = (State { row: stored.clone(), deleted_by: None }, 0);
        let first_step = self.decision.steps.len();
        for change in changes.clone() {
            self.truncate(&mut state, &mut truncates, self.arrivals[0][change]);
            if !matches!(self.operations[change].0, Operation::Truncate | Operation::Move) {
                self.apply(&mut state, change, truncates)?;
            }
        }
        self.truncate(&mut state, &mut truncates, i64::MAX);
        if self.merge.mode == Mode::Whole && changes.is_empty() {
            self.delete(&mut state, None);
        }

        let has_changed = match (&stored, &state.row) {
            (Some(old), Some(new)) => new.place != old.place && self.differ(old, new),
            (old, new) => old.is_some() != new.is_some(),
        };
        let has_moved_on = state.row.as_ref().is_some_and(|it| {
            self.rank(it.place) != if is_stored { self.rank((STORED, at)) } else { Rank::Unknown }
        });
        let Decision { steps, edits, deleted, counts, .. } = &mut self.decision;
        if self.merge.mode != Mode::Steps {
            let last = steps.drain(first_step..).next_back().filter(|_| has_changed);
            steps.extend(last.map(|mut step| {
                step.is_initial |= self.merge.changes.files.is_empty();
                let before = stored.clone().filter(|_| !step.is_delete);
                Step { row: state.row.clone().or(stored).unwrap_or(step.row), before, ..step }
            }));
        }
        match (has_changed, is_stored, &state.row) {
            (false, ..) => counts.unchanged += u64::from(!changes.is_empty()),
            (true, false, _) => counts.inserted += 1,
            (true, true, Some(_)) => counts.updated += 1,
            (true, true, None) => counts.deleted += 1,
        }
        deleted.extend(state.deleted_by.map(|rank| ((CHANGES, changes.start), rank)));
        if has_changed || has_moved_on {
            edits.push(Edit { at, replaces: is_stored, row: state.row });
        }
        Ok(())
    }

    /// Applies the truncates that came before `arrival`. A replayed one spares newer rows.
    fn truncate(&mut self, state: &mut State, next: &mut usize, arrival: i64) {
        while self.arrivals[1].get(*next).is_some_and(|it| *it < arrival) {
            let truncate = (TRUNCATES, *next);
            if state
                .row
                .as_ref()
                .is_some_and(|it| !self.rank(truncate).is_before(self.rank(it.place)))
            {
                self.delete(state, Some(truncate));
            }
            *next += 1;
        }
    }

    fn delete(&mut self, state: &mut State, cause: Option<Place>) {
        let step = |row| Step { row, cause, is_delete: true, before: None, is_initial: false };
        self.decision.steps.extend(state.row.take().map(step));
    }

    fn is_outdated(&mut self, state: &State, change: usize, truncates: usize) -> Result<bool> {
        let rank = self.rank((CHANGES, change));
        Ok(match (&state.row, state.deleted_by) {
            // Its values came from a row that was gone when this was sent again.
            (Some(row), _)
                if self.operations[change].0 == Operation::Arrival
                    && rank != Rank::Unknown
                    && rank == self.rank(row.place) =>
            {
                true
            }
            (Some(row), _) => rank.is_before(self.rank(row.place)),
            _ if rank.is_before(self.truncated)
                || (0..truncates).any(|it| rank.is_before(self.rank((TRUNCATES, it)))) =>
            {
                true
            }
            (None, Some(delete)) => rank.is_deleted_by(self.rank(delete)),
            (None, None) => self.lookup.outdates(change, rank)?,
        })
    }

    fn apply(&mut self, state: &mut State, change: usize, truncates: usize) -> Result<()> {
        let (place, (operation, unchanged)) = ((CHANGES, change), self.operations[change]);
        if self.is_outdated(state, change, truncates)? {
            self.decision.counts.outdated += 1;
            return Ok(());
        }
        if operation == Operation::Delete {
            let ranked = [Some(place), state.row.as_ref().map(|it| it.place), state.deleted_by];
            state.deleted_by =
                ranked.into_iter().flatten().find(|it| self.rank(*it) != Rank::Unknown);
            let last = &mut self.decision.traceless.delete;
            *last = (*last).max(state.row.is_none().then(|| self.ingested_at[change]));
            self.delete(state, Some(place));
            return Ok(());
        }
        let mut row = Row::at(place);
        let columns = Operation::unchanged(unchanged)
            .filter_map(|it| self.decision.pool.schema.index_of(&it).ok());
        match &state.row {
            Some(before) => row.inherited.extend(columns.map(|at| (at, before.cell(at)))),
            None => self.decision.counts.incomplete += u64::from(columns.count() > 0),
        }
        if state.row.as_ref().is_none_or(|before| self.differ(before, &row)) {
            let is_initial = operation == Operation::Read && state.row.is_none();
            self.decision.steps.push(Step {
                row: row.clone(),
                cause: Some(place),
                is_delete: false,
                before: state.row.take(),
                is_initial,
            });
        } else {
            let last = &mut self.decision.traceless.upsert;
            *last = (*last).max(Some(self.ingested_at[change]));
        }
        *state = State { row: Some(row), deleted_by: None };
        Ok(())
    }
}
