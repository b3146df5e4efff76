//! A record that was rejected must not overwrite what its key has become since.

use std::collections::HashMap;

use anyhow::{Context, Result};
use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::row::{RowConverter, Rows, SortField};
use penstock_project::{Table, hidden};
use penstock_store::{Chunk, Commit, Snapshot, instants};
use penstock_timeline::{Instant, Zone};

use crate::rows::RowMaker;
use crate::{Loader, Stored, keyed};

pub(super) struct Upserts<'a> {
    key: &'a [usize],
    converter: RowConverter,
    changed_at: HashMap<Box<[u8]>, Instant>,
    unchanged_at: Option<Instant>,
    deleted_nothing_at: Option<Instant>,
    /// With the time of their rejection as `_ingested_at`.
    pub rows: Vec<RecordBatch>,
}

fn arrivals(rows: &RecordBatch) -> Vec<Instant> {
    instants(&rows[hidden::INGESTED_AT], Zone::UTC).to_vec()
}

impl<'a> Upserts<'a> {
    pub fn new(table: &'a Table, changes: &Snapshot) -> Result<Self> {
        let kinds = table.key.iter().map(|at| changes.spec.schema.field(*at).data_type().clone());
        let converter = RowConverter::new(kinds.map(SortField::new).collect())?;
        let mut upserts = Upserts {
            key: &table.key,
            converter,
            changed_at: HashMap::new(),
            unchanged_at: changes.ledger.unchanged_at,
            deleted_nothing_at: changes
                .ledger
                .deleted_nothing_at
                .filter(|_| table.ordered_by().is_none()),
            rows: Vec::new(),
        };
        // A version or a position says for itself whether it is too late.
        for file in changes.files.iter().filter(|_| table.ordered_by().is_none()) {
            for batch in changes.read(file)? {
                let batch = batch?;
                for (key, at) in upserts.keys(&batch)?.iter().zip(arrivals(&batch)) {
                    let last = upserts.changed_at.entry(key.data().into()).or_insert(at);
                    *last = at.max(*last);
                }
            }
        }
        Ok(upserts)
    }

    fn keys(&self, rows: &RecordBatch) -> Result<Rows> {
        Ok(self.converter.convert_columns(rows.project(self.key)?.columns())?)
    }

    pub fn outdated(&self, rows: &RecordBatch) -> Result<Vec<(usize, String)>> {
        let (keys, arrivals) = (self.keys(rows)?, arrivals(rows));
        let why = |row: usize| match self.changed_at.get(keys.row(row).data()) {
            Some(changed) if *changed >= arrivals[row] => {
                Some("its key has changed since it was rejected")
            }
            Some(_) if self.unchanged_at > Some(arrivals[row]) => {
                Some("its key may have been sent again, unchanged, since it was rejected")
            }
            _ if self.deleted_nothing_at >= Some(arrivals[row]) => {
                Some("its key may have been deleted since it was rejected")
            }
            _ => None,
        };
        Ok((0..rows.num_rows()).filter_map(|row| Some((row, why(row)?.into()))).collect())
    }

    /// The changes that the rows make, in the order of their arrival.
    pub fn write(
        self,
        loader: &Loader,
        stored: &Stored,
        maker: &RowMaker,
        commit: &mut Commit,
    ) -> Result<()> {
        let rows = concat_batches(&stored.appended.spec.schema, &self.rows)?;
        let (arrivals, mut order) = (arrivals(&rows), Vec::from_iter(0..rows.num_rows() as u32));
        order.sort_by_key(|row| arrivals[*row as usize]);
        let (changes, folded) =
            (&*stored.appended, stored.folded.as_ref().context("a keyed table")?);
        let (schema, mut columns, count) =
            take_record_batch(&rows, &UInt32Array::from(order))?.into_parts();
        let at = schema.index_of(hidden::INGESTED_AT)?;
        columns[at] = maker.now(schema.field(at), count);
        let rows = Chunk::new(RecordBatch::try_new(schema, columns)?, changes);
        keyed::apply_chunks(loader, [changes, folded], &[rows], commit)
    }
}
