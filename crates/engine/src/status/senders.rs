//! The agents, relays and topics that a table waits for, and what its topics have lost.

use std::collections::BTreeSet;

use penstock_ingest::Sender;
use penstock_store::{Ledger, PartitionState};
use penstock_timeline::{Instant, SECOND};
use penstock_wire::Partition;
use serde::Serialize;

use crate::troubles::Job;
use crate::{Engine, Time, databases, topics};

#[derive(Serialize)]
pub struct SenderStatus {
    pub name: String,
    pub state: SenderState,
    /// All that it had by this time is stored.
    pub through: Option<Time>,
    /// When it stops holding the table open, unless it makes progress.
    pub lets_go_at: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SenderState {
    Current,
    Behind,
    /// It has made no progress for `source_timeout`, and is no longer waited for.
    TimedOut,
}

impl Engine {
    /// Only a server knows them.
    pub(super) fn senders(&self, at: usize, now: Instant) -> Vec<SenderStatus> {
        let Some(writer) = self.writer.as_ref().filter(|_| self.serving.is_some()) else {
            return Vec::new();
        };
        let table = &self.project.definitions.tables[at];
        // Heartbeats come seconds apart, so some lag is no news.
        let usual = table.wait.clamp(3 * SECOND, 15 * SECOND);
        let status = |(name, sender): (String, Sender)| {
            let lets_go_at = sender.lets_go_at(table.source_timeout);
            let state = match sender.through {
                _ if now >= lets_go_at => SenderState::TimedOut,
                Some(through) if through >= now - usual => SenderState::Current,
                _ => SenderState::Behind,
            };
            SenderStatus {
                name,
                state,
                through: sender.through.map(Time),
                lets_go_at: Time(lets_go_at),
            }
        };
        writer.tables[at].intake.senders().into_iter().map(status).collect()
    }

    pub(super) fn held_by_senders(&self, at: usize, senders: &[SenderStatus]) -> Option<String> {
        let table = &self.project.definitions.tables[at];
        if let Some(why) = self.writer.as_ref()?.troubles.error(&table.name, Job::Follow) {
            let source = table
                .topic
                .as_ref()
                .map(topics::sender_name)
                .or(table.replica.as_ref().map(databases::sender_name));
            return Some(format!("cannot read the {}: {why}", source.unwrap_or_default()));
        }
        let behind = senders.iter().filter(|it| it.state == SenderState::Behind);
        let (last, others) =
            (behind.clone().min_by_key(|it| it.through.map(|it| it.0))?, behind.count() - 1);
        let others = if others > 0 { format!(" and {others} more") } else { String::new() };
        Some(format!("waiting for {}{others}", last.name))
    }
}

/// What has recently gone wrong with the topics that a table has messages of.
pub(super) fn topic_warnings(ledger: &Ledger, now: Instant) -> Vec<String> {
    let partitions =
        || ledger.sources.values().filter_map(|it| Some((it.partition.as_ref()?, it.heard_at)));
    let (mut warnings, recently) = (BTreeSet::new(), now - PartitionState::LOSS_SHOWN);
    for (PartitionState { partition, lost, .. }, heard_at) in partitions() {
        let (topic, number) = (&partition.topic, partition.number);
        if let Some((count, _)) = lost.filter(|(_, at)| *at > recently) {
            warnings.insert(format!(
                "{count} offsets of {topic}/{number} were deleted before they were read"
            ));
        }
        let is_successor = |(other, at): &(&PartitionState, Instant)| {
            *at >= heard_at
                && (other.partition.topic_id == partition.topic_id
                    || partition.topic_id != Partition::UNKNOWN_TOPIC_ID)
                && other.partition != *partition
                && other.partition.number == number
                && other.partition.topic == *topic
        };
        warnings.extend(partitions().filter(|_| heard_at > recently).find(is_successor).map(
            |(successor, _)| match successor.partition.topic_id == partition.topic_id {
                true => format!(
                    "the end of {topic}/{number} has moved back, so its brokers have lost messages"
                ),
                false => format!("the topic {topic} was deleted and made again"),
            },
        ));
    }
    warnings.into_iter().collect()
}

/// What has recently been left out of a keyed table.
pub(super) fn change_warnings(ledger: &Ledger, now: Instant) -> impl Iterator<Item = String> {
    let tallies = [
        (ledger.outdated.recent(now), "changes left out as older than their key's row"),
        (
            ledger.incomplete.recent(now),
            "changes whose unchanged value no earlier row had, so that it is NULL (REPLICA IDENTITY FULL prevents this)",
        ),
    ];
    tallies.into_iter().filter(|it| it.0 > 0).map(|(count, what)| format!("{what}: {count}"))
}
