use std::io;

use anyhow::Result;
use arrow::array::{Array, ArrayRef};
use arrow::datatypes::FieldRef;
use arrow::json::writer::{EncoderOptions, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};

use crate::Batches;
use crate::values::{self, EarlyTimes};

/// Hands `visit` each row's cells as text.
pub fn each_row(
    batches: Batches,
    mut visit: impl FnMut(&[Option<String>]) -> io::Result<()>,
) -> Result<()> {
    let options = values::options();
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
pub(crate) type Printer<'a> = Box<dyn FnMut(usize, &mut String) -> Result<()> + 'a>;

/// Nested values are printed as JSON.
pub(crate) fn printer<'a>(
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
    if let Some(times) = EarlyTimes::of(array) {
        return Ok(Box::new(move |row, text| {
            text.push_str(&times.text(row));
            Ok(())
        }));
    }
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::default())?;
    Ok(Box::new(move |row, text| Ok(formatter.value(row).write(text)?)))
}
