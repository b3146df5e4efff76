//! What a record of the log holds: one or more entries. An entry is three fields, each after its
//! length: its marks as JSON, then its rows and its rejects as Arrow streams.

use anyhow::{Context, Result};
use arrow::array::RecordBatch;
use arrow::error::ArrowError;
use arrow::ipc::CompressionType;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use penstock_store::ReplicaState;
use serde::{Deserialize, Serialize};

use super::keys::Key;
use super::sources::Delivery;

/// An entry of this size is compressed, and by the thread that decoded it.
pub(super) const LARGE_BYTES: usize = 128 << 10;

#[derive(Default)]
pub(super) struct Entry {
    pub marks: Marks,
    pub rows: Vec<RecordBatch>,
    pub rejects: Vec<RecordBatch>,
}

/// How a resend of these records is recognised.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Marks {
    pub keys: Vec<Key>,
    pub deliveries: Vec<Delivery>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica: Option<ReplicaState>,
}

impl Entry {
    pub fn bytes(&self) -> usize {
        self.rows.iter().chain(&self.rejects).map(RecordBatch::get_array_memory_size).sum()
    }

    pub fn absorb(&mut self, other: Entry) {
        self.marks.keys.extend(other.marks.keys);
        self.marks.deliveries.extend(other.marks.deliveries);
        self.marks.replica = other.marks.replica.or(self.marks.replica.take());
        self.rows.extend(other.rows);
        self.rejects.extend(other.rejects);
    }

    pub fn encode(&self) -> Result<Vec<u8>, ArrowError> {
        let size = self.bytes();
        let compression = (size >= LARGE_BYTES).then_some(CompressionType::LZ4_FRAME);
        let options = IpcWriteOptions::try_new(8, false, arrow::ipc::MetadataVersion::V5)?;
        let options = options.try_with_compression(compression)?;
        let mut out = Vec::with_capacity(size / 2 + (8 << 10));
        field(&mut out, |out| {
            serde_json::to_writer(out, &self.marks)
                .map_err(|it| ArrowError::ExternalError(it.into()))
        })?;
        for batches in [&self.rows, &self.rejects] {
            field(&mut out, |out| {
                let Some(first) = batches.first() else { return Ok(()) };
                let mut stream =
                    StreamWriter::try_new_with_options(out, first.schema_ref(), options.clone())?;
                batches.iter().try_for_each(|batch| stream.write(batch))?;
                stream.finish()
            })?;
        }
        Ok(out)
    }

    /// Reads the entry that `bytes` starts with, and moves past it.
    pub fn decode(bytes: &mut &[u8]) -> Result<Self> {
        let mut field = || {
            let (length, rest) = bytes.split_first_chunk()?;
            let (field, rest) = rest.split_at_checked(u64::from_le_bytes(*length) as usize)?;
            *bytes = rest;
            Some(field)
        };
        let [marks, rows, rejects] = [(); 3].map(|()| field().context("an entry is cut off"));
        let batches = |stream: &[u8]| match stream {
            [] => Ok(Vec::new()),
            _ => StreamReader::try_new(stream, None)?.collect::<Result<_, _>>(),
        };
        let marks = serde_json::from_slice(marks?)?;
        Ok(Entry { marks, rows: batches(rows?)?, rejects: batches(rejects?)? })
    }
}

fn field<E>(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<(), E> {
    out.extend([0; 8]);
    let start = out.len();
    write(out)?;
    let length = (out.len() - start) as u64;
    out[start - 8..start].copy_from_slice(&length.to_le_bytes());
    Ok(())
}
