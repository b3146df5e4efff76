//! Recognises content that was loaded before, by the hash of its decompressed bytes.

use std::io::{self, Cursor, Read};
use std::path::Path;

use penstock_decode::open_text;
use penstock_store::{Digest, LoadedFile};
use twox_hash::XxHash3_128;

/// Long enough to reach past a wide CSV header, which many files share.
pub(crate) const HEAD_BYTES: usize = 64 << 10;

/// A running hash of a file's content.
#[derive(Clone, Default)]
pub(crate) struct Hasher {
    state: XxHash3_128,
    length: u64,
}

impl Hasher {
    pub fn add(&mut self, bytes: &[u8]) {
        self.state.write(bytes);
        self.length += bytes.len() as u64;
    }

    pub fn digest(&self) -> Digest {
        Digest { length: self.length, hash: format!("{:032x}", self.state.finish_128()) }
    }

    /// Adds up to `limit` bytes from `reader`.
    pub fn read(&mut self, reader: &mut dyn Read, limit: u64) -> io::Result<()> {
        let mut buffer = vec![0; limit.min(256 << 10) as usize];
        let mut reader = reader.take(limit);
        loop {
            match reader.read(&mut buffer)? {
                0 => return Ok(()),
                read => self.add(&buffer[..read]),
            }
        }
    }
}

pub(crate) fn head(path: &Path) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    open_text(path)?.take(HEAD_BYTES as u64).read_to_end(&mut head)?;
    Ok(head)
}

/// The digests of a file's first `lengths` bytes, for ascending lengths, as far as it reaches.
pub(crate) fn head_digests(head: &[u8], lengths: impl IntoIterator<Item = u64>) -> Vec<Digest> {
    let mut hasher = Hasher::default();
    let digest = |length: u64| {
        hasher.add(head.get(hasher.length as usize..length as usize)?);
        Some(hasher.digest())
    };
    lengths.into_iter().map_while(digest).collect()
}

pub(crate) fn whole(path: &Path) -> io::Result<(Digest, Digest)> {
    let (mut hasher, mut text) = (Hasher::default(), open_text(path)?);
    hasher.read(&mut text, HEAD_BYTES as u64)?;
    let head = hasher.digest();
    hasher.read(&mut text, u64::MAX)?;
    Ok((head, hasher.digest()))
}

/// Whether all that can be read from `copy`, which may be unfinished, is the start of `original`.
pub(crate) fn is_start_of(copy: &Path, original: &Path) -> io::Result<bool> {
    let (mut copy, mut original) = (open_text(copy)?, open_text(original)?);
    let (mut copied, mut expected) = (vec![0; HEAD_BYTES], vec![0; HEAD_BYTES]);
    loop {
        let length = match copy.read(&mut copied) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => 0,
            length => length?,
        };
        let is_equal = original.read_exact(&mut expected[..length]).is_ok()
            && copied[..length] == expected[..length];
        if length == 0 || !is_equal {
            return Ok(is_equal);
        }
    }
}

/// A file that starts with loaded content, open just after that content's finished records.
pub(crate) struct Continuation {
    pub rest: Box<dyn Read + Send>,
    pub hasher: Hasher,
    pub has_grown: bool,
}

/// Opens the file at `path` if it still holds all that `loaded` describes.
pub(crate) fn continuation(path: &Path, loaded: &LoadedFile) -> io::Result<Option<Continuation>> {
    let (mut hasher, mut text) = (Hasher::default(), open_text(path)?);
    // The head is in the body, unless all the content is one unfinished record.
    let head_length = loaded.head.length.min(loaded.body.length);
    hasher.read(&mut text, head_length)?;
    if head_length > 0 && hasher.digest() != loaded.head {
        return Ok(None);
    }
    hasher.read(&mut text, loaded.body.length - head_length)?;
    let unfinished_length = loaded.content().length - loaded.body.length;
    let mut after = Vec::new();
    (&mut text).take(unfinished_length + 1).read_to_end(&mut after)?;
    let mut through_unfinished = hasher.clone();
    through_unfinished.add(&after[..after.len().min(unfinished_length as usize)]);
    let has_grown = after.len() as u64 > unfinished_length;
    let holds = through_unfinished.digest() == *loaded.content();
    Ok(holds.then(|| Continuation {
        rest: Box::new(Cursor::new(after).chain(text)),
        hasher,
        has_grown,
    }))
}
