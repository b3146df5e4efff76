//! `[sinks.NAME]`: where a view's published intervals are delivered.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

use crate::{Connection, Definitions, Diagnostic, Name, PostgresConnection, Settings, Site};

/// Secrets stay `${VARIABLE}` references until something is delivered.
#[derive(Clone, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Sink {
    Postgres(PostgresSink),
    Files(FileSink),
    Webhook(WebhookSink),
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PostgresSink {
    view: String,
    connection: String,
    pub table: Option<String>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileSink {
    view: String,
    pub path: String,
    #[serde(default)]
    pub format: FileFormat,
    #[serde(default)]
    pub verbatim: bool,
    /// For an object store.
    #[serde(default)]
    pub options: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileFormat {
    #[default]
    Parquet,
    Csv,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WebhookSink {
    view: String,
    pub url: String,
    pub token: Option<String>,
    pub tls_ca: Option<PathBuf>,
}

/// They may hold secrets.
impl std::fmt::Debug for Sink {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Sink")
    }
}

impl Sink {
    pub fn view(&self) -> Name {
        let (Sink::Postgres(PostgresSink { view, .. })
        | Sink::Files(FileSink { view, .. })
        | Sink::Webhook(WebhookSink { view, .. })) = self;
        Name::parse(view)
    }
}

impl Settings {
    pub fn destination(&self, sink: &PostgresSink) -> Result<&PostgresConnection, Diagnostic> {
        match self.connection(&sink.connection, &Site::of_text("", ""))? {
            Connection::Postgres(connection) => Ok(connection),
            _ => Err(Diagnostic::new(format!(
                "the connection `{}` is not of type postgres",
                sink.connection
            ))),
        }
    }

    pub(crate) fn check_sinks(&self, definitions: &Definitions) -> Result<(), Diagnostic> {
        let views = || definitions.views.iter().filter(|it| it.materialized).map(|it| &it.name);
        for (name, sink) in &self.sinks {
            let view = sink.view();
            if !name.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-".contains(&it)) {
                return Err(Diagnostic::new(format!("`{name}` cannot name a sink"))
                    .help("use letters, digits, `_` and `-`"));
            }
            if views().all(|it| *it != view) {
                let message = format!("in the sink `{name}`: `{view}` is not a materialized view");
                return Err(Diagnostic::new(message)
                    .suggest(&view.to_string(), views().map(Name::to_string)));
            }
            if let Sink::Postgres(sink) = sink {
                self.destination(sink)?;
            }
        }
        Ok(())
    }
}
