//! Tables that are copies of PostgreSQL tables. Changes go through the log as requests do, so their
//! position is in the same commit as their rows.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures::executor::block_on;
use penstock_ingest::{LoadReport, Progress, Refusal};
use penstock_postgres::{Address, Changes, Event, Feed, Subscription, Wanted};
use penstock_project::{Diagnostic, Name, Replica, Table};
use penstock_store::ReplicaState;
use penstock_store::threads::lock;
use penstock_wire::{Heartbeat, content_hash};

use crate::troubles::Job;
use crate::{Engine, TableRun};

const PAUSE: Duration = Duration::from_millis(20);
/// How often a table without changes records how far it has come, so that the slot can move on.
const IDLE_MARK: Duration = Duration::from_secs(5);
/// `run` waits this long for the database to hear how far the lake is.
const FAREWELL: Duration = Duration::from_secs(1);

/// What a database is called among its table's senders.
pub(crate) fn sender_name(replica: &Replica) -> String {
    format!("database {}", replica.source)
}

/// The tables of one connection, as they are being read.
struct Follower<'a> {
    engine: &'a Engine,
    feed: Feed,
    tables: Vec<Followed<'a>>,
    progress: &'a dyn Progress,
}

struct Followed<'a> {
    at: usize,
    table: &'a Table,
    replica: &'a Replica,
    marked_at: Instant,
    is_copied_again: bool,
    report: LoadReport,
}

impl Engine {
    fn copies<'a>(&'a self, source: &str) -> impl Iterator<Item = (usize, &'a Table, &'a Replica)> {
        let tables = self.project.definitions.tables.iter().enumerate();
        tables.filter_map(move |(at, it)| {
            Some((at, it, it.replica.as_ref().filter(|it| it.source == source)?))
        })
    }

    /// The names of the connections that tables are copied through.
    pub(crate) fn databases(&self) -> BTreeSet<String> {
        self.project
            .definitions
            .tables
            .iter()
            .filter_map(|it| Some(it.replica.as_ref()?.source.clone()))
            .collect()
    }

    /// The next `run` takes a new snapshot of these tables, or of all tables of these connections.
    pub fn resnapshot(&self, names: &[String]) -> Result<()> {
        let copies = || {
            self.project
                .definitions
                .tables
                .iter()
                .filter_map(|it| Some((&it.name, it.replica.as_ref()?)))
        };
        let mut wanted = Vec::new();
        for name in names {
            let (named, before) = (Name::parse(name), wanted.len());
            wanted.extend(
                copies()
                    .filter(|(table, it)| it.source == *name || **table == named)
                    .map(|it| it.0.clone()),
            );
            if wanted.len() == before {
                let known = copies().flat_map(|(table, it)| [table.to_string(), it.source.clone()]);
                let error = Diagnostic::new(format!(
                    "`{name}` is neither a copy of a PostgreSQL table nor its connection"
                ));
                return Err(error.suggest(name, known).into());
            }
        }
        let writer = self.writer()?;
        lock(&writer.custody.resnapshots).extend(wanted);
        copies().for_each(|(name, _)| writer.troubles.forget(name));
        Ok(())
    }

    fn awaits_snapshot(&self, table: &Name) -> bool {
        self.writer.as_ref().is_some_and(|it| lock(&it.custody.resnapshots).contains(table))
    }

    fn follower<'a>(&'a self, source: &str, progress: &'a dyn Progress) -> Result<Follower<'a>> {
        let (writer, mut tables, mut wanted) = (self.writer()?, Vec::new(), Vec::new());
        for (at, table, replica) in self.copies(source) {
            let (state, is_copied_again) =
                (writer.tables[at].intake.replica(), self.awaits_snapshot(&table.name));
            wanted.push(Wanted { table: table.clone(), state, is_copied_again });
            tables.push(Followed {
                at,
                table,
                replica,
                marked_at: Instant::now(),
                is_copied_again,
                report: LoadReport::default(),
            });
        }
        let connection = self.settings().postgres(tables[0].replica)?;
        // Two lakes must never share a slot, and a lake that is moved keeps its own.
        let known = wanted.iter().find_map(|it| Some(it.state.as_ref()?.slot().to_owned()));
        let word: String =
            source.to_lowercase().chars().filter(char::is_ascii_alphanumeric).take(30).collect();
        let lake = content_hash(self.folder.lake.as_os_str().as_encoded_bytes());
        let slot = connection
            .slot
            .clone()
            .or(known)
            .unwrap_or(format!("penstock_{word}_{:08x}", lake as u32));
        let subscription = Subscription {
            address: Address::of(connection)?,
            publication: connection.publication.clone().unwrap_or(slot.clone()),
            slot,
            tables: wanted,
            most_bytes: writer.budget.memory_bytes / 8,
            clock: self.session.lake.clock.clone(),
        };
        self.local.create()?;
        Ok(Follower { engine: self, feed: Feed::start(subscription)?, tables, progress })
    }

    /// What a server's thread does for a connection, until it fails or the engine winds down.
    pub(crate) fn follow_database(&self, source: &str) -> Result<()> {
        let (writer, names) = (self.writer()?, || self.copies(source).map(|it| &it.1.name));
        if names().any(|it| writer.troubles.is_backing_off(it, Job::Follow)) {
            return Ok(());
        }
        let (asked_for, note) =
            (names().filter(|it| self.awaits_snapshot(it)).count(), |error: Option<String>| {
                names().for_each(|name| writer.troubles.note(name, Job::Follow, error.clone()));
            });
        let follow = || {
            let mut follower = self.follower(source, &())?;
            let is_outdated =
                |it: &Followed| !it.is_copied_again && self.awaits_snapshot(&it.table.name);
            while !self.winding_down.is_cancelled() && !follower.tables.iter().any(is_outdated) {
                follower.step(false)?.inspect(|_| note(None));
                for Followed { table, report, .. } in &mut follower.tables {
                    report
                        .warnings
                        .drain(..)
                        .for_each(|it| tracing::warn!(table = %table.name, "{it}"));
                }
            }
            anyhow::Ok(())
        };
        let is_news = || names().filter(|it| self.awaits_snapshot(it)).count() > asked_for;
        if let Some(error) =
            follow().err().filter(|_| !self.winding_down.is_cancelled() && !is_news())
        {
            note(Some(format!("{error:#}")));
        }
        Ok(())
    }

    /// Reads what the `wanted` tables' databases held at `since`, or waits until the server has.
    pub(crate) fn read_databases(
        &self,
        is_wanted: impl Fn(&Table) -> bool,
        since: i64,
        runs: &mut [TableRun],
        progress: &dyn Progress,
    ) {
        for source in self.databases().iter().filter(|it| self.copies(it).any(|it| is_wanted(it.1)))
        {
            let read = match self.serving {
                Some(_) => self
                    .copies(source)
                    .map(|(at, _, replica)| self.await_copy(at, replica, since))
                    .collect(),
                None if self.copies(source).any(|it| runs[it.0].load.is_err()) => {
                    Err(anyhow!("another of its tables has failed"))
                }
                None => self.follower(source, progress).and_then(Follower::read_to_end),
            };
            let mut read = read.map(Vec::into_iter);
            for (at, ..) in
                self.copies(source).filter(|it| runs[it.0].load.is_ok()).collect::<Vec<_>>()
            {
                runs[at].load = match &mut read {
                    Ok(reports) => Ok(reports.next().unwrap_or_default()),
                    // The cause is told once.
                    Err(error) => Err(std::mem::replace(error, anyhow!("see above"))
                        .context(format!("cannot read the database {source}"))),
                };
            }
        }
    }

    fn await_copy(&self, at: usize, replica: &Replica, since: i64) -> Result<LoadReport> {
        let name = &self.project.definitions.tables[at].name;
        let is_copying = || {
            self.awaits_snapshot(name)
                || self.writer().is_ok_and(|it| it.tables[at].intake.replica().is_none())
        };
        self.await_sender(at, &sender_name(replica), since, is_copying)
            .map(|()| LoadReport::default())
    }
}

impl Follower<'_> {
    fn read_to_end(mut self) -> Result<Vec<LoadReport>> {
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
    fn step(&mut self, is_last_at_end: bool) -> Result<Option<Option<i64>>> {
        self.confirm()?;
        match self.feed.next(PAUSE)? {
            Some(Event::Changes(changes)) => return self.store(changes, is_last_at_end).map(Some),
            Some(Event::Snapshot(table, state)) => self.copy(table, state)?,
            Some(Event::Notice(table, notice)) => self.tables[table].report.warnings.push(notice),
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
