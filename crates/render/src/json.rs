use std::io::Write;

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Array, AsArray, Float64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Float64Type};
use arrow::error::ArrowError;
use arrow::json::writer::{
    Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder, WriterBuilder,
    make_encoder,
};

use crate::Batches;

pub fn json_lines(batches: Batches, out: &mut impl Write) -> Result<()> {
    lines(WriterBuilder::new(), batches, out)
}

/// For rows that are to be read again: a float that JSON has no number for is text, and not null.
pub fn exact_json_lines(batches: Batches, out: &mut impl Write) -> Result<()> {
    lines(WriterBuilder::new().with_encoder_factory(Arc::new(SpelledFloats)), batches, out)
}

fn lines(builder: WriterBuilder, batches: Batches, out: &mut impl Write) -> Result<()> {
    let builder = builder.with_explicit_nulls(true);
    for batch in batches {
        let mut writer = builder.clone().build::<_, LineDelimited>(Vec::new());
        writer.write(&batch?)?;
        out.write_all(&writer.into_inner())?;
    }
    Ok(())
}

#[derive(Debug)]
struct SpelledFloats;

struct Spelling(Float64Array);

impl EncoderFactory for SpelledFloats {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let floats =
            array.data_type().is_floating().then(|| cast(array, &DataType::Float64)).transpose()?;
        let floats = floats.map(|it| it.as_primitive::<Float64Type>().clone());
        let unusual = floats.filter(|it| it.values().iter().any(|value| !value.is_finite()));
        Ok(unusual.map(|it| NullableEncoder::new(Box::new(Spelling(it)), array.nulls().cloned())))
    }
}

impl Encoder for Spelling {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let _ = match self.0.value(row) {
            f64::INFINITY => write!(out, "\"Infinity\""),
            f64::NEG_INFINITY => write!(out, "\"-Infinity\""),
            value if value.is_nan() => write!(out, "\"NaN\""),
            value => write!(out, "{value:?}"),
        };
    }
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
