//! The Delta tables that a definition calls for.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use penstock_project::{ColumnType, Name, Table, hidden};
use penstock_store::TableSpec;
use penstock_timeline::Zone;

const REJECTED_AT: &str = "rejected_at";

/// The names and specs of [`crate::Stored`]'s tables, in the order of its fields.
pub fn specs(table: &Table, zone: Zone) -> Vec<(Name, TableSpec)> {
    use ColumnType::{BigInt, Binary, Json, Text, Timestamp};
    let field = |(name, kind): (&str, ColumnType)| Field::new(name, kind.arrow(zone), true);
    let declared = |added: Vec<(&str, ColumnType)>, time| {
        let columns = table.columns.iter().map(|column| column.member.field(zone));
        let fields: Vec<Field> = columns.chain(added.into_iter().map(field)).collect();
        let comments = table
            .columns
            .iter()
            .filter_map(|it| Some((it.member.name.clone(), it.comment.clone()?)));
        let spec = TableSpec::new(Arc::new(Schema::new(fields)), time);
        TableSpec { description: table.comment.clone(), comments: comments.collect(), ..spec }
    };
    let position = table.is_debezium().then_some((hidden::POSITION, Text));
    let added = [
        table.is_keyed().then_some((hidden::OPERATION, Text)),
        Some((hidden::INGESTED_AT, Timestamp)),
        Some((hidden::SOURCE, Text)),
        Some((hidden::EXTRA, Json)),
        table.input.keep_raw.then_some((hidden::RAW, Text)),
        Some((hidden::LOAD, BigInt)),
        table.input.keep_raw.then_some((hidden::HEADER, Text)),
        table.is_keyed().then_some((hidden::SEQUENCE, BigInt)),
        table.is_keyed().then_some((hidden::CHANGED_AT, Timestamp)),
        position.clone(),
    ];
    let added = added.into_iter().flatten().collect();
    let rejected = [
        ("raw", Text),
        ("reason", Text),
        ("source", Text),
        ("line", BigInt),
        (REJECTED_AT, Timestamp),
        (hidden::RAW_BYTES, Binary),
        (hidden::LOAD, BigInt),
        (hidden::HEADER, Text),
    ];
    let rejected = Arc::new(Schema::new(rejected.map(field).to_vec()));
    let rejected = TableSpec::new(rejected, Some(REJECTED_AT));
    let specs = if table.is_keyed() {
        let key = table.key.iter().map(|&at| table.columns[at].member.name.clone()).collect();
        let folded = TableSpec { key, ..declared(Vec::from_iter(position), table.time_column()) };
        vec![declared(added, Some(hidden::INGESTED_AT)), rejected, folded]
    } else {
        vec![declared(added, table.time_column()), rejected]
    };
    table.stored_names().into_iter().zip(specs).collect()
}
