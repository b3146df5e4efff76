//! From a field's name to its column, by guessing that fields come in the order they last did.

use hashbrown::HashMap;
use penstock_project::Member;

use super::Cursor;
use crate::fault::Outcome;
use crate::search;

/// Input with ever new names, such as ids, must not grow the cache without end.
const MAX_REMEMBERED: usize = 4096;
const HASH_BITS: u32 = 12;

pub(crate) struct Keys {
    known: Vec<Key>,
    by_name: HashMap<Vec<u8>, usize>,
    /// A second guess for fields in no order: the last key whose spelling hashed to each slot.
    by_hash: Vec<u32>,
}

struct Key {
    /// `"name":`, exactly as it was first written.
    spelling: Box<[u8]>,
    /// The spelling's first 16 bytes as a number, and the bits of it that count.
    head: u128,
    mask: u128,
    column: Option<usize>,
    /// The key that followed this one last time.
    next: usize,
}

impl Default for Keys {
    fn default() -> Self {
        // The start of an object is a key too, one that no input can match.
        let start = Key { spelling: [].into(), head: 1, mask: 0, column: None, next: Keys::START };
        Keys { known: vec![start], by_name: HashMap::new(), by_hash: vec![0; 1 << HASH_BITS] }
    }
}

impl Keys {
    pub const START: usize = 0;

    /// Reads the key at the cursor, which follows the key `previous`, and finds its column.
    #[inline(always)]
    pub fn read(
        &mut self,
        cursor: &mut Cursor,
        previous: &mut usize,
        members: &[Member],
    ) -> Outcome<Option<usize>> {
        let rest = &cursor.bytes[cursor.at..];
        let mut guess = self.known[*previous].next;
        if !self.known[guess].starts(rest) {
            let slot = hash_slot(rest);
            guess = self.by_hash[slot] as usize;
            if !self.known[guess].starts(rest) {
                let column;
                (column, *previous) =
                    cursor.aside(|cursor| self.look_up(cursor, *previous, members, slot))?;
                return Ok(column);
            }
            self.known[*previous].next = guess;
        }
        cursor.at += self.known[guess].spelling.len();
        *previous = guess;
        Ok(self.known[guess].column)
    }

    /// The column of the key at the cursor, and the key to guess from next.
    #[inline(never)]
    fn look_up(
        &mut self,
        cursor: &mut Cursor,
        previous: usize,
        members: &[Member],
        slot: usize,
    ) -> Outcome<(Option<usize>, usize)> {
        let start = cursor.at;
        let name = cursor.key()?;
        let found = match self.by_name.get(&*name) {
            Some(&found) => found,
            None => {
                let column = Member::find(members, &String::from_utf8_lossy(&name));
                if self.known.len() >= MAX_REMEMBERED + members.len() {
                    return Ok((column, previous));
                }
                self.remember(name.into_owned(), &cursor.bytes[start..cursor.at], column)
            }
        };
        (self.known[previous].next, self.by_hash[slot]) = (found, found as u32);
        Ok((self.known[found].column, found))
    }

    #[cold]
    fn remember(&mut self, name: Vec<u8>, spelling: &[u8], column: Option<usize>) -> usize {
        let length = spelling.len().min(16);
        let mut head = [0; 16];
        head[..length].copy_from_slice(&spelling[..length]);
        let (head, mask) = (u128::from_le_bytes(head), u128::MAX >> (128 - 8 * length));
        self.known.push(Key { spelling: spelling.into(), head, mask, column, next: Keys::START });
        self.by_name.insert(name, self.known.len() - 1);
        self.known.len() - 1
    }
}

impl Key {
    #[inline(always)]
    fn starts(&self, bytes: &[u8]) -> bool {
        bytes.first_chunk().is_some_and(|head| u128::from_le_bytes(*head) & self.mask == self.head)
            && (self.spelling.len() <= 16 || bytes.starts_with(&self.spelling))
    }
}

/// From the length and the last eight bytes of the key that `bytes` starts with.
#[inline(always)]
fn hash_slot(bytes: &[u8]) -> usize {
    let end = search::json_string_end(bytes, 1);
    let start = end.saturating_sub(8);
    let word = bytes[start..].first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
    let within = word.checked_shl(64 - 8 * (end - start) as u32).unwrap_or(0);
    ((within ^ end as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - HASH_BITS)) as usize
}
