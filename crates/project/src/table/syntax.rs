//! From `CREATE TABLE` to a table.

use sqlparser::ast::{ColumnOption, Expr, Spanned, TableConstraint};

use super::input_options::{file_patterns, input_options, max_rejected};
use super::{Column, Metadata, Replica, Table, Topic, hidden};
use crate::options::{Options, Setting};
use crate::parse::ColumnSyntax;
use crate::{ColumnType, Diagnostic, Format, Member, Name, OnChange, Retention, Site, normalize};

impl Table {
    pub(crate) fn from_syntax(
        name: Name,
        site: Site,
        columns: Vec<ColumnSyntax>,
        constraints: Vec<(TableConstraint, Site)>,
        mut options: Options,
    ) -> Result<Self, Diagnostic> {
        let micros = |setting: &Setting| Ok(setting.period()?.nominal());
        let on_change = [("append", OnChange::Append), ("replace", OnChange::Replace)];
        let (time, version) = (options.take("time"), options.take("version"));
        let max_future = options.read("max_future", micros)?;
        let retention = options.read("retention", Retention::read)?;
        let rejected_retention = options.read("rejected_retention", Retention::read)?;
        let plain = Table::of_members(name, &site, Vec::new(), None);
        let mut table = Table {
            files: options.read("files", file_patterns)?.unwrap_or_default(),
            replica: Replica::read(&mut options)?,
            topic: Topic::read(&mut options)?,
            input: input_options(&mut options)?,
            on_change: options.read("on_change", |setting| setting.one_of(&on_change))?,
            max_rejected: options.read("max_rejected", max_rejected)?.unwrap_or_default(),
            wait: options.read("wait", micros)?.unwrap_or(plain.wait),
            source_timeout: options.read("source_timeout", micros)?.unwrap_or(plain.source_timeout),
            rejected_retention: rejected_retention.or(retention.clone()),
            retention,
            comment: options.take("comment").map(|setting| setting.value),
            ..plain
        };
        options.finish("table")?;
        for column in columns {
            table.add_column(column)?;
        }
        for (constraint, site) in constraints {
            table.add_constraint(constraint, &site)?;
        }
        if let Some(setting) = time.filter(|it| it.value != hidden::INGESTED_AT || table.is_keyed())
        {
            table.set_time(&setting)?;
        }
        // A copy of a database must hold whatever dates the database does.
        let usual = if table.is_feed() { i64::MAX } else { table.max_future };
        table.max_future = max_future.unwrap_or(usual);
        version.map(|setting| table.set_version(&setting)).transpose()?;
        if table.is_feed() && !table.is_keyed() {
            return Err(table
                .site
                .error(format!(
                    "`{}` takes a database's changes, so it needs a primary key",
                    table.name
                ))
                .help("declare the source table's key with PRIMARY KEY"));
        }
        table.replica.iter().try_for_each(|replica| replica.check(&table))?;
        if let Some(retention) = table.retention.as_ref().filter(|_| table.is_keyed()) {
            return Err(retention
                .site
                .error("a keyed table cannot have a `retention`")
                .help("it holds the latest row of each key until that key is deleted"));
        }
        if table.columns.iter().all(|column| column.generated.is_some()) {
            return Err(table
                .site
                .error(format!("`{}` has no column to read input into", table.name)));
        }
        if let Some(topic) = &table.topic {
            topic.check(&table)?;
        }
        if table.input.format == Some(Format::Regex) && table.input.pattern.is_none() {
            let help =
                r"add one with a group for each column: pattern = '(?P<level>\w+) (?P<message>.*)'";
            return Err(table.site.error("the regex format needs a `pattern`").help(help));
        }
        Ok(table)
    }

    fn add_column(&mut self, mut syntax: ColumnSyntax) -> Result<(), Diagnostic> {
        let site = self.site.narrow(syntax.name.span);
        let mut member = Member::from_sql(&syntax.name, &syntax.data_type, &syntax.type_site)?;
        member.aliases.extend(syntax.settings.take("renamed_from").map(|it| it.value));
        let metadata = syntax.settings.read("metadata", |it| Metadata::read(it, &member.kind))?;
        syntax.settings.finish("column")?;
        let name = member.name.to_lowercase();
        if hidden::ALL.contains(&name.as_str()) || name == hidden::OPERATION {
            return Err(site.error(format!("the column name `{name}` is reserved")));
        }
        if self.columns.iter().any(|earlier| earlier.member.name.to_lowercase() == name) {
            return Err(site.error(format!("the column `{name}` is declared twice")));
        }
        let mut column = Column { metadata, ..Column::plain(member, site) };
        let mut key_site = None;
        for (option, site) in syntax.options {
            match option {
                ColumnOption::Null => {}
                ColumnOption::NotNull => column.not_null = true,
                ColumnOption::Comment(text) => column.comment = Some(text),
                ColumnOption::Default(value) => column.default = Some(value),
                ColumnOption::Check(check) => self.checks.push(*check.expr),
                ColumnOption::PrimaryKey(_) => key_site = Some(site),
                ColumnOption::Generated { generation_expr: Some(value), .. } => {
                    column.generated = Some(value);
                }
                _ => return Err(unsupported_constraint(&site)),
            }
        }
        if column.default.is_some() && column.generated.is_some() {
            return Err(column.site.error("a generated column cannot have a DEFAULT"));
        }
        if column.metadata.is_some() && column.generated.is_some() {
            return Err(column.site.error("a generated column cannot hold `metadata`"));
        }
        self.columns.push(column);
        key_site.map_or(Ok(()), |site| self.set_key(vec![self.columns.len() - 1], &site))
    }

    fn add_constraint(
        &mut self,
        constraint: TableConstraint,
        site: &Site,
    ) -> Result<(), Diagnostic> {
        match constraint {
            TableConstraint::Check(check) => self.checks.push(*check.expr),
            TableConstraint::PrimaryKey(key) => {
                let position = |expr: &Expr| match expr {
                    Expr::Identifier(name) => {
                        self.position(&normalize(name), &site.narrow(name.span))
                    }
                    other => Err(site.narrow(other.span()).error("expected a column's name")),
                };
                let key = key.columns.iter().map(|column| position(&column.column.expr));
                self.set_key(key.collect::<Result<_, _>>()?, site)?;
            }
            _ => return Err(unsupported_constraint(site)),
        }
        Ok(())
    }

    fn set_key(&mut self, key: Vec<usize>, site: &Site) -> Result<(), Diagnostic> {
        if self.is_keyed() {
            let help = "for a key of several columns, write PRIMARY KEY (a, b) after the columns";
            return Err(site.error("a table has one primary key").help(help));
        }
        for &at in &key {
            let column = &mut self.columns[at];
            if column.member.kind.is_nested() {
                return Err(site.error(format!("a {} cannot be part of a key", column.member.kind)));
            }
            column.not_null = true;
        }
        self.key = key;
        Ok(())
    }

    fn set_time(&mut self, setting: &Setting) -> Result<(), Diagnostic> {
        let at = self.position(&setting.value, &setting.value_site)?;
        let Member { name, kind, .. } = &self.columns[at].member;
        if !matches!(kind, ColumnType::Timestamp | ColumnType::Date) {
            return Err(setting
                .invalid(format_args!("`{name}` is {kind}, not TIMESTAMP or DATE"))
                .help("a TIMESTAMP column reads ISO 8601 text and epoch numbers"));
        }
        self.time = Some(at);
        Ok(())
    }

    fn set_version(&mut self, setting: &Setting) -> Result<(), Diagnostic> {
        use ColumnType::{BigInt, Date, Int, SmallInt, Timestamp, TinyInt};
        let at = self.position(&setting.value, &setting.value_site)?;
        let Member { name, kind, .. } = &self.columns[at].member;
        let why = match kind {
            _ if !self.is_keyed() => "the table has no primary key".into(),
            _ if self.is_feed() => "the database's own log orders these changes".into(),
            _ if self.key.contains(&at) => format!("`{name}` is part of the key"),
            TinyInt | SmallInt | Int | BigInt | Date | Timestamp => {
                (self.version, self.columns[at].not_null) = (Some(at), true);
                return Ok(());
            }
            _ => format!("`{name}` is {kind}, not an integer, TIMESTAMP or DATE"),
        };
        Err(setting.invalid(why))
    }

    fn position(&self, name: &str, site: &Site) -> Result<usize, Diagnostic> {
        let members: Vec<Member> = self.columns.iter().map(|it| it.member.clone()).collect();
        Member::find(&members, name).ok_or_else(|| {
            site.error(format!("unknown column `{name}` in `{}`", self.name))
                .suggest(name, members.iter().map(|member| &member.name))
        })
    }
}

fn unsupported_constraint(site: &Site) -> Diagnostic {
    site.error("this constraint is not supported")
        .help("use NOT NULL, CHECK, DEFAULT, PRIMARY KEY, GENERATED ALWAYS AS (…) or COMMENT")
}
