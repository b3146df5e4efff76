use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::avro::{self, AvroSchema, Container};

pub type Text = Box<dyn Read + Send>;

/// A file's content: decompressed, and as UTF-8 without a byte order mark if it had one. That of
/// an Avro file is JSON lines.
pub fn open_text(path: &Path) -> io::Result<Text> {
    let mut content = BufReader::new(decompress(path)?.0);
    Ok(match content.fill_buf()?.starts_with(avro::MAGIC) {
        true => Box::new(Container::open(content)?),
        false => Box::new(as_utf8(content)),
    })
}

/// The schema of an Avro file.
pub(crate) fn avro_schema(path: &Path) -> io::Result<Option<AvroSchema>> {
    let mut content = BufReader::new(decompress(path)?.0);
    let is_avro = content.fill_buf()?.starts_with(avro::MAGIC);
    is_avro.then(|| Ok(Container::open(content)?.schema)).transpose()
}

pub(crate) fn as_utf8(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// The file's bytes, and whether it was compressed.
pub(crate) fn decompress(path: &Path) -> io::Result<(Text, bool)> {
    let mut file = BufReader::new(std::fs::File::open(path)?);
    Ok(match Compression::of(file.fill_buf()?) {
        Some(compression) => (compression.reader(file)?, true),
        None => (Box::new(file), false),
    })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    /// What the first bytes of some content show.
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, ..] => Some(Compression::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Some(Compression::Zstd)
            }
            _ => None,
        }
    }

    pub(crate) fn reader(self, compressed: impl BufRead + Send + 'static) -> io::Result<Text> {
        Ok(match self {
            Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(compressed)),
            Compression::Zstd => Box::new(zstd::Decoder::with_buffer(compressed)?),
        })
    }
}
