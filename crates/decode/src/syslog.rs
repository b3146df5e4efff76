//! Syslog lines: RFC 3164, RFC 5424, and rsyslog's file format with an ISO 8601 time.

use chrono::{DateTime, Datelike, NaiveDate};
use penstock_project::{ColumnType, Member};
use penstock_timeline::{DAY, Instant};

use crate::Target;
use crate::column::Values;
use crate::fault::{Fault, Outcome};
use crate::rows::{Rows, Slot, each_line};
use crate::value::number;
use crate::value::time::{Reading, TimeParser, month_number, time_of_day};

/// Each field's name, then the other names that its column may have.
pub(crate) const FIELDS: [&[&str]; 9] = [
    &["ts", "timestamp", "time"],
    &["host", "hostname"],
    &["app", "app_name", "appname", "program", "tag"],
    &["pid", "procid"],
    &["message", "msg"],
    &["facility"],
    &["severity"],
    &["msgid"],
    &["structured_data"],
];

/// A line's fields, in the order of [`FIELDS`] after the time. An empty one is missing.
#[derive(Default)]
pub(crate) struct Line<'a> {
    time: Option<Instant>,
    pub host: &'a [u8],
    pub app: &'a [u8],
    pub pid: &'a [u8],
    pub message: &'a [u8],
    pub priority: Option<i64>,
    pub msgid: &'a [u8],
    pub structured_data: &'a [u8],
}

pub(crate) struct SyslogReader {
    slots: [Slot; 9],
    times: TimeParser,
    year: Option<i32>,
    /// No line is later than this: the input's last write, and a day for clocks that disagree.
    latest: Instant,
    latest_year: i32,
}

impl SyslogReader {
    pub fn new(target: &Target, written_at: Instant) -> Self {
        let mut slots = FIELDS.map(|names| {
            Slot::new(names[0], names.iter().find_map(|name| Member::find(&target.members, name)))
        });
        slots[0].column = slots[0].column.or(target.time);
        let latest = written_at.saturating_add(DAY);
        let latest_year = DateTime::from_timestamp_micros(target.zone.local(latest));
        SyslogReader {
            slots,
            times: TimeParser::new(target.zone, &target.options),
            year: target.options.year,
            latest,
            latest_year: latest_year.unwrap_or_default().year(),
        }
    }

    pub fn read(&mut self, chunk: &[u8], rows: &mut Rows) {
        each_line(chunk, rows, |rows, span| {
            let line = self.parse(&chunk[span.bytes()]).ok_or_else(|| {
                Fault::record(
                    "not a syslog line: expected a time such as `Mar  1 12:00:00`, then a host",
                )
            })?;
            self.put(&line, rows)
        });
    }

    fn put(&self, line: &Line, rows: &mut Rows) -> Outcome {
        let [time_slot, other_slots @ ..] = &self.slots;
        if let Some(time) = line.time {
            let row = rows.row();
            match time_slot.column.map(|at| &mut rows.record.columns[at]) {
                Some(column) if column.kind == ColumnType::Timestamp => {
                    column.start(row);
                    if let Values::Timestamp(values, _) = &mut column.values {
                        values.push(time);
                    }
                }
                _ => {
                    let time = DateTime::from_timestamp_micros(time).unwrap_or_default();
                    rows.put(time_slot, time.to_rfc3339().as_bytes())?;
                }
            }
        }
        let [facility, severity] = match line.priority {
            Some(priority) => [priority / 8, priority % 8].map(|part| part.to_string()),
            None => Default::default(),
        };
        let texts = [
            line.host,
            line.app,
            line.pid,
            line.message,
            facility.as_bytes(),
            severity.as_bytes(),
            line.msgid,
            line.structured_data,
        ];
        let mut present = other_slots.iter().zip(texts).filter(|(_, text)| !text.is_empty());
        present.try_for_each(|(slot, text)| rows.put(slot, text))
    }

    pub fn parse<'a>(&mut self, mut text: &'a [u8]) -> Option<Line<'a>> {
        let mut line = Line::default();
        if let Some(rest) = text.strip_prefix(b"<") {
            let (priority, length) =
                number::integer_prefix(rest).filter(|it| (0..192).contains(&it.0))?;
            line.priority = Some(priority);
            text = rest[length..].strip_prefix(b">")?;
            if let Some(rest) = text.strip_prefix(b"1 ") {
                return self.parse_rfc_5424(line, rest);
            }
        }
        line.time = Some(match text.first()? {
            b'0'..=b'9' => self.iso_time(word(&mut text))?,
            _ => self.yearless_time(&mut text)?,
        });
        // A line sent straight to the local socket has its tag where the host would be.
        let mut after_host = text;
        let host = Some(word(&mut after_host)).filter(|host| !host.is_empty())?;
        if !host.ends_with(b":") {
            (line.host, text) = (host, after_host);
        }
        line.message = text;
        if let Some(tag) = word(&mut text).strip_suffix(b":") {
            let bracket =
                tag.iter().rposition(|&byte| byte == b'[').filter(|_| tag.ends_with(b"]"));
            (line.app, line.pid) = match bracket {
                Some(at) => (&tag[..at], &tag[at + 1..tag.len() - 1]),
                None => (tag, &[][..]),
            };
            line.message = text;
        }
        Some(line)
    }

    fn parse_rfc_5424<'a>(&mut self, mut line: Line<'a>, mut text: &'a [u8]) -> Option<Line<'a>> {
        let time;
        [time, line.host, line.app, line.pid, line.msgid] =
            [(); 5].map(|()| Some(word(&mut text)).filter(|it| *it != b"-").unwrap_or_default());
        if !time.is_empty() {
            line.time = Some(self.iso_time(time)?);
        }
        (line.structured_data, text) = match text.strip_prefix(b"-") {
            Some(rest) => (&[][..], rest),
            None => text.split_at(structured_data_length(text)?),
        };
        let message = text.strip_prefix(b" ").unwrap_or(text);
        line.message = message.strip_prefix(b"\xef\xbb\xbf").unwrap_or(message);
        Some(line)
    }

    fn iso_time(&mut self, text: &[u8]) -> Option<Instant> {
        let reading = self.times.iso(text).filter(|_| text.contains(&b'T'))?;
        Some(self.times.resolve(reading))
    }

    /// `Mar  1 12:00:00`, in the last year that does not put it in the future.
    fn yearless_time(&mut self, text: &mut &[u8]) -> Option<Instant> {
        let month = month_number(word(text))?;
        *text = text.trim_ascii_start();
        let day = u32::try_from(number::integer(word(text)).ok()?).ok()?;
        let (time, _) = time_of_day(word(text)).filter(|(_, rest)| rest.is_empty())?;
        let mut in_year = |year| {
            let date = NaiveDate::from_ymd_opt(year, month, day)?;
            let local = i64::from(date.to_epoch_days()) * DAY + time;
            Some(self.times.resolve(Reading { local, offset: None }))
        };
        // February 29 can lie eight years back.
        let years = (self.latest_year - 8..=self.latest_year).rev();
        match self.year {
            Some(year) => in_year(year),
            None => years.filter_map(in_year).find(|&instant| instant <= self.latest),
        }
    }
}

/// Takes the text up to the next space, and that space.
fn word<'a>(text: &mut &'a [u8]) -> &'a [u8] {
    let (word, rest) = text.split_at(crate::search::any_of(text, 0, *b" "));
    *text = rest.get(1..).unwrap_or_default();
    word
}

/// The length of `[id key="value"][id …]`.
fn structured_data_length(text: &[u8]) -> Option<usize> {
    let (mut at, mut in_value) = (0, false);
    text.starts_with(b"[").then_some(())?;
    loop {
        match text.get(at)? {
            b'\\' => at += 1,
            b'"' => in_value = !in_value,
            b']' if !in_value && text.get(at + 1) != Some(&b'[') => return Some(at + 1),
            _ => {}
        }
        at += 1;
    }
}
