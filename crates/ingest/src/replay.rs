//! Runs kept records through today's definition. Rows and rejects change places in one commit and
//! its pair, so no record is stored twice or lost.

mod keyed;
mod reread;

use anyhow::{Result, bail, ensure};
use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{filter_record_batch, not};
use arrow::datatypes::Int64Type;
use penstock_project::{Format, hidden};
use penstock_store::{Arrivals, TableWriter, Written, instants, ranges_of};
use penstock_timeline::RangeSet;

use crate::rows::RowMaker;
use crate::{Input, LoadReport, Loader, NOTES_SHOWN, RejectNote, Selection, Stored, rejects};
use keyed::Upserts;
use reread::{Kept, Reread};

#[derive(Debug, Default)]
pub struct ReplayReport {
    pub accepted: u64,
    pub rejected: u64,
    /// Rows in the range that were stored without `keep_raw`, and stay as they are.
    pub without_raw: u64,
    pub first_rejects: Vec<RejectNote>,
}

impl ReplayReport {
    fn count(&mut self, reread: &Reread) {
        let rejects = &reread.rejects;
        self.accepted += reread.rows.num_rows() as u64;
        self.rejected += rejects.num_rows() as u64;
        let text = |name, row| rejects[name].as_string::<i32>().value(row).to_owned();
        let note = |row| RejectNote {
            source: text("source", row),
            line: rejects["line"].as_primitive::<Int64Type>().value(row) as u64,
            reason: text("reason", row),
        };
        let room = NOTES_SHOWN - self.first_rejects.len();
        self.first_rejects.extend((0..rejects.num_rows().min(room)).map(note));
    }
}

/// The rows that are `chosen`, and the others.
fn divide(batch: &RecordBatch, chosen: impl FnMut(usize) -> bool) -> Result<[RecordBatch; 2]> {
    let chosen = BooleanArray::from(BooleanBuffer::collect_bool(batch.num_rows(), chosen));
    Ok([filter_record_batch(batch, &chosen)?, filter_record_batch(batch, &not(&chosen)?)?])
}

impl Loader<'_> {
    /// Whether a record is CSV that was stored before headers were kept, and so cannot be read.
    fn lacks_header(&self, rows: &RecordBatch, source: &str, row: usize) -> bool {
        let by_name = || Format::from_path(rows[source].as_string::<i32>().value(row).as_ref());
        rows[hidden::HEADER].is_null(row)
            && !self.table.input.headerless
            && self.table.input.format.or_else(by_name) == Some(Format::Csv)
    }

    /// Stores the rejected records that now pass. The others stay, with today's reason.
    pub fn replay(&self, stored: &mut Stored) -> Result<ReplayReport> {
        self.complete(stored)?;
        ensure!(
            self.table.replica.is_none(),
            "`{name}` is a copy, and its source may have changed since\nhelp: copy it again with `penstock run --resnapshot {name}`",
            name = self.table.name
        );
        let (table, rejected) = (&*stored.appended, &*stored.rejected);
        let maker = RowMaker::new(self.table, self.rules, table, rejected);
        let [rows, left] = [table, rejected].map(|it| TableWriter::new(it, &it.spec));
        let mut upserts =
            self.table.is_keyed().then(|| Upserts::new(self.table, table)).transpose()?;
        let (mut report, mut removed) = (ReplayReport::default(), Vec::new());
        self.progress.start(&format!("replaying {}", self.table.name), rejected.bytes());
        for (sequence, file) in (0..).zip(&rejected.files) {
            ensure!(!(self.is_stopped)(), "the replay was stopped");
            let (mut staying, mut has_changed) = (Vec::new(), false);
            for batch in rejected.read(file)? {
                let batch = batch?;
                let [text, unreadable] = divide(&batch, |row| {
                    // Avro in Confluent's framing starts with a zero, and needs its registry.
                    batch[hidden::RAW_BYTES].is_null(row)
                        && !batch["raw"].as_string::<i32>().value(row).starts_with('\0')
                        && !self.lacks_header(&batch, "source", row)
                })?;
                let kept = Kept {
                    raw: &text["raw"],
                    header: &text[hidden::HEADER],
                    source: &text["source"],
                    line: &text["line"],
                    load: &text[hidden::LOAD],
                    arrived_at: &text["rejected_at"],
                    rejected_at: &text["rejected_at"],
                    earlier: None,
                };
                let is_outdated = |rows: &RecordBatch| {
                    upserts.as_ref().map_or(Ok(Vec::new()), |it| it.outdated(rows))
                };
                let reread = kept.reread(&maker, table, is_outdated)?;
                report.count(&reread);
                report.rejected += unreadable.num_rows() as u64;
                has_changed |= *reread.rejects["reason"] != *text["reason"];
                staying.extend([reread.rejects, unreadable]);
                match &mut upserts {
                    Some(upserts) => upserts.rows.push(reread.rows),
                    None => rows.push(sequence, maker.arriving(reread.rows)?)?,
                }
            }
            if has_changed {
                removed.push(file.clone());
                staying.into_iter().try_for_each(|batch| left.push(sequence, batch))?;
            }
            self.progress.advance(file.bytes);
        }
        if removed.is_empty() {
            return Ok(report);
        }
        let mut commit = table.begin("REPLAY");
        match upserts {
            Some(upserts) => upserts.write(self, stored, &maker, &mut commit)?,
            None => {
                Written { files: commit.add, touched: commit.changed } =
                    rows.finish(self.threads)?
            }
        }
        let Arrivals { loaded, sent } = &mut commit.ledger.arrived;
        [*loaded, *sent] = [*loaded, *sent].map(|it| it.max(Some(maker.now)));
        rejects::pair(&mut commit, table, left.finish(self.threads)?.files, removed);
        stored.appended = table.commit(commit)?;
        self.complete(stored).map(|()| report)
    }

    /// For a keyed table whose `files` are its whole content: reads them again.
    pub fn reload(&self, stored: &mut Stored, inputs: Vec<Input>) -> Result<ReplayReport> {
        let mut commit = stored.appended.begin("REPLAY");
        commit.ledger.files_are_whole = false;
        stored.appended = stored.appended.commit(commit)?;
        let LoadReport { keyed, rejected, first_rejects, .. } =
            self.load(stored, inputs, Selection::Pattern)?;
        let accepted = keyed.map_or(0, |keys| keys.inserted + keys.updated);
        Ok(ReplayReport { accepted, rejected, first_rejects, without_raw: 0 })
    }

    /// Reads the rows in `ranges` again from their `_raw`. One that no longer passes is rejected.
    pub fn reparse(&self, stored: &mut Stored, ranges: &RangeSet) -> Result<ReplayReport> {
        self.complete(stored)?;
        let (table, rejected, name) = (&*stored.appended, &*stored.rejected, &self.table.name);
        let Some(time) = table.spec.time_position().filter(|_| !self.table.is_keyed()) else {
            bail!(
                "`{name}` is keyed, and holds only the latest rows; load or send them again instead"
            );
        };
        ensure!(
            self.table.input.keep_raw,
            "`{name}` keeps no raw records to read again\nhelp: keep_raw = true keeps them from now on"
        );
        let maker = RowMaker::new(self.table, self.rules, table, rejected);
        let [rows, bad_rows] = [table, rejected].map(|it| TableWriter::new(it, &it.spec));
        let (mut report, mut commit) = (ReplayReport::default(), table.begin("REPARSE"));
        commit.remove = table.files_within(ranges).cloned().collect();
        self.progress
            .start(&format!("reparsing {name}"), commit.remove.iter().map(|it| it.bytes).sum());
        for (sequence, file) in (0..).zip(&commit.remove) {
            ensure!(!(self.is_stopped)(), "the replay was stopped");
            for batch in table.read(file)? {
                let batch = batch?;
                let times = instants(batch.column(time), maker.zone);
                let [within, outside] = divide(&batch, |row| ranges.contains(times[row]))?;
                let [old, without_raw] = divide(&within, |row| {
                    within[hidden::RAW].is_valid(row)
                        && !self.lacks_header(&within, hidden::SOURCE, row)
                })?;
                let arrived_at = &old[hidden::INGESTED_AT];
                let no_line: ArrayRef =
                    new_null_array(&arrow::datatypes::DataType::Int64, old.num_rows());
                let kept = Kept {
                    raw: &old[hidden::RAW],
                    header: &old[hidden::HEADER],
                    source: &old[hidden::SOURCE],
                    line: &no_line,
                    load: &old[hidden::LOAD],
                    arrived_at,
                    earlier: Some(&old),
                    rejected_at: &maker
                        .now(old.schema().field_with_name(hidden::INGESTED_AT)?, old.num_rows()),
                };
                let reread = kept.reread(&maker, table, |_| Ok(Vec::new()))?;
                report.count(&reread);
                report.without_raw += without_raw.num_rows() as u64;
                for times in [old.column(time), reread.rows.column(time)] {
                    commit.changed = commit.changed.union(&ranges_of(times, maker.zone));
                }
                bad_rows.push(sequence, reread.rejects)?;
                [outside, without_raw, reread.rows]
                    .into_iter()
                    .try_for_each(|it| rows.push(sequence, it))?;
            }
            self.progress.advance(file.bytes);
        }
        let (limit, records) = (self.table.max_rejected, report.accepted + report.rejected);
        if limit.is_exceeded(report.rejected, records) {
            let notes: String =
                report.first_rejects.iter().map(|note| format!("\n  {note}")).collect();
            bail!(
                "{} of the {records} records would be rejected, which is over max_rejected = '{limit}', \
                 so nothing was changed{notes}",
                report.rejected
            );
        }
        if records > 0 {
            commit.add = rows.finish(self.threads)?.files;
            rejects::pair(&mut commit, table, bad_rows.finish(self.threads)?.files, Vec::new());
            stored.appended = table.commit(commit)?;
        }
        self.complete(stored).map(|()| report)
    }
}
