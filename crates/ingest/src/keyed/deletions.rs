//! The keys that were deleted, and when, so that a replayed change does not bring one back. Fresh
//! changes are newer than all of them, and never read these files.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{Field, Schema, SchemaRef};
use arrow::ipc::CompressionType;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use penstock_store::threads::lock;
use penstock_store::{DeletedKeys, Deletions};

use super::keys::{self, Keys};
use super::merge::Merge;
use super::order::{Rank, Ranks};
use crate::widen;

/// Files are merged up to this size.
const MOST_ROWS: usize = 1 << 20;

/// Its keys, and the rank of each delete.
type DeletedFile = Arc<(RecordBatch, Ranks)>;

pub(super) struct Deleted<'a> {
    merge: &'a Merge<'a>,
    pub known: Deletions,
    read: Vec<Mutex<Option<DeletedFile>>>,
}

/// Looks up the keys of one batch of changes.
pub(super) struct Lookup<'a> {
    deleted: &'a Deleted<'a>,
    key: &'a [ArrayRef],
    files: Vec<Option<(Keys, DeletedFile)>>,
}

impl<'a> Deleted<'a> {
    pub fn new(merge: &'a Merge<'a>) -> Self {
        let by = merge.order.unwrap_or_default().to_owned();
        let is_alike = |it: &Deletions| it.by == by || merge.order_aliases.contains(&it.by);
        let known = merge.changes.ledger.deletions.clone().filter(is_alike).unwrap_or_default();
        let read = known.files.iter().map(|_| Mutex::default()).collect();
        Deleted { merge, known: Deletions { by, ..known }, read }
    }

    /// The key's columns, and the one that orders changes.
    fn schema(&self) -> Result<SchemaRef> {
        let (names, all) = (self.merge.folded.spec.key.iter(), &self.merge.changes.spec.schema);
        let fields = names.chain([&self.known.by]).map(|name| all.field_with_name(name).cloned());
        Ok(Schema::new(fields.collect::<Result<Vec<Field>, _>>()?).into())
    }

    /// Columns go by position, as they may have been renamed or widened since.
    fn file(&self, at: usize) -> Result<DeletedFile> {
        let mut slot = lock(&self.read[at]);
        if let Some(file) = &*slot {
            return Ok(file.clone());
        }
        let (changes, schema) = (self.merge.changes, self.schema()?);
        let content = changes.attachment(&self.known.files[at].name)?;
        let stored =
            StreamReader::try_new(&*content, None)?.next().context("no deleted keys")??;
        let columns = stored.columns().iter().zip(schema.fields());
        let columns = columns.map(|(it, field)| widen(it, field.data_type(), changes.lake.zone));
        let rows = RecordBatch::try_new(schema.clone(), columns.collect::<Result<_, _>>()?)?;
        let ranks = Ranks::of(&rows, self.merge.order, changes.lake.zone)?;
        Ok(slot.insert(Arc::new((rows, ranks))).clone())
    }

    pub fn lookup<'b>(&'b self, key: &'b [ArrayRef]) -> Lookup<'b> {
        Lookup { deleted: self, key, files: self.read.iter().map(|_| None).collect() }
    }

    /// Stores `new` keys, each followed by its delete's rank.
    pub fn with(&self, new: Vec<Vec<ArrayRef>>) -> Result<Deletions> {
        let mut known = self.known.clone();
        if new.is_empty() {
            return Ok(known);
        }
        let (schema, Merge { changes, folded, order, .. }) = (self.schema()?, self.merge);
        let batches = new.into_iter().map(|it| RecordBatch::try_new(schema.clone(), it));
        let mut batches = batches.collect::<Result<Vec<_>, _>>()?;
        let mut count: usize = batches.iter().map(RecordBatch::num_rows).sum();
        while let Some(file) =
            known.files.pop_if(|it| it.rows <= 2 * count && it.rows + count <= MOST_ROWS)
        {
            count += file.rows;
            batches.push(self.file(known.files.len())?.0.clone());
        }
        let rows = keys::sorted(&concat_batches(&schema, &batches)?, &folded.spec.key)?;
        let (ranks, mut latest) =
            (Ranks::of(&rows, *order, changes.lake.zone)?, Vec::<Rank>::new());
        for rank in (0..count).map(|row| ranks.at(row)) {
            if !latest.iter().any(|it| rank == *it || rank.is_before(*it)) {
                latest.retain(|it| !it.is_before(rank));
                latest.push(rank);
            }
        }
        let options =
            IpcWriteOptions::default().try_with_compression(Some(CompressionType::LZ4_FRAME))?;
        let mut stream = StreamWriter::try_new_with_options(Vec::new(), &schema, options)?;
        stream.write(&rows)?;
        let name = changes.attach("deleted", stream.into_inner()?)?;
        known.files.push(DeletedKeys {
            name,
            rows: count,
            latest: latest.into_iter().map(Rank::to_json).collect(),
        });
        Ok(known)
    }
}

impl Lookup<'_> {
    /// Whether the change in `row` is from before a delete of its key.
    pub fn outdates(&mut self, row: usize, rank: Rank) -> Result<bool> {
        for (at, file) in self.deleted.known.files.iter().enumerate() {
            if !file.latest.iter().any(|it| rank.is_deleted_by(Rank::of_json(it))) {
                continue;
            }
            let (keys, file) = match &mut self.files[at] {
                Some(open) => open,
                closed => {
                    let file = self.deleted.file(at)?;
                    closed.insert((Keys::new(file.0.columns(), self.key)?, file))
                }
            };
            let (count, ranks) = (file.0.num_rows(), &file.1);
            let mut deletes =
                (keys.seek(0..count, row)..count).take_while(|it| keys.compare(*it, row).is_eq());
            if deletes.any(|it| rank.is_deleted_by(ranks.at(it))) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
