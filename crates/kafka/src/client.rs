//! From a connection's settings to librdkafka's.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Error, Result, bail, ensure};
use penstock_project::{KafkaConnection, Sasl};
use penstock_wire::expand_variables;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientConfig, ClientContext};

pub(crate) fn expanded(setting: &Option<String>) -> Result<Option<String>> {
    setting.as_deref().map(expand_variables).transpose().map_err(Error::msg)
}

/// `properties` override the `defaults`, but not what is `fixed`.
pub(crate) fn config(
    connection: &KafkaConnection,
    root: &Path,
    defaults: &[(&str, &str)],
    fixed: &[(&str, &str)],
) -> Result<ClientConfig> {
    let mut config = ClientConfig::new();
    let brokers = expand_variables(&connection.brokers.join(",")).map_err(Error::msg)?;
    ensure!(!brokers.trim().is_empty(), "`brokers` is empty");
    config.set("bootstrap.servers", brokers).set("client.id", "penstock");
    config.set("reconnect.backoff.max.ms", "2000");
    let files = [
        ("ssl.ca.location", "tls_ca", &connection.tls_ca),
        ("ssl.certificate.location", "tls_certificate", &connection.tls_certificate),
        ("ssl.key.location", "tls_key", &connection.tls_key),
    ];
    for (name, setting, path) in files {
        if let Some(path) = expanded(path)?.map(|path| root.join(path)) {
            fs_err::File::open(&path).with_context(|| format!("cannot read `{setting}`"))?;
            config.set(name, path.to_string_lossy());
        }
    }
    let sasl = connection.sasl.or(connection
        .username
        .as_ref()
        .or(connection.password.as_ref())
        .map(|_| Sasl::Plain));
    // A password goes in the clear only where the settings say so.
    let has_tls =
        connection.tls.unwrap_or(sasl.is_some() || files.iter().any(|(.., it)| it.is_some()));
    let protocol = match (sasl.is_some(), has_tls) {
        (false, false) => "plaintext",
        (false, true) => "ssl",
        (true, false) => "sasl_plaintext",
        (true, true) => "sasl_ssl",
    };
    config.set("security.protocol", protocol);
    if let Some(sasl) = sasl {
        let Some((user, password)) =
            expanded(&connection.username)?.zip(expanded(&connection.password)?)
        else {
            bail!("SASL needs a `username` and a `password`");
        };
        let mechanism = match sasl {
            Sasl::Plain => "PLAIN",
            Sasl::ScramSha256 => "SCRAM-SHA-256",
            Sasl::ScramSha512 => "SCRAM-SHA-512",
        };
        config
            .set("sasl.mechanism", mechanism)
            .set("sasl.username", user)
            .set("sasl.password", password);
    }
    for (name, value) in defaults.iter().chain(fixed) {
        config.set(*name, *value);
    }
    for (name, value) in &connection.properties {
        let value = expand_variables(value).map_err(Error::msg)?;
        let plain = match name.trim_start_matches("topic.") {
            "request.required.acks" => "acks",
            "auto.commit.enable" => "enable.auto.commit",
            other => other,
        };
        if let Some((_, needed)) =
            fixed.iter().find(|(it, needed)| *it == plain && *needed != value)
        {
            bail!("the property `{name}` cannot be set: storing each event once needs `{needed}`");
        }
        config.set(name, value);
    }
    Ok(config)
}

/// Without the value, which may be a secret.
pub(crate) fn refusal(error: KafkaError) -> Error {
    match error {
        KafkaError::ClientConfig(_, why, name, _) => {
            Error::msg(format!("the property `{name}`: {why}"))
        }
        other => other.into(),
    }
}

/// Keeps a client's last complaint, which says more than the error code that follows from it.
#[derive(Default)]
pub(crate) struct Complaints(Mutex<Option<String>>);

impl Complaints {
    pub fn take(&self) -> Option<String> {
        lock(&self.0).take()
    }
}

impl ClientContext for Complaints {
    fn error(&self, error: KafkaError, reason: &str) {
        use RDKafkaErrorCode::{AllBrokersDown, PartitionEOF};
        if !matches!(error.rdkafka_error_code(), Some(AllBrokersDown | PartitionEOF)) {
            *lock(&self.0) = Some(reason.into());
        }
    }
}

impl ConsumerContext for Complaints {}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
