//! Bytes to Arrow batches, rejects and row origins, for every input format.
//!
//! A [`Chunker`] cuts a file at record boundaries, which is cheap and sequential. Any number of
//! [`Decoder`]s then turn the chunks into columns, directed by the table's schema.

mod avro;
mod body;
mod chunks;
mod column;
mod csv;
mod debezium;
mod decoded;
mod decoder;
mod fault;
mod infer;
mod json;
mod layout;
mod nginx;
mod operation;
mod parquet;
mod pattern;
mod records;
mod rows;
mod search;
mod source;
mod split;
mod syslog;
mod text;
mod value;

use penstock_project::{Column, ColumnType, Format, InputOptions, Member, Table, hidden};
use penstock_timeline::{Instant, Zone};

pub use avro::{AvroSchema, HEX_MARK};
pub use body::{Body, Content, MAX_CONTENT_BYTES};
pub use chunks::{Chunk, Chunker};
pub use csv::column_for;
pub use debezium::LogPosition;
pub use decoded::{Decoded, Reject};
pub use decoder::Decoder;
pub use infer::{infer, infer_time};
pub use layout::Layout;
pub use operation::Operation;
pub use records::Records;
pub use source::{Piece, Source};
pub use split::{looks_like_csv, split};
pub use text::{Compression, open_text};
pub use value::spell::rounded;
pub use value::time::TimeParser;

/// The longest record. A longer one fails its file, as it is no line-based input at all.
pub const MAX_RECORD_BYTES: usize = 64 << 20;

/// A time as a user gives it in an option or an argument.
pub fn parse_time(text: &str, zone: Zone) -> Result<Instant, String> {
    let time = TimeParser::new(zone, &InputOptions::default()).instant(text.as_bytes());
    time.map_err(|_| format!("`{text}` is not a time such as 2024-03-01 or 2024-03-01T12:00:00Z"))
}

/// What input is decoded into.
#[derive(Clone, Debug)]
pub struct Target {
    pub members: Vec<Member>,
    /// The position in `members` of the time column.
    pub time: Option<usize>,
    pub options: InputOptions,
    pub zone: Zone,
}

impl Target {
    /// The columns of `table` that come from input: all but the generated ones.
    pub fn of(table: &Table, zone: Zone) -> Self {
        Self::of_columns(table, zone, |_| true)
    }

    /// The same without the columns that a message's metadata fills.
    pub fn of_message(table: &Table, zone: Zone) -> Self {
        Self::of_columns(table, zone, |column| column.metadata.is_none())
    }

    /// For CSV messages that come without a header. Their neighbours must not decide how they are read.
    pub fn make_positional(&mut self) {
        if self.options.format == Some(Format::Csv) {
            self.members.pop_if(|it| it.name == hidden::OPERATION);
        }
        self.options.headerless = true;
        self.options.delimiter.get_or_insert(b',');
    }

    /// For a keyed table's deletes, where its other input is not JSON.
    pub fn make_json(&mut self) {
        self.options.format = Some(Format::Json);
        self.members.pop_if(|it| it.name == hidden::OPERATION);
        self.members.push(Member::for_field(hidden::OPERATION, ColumnType::Text));
    }

    /// What a keyed table's input says of each change. They follow the table's own columns.
    fn change_members(table: &Table) -> impl Iterator<Item = Member> {
        let has_names = !table.input.headerless && !table.input.format.is_some_and(Format::is_log);
        let members = [
            (table.is_feed() || table.is_keyed() && has_names, hidden::OPERATION, ColumnType::Text),
            (table.is_feed(), hidden::CHANGED_AT, ColumnType::BigInt),
            (table.is_debezium(), hidden::POSITION, ColumnType::Text),
        ];
        members.into_iter().filter(|it| it.0).map(|(_, name, kind)| Member::for_field(name, kind))
    }

    fn of_columns(table: &Table, zone: Zone, is_wanted: fn(&Column) -> bool) -> Self {
        let read = table.columns.iter().filter(|it| it.generated.is_none() && is_wanted(it));
        let mut members: Vec<Member> = read.map(|column| column.member.clone()).collect();
        members.extend(Self::change_members(table));
        let time = members.iter().position(|it| Some(it.name.as_str()) == table.time_column());
        Target { members, time, options: table.input.clone(), zone }
    }
}

/// A fault of a whole file, as opposed to one record's.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("not a readable Parquet file: {0}")]
    Parquet(#[from] ::parquet::errors::ParquetError),
    #[error(transparent)]
    Arrow(#[from] arrow::error::ArrowError),
    #[error("the record at line {line} is longer than the limit of {} MiB", MAX_RECORD_BYTES >> 20)]
    RecordTooLong { line: u64 },
    #[error("decompressed, it is larger than the limit of {} MiB", MAX_CONTENT_BYTES >> 20)]
    TooLarge,
    #[error("{0}")]
    Unreadable(String),
}
