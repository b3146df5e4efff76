//! What to ship and where to, from a config file or from flags.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use penstock_wire::{MediaType, Upstream, expand_variables, one_or_more, read_toml, table_name};
use regex::bytes::Regex;
use serde::{Deserialize, Deserializer};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    #[serde(deserialize_with = "one_or_more")]
    pub to: Vec<String>,
    pub token: Option<String>,
    pub tls_ca: Option<PathBuf>,
    pub state: Option<PathBuf>,
    pub name: Option<String>,
    pub metrics: Option<String>,
    pub inputs: Vec<Input>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Input {
    pub table: String,
    #[serde(deserialize_with = "one_or_more")]
    pub files: Vec<String>,
    pub format: Option<MediaType>,
    #[serde(default, deserialize_with = "pattern")]
    pub record_start: Option<Regex>,
}

fn pattern<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Regex>, D::Error> {
    Regex::new(&String::deserialize(input)?).map(Some).map_err(serde::de::Error::custom)
}

impl Settings {
    /// Its paths are relative to its folder.
    pub fn read(path: &Path) -> Result<Self> {
        let mut settings: Settings = read_toml(path)?;
        let folder = std::path::absolute(path)?.with_file_name("");
        let texts =
            [&mut settings.token, &mut settings.name, &mut settings.metrics].into_iter().flatten();
        for text in texts.chain(&mut settings.to) {
            *text = expand_variables(text).map_err(Error::msg)?;
        }
        for path in [&mut settings.tls_ca, &mut settings.state].into_iter().flatten() {
            *path = folder.join(&path);
        }
        settings.inputs.iter_mut().for_each(|input| input.anchor(&folder));
        Ok(settings)
    }

    pub fn upstream(&self) -> Result<Upstream> {
        ensure!(!self.to.is_empty(), "say where to send, with --to URL or `to` in the config file");
        Upstream::new(&self.to, self.token.clone(), self.tls_ca.as_deref())
    }

    pub fn inputs_by_table(&self) -> Result<Vec<Vec<Input>>> {
        ensure!(
            !self.inputs.is_empty(),
            "say what to send, with --table NAME GLOB or [[inputs]] in the config file"
        );
        ensure!(
            self.name.iter().all(|it| (1..=255).contains(&it.len()) && !it.contains('\n')),
            "the name must be one line of 1 to 255 bytes"
        );
        let mut tables: BTreeMap<String, Vec<Input>> = BTreeMap::new();
        for input in &self.inputs {
            let table = table_name(&input.table).map_err(Error::msg)?;
            ensure!(!input.files.is_empty(), "an input for {table} has no `files`");
            ensure!(
                !matches!(input.format, Some(MediaType::Parquet | MediaType::Avro)),
                "an input's `format` is json or csv"
            );
            for pattern in &input.files {
                glob::Pattern::new(pattern)
                    .with_context(|| format!("`{pattern}` is not a valid glob"))?;
                ensure!(
                    !Path::new(pattern).is_dir(),
                    "{pattern} is a folder; name its files, as in '{pattern}/*.log'"
                );
            }
            tables.entry(table.clone()).or_default().push(Input { table, ..input.clone() });
        }
        Ok(tables.into_values().collect())
    }
}

impl Input {
    /// Makes its patterns absolute.
    pub fn anchor(&mut self, folder: &Path) {
        let folder = PathBuf::from(glob::Pattern::escape(&folder.to_string_lossy()));
        for pattern in &mut self.files {
            *pattern =
                folder.join(&pattern).components().collect::<PathBuf>().to_string_lossy().into();
        }
    }
}
