use std::io::Write;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef};
use arrow::ipc::writer::StreamWriter;

use crate::Batches;

pub fn arrow_stream(schema: &Schema, batches: Batches, out: &mut impl Write) -> Result<()> {
    let schema = plain_schema(schema);
    let mut stream = StreamWriter::try_new(out, &schema)?;
    for batch in batches {
        stream.write(&plain_batch(&batch?, &schema)?)?;
    }
    Ok(stream.finish()?)
}

/// With the types that rows are sent in.
pub fn plain_schema(schema: &Schema) -> SchemaRef {
    Arc::new(Schema::new(schema.fields().iter().map(without_views).collect::<Fields>()))
}

pub fn plain_batch(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = batch.columns().iter().zip(schema.fields());
    let columns =
        columns.map(|(column, field)| cast(column, field.data_type())).collect::<Result<_, _>>()?;
    let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &rows)?)
}

/// A view would carry along the text of rows that the query left out, and few clients read one.
fn without_views(field: &FieldRef) -> FieldRef {
    let plain = match field.data_type() {
        DataType::Utf8View => DataType::Utf8,
        DataType::BinaryView => DataType::Binary,
        DataType::List(element) => DataType::List(without_views(element)),
        DataType::LargeList(element) => DataType::LargeList(without_views(element)),
        DataType::FixedSizeList(element, size) => {
            DataType::FixedSizeList(without_views(element), *size)
        }
        DataType::Map(entry, is_sorted) => DataType::Map(without_views(entry), *is_sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(without_views).collect()),
        other => other.clone(),
    };
    Arc::new(field.as_ref().clone().with_data_type(plain))
}
