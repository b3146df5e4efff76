//! Makes a table equal to a snapshot of its source, in one commit.

use std::sync::Mutex;

use anyhow::{Result, bail, ensure};
use penstock_decode::{Body, Target};
use penstock_store::threads::{lock, on_threads};
use penstock_store::{ReplicaState, TableWriter};

use crate::rows::{Provenance, RowMaker};
use crate::{LoadReport, Loader, NOTES_SHOWN, RejectNote, Stored, keyed, rejects};

impl Loader<'_> {
    /// `pieces` are JSON lines. Nothing may be left in the table's log.
    pub fn copy(
        &self,
        stored: &mut Stored,
        source: &str,
        pieces: impl Iterator<Item = Result<Vec<u8>>> + Send,
        state: ReplicaState,
    ) -> Result<LoadReport> {
        let Stored { appended: changes, rejected, folded: Some(folded) } = &*stored else {
            bail!("the table has no key")
        };
        let maker = RowMaker::new(self.table, self.rules, changes, rejected);
        let [rows, bad_rows] = [changes, rejected].map(|it| TableWriter::new(it, &it.spec));
        let (target, mut commit) = (Target::of(self.table, maker.zone), changes.begin("SNAPSHOT"));
        let (pieces, report) = (Mutex::new((0..).zip(pieces)), Mutex::new(LoadReport::default()));
        on_threads(self.threads, || {
            loop {
                ensure!(!(self.is_stopped)(), "the snapshot was stopped");
                let Some((sequence, piece)) = lock(&pieces).next() else { return Ok(()) };
                let from = Provenance { source, load: 0, sequence };
                Body::of_json_lines(piece?.into()).decode(&target, maker.now, |decoded, _| {
                    let (batch, rejects) = maker.rows(decoded, &from)?;
                    let mut report = lock(&report);
                    report.accepted += batch.num_rows() as u64;
                    report.rejected += rejects.len() as u64;
                    let notes = rejects.iter().take(NOTES_SHOWN - report.first_rejects.len());
                    report.first_rejects.extend(notes.map(|it| RejectNote {
                        source: source.into(),
                        line: 0,
                        reason: it.reason.clone(),
                    }));
                    drop(report);
                    bad_rows.push(sequence, maker.rejects(&rejects, &from)?)?;
                    anyhow::Ok(rows.push(sequence, batch)?)
                })?;
            }
        })?;
        let mut report = std::mem::take(&mut *lock(&report));
        let (limit, records) = (self.table.max_rejected, report.accepted + report.rejected);
        if limit.is_exceeded(report.rejected, records) {
            let notes: String =
                report.first_rejects.iter().map(|note| format!("\n  {note}")).collect();
            bail!(
                "{} of the {records} rows of {source} were rejected, which is over max_rejected = '{limit}', \
                 so nothing was copied{notes}\nhelp: check the table's columns, or raise max_rejected",
                report.rejected
            );
        }
        report.keyed = Some(keyed::apply_loaded(
            self,
            [changes, folded],
            rows,
            true,
            |_| Ok(()),
            &mut commit,
        )?);
        // The snapshot has every row that was rejected before, or a later one.
        rejects::pair(
            &mut commit,
            changes,
            bad_rows.finish(self.threads)?.files,
            rejected.files.clone(),
        );
        commit.ledger.replica = Some(state);
        stored.appended = changes.commit(commit)?;
        self.complete(stored).map(|()| report)
    }
}
