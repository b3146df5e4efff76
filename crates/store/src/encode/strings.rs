//! Columns of text.

use std::hash::{BuildHasher, Hasher};

use arrow::array::{Array, ArrayRef, AsArray};
use parquet::basic::Encoding;
use parquet::data_type::ByteArray;
use parquet::file::statistics::Statistics;

use super::dictionary::Dictionary;
use super::packing;
use super::pages::Pages;
use crate::Result;

/// Longer values would bloat the Delta log and seldom help to skip a file.
const MAX_BOUND_BYTES: usize = 64;

/// Mostly unique text gets a least and greatest value only if it `is_key`: in no order, it spans
/// nearly the same range in every file.
pub(super) fn write(arrays: &[&ArrayRef], is_key: bool, pages: &mut Pages) -> Result<Statistics> {
    let hashing = foldhash::fast::RandomState::default();
    let mut dictionary = Dictionary::new(pages.value_count());
    let is_repetitive = each_value(arrays, |value| {
        let mut hasher = hashing.build_hasher();
        hasher.write(value);
        dictionary.push(value, hasher.finish())
    });
    let mut candidates = Vec::new();
    if pages.value_count() == 0 {
        pages.write_data(Encoding::PLAIN, |_, _, _| {})?;
    } else if is_repetitive.is_some() {
        let Dictionary { entries, indices, .. } = dictionary;
        pages.write_indexed(entries.len(), &indices, |page| {
            for entry in &entries {
                page.extend_from_slice(&(entry.len() as u32).to_le_bytes());
                page.extend_from_slice(entry);
            }
        })?;
        candidates = entries;
    } else {
        pages.write_data(Encoding::DELTA_LENGTH_BYTE_ARRAY, |arrays, held, page| {
            lengths_then_bytes(arrays, held.len(), page);
        })?;
        each_value(arrays, |value| is_key.then(|| candidates.push(value)));
    }
    let bounds = candidates.iter().min().zip(candidates.iter().max());
    let bounds =
        bounds.filter(|(least, greatest)| least.len().max(greatest.len()) <= MAX_BOUND_BYTES);
    let (least, greatest) = bounds.map(|(a, b)| (ByteArray::from(*a), ByteArray::from(*b))).unzip();
    Ok(Statistics::byte_array(least, greatest, None, Some(pages.null_count()), false))
}

/// Visits the values that are not NULL, until `visit` returns `None`.
#[inline(always)]
fn each_value<'a>(
    arrays: &[&'a ArrayRef],
    mut visit: impl FnMut(&'a [u8]) -> Option<()>,
) -> Option<()> {
    for array in arrays.iter().map(|array| array.as_string::<i32>()) {
        let (bytes, nulls) = (array.value_data(), array.nulls());
        for (row, ends) in array.value_offsets().windows(2).enumerate() {
            if nulls.is_none_or(|nulls| nulls.is_valid(row)) {
                visit(&bytes[ends[0] as usize..ends[1] as usize])?;
            }
        }
    }
    Some(())
}

fn lengths_then_bytes(arrays: &[&ArrayRef], values: usize, page: &mut Vec<u8>) {
    let mut lengths = Vec::with_capacity(values);
    each_value(arrays, |value| {
        lengths.push(value.len() as i64);
        Some(())
    });
    packing::deltas(&lengths, 32, page);
    for array in arrays.iter().map(|array| array.as_string::<i32>()) {
        let mut copy = |(start, end): (usize, usize)| {
            let ends = array.value_offsets();
            page.extend_from_slice(&array.value_data()[ends[start] as usize..ends[end] as usize]);
        };
        match array.nulls() {
            Some(nulls) => nulls.valid_slices().for_each(copy),
            None => copy((0, array.len())),
        }
    }
}
