//! Where a body's records are, without reading their fields.

use std::ops::Range;

use penstock_project::{Format, InputOptions};
use penstock_timeline::Zone;
use regex::bytes::RegexBuilder;

use crate::csv::CsvLayout;
use crate::decoded::Span;
use crate::json::Framing;
use crate::layout::{HEAD_BYTES, self_describing};
use crate::{Error, Target};

/// The records of `text` after its first `skipped` bytes. Without a table, all that is not known
/// as JSON or CSV is lines. A CSV header is among them.
pub fn split(
    text: &[u8],
    skipped: usize,
    format: Option<Format>,
    record_start: Option<&str>,
) -> Result<Vec<Range<usize>>, Error> {
    let (head, rest) = (&text[..text.len().min(HEAD_BYTES as usize)], &text[skipped..]);
    let spans = match (format.or_else(|| self_describing(head)), record_start) {
        (Some(Format::Parquet), _) => {
            return Err(Error::Unreadable("Parquet has no records to take apart".into()));
        }
        (_, Some(pattern)) => by_start(rest, pattern, None)?,
        (Some(Format::Json), _) if Framing::detect(head) == Framing::Documents => {
            Framing::documents(rest).collect()
        }
        (Some(Format::Csv), _) => {
            let dialect = CsvLayout::detect(head, &no_table(true))?.dialect;
            let (mut at, mut cells) = (0, Vec::new());
            std::iter::from_fn(|| {
                (at < rest.len()).then(|| dialect.record(rest, &mut at, &mut cells).0)
            })
            .collect()
        }
        _ => lines(rest).collect(),
    };
    let filled =
        spans.into_iter().filter(|it: &Span| !rest[it.bytes()].trim_ascii_start().is_empty());
    Ok(filled.map(|it| skipped + it.start..skipped + it.end).collect())
}

/// Whether it starts like a table with a header.
pub fn looks_like_csv(text: &[u8]) -> bool {
    let head = &text[..text.len().min(HEAD_BYTES as usize)];
    self_describing(head).is_none()
        && CsvLayout::detect(head, &no_table(false))
            .is_ok_and(|it| it.body_offset > 0 && it.is_regular(head))
}

fn no_table(headerless: bool) -> Target {
    let options = InputOptions { headerless, ..InputOptions::default() };
    Target { members: Vec::new(), time: None, options, zone: Zone::UTC }
}

fn lines(text: &[u8]) -> impl Iterator<Item = Span> {
    let mut next = 0;
    let ends = memchr::memchr_iter(b'\n', text).chain([text.len()]);
    ends.map(move |end| Span::line(text, std::mem::replace(&mut next, end + 1), end))
}

/// Records of several lines. Blank lines at the end of one are left out.
pub(crate) fn by_start(text: &[u8], pattern: &str, cut: Option<usize>) -> Result<Vec<Span>, Error> {
    const MAX_PATTERN_BYTES: usize = 1 << 20;
    let start = RegexBuilder::new(pattern).size_limit(MAX_PATTERN_BYTES).build();
    let start = start.map_err(|why| Error::Unreadable(format!("invalid record start: {why}")))?;
    let mut records: Vec<Span> = Vec::new();
    for line in lines(text).filter(|it| !text[it.bytes()].trim_ascii_start().is_empty()) {
        match records.last_mut() {
            Some(record)
                if !start.is_match(&text[line.bytes()])
                    && !cut.is_some_and(|it| (record.start + 1..=line.start).contains(&it)) =>
            {
                record.end = line.end
            }
            _ => records.push(line),
        }
    }
    Ok(records)
}
