//! Values as PostgreSQL spells them, in text and in binary.

mod parse;
mod scalars;
mod types;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;

pub use parse::{parse_array, parse_bool};
pub use scalars::EPOCH_DAYS;
pub use types::{Scalar, Type};

/// Appends the value of a row that is not NULL.
type Encode = Box<dyn Fn(usize, &mut Vec<u8>) -> Result<()>>;

/// One column of a batch.
pub struct Encoder {
    nulls: Option<arrow::buffer::NullBuffer>,
    encode: Encode,
}

fn exactly(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    Ok(cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() })?)
}

impl Encoder {
    /// The values are converted if they are not of that `kind`.
    pub fn new(array: &ArrayRef, kind: Type, is_binary: bool) -> Result<Self> {
        let encode = match types::element_of(array.data_type()).filter(|_| kind.is_array) {
            Some(element) => {
                let lists = exactly(array, &DataType::List(element.clone()))?;
                let (offsets, values) =
                    (lists.as_list::<i32>().offsets().clone(), lists.as_list::<i32>().values());
                let elements = Encoder::new(values, Type { is_array: false, ..kind }, is_binary)?;
                Box::new(move |row: usize, out: &mut Vec<u8>| {
                    let rows = offsets[row] as usize..offsets[row + 1] as usize;
                    match is_binary {
                        true => elements.binary_array(rows, kind.scalar, out),
                        false => elements.text_array(rows, out),
                    }
                })
            }
            None => scalars::encoder(array, kind.scalar, is_binary)?,
        };
        Ok(Encoder { nulls: array.logical_nulls(), encode })
    }

    fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|it| it.is_null(row))
    }

    /// After its length, as in a data row.
    pub fn field(&self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        out.extend((-1i32).to_be_bytes());
        if !self.is_null(row) {
            let start = out.len();
            (self.encode)(row, out)?;
            let length = i32::try_from(out.len() - start)?;
            out[start - 4..start].copy_from_slice(&length.to_be_bytes());
        }
        Ok(())
    }

    pub fn text_array(&self, rows: std::ops::Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let (first, mut text) = (rows.start, Vec::new());
        out.push(b'{');
        for row in rows {
            out.extend((row > first).then_some(b','));
            if self.is_null(row) {
                out.extend(b"NULL");
                continue;
            }
            text.clear();
            (self.encode)(row, &mut text)?;
            let is_special =
                |byte: &u8| matches!(byte, b'"' | b'\\' | b',' | b'{' | b'}' | ..=b' ');
            if text.is_empty() || text.eq_ignore_ascii_case(b"null") || text.iter().any(is_special)
            {
                out.push(b'"');
                for &byte in &text {
                    out.extend(matches!(byte, b'"' | b'\\').then_some(b'\\'));
                    out.push(byte);
                }
                out.push(b'"');
            } else {
                out.extend(&text);
            }
        }
        out.push(b'}');
        Ok(())
    }

    fn binary_array(
        &self,
        mut rows: std::ops::Range<usize>,
        element: Scalar,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let (dimensions, has_null) =
            (u32::from(!rows.is_empty()), rows.clone().any(|it| self.is_null(it)));
        let head = [dimensions, has_null.into(), element.oid(), rows.len() as u32, 1];
        out.extend(head[..3 + 2 * dimensions as usize].iter().flat_map(|it| it.to_be_bytes()));
        rows.try_for_each(|row| self.field(row, out))
    }
}
