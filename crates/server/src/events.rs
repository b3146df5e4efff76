//! `POST /v1/tables/NAME/events`.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use futures::executor::block_on;
use penstock_engine::{Caller, Cost, Engine, Identity, Receipt, Refusal, Request};
use penstock_project::Format;

use crate::failure::{Code, Failure};
use crate::{Shared, body};

pub(crate) const MAX_AWAITING_COMMIT: usize = 256;
const MAX_BODY_BYTES: usize = 64 << 20;
const MAX_NAME_BYTES: usize = 1024;
/// Leaves room to add a body's length.
const MAX_POSITION: i64 = 1 << 62;

pub(crate) async fn receive(
    State(shared): State<Arc<Shared>>,
    Path(table): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Receipt>, Failure> {
    let (identity, format) = (identity(&headers)?, format(&headers));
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
    let (body, share) = body::read(body, MAX_BODY_BYTES, &shared.bodies).await?;
    let request = Request { body, format, identity };
    if is_compressed && !request.is_compressed() {
        return Err(Failure::new(
            Code::Invalid,
            "the body is not compressed as its Content-Encoding says",
        ));
    }
    let (mut engine, share) = (shared.service.engine(), Arc::new(share));
    loop {
        match ingest(&shared, &engine, &table, (request.clone(), share.clone())).await? {
            Ok(receipt) => return Ok(Json(receipt)),
            Err(Refusal::Closed) => engine = shared.service.engine_after(&engine).await,
            Err(refusal) => return Err(explain(refusal, &engine)),
        }
    }
}

/// The request's share of memory goes with it, as the work goes on if its sender gives up.
async fn ingest(
    shared: &Shared,
    engine: &Arc<Engine>,
    table: &str,
    (request, share): (Request, impl Send + 'static),
) -> Result<Result<Receipt, Refusal>, Failure> {
    let cost = engine.cost(table, &request);
    if cost == Cost::Slight {
        return Ok(engine.ingest(table, request).await);
    }
    let slot =
        (cost == Cost::Commit).then(|| shared.commits.clone().try_acquire_owned()).transpose();
    let slot = slot.map_err(|_| {
        Failure::new(Code::MemoryFull, "too many requests are waiting for keyed tables")
    })?;
    let (engine, table, (done, outcome)) =
        (engine.clone(), table.to_owned(), tokio::sync::oneshot::channel());
    let work = move || {
        let receipt = block_on(engine.ingest(&table, request));
        drop((share, slot));
        let _ = done.send(receipt);
    };
    match cost {
        Cost::Commit => Caller::spawn(work).map_err(Failure::internal)?,
        _ => drop(tokio::task::spawn_blocking(work)),
    }
    outcome.await.map_err(Failure::internal)
}

fn explain(refusal: Refusal, engine: &Engine) -> Failure {
    let code = match refusal {
        Refusal::UnknownTable(_) => Code::NotFound,
        Refusal::Invalid(_) => Code::Invalid,
        Refusal::TooLarge(_) => Code::TooLarge,
        Refusal::KeyReused => Code::KeyReused,
        Refusal::DiskFull(_) => Code::DiskFull,
        Refusal::Closed | Refusal::Failed(_) => Code::Unavailable,
        Refusal::MemoryFull => {
            let causes: Vec<String> =
                [refusal.to_string()].into_iter().chain(engine.flush_troubles()).collect();
            return Failure::new(Code::MemoryFull, causes.join("; "));
        }
    };
    Failure::new(code, refusal)
}

fn format(headers: &HeaderMap) -> Option<Format> {
    let media_type =
        headers.get(CONTENT_TYPE)?.to_str().ok()?.split(';').next()?.trim().to_lowercase();
    match media_type.rsplit(['/', '+', '.']).next()?.trim_start_matches("x-") {
        "json" | "ndjson" | "jsonl" | "jsonlines" => Some(Format::Json),
        "csv" | "tab-separated-values" => Some(Format::Csv),
        "parquet" => Some(Format::Parquet),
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
