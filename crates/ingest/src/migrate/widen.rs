//! Changes of type that keep every value.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::*;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;
use penstock_store::{instants, type_name};
use penstock_timeline::Zone;

/// Whether `to` holds every value of `from`, or else why not, to continue a sentence.
pub fn widens(from: &DataType, to: &DataType) -> Result<(), String> {
    use DataType::*;
    // Digits before and after the point.
    let digits = |kind: &DataType| match *kind {
        Int8 => Some((3, 0)),
        Int16 => Some((5, 0)),
        Int32 => Some((10, 0)),
        Int64 => Some((19, 0)),
        Decimal128(precision, scale) => Some((precision as i8 - scale, scale)),
        _ => None,
    };
    let holds = match (from, to) {
        (List(from), List(to)) => return widens(from.data_type(), to.data_type()),
        (Struct(from), Struct(to)) => {
            return from.iter().try_for_each(|field| match to.find(field.name()) {
                Some((_, now)) => widens(field.data_type(), now.data_type()),
                None => Err(format!("its field `{}` is no longer declared", field.name())),
            });
        }
        (Float32, Float64) | (Date32, Timestamp(..)) => true,
        (Int8 | Int16, Float32 | Float64) | (Int32, Float64) => true,
        (_, Utf8) if from.is_integer() => true,
        (_, Decimal128(..)) => {
            digits(from).zip(digits(to)).is_some_and(|(a, b)| a.0 <= b.0 && a.1 <= b.1)
        }
        _ if from.is_integer() && to.is_integer() => digits(from) <= digits(to),
        _ => from == to,
    };
    match holds {
        true => Ok(()),
        false => Err(format!("{} cannot hold every {} exactly", type_name(to), type_name(from))),
    }
}

/// For types that [`widens`] allows. A STRUCT's new fields are NULL.
pub fn widen(values: &ArrayRef, to: &DataType, zone: Zone) -> Result<ArrayRef> {
    let nulls = values.nulls().cloned();
    Ok(match (values.data_type(), to) {
        (from, to) if from == to => values.clone(),
        (DataType::Date32, DataType::Timestamp(..)) => {
            let starts = TimestampMicrosecondArray::new(instants(values, zone), nulls);
            Arc::new(starts.with_data_type(to.clone()))
        }
        (DataType::List(_), DataType::List(element)) => {
            let list = values.as_list::<i32>();
            let elements = widen(list.values(), element.data_type(), zone)?;
            Arc::new(ListArray::try_new(element.clone(), list.offsets().clone(), elements, nulls)?)
        }
        (DataType::Struct(_), DataType::Struct(fields)) => {
            let children =
                fields.iter().map(|field| match values.as_struct().column_by_name(field.name()) {
                    Some(child) => widen(child, field.data_type(), zone),
                    None => Ok(new_null_array(field.data_type(), values.len())),
                });
            Arc::new(StructArray::try_new(fields.clone(), children.collect::<Result<_>>()?, nulls)?)
        }
        _ => cast_with_options(values, to, &CastOptions { safe: false, ..Default::default() })?,
    })
}
