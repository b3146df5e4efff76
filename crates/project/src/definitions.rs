use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_timeline::Period;
use sqlparser::ast::{ObjectName, Query};

use crate::options::Options;
use crate::parse::{self, Body, Statement};
use crate::{Diagnostic, Name, Retention, Site, SourceFile, Table, order};

#[derive(Clone, Debug, Default)]
pub struct Definitions {
    pub tables: Vec<Table>,
    /// Each view comes after the views that it reads.
    pub views: Vec<View>,
}

#[derive(Clone, Debug)]
pub struct View {
    pub name: Name,
    pub site: Site,
    pub comment: Option<String>,
    pub materialized: bool,
    pub query: Box<Query>,
    /// The `time` option, which overrides the inferred time column.
    pub time: Option<(String, Site)>,
    /// The `every` option, which overrides the inferred interval.
    pub every: Option<(Period, Site)>,
    pub retention: Option<Retention>,
}

impl Definitions {
    pub fn parse(files: &[Arc<SourceFile>]) -> Result<Self, Diagnostic> {
        let (mut tables, mut views) = (Vec::new(), Vec::new());
        let mut defined: BTreeMap<Name, Site> = BTreeMap::new();
        for file in files {
            for Statement { name, site, options, body } in parse::statements(file)? {
                let name = relation_name(&name, &site)?;
                if let Some(first) = defined.insert(name.clone(), site.clone()) {
                    let place = format!("{}:{}", first.file.name, first.span.start.line);
                    return Err(site
                        .error(format!("`{name}` is defined twice"))
                        .help(format!("the other definition is at {place}")));
                }
                match body {
                    Body::Table { columns, constraints } => {
                        tables.push(Table::from_syntax(name, site, columns, constraints, options)?);
                    }
                    Body::View { materialized, query } => {
                        views.push(view(name, site, materialized, query, options)?);
                    }
                }
            }
        }
        Ok(Definitions { tables, views: order::by_dependency(views)? })
    }

    pub fn table(&self, name: &Name) -> Option<&Table> {
        self.tables.iter().find(|table| table.name == *name)
    }
}

fn view(
    name: Name,
    site: Site,
    materialized: bool,
    query: Box<Query>,
    mut options: Options,
) -> Result<View, Diagnostic> {
    let comment = options.take("comment").map(|setting| setting.value);
    let (mut time, mut every, mut retention) = (None, None, None);
    if materialized {
        time = options.take("time").map(|setting| (setting.value, setting.value_site));
        every = options.read("every", |it| Ok((it.period()?, it.value_site.clone())))?;
        retention = options.read("retention", Retention::read)?;
    }
    options.finish(if materialized {
        "materialized view"
    } else {
        "view that is not materialized"
    })?;
    Ok(View { name, site, comment, materialized, query, time, every, retention })
}

/// A name becomes a folder in the lake, so it must be safe on every file system and object store.
fn relation_name(sql: &ObjectName, site: &Site) -> Result<Name, Diagnostic> {
    const LONGEST: usize = 128;
    let Some(name) = Name::from_sql(sql).filter(|_| sql.0.len() <= 2) else {
        return Err(site.error("expected `name` or `schema.name`"));
    };
    let is_safe = |part: &str| {
        let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_';
        (1..=LONGEST).contains(&part.len()) && !part.starts_with('_') && part.bytes().all(allowed)
    };
    if !is_safe(&name.schema) || !is_safe(&name.name) {
        return Err(site.error(format!("`{name}` cannot name a table or view")).help(format!(
            "use up to {LONGEST} of a to z, 0 to 9 and `_`, and do not start with `_`"
        )));
    }
    if matches!(name.schema.as_str(), "system" | "information_schema" | "pg_catalog") {
        return Err(site.error(format!("the schema `{}` is reserved", name.schema)));
    }
    match Name::RESERVED_SUFFIXES.iter().find(|suffix| name.name.ends_with(*suffix)) {
        Some(suffix) => Err(site.error(format!("names that end in `{suffix}` are reserved"))),
        None => Ok(name),
    }
}
