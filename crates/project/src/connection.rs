//! `[connections.NAME]`: how to reach another system.

use std::collections::BTreeMap;
use std::path::PathBuf;

use penstock_wire::one_or_more;
use serde::{Deserialize, Deserializer};

use crate::{Diagnostic, Format, Replica, SETTINGS_FILE, Settings, Site, Table, Topic};

#[derive(Clone, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Connection {
    Kafka(Box<KafkaConnection>),
    Penstock(PenstockConnection),
    Postgres(PostgresConnection),
}

/// Secrets stay `${VARIABLE}` references until a connection is made, as few commands need them.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KafkaConnection {
    #[serde(deserialize_with = "one_or_more")]
    pub brokers: Vec<String>,
    /// On by itself with any of the files below.
    pub tls: Option<bool>,
    pub tls_ca: Option<String>,
    pub tls_certificate: Option<String>,
    pub tls_key: Option<String>,
    pub sasl: Option<Sasl>,
    pub username: Option<String>,
    pub password: Option<String>,
    pub schema_registry: Option<String>,
    pub schema_registry_username: Option<String>,
    pub schema_registry_password: Option<String>,
    pub schema_registry_ca: Option<String>,
    /// For librdkafka.
    #[serde(default, deserialize_with = "properties")]
    pub properties: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Deserialize)]
pub enum Sasl {
    #[serde(rename = "plain", alias = "PLAIN")]
    Plain,
    #[serde(rename = "scram-sha-256", alias = "SCRAM-SHA-256")]
    ScramSha256,
    #[serde(rename = "scram-sha-512", alias = "SCRAM-SHA-512")]
    ScramSha512,
}

/// A server or a relay, by one or more addresses.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PenstockConnection {
    #[serde(deserialize_with = "one_or_more", alias = "url")]
    pub urls: Vec<String>,
    pub token: Option<String>,
    pub tls_ca: Option<PathBuf>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PostgresConnection {
    pub url: String,
    /// In the address, one would have to be percent-encoded.
    pub password: Option<String>,
    pub slot: Option<String>,
    pub publication: Option<String>,
}

/// They may hold secrets.
impl std::fmt::Debug for Connection {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Connection")
    }
}

/// A dotted name that is not in quotes is a table to TOML.
fn properties<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, String>, D::Error> {
    let (mut flat, mut open) =
        (BTreeMap::new(), vec![(String::new(), toml::Table::deserialize(input)?)]);
    while let Some((prefix, table)) = open.pop() {
        for (key, value) in table {
            match value {
                toml::Value::Table(inner) => open.push((format!("{prefix}{key}."), inner)),
                toml::Value::String(text) => drop(flat.insert(format!("{prefix}{key}"), text)),
                other => drop(flat.insert(format!("{prefix}{key}"), other.to_string())),
            }
        }
    }
    Ok(flat)
}

impl Settings {
    pub(crate) fn connection(&self, name: &str, site: &Site) -> Result<&Connection, Diagnostic> {
        self.connections.get(name).ok_or_else(|| {
            site.error(format!("{SETTINGS_FILE} has no [connections.{name}] section"))
                .suggest(name, self.connections.keys())
        })
    }

    /// The connection that a table reads its topic from.
    pub fn kafka(
        &self,
        Topic { source, site, .. }: &Topic,
    ) -> Result<&KafkaConnection, Diagnostic> {
        match self.connection(source, site)? {
            Connection::Kafka(connection) => Ok(connection),
            _ => Err(site.error(format!("the connection `{source}` is not of type kafka"))),
        }
    }

    pub fn postgres(
        &self,
        Replica { source, site, .. }: &Replica,
    ) -> Result<&PostgresConnection, Diagnostic> {
        match self.connection(source, site)? {
            Connection::Postgres(connection) => Ok(connection),
            _ => Err(site.error(format!("the connection `{source}` is not of type postgres"))),
        }
    }

    pub(crate) fn check_source(&self, table: &Table) -> Result<(), Diagnostic> {
        table.replica.as_ref().map(|replica| self.postgres(replica)).transpose()?;
        let Some(topic) = &table.topic else { return Ok(()) };
        match self.kafka(topic)?.schema_registry.is_none()
            && table.input.format == Some(Format::Avro)
        {
            true => {
                Err(topic.site.error("Avro messages need a `schema_registry` in this connection"))
            }
            false => Ok(()),
        }
    }
}
