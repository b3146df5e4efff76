use std::io::Write;

use anyhow::Result;
use arrow::json::writer::{EncoderOptions, LineDelimited, WriterBuilder, make_encoder};

use crate::Batches;

pub fn json_lines(batches: Batches, out: &mut impl Write) -> Result<()> {
    for batch in batches {
        let mut writer =
            WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
        writer.write(&batch?)?;
        out.write_all(&writer.into_inner())?;
    }
    Ok(())
}

/// Each row as an array, with commas between the rows.
pub fn json_arrays(batches: Batches, out: &mut impl Write) -> Result<()> {
    let (options, mut before_row) = (EncoderOptions::default().with_explicit_nulls(true), "[");
    for batch in batches {
        let (batch, mut text) = (batch?, Vec::new());
        let columns = batch.schema_ref().fields().iter().zip(batch.columns());
        let encoders = columns.map(|(field, array)| make_encoder(field, array, &options));
        let mut encoders = encoders.collect::<Result<Vec<_>, _>>()?;
        for row in 0..batch.num_rows() {
            text.extend(std::mem::replace(&mut before_row, ",[").bytes());
            for (position, encoder) in encoders.iter_mut().enumerate() {
                text.extend((position > 0).then_some(b','));
                match encoder.is_null(row) {
                    true => text.extend(b"null"),
                    false => encoder.encode(row, &mut text),
                }
            }
            text.push(b']');
        }
        out.write_all(&text)?;
    }
    Ok(())
}
