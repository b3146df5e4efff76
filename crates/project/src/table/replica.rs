//! The PostgreSQL table that a table is a live copy of.

use sqlparser::ast::ObjectName;

use crate::options::Options;
use crate::{Diagnostic, Site, Table, normalize};

#[derive(Clone, Debug)]
pub struct Replica {
    /// The name of a connection in the settings.
    pub source: String,
    pub site: Site,
    pub schema: String,
    pub table: String,
}

impl Replica {
    pub(super) fn read(options: &mut Options) -> Result<Option<Self>, Diagnostic> {
        let Some(named) = options.take("source_table") else { return Ok(None) };
        let source = options.take("source").ok_or_else(|| {
            (named
                .name_site
                .error("copying from PostgreSQL needs both `source` and `source_table`"))
            .help("`source` names a [connections.NAME] section of penstock.toml")
        })?;
        let ObjectName(parts) = named.sql(|parser| parser.parse_object_name(false))?;
        let parts: Vec<_> = parts.iter().filter_map(|it| it.as_ident().map(normalize)).collect();
        let (schema, table) = match &parts[..] {
            [table] => ("public".into(), table.clone()),
            [schema, table] => (schema.clone(), table.clone()),
            _ => return Err(named.invalid("expected `table` or `schema.table`")),
        };
        Ok(Some(Replica { source: source.value, site: source.value_site, schema, table }))
    }

    pub(super) fn check(&self, table: &Table) -> Result<(), Diagnostic> {
        let has_metadata = table.columns.iter().any(|it| it.metadata.is_some());
        match table.files.is_empty() && table.input.format.is_none() && !has_metadata {
            true => Ok(()),
            false => Err(self
                .site
                .error("a copy of a PostgreSQL table takes no `files`, `format` or `metadata`")),
        }
    }
}

impl Table {
    /// A copy takes its rows from its source alone.
    pub fn refuse_other_input(&self) -> Result<(), String> {
        let why = |source| format!("`{}` is a copy of {source}; change the rows there", self.name);
        self.replica.as_ref().map(why).map_or(Ok(()), Err)
    }
}

impl std::fmt::Display for Replica {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}.{}", self.schema, self.table)
    }
}
