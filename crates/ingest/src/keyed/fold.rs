//! Writes what changes do to a keyed table. The commit to `NAME_changes` names the new files of
//! `NAME`; adding them is a second commit, which anyone can make later, exactly once.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use arrow::array::{ArrayRef, AsArray};
use penstock_project::hidden;
use penstock_store::threads::lock;
use penstock_store::{
    Commit, PairedFold, Position, Snapshot, TableWriter, TouchLog, Touched, Written,
};
use penstock_timeline::RangeSet;

use super::decide::Traceless;
use super::deletions::Deleted;
use super::merge::{Merge, Mode, Source};
use super::order::Rank;
use crate::{KeyedChanges, Loader};

const CHANGES: &str = "changes";

/// Files that are deleted if this is dropped.
pub(super) struct Fold<'a> {
    merge: &'a Merge<'a>,
    deleted: Deleted<'a>,
    rows: TableWriter,
    steps: TableWriter,
    gathered: Gathered,
}

#[derive(Default)]
struct Gathered {
    replaced: HashSet<String>,
    touched: Touched,
    starts: Touched,
    deleted: Vec<Vec<ArrayRef>>,
    counts: KeyedChanges,
    traceless: Traceless,
}

impl<'a> Fold<'a> {
    /// `is_stopped` is asked after each file.
    pub fn new(
        merge: &'a Merge<'a>,
        source: Source,
        is_stopped: &(dyn Fn() -> bool + Sync),
    ) -> Result<Self> {
        let [rows, steps] = [merge.folded, merge.changes].map(|it| TableWriter::new(it, &it.spec));
        let (mut deleted, all) = (Deleted::new(merge), Mutex::new(Gathered::default()));
        let truncates = merge.run(source, &deleted, |decision| {
            ensure!(!is_stopped(), "the load was stopped");
            let is_replaced = decision.is_share || !decision.edits.is_empty();
            if is_replaced {
                decision.rewrite(|part| Ok(rows.write_apart(part)?))?;
            }
            let ((step_rows, starts), touched) =
                (decision.step_rows(merge)?, decision.touched(merge));
            let keys = decision.deleted_keys(merge)?;
            let mut all = lock(&all);
            all.replaced.extend(decision.file.filter(|_| is_replaced).map(|it| it.name.clone()));
            all.touched.add(touched);
            all.starts.add(starts);
            all.deleted.extend(keys);
            all.counts.add(&decision.counts);
            all.traceless.upsert = all.traceless.upsert.max(decision.traceless.upsert);
            all.traceless.delete = all.traceless.delete.max(decision.traceless.delete);
            drop((all, decision));
            Ok(steps.push(0, step_rows)?)
        })?;
        let positions = truncates.column_by_name(hidden::POSITION).map(|it| it.as_string::<i32>());
        for position in positions.into_iter().flatten().flatten() {
            let known = &mut deleted.known.truncated;
            if known
                .as_deref()
                .is_none_or(|it| !Rank::Position(position).is_before(Rank::Position(it)))
            {
                *known = Some(position.into());
            }
        }
        let gathered = std::mem::take(&mut *lock(&all));
        Ok(Fold { merge, deleted, rows, steps, gathered })
    }

    pub fn counts(&self) -> &KeyedChanges {
        &self.gathered.counts
    }

    /// `commit` is to `NAME_changes`.
    pub fn add_to(self, commit: &mut Commit) -> Result<KeyedChanges> {
        let Gathered { replaced, touched, starts, deleted, counts, traceless } = self.gathered;
        let (Merge { changes, folded, threads, now, .. }, ledger) =
            (self.merge, &mut commit.ledger);
        Written { files: commit.add, touched: commit.changed } = self.steps.finish(*threads)?;
        let (version, add) = (changes.next_version(), self.rows.finish(*threads)?.files);
        ledger.fold = (!add.is_empty() || !replaced.is_empty()).then(|| PairedFold {
            version,
            base: folded.position(),
            add,
            remove: replaced.into_iter().collect(),
            touched,
        });
        record(&mut ledger.touched, changes, &starts);
        ledger.deletions = self
            .merge
            .order
            .map(|_| self.deleted.with(deleted))
            .transpose()?
            .or(ledger.deletions.take());
        ledger.last_load = self.merge.load;
        // A load keeps no steps, so a row that ends as it began leaves no trace either.
        let is_undone = self.merge.mode != Mode::Steps && counts.unchanged > 0;
        ledger.unchanged_at =
            ledger.unchanged_at.max(traceless.upsert).max(is_undone.then_some(*now));
        ledger.deleted_nothing_at = ledger.deleted_nothing_at.max(traceless.delete);
        ledger.outdated.add(counts.outdated, *now);
        ledger.incomplete.add(counts.incomplete, *now);
        Ok(counts)
    }
}

fn record(log: &mut Option<TouchLog>, table: &Snapshot, touched: &Touched) {
    let log = log.get_or_insert_with(|| TouchLog::after(table.version.unwrap_or(0)));
    log.record(table.next_version(), touched);
}

fn commit_of(pair: &PairedFold, changes: &Snapshot, folded: &Snapshot) -> Commit {
    let (mut commit, removed) = (folded.begin("FOLD"), HashSet::<&String>::from_iter(&pair.remove));
    commit.add = pair.add.clone();
    commit.remove = folded.files.iter().filter(|it| removed.contains(&it.name)).cloned().collect();
    commit.changed = pair.touched.all();
    record(&mut commit.ledger.touched, folded, &pair.touched);
    let position = Position { table_id: changes.id.clone(), version: pair.version };
    commit.ledger.consumed.insert(CHANGES.into(), position);
    commit
}

/// The commit that `folded` has yet to get.
pub(crate) fn pending(changes: &Snapshot, folded: &Snapshot) -> Option<Commit> {
    let pair = changes.ledger.fold.as_ref().filter(|it| it.base == folded.position())?;
    Some(commit_of(pair, changes, folded))
}

/// Whether the two were opened at one moment.
pub(crate) fn agree(changes: &Snapshot, folded: &Snapshot) -> bool {
    let base = changes.ledger.fold.as_ref().and_then(|it| it.base.as_ref());
    let is_behind =
        base.is_some_and(|it| it.table_id == folded.id && Some(it.version) > folded.version);
    let read = folded.ledger.consumed.get(CHANGES);
    !is_behind
        && read.is_none_or(|it| it.table_id != changes.id || Some(it.version) <= changes.version)
}

pub(crate) fn complete(
    loader: &Loader,
    changes: &Snapshot,
    folded: &mut Arc<Snapshot>,
) -> Result<()> {
    if let Some(commit) = pending(changes, folded) {
        *folded = folded.commit(commit)?;
    }
    let is_ours = folded.ledger.consumed.get(CHANGES).is_some_and(|it| it.table_id == changes.id);
    if is_ours || changes.files.is_empty() && folded.files.is_empty() {
        return Ok(());
    }
    // One of the two is new, so the table is made from all its changes.
    let (empty, rows) = (folded.with_files(Vec::new()), TableWriter::new(folded, &folded.spec));
    let merge = Merge::new(loader.table, [changes, &empty], Mode::Whole, loader.threads);
    merge.run(Source::Files(changes, loader.sorter), &Deleted::new(&merge), |decision| {
        decision.rewrite(|part| Ok(rows.write_apart(part)?))
    })?;
    let pair = PairedFold {
        version: changes.version.unwrap_or(0),
        base: None,
        add: rows.finish(loader.threads)?.files,
        remove: folded.files.iter().map(|it| it.name.clone()).collect(),
        touched: Touched { rows: RangeSet::all(), ..Touched::default() },
    };
    *folded = folded.commit(commit_of(&pair, changes, folded))?;
    Ok(())
}
