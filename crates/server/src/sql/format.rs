use std::io::Write;

use anyhow::Result;
use arrow::datatypes::SchemaRef;
use axum::http::HeaderMap;
use axum::http::header::ACCEPT;
use penstock_engine::{Time, type_name};
use penstock_render::Batches;
use serde_json::json;

use crate::failure::{Code, Failure};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Json,
    JsonLines,
    Csv,
    Arrow,
}

const MEDIA_TYPES: [(&str, Format); 8] = [
    ("application/json", Format::Json),
    ("application/x-ndjson", Format::JsonLines),
    ("text/csv", Format::Csv),
    ("application/vnd.apache.arrow.stream", Format::Arrow),
    ("application/jsonl", Format::JsonLines),
    ("text/*", Format::Csv),
    ("application/*", Format::Json),
    ("*/*", Format::Json),
];

impl Format {
    pub fn accepted(headers: &HeaderMap) -> Result<Self, Failure> {
        let accept = headers.get(ACCEPT).map_or("*/*", |it| it.to_str().unwrap_or_default());
        let offer = |range: &str| {
            let mut parts = range.split(';').map(str::trim);
            let name = parts.next()?;
            let (_, format) =
                MEDIA_TYPES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))?;
            let weight = parts.find_map(|it| it.strip_prefix("q=")?.parse().ok()).unwrap_or(1.0f32);
            (weight > 0.0).then_some((((1000.0 * weight) as u32, !name.contains('*')), *format))
        };
        let best = accept.rsplit(',').filter_map(offer).max_by_key(|(rank, _)| *rank);
        best.map(|(_, format)| format).ok_or_else(|| {
            let known: Vec<&str> = MEDIA_TYPES[..4].iter().map(|(name, _)| *name).collect();
            Failure::new(
                Code::NotAcceptable,
                format!("Accept must allow one of {}", known.join(", ")),
            )
        })
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Format::Csv => "text/csv; charset=utf-8",
            _ => MEDIA_TYPES[self as usize].0,
        }
    }

    pub fn write(
        self,
        schema: &SchemaRef,
        batches: Batches,
        complete_through: Option<Time>,
        verbatim: bool,
        out: &mut impl Write,
    ) -> Result<()> {
        match self {
            Format::JsonLines => penstock_render::json_lines(batches, out),
            Format::Csv => penstock_render::csv(schema, batches, verbatim, out).map(drop),
            Format::Arrow => penstock_render::arrow_stream(schema, batches, out),
            Format::Json => {
                let columns = schema
                    .fields()
                    .iter()
                    .map(|it| json!({"name": it.name(), "type": type_name(it.data_type())}));
                write!(out, r#"{{"columns":{},"rows":["#, json!(columns.collect::<Vec<_>>()))?;
                penstock_render::json_arrays(batches, out)?;
                Ok(writeln!(out, r#"],"complete_through":{}}}"#, json!(complete_through))?)
            }
        }
    }

    /// What follows the rows when a query fails after some have gone out. The connection is then
    /// cut, but a proxy may hide that, so these bytes name the error and do not parse.
    pub fn broken_ending(self, error: &str) -> Vec<u8> {
        match self {
            Format::Json => format!(r#"],"error":{}"#, json!(error)).into(),
            Format::JsonLines => format!(r#"{{"error":{}"#, json!(error)).into(),
            Format::Csv => format!("\"error: {}", error.replace('"', "'")).into(),
            Format::Arrow => {
                [&[0xff; 4], &(error.len() as u32 + 8).to_le_bytes(), error.as_bytes()].concat()
            }
        }
    }
}
