//! Arrow batches to one Parquet file.
//!
//! Encoding is most of a load's work. The `parquet` crate writes the file, its page headers and
//! every unusual column; the pages of plain numbers and text are filled here, as a whole column
//! is in memory and its encoding can be chosen once.

mod dictionary;
mod numbers;
mod packing;
mod pages;
mod strings;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float64Type, Int32Type, Int64Type,
    TimestampMicrosecondType,
};
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, Type, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::ColumnDescPtr;

use crate::{Result, TableSpec, delta};
pub(crate) use pages::PAGE_ROWS;
use pages::{Compressor, Pages};

/// The file's content and its Delta statistics.
pub(crate) fn file(spec: &TableSpec, batches: &[RecordBatch]) -> Result<(Vec<u8>, String)> {
    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(pages::ZSTD_LEVEL)?))
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true);
    let columns = ArrowSchemaConverter::new().convert(&spec.schema)?;
    // The library's bounds leave NaN out, and a filter such as `x > 5` would then skip its rows.
    let floats = columns
        .columns()
        .iter()
        .filter(|it| matches!(it.physical_type(), Type::FLOAT | Type::DOUBLE));
    let unbounded = |all: WriterPropertiesBuilder, it: &ColumnDescPtr| {
        all.set_column_statistics_enabled(it.path().clone(), EnabledStatistics::None)
    };
    let properties = floats.fold(properties, unbounded).build();
    let mut file =
        SerializedFileWriter::new(Vec::new(), columns.root_schema_ptr(), Arc::new(properties))?;
    let mut leaves = ArrowRowGroupWriterFactory::try_new(&file, spec.schema.clone())?
        .create_column_writers(0)?;
    let mut compressor = Compressor::new()?;
    let mut row_group = file.next_row_group()?;
    let mut first_leaf = 0;
    for (position, field) in spec.schema.fields().iter().enumerate() {
        let physical = columns.column(first_leaf).physical_type();
        let arrays: Vec<ArrayRef> =
            batches.iter().map(|it| as_written(it.column(position), physical)).collect();
        let arrays: Vec<&ArrayRef> = arrays.iter().collect();
        let is_own = |leaf: &usize| columns.get_column_root_idx(*leaf) == position;
        let leaf_count = (first_leaf..columns.num_columns()).take_while(is_own).count();
        let mut writers: Vec<_> = leaves.drain(..leaf_count).collect();
        let mut pages = Pages::new(columns.column(first_leaf), &arrays, &mut compressor);
        first_leaf += leaf_count;
        let statistics = match arrays[0].data_type() {
            DataType::Int64 => numbers::write::<Int64Type>(&arrays, &mut pages)?,
            DataType::Timestamp(..) => {
                numbers::write::<TimestampMicrosecondType>(&arrays, &mut pages)?
            }
            DataType::Int32 => numbers::write::<Int32Type>(&arrays, &mut pages)?,
            DataType::Date32 => numbers::write::<Date32Type>(&arrays, &mut pages)?,
            DataType::Float64 => numbers::write::<Float64Type>(&arrays, &mut pages)?,
            DataType::Utf8 => strings::write(&arrays, spec.key.contains(field.name()), &mut pages)?,
            _ => {
                for array in arrays {
                    let values = compute_leaves(field, array)?;
                    writers
                        .iter_mut()
                        .zip(&values)
                        .try_for_each(|(writer, leaf)| writer.write(leaf))?;
                }
                for writer in writers {
                    writer.close()?.append_to_row_group(&mut row_group)?;
                }
                continue;
            }
        };
        let (content, column) = pages.close(statistics)?;
        row_group.append_column(&content, column)?;
    }
    let stats = delta::stats::to_json(&spec.schema, &*row_group.close()?);
    Ok((file.into_inner()?, stats))
}

/// A short decimal is written as the integer that it has in Parquet.
fn as_written(values: &ArrayRef, physical: Type) -> ArrayRef {
    match (values.as_primitive_opt::<Decimal128Type>(), physical) {
        (Some(decimals), Type::INT32) => Arc::new(decimals.unary::<_, Int32Type>(|it| it as i32)),
        (Some(decimals), Type::INT64) => Arc::new(decimals.unary::<_, Int64Type>(|it| it as i64)),
        _ => values.clone(),
    }
}
