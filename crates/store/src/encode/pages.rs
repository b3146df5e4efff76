//! The pages of one column of nullable, unnested values.

use std::collections::BTreeSet;

use arrow::array::{Array, ArrayRef, BooleanBufferBuilder};
use bytes::Bytes;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

use super::packing;
use crate::Result;

pub(super) const ZSTD_LEVEL: i32 = 1;
/// A page ends only where a batch does.
pub(crate) const PAGE_ROWS: usize = 32 << 10;
const PAGE_BYTES: usize = 1 << 20;

pub(super) struct Compressor {
    zstd: zstd::bulk::Compressor<'static>,
    page: Vec<u8>,
}

impl Compressor {
    pub fn new() -> Result<Self> {
        Ok(Compressor { zstd: zstd::bulk::Compressor::new(ZSTD_LEVEL)?, page: Vec::new() })
    }
}

pub(super) struct Pages<'a> {
    column: ColumnDescPtr,
    arrays: &'a [&'a ArrayRef],
    compressor: &'a mut Compressor,
    content: TrackedWrite<Vec<u8>>,
    encodings: BTreeSet<Encoding>,
    dictionary_bytes: usize,
    uncompressed_bytes: usize,
}

impl<'a> Pages<'a> {
    pub fn new(
        column: ColumnDescPtr,
        arrays: &'a [&'a ArrayRef],
        compressor: &'a mut Compressor,
    ) -> Self {
        let (content, encodings) = (TrackedWrite::new(Vec::new()), [Encoding::RLE].into());
        Pages {
            column,
            arrays,
            compressor,
            content,
            encodings,
            dictionary_bytes: 0,
            uncompressed_bytes: 0,
        }
    }

    pub fn null_count(&self) -> u64 {
        self.arrays.iter().map(|array| array.null_count() as u64).sum()
    }

    /// How many values are not NULL.
    pub fn value_count(&self) -> usize {
        count_values(self.arrays)
    }

    /// Writes the dictionary that `fill` encodes, then each value as its index in it.
    pub fn write_indexed(
        &mut self,
        entries: usize,
        indices: &[u32],
        fill: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        self.compressor.page.clear();
        fill(&mut self.compressor.page);
        let (num_values, encoding) = (entries as u32, Encoding::PLAIN);
        self.write_page(|buf| Page::DictionaryPage {
            buf,
            num_values,
            encoding,
            is_sorted: false,
        })?;
        self.dictionary_bytes = self.content.bytes_written();
        self.write_data(Encoding::RLE_DICTIONARY, |_, values, page| {
            packing::dictionary_indices(&indices[values], entries, page);
        })
    }

    /// Writes the data pages. `fill` encodes one page's arrays, and is also told which of the
    /// column's non-NULL values they hold.
    pub fn write_data(
        &mut self,
        encoding: Encoding,
        mut fill: impl FnMut(&[&ArrayRef], std::ops::Range<usize>, &mut Vec<u8>),
    ) -> Result<()> {
        let (mut rest, mut first_value) = (self.arrays, 0);
        while !rest.is_empty() {
            let (mut taken, mut rows, mut bytes) = (0, 0, 0);
            let counts_bytes = encoding != Encoding::RLE_DICTIONARY;
            while taken < rest.len() && rows < PAGE_ROWS && bytes < PAGE_BYTES {
                rows += rest[taken].len();
                bytes += if counts_bytes { rest[taken].get_buffer_memory_size() } else { 0 };
                taken += 1;
            }
            let arrays;
            (arrays, rest) = rest.split_at(taken);
            let values = first_value..first_value + count_values(arrays);
            first_value = values.end;
            let page = &mut self.compressor.page;
            page.clear();
            definition_levels(arrays, rows, values.len(), page);
            fill(arrays, values, page);
            self.write_page(|buf| Page::DataPage {
                buf,
                num_values: rows as u32,
                encoding,
                def_level_encoding: Encoding::RLE,
                rep_level_encoding: Encoding::RLE,
                statistics: None,
            })?;
        }
        Ok(())
    }

    fn write_page(&mut self, describe: impl FnOnce(Bytes) -> Page) -> Result<()> {
        let Compressor { zstd, page: plain } = self.compressor;
        let page = describe(zstd.compress(plain)?.into());
        self.encodings.insert(page.encoding());
        let page = CompressedPage::new(page, plain.len());
        self.uncompressed_bytes +=
            SerializedPageWriter::new(&mut self.content).write_page(page)?.uncompressed_size;
        Ok(())
    }

    pub fn close(self, statistics: Statistics) -> Result<(Bytes, ColumnCloseResult)> {
        let rows = self.arrays.iter().map(|array| array.len() as u64).sum();
        let content = Bytes::from(self.content.into_inner()?);
        let metadata = ColumnChunkMetaData::builder(self.column)
            .set_compression(Compression::ZSTD(ZstdLevel::try_new(ZSTD_LEVEL)?))
            .set_encodings(self.encodings.into_iter().collect())
            .set_total_compressed_size(content.len() as i64)
            .set_total_uncompressed_size(self.uncompressed_bytes as i64)
            .set_num_values(rows as i64)
            .set_dictionary_page_offset((self.dictionary_bytes > 0).then_some(0))
            .set_data_page_offset(self.dictionary_bytes as i64)
            .set_statistics(statistics)
            .build()?;
        let column = ColumnCloseResult {
            bytes_written: content.len() as u64,
            rows_written: rows,
            metadata,
            bloom_filter: None,
            column_index: None,
            offset_index: None,
        };
        Ok((content, column))
    }
}

fn count_values(arrays: &[&ArrayRef]) -> usize {
    arrays.iter().map(|array| array.len() - array.null_count()).sum()
}

/// Which rows are not NULL. Arrow's validity bits are already a bit-packed run of width 1.
fn definition_levels(arrays: &[&ArrayRef], rows: usize, values: usize, page: &mut Vec<u8>) {
    page.extend([0; 4]);
    if values == rows || values == 0 {
        packing::repeated_run(rows, u32::from(values > 0), 1, page);
    } else {
        let mut bits = BooleanBufferBuilder::new(rows);
        for array in arrays {
            match array.nulls() {
                Some(nulls) => bits.append_buffer(nulls.inner()),
                None => bits.append_n(array.len(), true),
            }
        }
        packing::packed_run_header(rows, page);
        page.extend_from_slice(&bits.as_slice()[..rows.div_ceil(8)]);
    }
    let length = page.len() as u32 - 4;
    page[..4].copy_from_slice(&length.to_le_bytes());
}
