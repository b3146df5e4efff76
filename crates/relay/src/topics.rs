//! Carries a site's topic to a table. Its consumer group holds the offsets that have been taken.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};
use penstock_kafka::{Place, Reader, Start, Subscription};
use penstock_project::{Connection, Topic};
use penstock_timeline::Zone;
use penstock_wire::{Backoff, Parcel, now, table_name};

use crate::settings::{RouteSettings, SourceSettings};
use crate::{Load, Relay, Settings};

const REPORT_EVERY: Duration = Duration::from_secs(1);

/// On a thread of its own.
pub(crate) fn carry(relay: Arc<Relay>, settings: &Settings, source: &SourceSettings) -> Result<()> {
    let Connection::Kafka(connection) = settings.connection(&source.source)?.clone() else {
        bail!("the connection `{}` is not of type kafka", source.source);
    };
    ensure!(Topic::is_name(&source.topic), Topic::NAME_RULE);
    ensure!(
        source.format.is_none() || connection.schema_registry.is_some(),
        "Avro messages need a `schema_registry` in their connection"
    );
    let table = table_name(&source.table).map_err(Error::msg)?;
    let is_loop = |it: &RouteSettings| {
        it.to == source.source && it.topic.as_ref().unwrap_or(&table) == &source.topic
    };
    ensure!(
        !settings.routes.get(relay.routes.position_of(&table)?).is_some_and(is_loop),
        "the route of `{table}` leads back to the topic that it is read from"
    );
    let start = Start::parse(source.start_from.as_deref(), Zone::UTC).map_err(Error::msg)?;
    let subscription = Subscription {
        connection: *connection,
        root: settings.root.clone(),
        topic: source.topic.clone(),
        group: source.group.clone().unwrap_or(format!("penstock-relay-{table}")),
        start,
        is_avro: source.format.is_some(),
        may_be_avro: false,
        reads_keys: true,
    };
    subscription.check().with_context(|| format!("in the connection `{}`", source.source))?;
    let mut carrier = Carrier {
        relay,
        table,
        subscription,
        taken: None,
        backoff: Backoff::default(),
        complaint: None,
    };
    std::thread::spawn(move || {
        while let Err(error) = carrier.follow() {
            carrier.pause_for(format!("{error:#}"), Duration::ZERO);
        }
    });
    Ok(())
}

struct Carrier {
    relay: Arc<Relay>,
    table: String,
    subscription: Subscription,
    /// How far this process has come, which the group may not know.
    taken: Option<Vec<Place>>,
    backoff: Backoff,
    complaint: Option<String>,
}

impl Carrier {
    fn complain(&mut self, complaint: Option<String>) {
        if let Some(new) = complaint.as_ref().filter(|_| complaint != self.complaint) {
            tracing::warn!(topic = self.subscription.topic, "{new}");
        }
        self.complaint = complaint;
    }

    fn pause_for(&mut self, complaint: String, least: Duration) {
        self.complain(Some(complaint));
        std::thread::sleep(self.backoff.pause().max(least));
    }

    fn follow(&mut self) -> Result<()> {
        let (mut reader, mut reported_at) =
            (Reader::open(&self.subscription, self.taken.clone(), now())?, None::<Instant>);
        self.taken = Some(reader.places());
        while !self.relay.is_stopping.load(Ordering::Relaxed) {
            let parcels: Vec<Parcel> =
                reader.read(now())?.into_iter().map(Parcel::Messages).collect();
            reader
                .notices
                .drain(..)
                .for_each(|notice| tracing::warn!(topic = self.subscription.topic, "{notice}"));
            while !parcels.is_empty() {
                match self.relay.receive(&self.table, Load::Parcels(parcels.clone())) {
                    Ok(receipt) if receipt.refused.is_empty() => break,
                    Ok(receipt) => self.pause_for(
                        format!("refused: {}", receipt.refused[0].error),
                        Duration::ZERO,
                    ),
                    Err(failure) => self.pause_for(failure.error, failure.retry_after),
                }
            }
            self.taken = Some(reader.places());
            self.complain(reader.trouble.clone());
            self.backoff = Backoff::default();
            if reported_at.is_none_or(|it| it.elapsed() >= REPORT_EVERY) && reader.trouble.is_none()
            {
                reader.commit(reader.places(), false);
                let heartbeat = reader
                    .heartbeat(format!("topic {} at {}", self.subscription.topic, self.relay.name));
                let _ = self
                    .relay
                    .receive(&self.table, Load::Parcels(vec![Parcel::Heartbeat(heartbeat)]));
                reported_at = Some(Instant::now());
            }
        }
        Ok(())
    }
}
