//! Loads of files that grow: into a table of events, or of a database's changes into a keyed one.

use std::sync::Arc;

use anyhow::Result;
use penstock_store::{Snapshot, TableWriter};

use crate::rows::RowMaker;
use crate::{Input, LoadReport, Loader, Selection, keyed, matching, pipeline, rejects, replace};

pub(crate) fn load(
    loader: &Loader,
    table: &mut Arc<Snapshot>,
    folded: Option<&Snapshot>,
    rejected: &Snapshot,
    inputs: Vec<Input>,
    selection: Selection,
) -> Result<LoadReport> {
    let plan = matching::plan(loader, &table.ledger.files, inputs, selection)?;
    let mut report = LoadReport { skipped: plan.skipped, ..LoadReport::default() };
    if plan.tasks.is_empty() && plan.files == *table.ledger.files {
        return Ok(report);
    }
    let mut commit = table.begin("LOAD");
    let maker = RowMaker::new(loader.table, loader.rules, table, rejected);
    let [rows, bad_rows] = [&**table, rejected].map(|table| TableWriter::new(table, &table.spec));
    let last_load = &mut commit.ledger.last_load;
    let loaded =
        pipeline::run(loader, plan.tasks, &maker, [&rows, &bad_rows], last_load, &mut report)?;
    commit.ledger.files = [plan.files, loaded].concat().into();

    commit.ledger.arrived.loaded = commit.ledger.arrived.loaded.max(Some(maker.now));
    if let Some(folded) = folded {
        report.keyed = Some(keyed::apply_loaded(
            loader,
            [table, folded],
            rows,
            false,
            |_| Ok(()),
            &mut commit,
        )?);
    } else {
        report.replaced = replace::drop_loads(table, &plan.dropped, &mut commit, loader.threads)?;
        let written = rows.finish(loader.threads)?;
        commit.add.extend(written.files);
        commit.changed = commit.changed.union(&written.touched);
    }
    rejects::pair_with(&mut commit, [table, rejected], bad_rows, &plan.dropped, loader.threads)?;
    *table = table.commit(commit)?;
    Ok(report)
}
