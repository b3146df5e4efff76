//! Parquet input. A column whose type already fits passes through; any other goes value by
//! value through the rules for text, so that every format accepts and rejects the same values.

use std::fs::File;
use std::path::Path;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, filter, max, min};
use arrow::datatypes::{DataType, FieldRef, TimeUnit, TimestampMicrosecondType};
use arrow::error::ArrowError;
use arrow::json::writer::{EncoderOptions, LineDelimited, NullableEncoder, make_encoder};
use parquet::arrow::arrow_reader::{
    ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::file::reader::ChunkReader;
use penstock_project::ColumnType;
use penstock_timeline::{CALENDAR, Zone};

use crate::decoded::{Origin, Span};
use crate::fault::{Fault, Outcome};
use crate::rows::{Rows, Slot};
use crate::{Decoded, Error, json, text};

const BATCH_ROWS: usize = 8192;

pub(crate) fn open(path: &Path) -> Result<ParquetRecordBatchReader, Error> {
    let file = match text::decompress(path)? {
        (mut bytes, true) => {
            let mut plain = tempfile::tempfile()?;
            std::io::copy(&mut bytes, &mut plain)?;
            plain
        }
        (_, false) => File::open(path)?,
    };
    Ok(reader(file)?.build()?)
}

pub(crate) fn reader<T: ChunkReader + 'static>(
    content: T,
) -> Result<ParquetRecordBatchReaderBuilder<T>, Error> {
    // Without the writer's Arrow hints, all text is one type and none is a dictionary.
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let builder = ParquetRecordBatchReaderBuilder::try_new_with_options(content, options)?;
    Ok(builder.with_batch_size(BATCH_ROWS))
}

pub(crate) fn read<'a>(
    batch: &'a RecordBatch,
    first_row: u64,
    rows: &mut Rows,
) -> Result<Decoded<'a>, ArrowError> {
    let options = EncoderOptions::default().with_explicit_nulls(true);
    let (mut passing, mut converted) = (Vec::new(), Vec::new());
    for (field, array) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let slot = Slot::named(field.name(), &rows.record.members);
        match slot.column.filter(|&at| fits(array, &rows.record.members[at].kind)) {
            Some(at) => passing.push((at, array)),
            None => converted.push(Converted::new(slot, field, array, &options)?),
        }
    }
    let mut json = Vec::new();
    let kept = BooleanBuffer::collect_bool(batch.num_rows(), |row| {
        let outcome = converted.iter_mut().try_for_each(|column| column.put(row, rows, &mut json));
        let is_kept = outcome.is_ok();
        rows.end(Span { start: row, end: row + 1 }, outcome);
        is_kept
    });
    let kept = BooleanArray::from(kept);
    let mut decoded = rows.finish(Origin::Rows { batch, first_row })?;
    for (at, array) in passing {
        decoded.columns[at] = cast(&filter(array, &kept)?, decoded.columns[at].data_type())?;
        decoded.absent[at] = None;
    }
    Ok(decoded)
}

/// Whether every value of `array` is one that a column of this kind holds exactly.
fn fits(array: &ArrayRef, kind: &ColumnType) -> bool {
    use DataType::{Float32, Int8, Int16, Int32, Timestamp, UInt8, UInt16, UInt32};
    match (array.data_type(), kind) {
        (Timestamp(unit, Some(_)), ColumnType::Timestamp) => {
            let wanted = Timestamp(TimeUnit::Microsecond, Some("UTC".into()));
            *unit != TimeUnit::Nanosecond
                && cast(array, &wanted).is_ok_and(|times| {
                    let times = times.as_primitive::<TimestampMicrosecondType>();
                    let mut extremes = [min(times), max(times)].into_iter().flatten();
                    times.null_count() == array.null_count()
                        && extremes.all(|it| CALENDAR.contains(it))
                })
        }
        (Int8 | Int16 | UInt8 | UInt16, ColumnType::Int | ColumnType::BigInt)
        | (Int32 | UInt32, ColumnType::BigInt)
        | (Float32, ColumnType::Double) => true,
        (_, ColumnType::Json) => false,
        (given, kind) => *given == kind.arrow(Zone::UTC),
    }
}

struct Converted<'a> {
    slot: Slot,
    array: &'a ArrayRef,
    encoder: NullableEncoder<'a>,
}

impl<'a> Converted<'a> {
    fn new(
        slot: Slot,
        field: &'a FieldRef,
        array: &'a ArrayRef,
        options: &'a EncoderOptions,
    ) -> Result<Self, ArrowError> {
        Ok(Converted { slot, array, encoder: make_encoder(field, array, options)? })
    }

    fn put(&mut self, row: usize, rows: &mut Rows, json: &mut Vec<u8>) -> Outcome {
        let target_row = rows.row();
        if self.encoder.is_null(row) || self.array.data_type().is_null() {
            return rows.put_with(&self.slot, |column, _| {
                column.set_null(target_row);
                Ok(())
            });
        }
        match (self.array.data_type(), self.slot.column) {
            (_, None) => {
                rows.put_extra(&self.slot, |extra| self.encoder.encode(row, extra));
                Ok(())
            }
            (DataType::Utf8, _) => {
                rows.put(&self.slot, self.array.as_string::<i32>().value(row).as_bytes())
            }
            (DataType::Binary, _) => match self.array.as_binary::<i32>().value(row) {
                bytes if str::from_utf8(bytes).is_ok() => rows.put(&self.slot, bytes),
                bytes => {
                    rows.put_with(&self.slot, |_, _| Err(Fault::value(bytes, "is not UTF-8 text")))
                }
            },
            _ => {
                json.clear();
                self.encoder.encode(row, json);
                rows.put_with(&self.slot, |column, extra| match json.as_slice() {
                    // JSON has no other way to write these.
                    b"null" => Err(Fault::value(
                        b"NaN or infinity",
                        format_args!("does not fit {}", column.kind),
                    )),
                    json => json::set_from_text(column, target_row, json, extra),
                })
            }
        }
    }
}

/// As it would be read from the Parquet file, so that a replay gives the same values.
pub(crate) fn row_as_json(batch: &RecordBatch, row: usize) -> Vec<u8> {
    let column = |(field, values): (&FieldRef, &ArrayRef)| {
        let (value, kind) = (values.slice(row, 1), values.data_type());
        let text = (kind.is_floating() || *kind == DataType::Binary)
            .then(|| cast(&value, &DataType::Utf8).ok());
        let is_better = |text: &ArrayRef| {
            let text = text.as_string::<i32>().iter().flatten().next();
            text.is_some_and(|it| !kind.is_floating() || matches!(it, "NaN" | "inf" | "-inf"))
        };
        (field.name().clone(), text.flatten().filter(is_better).unwrap_or(value))
    };
    let columns = batch.schema_ref().fields().iter().zip(batch.columns()).map(column);
    let mut writer = arrow::json::Writer::<_, LineDelimited>::new(Vec::new());
    match RecordBatch::try_from_iter(columns).and_then(|row| writer.write(&row)) {
        Ok(()) => writer.into_inner().trim_ascii_end().into(),
        Err(error) => error.to_string().into(),
    }
}
