//! What a materialized view's intervals must meet before they are published.

use sqlparser::ast::Query;
use sqlparser::parser::Parser;

use crate::options::{Options, Setting};
use crate::{Diagnostic, Name, Site, SqlDialect, normalize};

const OPTIONS: [&str; 3] = ["check", "unique", "min_rows"];

#[derive(Clone, Debug)]
pub struct Audit {
    /// The option's name, or the one after `CREATE AUDIT`.
    pub name: String,
    pub site: Site,
    /// If not, a failure is only a warning.
    pub blocks: bool,
    pub rule: AuditRule,
}

#[derive(Clone, Debug)]
pub enum AuditRule {
    /// The query for the rows that fail a predicate. Its spans are in this text, not in the file.
    Check(Box<Query>, Site),
    Unique(Vec<String>),
    MinRows(u64),
    /// Returns the offending rows.
    Named(Box<Query>),
}

impl Audit {
    pub(crate) fn of_options(view: &Name, options: &mut Options) -> Result<Vec<Self>, Diagnostic> {
        let blocks = severity(options)?;
        let audit = |setting: Setting| {
            let rule = match setting.name.as_str() {
                "check" => check(view, &setting)?,
                "unique" => {
                    let names =
                        setting.sql(|it| it.parse_comma_separated(Parser::parse_identifier))?;
                    AuditRule::Unique(names.iter().map(normalize).collect())
                }
                _ => AuditRule::MinRows(
                    setting.value.parse().map_err(|_| setting.invalid("expected a count"))?,
                ),
            };
            Ok(Audit { name: setting.name, site: setting.value_site, blocks, rule })
        };
        OPTIONS.into_iter().filter_map(|name| options.take(name)).map(audit).collect()
    }

    pub(crate) fn named(
        name: String,
        site: Site,
        query: Box<Query>,
        mut options: Options,
    ) -> Result<Self, Diagnostic> {
        if OPTIONS.contains(&name.as_str()) {
            return Err(site.error(format!("`{name}` is an option, and cannot name an audit")));
        }
        let blocks = severity(&mut options)?;
        options.take("comment");
        options.finish("named audit")?;
        Ok(Audit { name, site, blocks, rule: AuditRule::Named(query) })
    }

    pub fn query(&self) -> Option<&Query> {
        match &self.rule {
            AuditRule::Check(query, _) | AuditRule::Named(query) => Some(query),
            AuditRule::Unique(_) | AuditRule::MinRows(_) => None,
        }
    }
}

fn severity(options: &mut Options) -> Result<bool, Diagnostic> {
    let blocks = options.read("severity", |it| it.one_of(&[("block", true), ("warn", false)]))?;
    Ok(blocks.unwrap_or(true))
}

fn check(view: &Name, setting: &Setting) -> Result<AuditRule, Diagnostic> {
    // Parsed alone first, so that it is one whole expression. As in SQL, NULL passes.
    setting.sql(|parser| parser.parse_expr())?;
    let Name { schema, name } = view;
    let text = format!("SELECT * FROM \"{schema}\".\"{name}\" WHERE NOT (\n{}\n)", setting.value);
    let query = Parser::new(&SqlDialect).try_with_sql(&text).and_then(|mut it| it.parse_query());
    let site = Site::of_text("check", text);
    Ok(AuditRule::Check(query.map_err(|why| setting.invalid(why))?, site))
}
