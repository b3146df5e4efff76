//! The Kafka topic that a table reads, and the columns that hold a message's metadata.

use crate::options::{Options, Setting};
use crate::{ColumnType, Diagnostic, Format, Site, Table};

#[derive(Clone, Debug)]
pub struct Topic {
    /// The name of a connection in the settings.
    pub source: String,
    pub site: Site,
    pub name: String,
    /// `earliest`, `latest` or a time.
    pub start_from: Option<(String, Site)>,
    /// The consumer group that its offsets are mirrored to.
    pub group: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metadata {
    Key,
    Partition,
    Offset,
    Timestamp,
}

impl Topic {
    pub const NAME_RULE: &str = "a topic's name has 1 to 249 letters, digits, `.`, `_` and `-`";

    pub fn is_name(name: &str) -> bool {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        (1..=249).contains(&name.len()) && name.bytes().all(is_allowed)
    }

    pub(super) fn read(options: &mut Options) -> Result<Option<Self>, Diagnostic> {
        match ["source", "topic", "start_from", "group"].map(|name| options.take(name)) {
            [_, Some(topic), ..] if !Self::is_name(&topic.value) => {
                Err(topic.invalid(Self::NAME_RULE))
            }
            [Some(source), Some(topic), start_from, group] => Ok(Some(Topic {
                source: source.value,
                site: source.value_site,
                name: topic.value,
                start_from: start_from.map(|it| (it.value, it.value_site)),
                group: group.map(|it| it.value),
            })),
            given => given.into_iter().flatten().next().map_or(Ok(None), |setting| {
                Err(setting
                    .name_site
                    .error("reading from Kafka needs both `source` and `topic`")
                    .help("`source` names a [connections.NAME] section of penstock.toml; for PostgreSQL, give `source_table`"))
            }),
        }
    }

    pub(super) fn check(&self, table: &Table) -> Result<(), Diagnostic> {
        if table.input.format == Some(Format::Parquet) {
            return Err(self.site.error("a topic's messages cannot be Parquet"));
        }
        if table.is_its_files() {
            return Err(self
                .site
                .error("the `files` of this keyed table are its whole content, so it cannot read a topic too")
                .help("set on_change = 'append'"));
        }
        Ok(())
    }
}

impl Metadata {
    pub(super) fn read(setting: &Setting, kind: &ColumnType) -> Result<Self, Diagnostic> {
        use ColumnType::{BigInt, Binary, Int, Text, Timestamp};
        let metadata = setting.one_of(&[
            ("key", Metadata::Key),
            ("partition", Metadata::Partition),
            ("offset", Metadata::Offset),
            ("timestamp", Metadata::Timestamp),
        ])?;
        let allowed: &[ColumnType] = match metadata {
            Metadata::Key => &[Text, Binary],
            Metadata::Partition => &[Int, BigInt],
            Metadata::Offset => &[BigInt],
            Metadata::Timestamp => &[Timestamp],
        };
        if allowed.contains(kind) {
            return Ok(metadata);
        }
        let allowed: Vec<String> = allowed.iter().map(ColumnType::to_string).collect();
        Err(setting
            .invalid(format_args!("the column must be {}, not {kind}", allowed.join(" or "))))
    }
}
