//! A query's rows on stdout, streamed in the chosen format.

use std::io::{self, BufWriter, IsTerminal, Write};

use anyhow::{Result, ensure};
use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use arrow::json::writer::{EncoderOptions, LineDelimited, WriterBuilder, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::WriterProperties;

use crate::arguments::{Output, RowFormat};
use crate::show::{Grid, count};

/// A table's columns are as wide as its first rows need.
const ROWS_MEASURED: usize = 10_000;

type Batches<'a> = &'a mut dyn Iterator<Item = Result<RecordBatch>>;

pub fn write(schema: SchemaRef, batches: Batches, output: Output) -> Result<()> {
    let mut out = BufWriter::with_capacity(256 << 10, io::stdout());
    match output.format {
        RowFormat::Table => table(&schema, batches, &mut out)?,
        RowFormat::Csv => csv(&schema, batches, output.verbatim, &mut out)?,
        RowFormat::Jsonl => json_lines(batches, &mut out)?,
        RowFormat::Parquet => parquet(schema, batches, &mut out)?,
    }
    Ok(out.flush()?)
}

/// Hands `visit` each row's cells as text.
fn each_row(
    batches: Batches,
    mut visit: impl FnMut(&[Option<String>]) -> io::Result<()>,
) -> Result<()> {
    let options = EncoderOptions::default().with_explicit_nulls(true);
    for batch in batches {
        let batch = batch?;
        let columns = batch.schema_ref().fields().iter().zip(batch.columns());
        let printers = columns
            .map(|(field, array)| Ok((array.logical_nulls(), printer(field, array, &options)?)));
        let mut printers = printers.collect::<Result<Vec<_>>>()?;
        let mut cells = vec![None; printers.len()];
        for row in 0..batch.num_rows() {
            for (cell, (nulls, print)) in cells.iter_mut().zip(&mut printers) {
                let mut text: String = cell.take().unwrap_or_default();
                if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                    text.clear();
                    print(row, &mut text)?;
                    *cell = Some(text);
                }
            }
            visit(&cells)?;
        }
    }
    Ok(())
}

/// Appends one row's value to a string.
type Printer<'a> = Box<dyn FnMut(usize, &mut String) -> Result<()> + 'a>;

/// Nested values are printed as JSON.
fn printer<'a>(
    field: &'a FieldRef,
    array: &'a ArrayRef,
    options: &'a EncoderOptions,
) -> Result<Printer<'a>> {
    if let Some(Ok(mut encoder)) =
        array.data_type().is_nested().then(|| make_encoder(field, array, options))
    {
        let mut json = Vec::new();
        return Ok(Box::new(move |row, text| {
            json.clear();
            encoder.encode(row, &mut json);
            text.push_str(str::from_utf8(&json)?);
            Ok(())
        }));
    }
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::default())?;
    Ok(Box::new(move |row, text| Ok(formatter.value(row).write(text)?)))
}

fn table(schema: &SchemaRef, batches: Batches, out: &mut impl Write) -> Result<()> {
    let mut grid = Grid::new(
        schema.fields().iter().map(|field| (field.name().as_str(), field.data_type().is_numeric())),
    );
    let mut rows = 0;
    each_row(batches, |cells| {
        grid.push(cells.iter().map(|cell| cell.as_deref().unwrap_or("NULL")));
        rows += 1;
        if rows % ROWS_MEASURED == 0 { out.write_all(grid.take_text().as_bytes()) } else { Ok(()) }
    })?;
    out.write_all(grid.take_text().as_bytes())?;
    out.flush()?;
    if io::stdout().is_terminal() {
        eprintln!("({})", count(rows as u64, "row"));
    }
    Ok(())
}

/// NULL is an empty cell and empty text is `""`, which is how Penstock reads them too.
fn csv(schema: &SchemaRef, batches: Batches, verbatim: bool, out: &mut impl Write) -> Result<()> {
    let mut guarded = 0;
    let mut write_row = |cells: &[Option<String>]| {
        for (position, cell) in cells.iter().enumerate() {
            out.write_all(if position == 0 { b"" } else { b"," })?;
            let Some(text) = cell else { continue };
            let guard = if !verbatim && is_formula(text) { "'" } else { "" };
            guarded += guard.len() as u64;
            match text.is_empty()
                || text.bytes().any(|byte| matches!(byte, b',' | b'"' | b'\n' | b'\r'))
            {
                true => write!(out, "\"{guard}{}\"", text.replace('"', "\"\""))?,
                false => {
                    [guard, text].iter().try_for_each(|part| out.write_all(part.as_bytes()))?
                }
            }
        }
        writeln!(out)
    };
    write_row(&schema.fields().iter().map(|field| Some(field.name().clone())).collect::<Vec<_>>())?;
    each_row(batches, write_row)?;
    if guarded > 0 {
        eprintln!(
            "note: put ' before {} that a spreadsheet would run; --verbatim leaves them",
            count(guarded, "cell")
        );
    }
    Ok(())
}

/// Text such as `-5`, `+44 20` or `@name` calls nothing, so it stays as it is.
fn is_formula(text: &str) -> bool {
    let text = text.trim_start();
    text.starts_with('=') || text.starts_with(['+', '-', '@']) && text.contains(['(', '|', '!'])
}

fn json_lines(batches: Batches, out: &mut impl Write) -> Result<()> {
    for batch in batches {
        let mut writer =
            WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
        writer.write(&batch?)?;
        out.write_all(&writer.into_inner())?;
    }
    Ok(())
}

fn parquet(schema: SchemaRef, batches: Batches, out: &mut (impl Write + Send)) -> Result<()> {
    ensure!(
        !io::stdout().is_terminal(),
        "Parquet is binary; redirect it to a file: > result.parquet"
    );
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
