use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use crate::text::Text;
use crate::{Chunk, Chunker, Error, Layout, open_text};

/// A file being handed out in pieces that decoders can work on independently.
pub enum Source {
    Text(Chunker<Text>),
    Parquet { reader: ParquetRecordBatchReader, rows: u64 },
}

pub enum Piece {
    /// Its bytes are in the buffer given to [`Source::next`].
    Text(Chunk),
    Rows {
        batch: RecordBatch,
        first_row: u64,
    },
}

impl Source {
    /// Opens a file at its start.
    pub fn open(path: &Path, layout: &Arc<Layout>) -> Result<Self, Error> {
        Ok(match **layout {
            Layout::Parquet => Source::Parquet { reader: crate::parquet::open(path)?, rows: 0 },
            _ => Source::Text(Chunker::new(open_text(path)?, layout.clone(), 0, 0)),
        })
    }

    pub fn next(&mut self, buffer: &mut Vec<u8>) -> Result<Option<Piece>, Error> {
        Ok(match self {
            Source::Text(chunker) => chunker.next(buffer)?.map(Piece::Text),
            Source::Parquet { reader, rows } => reader.next().transpose()?.map(|batch| {
                let first_row = *rows + 1;
                *rows += batch.num_rows() as u64;
                Piece::Rows { batch, first_row }
            }),
        })
    }
}
