//! A connection that gives every value as the same text, however the server is set up.

use anyhow::{Error, Result, anyhow, ensure};
use penstock_project::PostgresConnection;
use penstock_wire::expand_variables;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use pg_walstream::{PgReplicationConnection, PgResult, ReplicationError, parse_lsn};
use serde::de::DeserializeOwned;

/// With row security on, a snapshot would silently lack rows that the log has.
const SESSION: &str = "SET client_encoding = 'UTF8'; SET datestyle = 'ISO'; SET intervalstyle = 'postgres'; \
    SET timezone = 'UTC'; SET extra_float_digits = 3; SET bytea_output = 'hex'; SET row_security = off; \
    SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0; SET search_path = pg_catalog";
const DEFAULTS: &str = "connect_timeout=10&keepalives_idle=30&application_name=penstock";

/// A URL, in its parts.
#[derive(Clone)]
pub struct Address {
    scheme: String,
    user: Option<String>,
    pub password: Option<String>,
    /// The host, the port and the database.
    place: String,
    options: Vec<String>,
}

impl Address {
    pub fn parse(url: &str) -> Result<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        ensure!(
            matches!(scheme, "postgres" | "postgresql"),
            "expected an address such as postgres://user@host:5432/database"
        );
        let (rest, options) = rest.split_once('?').unwrap_or((rest, ""));
        let (user, place) =
            rest.rsplit_once('@').map_or((None, rest), |(user, place)| (Some(user), place));
        let (user, mut password) = match user.and_then(|it| it.split_once(':')) {
            Some((user, password)) => (Some(user), Some(password)),
            None => (user, None),
        };
        let mut options: Vec<&str> = options.split('&').filter(|it| !it.is_empty()).collect();
        options.retain(|it| it.strip_prefix("password=").map(|it| password = Some(it)).is_none());
        Ok(Address {
            scheme: scheme.into(),
            user: user.map(String::from),
            password: password.map(|it| percent_decode_str(it).decode_utf8_lossy().into()),
            place: place.into(),
            options: options.into_iter().map(String::from).collect(),
        })
    }

    pub fn of(connection: &PostgresConnection) -> Result<Self> {
        let expand = |text: &String| expand_variables(text).map_err(Error::msg);
        let address = Address::parse(&expand(&connection.url)?)?;
        let password = connection.password.as_ref().map(expand).transpose()?;
        Ok(Address { password: password.or(address.password), ..address })
    }

    pub fn database(&self) -> &str {
        self.place.split_once('/').map_or("", |it| it.1)
    }

    fn with(&self, password: &str, options: &[String]) -> String {
        let user = self.user.as_ref().map(|user| format!("{user}{password}@")).unwrap_or_default();
        let mark = if options.is_empty() { "" } else { "?" };
        format!("{}://{user}{}{mark}{}", self.scheme, self.place, options.join("&"))
    }

    pub fn without_password(&self) -> String {
        self.with("", &self.options)
    }
}

pub struct Client(pub(crate) PgReplicationConnection);

/// The server's own words.
pub(crate) fn said(error: ReplicationError) -> Error {
    let text = error.to_string();
    let text = text.split("\nROUTINE: ").next().unwrap_or_default();
    let start = ["ERROR: ", "FATAL: "].iter().find_map(|it| Some(text.find(it)? + it.len()));
    let without_kind = || text.split_once("error: ").map_or(text, |it| it.1);
    anyhow!("{}", start.map_or_else(without_kind, |it| &text[it..]).trim())
}

pub fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

impl Client {
    pub fn connect(address: &Address, replicates: bool) -> Result<Self> {
        let password = address
            .password
            .as_ref()
            .map(|it| format!(":{}", utf8_percent_encode(it, NON_ALPHANUMERIC)));
        let mode = replicates.then(|| "replication=database".into());
        let options: Vec<String> =
            [DEFAULTS.into()].into_iter().chain(address.options.clone()).chain(mode).collect();
        let url = address.with(&password.unwrap_or_default(), &options);
        let mut client = Client(PgReplicationConnection::connect(&url).map_err(said)?);
        if client.0.server_version() >= 140_000 {
            // So that a wait ends when we do. Some platforms refuse it.
            let _ = client.run("SET client_connection_check_interval = 1000");
        }
        client.run(SESSION).map(|_| client)
    }

    pub fn run(&mut self, sql: &str) -> Result<PgResult> {
        self.0.exec(sql).map_err(said)
    }

    pub fn rows<T: DeserializeOwned>(&mut self, query: &str) -> Result<Vec<T>> {
        let result =
            self.run(&format!("SELECT coalesce(json_agg(found), '[]') FROM ({query}) found"))?;
        Ok(serde_json::from_slice(result.get_bytes(0, 0).unwrap_or_default())?)
    }

    pub fn text(&mut self, query: &str) -> Result<String> {
        Ok(self.run(query)?.get_value(0, 0).unwrap_or_default())
    }

    /// Replication sends nothing that is not durable.
    pub fn log_end(&mut self) -> Result<u64> {
        Ok(parse_lsn(&self.text("SELECT pg_current_wal_flush_lsn()")?)?)
    }
}
