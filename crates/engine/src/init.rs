//! Starts a project from sample files.

mod database;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use penstock_decode::{Target, infer, infer_time};
use penstock_ingest::{Folder, Input};
use penstock_project::{
    ColumnType, Definitions, Format, Name, Project, SETTINGS_FILE, Settings, Table, quote,
};

use crate::Host;
pub use database::{Copied, init_from};

const SETTINGS: &str =
    "# Decides where days start, and how times without an offset are read.\ntimezone = \"UTC\"\n";

const BLANK_EXAMPLE: &str = "\
-- Put JSON lines such as {\"ts\": \"2024-03-01T12:00:00Z\", \"name\": \"signup\"} in data/, then `penstock run`.
CREATE TABLE events (
    ts   TIMESTAMP NOT NULL,
    name TEXT
) WITH (time = 'ts', files = 'data/*.jsonl');

CREATE MATERIALIZED VIEW events_hourly AS
SELECT date_trunc('hour', ts) AS hour, name, count(*) AS events
FROM events
GROUP BY 1, 2;
";

/// A table that `init` defined.
pub struct Started {
    pub file: String,
    pub table: String,
    pub view: String,
    pub format: Format,
    pub columns: usize,
    pub time: Option<String>,
}

/// Defines a table for each sample in `root`, making it a project if it is none. No file that is
/// there is changed.
pub fn init(root: &Path, samples: &[PathBuf], host: &Host) -> Result<Vec<Started>> {
    let root = fs_err::canonicalize(root)?;
    let is_project = root.join(SETTINGS_FILE).exists();
    ensure!(
        !is_project || !samples.is_empty(),
        "this is a project already; name sample files to add tables to it"
    );
    let (settings, existing) = match is_project.then(|| Project::read(&root, None)).transpose()? {
        Some(project) => (project.settings, project.definitions),
        None => (Settings::default(), Definitions::default()),
    };
    let folder = Folder { lake: root.join(&settings.lake), root };
    let mut by_table: BTreeMap<String, Vec<Input>> = BTreeMap::new();
    for sample in samples {
        by_table.entry(table_name(sample)).or_default().push(folder.named(sample)?);
    }
    let (mut started, mut files) = (Vec::new(), Vec::new());
    for (table, inputs) in by_table {
        ensure!(
            existing.table(&Name::parse(&table)).is_none(),
            "the project already has a table `{table}`"
        );
        let paths: Vec<&Path> = inputs.iter().map(|input| input.path.as_path()).collect();
        let failure = || format!("cannot infer a table from {}", inputs[0].name);
        let mut target = infer(&paths, settings.zone).with_context(failure)?;
        target.time = infer_time(paths[0], &target, host.clock.now() + Table::DEFAULT_MAX_FUTURE)
            .with_context(failure)?;
        let (view, view_sql) = starter_view(&table, &target);
        files.push((
            format!("{table}.sql"),
            format!("{}\n{view_sql}", table_sql(&table, &target, &inputs)),
        ));
        started.push(Started {
            file: format!("{table}.sql"),
            table,
            view,
            format: target.options.format.unwrap_or(Format::Json),
            columns: target.members.len(),
            time: target.time.map(|at| target.members[at].name.clone()),
        });
    }
    if samples.is_empty() {
        files.push(("events.sql".into(), BLANK_EXAMPLE.into()));
    }
    write_new(&folder.root, files).map(|()| started)
}

/// Also the files that every project has, where they are missing.
fn write_new(root: &Path, mut files: Vec<(String, String)>) -> Result<()> {
    for (name, _) in &files {
        ensure!(
            !root.join(name).exists(),
            "{name} exists already; move it away or rename the sample"
        );
    }
    files.extend([
        (SETTINGS_FILE.into(), SETTINGS.into()),
        (".gitignore".into(), "/lake/\n".into()),
    ]);
    for (name, text) in files.iter().filter(|(name, _)| !root.join(name).exists()) {
        fs_err::write(root.join(name), text)?;
    }
    Ok(())
}

/// `Web Events.jsonl.gz` gives `web_events`.
fn table_name(sample: &Path) -> String {
    let file = sample.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    safe_name(file.split('.').find(|part| !part.is_empty()).unwrap_or_default())
}

fn safe_name(text: &str) -> String {
    let text = text.to_lowercase();
    let words =
        text.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let name: String = words.collect::<Vec<_>>().join("_").chars().take(100).collect();
    match name.chars().next() {
        None => "events".into(),
        Some('0'..='9') => format!("events_{name}"),
        _ if quote(&name) != name
            || Name::RESERVED_SUFFIXES.iter().any(|it| name.ends_with(it)) =>
        {
            format!("{name}_data")
        }
        _ => name,
    }
}

fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

fn table_sql(table: &str, target: &Target, inputs: &[Input]) -> String {
    let names: Vec<String> = target.members.iter().map(|member| member.sql_name()).collect();
    let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0).min(30);
    let columns = names
        .iter()
        .zip(&target.members)
        .map(|(name, member)| format!("    {name:width$} {}", member.kind));
    // A comma separates patterns, so one in a name is matched by a wildcard.
    let patterns: Vec<String> =
        inputs.iter().map(|input| glob::Pattern::escape(&input.name).replace(',', "?")).collect();
    let input = &target.options;
    let options = [
        target.time.map(|at| ("time", literal(&target.members[at].name))),
        Some(("files", literal(&patterns.join(", ")))),
        input.format.map(|format| ("format", literal(&format.to_string()))),
        input.log_format.as_ref().map(|format| ("log_format", literal(&format.text))),
        input.pattern.as_ref().map(|pattern| ("pattern", literal(pattern.as_str()))),
        input.headerless.then(|| ("header", "false".into())),
        input.decimal_comma.then(|| ("decimal_mark", literal(","))),
    ];
    let options =
        options.into_iter().flatten().map(|(name, value)| format!("    {name} = {value}"));
    let [columns, options] =
        [columns.collect::<Vec<_>>(), options.collect()].map(|lines| lines.join(",\n"));
    format!("CREATE TABLE {table} (\n{columns}\n) WITH (\n{options}\n);\n")
}

/// The name and definition of a first report: counts over time, by the most telling column.
fn starter_view(table: &str, target: &Target) -> (String, String) {
    const TELLING: [&str; 8] =
        ["status", "app", "level", "event", "event_type", "type", "action", "country"];
    let (suffix, bucket) = match target.time.map(|at| &target.members[at]) {
        Some(time) if time.kind == ColumnType::Date => {
            ("daily", Some(format!("{} AS day", time.sql_name())))
        }
        Some(time) => ("hourly", Some(format!("date_trunc('hour', {}) AS hour", time.sql_name()))),
        None => ("totals", None),
    };
    let dimension = target
        .members
        .iter()
        .find(|it| TELLING.contains(&it.name.as_str()) && !it.kind.is_nested());
    let mut columns: Vec<String> =
        bucket.into_iter().chain(dimension.map(|it| it.sql_name())).collect();
    let group_by = ["", "\nGROUP BY 1", "\nGROUP BY 1, 2"][columns.len()];
    columns.push("count(*) AS events".into());
    let name = format!("{table}_{suffix}");
    let sql = format!(
        "CREATE MATERIALIZED VIEW {name} AS\nSELECT {}\nFROM {table}{group_by};\n",
        columns.join(", ")
    );
    (name, sql)
}
