//! Tables that are copies of PostgreSQL tables. Changes go through the log as requests do, so their
//! position is in the same commit as their rows.

mod follower;

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Result, anyhow};
use penstock_ingest::{LoadReport, Progress};
use penstock_postgres::{Address, Feed, Subscription, Wanted};
use penstock_project::{Diagnostic, Name, Replica, Table};
use penstock_store::threads::lock;
use penstock_wire::content_hash;

use crate::troubles::Job;
use crate::{Engine, TableRun};
use follower::{Followed, Follower};

/// What a database is called among its table's senders.
pub(crate) fn sender_name(replica: &Replica) -> String {
    format!("database {}", replica.source)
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
