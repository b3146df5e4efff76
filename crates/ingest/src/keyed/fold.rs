//! Applies a keyed table's unfolded changes to its snapshot.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{AsArray, RecordBatch};
use penstock_project::hidden;
use penstock_store::{Snapshot, TableWriter, ranges_of};
use penstock_timeline::RangeSet;

use super::runs::{Run, each_key, take_rows};
use crate::Loader;
use crate::rows::DELETE;

const CHANGES: &str = "changes";

pub(crate) fn fold(loader: &Loader, changes: &Snapshot, folded: &mut Arc<Snapshot>) -> Result<()> {
    let is_ours = folded.ledger.consumed.get(CHANGES).is_some_and(|it| it.table_id == changes.id);
    let (mut base, mut unfolded, mut commit) =
        (Snapshot::clone(folded), changes.clone(), folded.begin("FOLD"));
    if is_ours {
        unfolded
            .files
            .retain(|file| *file.integer_bounds(hidden::LOAD).end() > folded.ledger.last_load);
    } else {
        // Rows folded from an earlier table of this name go with it.
        base.files.clear();
        commit.changed = RangeSet::all();
    }
    if unfolded.files.is_empty() && (is_ours || folded.files.is_empty()) {
        return Ok(());
    }
    let writer = TableWriter::new(folded, &folded.spec);
    let (schema, time) = (&folded.spec.schema, folded.spec.time_position());
    let operation = changes.spec.schema.index_of(hidden::OPERATION)?;
    each_key(loader, &base, &unfolded, |batch, runs| {
        let operations = batch.column(operation).as_string::<i32>();
        let survivor = |run: &Run| match run.newest {
            Some(row) => (operations.value(row) != DELETE).then_some(row),
            None => run.stored,
        };
        let changed = runs.iter().filter(|run| run.newest.is_some());
        let changed = changed.flat_map(|run| [run.stored, run.newest]).flatten();
        commit.changed = commit.changed.union(&match time {
            Some(time) => {
                ranges_of(take_rows(&batch.project(&[time])?, changed)?.column(0), folded.lake.zone)
            }
            None => RangeSet::all(),
        });
        let declared =
            RecordBatch::try_new(schema.clone(), batch.columns()[..schema.fields().len()].into())?;
        Ok(writer.push(0, take_rows(&declared, runs.iter().filter_map(survivor))?)?)
    })?;
    (commit.add, commit.remove) = (writer.finish(loader.threads)?.files, folded.files.clone());
    commit.ledger.last_load = changes.ledger.last_load;
    commit.ledger.consumed.extend(changes.position().map(|position| (CHANGES.into(), position)));
    *folded = folded.commit(commit)?;
    Ok(())
}
