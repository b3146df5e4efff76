use std::io::Write;

use anyhow::{Result, ensure};
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::WriterProperties;

use crate::Batches;

pub fn parquet(schema: SchemaRef, batches: Batches, out: &mut (impl Write + Send)) -> Result<()> {
    let is_interval = |field: &FieldRef| matches!(field.data_type(), DataType::Interval(_));
    ensure!(
        !schema.fields().iter().any(is_interval),
        "Parquet cannot hold an INTERVAL; cast it to TEXT"
    );
    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .build();
    let options =
        ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(out, schema, options)?;
    for batch in batches {
        writer.write(&batch?)?;
    }
    writer.close()?;
    Ok(())
}
