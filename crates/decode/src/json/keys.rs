//! From a field's name to its column, by guessing that fields come in the order they last did.

use hashbrown::HashMap;
use penstock_project::Member;

use super::Cursor;
use crate::fault::Outcome;

/// Input with ever new names, such as ids, must not grow the cache without end.
const MAX_REMEMBERED: usize = 4096;

pub(crate) struct Keys {
    known: Vec<Key>,
    by_name: HashMap<Vec<u8>, usize>,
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
        Keys { known: vec![start], by_name: HashMap::new() }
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
        let guess = self.known[*previous].next;
        let (key, rest) = (&self.known[guess], &cursor.bytes[cursor.at..]);
        if let Some(head) = rest.first_chunk()
            && u128::from_le_bytes(*head) & key.mask == key.head
            && (key.spelling.len() <= 16 || rest.starts_with(&key.spelling))
        {
            cursor.at += key.spelling.len();
            *previous = guess;
            return Ok(key.column);
        }
        self.look_up(cursor, previous, members)
    }

    fn look_up(
        &mut self,
        cursor: &mut Cursor,
        previous: &mut usize,
        members: &[Member],
    ) -> Outcome<Option<usize>> {
        let start = cursor.at;
        let name = cursor.key()?;
        let found = match self.by_name.get(&*name) {
            Some(&found) => found,
            None => {
                let column = Member::find(members, &String::from_utf8_lossy(&name));
                if self.known.len() >= MAX_REMEMBERED + members.len() {
                    return Ok(column);
                }
                self.remember(name.into_owned(), &cursor.bytes[start..cursor.at], column)
            }
        };
        self.known[*previous].next = found;
        *previous = found;
        Ok(self.known[found].column)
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
