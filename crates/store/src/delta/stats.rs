//! A file's Delta statistics, from its Parquet footer. A bound that a reader might take for
//! tighter than it is, is left out: that costs the reader a look into the file, never a row.

use arrow::datatypes::{DataType, Schema};
use chrono::{DateTime, NaiveDate, SecondsFormat};
use parquet::data_type::ByteArray;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::statistics::{Statistics, ValueStatistics};
use penstock_timeline::{CALENDAR, DAY, MILLISECOND};
use serde_json::{Map, Value, json};

pub(crate) fn to_json(schema: &Schema, rows: &RowGroupMetaData) -> String {
    let [mut least, mut greatest, mut nulls] = [Map::new(), Map::new(), Map::new()];
    for column in rows.columns() {
        let ([name], Some(statistics)) = (column.column_path().parts(), column.statistics()) else {
            continue;
        };
        nulls.extend(statistics.null_count_opt().map(|count| (name.clone(), count.into())));
        let field = schema.field_with_name(name).ok();
        if let Some([min, max]) = field.and_then(|field| bounds(field.data_type(), statistics)) {
            least.insert(name.clone(), min);
            greatest.insert(name.clone(), max);
        }
    }
    json!({"numRecords": rows.num_rows(), "minValues": least, "maxValues": greatest, "nullCount": nulls})
        .to_string()
}

fn bounds(data_type: &DataType, statistics: &Statistics) -> Option<[Value; 2]> {
    fn both<T>(
        values: &ValueStatistics<T>,
        write: impl Fn(&T) -> Option<Value>,
    ) -> Option<[Value; 2]> {
        Some([write(values.min_opt()?)?, write(values.max_opt()?)?])
    }
    match (data_type, statistics) {
        (DataType::Timestamp(..), Statistics::Int64(micros)) => {
            let rounded_up = micros.max_opt()?.checked_add(MILLISECOND - 1)?;
            Some([timestamp(*micros.min_opt()?)?, timestamp(rounded_up)?])
        }
        (DataType::Date32, Statistics::Int32(days)) => both(days, |&days| {
            let date = NaiveDate::from_epoch_days(days)
                .filter(|_| CALENDAR.contains(i64::from(days) * DAY));
            Some(date?.to_string().into())
        }),
        (DataType::Int8 | DataType::Int16 | DataType::Int32, Statistics::Int32(values)) => {
            both(values, |&value| Some(value.into()))
        }
        (DataType::Int64, Statistics::Int64(values)) => both(values, |&value| Some(value.into())),
        (DataType::Float64, Statistics::Double(values)) => {
            both(values, |&value| value.is_finite().then(|| value.into()))
        }
        (DataType::Utf8, Statistics::ByteArray(values)) => {
            both(values, |value: &ByteArray| Some(value.as_utf8().ok()?.into()))
        }
        _ => None,
    }
}

/// Rounded down to the millisecond.
fn timestamp(micros: i64) -> Option<Value> {
    let time = DateTime::from_timestamp_micros(micros).filter(|_| CALENDAR.contains(micros))?;
    Some(time.to_rfc3339_opts(SecondsFormat::Millis, true).into())
}
