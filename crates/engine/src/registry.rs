//! Every version of each table's columns. A version is committed with the change that made it.

mod json_schema;

use std::sync::Arc;

use anyhow::{Result, anyhow};
use penstock_project::ColumnType::{BigInt, Boolean, Text, Timestamp};
use penstock_project::{ColumnType, Member, Name, Table};
use penstock_store::{Chunk, Lake, Pinned, SchemaLog, Snapshot, TableSpec};
use penstock_timeline::{Instant, Zone};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use twox_hash::XxHash3_128;

use crate::state::State;
use crate::{Engine, Time, history};

/// Of `system.schema_versions`, which has a row for each column of each version.
const COLUMNS: [(&str, ColumnType); 12] = [
    ("relation", Text),
    ("version", BigInt),
    ("applied_at", Timestamp),
    ("changes", Text),
    ("position", BigInt),
    ("column_name", Text),
    ("data_type", Text),
    ("not_null", Boolean),
    ("is_key", Boolean),
    ("default_value", Text),
    ("generated_as", Text),
    ("comment", Text),
];

#[derive(Serialize, Deserialize)]
pub struct SchemaVersion {
    pub version: usize,
    applied_at: Instant,
    changes: Vec<String>,
    shape: Shape,
}

#[derive(Serialize, Deserialize)]
struct Shape {
    comment: Option<String>,
    columns: Vec<ColumnShape>,
}

#[derive(Serialize, Deserialize)]
struct ColumnShape {
    member: Member,
    not_null: bool,
    is_key: bool,
    default: Option<String>,
    generated: Option<String>,
    comment: Option<String>,
}

impl Shape {
    fn of(table: &Table) -> Self {
        let columns = table.columns.iter().enumerate().map(|(at, column)| ColumnShape {
            member: column.member.clone(),
            not_null: column.not_null,
            is_key: table.key.contains(&at),
            default: column.default.as_ref().map(ToString::to_string),
            generated: column.generated.as_ref().map(ToString::to_string),
            comment: column.comment.clone(),
        });
        Shape { comment: table.comment.clone(), columns: columns.collect() }
    }

    fn hash(&self) -> String {
        format!("{:032x}", XxHash3_128::oneshot(json!(self).to_string().as_bytes()))
    }
}

/// Whether the last version is the table's definition. `None` if there is no version yet.
pub(crate) fn is_current(table: &Table, stored: &Snapshot) -> Option<bool> {
    stored.ledger.schemas.as_ref().map(|log| log.latest == Shape::of(table).hash())
}

fn versions(stored: &Snapshot) -> Result<Vec<SchemaVersion>> {
    Ok(stored
        .ledger
        .schemas
        .as_ref()
        .map_or(Ok(Vec::new()), |log| stored.attached_value(&log.attachment))?)
}

/// What the next commit's ledger needs, for its last version to be the table's definition.
pub(crate) fn record(
    table: &Table,
    stored: &Snapshot,
    changes: &[String],
) -> Result<Option<SchemaLog>> {
    if is_current(table, stored) == Some(true) {
        return Ok(stored.ledger.schemas.clone());
    }
    let (mut versions, shape) = (versions(stored)?, Shape::of(table));
    let (latest, applied_at) = (shape.hash(), stored.lake.clock.now());
    versions.push(SchemaVersion {
        version: versions.len() + 1,
        applied_at,
        changes: changes.into(),
        shape,
    });
    Ok(Some(SchemaLog { attachment: stored.attach_value("schemas", &versions)?, latest }))
}

impl SchemaVersion {
    /// As the HTTP API lists it.
    pub fn describe(&self) -> Value {
        let column = |it: &ColumnShape| {
            json!({
                "name": it.member.name, "type": it.member.kind.to_string(), "not_null": it.not_null,
                "is_key": it.is_key, "default": it.default, "generated": it.generated, "comment": it.comment,
            })
        };
        let columns: Vec<Value> = self.shape.columns.iter().map(column).collect();
        json!({"version": self.version, "applied_at": Time(self.applied_at), "changes": self.changes, "columns": columns})
    }
}

fn spec(zone: Zone) -> TableSpec {
    TableSpec::new(history::schema(&COLUMNS, zone), None)
}

/// `system.schema_versions` with no rows.
pub(crate) fn empty(lake: &Lake) -> Pinned {
    let Name { schema, name } = Name::schema_versions();
    Arc::new(Snapshot::unborn(lake, &schema, &name, spec(lake.zone))).into()
}

/// Why a version cannot be given.
pub enum SchemaError {
    Unknown(anyhow::Error),
    Unreadable(anyhow::Error),
}

impl From<SchemaError> for anyhow::Error {
    fn from((SchemaError::Unknown(error) | SchemaError::Unreadable(error)): SchemaError) -> Self {
        error
    }
}

impl Engine {
    pub fn has_table(&self, name: &Name) -> bool {
        self.project.definitions.table(name).is_some()
    }

    /// Oldest first.
    pub fn schema_versions(&self, table: &str) -> Result<Vec<SchemaVersion>, SchemaError> {
        let at = self.table_named(table).map_err(|it| SchemaError::Unknown(it.into()))?;
        self.state()
            .and_then(|it| versions(&it.tables[at].appended.snapshot))
            .map_err(SchemaError::Unreadable)
    }

    /// What a producer should send, by the latest version unless one is named.
    pub fn json_schema(&self, table: &str, version: Option<usize>) -> Result<Value, SchemaError> {
        let versions = self.schema_versions(table)?;
        let found = versions.iter().rfind(|it| version.is_none_or(|wanted| wanted == it.version));
        let found = found.ok_or_else(|| match versions.len() {
            0 => anyhow!("`{table}` has no version until `penstock run` applies it"),
            last => anyhow!("`{table}` has the versions 1 to {last}"),
        });
        Ok(json_schema::of(&Name::parse(table), found.map_err(SchemaError::Unknown)?))
    }

    pub(crate) fn schema_versions_table(&self, state: &State) -> Result<Pinned> {
        let (mut rows, mut pinned) = (Vec::new(), empty(&self.session.lake));
        for (table, stored) in self.project.definitions.tables.iter().zip(&state.tables) {
            for SchemaVersion { version, applied_at, changes, shape } in
                versions(&stored.appended.snapshot)?
            {
                rows.extend(shape.columns.iter().zip(1..).map(|(it, position)| {
                    json!({
                        "relation": table.name.to_string(), "version": version, "applied_at": applied_at,
                        "changes": changes.join("; "), "position": position, "column_name": it.member.name,
                        "data_type": it.member.kind.to_string(), "not_null": it.not_null, "is_key": it.is_key,
                        "default_value": it.default, "generated_as": it.generated, "comment": it.comment,
                    })
                }));
            }
        }
        let batch = history::batch_of(&rows, &pinned.snapshot.spec)?;
        pinned.tail.extend(batch.map(|batch| Chunk::new(batch, &pinned.snapshot)));
        Ok(pinned)
    }
}
