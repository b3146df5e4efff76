//! An Avro container file, read as JSON lines.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

use apache_avro::Codec;

use super::{AvroSchema, datum};
use crate::MAX_CONTENT_BYTES;

pub(crate) const MAGIC: &[u8] = b"Obj\x01";

pub(crate) struct Container<R> {
    file: R,
    pub schema: AvroSchema,
    codec: Codec,
    marker: [u8; 16],
    block: Vec<u8>,
    /// How many of the block's bytes are read, and how many of its records are not.
    progress: (usize, usize),
    lines: io::Cursor<Vec<u8>>,
}

fn damaged(why: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("not a readable Avro file: {why}"))
}

fn long(file: &mut impl BufRead) -> io::Result<i64> {
    let mut bytes = file.bytes();
    datum::long(|| bytes.next()?.ok()).map_err(damaged)
}

fn exactly(file: &mut impl BufRead, length: i64) -> io::Result<Vec<u8>> {
    if !(0..=MAX_CONTENT_BYTES as i64).contains(&length) {
        return Err(damaged(format_args!(
            "a block is over the limit of {} MiB",
            MAX_CONTENT_BYTES >> 20
        )));
    }
    let mut bytes = Vec::new();
    file.take(length as u64).read_to_end(&mut bytes)?;
    if bytes.len() as i64 == length { Ok(bytes) } else { Err(damaged("it is cut off")) }
}

fn sized(file: &mut impl BufRead) -> io::Result<Vec<u8>> {
    long(file).and_then(|length| exactly(file, length))
}

impl<R: BufRead> Container<R> {
    pub fn open(mut file: R) -> io::Result<Self> {
        if exactly(&mut file, MAGIC.len() as i64)? != MAGIC {
            return Err(damaged("it does not start as one"));
        }
        let mut header = HashMap::new();
        while let Some(count) = Some(long(&mut file)?).filter(|count| *count != 0) {
            (count < 0).then(|| long(&mut file)).transpose()?;
            for _ in 0..count.unsigned_abs() {
                header.insert(sized(&mut file)?, sized(&mut file)?);
            }
        }
        let text = |key: &str| header.get(key.as_bytes()).map(|it| String::from_utf8_lossy(it));
        let codec = text("avro.codec").unwrap_or("null".into());
        let codec = codec.parse().map_err(|_| {
            damaged(format_args!(
                "its codec `{codec}` is not one of null, deflate, snappy and zstandard"
            ))
        })?;
        let schema = text("avro.schema").ok_or_else(|| damaged("it has no schema"))?;
        let schema = AvroSchema::parse(&schema, &[]).map_err(damaged)?;
        let marker = exactly(&mut file, 16)?.try_into().expect("16 bytes");
        let (block, progress, lines) = Default::default();
        Ok(Container { file, schema, codec, marker, block, progress, lines })
    }

    /// Says whether there was one.
    fn next_block(&mut self) -> io::Result<bool> {
        if self.progress.0 != self.block.len() {
            return Err(damaged("a block has bytes left over"));
        }
        if self.file.fill_buf()?.is_empty() {
            return Ok(false);
        }
        let records = long(&mut self.file)?;
        self.block = sized(&mut self.file)?;
        if exactly(&mut self.file, 16)? != self.marker {
            return Err(damaged("a block does not end in the file's marker"));
        }
        self.codec.decompress(&mut self.block).map_err(damaged)?;
        // Records of no bytes could go on for ever.
        let records = usize::try_from(records).ok().filter(|it| *it <= self.block.len());
        self.progress = (0, records.ok_or_else(|| damaged("a block has more records than bytes"))?);
        Ok(true)
    }
}

impl<R: BufRead> Read for Container<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        const AHEAD_BYTES: usize = 64 << 10;
        while self.lines.fill_buf()?.is_empty() && (self.progress.1 > 0 || self.next_block()?) {
            self.lines.set_position(0);
            let (lines, (read, left)) = (self.lines.get_mut(), &mut self.progress);
            lines.clear();
            while *left > 0 && lines.len() < AHEAD_BYTES {
                *read += self.schema.write_next(&self.block[*read..], lines).map_err(damaged)?;
                lines.push(b'\n');
                *left -= 1;
            }
        }
        self.lines.read(buffer)
    }
}
