//! Starts a project from the tables of a PostgreSQL database.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use penstock_postgres::{Address, SourceColumn, SourceTable};
use penstock_project::{ColumnType, Member, Name, Project, SETTINGS_FILE, hidden, quote};

use super::{literal, safe_name, write_new};

const PASSWORD_VARIABLE: &str = "PGPASSWORD";

/// What `init --from` defined.
pub struct Copied {
    pub file: String,
    pub tables: usize,
    pub notes: Vec<String>,
}

/// Only reads the database. Its password is not written down.
pub fn init_from(root: &Path, url: &str) -> Result<Copied> {
    let mut address = Address::parse(url)?;
    address.password = address.password.or(std::env::var(PASSWORD_VARIABLE).ok());
    let source =
        safe_name(Some(address.database()).filter(|it| !it.is_empty()).unwrap_or("postgres"));
    let project =
        root.join(SETTINGS_FILE).exists().then(|| Project::read_offline(root, None)).transpose()?;
    let mut taken = HashSet::new();
    if let Some(Project { settings, definitions, .. }) = project {
        ensure!(
            !settings.connections.contains_key(&source),
            "the project already has a connection `{source}`"
        );
        taken.extend(
            definitions
                .tables
                .into_iter()
                .map(|it| it.name)
                .chain(definitions.views.into_iter().map(|it| it.name)),
        );
    }
    let (mut definitions, mut notes) = (Vec::new(), Vec::new());
    for table in penstock_postgres::tables(&address).context("cannot read the database")? {
        let schema =
            if table.schema == "public" { table.schema.clone() } else { safe_name(&table.schema) };
        let name = Name::new(
            Some(if schema == "system" { "system_data" } else { &schema }),
            &safe_name(&table.name),
        );
        match table_sql(&table, &name, &source, &mut notes) {
            Ok(sql) if taken.insert(name.clone()) => definitions.push(sql),
            Ok(_) => notes.push(format!(
                "left out {}.{}: the name `{name}` is taken",
                table.schema, table.name
            )),
            Err(why) => notes.push(format!("left out {}.{}: {why}", table.schema, table.name)),
        }
    }
    ensure!(
        !definitions.is_empty(),
        "the database has no table that can be copied\n{}",
        notes.join("\n")
    );
    let file = format!("{source}.sql");
    write_new(root, vec![(file.clone(), definitions.join("\n"))])?;
    let mut section = format!(
        "\n[connections.{source}]\ntype = \"postgres\"\nurl = {}\n",
        serde_json::json!(address.without_password())
    );
    if address.password.is_some() {
        section += &format!("password = \"${{{PASSWORD_VARIABLE}}}\"\n");
        notes.push(format!(
            "the password is read from the environment variable {PASSWORD_VARIABLE}"
        ));
    }
    fs_err::OpenOptions::new()
        .append(true)
        .open(root.join(SETTINGS_FILE))?
        .write_all(section.as_bytes())?;
    Ok(Copied { file, tables: definitions.len(), notes })
}

fn table_sql(
    table: &SourceTable,
    name: &Name,
    source: &str,
    notes: &mut Vec<String>,
) -> Result<String, &'static str> {
    let key = table.key().ok_or("it has no primary key that is its replica identity")?;
    table.may_read.then_some(()).ok_or("this role may not read it")?;
    let mut columns: Vec<(Member, &SourceColumn)> = Vec::new();
    for column in &table.columns {
        let (member, lowercase) =
            (Member::for_field(&column.name, column.column_type()), column.name.to_lowercase());
        let is_taken = hidden::ALL.contains(&&*lowercase)
            || lowercase == hidden::OPERATION
            || columns.iter().any(|it| it.0.name.to_lowercase() == lowercase);
        match key.contains(&column.name) {
            true if is_taken || column.is_generated || member.kind.is_nested() => {
                return Err("its key cannot be one here");
            }
            _ if is_taken => notes
                .push(format!("left out the column {} of {name}: its name is taken", column.name)),
            _ if column.is_generated => notes
                .push(format!("left out the column {} of {name}: it is generated", column.name)),
            _ => columns.push((member, column)),
        }
    }
    let width = columns.iter().map(|it| it.0.sql_name().chars().count()).max().unwrap_or(0).min(30);
    let lines = columns.iter().map(|(member, column)| {
        let comment = column.comment.as_deref().map(|it| format!(" COMMENT {}", literal(it)));
        format!(
            "    {:width$} {}{},\n",
            member.sql_name(),
            member.kind,
            comment.unwrap_or_default()
        )
    });
    let key = key
        .iter()
        .filter_map(|name| Some(columns.iter().find(|it| it.1.name == *name)?.0.sql_name()));
    let is_creation = |it: &&Member| {
        matches!(it.kind, ColumnType::Timestamp | ColumnType::Date) && it.name.starts_with("creat")
    };
    let spell = |name: &str| {
        if name == name.to_lowercase() && quote(name) == name {
            name.into()
        } else {
            format!("\"{}\"", name.replace('"', "\"\""))
        }
    };
    let options = [
        Some(("source", source.to_owned())),
        Some(("source_table", format!("{}.{}", spell(&table.schema), spell(&table.name)))),
        columns.iter().map(|it| &it.0).find(is_creation).map(|it| ("time", it.name.clone())),
        table.comment.clone().map(|it| ("comment", it)),
    ];
    let options: Vec<String> = options
        .into_iter()
        .flatten()
        .map(|(name, value)| format!("{name} = {}", literal(&value)))
        .collect();
    Ok(format!(
        "CREATE TABLE {name} (\n{}    PRIMARY KEY ({})\n) WITH ({});\n",
        lines.collect::<String>(),
        key.collect::<Vec<_>>().join(", "),
        options.join(", ")
    ))
}
