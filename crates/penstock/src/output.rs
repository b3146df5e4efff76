//! A query's rows on stdout, streamed in the chosen format.

use std::io::{self, BufWriter, IsTerminal, Write};

use anyhow::{Result, ensure};
use arrow::datatypes::SchemaRef;
use penstock_render::{Batches, csv, each_row, json_lines, parquet};

use crate::arguments::{Output, RowFormat};
use crate::show::{Grid, count};

/// A table's columns are as wide as its first rows need.
const ROWS_MEASURED: usize = 10_000;

pub fn write(schema: SchemaRef, batches: Batches, output: Output) -> Result<()> {
    let mut out = BufWriter::with_capacity(256 << 10, io::stdout());
    match output.format {
        RowFormat::Table => table(&schema, batches, &mut out)?,
        RowFormat::Csv => match csv(&schema, batches, output.verbatim, &mut out)? {
            0 => {}
            guarded => eprintln!(
                "note: put ' before {} that a spreadsheet would run; --verbatim leaves them",
                count(guarded, "cell")
            ),
        },
        RowFormat::Jsonl => json_lines(batches, &mut out)?,
        RowFormat::Parquet => {
            ensure!(
                !io::stdout().is_terminal(),
                "Parquet is binary; redirect it to a file: > result.parquet"
            );
            parquet(schema, batches, &mut out)?
        }
    }
    Ok(out.flush()?)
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
