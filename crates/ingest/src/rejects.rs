//! Keeps `NAME_rejected` in step with its table. A load's commit names the reject files that
//! belong to it; adding them is a second commit, which anyone can make later, exactly once.

use std::sync::Arc;

use anyhow::Result;
use penstock_store::{Commit, DataFile, PairedRejects, Snapshot, TableWriter};

use crate::replace;

const TABLE: &str = "table";

/// Finishes the rejects in `writer`, takes out those of the `dropped` loads, and puts both
/// changes in the ledger of `commit`.
pub(crate) fn pair_with(
    commit: &mut Commit,
    [table, rejected]: [&Snapshot; 2],
    writer: TableWriter,
    dropped: &[i64],
    threads: usize,
) -> Result<()> {
    let mut change = rejected.begin("LOAD");
    replace::drop_loads(rejected, dropped, &mut change, threads)?;
    change.add.extend(writer.finish(threads)?.files);
    pair(commit, table, change.add, change.remove);
    Ok(())
}

pub(crate) fn pair(
    commit: &mut Commit,
    table: &Snapshot,
    add: Vec<DataFile>,
    remove: Vec<DataFile>,
) {
    let is_empty = add.is_empty() && remove.is_empty();
    let pair = PairedRejects { version: table.next_version(), add, remove };
    commit.ledger.rejects = (!is_empty).then_some(pair);
}

pub(crate) fn complete_pair(table: &Snapshot, rejected: &mut Arc<Snapshot>) -> Result<()> {
    let applied = rejected.ledger.consumed.get(TABLE);
    let is_ours = applied.is_some_and(|position| position.table_id == table.id);
    let mut commit = rejected.begin("LOAD");
    match &table.ledger.rejects {
        Some(pair)
            if is_ours && applied.is_some_and(|position| position.version < pair.version) =>
        {
            (commit.add, commit.remove) = (pair.add.clone(), pair.remove.clone());
        }
        _ if is_ours => return Ok(()),
        // Either table is new. Rejects left from an earlier table of this name go with it.
        _ => (commit.remove, commit.ledger.flushed) = (rejected.files.clone(), Default::default()),
    }
    commit.changed = rejected.extent(commit.add.iter().chain(&commit.remove));
    commit.ledger.consumed.extend(table.position().map(|position| (TABLE.into(), position)));
    *rejected = rejected.commit(commit)?;
    Ok(())
}
