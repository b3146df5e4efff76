//! Writes messages, and waits until every replica in sync has them.

use std::ops::Range;
use std::path::Path;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use penstock_project::KafkaConnection;
use penstock_wire::Undelivered;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{DeliveryResult, Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer, ProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext};

use crate::client::{Complaints, config, lock, refusal};
use crate::{PLACE_HEADER, SENDER_HEADER};

/// The partitioner is the Java client's, so that a key lands where other producers put it. The
/// timeout ends before that of a sender.
const DEFAULTS: [(&str, &str); 3] = [
    ("compression.type", "lz4"),
    ("partitioner", "murmur2_random"),
    ("message.timeout.ms", "20000"),
];
const FIXED: [(&str, &str); 2] = [("enable.idempotence", "true"), ("acks", "all")];

pub struct Writer {
    config: ClientConfig,
    producer: Mutex<Arc<ThreadedProducer<Reports>>>,
    max_message_bytes: usize,
}

pub struct Outgoing<'a> {
    pub key: Option<Vec<u8>>,
    pub value: &'a [u8],
    /// In milliseconds. Without it, the time of writing.
    pub timestamp: Option<i64>,
    /// A `Forwarded` as JSON, and the record's bytes in that request.
    pub sender: (Arc<str>, Range<usize>),
}

#[derive(Default)]
struct Reports(Complaints);

impl ClientContext for Reports {
    fn error(&self, error: KafkaError, reason: &str) {
        self.0.error(error, reason);
    }
}

impl ProducerContext for Reports {
    /// Its channel closes once every message has been reported on.
    type DeliveryOpaque = Arc<Sender<KafkaError>>;

    fn delivery(&self, result: &DeliveryResult, failures: Self::DeliveryOpaque) {
        if let Err((error, _)) = result {
            let _ = failures.send(error.clone());
        }
    }
}

impl Writer {
    pub fn new(connection: &KafkaConnection, root: &Path) -> Result<Self> {
        let config = config(connection, root, &DEFAULTS, &FIXED)?;
        let max_message_bytes =
            config.create_native_config().map_err(refusal)?.get("message.max.bytes")?.parse()?;
        Ok(Writer {
            producer: Mutex::new(Arc::new(
                config.create_with_context(Reports::default()).map_err(refusal)?,
            )),
            config,
            max_message_bytes,
        })
    }

    /// So that a request is refused before any of it is written.
    pub fn check_sizes(&self, messages: &[Outgoing]) -> Result<(), String> {
        const FRAMING_BYTES: usize = 128;
        let size = |it: &Outgoing| {
            it.value.len() + it.key.as_ref().map_or(0, Vec::len) + it.sender.0.len() + FRAMING_BYTES
        };
        match messages.iter().map(size).max().filter(|it| *it > self.max_message_bytes) {
            Some(size) => Err(format!(
                "a record takes {size} bytes, but `message.max.bytes` is {}",
                self.max_message_bytes
            )),
            None => Ok(()),
        }
    }

    /// A producer that has met a fatal error stays unusable, so another takes its place.
    fn producer(&self) -> Result<Arc<ThreadedProducer<Reports>>, KafkaError> {
        let mut producer = lock(&self.producer);
        if producer.client().fatal_error().is_some() {
            *producer = Arc::new(self.config.create_with_context(Reports::default())?);
        }
        Ok(producer.clone())
    }

    pub fn write(&self, topic: &str, messages: &[Outgoing]) -> Result<(), Undelivered> {
        let (producer, (report, failures)) =
            (self.producer().map_err(Undelivered::because)?, channel());
        let report = Arc::new(report);
        'messages: for Outgoing { key, value, timestamp, sender: (sender, place) } in messages {
            let headers = OwnedHeaders::new_with_capacity(2)
                .insert(Header { key: SENDER_HEADER, value: Some(&**sender) })
                .insert(Header {
                    key: PLACE_HEADER,
                    value: Some(&format!("{}-{}", place.start, place.end)),
                });
            let mut record = BaseRecord::with_opaque_to(topic, report.clone()).headers(headers);
            // A tombstone has no value at all.
            record.payload = Some(*value).filter(|it| !it.is_empty());
            (record.key, record.timestamp) = (key.as_deref(), *timestamp);
            while let Err((error, returned)) = producer.send(record) {
                if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                    let _ = report.send(error);
                    break 'messages;
                }
                if let Ok(error) = failures.recv_timeout(Duration::from_millis(10)) {
                    return Err(undelivered(producer.context(), topic, &error));
                }
                record = returned;
            }
        }
        drop(report);
        failures.recv().map_or(Ok(()), |error| Err(undelivered(producer.context(), topic, &error)))
    }
}

fn undelivered(reports: &Reports, topic: &str, error: &KafkaError) -> Undelivered {
    let complaint = reports.0.take().map(|it| format!("; {it}")).unwrap_or_default();
    let is_too_large = error.rdkafka_error_code() == Some(RDKafkaErrorCode::MessageSizeTooLarge);
    Undelivered {
        status: is_too_large.then(|| (413, "too_large".into())),
        ..Undelivered::because(format_args!("the topic {topic}: {error}{complaint}"))
    }
}
