//! Rows in PostgreSQL's text, as the JSON lines that a table reads.

use std::io::Write;

use penstock_decode::{HEX_MARK, Operation, rounded};
use penstock_project::{ColumnType, Table, hidden};
use penstock_timeline::Instant;
use serde_json::json;

use crate::SourceColumn;
use crate::catalog::ROUNDED_SCALE;

pub(crate) struct Field {
    pub name: String,
    pub is_key: bool,
    /// `,"name":`
    key: Vec<u8>,
    form: Form,
    /// If it is an array.
    delimiter: Option<u8>,
}

#[derive(Clone, Copy)]
enum Form {
    Text,
    Integer,
    Json,
    Bytes,
    Time,
    Rounded { scale: u8 },
}

pub(crate) fn begin(out: &mut Vec<u8>, operation: Operation, unchanged: &[&str], time: Instant) {
    let _ = match unchanged {
        [] => write!(out, r#"{{"{}":"{}""#, hidden::OPERATION, operation.word()),
        _ => write!(
            out,
            r#"{{"{}":{}"#,
            hidden::OPERATION,
            json!(operation.leaving_out(unchanged.iter().copied()))
        ),
    };
    let _ = write!(out, r#","{}":{time}"#, hidden::CHANGED_AT);
}

pub(crate) fn end(out: &mut Vec<u8>) {
    out.extend_from_slice(b"}\n");
}

impl Field {
    pub fn new(source: &SourceColumn, table: &Table, at: usize) -> Self {
        let member = &table.columns[at].member;
        let (kind, is_array) = match &member.kind {
            ColumnType::Array(element) if source.is_array => (&**element, true),
            kind => (kind, source.is_array && *kind == ColumnType::Json),
        };
        let form = match (source.base.as_str(), kind) {
            _ if source.is_array != is_array => Form::Text,
            ("int2" | "int4" | "int8", _) => Form::Integer,
            ("json" | "jsonb", ColumnType::Json | ColumnType::Array(_) | ColumnType::Struct(_)) => {
                Form::Json
            }
            ("numeric", &ColumnType::Decimal { scale: scale @ ROUNDED_SCALE.., .. })
                if source.modifier < 0 =>
            {
                Form::Rounded { scale }
            }
            ("bytea", ColumnType::Binary) => Form::Bytes,
            (_, ColumnType::Date | ColumnType::Timestamp) => Form::Time,
            _ => Form::Text,
        };
        let key = format!(",{}:", json!(member.name)).into();
        Field {
            name: member.name.clone(),
            is_key: table.key.contains(&at),
            key,
            form,
            delimiter: is_array.then_some(source.delimiter),
        }
    }

    pub fn write(&self, value: Option<&[u8]>, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.key);
        match value {
            None => out.extend_from_slice(b"null"),
            Some(text) if let Some(delimiter) = self.delimiter => self.array(text, delimiter, out),
            Some(text) => self.scalar(text, out),
        }
    }

    fn scalar(&self, text: &[u8], out: &mut Vec<u8>) {
        let text: &[u8] = match (self.form, text) {
            (Form::Integer, _) => return out.extend_from_slice(text),
            // In JSON, a line can only break between tokens.
            (Form::Json, _) => {
                return out.extend(text.iter().map(|it| if *it == b'\n' { b' ' } else { *it }));
            }
            (Form::Bytes, [b'\\', b'x', digits @ ..]) => &[HEX_MARK.as_bytes(), digits].concat(),
            (Form::Rounded { scale }, _) if let Some(number) = rounded(text, scale) => {
                &number.into_bytes()
            }
            (Form::Time, b"infinity") => b"9999-12-31",
            (Form::Time, b"-infinity") => b"0001-01-01",
            _ => text,
        };
        serde_json::to_writer(out, &String::from_utf8_lossy(text)).expect("writing to memory");
    }

    /// From `{1,NULL,"a b"}`, which may be nested, and may start with its bounds.
    fn array(&self, text: &[u8], delimiter: u8, out: &mut Vec<u8>) {
        let mut bytes = text.iter().copied().skip_while(|it| *it != b'{').peekable();
        while let Some(byte) = bytes.next() {
            let mut element = Vec::new();
            match byte {
                b'{' => out.push(b'['),
                b'}' => out.push(b']'),
                _ if byte == delimiter => out.push(b','),
                b'"' => {
                    while let Some(byte) = bytes.next().filter(|it| *it != b'"') {
                        element.extend(if byte == b'\\' { bytes.next() } else { Some(byte) });
                    }
                    self.scalar(&element, out);
                }
                first => {
                    element.push(first);
                    element.extend(std::iter::from_fn(|| {
                        bytes.next_if(|it| ![delimiter, b'}'].contains(it))
                    }));
                    if element == b"NULL" {
                        out.extend_from_slice(b"null")
                    } else {
                        self.scalar(&element, out)
                    }
                }
            }
        }
    }
}
