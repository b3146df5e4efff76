use std::fmt;
use std::path::Path;

use penstock_wire::MediaType;
use regex::Regex;

/// How a table's input is read.
#[derive(Clone, Debug, Default)]
pub struct InputOptions {
    /// Without it, each file's extension decides.
    pub format: Option<Format>,
    pub log_format: Option<LogFormat>,
    pub pattern: Option<Regex>,
    pub delimiter: Option<u8>,
    /// CSV without a header row: cells match columns by position.
    pub headerless: bool,
    pub decimal_comma: bool,
    pub epoch: Option<EpochUnit>,
    pub time_format: Option<String>,
    pub year: Option<i32>,
    pub keep_raw: bool,
    /// For Debezium without schemas: whether a decimal in quotes is digits, or else base64.
    pub decimals_are_digits: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Json,
    Csv,
    Parquet,
    Nginx,
    Syslog,
    Regex,
    Avro,
    Debezium,
}

impl Format {
    pub const NAMES: [(&str, Format); 8] = [
        ("json", Format::Json),
        ("csv", Format::Csv),
        ("parquet", Format::Parquet),
        ("nginx", Format::Nginx),
        ("syslog", Format::Syslog),
        ("regex", Format::Regex),
        ("avro", Format::Avro),
        ("debezium", Format::Debezium),
    ];

    /// The format that a file's name gives, looking past endings such as `.1.gz`.
    pub fn from_path(path: &Path) -> Option<Format> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let (_, endings) = name.split_once('.')?;
        endings.rsplit(['.', '-']).find_map(|ending| match ending {
            "json" | "jsonl" | "ndjson" => Some(Format::Json),
            "csv" | "tsv" | "psv" => Some(Format::Csv),
            "parquet" | "pq" => Some(Format::Parquet),
            "avro" => Some(Format::Avro),
            _ => None,
        })
    }

    /// Log files are only ever appended to, so other content at a known path is more events.
    pub fn is_log(self) -> bool {
        matches!(self, Format::Nginx | Format::Syslog | Format::Regex)
    }
}

impl From<MediaType> for Format {
    fn from(media_type: MediaType) -> Self {
        match media_type {
            MediaType::Json => Format::Json,
            MediaType::Csv => Format::Csv,
            MediaType::Parquet => Format::Parquet,
            MediaType::Avro => Format::Avro,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EpochUnit {
    Seconds,
    Milliseconds,
    Microseconds,
    Nanoseconds,
}

impl EpochUnit {
    pub const NAMES: [(&str, EpochUnit); 4] = [
        ("s", EpochUnit::Seconds),
        ("ms", EpochUnit::Milliseconds),
        ("us", EpochUnit::Microseconds),
        ("ns", EpochUnit::Nanoseconds),
    ];
}

/// What to do when a loaded path holds other content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnChange {
    Append,
    Replace,
}

/// How many of a file's records may be rejected before its load fails.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MaxRejected {
    Percent(f64),
    Records(u64),
}

impl Default for MaxRejected {
    fn default() -> Self {
        MaxRejected::Percent(50.0)
    }
}

impl MaxRejected {
    pub fn parse(text: &str) -> Option<Self> {
        match text.strip_suffix('%') {
            Some(number) => {
                let percent = number.trim().parse().ok()?;
                (0.0..=100.0).contains(&percent).then_some(MaxRejected::Percent(percent))
            }
            None => text.parse().ok().map(MaxRejected::Records),
        }
    }

    pub fn is_exceeded(self, rejected: u64, records: u64) -> bool {
        match self {
            MaxRejected::Percent(percent) => rejected as f64 * 100.0 > records as f64 * percent,
            MaxRejected::Records(most) => rejected > most,
        }
    }
}

impl fmt::Display for MaxRejected {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            MaxRejected::Percent(percent) => write!(out, "{percent}%"),
            MaxRejected::Records(most) => write!(out, "{most}"),
        }
    }
}

/// An nginx `log_format`: text, then variables that each end where their following text begins.
#[derive(Clone, Debug)]
pub struct LogFormat {
    pub text: String,
    pub prefix: String,
    pub parts: Vec<LogPart>,
}

#[derive(Clone, Debug)]
pub struct LogPart {
    pub variable: String,
    pub followed_by: String,
}

impl LogFormat {
    pub const COMMON: &str =
        r#"$remote_addr $ident $remote_user [$time_local] "$request" $status $body_bytes_sent"#;

    /// The default of nginx, which is also Apache's combined log.
    pub fn combined() -> Self {
        let text = format!(r#"{} "$http_referer" "$http_user_agent""#, Self::COMMON);
        Self::parse(&text).expect("a valid format")
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let mut pieces = text.split('$');
        let prefix = pieces.next().unwrap_or_default().to_owned();
        let is_name = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
        let mut parts: Vec<LogPart> = Vec::new();
        for piece in pieces {
            let (variable, followed_by) = match piece.strip_prefix('{') {
                Some(braced) => braced.split_once('}').ok_or("`${` has no closing `}`")?,
                None => piece.split_at(piece.find(|it| !is_name(it)).unwrap_or(piece.len())),
            };
            if variable.is_empty() {
                return Err("a `$` is not followed by a variable's name".into());
            }
            if let Some(previous) = parts.last().filter(|part| part.followed_by.is_empty()) {
                return Err(format!("nothing separates ${} from ${variable}", previous.variable));
            }
            parts.push(LogPart { variable: variable.into(), followed_by: followed_by.into() });
        }
        if parts.is_empty() {
            return Err("it has no variables, such as $remote_addr".into());
        }
        Ok(LogFormat { text: text.into(), prefix, parts })
    }
}
