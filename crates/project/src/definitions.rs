use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use sqlparser::ast::{ObjectName, Spanned};

use crate::parse::{self, Body, Statement};
use crate::{Audit, Diagnostic, Measure, Name, Site, SourceFile, Table, View, order};

#[derive(Clone, Debug, Default)]
pub struct Definitions {
    pub tables: Vec<Table>,
    /// Each view comes after the views that it reads.
    pub views: Vec<View>,
    pub measures: Vec<Measure>,
}

impl Definitions {
    /// The files that script steps depend on are read from `root`.
    pub fn parse(files: &[Arc<SourceFile>], root: &Path) -> Result<Self, Diagnostic> {
        let (mut tables, mut views, mut audits) = (Vec::new(), Vec::new(), Vec::new());
        let mut measures: Vec<Measure> = Vec::new();
        let mut defined: BTreeMap<Name, Site> = BTreeMap::new();
        for file in files {
            for Statement { name, site, options, body } in parse::statements(file)? {
                let (written, name) = (&name, relation_name(&name, &site)?);
                if !matches!(body, Body::Audit { .. } | Body::Measure { .. })
                    && let Some(first) = defined.insert(name.clone(), site.clone())
                {
                    return Err(defined_twice(&name.to_string(), &site, &first));
                }
                match body {
                    Body::Table { columns, constraints } => {
                        tables.push(Table::from_syntax(name, site, columns, constraints, options)?);
                    }
                    Body::View { materialized, query } => {
                        views.push(View::from_syntax(
                            name,
                            site,
                            materialized,
                            query,
                            options,
                            root,
                        )?);
                    }
                    Body::Measure { relation, value } => {
                        let measure =
                            Measure::from_syntax(written, site, &relation, *value, options)?;
                        let is_same = |it: &&Measure| {
                            (&it.name, &it.relation) == (&measure.name, &measure.relation)
                        };
                        if let Some(first) = measures.iter().find(is_same) {
                            return Err(defined_twice(&measure.name, &measure.site, &first.site));
                        }
                        measures.push(measure);
                    }
                    Body::Audit { view, query } => {
                        audits.push((view, Audit::named(name.to_string(), site, query, options)?));
                    }
                }
            }
        }
        audits.into_iter().try_for_each(|(view, audit)| attach(audit, &view, &mut views))?;
        let histories = tables.iter().filter(|it| it.is_keyed()).map(Table::history);
        Ok(Definitions {
            views: histories.chain(order::by_dependency(views)?).collect(),
            tables,
            measures,
        })
    }

    pub fn table(&self, name: &Name) -> Option<&Table> {
        self.tables.iter().find(|table| table.name == *name)
    }

    pub(crate) fn dependencies(&self) -> impl Iterator<Item = &crate::Dependency> {
        self.views.iter().flat_map(|view| &view.script).flat_map(|script| &script.depends)
    }
}

fn defined_twice(name: &str, site: &Site, first: &Site) -> Diagnostic {
    let place = format!("{}:{}", first.file.name, first.span.start.line);
    site.error(format!("`{name}` is defined twice"))
        .help(format!("the other definition is at {place}"))
}

fn attach(audit: Audit, named: &ObjectName, views: &mut [View]) -> Result<(), Diagnostic> {
    let name = Name::from_sql(named);
    let is_it = |view: &&mut View| view.materialized && Some(&view.name) == name.as_ref();
    let Some(view) = views.iter_mut().find(is_it) else {
        let known = views.iter().filter(|view| view.materialized).map(|it| it.name.to_string());
        let error =
            audit.site.narrow(named.span()).error(format!("`{named}` is not a materialized view"));
        return Err(error.suggest(&named.to_string(), known));
    };
    if let Some(first) = view.audits.iter().find(|it| it.name == audit.name) {
        return Err(defined_twice(&audit.name, &audit.site, &first.site));
    }
    view.audits.push(audit);
    Ok(())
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
