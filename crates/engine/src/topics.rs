//! Tables that read a Kafka topic. Messages go through the log as requests do, so their offsets are
//! in the same commit as their rows.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures::executor::block_on;
use penstock_ingest::{LoadReport, Refusal};
use penstock_kafka::{Place, Reader, Start, Subscription};
use penstock_project::{Diagnostic, Format, Metadata, Topic};
use penstock_store::PartitionState;
use penstock_wire::{Messages, Parcel, Receipt};

use crate::Engine;
use crate::troubles::Job;

/// `run` gives a topic up after this long without progress.
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(20);

/// What a topic is called among its table's senders.
pub(crate) fn sender_name(topic: &Topic) -> String {
    format!("topic {}", topic.name)
}

fn places<'a>(partitions: impl IntoIterator<Item = &'a PartitionState>) -> Vec<Place> {
    partitions.into_iter().map(|it| (it.partition.clone(), it.next)).collect()
}

impl Engine {
    pub(crate) fn topics(&self) -> impl Iterator<Item = (usize, &Topic)> {
        let tables = self.project.definitions.tables.iter().enumerate();
        tables.filter_map(|(at, table)| Some((at, table.topic.as_ref()?)))
    }

    pub(crate) fn start_of(&self, topic: &Topic) -> Result<Start, Diagnostic> {
        let (text, site) = topic
            .start_from
            .as_ref()
            .map_or((None, &topic.site), |(text, site)| (Some(&**text), site));
        Start::parse(text, self.zone()).map_err(|why| site.error(why))
    }

    fn open_topic(&self, at: usize, topic: &Topic) -> Result<Reader> {
        let (table, settings) = (&self.project.definitions.tables[at], self.settings());
        let project = settings.name.iter().map(|name| format!("{name}-")).collect::<String>();
        let subscription = Subscription {
            connection: settings.kafka(topic)?.clone(),
            root: self.project.root.clone(),
            topic: topic.name.clone(),
            group: topic.group.clone().unwrap_or(format!("penstock-{project}{}", table.name)),
            start: self.start_of(topic)?,
            is_avro: table.input.format == Some(Format::Avro),
            may_be_avro: table.is_debezium(),
            reads_keys: table.is_keyed()
                && table.columns.iter().all(|it| it.metadata != Some(Metadata::Key)),
        };
        self.local.create()?;
        let stored = places(&self.writer()?.tables[at].intake.partitions());
        Reader::open(&subscription, Some(stored), self.timekeeper.read().now)
    }

    /// Stores the next messages, if any come soon. Says whether any offset has moved.
    fn read_messages(&self, at: usize, reader: &mut Reader, total: &mut Receipt) -> Result<bool> {
        let batches = reader.read(self.timekeeper.read().now)?;
        self.store_messages(at, &batches, total).map(|()| !batches.is_empty())
    }

    /// Each batch is of another partition. A partition's messages are stored in their order, as it
    /// resumes after the last.
    fn store_messages(&self, at: usize, batches: &[Messages], total: &mut Receipt) -> Result<()> {
        let mut waiting: Vec<&Messages> = batches.iter().collect();
        while !waiting.is_empty() {
            let parcels = waiting.iter().map(|it| Parcel::Messages((*it).clone())).collect();
            let outcomes = block_on(self.ingest_into(at, parcels))?;
            for (batch, outcome) in std::mem::take(&mut waiting).into_iter().zip(outcomes) {
                match outcome {
                    Ok(receipt) => total.add(receipt),
                    Err(Refusal::MemoryFull) if !self.winding_down.is_cancelled() => {
                        waiting.push(batch)
                    }
                    Err(Refusal::TooLarge(_)) if let Some(halves) = batch.halves() => halves
                        .chunks(1)
                        .try_for_each(|half| self.store_messages(at, half, total))?,
                    Err(refusal) => return Err(refusal.into()),
                }
            }
            if !waiting.is_empty() {
                self.flush_all()?;
                std::thread::sleep(PAUSE);
            }
        }
        Ok(())
    }

    /// The group gets only what is in the lake, as the log can be lost with its machine.
    fn mirror(&self, at: usize, reader: &mut Reader, is_last: bool) -> Result<()> {
        let stored = self.writer()?.tables[at].intake.stored().appended;
        reader.commit(places(stored.ledger.sources.values().flat_map(|it| &it.partition)), is_last);
        Ok(())
    }

    /// Reads what the table's topic held at `since`, or waits until the server has.
    pub(crate) fn read_topic(&self, at: usize, since: i64, report: &mut LoadReport) -> Result<()> {
        let Some(topic) = &self.project.definitions.tables[at].topic else { return Ok(()) };
        let read = match self.serving {
            Some(_) => self.await_sender(at, &sender_name(topic), since, || false),
            None => self.read_to_end(at, topic, report),
        };
        read.with_context(|| format!("cannot read the topic {}", topic.name))
    }

    fn read_to_end(&self, at: usize, topic: &Topic, report: &mut LoadReport) -> Result<()> {
        let (mut reader, started) = (self.open_topic(at, topic)?, self.stopwatch());
        let (mut total, mut moved_at) = (Receipt::default(), Instant::now());
        while reader.through().is_none() {
            if self.read_messages(at, &mut reader, &mut total)? {
                moved_at = Instant::now();
                self.flush_due()?;
            } else if moved_at.elapsed() > PATIENCE {
                bail!("{}", reader.trouble.as_deref().unwrap_or("its brokers send nothing"));
            }
        }
        self.flush(at)?;
        self.mirror(at, &mut reader, true)?;
        let warnings = reader.notices.drain(..);
        report.warnings.extend(warnings.map(|it| format!("the topic {}: {it}", topic.name)));
        if total.records() > 0 {
            let Receipt { accepted, rejected, .. } = total;
            let own = LoadReport {
                accepted,
                rejected,
                topic: Some(topic.name.clone()),
                ..LoadReport::default()
            };
            (report.accepted, report.rejected) =
                (report.accepted + accepted, report.rejected + rejected);
            report.topic = own.topic.clone();
            self.note_load(&self.project.definitions.tables[at].name, started, &Ok(own));
        }
        Ok(())
    }

    /// Waits until a source that the server reads has come to `since`, and while it `is_busy`.
    pub(crate) fn await_sender(
        &self,
        at: usize,
        sender: &str,
        since: i64,
        is_busy: impl Fn() -> bool,
    ) -> Result<()> {
        let (writer, table) = (self.writer()?, &self.project.definitions.tables[at]);
        let is_behind = || {
            let sender = writer.tables[at].intake.senders().remove(sender);
            sender.is_some_and(|it| {
                it.through < Some(since)
                    && self.timekeeper.read().now < it.lets_go_at(table.source_timeout)
            })
        };
        while (is_behind() || is_busy()) && !self.winding_down.is_cancelled() {
            writer
                .troubles
                .error(&table.name, Job::Follow)
                .map_or(Ok(()), |why| Err(anyhow::Error::msg(why)))?;
            std::thread::sleep(PAUSE);
        }
        self.flush(at)
    }

    /// What a server's thread does for a table, until it fails or the engine winds down.
    pub(crate) fn follow_topic(&self, at: usize) -> Result<()> {
        let (writer, table) = (self.writer()?, &self.project.definitions.tables[at]);
        let topic = table.topic.as_ref().context("the table has no topic")?;
        if writer.troubles.is_backing_off(&table.name, Job::Follow) {
            return Ok(());
        }
        let follow = || {
            let mut reader = self.open_topic(at, topic)?;
            while !self.winding_down.is_cancelled() {
                self.read_messages(at, &mut reader, &mut Receipt::default())?;
                self.hear(at, &reader.heartbeat(sender_name(topic)))?;
                for notice in reader.notices.drain(..) {
                    tracing::warn!(table = %table.name, topic = topic.name, "{notice}");
                }
                writer.troubles.note(&table.name, Job::Follow, reader.trouble.clone());
                if reader.trouble.is_none() {
                    writer.custody.metrics.set_topic_lag(&table.name, reader.lag());
                    self.mirror(at, &mut reader, false)?;
                }
            }
            match reader.trouble {
                None => self.flush(at).and_then(|()| self.mirror(at, &mut reader, true)),
                Some(_) => Ok(()),
            }
        };
        let failure = follow().err().filter(|_| !self.winding_down.is_cancelled());
        writer.troubles.note(&table.name, Job::Follow, failure.map(|error| format!("{error:#}")));
        Ok(())
    }
}
