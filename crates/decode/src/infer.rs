//! Guesses a table from a sample of a file.

mod logs;
mod shape;

use std::path::Path;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatchReader};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Fields, TimeUnit, TimestampMicrosecondType};
use penstock_project::{ColumnType, Format, InputOptions, Member};
use penstock_timeline::{DAY, Instant, Zone};

use crate::csv::CsvLayout;
use crate::json::{Cursor, Framing};
use crate::text::avro_schema;
use crate::value::time::TimeParser;
use crate::{Chunker, Decoder, Error, Layout, Source, Target, layout, open_text, parquet};
pub(crate) use shape::is_reserved;
use shape::{Object, Shape};

/// Values past this that do not fit the inferred types become visible rejects.
const SAMPLE_BYTES: u64 = 32 << 20;

/// Names that say "this is when it happened", the plainest first.
const TIME_NAMES: [&str; 10] = [
    "ts",
    "timestamp",
    "@timestamp",
    "time",
    "event_time",
    "time_local",
    "time_iso8601",
    "datetime",
    "created_at",
    "date",
];

/// Infers one table from `paths`, which are files of one kind.
pub fn infer(paths: &[&Path], zone: Zone) -> Result<Target, Error> {
    let first = paths.first().ok_or_else(|| Error::Unreadable("there is no file".into()))?;
    let head = layout::head(first)?;
    let mut target =
        Target { members: Vec::new(), time: None, options: InputOptions::default(), zone };
    if let Some(schema) = avro_schema(first)? {
        target.members = schema.members();
    }
    let avro = (!target.members.is_empty()).then_some(Format::Avro);
    let format = match avro.or(Format::from_path(first)).or_else(|| layout::self_describing(&head))
    {
        Some(format) => format,
        None => sniff(&head, &mut target)?,
    };
    target.options.format = Some(format);
    target.members = match format {
        Format::Parquet => members_of(parquet::open(first)?.schema().fields()),
        Format::Avro => std::mem::take(&mut target.members),
        Format::Json | Format::Csv | Format::Debezium => sample(paths, &mut target)?,
        Format::Nginx => logs::nginx_columns(&target.options),
        Format::Syslog => logs::syslog_columns(&head, &target),
        Format::Regex => vec![Member::for_field("line", ColumnType::Text)],
    };
    if target.members.is_empty() {
        return Err(Error::Unreadable(format!("found no {format} records to infer columns from")));
    }
    Ok(target)
}

/// The column most likely to say when an event happened. One that reaches past `horizon`, as an
/// expiry date does, says something else.
pub fn infer_time(path: &Path, target: &Target, horizon: Instant) -> Result<Option<usize>, Error> {
    const PIECES_SAMPLED: usize = 32;
    let rank = |member: &Member| {
        let named = TIME_NAMES.iter().position(|name| member.name.eq_ignore_ascii_case(name));
        let is_date = member.kind == ColumnType::Date;
        (is_date || member.kind == ColumnType::Timestamp)
            .then_some((is_date, named.unwrap_or(usize::MAX)))
    };
    let mut ranked: Vec<_> =
        target.members.iter().enumerate().filter_map(|(at, it)| Some((rank(it)?, at))).collect();
    let layout = Arc::new(Layout::of_file(path, target)?);
    let (mut source, mut buffer) = (Source::open(path, &layout)?, Vec::new());
    let mut decoder = Decoder::new(target, &layout, horizon - DAY);
    let (mut rows, mut doubtful) = (0, vec![0; target.members.len()]);
    for _ in 0..PIECES_SAMPLED {
        let Some(piece) = source.next(&mut buffer)? else { break };
        let decoded = decoder.decode(&piece, &buffer)?;
        rows += decoded.rows();
        for &(_, at) in &ranked {
            let times =
                cast(&decoded.columns[at], &DataType::Timestamp(TimeUnit::Microsecond, None))?;
            let times = times.as_primitive::<TimestampMicrosecondType>().iter();
            doubtful[at] += times.filter(|time| time.is_some_and(|time| time > horizon)).count();
        }
    }
    // A few wild times are a producer's fault, and become visible rejects.
    ranked.retain(|&(_, at)| 1000 * doubtful[at] <= rows);
    Ok(ranked.into_iter().min().map(|(_, at)| at))
}

/// The format of a file whose name gives none. Unknown text is read as whole lines.
fn sniff(head: &[u8], target: &mut Target) -> Result<Format, Error> {
    let is_csv =
        |target: &Target| CsvLayout::detect(head, target).is_ok_and(|csv| csv.is_regular(head));
    Ok(match head.trim_ascii_start() {
        [] => return Err(Error::Unreadable("the file is empty".into())),
        _ if head.contains(&0) => {
            return Err(Error::Unreadable("it is neither text nor Parquet".into()));
        }
        _ if logs::is_syslog(head, target) => Format::Syslog,
        _ if logs::find_log_format(head, target) => Format::Nginx,
        _ if is_csv(target) => Format::Csv,
        _ => {
            target.options.pattern = regex::Regex::new("(?P<line>.*)").ok();
            Format::Regex
        }
    })
}

fn sample(paths: &[&Path], target: &mut Target) -> Result<Vec<Member>, Error> {
    let (mut row, mut buffer) = (Object::default(), Vec::new());
    let mut times = TimeParser::new(target.zone, &target.options);
    let share = (SAMPLE_BYTES / paths.len() as u64).max(1);
    for path in paths.iter().take(1000) {
        let layout = Arc::new(Layout::of_file(path, target)?);
        let mut chunker = Chunker::new(open_text(path)?, layout.clone(), 0, 0);
        while let Some(chunk) = chunker.next(&mut buffer)?.filter(|chunk| chunk.offset < share) {
            let bytes = &buffer[..chunk.length];
            match &*layout {
                Layout::Csv(csv) => sample_csv(bytes, chunk.offset, csv, &mut row, &mut times),
                Layout::Json(framing) => sample_json(bytes, *framing, &mut row, &mut times),
                _ => {}
            }
        }
        if let Layout::Csv(csv) = &*layout {
            target.options.headerless = csv.header_line.is_empty();
            target.options.decimal_comma =
                csv.dialect.delimiter != b',' && row.has_decimal_commas();
        }
    }
    Ok(row.members(target.options.decimal_comma))
}

fn sample_json(bytes: &[u8], framing: Framing, row: &mut Object, times: &mut TimeParser) {
    let mut cursor = Cursor::new(bytes, framing);
    while framing.next_record(&mut cursor) {
        let start = cursor.at;
        let outcome = cursor.skip_value().map(drop);
        let (span, outcome) = framing.end_record(&mut cursor, start, outcome);
        let record = &bytes[span.bytes()];
        if outcome.is_ok() && record.starts_with(b"{") && str::from_utf8(record).is_ok() {
            // The record is known to be valid, so this cannot fail.
            let _ = row.see_json(&mut Cursor::new(record, framing), times);
        }
    }
}

fn sample_csv(
    bytes: &[u8],
    offset: u64,
    csv: &CsvLayout,
    row: &mut Object,
    times: &mut TimeParser,
) {
    let names: Vec<String> = csv.names.iter().map(|name| snake_case(name)).collect();
    for (_, name) in names.iter().enumerate().filter(|(at, _)| csv.is_named(*at)) {
        row.field(name);
    }
    let (mut at, mut cells) = (csv.body_start(offset), Vec::new());
    while at < bytes.len() {
        let (span, outcome) = csv.dialect.record(bytes, &mut at, &mut cells);
        let is_row = outcome.and_then(|()| csv.check_width(bytes, &cells)).is_ok()
            && bytes[span.bytes()] != csv.header_line
            && !cells.iter().all(|cell| cell.is_blank(bytes));
        for (cell, name) in cells.iter().zip(&names).filter(|_| is_row) {
            if cell.quoted || !cell.is_blank(bytes) {
                Shape::see_cell(row.field(name), &cell.text(bytes), cell.quoted, times);
            }
        }
    }
}

/// `First Name` becomes a name that needs no quotes, which CSV headers still match.
fn snake_case(name: &str) -> String {
    let snake = name.replace([' ', '-'], "_");
    if penstock_project::quote(&snake) == snake { snake } else { name.into() }
}

fn members_of(fields: &Fields) -> Vec<Member> {
    let members = fields.iter().map(|it| Member::for_field(it.name(), column_type(it.data_type())));
    members.filter(|member| !shape::is_reserved(&member.name)).collect()
}

fn column_type(data_type: &DataType) -> ColumnType {
    use DataType::*;
    match data_type {
        Boolean => ColumnType::Boolean,
        Int8 | Int16 | Int32 | UInt8 | UInt16 => ColumnType::Int,
        Int64 | UInt32 => ColumnType::BigInt,
        UInt64 => ColumnType::Decimal { precision: 20, scale: 0 },
        Float16 | Float32 => ColumnType::Real,
        Float64 => ColumnType::Double,
        &Decimal128(precision, scale @ 0..) => {
            ColumnType::Decimal { precision, scale: scale as u8 }
        }
        Binary => ColumnType::Binary,
        Date32 | Date64 => ColumnType::Date,
        Timestamp(..) => ColumnType::Timestamp,
        List(element) => ColumnType::Array(Box::new(column_type(element.data_type()))),
        Struct(fields) => ColumnType::Struct(members_of(fields)),
        Map(..) => ColumnType::Json,
        _ => ColumnType::Text,
    }
}
