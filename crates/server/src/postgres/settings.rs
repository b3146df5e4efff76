//! What SET and SHOW know. Only the search path and the time limit have any effect.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use penstock_pgcatalog::SERVER_VERSION;
use penstock_timeline::{Period, Zone};

use super::failure::{TOO_LARGE, coded};
use super::messages::{put, texts};

const MAX_SETTINGS: usize = 100;
const MAX_BYTES: usize = 4096;

/// No session can change them.
const FIXED: [(&str, &str); 17] = [
    ("server_version", SERVER_VERSION),
    ("server_encoding", "UTF8"),
    ("client_encoding", "UTF8"),
    ("datestyle", "ISO, MDY"),
    ("intervalstyle", "postgres"),
    ("integer_datetimes", "on"),
    ("standard_conforming_strings", "on"),
    ("is_superuser", "off"),
    ("server_version_num", "150000"),
    ("transaction_isolation", "read committed"),
    ("default_transaction_isolation", "read committed"),
    ("bytea_output", "hex"),
    ("max_index_keys", "32"),
    ("max_identifier_length", "63"),
    ("default_table_access_method", "heap"),
    ("lc_collate", "C"),
    ("lc_ctype", "C"),
];
const DEFAULTS: [(&str, &str); 6] = [
    ("search_path", "\"$user\", public"),
    ("application_name", ""),
    ("statement_timeout", "0"),
    ("extra_float_digits", "1"),
    ("client_min_messages", "notice"),
    ("transaction_read_only", "off"),
];
/// Clients are told of these, under these spellings.
const ANNOUNCED: &str = "server_version server_encoding client_encoding DateStyle IntervalStyle TimeZone \
    integer_datetimes standard_conforming_strings is_superuser application_name";

type Values = BTreeMap<String, String>;

pub(super) struct Settings {
    zone: String,
    /// As the connection began.
    initial: Values,
    session: Values,
    /// Until the transaction ends.
    local: Values,
    /// What a rollback restores.
    committed: Values,
    announced: Values,
}

fn time_limit(text: &str) -> Option<Duration> {
    let length =
        || Some(Duration::from_micros(text.parse::<Period>().ok()?.nominal().try_into().ok()?));
    text.trim_end_matches("ms").trim().parse().ok().map(Duration::from_millis).or_else(length)
}

impl Settings {
    /// `given` are the first message's.
    pub fn new(zone: Zone, given: &[(&str, &str)]) -> Result<Self> {
        let (initial, local, committed, announced) = Default::default();
        let session = DEFAULTS.iter().map(|it| (it.0.into(), it.1.into())).collect();
        let mut settings =
            Settings { zone: zone.to_string(), initial, session, local, committed, announced };
        let options =
            given.iter().filter(|it| it.0 == "options").flat_map(|it| it.1.split_whitespace());
        let options = options
            .filter_map(|it| it.trim_start_matches("-c").trim_start_matches("--").split_once('='));
        for (name, value) in given
            .iter()
            .copied()
            .filter(|it| !["user", "database", "options"].contains(&it.0))
            .chain(options)
        {
            settings.set(&name.to_lowercase(), Some(value), false)?;
        }
        (settings.initial, settings.committed) =
            (settings.session.clone(), settings.session.clone());
        Ok(settings)
    }

    fn fixed(&self, name: &str) -> Option<&str> {
        FIXED
            .iter()
            .find(|it| it.0 == name)
            .map(|it| it.1)
            .or((name == "timezone").then_some(&self.zone))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.fixed(name).or_else(|| Some(self.local.get(name).or(self.session.get(name))?))
    }

    pub fn all(&self) -> Values {
        let names = FIXED
            .iter()
            .map(|it| it.0)
            .chain(["timezone"])
            .chain(self.session.keys().map(String::as_str));
        names.filter_map(|it| Some((it.into(), self.get(it)?.into()))).collect()
    }

    /// `None` resets it. Gives a warning if it stays as it is.
    pub fn set(
        &mut self,
        name: &str,
        value: Option<&str>,
        is_local: bool,
    ) -> Result<Option<String>> {
        if let Some(fixed) = self.fixed(name) {
            let is_same =
                value.is_none_or(|it| fixed.to_lowercase().starts_with(&it.to_lowercase()));
            return Ok((!is_same).then(|| format!("{name} stays {fixed}")));
        }
        let value =
            value.or(self.initial.get(name).map(String::as_str)).unwrap_or_default().to_owned();
        ensure!(
            name != "statement_timeout" || time_limit(&value).is_some(),
            coded("22023", format!("`{value}` is not a length of time"))
        );
        self.local.remove(name);
        let values = if is_local { &mut self.local } else { &mut self.session };
        let has_room = values.len() < MAX_SETTINGS || values.contains_key(name);
        ensure!(
            has_room && name.len() + value.len() <= MAX_BYTES,
            coded(TOO_LARGE, "too many settings, or too long a one")
        );
        values.insert(name.into(), value);
        Ok(None)
    }

    pub fn reset(&mut self) {
        (self.session, self.local) = (self.initial.clone(), Values::new());
    }

    pub fn end_transaction(&mut self, commits: bool) {
        self.local.clear();
        if commits {
            self.committed.clone_from(&self.session)
        } else {
            self.session.clone_from(&self.committed)
        }
    }

    pub fn search_path(&self) -> Vec<String> {
        let schemas = self.get("search_path").unwrap_or_default().split(',').map(str::trim);
        let schemas = schemas.map(|it| {
            if it.starts_with('"') { it.trim_matches('"').into() } else { it.to_lowercase() }
        });
        schemas.filter(|it| !["$user", "pg_catalog", ""].contains(&it.as_str())).collect()
    }

    pub fn time_limit(&self) -> Option<Duration> {
        time_limit(self.get("statement_timeout")?).filter(|it| !it.is_zero())
    }

    /// Tells the client of what has changed.
    pub fn announce(&mut self, out: &mut Vec<u8>) {
        for name in ANNOUNCED.split(' ') {
            let value = self.get(&name.to_lowercase()).unwrap_or_default();
            if self.announced.get(name).is_none_or(|it| it != value) {
                put(out, b'S', &texts([name, value]));
                self.announced.insert(name.into(), value.into());
            }
        }
    }
}
