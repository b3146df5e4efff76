//! What the settings of a project, a relay and an agent have in common.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

/// Replaces each `${NAME}` in a setting by that environment variable.
pub fn expand_variables(mut text: &str) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once("${") {
        let (name, after) = rest.split_once('}').ok_or("`${` has no closing `}`")?;
        let value = std::env::var(name)
            .map_err(|_| format!("the environment variable {name} is not set"))?;
        expanded.extend([before, &value]);
        text = after;
    }
    Ok(expanded + text)
}

pub fn token_from_environment() -> Option<String> {
    std::env::var("PENSTOCK_TOKEN").ok().filter(|it| !it.is_empty())
}

/// For `deserialize_with`.
pub fn one_or_more<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected text in quotes, or a list of such")]
    enum Given {
        One(String),
        Several(Vec<String>),
    }
    Ok(match Given::deserialize(input)? {
        Given::One(one) => vec![one],
        Given::Several(several) => several,
    })
}

/// In one spelling, which is safe as a file's name and as a label.
pub fn table_name(given: &str) -> Result<String, String> {
    let name = given.to_lowercase();
    let is_part =
        |part: &str| !part.is_empty() && part.chars().all(|it| it.is_alphanumeric() || it == '_');
    match name.len() <= 240 && name.splitn(2, '.').all(is_part) {
        true => Ok(name.strip_prefix("public.").unwrap_or(&name).into()),
        false => Err(format!("`{given}` is not a table's name, such as clicks or ads.clicks")),
    }
}

/// An error names its line without quoting it, as that may hold a secret.
pub fn read_toml<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let text = fs_err::read_to_string(path)?;
    toml::from_str(&text).map_err(|error| {
        let line = 1 + text
            .bytes()
            .take(error.span().map_or(0, |it| it.start))
            .filter(|it| *it == b'\n')
            .count();
        anyhow::anyhow!("{}, line {line}: {}", path.display(), error.message())
    })
}
