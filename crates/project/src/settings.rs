use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use penstock_timeline::{DAY, HOUR, MINUTE, Period, SECOND, Zone};
use penstock_wire::expand_variables;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::sections::{self, Sections};
use crate::{Class, ClassLimits, Connection, Diagnostic, Role, Sink, SourceFile};

/// `penstock.toml`: what differs between deployments.
#[derive(Clone, Debug)]
pub struct Settings {
    pub name: Option<String>,
    /// Relative to the project's folder, unless absolute.
    pub lake: PathBuf,
    pub zone: Zone,
    /// Bytes that the queries of a refresh may hold before they spill to disk.
    pub refresh_memory: usize,
    /// The same for a user's query.
    pub query_memory: usize,
    /// How long a replaced file stays for outside readers, in microseconds.
    pub vacuum_after: i64,
    /// How long the rows of a view's previous definition are kept, in microseconds.
    pub rollback_window: i64,
    pub runs_retention: Period,
    pub restatements_retention: Period,
    pub queries_retention: Period,
    /// Bytes of acknowledged events that may wait in memory for a flush.
    pub ingest_memory: usize,
    /// Bytes that ingest leaves free on the disk, beyond what a flush needs.
    pub disk_reserve: usize,
    /// How long an event waits for a flush at most, in microseconds.
    pub flush_after: i64,
    /// In microseconds.
    pub query_timeout: i64,
    pub listeners: Listeners,
    /// Bytes of results that a server keeps.
    pub result_cache: usize,
    pub rewrites_to_rollups: bool,
    pub connections: BTreeMap<String, Connection>,
    pub roles: BTreeMap<String, Role>,
    pub classes: BTreeMap<String, ClassLimits>,
    pub sinks: BTreeMap<String, Sink>,
}

#[derive(Clone, Debug)]
pub struct Listeners {
    pub http: String,
    pub postgres: Option<String>,
    pub flight: Option<String>,
    /// Only a server needs the secret, so only a server fails if its variable is not set.
    pub token: Option<Result<String, Diagnostic>>,
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
}

impl Listeners {
    pub fn token(text: String) -> Result<String, Diagnostic> {
        match !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()) {
            true => Ok(text),
            false => Err(Diagnostic::new(
                "`token` must be printable ASCII without spaces, and not empty",
            )),
        }
    }

    pub fn listens_like(&self, other: &Self) -> bool {
        let token = |settings: &Self| settings.token.clone().map(Result::ok);
        (
            &self.http,
            &self.postgres,
            &self.flight,
            token(self),
            &self.tls_certificate,
            &self.tls_key,
        ) == (
            &other.http,
            &other.postgres,
            &other.flight,
            token(other),
            &other.tls_certificate,
            &other.tls_key,
        )
    }
}

const KEYS: [&str; 22] = [
    "name",
    "lake",
    "timezone",
    "refresh_memory",
    "query_memory",
    "vacuum_after",
    "rollback_window",
    "runs_retention",
    "restatements_retention",
    "queries_retention",
    "ingest_memory",
    "disk_reserve",
    "flush_after",
    "result_cache",
    "rollup_rewrite",
    "http",
    "postgres",
    "flight",
    "token",
    "tls_certificate",
    "tls_key",
    "query_timeout",
];

impl Default for Settings {
    fn default() -> Self {
        let days = |days| Period { days, ..Period::ZERO };
        Self {
            name: None,
            lake: "lake".into(),
            zone: Zone::UTC,
            refresh_memory: 512 << 20,
            query_memory: 4 << 30,
            vacuum_after: HOUR,
            rollback_window: 30 * DAY,
            runs_retention: days(30),
            restatements_retention: days(400),
            queries_retention: days(7),
            ingest_memory: 512 << 20,
            disk_reserve: 64 << 20,
            flush_after: 5 * SECOND,
            listeners: Listeners {
                http: "127.0.0.1:4141".into(),
                postgres: None,
                flight: None,
                token: None,
                tls_certificate: None,
                tls_key: None,
            },
            query_timeout: MINUTE,
            result_cache: 64 << 20,
            rewrites_to_rollups: true,
            roles: BTreeMap::new(),
            classes: BTreeMap::new(),
            sinks: BTreeMap::new(),
            connections: BTreeMap::new(),
        }
    }
}

type Values<'a> = BTreeMap<&'a str, Spanned<&'a str>>;

impl Settings {
    /// With `is_offline`, a setting whose variable is not set keeps its default, unless it is the zone.
    pub(crate) fn parse(
        file: &Arc<SourceFile>,
        environment: Option<&str>,
        is_offline: bool,
    ) -> Result<Self, Diagnostic> {
        let mut document =
            DeTable::parse(&file.text).map_err(|error| syntax_error(file, &error))?.into_inner();
        let [connections, roles, classes, sinks] =
            sections::KINDS.map(|kind| Sections::take(&mut document, kind, environment));
        let sections = document.remove("env");
        let mut values = strings(file, &document)?;
        let mut environments = BTreeMap::new();
        for (name, section) in
            sections.as_ref().map(|it| table(file, it)).transpose()?.into_iter().flatten()
        {
            environments.insert(name.get_ref().as_ref(), strings(file, table(file, section)?)?);
        }
        if let Some(name) = environment {
            values.extend(environments.remove(name).ok_or_else(|| {
                Diagnostic::new(format!("{} has no [env.{name}] section", file.name))
                    .suggest(name, environments.keys())
            })?);
        }
        let mut settings = Settings {
            connections: connections.read(file)?,
            roles: roles.read(file)?,
            classes: classes.read(file)?,
            sinks: sinks.read(file)?,
            ..Settings::default()
        };
        let known = Class::ALL.map(Class::name);
        if let Some(name) = settings.classes.keys().find(|it| !known.contains(&it.as_str())) {
            return Err(Diagnostic::new(format!("unknown class `{name}`")).suggest(name, known));
        }
        for (key, value) in values {
            let locate = |error: Diagnostic| error.at(file, value.span());
            let expanded = expand_variables(value.get_ref()).map_err(Diagnostic::new);
            match key {
                "token" => {
                    settings.listeners.token =
                        Some(expanded.and_then(Listeners::token).map_err(locate))
                }
                _ if is_offline && expanded.is_err() && key != "timezone" => {}
                _ => expanded.and_then(|value| settings.set(key, value)).map_err(locate)?,
            }
        }
        Ok(settings)
    }

    fn set(&mut self, key: &str, value: String) -> Result<(), Diagnostic> {
        match key {
            "name" => self.name = Some(value),
            "lake" => self.lake = lake_path(&value)?,
            "timezone" => {
                let names = chrono_tz::TZ_VARIANTS.iter().map(|zone| zone.name());
                self.zone =
                    value.parse().map_err(|why| Diagnostic::new(why).suggest(&value, names))?;
            }
            "refresh_memory" => self.refresh_memory = byte_size(&value)?,
            "query_memory" => self.query_memory = byte_size(&value)?,
            "vacuum_after" => self.vacuum_after = period(&value)?.nominal(),
            "rollback_window" => self.rollback_window = period(&value)?.nominal(),
            "runs_retention" => self.runs_retention = period(&value)?,
            "restatements_retention" => self.restatements_retention = period(&value)?,
            "queries_retention" => self.queries_retention = period(&value)?,
            "ingest_memory" => self.ingest_memory = byte_size(&value)?,
            "disk_reserve" => self.disk_reserve = byte_size(&value)?,
            "flush_after" => self.flush_after = period(&value)?.nominal(),
            "result_cache" if value == "off" => self.result_cache = 0,
            "result_cache" => self.result_cache = byte_size(&value)?,
            "rollup_rewrite" if value == "on" || value == "off" => {
                self.rewrites_to_rollups = value == "on"
            }
            "rollup_rewrite" => return Err(Diagnostic::new("expected \"on\" or \"off\"")),
            "http" => self.listeners.http = value,
            "postgres" => self.listeners.postgres = Some(value),
            "flight" => self.listeners.flight = Some(value),
            "tls_certificate" => self.listeners.tls_certificate = Some(value.into()),
            "tls_key" => self.listeners.tls_key = Some(value.into()),
            _ => self.query_timeout = period(&value)?.nominal(),
        }
        Ok(())
    }
}

fn table<'a, 'i>(
    file: &Arc<SourceFile>,
    value: &'a Spanned<DeValue<'i>>,
) -> Result<&'a DeTable<'i>, Diagnostic> {
    let expected = || Diagnostic::new("expected an [env.NAME] section").at(file, value.span());
    value.get_ref().as_table().ok_or_else(expected)
}

fn strings<'a>(file: &Arc<SourceFile>, table: &'a DeTable) -> Result<Values<'a>, Diagnostic> {
    let mut values = Values::new();
    for (key, value) in table {
        let name: &str = key.get_ref();
        if !KEYS.contains(&name) {
            let unknown = Diagnostic::new(format!("unknown setting `{name}`"));
            return Err(unknown
                .at(file, key.span())
                .suggest(name, KEYS.into_iter().chain(sections::KINDS.map(|it| it.0))));
        }
        let Some(text) = value.get_ref().as_str() else {
            return Err(
                Diagnostic::new(format!("`{name}` must be in quotes")).at(file, value.span())
            );
        };
        values.insert(name, Spanned::new(value.span(), text));
    }
    Ok(values)
}

/// A line that may hold a secret is not quoted.
fn syntax_error(file: &Arc<SourceFile>, error: &toml::de::Error) -> Diagnostic {
    let span = error.span().unwrap_or(0..0);
    let before = file.text.bytes().take(span.start).filter(|it| *it == b'\n').count();
    let line = file.text.lines().nth(before).unwrap_or_default();
    match ["password", "token", "secret", "key"].iter().any(|it| line.contains(it)) {
        true => Diagnostic::new(format!("{}, line {}: {}", file.name, before + 1, error.message())),
        false => Diagnostic::new(error.message()).at(file, span),
    }
}

fn lake_path(text: &str) -> Result<PathBuf, Diagnostic> {
    match text.split_once("://") {
        None if text.is_empty() => Err(Diagnostic::new("`lake` is empty")),
        None => Ok(text.into()),
        Some(("file", path)) => Ok(path.into()),
        Some((scheme, _)) => Err(Diagnostic::new(format!("a lake cannot be on `{scheme}://`"))
            .help("give a path on a local file system")),
    }
}

pub fn byte_size(text: &str) -> Result<usize, Diagnostic> {
    let units = [
        ("KiB", 1 << 10),
        ("MiB", 1 << 20),
        ("GiB", 1 << 30),
        ("MB", 1_000_000),
        ("GB", 1_000_000_000),
    ];
    let size = units.iter().find_map(|(unit, bytes)| {
        text.strip_suffix(unit)?.trim().parse::<usize>().ok()?.checked_mul(*bytes)
    });
    size.filter(|&size| size > 0).ok_or_else(|| {
        Diagnostic::new(format!("`{text}` is not a size"))
            .help("write it as \"512 MiB\" or \"4 GiB\"")
    })
}

pub(crate) fn period(text: &str) -> Result<Period, Diagnostic> {
    text.parse().ok().filter(|period: &Period| period.nominal() > 0).ok_or_else(|| {
        Diagnostic::new(format!("`{text}` is not a length of time above zero"))
            .help("write it as \"30 seconds\" or \"7 days\"")
    })
}
