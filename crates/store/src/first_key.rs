//! A keyed table's files are sorted and do not overlap, so their first keys say where any key
//! belongs. Delta's statistics cannot: they are by column, and cut long text short.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use crate::{DataFile, Error, Result, Snapshot};

/// Times go by their numbers, which no zone or calendar changes.
fn written_as(kind: &DataType) -> &DataType {
    if kind.is_temporal() { &DataType::Int64 } else { kind }
}

pub(crate) fn of_rows(rows: &RecordBatch, key: &[String]) -> Result<Vec<String>> {
    let spell = |name: &String| {
        let value = rows[name].slice(0, 1);
        if let Some(bytes) = value.as_binary_opt::<i32>() {
            return Ok(hex::encode(bytes.value(0)));
        }
        let text = cast(&cast(&value, written_as(value.data_type()))?, &DataType::Utf8)?;
        Ok(text.as_string::<i32>().value(0).to_owned())
    };
    key.iter().map(spell).collect()
}

impl Snapshot {
    /// For each column of the key, its value in the first row of each file.
    pub fn first_keys(&self) -> Result<Vec<ArrayRef>> {
        let key = &self.spec.key;
        let of_file = |file: &DataFile| match &file.first_key {
            Some(known) => Ok(known.clone()),
            None => of_rows(&self.read_columns(file, |name| key.iter().any(|it| it == name))?, key),
        };
        let keys = self.files.iter().map(of_file).collect::<Result<Vec<_>>>()?;
        let column = |(at, name): (usize, &String)| {
            let kind = self.spec.schema.field_with_name(name)?.data_type();
            let texts = keys.iter().map(|key| &key[at]);
            if *kind == DataType::Binary {
                let bytes: Result<Vec<_>, _> = texts.map(hex::decode).collect();
                let bytes = bytes.map_err(|why| Error::unreadable(&self.folder, why))?;
                return Ok(Arc::new(BinaryArray::from_iter_values(bytes)) as ArrayRef);
            }
            Ok(cast(&cast(&StringArray::from_iter_values(texts), written_as(kind))?, kind)?)
        };
        key.iter().enumerate().map(column).collect()
    }
}
