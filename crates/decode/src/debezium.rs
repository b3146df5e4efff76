//! Debezium's change events. Each is rewritten as one flat JSON record, with plain values and with
//! `_op`, `_changed_at` and `_position`, and read as that.

mod convert;
mod logical;
mod placeholder;
mod position;

use std::borrow::Cow;
use std::io::Write;

use penstock_project::{InputOptions, Member, hidden};

pub use position::LogPosition;

use crate::fault::{Fault, Outcome, excerpt};
use crate::json::{self, Cursor, Framing};
use crate::rows::{Rows, Utf8Check};
use crate::{Operation, Target};
use convert::Converter;
use logical::Logical;

pub(crate) struct DebeziumReader {
    members: Vec<Member>,
    options: InputOptions,
    /// The last event's schema as it was written, and what it says of a row.
    schema: (Vec<u8>, Logical),
    flat: Vec<u8>,
}

/// The parts of an event, as JSON. One that is null is `None`.
#[derive(Default)]
struct Event<'a> {
    has_schema: bool,
    is_tombstone: bool,
    before: Option<&'a [u8]>,
    after: Option<&'a [u8]>,
    source: Option<&'a [u8]>,
    operation: Option<&'a [u8]>,
    /// Of its message.
    key: Option<&'a [u8]>,
}

fn cursor_at(json: &[u8]) -> Cursor<'_> {
    Cursor::new(json, Framing::Documents)
}

/// Hands `read` the name of each field of the object at the cursor, and the cursor at its value.
fn each_field<'a>(
    cursor: &mut Cursor<'a>,
    mut read: impl FnMut(Cow<'a, [u8]>, &mut Cursor<'a>) -> Outcome,
) -> Outcome {
    if cursor.peek() != b'{' {
        return Err(Fault::record("not a JSON object"));
    }
    let mut more = cursor.open(b'}');
    while more {
        let name = cursor.key()?;
        cursor.skip_space();
        read(name, cursor)?;
        more = cursor.separator(b'}')?;
    }
    Ok(())
}

/// Checks the value at the cursor, and gives it unless it is null.
fn value<'a>(cursor: &mut Cursor<'a>) -> Outcome<Option<&'a [u8]>> {
    Ok(Some(cursor.skip_value()?).filter(|it| it != b"null"))
}

impl DebeziumReader {
    pub fn new(target: &Target) -> Self {
        let (members, options) = (target.members.clone(), target.options.clone());
        DebeziumReader {
            members,
            options,
            schema: (Vec::new(), Logical::Unknown),
            flat: Vec::new(),
        }
    }

    pub fn read(&mut self, chunk: &[u8], framing: Framing, rows: &mut Rows) {
        let (utf8, mut cursor) = (Utf8Check::new(chunk), Cursor::new(chunk, framing));
        while framing.next_record(&mut cursor) {
            let (start, row, mut event) = (cursor.at, rows.row(), Event::default());
            let outcome = self.take_apart(&mut cursor, &mut event, true);
            let (span, outcome) = framing.end_record(&mut cursor, start, outcome);
            match utf8.record(span).and(outcome).and_then(|()| self.flatten(&event)) {
                Ok(false) => {}
                outcome => {
                    let read = |_| {
                        json::read_object(
                            &mut cursor_at(&self.flat),
                            &mut rows.record,
                            row,
                            &mut rows.extra,
                        )
                    };
                    let outcome = outcome.and_then(read);
                    rows.end(span, outcome);
                }
            }
        }
    }

    fn take_apart<'a>(
        &mut self,
        cursor: &mut Cursor<'a>,
        event: &mut Event<'a>,
        is_outermost: bool,
    ) -> Outcome {
        if cursor.eat(b"null") {
            event.is_tombstone = true;
            return Ok(());
        }
        each_field(cursor, |name, cursor| {
            match &*name {
                b"payload" if is_outermost => self.take_apart(cursor, event, false)?,
                b"schema" if is_outermost => event.has_schema = self.take_schema(cursor)?,
                b"before" => event.before = value(cursor)?,
                b"after" => event.after = value(cursor)?,
                b"source" => event.source = value(cursor)?,
                b"op" => event.operation = value(cursor)?,
                b"key" => event.key = value(cursor)?,
                _ => drop(value(cursor)?),
            }
            Ok(())
        })
    }

    /// A schema is most of its event, and seldom changes.
    fn take_schema(&mut self, cursor: &mut Cursor) -> Outcome<bool> {
        let known = &self.schema.0;
        if known.ends_with(b"}") && cursor.bytes[cursor.at..].starts_with(known) {
            cursor.at += known.len();
            return Ok(true);
        }
        let Some(schema) = value(cursor)? else { return Ok(false) };
        self.schema = (schema.into(), Logical::of_envelope(schema));
        Ok(true)
    }

    /// Says whether the event is a change.
    fn flatten(&mut self, event: &Event) -> Outcome<bool> {
        let (mut operation, image) = match event.operation {
            _ if event.is_tombstone => return Ok(false),
            Some(br#""m""#) => return Ok(false),
            Some(br#""t""#) => (Operation::Truncate, None),
            Some(br#""d""#) => (Operation::Delete, event.before.or(event.key)),
            Some(word @ (br#""c""# | br#""u""# | br#""r""#)) => {
                let operation = if word == br#""r""# { Operation::Read } else { Operation::Upsert };
                (
                    operation,
                    Some(
                        event
                            .after
                            .ok_or_else(|| Fault::record("the change event has no `after`"))?,
                    ),
                )
            }
            Some(other) => return Err(Fault::record(format!("unknown `op` {}", excerpt(other)))),
            None => {
                return Err(Fault::record(
                    "the change event has no `op`; if a transform has flattened it, set format = 'json'",
                ));
            }
        };
        let parts = [(event.before, "before"), (event.after, "after"), (event.source, "source")];
        if let Some((_, part)) = parts.iter().find(|(it, _)| it.is_some_and(|it| it[0] != b'{')) {
            return Err(Fault::record(format!("`{part}` is not a JSON object")));
        }
        let (members, out, mut unchanged) = (&self.members, &mut self.flat, Vec::new());
        let logical = if event.has_schema { &self.schema.1 } else { &Logical::Unknown };
        let mut converter = Converter { options: &self.options, out };
        converter.out.clear();
        converter.out.push(b'{');
        if let Some(image) = image {
            let mut place = 0;
            each_field(&mut cursor_at(image), |name, cursor| {
                let (name, value) = (String::from_utf8_lossy(&name), cursor.skip_value()?);
                let member = members
                    .get(place)
                    .filter(|it| it.name == name)
                    .or_else(|| Some(&members[Member::find(members, &name)?]));
                let (logical, start) = (logical.field(place, &name), converter.out.len());
                place += 1;
                let column = member.map(|it| &it.kind);
                if placeholder::is_it(value, |element| converter.number(element, logical, column)) {
                    unchanged.extend(member.map(|it| it.name.as_str()));
                    return Ok(());
                }
                // The source's own column of such a name must not be taken for ours.
                let is_ours = member.is_some_and(|it| {
                    it.name == hidden::OPERATION || hidden::ALL.contains(&&*it.name)
                });
                let (name, column) =
                    if is_ours { (format!("source{name}").into(), None) } else { (name, column) };
                match converter.field(&name, value, logical, column) {
                    // Beyond its key, a deleted row may hold any filler.
                    Err(_) if operation == Operation::Delete => converter.out.truncate(start),
                    outcome => outcome?,
                }
                Ok(())
            })?;
        }
        match operation {
            Operation::Delete => unchanged.clear(),
            _ if event.operation == Some(br#""c""#) && !unchanged.is_empty() => {
                operation = Operation::Move
            }
            _ => {}
        }
        let source = event.source.map(LogPosition::read).transpose()?.unwrap_or_default();
        let word = serde_json::json!(operation.leaving_out(unchanged.into_iter()));
        let _ = write!(out, r#""{}":{word},"#, hidden::OPERATION);
        source.write_fields(operation == Operation::Read, out);
        out.push(b'}');
        Ok(true)
    }
}
