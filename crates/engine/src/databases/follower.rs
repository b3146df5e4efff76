//! Stores what one database sends: snapshots, and then changes.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};
use bytes::Bytes;
use futures::executor::block_on;
use penstock_ingest::{LoadReport, Progress, Refusal};
use penstock_postgres::{Changes, Event, Feed};
use penstock_project::{Replica, Table};
use penstock_store::ReplicaState;
use penstock_store::threads::lock;
use penstock_wire::Heartbeat;

use super::sender_name;
use crate::Engine;
use crate::troubles::Job;

const PAUSE: Duration = Duration::from_millis(20);
/// How often a table without changes records how far it has come, so that the slot can move on.
const IDLE_MARK: Duration = Duration::from_secs(5);
/// `run` waits this long for the database to hear how far the lake is.
const FAREWELL: Duration = Duration::from_secs(1);

/// The tables of one connection, as they are being read.
pub(super) struct Follower<'a> {
    pub engine: &'a Engine,
    pub feed: Feed,
    pub tables: Vec<Followed<'a>>,
    pub progress: &'a dyn Progress,
}

pub(super) struct Followed<'a> {
    pub at: usize,
    pub table: &'a Table,
    pub replica: &'a Replica,
    pub marked_at: Instant,
    pub is_copied_again: bool,
    pub report: LoadReport,
}

impl Follower<'_> {
    pub fn read_to_end(mut self) -> Result<Vec<LoadReport>> {
        let (engine, started) = (self.engine, self.engine.stopwatch());
        while self.step(true)?.flatten().is_none() {
            engine.flush_due()?;
        }
        self.tables.iter().try_for_each(|it| engine.flush(it.at))?;
        let deadline = Instant::now() + FAREWELL;
        while !self.confirm()? && Instant::now() < deadline {
            std::thread::sleep(PAUSE / 4);
        }
        let conclude = |Followed { table, report, .. }| {
            engine.note_copy(&table.name, &started, &report);
            report
        };
        Ok(self.tables.into_iter().map(conclude).collect())
    }

    /// The slot gets only what is in the lake, as the log can be lost with its machine.
    fn confirm(&self) -> Result<bool> {
        let slots = &self.engine.writer()?.tables;
        let next = |it: &Followed| {
            slots[it.at].intake.stored().appended.ledger.replica.as_ref().map_or(0, |it| it.next)
        };
        let is_copying = self.tables.iter().any(|it| it.is_copied_again);
        Ok(is_copying || self.feed.confirm(self.tables.iter().map(next).min().unwrap_or(0)))
    }

    /// Stores the next event, if one comes soon. After changes, it gives the time that they reach.
    pub fn step(&mut self, is_last_at_end: bool) -> Result<Option<Option<i64>>> {
        self.confirm()?;
        match self.feed.next(PAUSE)? {
            Some(Event::Changes(changes)) => return self.store(changes, is_last_at_end).map(Some),
            Some(Event::Snapshot(table, state)) => self.copy(table, state)?,
            Some(Event::Notice(table, notice)) => self.tables[table].report.warnings.push(notice),
            Some(Event::Waiting(why)) => {
                self.progress.say(&format!("{}: {why}\n", self.tables[0].replica.source));
                let writer = self.engine.writer()?;
                for Followed { table, .. } in
                    self.tables.iter().filter(|_| self.engine.serving.is_some())
                {
                    writer.troubles.note(&table.name, Job::Follow, Some(why.clone()));
                }
            }
            Some(Event::GoneBack(table)) => {
                self.engine.change_table(self.tables[table].at, &(), |loader, stored| {
                    let intake = &self.engine.writer()?.tables[self.tables[table].at].intake;
                    loader.flush(stored, intake, self.engine.timekeeper.read().now)?;
                    let mut commit = stored.appended.begin("UPDATE");
                    commit.ledger.replica.iter_mut().for_each(|it| it.has_gone_back = true);
                    if commit.ledger != stored.appended.ledger {
                        stored.appended = stored.appended.commit(commit)?;
                    }
                    Ok(())
                })?
            }
            _ => {}
        }
        Ok(None)
    }

    fn copy(&mut self, table: usize, state: ReplicaState) -> Result<()> {
        let (Follower { engine, progress, .. }, followed) = (&*self, &self.tables[table]);
        let (engine, progress, writer, source) =
            (*engine, *progress, engine.writer()?, followed.replica.to_string());
        let (at, name, feed) =
            (followed.at, followed.table.name.clone(), Mutex::new(&mut self.feed));
        let next_piece = || loop {
            ensure!(!engine.winding_down.is_cancelled(), "the snapshot was stopped");
            match lock(&feed).next(PAUSE)? {
                Some(Event::Rows(lines)) => return Ok(Some(lines)),
                Some(Event::SnapshotEnd) => return Ok(None),
                Some(_) => bail!("the snapshot was cut short"),
                None => {}
            }
        };
        progress.say(&format!("{name}: copying {source}\n"));
        let _claim = writer.pacing.claim(&name);
        let report = engine.change_table(at, progress, |loader, stored| {
            loader.flush(stored, &writer.tables[at].intake, engine.timekeeper.read().now)?;
            loader.copy(
                stored,
                &source,
                std::iter::from_fn(|| next_piece().transpose()).fuse(),
                state,
            )
        })?;
        writer.custody.metrics.events_of(&name).add(report.accepted, report.rejected, 0);
        tracing::info!(table = %name, rows = report.accepted, "copied {source}");
        lock(&writer.custody.resnapshots).remove(&name);
        let followed = &mut self.tables[table];
        let warnings = std::mem::take(&mut followed.report.warnings);
        (followed.report, followed.is_copied_again) =
            (LoadReport { source_table: Some(source), warnings, ..report }, false);
        Ok(())
    }

    fn store(
        &mut self,
        Changes { tables, through }: Changes,
        is_last_at_end: bool,
    ) -> Result<Option<i64>> {
        let (engine, writer, mut waiting) = (self.engine, self.engine.writer()?, Vec::new());
        for (table, (lines, state)) in tables.into_iter().enumerate() {
            let Followed { at, marked_at, .. } = &mut self.tables[table];
            let is_due = marked_at.elapsed() >= IDLE_MARK || is_last_at_end && through.is_some();
            if !lines.is_empty()
                || is_due && writer.tables[*at].intake.replica().as_ref() != Some(&state)
            {
                waiting.push((table, Bytes::from(lines), state));
                *marked_at = Instant::now();
            }
        }
        while !waiting.is_empty() {
            let mut answers = Vec::new();
            for (table, lines, state) in &waiting {
                let Followed { at, replica, .. } = self.tables[*table];
                let lines = (&*replica.to_string(), lines.clone());
                answers.push(writer.tables[at].intake.submit_changes(
                    &*engine.intaker(at)?,
                    lines,
                    state.clone(),
                ));
            }
            for (batch, outcome) in std::mem::take(&mut waiting)
                .into_iter()
                .zip(block_on(futures::future::join_all(answers)))
            {
                let Followed { replica, report, .. } = &mut self.tables[batch.0];
                match outcome {
                    Ok(receipt) if receipt.records() == 0 => {}
                    Ok(receipt) => {
                        (report.accepted, report.rejected) = (
                            report.accepted + receipt.accepted,
                            report.rejected + receipt.rejected,
                        );
                        (report.source_table, report.keyed) = (Some(replica.to_string()), None);
                    }
                    Err(Refusal::MemoryFull) if !engine.winding_down.is_cancelled() => {
                        waiting.push(batch)
                    }
                    Err(refusal) => {
                        return Err(Error::new(refusal)).context("cannot store its changes");
                    }
                }
            }
            if !waiting.is_empty() {
                engine.flush_all()?;
                std::thread::sleep(PAUSE);
            }
        }
        for Followed { at, replica, .. } in &self.tables {
            let heartbeat = Heartbeat {
                sender: sender_name(replica),
                through,
                is_catching_up: true,
                ..Heartbeat::default()
            };
            engine.hear(*at, &heartbeat)?;
        }
        Ok(through)
    }
}
