//! Messages of one Kafka partition. In the body, each is its offset, its timestamp, and the start
//! and end of its place, in eight bytes each; then its key, value, sender and fault, each after its
//! length in four bytes. Numbers are little-endian, and -1 stands for none.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::parcel::is_name;
use crate::{Identity, MAX_POSITION, MediaType};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub topic: String,
    /// Tells the topic from an earlier one of its name.
    pub topic_id: String,
    pub number: i32,
    /// How often its end has moved back, so that offsets were given out again.
    pub rewinds: u32,
}

impl Partition {
    /// What brokers before Kafka 2.8 give.
    pub const UNKNOWN_TOPIC_ID: &str = "AAAAAAAAAAAAAAAAAAAAAA";
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Messages {
    pub partition: Partition,
    /// With those that hold no message.
    pub offsets: Range<i64>,
    /// How many of the offsets were deleted before they could be read.
    pub lost: u64,
    #[serde(skip)]
    pub body: Bytes,
}

#[derive(Clone, Default)]
pub struct Message<'a> {
    pub offset: i64,
    /// In milliseconds.
    pub timestamp: Option<i64>,
    pub key: Option<&'a [u8]>,
    pub value: &'a [u8],
    /// If a relay has written it: a [`Forwarded`] as JSON, and its bytes in that request's text.
    pub sender: Option<(&'a [u8], Range<i64>)>,
    /// Why it cannot be read.
    pub fault: Option<&'a str>,
}

/// The request that a relay has taken a message from.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Forwarded {
    pub identity: Identity,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<MediaType>,
    /// For CSV: its first lines.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub opening: Option<String>,
    /// With a key or a number: the hash of its content, and where its last place ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub whole: Option<(u64, u32)>,
}

impl Forwarded {
    /// `None` unless it is well formed.
    pub fn parse(json: &[u8], place: &Range<i64>) -> Option<Self> {
        let forwarded: Self = serde_json::from_slice(json).ok()?;
        (forwarded.identity.is_within_limits() && is_place(place)).then_some(forwarded)
    }
}

fn is_place(place: &Range<i64>) -> bool {
    0 <= place.start && place.start < place.end && place.end <= i64::from(u32::MAX)
}

#[derive(Default)]
pub struct MessageWriter {
    body: Vec<u8>,
    /// The next body is likely to be as large.
    last_bytes: usize,
}

impl MessageWriter {
    pub fn push(&mut self, message: &Message) {
        let (sender, place) = message.sender.clone().filter(|(_, place)| is_place(place)).unzip();
        let Range { start, end } = place.unwrap_or(-1..-1);
        let numbers = [message.offset, message.timestamp.unwrap_or(-1), start, end];
        if self.body.is_empty() {
            self.body.reserve(self.last_bytes + self.last_bytes / 8);
        }
        self.body.extend_from_slice(numbers.map(i64::to_le_bytes).as_flattened());
        for field in [message.key, Some(message.value), sender, message.fault.map(str::as_bytes)] {
            self.body.extend(field.map_or(-1, |it| it.len() as i32).to_le_bytes());
            self.body.extend_from_slice(field.unwrap_or_default());
        }
    }

    pub fn take(&mut self) -> Bytes {
        self.last_bytes = self.body.len();
        std::mem::take(&mut self.body).into()
    }
}

fn read<'a>(rest: &mut &'a [u8]) -> Option<Message<'a>> {
    let (numbers, mut after) = rest.split_first_chunk::<32>()?;
    let [offset, timestamp, start, end] =
        std::array::from_fn(|at| i64::from_le_bytes(numbers.as_chunks().0[at]));
    let mut field = || {
        let (length, rest) = after.split_first_chunk()?;
        let length = usize::try_from(i32::from_le_bytes(*length)).ok();
        let field;
        (field, after) = rest.split_at_checked(length.unwrap_or(0))?;
        Some(length.map(|_| field))
    };
    let (key, value, sender, fault) = (field()?, field()??, field()?, field()?);
    let message = Message {
        offset,
        timestamp: (timestamp != -1).then_some(timestamp),
        key,
        value,
        sender: sender.map(|it| (it, start..end)),
        fault: fault.map(str::from_utf8).transpose().ok()?,
    };
    *rest = after;
    Some(message)
}

impl Messages {
    pub fn iter(&self) -> impl Iterator<Item = Message<'_>> {
        let mut rest = &self.body[..];
        std::iter::from_fn(move || read(&mut rest))
    }

    /// `None` unless it has several messages.
    pub fn halves(&self) -> Option<[Messages; 2]> {
        let (count, mut rest) = (self.iter().count(), &self.body[..]);
        let middle = (0..count / 2).filter_map(|_| read(&mut rest)).last()?.offset + 1;
        let (at, Range { start, end }) = (self.body.len() - rest.len(), self.offsets.clone());
        Some([
            Messages { offsets: start..middle, body: self.body.slice(..at), ..self.clone() },
            Messages { offsets: middle..end, body: self.body.slice(at..), lost: 0, ..self.clone() },
        ])
    }

    pub(crate) fn is_valid(&self) -> bool {
        let (Range { start: mut next, end }, mut rest) = (self.offsets.clone(), &self.body[..]);
        let is_described = is_name(&self.partition.topic)
            && is_name(&self.partition.topic_id)
            && 0 <= next
            && (next..=MAX_POSITION).contains(&end)
            && self.lost <= (end - next) as u64;
        while let Some(message) = read(&mut rest) {
            if !(next..end).contains(&message.offset)
                || message.sender.is_some_and(|(_, place)| !is_place(&place))
            {
                return false;
            }
            next = message.offset + 1;
        }
        is_described && rest.is_empty()
    }
}
