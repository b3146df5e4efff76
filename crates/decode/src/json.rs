//! JSON straight into columns: the schema says what each value must be, so no tree is built.

mod cursor;
mod framing;
mod keys;

pub(crate) use cursor::Cursor;
pub use framing::Framing;
pub(crate) use keys::Keys;

use crate::column::{Column, Record, Values};
use crate::fault::{Fault, Outcome};
use crate::rows::{Rows, Utf8Check};
use crate::value::number;

pub(crate) fn read(chunk: &[u8], framing: Framing, rows: &mut Rows) {
    let utf8 = Utf8Check::new(chunk);
    let mut cursor = Cursor::new(chunk, framing);
    while framing.next_record(&mut cursor) {
        let (start, row) = (cursor.at, rows.row());
        let outcome = match cursor.peek() {
            b'{' => read_object(&mut cursor, &mut rows.record, row, &mut rows.extra),
            _ => Err(Fault::record("not a JSON object")),
        };
        let (span, outcome) = framing.end_record(&mut cursor, start, outcome);
        rows.end(span, utf8.record(span).and(outcome));
    }
}

/// Sets a column from text that is one JSON value, such as a CSV cell.
pub(crate) fn set_from_text(
    column: &mut Column,
    row: usize,
    text: &[u8],
    extra: &mut Vec<u8>,
) -> Outcome {
    let mut cursor = Cursor::new(text.trim_ascii(), Framing::Documents);
    let outcome = read_value(&mut cursor, column, row, extra);
    outcome.and_then(|()| cursor.expect_end()).map_err(|fault| fault.in_value(text))
}

/// Runs `read`, and keeps what it adds to `extra` as the value of `key`, if it adds anything.
#[inline]
pub(crate) fn nest_extra(
    extra: &mut Vec<u8>,
    key: &[u8],
    read: impl FnOnce(&mut Vec<u8>) -> Outcome,
) -> Outcome {
    let start = extra.len();
    read(extra)?;
    if extra.len() > start {
        extra.splice(start..start, key.iter().copied());
        extra.push(b',');
    }
    Ok(())
}

/// Reads the object at the cursor, and adds its undeclared fields to `extra` as `"a":1,`.
pub(crate) fn read_object(
    cursor: &mut Cursor,
    record: &mut Record,
    row: usize,
    extra: &mut Vec<u8>,
) -> Outcome {
    cursor.aside(|cursor| read_fields(cursor, record, row, extra))
}

#[inline(always)]
fn read_fields(
    cursor: &mut Cursor,
    record: &mut Record,
    row: usize,
    extra: &mut Vec<u8>,
) -> Outcome {
    let Record { members, columns, keys } = record;
    let mut previous = Keys::START;
    let mut more = cursor.open(b'}');
    while more {
        let key_start = cursor.at;
        let column = keys.read(cursor, &mut previous, members)?;
        let key_end = cursor.at;
        cursor.skip_space();
        match column {
            Some(at) => {
                let column = &mut columns[at];
                let outcome = if column.kind.is_nested() {
                    let key = &cursor.bytes[key_start..key_end];
                    cursor.aside(|cursor| {
                        nest_extra(extra, key, |extra| read_nested(cursor, column, row, extra))
                    })
                } else {
                    read_scalar(cursor, column, row)
                };
                outcome.map_err(|fault| fault.within(&members[at].name))?;
            }
            None => {
                extra.extend_from_slice(&cursor.bytes[key_start..key_end]);
                extra.extend_from_slice(cursor.skip_value()?);
                extra.push(b',');
            }
        }
        more = cursor.separator(b'}')?;
    }
    Ok(())
}

fn read_value(
    cursor: &mut Cursor,
    column: &mut Column,
    row: usize,
    extra: &mut Vec<u8>,
) -> Outcome {
    if column.kind.is_nested() {
        read_nested(cursor, column, row, extra)
    } else {
        read_scalar(cursor, column, row)
    }
}

#[inline(always)]
fn read_scalar(cursor: &mut Cursor, column: &mut Column, row: usize) -> Outcome {
    let first = cursor.peek();
    if first == b'n' && cursor.eat(b"null") {
        column.set_null(row);
        return Ok(());
    }
    column.start(row);
    match &mut column.values {
        Values::Text(strings) if first == b'"' => {
            cursor.append_string(&mut strings.bytes)?;
            strings.seal();
            return Ok(());
        }
        Values::Integer(values, range) => {
            let rest = &cursor.bytes[cursor.at..];
            if let Some((value, length)) = number::integer_prefix(rest)
                && !matches!(rest.get(length), Some(b'.' | b'e' | b'E'))
                && range.contains(&value)
            {
                values.push(value);
                cursor.at += length;
                return Ok(());
            }
        }
        Values::Float { values, largest } if first.is_ascii_digit() || first == b'-' => {
            if let Some((value, length)) = number::float_prefix(&cursor.bytes[cursor.at..])
                && value.abs() <= *largest
            {
                values.push(value);
                cursor.at += length;
                return Ok(());
            }
        }
        Values::Boolean(values) if cursor.eat(b"true") || cursor.eat(b"false") => {
            values.push(first == b't');
            return Ok(());
        }
        Values::Json(strings) => {
            strings.push(cursor.skip_value()?);
            return Ok(());
        }
        _ => {}
    }
    match first {
        b'"' => column.push_scalar(&cursor.string()?),
        _ => column.push_scalar(cursor.skip_value()?),
    }
}

/// Reads a struct or an array. What it does not declare is added to `extra` as one JSON value
/// of the same shape.
fn read_nested(
    cursor: &mut Cursor,
    column: &mut Column,
    row: usize,
    extra: &mut Vec<u8>,
) -> Outcome {
    if cursor.eat(b"null") {
        column.set_null(row);
        return Ok(());
    }
    column.start(row);
    let start = extra.len();
    let brackets = match (&mut column.values, cursor.peek()) {
        (Values::Struct(record), b'{') => {
            read_object(cursor, record, row, extra)?;
            *b"{}"
        }
        (Values::Array { ends, element }, b'[') => {
            read_elements(cursor, element, extra)?;
            ends.push(element.len as i32);
            *b"[]"
        }
        _ => return column.push_scalar(cursor.skip_value()?),
    };
    if extra.len() > start {
        extra.pop();
        extra.insert(start, brackets[0]);
        extra.push(brackets[1]);
    }
    Ok(())
}

fn read_elements(cursor: &mut Cursor, element: &mut Column, extra: &mut Vec<u8>) -> Outcome {
    // Elements with nothing left over hold their place in `extra` only if a later one has some.
    let mut without_extra = 0;
    let mut more = cursor.open(b']');
    while more {
        let start = extra.len();
        read_value(cursor, element, element.len, extra)?;
        if extra.len() > start {
            extra.splice(start..start, b"null,".repeat(std::mem::take(&mut without_extra)));
            extra.push(b',');
        } else {
            without_extra += 1;
        }
        more = cursor.separator(b']')?;
    }
    Ok(())
}
