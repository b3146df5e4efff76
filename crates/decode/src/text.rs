use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

pub type Text = Box<dyn Read + Send>;

/// A file's content: decompressed, and as UTF-8 without a byte order mark if it had one.
pub fn open_text(path: &Path) -> io::Result<Text> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    Ok(Box::new(decoder.utf8_passthru(true).strip_bom(true).build(decompress(path)?.0)))
}

/// The file's bytes, and whether it was compressed.
pub(crate) fn decompress(path: &Path) -> io::Result<(Text, bool)> {
    let mut file = BufReader::new(std::fs::File::open(path)?);
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => (Box::new(flate2::bufread::MultiGzDecoder::new(file)), true),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            (Box::new(zstd::Decoder::with_buffer(file)?), true)
        }
        _ => (Box::new(file), false),
    })
}
