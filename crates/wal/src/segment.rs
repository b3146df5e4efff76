//! The bytes of a segment: a signature and a format number, then frames. All numbers are
//! little-endian. A frame is a mark, its sequence, its payload's length and checksum, a checksum of
//! all that, and the payload.

use bytes::Bytes;
use twox_hash::XxHash3_128;

use crate::Sequence;

const SIGNATURE: &[u8; 12] = b"PENSTOCK-LOG";
pub(crate) const FORMAT: u32 = 3;
const START_BYTES: usize = SIGNATURE.len() + 4;
const MARK: &[u8; 8] = b"\xffFRAME\xfe\0";
const HEADER_BYTES: usize = MARK.len() + 4 * 8;

pub(crate) fn start() -> Vec<u8> {
    [SIGNATURE.as_slice(), &FORMAT.to_le_bytes()].concat()
}

pub(crate) fn format(segment: &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(*segment.strip_prefix(SIGNATURE)?.first_chunk()?))
}

/// Writes and reads the frames of one log. Its checksums have a seed of their own, so that no
/// payload can pass for a frame.
#[derive(Clone, Copy)]
pub(crate) struct Framing {
    seed: u64,
}

impl Framing {
    pub fn new(log_name: &[u8]) -> Self {
        Framing { seed: XxHash3_128::oneshot(log_name) as u64 }
    }

    fn checksum(self, bytes: &[u8]) -> u64 {
        XxHash3_128::oneshot_with_seed(self.seed, bytes) as u64
    }

    pub fn header(self, sequence: Sequence, parts: &[Vec<u8>]) -> Vec<u8> {
        let mut payload = XxHash3_128::with_seed(self.seed);
        parts.iter().for_each(|part| payload.write(part));
        let length: usize = parts.iter().map(Vec::len).sum();
        let fields = [sequence, length as u64, payload.finish_128() as u64];
        let mut header = [MARK.as_slice(), fields.map(u64::to_le_bytes).as_flattened()].concat();
        header.extend(self.checksum(&header).to_le_bytes());
        header
    }

    /// The sequence, payload length and payload checksum in the header that `bytes` starts with.
    fn read_header(self, bytes: &[u8]) -> Option<[u64; 3]> {
        let header = bytes.get(..HEADER_BYTES)?;
        let &[sequence, length, payload, own] = header.strip_prefix(MARK)?.as_chunks().0 else {
            return None;
        };
        (u64::from_le_bytes(own) == self.checksum(&header[..HEADER_BYTES - 8]))
            .then(|| [sequence, length, payload].map(u64::from_le_bytes))
    }

    /// The payloads of the intact frames that a segment starts with, and the bytes after those.
    pub fn read(self, segment: &Bytes, first: Sequence) -> (Vec<Bytes>, Bytes) {
        if !matches!(format(segment), Some(1..=FORMAT)) {
            return (Vec::new(), segment.clone());
        }
        let (mut payloads, mut rest) = (Vec::new(), segment.slice(START_BYTES..));
        while let Some([sequence, length, checksum]) = self.read_header(&rest)
            && sequence == first + payloads.len() as u64
            && let Some(payload) = rest[HEADER_BYTES..].get(..length as usize)
            && self.checksum(payload) == checksum
        {
            payloads.push(rest.split_to(HEADER_BYTES + length as usize).slice(HEADER_BYTES..));
        }
        (payloads, rest)
    }

    /// A frame is begun only when the one before is durable, so a later one proves damage.
    pub fn has_frame_after(self, bytes: &[u8], sequence: Sequence) -> bool {
        (0..bytes.len())
            .filter(|&at| bytes[at] == MARK[0])
            .any(|at| self.read_header(&bytes[at..]).is_some_and(|[it, ..]| it > sequence))
    }
}
