//! Events that producers send, and their flush into the lake.

use anyhow::Result;
use penstock_ingest::Refusal;
use penstock_project::{Diagnostic, Format, Name, Table};
use penstock_wire::{Heartbeat, Parcel, Receipt, Request};

use crate::Engine;
use crate::troubles::Job;

/// Of rows in memory. A tail of this size makes a file of a good size.
const FLUSH_BYTES: usize = 64 << 20;

/// One for each parcel.
pub type Outcomes = Vec<Result<Receipt, Refusal>>;

impl Engine {
    /// The position of a table that can be loaded, or be sent events.
    pub(crate) fn table_named(&self, table: &str) -> Result<usize, Diagnostic> {
        let (name, definitions) = (Name::parse(table), &self.project.definitions);
        definitions.tables.iter().position(|table| table.name == name).ok_or_else(|| {
            let known = definitions.tables.iter().map(|table| table.name.to_string());
            match definitions.views.iter().any(|view| view.name == name) {
                true => Diagnostic::new(format!("`{name}` is a view, not a table")),
                false => Diagnostic::new(format!("unknown table `{table}`")).suggest(table, known),
            }
        })
    }

    /// Answers once the events are durable and can be queried. Unless it [`crate::is_quick`], it must not
    /// be polled on an async runtime.
    pub async fn ingest(&self, table: &str, request: Request) -> Result<Receipt, Refusal> {
        self.ingest_parcels(table, vec![Parcel::Events(request)]).await?.remove(0)
    }

    /// The same for several, which can share a sync.
    pub async fn ingest_parcels(
        &self,
        table: &str,
        parcels: Vec<Parcel>,
    ) -> Result<Outcomes, Refusal> {
        let at = self.table_named(table).map_err(|it| Refusal::UnknownTable(it.to_string()))?;
        self.ingest_into(at, parcels).await
    }

    pub(crate) async fn ingest_into(
        &self,
        at: usize,
        parcels: Vec<Parcel>,
    ) -> Result<Outcomes, Refusal> {
        let (slot, table) = (
            &self.writer().map_err(Refusal::failed)?.tables[at],
            &self.project.definitions.tables[at],
        );
        if table.is_its_files() {
            return Err(Refusal::Invalid(format!(
                "the `files` of `{}` are its whole content, so their next change would undo this request; \
                 edit them instead, or set on_change = 'append'",
                table.name
            )));
        }
        table.refuse_other_input().map_err(Refusal::Invalid)?;
        let (intaker, mut answers) = (self.intaker(at).map_err(Refusal::failed)?, Vec::new());
        for parcel in parcels {
            answers.push(match parcel {
                Parcel::Heartbeat(heartbeat) => {
                    self.hear(at, &heartbeat).map(|()| None).map_err(Refusal::failed)?
                }
                parcel => Some(slot.intake.submit(intaker.clone(), parcel)),
            });
        }
        let mut outcomes = Vec::new();
        for answer in answers {
            outcomes.push(match answer {
                Some(answer) => answer.await,
                None => Ok(Receipt::default()),
            });
        }
        Ok(outcomes)
    }

    pub(crate) fn hear(&self, at: usize, heartbeat: &Heartbeat) -> Result<()> {
        let timeout = self.project.definitions.tables[at].source_timeout;
        self.writer()?.tables[at].intake.hear(heartbeat, self.timekeeper.read().now, timeout);
        Ok(())
    }

    /// A server does this every second.
    pub fn review_senders(&self) -> Result<()> {
        let now = self.timekeeper.read().now;
        for (table, slot) in self.project.definitions.tables.iter().zip(&self.writer()?.tables) {
            slot.intake.review_senders(now, table.source_timeout);
        }
        Ok(())
    }

    /// It tells the sender of a bundle what it must know of the table.
    pub fn empty_receipt(&self, table: &str) -> Receipt {
        let format = self
            .table_named(table)
            .ok()
            .and_then(|at| self.project.definitions.tables[at].input.format);
        Receipt {
            is_ordered: self.is_keyed(table),
            is_csv: format == Some(Format::Csv),
            ..Receipt::default()
        }
    }

    fn is_keyed(&self, table: &str) -> bool {
        self.table_named(table).is_ok_and(|at| self.project.definitions.tables[at].is_keyed())
    }

    /// Why memory is not being freed, if a flush is failing.
    pub fn flush_troubles(&self) -> Vec<String> {
        self.writer.iter().flat_map(|writer| writer.troubles.describe(Job::Flush)).collect()
    }

    /// Flushes the tails that are large or old enough. A failure is tried again later.
    pub fn flush_due(&self) -> Result<()> {
        self.flush_due_among(|_| true)
    }

    pub(crate) fn flush_due_among(&self, is_wanted: fn(&Table) -> bool) -> Result<()> {
        let (writer, clock) = (self.writer()?, &self.session.lake.clock);
        let tables = self.project.definitions.tables.iter().zip(&writer.tables).enumerate();
        for (at, (table, slot)) in tables.filter(|(_, (table, _))| is_wanted(table)) {
            let (used, memory) = (writer.budget.used(), writer.budget.memory_bytes);
            let enough = if used > memory / 4 {
                FLUSH_BYTES.min(used / (2 * writer.tables.len()))
            } else {
                FLUSH_BYTES
            };
            // A fold can rewrite far more than it brings, so it rests in proportion.
            let (changes, started) =
                (table.is_keyed().then(|| table.name.changes()), clock.elapsed());
            let is_rested =
                || changes.is_none() || !writer.pacing.is_resting(changes.as_ref(), started);
            let is_due = slot.intake.backlog().is_some_and(|it| {
                it.bytes >= enough || it.age >= self.settings().flush_after && is_rested()
            });
            if is_due && !slot.is_busy() && !writer.troubles.is_backing_off(&table.name, Job::Flush)
            {
                let _ = self.flush(at);
                if let Some(changes) = changes {
                    let stored = slot.intake.stored().appended;
                    let rewritten =
                        stored.ledger.fold.iter().flat_map(|it| &it.add).map(|it| it.bytes).sum();
                    writer.pacing.rest_fold(
                        &changes,
                        clock.elapsed() - started,
                        rewritten,
                        clock.elapsed(),
                    );
                }
            }
        }
        Ok(())
    }

    /// Tries every table, and gives the first failure.
    pub fn flush_all(&self) -> Result<()> {
        let tables = self.writer()?.tables.iter().enumerate();
        let waiting = tables.filter(|(_, slot)| slot.intake.backlog().is_some());
        waiting.map(|(at, _)| self.flush(at)).fold(Ok(()), Result::and)
    }

    pub(crate) fn flush(&self, at: usize) -> Result<()> {
        let writer = self.writer()?;
        let (intake, name) = (&writer.tables[at].intake, &self.project.definitions.tables[at].name);
        writer.troubles.attempt(name, Job::Flush, || {
            let (now, started) = (self.timekeeper.read().now, self.stopwatch());
            self.change_table(at, &(), |loader, stored| loader.flush(stored, intake, now))?;
            writer.custody.metrics.flush_seconds.observe(started.milliseconds() / 1000.0);
            intake.trim()
        })
    }
}
