//! A keyed table with the changes that are only in its log, for queries.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use penstock_project::Table;
use penstock_store::threads::lock;
use penstock_store::{Chunk, Pinned, Touched, Unfolded};

use super::deletions::Deleted;
use super::merge::{Merge, Mode, Source};
use crate::PinnedTable;

/// Changes as they came, and what they were found to do.
pub struct Unflushed {
    pub chunks: Vec<Arc<Chunk>>,
    /// `NAME_changes` and `NAME`, at each [`Detail`].
    applied: [Mutex<Option<[Pinned; 2]>>; 2],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// The table's rows.
    Rows,
    /// Also its changes, and the times that they touch. It reads the files that they hit.
    Changes,
}

impl Unflushed {
    pub(crate) fn new(chunks: Vec<Arc<Chunk>>) -> Arc<Self> {
        Arc::new(Unflushed { chunks, applied: Default::default() })
    }
}

impl PinnedTable {
    /// Until this is done, a keyed table has only what is committed.
    pub fn apply_unflushed(&mut self, table: &Table, detail: Detail, threads: usize) -> Result<()> {
        let (Some(unflushed), Some(folded)) = (self.unflushed.clone(), &mut self.folded) else {
            return Ok(());
        };
        let mut known = lock(&unflushed.applied[detail as usize]);
        let applied = match known.take() {
            Some(applied) => applied,
            None => {
                let mut merge = Merge::new(
                    table,
                    [&self.appended.snapshot, &folded.snapshot],
                    Mode::Steps,
                    threads,
                );
                merge.compares = detail == Detail::Changes;
                let [changes, rows] = apply(&merge, &unflushed.chunks)?;
                [(&self.appended, changes), (folded, rows)].map(|(pinned, (tail, unfolded))| {
                    Pinned {
                        snapshot: pinned.snapshot.clone(),
                        tail,
                        unfolded: Some(Arc::new(unfolded)),
                    }
                })
            }
        };
        [self.appended, *folded] = known.insert(applied).clone();
        Ok(())
    }
}

fn apply(merge: &Merge, chunks: &[Arc<Chunk>]) -> Result<[(Vec<Arc<Chunk>>, Unfolded); 2]> {
    let empty = || {
        (
            Vec::new(),
            Unfolded { touched: merge.compares.then(Touched::default), ..Unfolded::default() },
        )
    };
    let all = Mutex::new([empty(), empty()]);
    merge.run(Source::of_chunks(chunks, merge.changes)?, &Deleted::new(merge), |decision| {
        let rows = Chunk::new(decision.new_rows()?, merge.folded);
        let replaced =
            decision.edits.iter().filter(|it| it.replaces).map(|it| it.at as u32).collect();
        let details = merge
            .compares
            .then(|| anyhow::Ok((decision.step_rows(merge)?, decision.touched(merge))));
        let (details, [changes, table]) = (details.transpose()?, &mut *lock(&all));
        table.0.extend(Some(rows).filter(|it| it.batch.num_rows() > 0));
        table.1.outdated.extend(decision.file.map(|file| (file.name.clone(), replaced)));
        if let Some(((steps, starts), touched)) = details {
            changes.0.extend((steps.num_rows() > 0).then(|| Chunk::new(steps, merge.changes)));
            changes.1.touched.get_or_insert_default().add(starts);
            table.1.touched.get_or_insert_default().add(touched);
        }
        Ok(())
    })?;
    Ok(std::mem::take(&mut *lock(&all)))
}
