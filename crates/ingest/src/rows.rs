//! Decoded columns to the rows that are stored: rules applied, hidden columns added.

mod changes;

use std::fmt::Write;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::*;
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Field, SchemaRef};
use penstock_decode::{Decoded, Reject};
use penstock_project::{Table, hidden};
use penstock_store::{Snapshot, instants};
use penstock_timeline::{Instant, NULL_TIME, Zone};

use crate::{Failures, RowRules};
use changes::Changes;

pub(crate) struct RowMaker<'a> {
    pub table: &'a Table,
    pub rules: &'a dyn RowRules,
    pub floor: Option<Instant>,
    schema: SchemaRef,
    pub rejected_schema: SchemaRef,
    pub zone: Zone,
    pub now: Instant,
}

/// Where a piece of input came from.
pub(crate) struct Provenance<'a> {
    pub source: &'a str,
    pub load: i64,
    /// Its place among all the pieces of this load.
    pub sequence: u64,
}

impl<'a> RowMaker<'a> {
    pub fn new(
        table: &'a Table,
        rules: &'a dyn RowRules,
        stored: &Snapshot,
        rejected: &Snapshot,
    ) -> Self {
        let (schema, rejected_schema) = (stored.spec.schema.clone(), rejected.spec.schema.clone());
        RowMaker {
            table,
            rules,
            floor: stored.ledger.floor,
            schema,
            rejected_schema,
            zone: stored.lake.zone,
            now: stored.lake.clock.now(),
        }
    }

    pub fn rows(&self, decoded: Decoded, from: &Provenance) -> Result<(RecordBatch, Vec<Reject>)> {
        self.rows_except(decoded, Vec::new(), from)
    }

    /// The `failed` rows are rejected for the reason given.
    pub fn rows_except(
        &self,
        mut decoded: Decoded,
        failed: Vec<(usize, String)>,
        from: &Provenance,
    ) -> Result<(RecordBatch, Vec<Reject>)> {
        let (table, rows) = (self.table, decoded.rows());
        let mut changes = Changes::of(table, &decoded);
        let (declared, mut failures) =
            self.rules.apply(&decoded.columns, &decoded.absent, &mut changes.unchanged)?;
        changes.review(&declared, &mut failures);
        failures.extend(failed);
        self.check_times(&declared, &mut failures);
        let added = self.schema.fields()[declared.len()..].iter().map(|field| {
            match field.name().as_str() {
                hidden::OPERATION => changes.operations(),
                hidden::CHANGED_AT => changes.times(&declared, field, self.zone),
                hidden::POSITION if let Some(positions) = changes.positions() => positions,
                hidden::INGESTED_AT => self.now(field, rows),
                hidden::SOURCE => repeat_text(from.source, rows),
                hidden::EXTRA => decoded.extra.clone(),
                hidden::RAW if table.input.keep_raw => decoded.raw(),
                hidden::HEADER
                    if let Some(header) =
                        decoded.header.as_ref().filter(|_| table.input.keep_raw) =>
                {
                    repeat_text(header, rows)
                }
                // Until they become changes, keyed rows carry their order, so that the last one wins.
                hidden::LOAD if table.is_keyed() => Arc::new(Int64Array::from_iter_values(
                    ((from.sequence as i64) << 32..).take(rows),
                )),
                hidden::LOAD => Arc::new(Int64Array::from_value(from.load, rows)),
                _ => new_null_array(field.data_type(), rows),
            }
        });
        let columns = declared.iter().cloned().chain(added).collect();
        let mut batch = RecordBatch::try_new(self.schema.clone(), columns)?;
        if !failures.is_empty() {
            let kept = BooleanBuffer::collect_bool(rows, |row| !failures.contains_key(&row));
            batch = filter_record_batch(&batch, &kept.into())?;
            failures.into_iter().for_each(|(row, reason)| decoded.reject(row, reason));
        }
        Ok((batch, decoded.into_rejects()))
    }

    /// A producer with a wild clock must not scatter files over the centuries, and an event must
    /// not land where its neighbours have expired, as no view would count it.
    fn check_times(&self, columns: &[ArrayRef], failures: &mut Failures) {
        let Some(time) = self.table.time else { return };
        let floor = self.floor.unwrap_or(NULL_TIME);
        let allowed = floor..=self.now.saturating_add(self.table.max_future);
        for (row, &instant) in instants(&columns[time], self.zone).iter().enumerate() {
            if !allowed.contains(&instant) && instant != NULL_TIME {
                let why = match instant < floor {
                    true => format!(
                        "past the `retention`: rows before {} have expired",
                        self.zone.format(floor)
                    ),
                    false => "further in the future than `max_future` allows".into(),
                };
                let (name, time) =
                    (&self.table.columns[time].member.name, self.zone.format(instant));
                failures.entry(row).or_insert(format!("column `{name}`: {time} is {why}"));
            }
        }
    }

    pub fn now(&self, field: &Field, rows: usize) -> ArrayRef {
        Arc::new(
            TimestampMicrosecondArray::from_value(self.now, rows)
                .with_data_type(field.data_type().clone()),
        )
    }

    /// Replayed rows arrive now, unless their arrival is their time and has not expired.
    pub fn arriving(&self, rows: RecordBatch) -> Result<RecordBatch> {
        let (at, mut columns) =
            (self.schema.index_of(hidden::INGESTED_AT)?, rows.columns().to_vec());
        let stands = |first: &Instant| self.table.time.is_none() && self.floor <= Some(*first);
        let times = instants(&columns[at], self.zone);
        let times = times.iter().map(|first| if stands(first) { *first } else { self.now });
        let times = TimestampMicrosecondArray::from_iter_values(times);
        columns[at] = Arc::new(times.with_data_type(columns[at].data_type().clone()));
        Ok(RecordBatch::try_new(rows.schema(), columns)?)
    }

    pub fn rejects(&self, rejects: &[Reject], from: &Provenance) -> Result<RecordBatch> {
        let not_text = rejects.iter().map(|it| str::from_utf8(&it.raw).is_err().then_some(&it.raw));
        let columns: Vec<ArrayRef> = vec![
            Arc::new(StringArray::from_iter_values(rejects.iter().map(|it| readable(&it.raw)))),
            Arc::new(StringArray::from_iter_values(rejects.iter().map(|it| &it.reason))),
            repeat_text(from.source, rejects.len()),
            Arc::new(Int64Array::from_iter_values(rejects.iter().map(|it| it.line as i64))),
            self.now(self.rejected_schema.field(4), rejects.len()),
            Arc::new(BinaryArray::from_iter(not_text)),
            Arc::new(Int64Array::from_value(from.load, rejects.len())),
            Arc::new(StringArray::from_iter(rejects.iter().map(|it| it.header.as_deref()))),
        ];
        Ok(RecordBatch::try_new(self.rejected_schema.clone(), columns)?)
    }
}

fn repeat_text(text: &str, rows: usize) -> ArrayRef {
    Arc::new(StringArray::new_repeated(text, rows))
}

/// Text, with `\xNN` for each byte that is not UTF-8.
fn readable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}
