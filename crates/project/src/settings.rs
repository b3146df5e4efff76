use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use penstock_timeline::Zone;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::{Diagnostic, SourceFile};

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
}

const KEYS: [&str; 5] = ["name", "lake", "timezone", "refresh_memory", "query_memory"];

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: None,
            lake: "lake".into(),
            zone: Zone::UTC,
            refresh_memory: 512 << 20,
            query_memory: 4 << 30,
        }
    }
}

type Values<'a> = BTreeMap<&'a str, Spanned<&'a str>>;

impl Settings {
    pub fn parse(file: &Arc<SourceFile>, environment: Option<&str>) -> Result<Self, Diagnostic> {
        let mut document = DeTable::parse(&file.text)
            .map_err(|error| {
                Diagnostic::new(error.message()).at(file, error.span().unwrap_or(0..0))
            })?
            .into_inner();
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
        let mut settings = Settings::default();
        for (key, value) in values {
            settings.set(key, value.get_ref()).map_err(|error| error.at(file, value.span()))?;
        }
        Ok(settings)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), Diagnostic> {
        let value = expand_variables(value)?;
        match key {
            "name" => self.name = Some(value),
            "lake" => self.lake = lake_path(&value)?,
            "timezone" => {
                let names = chrono_tz::TZ_VARIANTS.iter().map(|zone| zone.name());
                self.zone =
                    value.parse().map_err(|why| Diagnostic::new(why).suggest(&value, names))?;
            }
            "refresh_memory" => self.refresh_memory = byte_size(&value)?,
            _ => self.query_memory = byte_size(&value)?,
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
            return Err(unknown.at(file, key.span()).suggest(name, KEYS));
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

fn expand_variables(mut text: &str) -> Result<String, Diagnostic> {
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once("${") {
        let (name, after) =
            rest.split_once('}').ok_or_else(|| Diagnostic::new("`${` has no closing `}`"))?;
        let value = std::env::var(name)
            .map_err(|_| Diagnostic::new(format!("the environment variable {name} is not set")))?;
        expanded.extend([before, &value]);
        text = after;
    }
    Ok(expanded + text)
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

fn byte_size(text: &str) -> Result<usize, Diagnostic> {
    let units = [("MiB", 1 << 20), ("GiB", 1 << 30), ("MB", 1_000_000), ("GB", 1_000_000_000)];
    let size = units.iter().find_map(|(unit, bytes)| {
        text.strip_suffix(unit)?.trim().parse::<usize>().ok()?.checked_mul(*bytes)
    });
    size.filter(|&size| size > 0).ok_or_else(|| {
        Diagnostic::new(format!("`{text}` is not a size"))
            .help("write it as \"512 MiB\" or \"4 GiB\"")
    })
}
