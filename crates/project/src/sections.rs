//! Named sections of `penstock.toml`, such as `[connections.NAME]`.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use crate::{Diagnostic, SourceFile};

/// The key of each kind of section, and what one is called.
pub(crate) const KINDS: [(&str, &str); 4] =
    [("connections", "connection"), ("roles", "role"), ("classes", "class"), ("sinks", "sink")];

/// Those of one kind that apply.
pub(crate) struct Sections<'i> {
    key: &'static str,
    noun: &'static str,
    found: Vec<Spanned<DeValue<'i>>>,
}

fn as_table<'a, 'i>(value: &'a mut DeValue<'i>) -> Option<&'a mut DeTable<'i>> {
    match value {
        DeValue::Table(table) => Some(table),
        _ => None,
    }
}

impl<'i> Sections<'i> {
    /// Takes them out of the document, and out of every environment.
    pub fn take(
        document: &mut DeTable<'i>,
        (key, noun): (&'static str, &'static str),
        environment: Option<&str>,
    ) -> Self {
        let mut found: Vec<_> = document.remove(key).into_iter().collect();
        let environments = document.get_mut("env").and_then(|it| as_table(it.get_mut()));
        for (name, section) in environments.into_iter().flat_map(|it| it.iter_mut()) {
            let own = as_table(section.get_mut()).and_then(|it| it.remove(key));
            found.extend(own.filter(|_| environment == Some(name.get_ref())));
        }
        Sections { key, noun, found }
    }

    /// An environment's keys override those of the section of the same name.
    pub fn read<T: DeserializeOwned>(
        self,
        file: &Arc<SourceFile>,
    ) -> Result<BTreeMap<String, T>, Diagnostic> {
        let Sections { key, noun, found } = self;
        let mut merged: BTreeMap<String, Spanned<toml::Table>> = BTreeMap::new();
        for section in found {
            let span = section.span();
            let named = BTreeMap::<String, Spanned<toml::Table>>::deserialize(
                ValueDeserializer::from(section),
            );
            let named = named.map_err(|_| {
                Diagnostic::new(format!("expected a [{key}.NAME] section")).at(file, span)
            })?;
            for (name, keys) in named {
                let earlier =
                    merged.entry(name).or_insert(Spanned::new(keys.span(), toml::Table::new()));
                earlier.get_mut().extend(keys.into_inner());
            }
        }
        let read = |(name, keys): (String, Spanned<toml::Table>)| {
            let span = keys.span();
            match keys.into_inner().try_into() {
                Ok(section) => Ok((name, section)),
                Err::<_, toml::de::Error>(why) => {
                    Err(Diagnostic::new(format!("in the {noun} `{name}`: {}", why.message()))
                        .at(file, span))
                }
            }
        };
        merged.into_iter().map(read).collect()
    }
}
