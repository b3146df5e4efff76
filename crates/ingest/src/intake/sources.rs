//! What a table has received of each source that sends its positions.

use std::collections::BTreeMap;

use penstock_store::{KnownFile, PartitionState, SourceState};
use penstock_timeline::{DAY, Instant, Range, RangeSet};
use penstock_wire::{Generation, Identity, Parcel, Partition, Request};
use serde::{Deserialize, Serialize};

use super::keys::Key;

/// Past this, the sources that are least likely to send again are forgotten.
const MAX_SOURCES: usize = 10_000;
/// A relay's spool may still hold a resend of a file that is gone.
const GONE_KEPT: i64 = 7 * DAY;
/// A topic's partitions can be far apart, and each holds every few lines of a file.
const MAX_RANGES: usize = 1 << 18;

/// Something whose positions count up.
pub(super) enum Stream {
    Named(String),
    Numbered(String),
    /// A request with a key that comes through a topic, until all of it has.
    Parts(Key),
    File(Generation),
    Partition(Partition),
}

/// A change to one source, as the log holds it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Delivery {
    pub source: String,
    #[serde(rename = "bytes")]
    pub first: Range,
    #[serde(default, skip_serializing_if = "RangeSet::is_empty")]
    pub more: RangeSet,
    pub at: Instant,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<KnownFile>,
    /// Another name that the source has from now on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    /// With how many offsets were lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<(Partition, u64)>,
    /// The source is forgotten.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_last: bool,
}

#[derive(Clone, Default)]
pub(super) struct Sources(pub BTreeMap<String, SourceState>);

/// No name that a producer gives has a newline.
fn file_key(generation: &str) -> String {
    format!("\n{generation}")
}

impl Sources {
    pub fn apply(&mut self, delivery: Delivery) {
        let Delivery { source: key, first, more, at, file, alias, partition, is_last } = delivery;
        if is_last {
            self.0.remove(&key);
            return;
        }
        if let Some(alias) = alias {
            let same_as = Some(key.clone());
            self.0.insert(alias, SourceState { same_as, heard_at: at, ..SourceState::default() });
        }
        let source = self.0.entry(key).or_default();
        let received: RangeSet = source.received.iter().chain([first]).chain(more.iter()).collect();
        source.received = match received.iter().count().checked_sub(MAX_RANGES) {
            Some(excess) => received.iter().skip(excess).collect(),
            None => received,
        };
        (source.heard_at, source.is_gone) = (at, source.is_gone && file.is_none());
        source.file = file.or(source.file.take());
        if let Some((partition, lost)) = partition {
            let state =
                source.partition.get_or_insert(PartitionState { partition, next: 0, lost: None });
            state.next = state.next.max(first.end);
            if lost > 0 {
                let recent = state.lost.filter(|(_, when)| at - when < PartitionState::LOSS_SHOWN);
                state.lost = Some((lost + recent.map_or(0, |it| it.0), at));
            }
        }
    }

    /// For records of several lines: how far the table has the parcel's file, from its offset on. A
    /// record that was sent before it had ended must be cut there again.
    pub fn received_to(&self, parcel: &Parcel) -> Option<i64> {
        let Parcel::Events(Request {
            identity: Identity::File { generation, offset, .. },
            record_start: Some(_),
            ..
        }) = parcel
        else {
            return None;
        };
        let source = self.0.get(&Draft::over(self).source_of(generation).0)?;
        Some(source.received.iter().find(|it| it.contains(*offset))?.end)
    }

    pub fn mark_gone(&mut self, generation: &str, now: Instant) {
        let mut key = Some(file_key(generation));
        while let Some(source) = key.and_then(|key| self.0.get_mut(&key)).filter(|it| !it.is_gone) {
            (source.is_gone, source.heard_at) = (true, now);
            key = source.same_as.clone();
        }
    }

    /// Keeps the state bounded as files come and go.
    pub fn prune(&mut self, now: Instant) {
        self.0.retain(|_, it| !it.is_gone || it.heard_at > now - GONE_KEPT);
        if let Some(excess @ 1..) = self.0.len().checked_sub(MAX_SOURCES) {
            let worth = |(key, it): (&String, &SourceState)| {
                (it.partition.is_some(), !it.is_gone, it.heard_at, key.clone())
            };
            let mut ranked: Vec<_> = self.0.iter().map(worth).collect();
            ranked.sort();
            for (.., key) in ranked.iter().take(excess).filter(|(is_partition, ..)| !is_partition) {
                self.0.remove(key);
            }
        }
    }
}

/// The sources as they will be once a group of requests is stored.
pub(super) struct Draft<'a> {
    stored: &'a Sources,
    changed: Sources,
}

impl<'a> Draft<'a> {
    pub fn over(stored: &'a Sources) -> Self {
        Draft { stored, changed: Sources::default() }
    }

    pub fn get(&self, key: &str) -> Option<&SourceState> {
        self.changed.0.get(key).or_else(|| self.stored.0.get(key))
    }

    pub fn apply(&mut self, delivery: Delivery) {
        let key = &delivery.source;
        if let Some(stored) = self.stored.0.get(key).filter(|_| !self.changed.0.contains_key(key)) {
            self.changed.0.insert(key.clone(), stored.clone());
        }
        self.changed.apply(delivery);
    }

    /// A delivery of nothing yet, to the source that `stream` is.
    pub fn delivery(&self, stream: &Stream, at: Instant) -> Delivery {
        let to = |source| Delivery {
            source,
            first: Range::new(0, 0),
            more: RangeSet::default(),
            at,
            file: None,
            alias: None,
            partition: None,
            is_last: false,
        };
        match stream {
            Stream::Named(name) => to(name.clone()),
            Stream::Parts(Key { hash: [low, high], body, .. }) => {
                to(format!("\n\n\n{low:x}-{high:x}-{body:x}"))
            }
            Stream::Numbered(name) => to(format!("\n\n{name}")),
            Stream::Partition(partition @ Partition { topic, topic_id, number, rewinds }) => {
                Delivery {
                    partition: Some((partition.clone(), 0)),
                    ..to(format!("{topic}\n{topic_id}\n{number}\n{rewinds}"))
                }
            }
            Stream::File(generation) => {
                let (source, alias) = self.source_of(generation);
                let Generation { agent, file: path, state, lines, .. } = generation.clone();
                // What has fewer lines than are known may yet prove to be another, and claims nothing.
                let file = match self.get(&source).and_then(|it| it.file.as_ref()) {
                    None => Some(KnownFile { agent, path, state, lines }),
                    Some(known)
                        if lines.len() > known.lines.len()
                            || lines == known.lines && state != known.state =>
                    {
                        Some(KnownFile { state, lines, ..known.clone() })
                    }
                    Some(_) => None,
                };
                Delivery { file, alias, ..to(source) }
            }
        }
    }

    /// Its key, and its own key if that is to become an alias. While an agent has its state, that
    /// says which generations are the same. A new state takes over those of the old one by their
    /// first lines, each at most once.
    fn source_of(&self, generation: &Generation) -> (String, Option<String>) {
        let agreement = |source: &SourceState| {
            Generation::agreement(&source.file.as_ref()?.lines, &generation.lines)
        };
        let mut own =
            file_key(&Generation::name(generation.lines[0], generation.state, generation.id));
        while let Some(source) = self.get(&own) {
            let key = source.same_as.as_ref().unwrap_or(&own);
            if self.get(key).and_then(agreement).is_some() {
                return (key.clone(), None);
            }
            // It was taken for another, which starts as it does.
            own.push('+');
        }
        let first_line = own.split('-').next().unwrap_or_default();
        let [stored, changed] = [self.stored, &self.changed].map(|it| {
            it.0.range(first_line.to_owned()..).take_while(|(key, _)| key.starts_with(first_line))
        });
        let unchanged = stored.filter(|(key, _)| !self.changed.0.contains_key(*key));
        let earlier = unchanged.chain(changed).filter_map(|(key, source)| {
            let (file, shared) = (source.file.as_ref()?, agreement(source)?);
            // One line is too little to go by, unless the name agrees, up to a rotation's ending.
            let is_namesake = generation.file.starts_with(&file.path);
            (file.agent == generation.agent
                && file.state != generation.state
                && !source.is_gone
                && (shared > 1 || is_namesake))
                .then_some((
                    (shared, shared == file.lines.len(), is_namesake, source.heard_at),
                    key,
                ))
        });
        match earlier.max() {
            Some((_, key)) => (key.clone(), Some(own)),
            None => (own, None),
        }
    }
}
