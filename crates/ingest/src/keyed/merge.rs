//! One pass of new changes over a keyed table, file by file and on all cores. A flush, a load and
//! a query of unflushed changes all make it, so they agree.

use std::sync::Mutex;
use std::sync::mpsc::sync_channel;

use anyhow::{Result, anyhow};
use arrow::array::{AsArray, Int64Array, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{concat_batches, filter_record_batch};
use penstock_decode::Operation;
use penstock_project::{Table, hidden};
use penstock_store::threads::{lock, on_threads};
use penstock_store::{Chunk, Snapshot, TableWriter, with_schema};
use penstock_timeline::Instant;

use super::decide::Decision;
use super::deletions::Deleted;
use super::units::{Unit, Units};
use super::{keys, moves};
use crate::{Batches, Sorter};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// Each change is a step in its key's history.
    Steps,
    /// Only a key's last row counts.
    Latest,
    /// The same, and keys without a row are deleted.
    Whole,
}

pub(super) struct Merge<'a> {
    pub changes: &'a Snapshot,
    pub folded: &'a Snapshot,
    pub mode: Mode,
    /// The column by which an older change loses, and its earlier names.
    pub order: Option<&'a str>,
    pub order_aliases: &'a [String],
    /// Without this, every change counts as one, and little more than keys is read.
    pub compares: bool,
    pub load: i64,
    pub now: Instant,
    pub threads: usize,
    /// Its changes can be truncates and moves.
    is_feed: bool,
}

/// Changes as they came, with the columns of `NAME_changes`. Their `_load` is their order.
pub(super) enum Source<'a> {
    Rows(RecordBatch),
    Files(&'a Snapshot, &'a dyn Sorter),
}

/// Each row's operation, and what [`Operation::unchanged`] reads.
pub(super) fn operations(rows: &RecordBatch) -> impl Iterator<Item = (Operation, &str)> {
    rows[hidden::OPERATION]
        .as_string::<i32>()
        .iter()
        .map(|it| Operation::of_stored(it.unwrap_or_default()))
}

impl Source<'_> {
    pub fn of_chunks(chunks: &[std::sync::Arc<Chunk>], changes: &Snapshot) -> Result<Self> {
        let schema = &changes.spec.schema;
        let batches = chunks.iter().map(|it| with_schema(&it.batch, schema));
        let (_, mut columns, count) =
            concat_batches(schema, &batches.collect::<Result<Vec<_>, _>>()?)?.into_parts();
        columns[schema.index_of(hidden::LOAD)?] =
            std::sync::Arc::new(Int64Array::from_iter_values(0..count as i64));
        Ok(Source::Rows(RecordBatch::try_new(schema.clone(), columns)?))
    }

    /// In their order.
    pub fn select(
        &self,
        choose: impl Fn(&RecordBatch) -> Result<BooleanBuffer>,
    ) -> Result<RecordBatch> {
        let chosen =
            |rows: &RecordBatch| anyhow::Ok(filter_record_batch(rows, &choose(rows)?.into())?);
        let staged = match self {
            Source::Rows(rows) => return chosen(rows),
            Source::Files(staged, _) => staged,
        };
        let mut batches = Vec::new();
        for file in &staged.files {
            for rows in staged.read(file)? {
                batches.push(chosen(&rows?)?);
            }
        }
        keys::sorted(&concat_batches(&staged.spec.schema, &batches)?, &[hidden::LOAD.into()])
    }

    pub fn with_operation(&self, is_wanted: impl Fn(Operation) -> bool) -> Result<RecordBatch> {
        self.select(|rows| Ok(operations(rows).map(|it| is_wanted(it.0)).collect()))
    }
}

impl<'a> Merge<'a> {
    pub fn new(
        table: &'a Table,
        [changes, folded]: [&'a Snapshot; 2],
        mode: Mode,
        threads: usize,
    ) -> Self {
        // What is in the log is flushed before a new definition is applied.
        let is_stored =
            |name: &&str| [changes, folded].iter().all(|it| it.spec.schema.index_of(name).is_ok());
        Merge {
            changes,
            folded,
            mode,
            order: table.ordered_by().filter(is_stored).filter(|_| mode != Mode::Whole),
            order_aliases: table.version.map_or(&[], |at| &table.columns[at].member.aliases),
            compares: true,
            load: changes.ledger.last_load + 1,
            now: changes.lake.clock.now(),
            threads,
            is_feed: table.is_feed() && mode == Mode::Steps,
        }
    }

    /// Hands `take` the decision on each file that may have changed.
    pub fn run(
        &self,
        source: Source,
        deleted: &Deleted,
        take: impl Fn(Decision) -> Result<()> + Sync,
    ) -> Result<RecordBatch> {
        let none = RecordBatch::new_empty(self.changes.spec.schema.clone());
        let (mut truncates, mut moved) = (none.clone(), none);
        if self.is_feed {
            let rare =
                source.with_operation(|it| matches!(it, Operation::Truncate | Operation::Move))?;
            truncates =
                Source::Rows(rare.clone()).with_operation(|it| it == Operation::Truncate)?;
            if truncates.num_rows() < rare.num_rows() {
                moved = moves::completed(self, &source)?;
            }
        }
        let mut by = self.folded.spec.key.clone();
        by.push(hidden::LOAD.into());
        match source {
            Source::Rows(rows) => {
                let sorted =
                    keys::sorted(&concat_batches(rows.schema_ref(), [&rows, &moved])?, &by);
                drop(rows);
                self.visit(Box::new([sorted].into_iter()), &truncates, deleted, take)
            }
            Source::Files(staged, sorter) => {
                let writer = TableWriter::new(staged, &staged.spec);
                writer.push(0, moved)?;
                let more = staged.with_files(writer.finish(1)?.files);
                by.extend(
                    staged.spec.schema.index_of(hidden::SEQUENCE).map(|_| hidden::SEQUENCE.into()),
                );
                let by: Vec<&str> = by.iter().map(String::as_str).collect();
                let sorted =
                    sorter.sort(&staged.with_files([&staged.files[..], &more.files].concat()), &by);
                let outcome = sorted.and_then(|it| self.visit(it, &truncates, deleted, take));
                more.discard(&more.files);
                outcome
            }
        }
        .map(|()| truncates)
    }

    fn visit(
        &self,
        sorted: Batches,
        truncates: &RecordBatch,
        deleted: &Deleted,
        take: impl Fn(Decision) -> Result<()> + Sync,
    ) -> Result<()> {
        let visits_all = self.mode == Mode::Whole || truncates.num_rows() > 0;
        let (mut units, (sender, receiver)) = (Units::new(self, sorted)?, sync_channel::<Unit>(0));
        let receiver = Mutex::new(Some(receiver));
        let work = || loop {
            let Some(unit) = lock(&receiver).as_ref().and_then(|it| it.recv().ok()) else {
                return Ok(());
            };
            Decision::on(self, unit, truncates, deleted)
                .and_then(&take)
                .inspect_err(|_| drop(lock(&receiver).take()))?;
        };
        std::thread::scope(|scope| {
            let workers = scope.spawn(|| on_threads(self.threads, work));
            let mut deal = move || {
                while let Some(unit) = units.next()? {
                    let matters = visits_all || unit.changes.num_rows() > 0 || unit.share.is_some();
                    if matters && sender.send(unit).is_err() {
                        break;
                    }
                }
                anyhow::Ok(())
            };
            let dealt = deal();
            drop(deal);
            workers
                .join()
                .map_err(|_| anyhow!("a thread that applies changes has failed"))?
                .and(dealt)
        })
    }
}
