use penstock_timeline::Instant;

use crate::csv::CsvReader;
use crate::decoded::Origin;
use crate::json::{self, Framing};
use crate::nginx::NginxReader;
use crate::pattern::PatternReader;
use crate::rows::Rows;
use crate::syslog::SyslogReader;
use crate::{Decoded, Error, Layout, Piece, Target, parquet};

/// Decodes the pieces of one file, in any order. Each thread has its own.
pub struct Decoder {
    rows: Rows,
    reader: Reader,
    newline: u8,
}

enum Reader {
    Json(Framing),
    Csv(CsvReader),
    Nginx(NginxReader),
    Syslog(Box<SyslogReader>),
    Regex(PatternReader),
    Parquet,
}

impl Decoder {
    /// `written_at` is when the input was last written, which dates lines that have no year.
    pub fn new(target: &Target, layout: &Layout, written_at: Instant) -> Self {
        let reader = match layout {
            Layout::Json(framing) => Reader::Json(*framing),
            Layout::Csv(csv) => Reader::Csv(CsvReader::new(csv, target)),
            Layout::Nginx(format) => Reader::Nginx(NginxReader::new(format, &target.members)),
            Layout::Syslog => Reader::Syslog(Box::new(SyslogReader::new(target, written_at))),
            Layout::Regex(pattern) => Reader::Regex(PatternReader::new(pattern, &target.members)),
            Layout::Parquet => Reader::Parquet,
        };
        Decoder { rows: Rows::new(target), reader, newline: layout.newline() }
    }

    /// `buffer` is the one that the piece was read into.
    pub fn decode<'a>(&mut self, piece: &'a Piece, buffer: &'a [u8]) -> Result<Decoded<'a>, Error> {
        let rows = &mut self.rows;
        let chunk = match piece {
            Piece::Text(chunk) => chunk,
            Piece::Rows { batch, first_row } => return Ok(parquet::read(batch, *first_row, rows)?),
        };
        let bytes = &buffer[..chunk.length];
        match &mut self.reader {
            Reader::Json(framing) => json::read(bytes, *framing, rows),
            Reader::Csv(reader) => reader.read(bytes, chunk.offset, rows),
            Reader::Nginx(reader) => reader.read(bytes, rows),
            Reader::Syslog(reader) => reader.read(bytes, rows),
            Reader::Regex(reader) => reader.read(bytes, rows),
            Reader::Parquet => return Err(Error::Unreadable("Parquet is not text".into())),
        }
        let origin = Origin::Text { bytes, first_line: chunk.first_line, newline: self.newline };
        Ok(rows.finish(origin)?)
    }
}
