use std::io::Read;
use std::path::Path;

use penstock_project::{Format, LogFormat};
use regex::Regex;

use crate::csv::CsvLayout;
use crate::json::Framing;
use crate::text::avro_schema;
use crate::{Error, Target, open_text};

/// How much of a file's start is examined to learn its layout.
pub(crate) const HEAD_BYTES: u64 = 256 << 10;

/// A format, and all that the start of one file says about how it is written.
#[derive(Debug)]
pub enum Layout {
    Json(Framing),
    Csv(CsvLayout),
    Nginx(LogFormat),
    Syslog,
    Regex(Regex),
    Parquet,
}

impl Layout {
    /// The table's format decides, then the file's extension, then its first bytes.
    pub fn of_file(path: &Path, target: &Target) -> Result<Self, Error> {
        let labelled = match (avro_schema(path)?, Format::from_path(path)) {
            (Some(_), _) => Some(Format::Avro),
            (None, named) if target.options.format.or(named) == Some(Format::Avro) => {
                return Err(not_avro());
            }
            (None, named) => named,
        };
        Self::of_head(&head(path)?, labelled, target)
    }

    pub fn json_lines() -> Self {
        Layout::Json(Framing::Lines)
    }

    /// `labelled` is the format that the content's name or media type gives.
    pub(crate) fn of_head(
        head: &[u8],
        labelled: Option<Format>,
        target: &Target,
    ) -> Result<Self, Error> {
        let options = &target.options;
        let format =
            options.format.or(labelled).or_else(|| self_describing(head)).unwrap_or(Format::Csv);
        if format.is_log() && ends_lines_with_returns(head) {
            return Err(Error::Unreadable(
                "its lines end in carriage returns; convert them to newlines".into(),
            ));
        }
        let no_pattern = || Error::Unreadable("the regex format needs a `pattern`".into());
        Ok(match format {
            Format::Json | Format::Debezium => Layout::Json(Framing::detect(head)),
            Format::Csv => Layout::Csv(CsvLayout::detect(head, target)?),
            Format::Nginx => {
                Layout::Nginx(options.log_format.clone().unwrap_or_else(LogFormat::combined))
            }
            Format::Syslog => Layout::Syslog,
            Format::Regex => Layout::Regex(options.pattern.clone().ok_or_else(no_pattern)?),
            Format::Parquet => Layout::Parquet,
            Format::Avro => Layout::json_lines(),
        })
    }

    /// How many bytes of the text come before its records.
    pub fn header_bytes(&self) -> usize {
        match self {
            Layout::Csv(csv) => csv.body_offset as usize,
            _ => 0,
        }
    }

    pub(crate) fn newline(&self) -> u8 {
        match self {
            Layout::Csv(csv) => csv.dialect.newline,
            _ => b'\n',
        }
    }

    /// The length of the finished records that `bytes`, found at `offset`, starts with.
    pub(crate) fn whole_records(&self, bytes: &[u8], offset: u64) -> usize {
        match self {
            Layout::Json(Framing::Documents) => Framing::whole_documents(bytes),
            Layout::Csv(csv) => csv.whole_records(bytes, offset),
            _ => memchr::memrchr(b'\n', bytes).map_or(0, |at| at + 1),
        }
    }
}

pub(crate) fn not_avro() -> Error {
    Error::Unreadable("it is not an Avro container file, which starts with `Obj`".into())
}

pub(crate) fn head(path: &Path) -> Result<Vec<u8>, Error> {
    let mut head = Vec::new();
    open_text(path)?.take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok(head)
}

pub(crate) fn ends_lines_with_returns(head: &[u8]) -> bool {
    !head.contains(&b'\n') && head.trim_ascii_end().contains(&b'\r')
}

/// The format that a file's first bytes prove it to have.
pub(crate) fn self_describing(head: &[u8]) -> Option<Format> {
    match head.trim_ascii_start() {
        [b'P', b'A', b'R', b'1', ..] => Some(Format::Parquet),
        [b'{', ..] => Some(Format::Json),
        [b'[', ..] if Framing::detect(head) == Framing::Documents => Some(Format::Json),
        _ => None,
    }
}
