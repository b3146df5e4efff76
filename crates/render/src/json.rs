use std::io::Write;
use std::sync::Arc;

use anyhow::Result;
use arrow::json::writer::{LineDelimited, WriterBuilder, make_encoder};

use crate::Batches;
use crate::values::{self, Values};

pub fn json_lines(batches: Batches, out: &mut impl Write) -> Result<()> {
    lines(Values::shown(), batches, out)
}

/// For rows that are to be read again. A float that JSON has no number for is text, and not null,
/// and a column with [`crate::JSON_MARK`] is written as the values that it holds.
pub fn exact_json_lines(batches: Batches, out: &mut impl Write) -> Result<()> {
    lines(Arc::new(Values { is_exact: true }), batches, out)
}

fn lines(values: Arc<Values>, batches: Batches, out: &mut impl Write) -> Result<()> {
    let builder = WriterBuilder::new().with_explicit_nulls(true).with_encoder_factory(values);
    for batch in batches {
        let mut writer = builder.clone().build::<_, LineDelimited>(Vec::new());
        writer.write(&batch?)?;
        out.write_all(&writer.into_inner())?;
    }
    Ok(())
}

/// Each row as an array, with commas between the rows.
pub fn json_arrays(batches: Batches, out: &mut impl Write) -> Result<()> {
    let (options, mut before_row) = (values::options(), "[");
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
