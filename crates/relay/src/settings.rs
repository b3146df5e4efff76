//! A relay's config file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Error, Result};
use penstock_project::{Connection, Diagnostic, Listeners, PenstockConnection};
use penstock_wire::{expand_variables, one_or_more, read_toml};
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    pub name: Option<String>,
    pub http: Option<String>,
    token: Option<String>,
    tls_certificate: Option<PathBuf>,
    tls_key: Option<PathBuf>,
    pub spool: Option<PathBuf>,
    pub(crate) spool_limit: Option<String>,
    /// How many bundles of one table may be on their way from the spool.
    pub(crate) parallel: Option<std::num::NonZeroU8>,
    pub(crate) connections: BTreeMap<String, Connection>,
    pub(crate) routes: Vec<RouteSettings>,
    pub(crate) sources: Vec<SourceSettings>,
    /// The folder that its paths are relative to.
    #[serde(skip)]
    pub root: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RouteSettings {
    #[serde(deserialize_with = "one_or_more", alias = "table")]
    pub tables: Vec<String>,
    pub to: String,
    pub topic: Option<String>,
    pub key: Option<String>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SourceSettings {
    pub source: String,
    pub topic: String,
    pub table: String,
    pub format: Option<SourceFormat>,
    pub start_from: Option<String>,
    pub group: Option<String>,
}

/// Only Avro needs the site's help. The table reads all others.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SourceFormat {
    Avro,
}

impl Settings {
    pub fn read(path: &Path) -> Result<Self> {
        let mut settings: Settings = read_toml(path)?;
        settings.root = std::path::absolute(path)?.with_file_name("");
        settings.spool = settings.spool.map(|it| settings.root.join(it));
        for text in
            [&mut settings.name, &mut settings.http, &mut settings.token].into_iter().flatten()
        {
            *text = expand_variables(text).map_err(Error::msg)?;
        }
        Ok(settings)
    }

    /// Every table goes to `urls`. The token that they need is needed here too, or the relay would
    /// open them to anyone.
    pub fn forwarding_to(urls: Vec<String>, tls_ca: Option<PathBuf>) -> Self {
        let (token, to) = (penstock_wire::token_from_environment(), "upstream".to_owned());
        let connection = PenstockConnection {
            urls,
            token: token.as_ref().map(|_| "${PENSTOCK_TOKEN}".into()),
            tls_ca,
        };
        Settings {
            token,
            connections: [(to.clone(), Connection::Penstock(connection))].into(),
            routes: vec![RouteSettings { tables: vec!["*".into()], to, topic: None, key: None }],
            ..Settings::default()
        }
    }

    pub(crate) fn name(&self) -> String {
        self.name.clone().unwrap_or_else(penstock_wire::host_name)
    }

    pub(crate) fn connection(&self, name: &str) -> Result<&Connection, Diagnostic> {
        self.connections.get(name).ok_or_else(|| {
            Diagnostic::new(format!("there is no [connections.{name}] section"))
                .suggest(name, self.connections.keys())
        })
    }

    pub fn listener(&self) -> Listeners {
        Listeners {
            http: self.http.clone().unwrap_or("127.0.0.1:4142".into()),
            token: self.token.clone().map(Listeners::token),
            tls_certificate: self.tls_certificate.clone(),
            tls_key: self.tls_key.clone(),
            ..penstock_project::Settings::default().listeners
        }
    }
}
