//! The columns of the tables in the schema `system`.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use penstock_project::ColumnType::{self, BigInt, Boolean, Double, Text, Timestamp};
use penstock_project::{Name, Settings};
use penstock_store::TableSpec;
use penstock_timeline::{Period, Zone};

pub(crate) const SCHEMA: &str = "system";

pub(super) const RUNS: usize = 0;
pub(super) const RESTATEMENTS: usize = 1;
pub(crate) const QUERIES: usize = 2;
pub(crate) const READS: usize = 3;
pub(super) const DELIVERIES: usize = 4;

/// Each table's time is its first column.
pub(super) const TABLES: [(&str, &[(&str, ColumnType)]); 5] = [
    (
        "runs",
        &[
            ("started_at", Timestamp),
            ("relation", Text),
            ("kind", Text),
            ("duration_ms", Double),
            ("rows", BigInt),
            ("range_from", Timestamp),
            ("range_to", Timestamp),
            ("outcome", Text),
            ("error", Text),
        ],
    ),
    (
        "restatements",
        &[
            ("restated_at", Timestamp),
            ("relation", Text),
            ("range_from", Timestamp),
            ("range_to", Timestamp),
            ("cause", Text),
        ],
    ),
    (
        "queries",
        &[
            ("started_at", Timestamp),
            ("interface", Text),
            ("sql", Text),
            ("duration_ms", Double),
            ("rows", BigInt),
            ("outcome", Text),
            ("error", Text),
            ("query_id", Text),
            ("team", Text),
            ("role", Text),
            ("token", Text),
            ("class", Text),
            ("cached", Boolean),
            ("rollups", Text),
            ("queued_ms", Double),
            ("cpu_ms", Double),
            ("scanned_bytes", BigInt),
        ],
    ),
    (
        "reads",
        &[
            ("read_at", Timestamp),
            ("relation", Text),
            ("range_from", Timestamp),
            ("range_to", Timestamp),
            ("query_id", Text),
            ("interface", Text),
            ("team", Text),
            ("role", Text),
            ("token", Text),
        ],
    ),
    (
        "deliveries",
        &[
            ("started_at", Timestamp),
            ("sink", Text),
            ("relation", Text),
            ("range_from", Timestamp),
            ("range_to", Timestamp),
            ("revision", BigInt),
            ("rows", BigInt),
            ("duration_ms", Double),
            ("outcome", Text),
            ("error", Text),
        ],
    ),
];

/// A range with no bound at an end has NULL there.
pub(crate) const STALE_READS: &str = "\
SELECT r.read_at, r.relation, s.range_from, s.range_to, s.restated_at, s.cause,
    r.query_id, r.interface, r.team, r.role, r.token, q.sql
FROM system.reads r
JOIN system.restatements s ON s.relation = r.relation AND s.restated_at > r.read_at
    AND (r.range_from < s.range_to) IS NOT FALSE AND (s.range_from < r.range_to) IS NOT FALSE
LEFT JOIN system.queries q ON q.query_id = r.query_id";

pub(crate) fn stale_reads() -> Name {
    Name::new(Some(SCHEMA), "stale_reads")
}

pub(crate) fn names() -> impl Iterator<Item = Name> {
    TABLES.into_iter().map(|(name, _)| Name::new(Some(SCHEMA), name))
}

pub(crate) fn retentions(settings: &Settings) -> [Period; TABLES.len()] {
    let (runs, queries) = (settings.runs_retention, settings.queries_retention);
    [runs, settings.restatements_retention, queries, queries, runs]
}

pub(crate) fn specs(zone: Zone) -> impl Iterator<Item = (Name, TableSpec)> {
    let spec = move |(_, columns): (_, &[(&str, ColumnType)])| {
        TableSpec::new(schema(columns, zone), Some(columns[0].0))
    };
    names().zip(TABLES.map(spec))
}

pub(crate) fn schema(columns: &[(&str, ColumnType)], zone: Zone) -> SchemaRef {
    let fields = columns.iter().map(|(name, kind)| Field::new(*name, kind.arrow(zone), true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}
