//! Kept records to rows and rejects, which still say where they came from.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;
use arrow::array::*;
use arrow::compute::kernels::zip::zip;
use arrow::compute::{concat_batches, take};
use arrow::datatypes::{DataType, Int64Type};
use penstock_decode::{Decoded, Records, Target};
use penstock_project::{Format, hidden};
use penstock_store::{Snapshot, instants};
use penstock_timeline::{Bucket, Instant};

use super::divide;
use crate::envelope::{self, Envelope};
use crate::rows::{Provenance, RowMaker};

/// Columns of one length.
pub(super) struct Kept<'a> {
    pub raw: &'a ArrayRef,
    pub header: &'a ArrayRef,
    pub source: &'a ArrayRef,
    pub line: &'a ArrayRef,
    pub load: &'a ArrayRef,
    pub arrived_at: &'a ArrayRef,
    /// For those that fail.
    pub rejected_at: &'a ArrayRef,
    /// The rows that they gave before, which keep values such as those of `now()` and `uuid()`.
    pub earlier: Option<&'a RecordBatch>,
}

pub(super) struct Reread {
    pub rows: RecordBatch,
    pub rejects: RecordBatch,
}

impl Kept<'_> {
    /// `object` may turn down rows that have passed, by their position and with a reason.
    pub fn reread(
        &self,
        maker: &RowMaker,
        table: &Snapshot,
        object: impl Fn(&RecordBatch) -> Result<Vec<(usize, String)>>,
    ) -> Result<Reread> {
        let (target, count) = (Target::of(maker.table, maker.zone), self.raw.len());
        let (raw, headers) = (self.raw.as_string::<i32>(), self.header.as_string::<i32>());
        let written_at = self.written_at(&target, table);
        let envelopes: Vec<_> = headers.iter().map(|it| Envelope::from_header(it?)).collect();
        let manner = |row: usize| match &envelopes[row] {
            Some(envelope) => (true, envelope.header.as_deref(), written_at[row]),
            None => (false, headers.is_valid(row).then(|| headers.value(row)), written_at[row]),
        };
        let is_tombstone = |row: usize| envelopes[row].as_ref().is_some_and(|it| it.is_tombstone);
        let of_message = Target::of_message(maker.table, maker.zone);
        let (mut batches, mut reasons) = (Vec::new(), BTreeMap::new());
        let all: Vec<usize> = (0..count).collect();
        for run in
            all.chunk_by(|a, b| manner(*a) == manner(*b) && is_tombstone(*a) == is_tombstone(*b))
        {
            let (records, (is_message, header, written_at)) =
                (Records::new(run.iter().map(|it| raw.value(*it).as_bytes())), manner(run[0]));
            let mut target = if is_message { &of_message } else { &target }.clone();
            is_tombstone(run[0]).then(|| target.make_json());
            (is_message && header.is_none()).then(|| target.make_positional());
            match records.decode(&target, header, written_at) {
                Ok(mut decoded) => {
                    let rows: Vec<usize> =
                        decoded.places().map(|it| run[records.position(&it)]).collect();
                    let own = rows.iter().filter_map(|row| envelopes[*row].as_ref());
                    let failed = is_message
                        .then(|| envelope::fill(&mut decoded, maker.table, maker.zone, own));
                    let failed = failed.transpose()?.unwrap_or_default();
                    self.keep_defaults(maker, &mut decoded, &rows)?;
                    let (rows, rejects) = maker.rows_except(
                        decoded,
                        failed,
                        &Provenance { source: "", load: 0, sequence: 0 },
                    )?;
                    reasons.extend(
                        rejects.into_iter().map(|it| (run[records.position(&it.place)], it.reason)),
                    );
                    batches.push(rows);
                }
                Err(why) => reasons.extend(run.iter().map(|row| (*row, why.to_string()))),
            }
        }
        let passed: Vec<usize> = (0..count).filter(|row| !reasons.contains_key(row)).collect();
        let schema = &table.spec.schema;
        let mut columns = concat_batches(schema, &batches)?.columns().to_vec();
        for (name, values) in [
            (hidden::SOURCE, self.source),
            (hidden::LOAD, self.load),
            (hidden::INGESTED_AT, self.arrived_at),
        ] {
            columns[schema.index_of(name)?] = pick(values, passed.iter())?;
        }
        if let Ok(at) = schema.index_of(hidden::HEADER) {
            columns[at] = pick(self.header, passed.iter())?;
        }
        let is_drawn = |at: &usize| {
            maker.rules.is_volatile(*at) && maker.table.columns[*at].generated.is_some()
        };
        for (at, earlier) in (0..maker.table.columns.len())
            .filter(is_drawn)
            .filter_map(|at| Some((at, self.earlier?)))
        {
            columns[at] = pick(earlier.column(at), passed.iter())?;
        }
        let rows = RecordBatch::try_new(schema.clone(), columns)?;
        reasons.extend(object(&rows)?.into_iter().map(|(row, why)| (passed[row], why)));
        let [rows, _] = divide(&rows, |row| !reasons.contains_key(&passed[row]))?;

        let failed = |values| pick(values, reasons.keys());
        let rejects = vec![
            failed(self.raw)?,
            Arc::new(StringArray::from_iter_values(reasons.values())),
            failed(self.source)?,
            failed(self.line)?,
            failed(self.rejected_at)?,
            new_null_array(&DataType::Binary, reasons.len()),
            failed(self.load)?,
            failed(self.header)?,
        ];
        Ok(Reread { rows, rejects: RecordBatch::try_new(maker.rejected_schema.clone(), rejects)? })
    }

    /// `rows` are the positions of the decoded rows among all the records.
    fn keep_defaults(&self, maker: &RowMaker, decoded: &mut Decoded, rows: &[usize]) -> Result<()> {
        let read = maker.table.columns.iter().enumerate().filter(|(_, it)| it.generated.is_none());
        for (member, (at, _)) in read.enumerate() {
            let Some(earlier) = self.earlier.filter(|_| maker.rules.is_volatile(at)) else {
                continue;
            };
            if let Some(absent) = decoded.absent[member].take() {
                let before = pick(earlier.column(at), rows.iter())?;
                decoded.columns[member] = zip(&absent.into(), &before, &decoded.columns[member])?;
            }
        }
        Ok(())
    }

    /// What dates each line that has no year: its file's time, or else its arrival.
    fn written_at(&self, target: &Target, table: &Snapshot) -> Vec<Instant> {
        if target.options.format != Some(Format::Syslog) {
            return vec![0; self.raw.len()];
        }
        let files = table.ledger.files.iter();
        let modified: HashMap<i64, Instant> = files
            .flat_map(|it| it.loads().map(|load| (load, it.stamp.modified_nanos / 1000)))
            .collect();
        let loads = self.load.as_primitive::<Int64Type>().values().iter();
        let of_row = |(load, arrived): (&i64, &Instant)| {
            modified.get(load).copied().unwrap_or_else(|| Bucket::hour(target.zone).ceil(*arrived))
        };
        loads.zip(&instants(self.arrived_at, target.zone)).map(of_row).collect()
    }
}

fn pick<'a>(values: &ArrayRef, rows: impl Iterator<Item = &'a usize>) -> Result<ArrayRef> {
    Ok(take(values, &UInt32Array::from_iter_values(rows.map(|row| *row as u32)), None)?)
}
