//! Which topic to read, from where, and with what settings.

use std::path::PathBuf;

use anyhow::Result;
use penstock_project::KafkaConnection;
use penstock_timeline::Zone;
use rdkafka::ClientConfig;

use crate::client::{config, refusal};
use crate::registry::Registry;

const DEFAULTS: [(&str, &str); 3] =
    [("check.crcs", "true"), ("fetch.queue.backoff.ms", "10"), ("session.timeout.ms", "6000")];
const FIXED: [(&str, &str); 6] = [
    ("isolation.level", "read_committed"),
    ("auto.offset.reset", "error"),
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("enable.partition.eof", "true"),
    ("allow.auto.create.topics", "false"),
];

/// Where a topic that has never been read starts.
#[derive(Clone, Copy)]
pub enum Start {
    Earliest,
    Latest,
    /// In microseconds.
    Time(i64),
}

impl Start {
    pub fn parse(text: Option<&str>, zone: Zone) -> Result<Self, String> {
        match text {
            None | Some("earliest") => Ok(Start::Earliest),
            Some("latest") => Ok(Start::Latest),
            Some(time) => penstock_decode::parse_time(time, zone)
                .map(Start::Time)
                .map_err(|why| format!("`start_from` is earliest, latest or a time, and {why}")),
        }
    }
}

pub struct Subscription {
    pub connection: KafkaConnection,
    /// The folder that the connection's paths are relative to.
    pub root: PathBuf,
    pub topic: String,
    pub group: String,
    pub start: Start,
    pub is_avro: bool,
    /// A key or value that starts as Avro does is read as that, if there is a registry.
    pub may_be_avro: bool,
    /// Keys that are Avro become JSON too.
    pub reads_keys: bool,
}

impl Subscription {
    pub(crate) fn config(&self) -> Result<ClientConfig> {
        config(
            &self.connection,
            &self.root,
            &[&DEFAULTS[..], &[("group.id", &self.group)]].concat(),
            &FIXED,
        )
    }

    /// Finds what is wrong with the settings, without connecting.
    pub fn check(&self) -> Result<()> {
        self.is_avro.then(|| Registry::new(&self.connection, &self.root)).transpose()?;
        self.config()?.create_native_config().map(drop).map_err(refusal)
    }
}
