//! The idempotency keys that a table remembers.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use anyhow::{Context, Result};
use penstock_store::{KeyFile, Snapshot};
use penstock_timeline::{DAY, Instant};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

/// A key is remembered this long, unless `MOST` newer ones follow it.
const WINDOW: i64 = DAY;
const MOST: usize = 1_000_000;
const MOST_PER_FILE: u64 = 1 << 16;
/// Starts an attachment, and ends in its format number.
const SIGNATURE: &[u8] = b"PENSTOCK-KEY\x01\0\0\0";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Key {
    pub hash: [u64; 2],
    pub body: u64,
    pub at: Instant,
}

impl Key {
    /// `body` is a hash of the content.
    pub fn new(key: &str, body: u64, at: Instant) -> Self {
        let hash = XxHash3_128::oneshot(key.as_bytes());
        Key { hash: [hash as u64, (hash >> 64) as u64], body, at }
    }

    fn to_bytes(self) -> impl Iterator<Item = u8> {
        let words = [self.hash[0], self.hash[1], self.body, self.at as u64];
        words.into_iter().flat_map(u64::to_le_bytes)
    }

    fn from_bytes(words: &[[u8; 8]; 4]) -> Self {
        let [low, high, body, at] = words.map(u64::from_le_bytes);
        Key { hash: [low, high], body, at: at as i64 }
    }
}

#[derive(Default)]
pub(super) struct Keys {
    /// Each key's body and time.
    by_hash: HashMap<[u64; 2], (u64, Instant)>,
    in_order: VecDeque<Key>,
    /// The number of the oldest.
    first: u64,
}

/// The attachments that a ledger keeps, and one to write.
pub(crate) struct KeyFiles {
    pub kept: Vec<KeyFile>,
    pub new: Option<(Range<u64>, Vec<u8>)>,
}

impl Keys {
    pub fn read(table: &Snapshot) -> Result<Self> {
        let first = table.ledger.keys.first().map_or(0, |file| file.numbers.start);
        let mut keys = Keys { first, ..Keys::default() };
        for file in &table.ledger.keys {
            let content = table.attachment(&file.name)?;
            let (words, _) = content.strip_prefix(SIGNATURE).unwrap_or_default().as_chunks();
            let entries = Some(words.as_chunks().0)
                .filter(|it| it.len() as u64 == file.numbers.end - file.numbers.start)
                .with_context(|| format!("{} of {} is damaged", file.name, table.folder))?;
            entries.iter().for_each(|entry| keys.add(Key::from_bytes(entry)));
        }
        Ok(keys)
    }

    /// The hash of the body that came with this key before.
    pub fn body_of(&self, key: &Key) -> Option<u64> {
        self.by_hash.get(&key.hash).map(|(body, _)| *body)
    }

    pub fn add(&mut self, key: Key) {
        self.by_hash.insert(key.hash, (key.body, key.at));
        self.in_order.push_back(key);
    }

    /// Forgets old keys, and gives the rest as attachments. The newest files are merged while
    /// their sizes are alike, so that there are few and each key is written a few times only.
    pub fn store(&mut self, stored: &[KeyFile], now: Instant) -> KeyFiles {
        while let Some(oldest) = self.in_order.front()
            && (oldest.at < now - WINDOW || self.in_order.len() > MOST)
        {
            // A forgotten key may have come again, and then be twice in the stored files.
            if self.by_hash.get(&oldest.hash) == Some(&(oldest.body, oldest.at)) {
                self.by_hash.remove(&oldest.hash);
            }
            self.in_order.pop_front();
            self.first += 1;
        }
        let mut kept: Vec<KeyFile> =
            stored.iter().filter(|file| file.numbers.end > self.first).cloned().collect();
        let end = self.first + self.in_order.len() as u64;
        let mut start = kept.last().map_or(self.first, |file| file.numbers.end);
        while let Some(file) = kept.pop_if(|KeyFile { numbers, .. }| {
            numbers.end - numbers.start <= end - start && end - numbers.start <= MOST_PER_FILE
        }) {
            start = file.numbers.start.max(self.first);
        }
        let keys = self.in_order.range((start - self.first) as usize..);
        let content = SIGNATURE.iter().copied().chain(keys.flat_map(|key| key.to_bytes()));
        KeyFiles { kept, new: (start < end).then(|| (start..end, content.collect())) }
    }
}
