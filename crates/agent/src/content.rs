//! The bytes of a log file, which rotation may have compressed.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

/// Of a compressed file, so that a look at its start does not undo the way to its middle.
const KEPT_START_BYTES: usize = 64 << 10;

pub(crate) struct Content {
    file: File,
    /// A writer that does not append leaves zeros where its file was truncated. They do not count.
    start: u64,
    packed: Option<Packed>,
}

struct Packed {
    is_gzip: bool,
    length: Option<u64>,
    start: Vec<u8>,
    /// The decompressor, and what it gave last with the offset of that.
    stream: Option<(Box<dyn Read + Send>, u64, Vec<u8>)>,
}

impl Content {
    pub fn open(path: &str) -> io::Result<Self> {
        let (file, _) = fs_err::File::open(path)?.into_parts();
        let mut content = Content { file, start: 0, packed: None };
        match content.bytes(0, 4)?[..] {
            ref magic @ ([0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd]) => {
                let mut packed = Packed {
                    is_gzip: magic[0] == 0x1f,
                    length: None,
                    start: Vec::new(),
                    stream: None,
                };
                packed
                    .open(&content.file)?
                    .take(KEPT_START_BYTES as u64)
                    .read_to_end(&mut packed.start)?;
                content.packed = Some(packed);
            }
            [0, ..] => {
                let data =
                    rustix::fs::seek(&content.file, rustix::fs::SeekFrom::Data(0)).unwrap_or(0);
                (&content.file).seek(SeekFrom::Start(data))?;
                let zeros =
                    BufReader::new(&content.file).bytes().take_while(|it| matches!(it, Ok(0)));
                content.start = data + zeros.count() as u64;
            }
            _ => {}
        }
        Ok(content)
    }

    pub fn is_packed(&self) -> bool {
        self.packed.is_some()
    }

    pub fn metadata(&self) -> io::Result<std::fs::Metadata> {
        self.file.metadata()
    }

    /// It fails for a compressed file that is still being written.
    pub fn length(&mut self) -> io::Result<u64> {
        match &mut self.packed {
            None => Ok(self.file.metadata()?.len().saturating_sub(self.start)),
            Some(Packed { length: Some(length), .. }) => Ok(*length),
            Some(packed) => {
                packed.stream = None;
                let length = io::copy(&mut packed.open(&self.file)?, &mut io::sink())?;
                Ok(*packed.length.insert(length))
            }
        }
    }

    /// Adds `length` bytes to `out`, or as many as there are.
    pub fn read(&mut self, offset: u64, length: usize, out: &mut Vec<u8>) -> io::Result<()> {
        out.reserve(length);
        let Some(packed) = &mut self.packed else {
            (&self.file).seek(SeekFrom::Start(self.start + offset))?;
            return (&self.file).take(length as u64).read_to_end(out).map(drop);
        };
        if offset + length as u64 <= KEPT_START_BYTES as u64 {
            out.extend(packed.start.iter().skip(offset as usize).take(length));
            return Ok(());
        }
        let (mut stream, kept_at, mut kept) =
            match packed.stream.take().filter(|(_, at, _)| *at <= offset) {
                Some(open) => open,
                None => (packed.open(&self.file)?, 0, Vec::new()),
            };
        let passed = (offset - kept_at).min(kept.len() as u64);
        kept.drain(..passed as usize);
        io::copy(&mut (&mut stream).take(offset - kept_at - passed), &mut io::sink())?;
        (&mut stream).take(length.saturating_sub(kept.len()) as u64).read_to_end(&mut kept)?;
        out.extend_from_slice(&kept[..length.min(kept.len())]);
        packed.stream = Some((stream, offset, kept));
        Ok(())
    }

    pub fn bytes(&mut self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read(offset, length, &mut bytes).map(|()| bytes)
    }
}

impl Packed {
    fn open(&self, file: &File) -> io::Result<Box<dyn Read + Send>> {
        let mut file = file.try_clone()?;
        file.rewind()?;
        Ok(match self.is_gzip {
            true => Box::new(flate2::read::MultiGzDecoder::new(file)),
            false => Box::new(zstd::Decoder::new(file)?),
        })
    }
}

/// Recognises the first `length` bytes of some content by their two ends.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Mark {
    pub length: u64,
    head: u64,
    tail: u64,
}

pub(crate) fn hash(bytes: &[u8]) -> u64 {
    XxHash3_128::oneshot(bytes) as u64
}

impl Mark {
    pub const END_BYTES: usize = 1024;

    fn end_bytes(length: u64) -> usize {
        length.min(Self::END_BYTES as u64) as usize
    }

    pub fn of(content: &mut Content, length: u64) -> io::Result<Self> {
        let size = Self::end_bytes(length);
        let head = hash(&content.bytes(0, size)?);
        Ok(Mark { length, head, tail: hash(&content.bytes(length - size as u64, size)?) })
    }

    /// With the bytes that were read at `offset`, which is 0 or `END_BYTES` before new ones.
    pub fn extended(self, offset: u64, bytes: &[u8]) -> Self {
        let length = offset + bytes.len() as u64;
        let size = Self::end_bytes(length);
        let head = if offset == 0 { hash(&bytes[..size]) } else { self.head };
        Mark { length, head, tail: hash(&bytes[bytes.len() - size..]) }
    }

    /// A quick first test, on the first `END_BYTES` of some content.
    pub fn starts(&self, head: &[u8]) -> bool {
        head.get(..Self::end_bytes(self.length)).is_some_and(|it| hash(it) == self.head)
    }

    pub fn fits(&self, content: &mut Content) -> io::Result<bool> {
        Ok(self.length == 0 || Mark::of(content, self.length)? == *self)
    }
}
