//! What `POST /v1/tables/NAME/events` was sent, for a server and a relay alike.

use std::sync::Arc;

use axum::body::Body;
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use bytes::Bytes;
use penstock_decode::Compression;
use penstock_wire::{Identity, MAX_NAME_BYTES, MAX_POSITION, MediaType, Request, bundle};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::body;
use crate::failure::{Code, Failure};

const MAX_BODY_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub(crate) enum Posted {
    Events(Request),
    Bundle(Bytes),
}

/// With its share of `in_transit`.
pub(crate) async fn read(
    headers: &HeaderMap,
    body: Body,
    in_transit: &Arc<Semaphore>,
) -> Result<(Posted, Option<OwnedSemaphorePermit>), Failure> {
    let (identity, media_type) = (identity(headers)?, media_type(headers).unwrap_or_default());
    let is_compressed =
        match headers.get(CONTENT_ENCODING).map(|it| it.as_bytes().to_ascii_lowercase()).as_deref()
        {
            None | Some(b"identity") => false,
            Some(b"gzip" | b"x-gzip" | b"zstd") => true,
            _ => {
                return Err(Failure::new(
                    Code::UnknownEncoding,
                    "Content-Encoding must be gzip or zstd",
                ));
            }
        };
    let (body, share) = body::read(body, MAX_BODY_BYTES, in_transit).await?;
    if is_compressed && Compression::of(&body).is_none() {
        return Err(Failure::new(
            Code::Invalid,
            "the body is not compressed as its Content-Encoding says",
        ));
    }
    if media_type == bundle::MEDIA_TYPE {
        return Ok((Posted::Bundle(body), share));
    }
    Ok((
        Posted::Events(Request { body, format: format(&media_type), identity, record_start: None }),
        share,
    ))
}

fn media_type(headers: &HeaderMap) -> Option<String> {
    Some(headers.get(CONTENT_TYPE)?.to_str().ok()?.split(';').next()?.trim().to_lowercase())
}

fn format(media_type: &str) -> Option<MediaType> {
    match media_type.rsplit(['/', '+', '.']).next()?.trim_start_matches("x-") {
        "json" | "ndjson" | "jsonl" | "jsonlines" => Some(MediaType::Json),
        "csv" | "tab-separated-values" => Some(MediaType::Csv),
        "parquet" => Some(MediaType::Parquet),
        "avro" => Some(MediaType::Avro),
        _ => None,
    }
}

fn identity(headers: &HeaderMap) -> Result<Identity, Failure> {
    let invalid = |why: String| Failure::new(Code::Invalid, why);
    let text = |name: &str| match &headers.get_all(name).iter().collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [value]
            if let Ok(text) = str::from_utf8(value.as_bytes())
                && (1..=MAX_NAME_BYTES).contains(&text.len()) =>
        {
            Ok(Some(text.to_owned()))
        }
        _ => Err(invalid(format!(
            "{name} must be given once, as 1 to {MAX_NAME_BYTES} bytes of UTF-8"
        ))),
    };
    match (text("Idempotency-Key")?, text("Penstock-Source")?, text("Penstock-Position")?) {
        (None, None, None) => Ok(Identity::None),
        (Some(key), None, None) => Ok(Identity::Key(key)),
        (None, Some(source), Some(position)) => match position.parse() {
            Ok(offset @ 0..=MAX_POSITION) => Ok(Identity::Position { source, offset }),
            _ => Err(invalid("Penstock-Position must be a count of bytes".into())),
        },
        _ => Err(invalid(
            "send either Idempotency-Key, or both Penstock-Source and Penstock-Position".into(),
        )),
    }
}
