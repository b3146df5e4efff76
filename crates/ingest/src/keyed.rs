//! Loads into a keyed table: the files are compared with the table, the differences are appended
//! to `NAME_changes`, and those are folded into `NAME`.

mod diff;
mod fold;
mod runs;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use arrow::array::{Int64Array, RecordBatch};
use penstock_project::{OnChange, hidden};
use penstock_store::{Chunk, Commit, LoadedFile, Snapshot, TableWriter, with_schema};

pub(crate) use fold::fold;

use crate::pipeline::{self, Task};
use crate::rows::RowMaker;
use crate::{Input, LoadReport, Loader, Selection, Skipped, Stored, content, input, rejects};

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
        on_change.map_or(!loader.table.files.is_empty(), |choice| choice == OnChange::Replace);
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

    let comparison =
        diff::Comparison { loader, maker: &maker, load: commit.ledger.last_load, is_whole };
    let (differences, counts) = comparison.of(rows, changes, folded)?;
    if 2 * counts.deleted > folded.rows() && on_change != Some(OnChange::Replace) {
        let names: Vec<&str> = inputs.iter().map(|input| input.name.as_str()).collect();
        bail!(
            "this would delete {} of the {} keys of `{table}`, so nothing was loaded\n\
             help: if the content is complete, run `penstock load {table} {} --replace`",
            counts.deleted,
            folded.rows(),
            names.join(" "),
            table = loader.table.name,
        );
    }
    comparison.add_to(&mut commit, differences, &counts)?;
    report.keyed = Some(counts);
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

/// Puts the changes that a tail's rows make in `commit`.
pub(crate) fn upsert(
    loader: &Loader,
    stored: &Stored,
    folded: &Snapshot,
    chunks: &[Arc<Chunk>],
    commit: &mut Commit,
) -> Result<()> {
    let (changes, schema) = (&stored.appended, &stored.appended.spec.schema);
    let (rows, mut order) = (TableWriter::new(changes, &changes.spec), 0..);
    for chunk in chunks {
        let mut columns = with_schema(&chunk.batch, schema)?.columns().to_vec();
        let numbers = Int64Array::from_iter_values(order.by_ref().take(chunk.batch.num_rows()));
        columns[schema.index_of(hidden::LOAD)?] = Arc::new(numbers);
        rows.push(0, RecordBatch::try_new(schema.clone(), columns)?)?;
    }
    let maker = &RowMaker::new(loader.table, loader.rules, changes, &stored.rejected);
    commit.ledger.last_load += 1;
    let comparison =
        diff::Comparison { loader, maker, load: commit.ledger.last_load, is_whole: false };
    let (differences, counts) = comparison.of(rows, changes, folded)?;
    comparison.add_to(commit, differences, &counts)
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
