//! Numbers a column's distinct values, and gives up early on one that has too many.

/// When nearly all of this many first values differ, the column is taken to be unique.
const TRIAL: usize = 4096;
const MAX_ENTRIES: usize = 1 << 17;

pub(super) struct Dictionary<T> {
    pub entries: Vec<T>,
    pub indices: Vec<u32>,
    /// Open addressing. A slot holds the top of an entry's hash and its index plus one, or 0.
    slots: Vec<u64>,
    limit: usize,
}

impl<T: Copy + PartialEq> Dictionary<T> {
    pub fn new(values: usize) -> Self {
        let limit = (values / 3).min(MAX_ENTRIES);
        Self {
            entries: Vec::new(),
            indices: Vec::with_capacity(values),
            slots: vec![0; 1024],
            limit,
        }
    }

    /// Adds the next value, or says that a dictionary will not pay.
    #[inline(always)]
    pub fn push(&mut self, value: T, hash: u64) -> Option<()> {
        let tag = hash >> 32;
        let mask = self.slots.len() - 1;
        let mut at = tag as usize & mask;
        loop {
            let slot = self.slots[at];
            let index = (slot as u32).wrapping_sub(1);
            if slot >> 32 == tag && self.entries.get(index as usize) == Some(&value) {
                self.indices.push(index);
                return Some(());
            }
            if slot == 0 {
                return self.insert(value, tag, at);
            }
            at = (at + 1) & mask;
        }
    }

    fn insert(&mut self, value: T, tag: u64, at: usize) -> Option<()> {
        let count = self.entries.len();
        let looks_unique = count == TRIAL && self.indices.len() < TRIAL + TRIAL / 16;
        if count >= self.limit || looks_unique {
            return None;
        }
        self.indices.push(count as u32);
        self.entries.push(value);
        self.slots[at] = tag << 32 | (count as u64 + 1);
        if 4 * count > self.slots.len() {
            self.grow();
        }
        Some(())
    }

    fn grow(&mut self) {
        let mut slots = vec![0; 4 * self.slots.len()];
        let mask = slots.len() - 1;
        for &slot in self.slots.iter().filter(|slot| **slot != 0) {
            let mut at = (slot >> 32) as usize & mask;
            while slots[at] != 0 {
                at = (at + 1) & mask;
            }
            slots[at] = slot;
        }
        self.slots = slots;
    }
}
