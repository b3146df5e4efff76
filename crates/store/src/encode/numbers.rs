//! Columns of integers, times and doubles.

use std::hash::BuildHasher;

use arrow::array::{Array, ArrayRef, ArrowPrimitiveType, AsArray};
use parquet::basic::Encoding;
use parquet::file::statistics::Statistics;

use super::dictionary::Dictionary;
use super::packing;
use super::pages::Pages;
use crate::Result;

/// A stored number, handled as the 64-bit integer with its bits.
pub(super) trait Number: Copy {
    const IS_INTEGER: bool = true;

    fn bits(self) -> i64;
    fn statistics(values: &[i64], nulls: u64) -> Statistics;
}

impl Number for i64 {
    fn bits(self) -> i64 {
        self
    }

    fn statistics(values: &[i64], nulls: u64) -> Statistics {
        Statistics::int64(
            values.iter().copied().min(),
            values.iter().copied().max(),
            None,
            Some(nulls),
            false,
        )
    }
}

impl Number for i32 {
    fn bits(self) -> i64 {
        self.into()
    }

    fn statistics(values: &[i64], nulls: u64) -> Statistics {
        let values = values.iter().map(|&value| value as i32);
        Statistics::int32(values.clone().min(), values.max(), None, Some(nulls), false)
    }
}

impl Number for f64 {
    const IS_INTEGER: bool = false;

    fn bits(self) -> i64 {
        self.to_bits() as i64
    }

    fn statistics(values: &[i64], nulls: u64) -> Statistics {
        let values = values.iter().map(|&bits| f64::from_bits(bits as u64));
        // Engines disagree on where NaN sorts, so a column that has one gets no bounds.
        let values = Some(values).filter(|values| !values.clone().any(f64::is_nan));
        // The format asks for bounds that hold for zero of either sign.
        let signed = |zero: f64| move |bound: f64| if bound == 0.0 { zero } else { bound };
        let least = values.clone().and_then(|values| values.reduce(f64::min)).map(signed(-0.0));
        let greatest = values.and_then(|values| values.reduce(f64::max)).map(signed(0.0));
        Statistics::double(least, greatest, None, Some(nulls), false)
    }
}

pub(super) fn write<T>(arrays: &[&ArrayRef], pages: &mut Pages) -> Result<Statistics>
where
    T: ArrowPrimitiveType<Native: Number>,
{
    let mut values = Vec::with_capacity(pages.value_count());
    for array in arrays.iter().map(|array| array.as_primitive::<T>()) {
        match array.nulls() {
            Some(nulls) => values.extend(nulls.valid_indices().map(|row| array.value(row).bits())),
            None => values.extend(array.values().iter().map(|value| value.bits())),
        }
    }
    let size = size_of::<T::Native>();
    let plain = |values: &[i64], page: &mut Vec<u8>| {
        values.iter().for_each(|value| page.extend_from_slice(&value.to_le_bytes()[..size]));
    };
    let hasher = foldhash::fast::RandomState::default();
    let mut dictionary = Dictionary::new(values.len());
    let is_repetitive =
        values.iter().try_for_each(|&value| dictionary.push(value, hasher.hash_one(value)));
    let distinct = match is_repetitive.filter(|()| !values.is_empty()) {
        Some(()) => {
            let Dictionary { entries, indices, .. } = &dictionary;
            pages.write_indexed(entries.len(), indices, |page| plain(entries, page))?;
            entries
        }
        None if T::Native::IS_INTEGER && !values.is_empty() => {
            pages.write_data(Encoding::DELTA_BINARY_PACKED, |_, held, page| {
                packing::deltas(&values[held], 8 * size as u32, page);
            })?;
            &values
        }
        None => {
            pages.write_data(Encoding::PLAIN, |_, held, page| plain(&values[held], page))?;
            &values
        }
    };
    Ok(T::Native::statistics(distinct, pages.null_count()))
}
