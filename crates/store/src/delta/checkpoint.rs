//! A checkpoint: the actions that give one version, as Parquet. They go through JSON, so that
//! commits and checkpoints share one definition of each action.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use arrow::json::{LineDelimitedWriter, ReaderBuilder};
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::Action;
use crate::Result;

fn schema() -> Schema {
    use DataType::{Boolean, Int32, Int64, Utf8};
    let field = |name: &str, kind| Field::new(name, kind, true);
    let group = |name: &str, fields: Vec<Field>| Field::new_struct(name, fields, true);
    let map = |name: &str| {
        let key = Field::new("key", Utf8, false);
        Field::new_map(name, "key_value", key, field("value", Utf8), false, true)
    };
    let metadata = vec![
        field("id", Utf8),
        field("name", Utf8),
        field("description", Utf8),
        group("format", vec![field("provider", Utf8), map("options")]),
        field("schemaString", Utf8),
        Field::new_list("partitionColumns", field("element", Utf8), true),
        map("configuration"),
        field("createdTime", Int64),
    ];
    let add = vec![
        field("path", Utf8),
        map("partitionValues"),
        field("size", Int64),
        field("modificationTime", Int64),
        field("dataChange", Boolean),
        field("stats", Utf8),
        map("tags"),
    ];
    let remove =
        vec![field("path", Utf8), field("deletionTimestamp", Int64), field("dataChange", Boolean)];
    Schema::new(vec![
        group("protocol", vec![field("minReaderVersion", Int32), field("minWriterVersion", Int32)]),
        group("metaData", metadata),
        group(
            "txn",
            vec![field("appId", Utf8), field("version", Int64), field("lastUpdated", Int64)],
        ),
        group("add", add),
        group("remove", remove),
    ])
}

pub(crate) fn write(actions: &[Action]) -> Result<Vec<u8>> {
    let schema = Arc::new(schema());
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties))?;
    for batch in ReaderBuilder::new(schema).build(super::to_lines(actions).as_bytes())? {
        writer.write(&batch?)?;
    }
    Ok(writer.into_inner()?)
}

/// The actions, as a commit would hold them.
pub(crate) fn read(checkpoint: Bytes) -> Result<Bytes> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(checkpoint)?;
    let known = schema();
    let names = known.fields().iter().map(|field| field.name().as_str());
    let columns = ProjectionMask::columns(builder.parquet_schema(), names);
    let mut lines = LineDelimitedWriter::new(Vec::new());
    for batch in builder.with_projection(columns).build()? {
        lines.write(&batch?)?;
    }
    Ok(lines.into_inner().into())
}
