//! A parcel's records, for counting and for writing to a topic.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use penstock_decode::{Content, Error, looks_like_csv, split};
use penstock_kafka::Outgoing;
use penstock_project::Format;
use penstock_wire::{
    Forwarded, Identity, MediaType, Messages, Parcel, Partition, Refused, Request, content_hash,
};
use serde_json::value::RawValue;

/// Every message carries them. A first line may be longer.
const OPENING_BYTES: usize = 512;
/// As a route's `key`, it stands for the sender's file or source.
const SOURCE_KEY: &str = "_source";

pub(crate) fn refused(parcel: usize, why: &Error) -> Refused {
    let (status, code) = match why {
        Error::TooLarge | Error::RecordTooLong { .. } => (413, "too_large"),
        _ => (400, "invalid"),
    };
    Refused { parcel, status, code: code.into(), error: why.to_string() }
}

/// A request's text, and where its records are.
pub(crate) struct Body<'a> {
    request: &'a Request,
    content: Content,
    /// How many bytes of the content come before the text.
    text_start: usize,
    /// How many bytes of the content repeat the start of its file.
    repeated: usize,
    records: Vec<Range<usize>>,
}

impl<'a> Body<'a> {
    fn new(request: &'a Request, content: Content) -> Result<Self, Error> {
        let text_start = content.text_start().unwrap_or(0);
        let repeated =
            if let Identity::File { repeated, .. } = request.identity { repeated } else { 0 };
        let format =
            if content.is_avro { Some(Format::Json) } else { request.format.map(Format::from) };
        let skipped = repeated.saturating_sub(text_start).min(content.text.len());
        let records = split(&content.text, skipped, format, request.record_start.as_deref())?;
        Ok(Body { request, content, text_start, repeated, records })
    }

    pub fn open(request: &'a Request) -> Result<Self, Error> {
        Self::new(request, Content::of_request(request)?)
    }

    /// CSV is taken to have a header.
    pub fn count(&self) -> u64 {
        let is_csv = || {
            self.request
                .format
                .map_or_else(|| looks_like_csv(&self.content.text), |it| it == MediaType::Csv)
        };
        let has_header = self.repeated == 0 && is_csv();
        self.records.len().saturating_sub(has_header.into()) as u64
    }

    /// The first lines of what may be CSV, byte for byte as long as they are.
    fn opening(&self) -> Option<String> {
        let (text, bytes) = (&self.content.text, &self.content.bytes[self.text_start..]);
        let may_be_csv = match self.request.format {
            None => !self.content.is_avro && !matches!(text.trim_ascii_start(), [b'{' | b'[', ..]),
            Some(format) => format == MediaType::Csv,
        };
        let known = if self.repeated > 0 {
            &bytes[..self.repeated.saturating_sub(self.text_start)]
        } else {
            text
        };
        let ends = memchr::memchr_iter(b'\n', known).enumerate();
        let end = ends.take_while(|(line, at)| *line == 0 || *at < OPENING_BYTES).last();
        let opening = [
            &self.content.bytes[..self.text_start],
            &known[..end.map_or(known.len(), |(_, at)| at + 1)],
        ];
        let readable =
            |it: std::str::Utf8Chunk| it.valid().to_owned() + &"?".repeat(it.invalid().len());
        may_be_csv.then(|| opening.concat().utf8_chunks().map(readable).collect())
    }

    /// Their places leave no byte out, so that a receiver's ranges of them join up.
    pub fn messages(&self, key: Option<&str>) -> Vec<Outgoing<'_>> {
        let (Request { identity, format, .. }, Content { text, bytes, is_avro }) =
            (self.request, &self.content);
        let format = if *is_avro { Some(MediaType::Avro) } else { *format };
        let whole = matches!(identity, Identity::Key(_) | Identity::Numbered { .. })
            .then(|| (content_hash(bytes), (self.text_start + text.len()) as u32));
        let sender: Arc<str> = serde_json::json!(Forwarded {
            identity: identity.clone(),
            format,
            opening: self.opening(),
            whole
        })
        .to_string()
        .into();
        let source = identity.source();
        let ends = self.records.iter().skip(1).map(|it| it.start).chain([text.len()]);
        let mut start = self.repeated;
        let message = |(record, end): (&Range<usize>, usize)| {
            let (value, end) = (&text[record.clone()], self.text_start + end);
            let key = match key {
                None | Some(SOURCE_KEY) => source.clone().map(String::into_bytes),
                Some(field) => field_of(value, field),
            };
            Outgoing {
                key,
                value,
                timestamp: None,
                sender: (sender.clone(), std::mem::replace(&mut start, end)..end),
            }
        };
        self.records.iter().zip(ends).map(message).collect()
    }
}

/// A top-level field of a JSON record: its text if it is a string, and otherwise as it is written.
fn field_of(record: &[u8], field: &str) -> Option<Vec<u8>> {
    let value =
        serde_json::from_slice::<HashMap<String, &RawValue>>(record).ok()?.remove(field)?.get();
    let text = serde_json::from_str::<Option<String>>(value).unwrap_or_else(|_| Some(value.into()));
    text.map(String::into_bytes)
}

/// For another topic. One that has not come through a relay yet is known by its offset.
pub(crate) fn passed_on<'a>(parcel: &'a Messages, key: Option<&str>) -> Vec<Outgoing<'a>> {
    let Partition { topic, topic_id, number, rewinds } = &parcel.partition;
    let first = parcel.offsets.start + parcel.lost as i64;
    let identity = Identity::Position {
        source: format!("{topic}/{number}/{topic_id}/{rewinds}"),
        offset: first,
    };
    let own: Arc<str> =
        serde_json::json!(Forwarded { identity, ..Forwarded::default() }).to_string().into();
    let mut start = 0;
    let outgoing = |message: penstock_wire::Message<'a>| {
        let end = (message.offset + 1 - first).max(0) as usize;
        let own = (own.clone(), std::mem::replace(&mut start, end)..end);
        let given = message.sender.map(|(json, at)| {
            (String::from_utf8_lossy(json).into(), at.start as usize..at.end as usize)
        });
        let key = match key {
            None | Some(SOURCE_KEY) => message.key.map(Vec::from),
            Some(field) => field_of(message.value, field),
        };
        Outgoing {
            key,
            value: message.value,
            timestamp: message.timestamp,
            sender: given.unwrap_or(own),
        }
    };
    parcel.iter().map(outgoing).collect()
}

pub(crate) fn count(parcel: &Parcel) -> Result<u64, Error> {
    match parcel {
        Parcel::Events(request) => {
            let content = Content::of_request(request)?;
            content.parquet_rows().map_or_else(|| Ok(Body::new(request, content)?.count()), Ok)
        }
        Parcel::Messages(messages) => Ok(messages.iter().count() as u64),
        Parcel::Heartbeat(_) => Ok(0),
    }
}
