//! Loads into a keyed table. What differs from the table is appended to `NAME_changes`, and the
//! files of `NAME` that it hits are written again.

mod decide;
mod deletions;
mod fold;
mod keys;
mod merge;
mod moves;
mod order;
mod outcome;
mod pool;
mod unflushed;
mod units;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use penstock_project::OnChange;
use penstock_store::{Chunk, Commit, LoadedFile, Snapshot, TableWriter};

use fold::Fold;
pub(crate) use fold::{agree, complete, pending};
use merge::{Merge, Mode, Source};
pub use unflushed::{Detail, Unflushed};

use crate::pipeline::{self, Task};
use crate::rows::RowMaker;
use crate::{Input, KeyedChanges, LoadReport, Loader, Selection, Skipped, content, input, rejects};

/// A file that replaces a table's content must have been left alone this long.
const QUIET: Duration = Duration::from_secs(1);

pub(crate) fn load(
    loader: &Loader,
    changes: &mut Arc<Snapshot>,
    folded: &Snapshot,
    rejected: &Snapshot,
    inputs: Vec<Input>,
    selection: Selection,
) -> Result<LoadReport> {
    let inputs = input::distinct(inputs);
    let on_change = loader.on_change(selection);
    let is_whole =
        on_change.map_or(loader.table.is_its_files(), |choice| choice == OnChange::Replace);
    let (mut report, mut commit) = (LoadReport::default(), changes.begin("LOAD"));
    if inputs.is_empty() {
        return Ok(report);
    }
    let last = &changes.ledger;
    if (last.files_are_whole || !is_whole)
        && restamp_if_same(Arc::make_mut(&mut commit.ledger.files), &inputs)?
    {
        let skip = |(input, entry): (Input, &LoadedFile)| Skipped {
            file: input.name,
            loaded_as: entry.source.clone(),
            partly: false,
        };
        report.skipped = inputs.into_iter().zip(last.files.iter()).map(skip).collect();
        if commit.ledger != *last {
            *changes = changes.commit(commit)?;
        }
        return Ok(report);
    }

    if is_whole && folded.rows() > 0 {
        let lasting = inputs.iter().filter(|input| !input.is_transient);
        lasting.for_each(|input| input::wait_until_aged(input.stamp.modified_nanos, QUIET));
    }
    let maker = RowMaker::new(loader.table, loader.rules, changes, rejected);
    let [rows, bad_rows] = [&**changes, rejected].map(|table| TableWriter::new(table, &table.spec));
    let tasks = inputs.iter().cloned().map(Task::new).collect();
    let last_load = &mut commit.ledger.last_load;
    commit.ledger.files =
        pipeline::run(loader, tasks, &maker, [&rows, &bad_rows], last_load, &mut report)?.into();
    commit.ledger.files_are_whole = is_whole;
    for input in inputs.iter().filter(|_| is_whole) {
        if loader.folder.find(&input.path)?.is_none_or(|now| now.stamp != input.stamp) {
            bail!("{} is still being written; try again when it is complete", input.name);
        }
    }

    let may_apply = |counts: &KeyedChanges| {
        if !is_whole || 2 * counts.deleted <= folded.rows() || on_change == Some(OnChange::Replace)
        {
            return Ok(());
        }
        let names: Vec<&str> = inputs.iter().map(|input| input.name.as_str()).collect();
        bail!(
            "this would delete {} of the {} keys of `{table}`, so nothing was loaded\n\
             help: if the content is complete, run `penstock load {table} {} --replace`",
            counts.deleted,
            folded.rows(),
            names.join(" "),
            table = loader.table.name,
        );
    };
    report.keyed =
        Some(apply_loaded(loader, [changes, folded], rows, is_whole, may_apply, &mut commit)?);
    let superseded = last.files.iter().filter(|_| is_whole).flat_map(LoadedFile::loads);
    rejects::pair_with(
        &mut commit,
        [changes, rejected],
        bad_rows,
        &superseded.collect::<Vec<_>>(),
        loader.threads,
    )?;
    *changes = changes.commit(commit)?;
    Ok(report)
}

/// Puts the changes that loaded `rows` make in `commit`, if `may_apply` has no objection.
pub(crate) fn apply_loaded(
    loader: &Loader,
    tables: [&Snapshot; 2],
    rows: TableWriter,
    is_whole: bool,
    may_apply: impl Fn(&KeyedChanges) -> Result<()>,
    commit: &mut Commit,
) -> Result<KeyedChanges> {
    let mode = match (is_whole, loader.table.is_feed()) {
        (true, _) => Mode::Whole,
        (false, true) => Mode::Steps,
        (false, false) => Mode::Latest,
    };
    let mut merge = Merge::new(loader.table, tables, mode, loader.threads);
    merge.load = merge.load.max(commit.ledger.last_load);
    let staged = merge.changes.with_files(rows.finish(loader.threads)?.files);
    let fold = Fold::new(&merge, Source::Files(&staged, loader.sorter), loader.is_stopped);
    staged.discard(&staged.files);
    let fold = fold?;
    may_apply(fold.counts())?;
    fold.add_to(commit)
}

/// The same for a tail's rows.
pub(crate) fn apply_chunks(
    loader: &Loader,
    tables: [&Snapshot; 2],
    chunks: &[Arc<Chunk>],
    commit: &mut Commit,
) -> Result<()> {
    let merge = Merge::new(loader.table, tables, Mode::Steps, loader.threads);
    Fold::new(&merge, Source::of_chunks(chunks, merge.changes)?, &|| false)?
        .add_to(commit)
        .map(drop)
}

/// Whether `inputs` hold just what the last load did. Only the last counts: a file that goes
/// back to an older content is a change.
fn restamp_if_same(last: &mut [LoadedFile], inputs: &[Input]) -> Result<bool> {
    if last.len() != inputs.len() {
        return Ok(false);
    }
    for (entry, input) in last.iter_mut().zip(inputs) {
        if !input.has_stamp(&entry.stamp) {
            input::wait_out_tick(&input.stamp);
            if content::continuation(&input.path, entry)?.is_none_or(|it| it.has_grown) {
                return Ok(false);
            }
            entry.stamp = input.stamp;
        }
    }
    Ok(true)
}
