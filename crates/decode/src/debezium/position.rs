//! Where and when a change was made. As text, a position is `PLACE KIND SERVER NAME`, and places in
//! one log compare as text.

use std::io::Write;

use penstock_project::hidden;

use super::{cursor_at, each_field, value};
use crate::fault::Outcome;
use crate::value::number;

const SNAPSHOT: &str = "snapshot";
/// In PostgreSQL, a change's place can be before that of a snapshot which lacks it. This kind is
/// followed by the place of the last commit before it, if that is known.
const AFTER: &str = "after:";
const ANY_SERVER: &str = "0";

/// From an event's `source`.
#[derive(Default)]
pub struct LogPosition<'a> {
    name: &'a [u8],
    server: i64,
    millis: Option<i64>,
    micros: Option<i64>,
    lsn: Option<i64>,
    last_commit: Option<i64>,
    file: Option<i64>,
    offset: Option<i64>,
    row: i64,
}

impl<'a> LogPosition<'a> {
    pub(super) fn read(source: &'a [u8]) -> Outcome<Self> {
        let mut position = LogPosition::default();
        each_field(&mut cursor_at(source), |name, cursor| {
            let Some(value) = value(cursor)? else { return Ok(()) };
            let number = || number::integer(value).ok().filter(|it| *it >= 0);
            let text =
                value.strip_prefix(b"\"").and_then(|it| it.strip_suffix(b"\"")).unwrap_or_default();
            match &*name {
                b"name" => position.name = text,
                b"server_id" => position.server = number().unwrap_or(0),
                b"ts_ms" => position.millis = number(),
                b"ts_us" => position.micros = number(),
                b"lsn" => position.lsn = number(),
                b"sequence" => {
                    let first = text.strip_prefix(br#"[\""#).map(|it| number::digits(it).0);
                    position.last_commit = first.and_then(|it| number::integer(it).ok());
                }
                b"file" => {
                    position.file =
                        text.rsplit(|it| *it == b'.').next().and_then(|it| number::integer(it).ok())
                }
                b"pos" => position.offset = number().filter(|it| *it > 0),
                b"row" => position.row = number().unwrap_or(0),
                _ => {}
            }
            Ok(())
        })?;
        Ok(position)
    }

    /// The last two fields of a flat record.
    pub(super) fn write_fields(&self, is_snapshot: bool, out: &mut Vec<u8>) {
        let time =
            self.micros.or(self.millis.and_then(|it| it.checked_mul(1000))).filter(|it| *it > 0);
        let _ = write!(
            out,
            r#""{}":{},"{}":"#,
            hidden::CHANGED_AT,
            serde_json::json!(time),
            hidden::POSITION
        );
        let _ = match (self.lsn, self.file.zip(self.offset)) {
            (Some(lsn), _) => write!(out, r#""{lsn:019}"#),
            (None, Some((file, offset))) => write!(out, r#""{file:010}.{offset:012}"#),
            (None, None) => return out.extend_from_slice(b"null"),
        };
        let _ = match (self.lsn, self.last_commit) {
            _ if is_snapshot => write!(out, " {SNAPSHOT}"),
            (Some(_), Some(commit)) => write!(out, " {AFTER}{commit:019}"),
            (Some(_), None) => write!(out, " {AFTER}"),
            // It is no part of the place: in a compressed transaction, each statement counts anew.
            (None, _) => write!(out, " row:{:07}", self.row),
        };
        let _ = write!(out, " {} ", self.server);
        out.extend_from_slice(self.name);
        out.push(b'"');
    }

    /// Never so for positions in different logs.
    pub fn is_before(own: &str, other: &str) -> bool {
        if own >= other {
            return false;
        }
        let [[place, kind, server, name], [other_place, other_kind, other_server, other_name]] =
            [own, other].map(|it| {
                let mut parts = it.splitn(4, ' ');
                [(); 4].map(|()| parts.next().unwrap_or_default())
            });
        let is_same_log = name == other_name
            && place.len() == other_place.len()
            && (server == other_server || server == ANY_SERVER || other_server == ANY_SERVER);
        let commit = kind.strip_prefix(AFTER).filter(|_| other_kind == SNAPSHOT);
        is_same_log
            && place < other_place
            && commit.is_none_or(|it| !it.is_empty() && it < other_place)
    }
}
