//! What one table's spool has yet to deliver. It does no I/O.

use std::collections::{BTreeMap, VecDeque};

use penstock_wal::Sequence;
use penstock_wire::Heartbeat;

use super::entry::Entry;

/// More than this stays on disk until its turn comes.
const MEMORY_BYTES: usize = 16 << 20;
/// Entries are sent together up to these.
const SHIPMENT_BYTES: usize = 4 << 20;
const SHIPMENT_PARCELS: usize = 4096;
const MAX_SENDERS: usize = 10_000;

#[derive(Default)]
pub(super) struct Queue {
    /// The last record of the log, and the last that has been in `waiting`.
    pub last: Sequence,
    pub loaded: Sequence,
    waiting: VecDeque<(Sequence, Entry)>,
    waiting_bytes: usize,
    /// The first record of each shipment under way, and its arrival.
    under_way: BTreeMap<u64, (Sequence, i64)>,
    shipments: u64,
    /// `None` until upstream has said.
    pub is_ordered: Option<bool>,
    pub is_csv: bool,
    /// Why the last attempt failed.
    pub failure: Option<String>,
    pub has_advanced: bool,
    /// Each sender's oldest and newest, with the record that must be delivered before it.
    heartbeats: BTreeMap<String, Vec<(Sequence, Heartbeat)>>,
    pub is_stopping: bool,
}

pub(super) struct Shipment {
    pub number: u64,
    pub entries: Vec<Entry>,
}

impl Queue {
    pub fn resume(delivered: Sequence, last: Sequence) -> Self {
        Queue { loaded: delivered, last, ..Queue::default() }
    }

    /// Takes a record if it is the next one, and there is room or nothing else.
    pub fn offer(&mut self, sequence: Sequence, entries: Vec<Entry>, is_from_disk: bool) {
        if sequence == self.loaded + 1 && (is_from_disk || self.waiting_bytes < MEMORY_BYTES) {
            self.waiting_bytes += entries.iter().map(|it| it.bundle.len()).sum::<usize>();
            self.waiting.extend(entries.into_iter().map(|entry| (sequence, entry)));
            self.loaded = sequence;
        }
    }

    pub fn must_load(&self) -> bool {
        self.waiting.is_empty() && self.loaded < self.last
    }

    /// Shipments overtake one another only where the table does not mind.
    pub fn next_shipment(&mut self, parallel: usize) -> Option<Shipment> {
        let most =
            if self.is_ordered == Some(false) && self.failure.is_none() { parallel } else { 1 };
        let (sequence, first) = self.waiting.front().filter(|_| self.under_way.len() < most)?;
        self.shipments += 1;
        self.under_way.insert(self.shipments, (*sequence, first.arrived_at));
        let (mut entries, mut bytes, mut parcels) = (Vec::new(), 0, 0);
        while let Some((_, entry)) = self.waiting.pop_front_if(|(_, next)| {
            (bytes, parcels) = (bytes + next.unpacked_bytes, parcels + next.parcels);
            entries.is_empty() || bytes <= SHIPMENT_BYTES && parcels <= SHIPMENT_PARCELS
        }) {
            self.waiting_bytes -= entry.bundle.len();
            entries.push(entry);
        }
        Some(Shipment { number: self.shipments, entries })
    }

    pub fn finish(&mut self, shipment: &Shipment) {
        self.under_way.remove(&shipment.number);
        self.has_advanced = true;
    }

    /// The first record in memory that is not delivered, and its arrival.
    pub fn oldest(&self) -> Option<(Sequence, i64)> {
        let waiting = self.waiting.front().map(|(sequence, entry)| (*sequence, entry.arrived_at));
        self.under_way.values().next().copied().or(waiting)
    }

    /// Every record up to this one is delivered.
    pub fn delivered(&self) -> Sequence {
        self.oldest().map_or(self.loaded, |(sequence, _)| sequence - 1)
    }

    /// A heartbeat speaks for what its sender has spooled, so it must not overtake that.
    pub fn hold(&mut self, mut heartbeat: Heartbeat) {
        if self.heartbeats.len() < MAX_SENDERS {
            let held = self.heartbeats.entry(heartbeat.sender.clone()).or_default();
            heartbeat.gone.extend(held.drain(held.len().min(1)..).flat_map(|(_, it)| it.gone));
            heartbeat.gone.truncate(MAX_SENDERS);
            held.push((self.last, heartbeat));
        }
    }

    pub fn release_heartbeats(&mut self) -> Vec<Heartbeat> {
        let (delivered, mut released) = (self.delivered(), Vec::new());
        self.heartbeats.retain(|_, held| {
            released
                .extend(held.extract_if(.., |(after, _)| *after <= delivered).map(|(_, it)| it));
            !held.is_empty()
        });
        released
    }
}
