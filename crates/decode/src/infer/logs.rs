//! Recognises log formats, and gives their columns.

use penstock_project::{ColumnType, InputOptions, LogFormat, Member};

use crate::nginx::REQUEST_PARTS;
use crate::syslog::{FIELDS, Line, SyslogReader};
use crate::{Chunk, Decoder, Layout, Piece, Target};

fn syslog_lines<'a>(head: &'a [u8], target: &Target) -> Vec<Option<Line<'a>>> {
    let mut reader = SyslogReader::new(target, 0);
    let lines = head.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    lines.filter(|line| !line.is_empty()).map(|line| reader.parse(line)).collect()
}

pub(super) fn is_syslog(head: &[u8], target: &Target) -> bool {
    let lines = syslog_lines(head, target);
    let is_tagged = |line: &&Line| !line.app.is_empty() || line.priority.is_some();
    2 * lines.iter().flatten().filter(is_tagged).count() > lines.len()
}

pub(super) fn syslog_columns(head: &[u8], target: &Target) -> Vec<Member> {
    use ColumnType::{BigInt, Int, Text, Timestamp};
    let lines: Vec<Line> = syslog_lines(head, target).into_iter().flatten().collect();
    let numeric_pids = lines.iter().all(|line| line.pid.iter().all(u8::is_ascii_digit));
    let mut kinds = vec![Timestamp, Text, Text, if numeric_pids { BigInt } else { Text }, Text];
    if lines.iter().any(|line| line.priority.is_some()) {
        kinds.extend([Int, Int]);
    }
    if lines.iter().any(|line| !line.msgid.is_empty() || !line.structured_data.is_empty()) {
        kinds.extend([Text, Text]);
    }
    FIELDS.iter().zip(kinds).map(|(names, kind)| Member::for_field(names[0], kind)).collect()
}

/// Says whether most lines are in a usual access log format, and puts that format in `target`.
pub(super) fn find_log_format(head: &[u8], target: &mut Target) -> bool {
    let combined = LogFormat::combined().text;
    let others = [
        LogFormat::COMMON.to_owned(),
        format!(r#"{combined} "$http_x_forwarded_for""#),
        format!("$host:$server_port {combined}"),
    ];
    let candidates = [None].into_iter().chain(others.iter().map(|it| LogFormat::parse(it).ok()));
    let lines =
        head.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty()).count();
    let piece =
        Piece::Text(Chunk { length: head.len(), offset: 0, first_line: 1, unfinished: true });
    let score = |log_format: Option<LogFormat>| {
        let layout = Layout::Nginx(log_format.clone().unwrap_or_else(LogFormat::combined));
        let options = InputOptions { log_format, ..InputOptions::default() };
        let trial = Target { members: nginx_columns(&options), options, ..target.clone() };
        let decoded = Decoder::new(&trial, &layout, 0).decode(&piece, head);
        // A format that reads only by stuffing the rest of the line into one field leaves extras.
        let clean = decoded.map_or(0, |it| 2 * it.rows() - (it.rows() - it.extra.null_count()));
        (clean, trial.options)
    };
    let best = candidates.map(score).min_by_key(|(clean, _)| std::cmp::Reverse(*clean));
    best.filter(|(clean, _)| *clean > lines).map(|(_, options)| target.options = options).is_some()
}

pub(super) fn nginx_columns(options: &InputOptions) -> Vec<Member> {
    let format = options.log_format.clone().unwrap_or_else(LogFormat::combined);
    let names = format.parts.iter().flat_map(|part| match part.variable.as_str() {
        "ident" => vec![],
        "request" => REQUEST_PARTS.into(),
        name => vec![name],
    });
    let kind = |name| match name {
        "time_local" => ColumnType::Timestamp,
        "status" | "server_port" => ColumnType::Int,
        "body_bytes_sent" => ColumnType::BigInt,
        _ => ColumnType::Text,
    };
    names.map(|name| Member::for_field(name, kind(name))).collect()
}
