//! The cases in `tests/`: rows for a view's inputs, and the rows that it should give.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value as Json;
use toml::Value;

use crate::{Diagnostic, Name};

pub struct Case {
    pub file: String,
    pub name: String,
    pub view: Name,
    pub clock: Option<String>,
    pub ingested_at: Option<String>,
    pub inputs: Vec<(Name, CaseRows)>,
    pub expected: CaseRows,
}

/// Text in a format that a table reads.
pub struct CaseRows {
    pub text: String,
    /// They were written as TOML, so they are JSON lines whatever the table's `format` is.
    pub is_json: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a case, under a heading such as [counts_clicks]")]
struct Written {
    view: String,
    clock: Option<Value>,
    ingested_at: Option<Value>,
    #[serde(default)]
    input: toml::Table,
    expect: Value,
}

impl Case {
    pub fn read_all(root: &Path) -> Result<Vec<Case>, Diagnostic> {
        let (mut cases, folder) = (Vec::new(), root.join("tests"));
        let paths = folder.exists().then(|| crate::files_in(&folder, "toml", |_| true));
        for path in paths.transpose()?.unwrap_or_default() {
            let file = crate::read_file(root, &path)?;
            let written: BTreeMap<String, Written> = toml::from_str(&file.text)
                .map_err(|it| Diagnostic::new(it.message()).at(&file, it.span().unwrap_or(0..0)))?;
            for (name, case) in written {
                let misread = |what: &str| {
                    Diagnostic::new(format!("{}: `{what}` of `{name}` holds no rows", file.name))
                        .help("write CSV or JSON lines in \"\"\", or a list of { column = value }")
                };
                let inputs = named_inputs(case.input).into_iter().map(|(table, value)| {
                    Ok((Name::parse(&table), rows(value).ok_or_else(|| misread(&table))?))
                });
                cases.push(Case {
                    view: Name::parse(&case.view),
                    clock: case.clock.map(time),
                    ingested_at: case.ingested_at.map(time),
                    inputs: inputs.collect::<Result<_, Diagnostic>>()?,
                    expected: rows(case.expect).ok_or_else(|| misread("expect"))?,
                    file: file.name.clone(),
                    name,
                });
            }
        }
        Ok(cases)
    }
}

fn time(value: Value) -> String {
    value.as_str().map_or(value.to_string(), String::from)
}

/// To TOML, `input.ads.clicks` is a table within a table.
fn named_inputs(inputs: toml::Table) -> Vec<(String, Value)> {
    let flatten = |(name, value): (String, Value)| match value {
        Value::Table(schema) => {
            schema.into_iter().map(|(it, rows)| (format!("{name}.{it}"), rows)).collect()
        }
        rows => vec![(name, rows)],
    };
    inputs.into_iter().flat_map(flatten).collect()
}

fn rows(value: Value) -> Option<CaseRows> {
    match value {
        Value::String(text) => Some(CaseRows { text: unindented(&text), is_json: false }),
        Value::Array(rows) => {
            let lines = rows.into_iter().map(|row| format!("{}\n", json(row)));
            Some(CaseRows { text: lines.collect(), is_json: true })
        }
        _ => None,
    }
}

fn unindented(text: &str) -> String {
    let indent = |line: &str| line.len() - line.trim_ascii_start().len();
    let least =
        text.lines().filter(|line| indent(line) < line.len()).map(indent).min().unwrap_or(0);
    text.lines().map(|line| format!("{}\n", line.get(least..).unwrap_or_default())).collect()
}

fn json(value: Value) -> Json {
    match value {
        Value::String(text) => text.into(),
        Value::Integer(number) => number.into(),
        Value::Float(number) if number.is_finite() => number.into(),
        Value::Boolean(flag) => flag.into(),
        Value::Float(_) | Value::Datetime(_) => value.to_string().into(),
        Value::Array(values) => values.into_iter().map(json).collect(),
        Value::Table(fields) => fields.into_iter().map(|(name, it)| (name, json(it))).collect(),
    }
}
