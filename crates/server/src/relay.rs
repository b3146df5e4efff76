//! A relay's endpoints.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use penstock_relay::{Load, Relay};
use penstock_wire::{METRICS_MEDIA_TYPE, Parcel, Receipt};
use tokio::sync::Semaphore;

use crate::body;
use crate::failure::{Code, Failure};
use crate::guard::Guard;
use crate::http::{EVENTS_PATH, with_fallbacks};
use crate::posted::{self, Posted};

/// Each request has a thread while it waits for upstream or the spool.
pub(crate) const MAX_UNDER_WAY: usize = 256;

#[derive(Clone)]
struct Shared {
    relay: Arc<Relay>,
    bodies: Arc<Semaphore>,
}

pub(crate) fn routes(relay: Arc<Relay>, guard: Guard) -> Router {
    let guarded = async |State(guard): State<Arc<Guard>>,
                         request: Request,
                         next: middleware::Next| match guard.check(&request, None)
    {
        Ok(_) => next.run(request).await,
        Err(failure) => failure.into_response(),
    };
    let metrics = async |State(shared): State<Shared>| {
        ([(CONTENT_TYPE, METRICS_MEDIA_TYPE)], shared.relay.metrics_text())
    };
    let routes = Router::new()
        .route(EVENTS_PATH, post(receive))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async || "ready\n"))
        .route("/metrics", get(metrics));
    with_fallbacks(routes, "no such endpoint; a relay only takes events")
        .layer(middleware::from_fn_with_state(Arc::new(guard), guarded))
        .with_state(Shared { relay, bodies: Semaphore::new(body::MAX_BYTES_IN_TRANSIT).into() })
}

async fn receive(
    State(Shared { relay, bodies }): State<Shared>,
    Path(table): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Receipt>, Failure> {
    let (load, share) = match posted::read(&headers, body, &bodies).await? {
        (Posted::Events(request), share) => (Load::Parcels(vec![Parcel::Events(request)]), share),
        (Posted::Bundle(packed), share) => (Load::Packed(packed), share),
    };
    let is_bundle = matches!(load, Load::Packed(_));
    let passed = tokio::task::spawn_blocking(move || (relay.receive(&table, load), share).0).await;
    let mut receipt = passed.map_err(Failure::internal)?.map_err(|failure| {
        let code = match failure.status.as_ref().map(|(status, name)| (status, Code::named(name))) {
            Some((_, Some(code))) => code,
            Some((429, _)) => Code::MemoryFull,
            // That upstream does not let the relay in is no fault of its sender's.
            _ => Code::Unavailable,
        };
        Failure::new(code, failure)
    })?;
    receipt.is_ordered &= is_bundle;
    receipt.is_csv &= is_bundle;
    match receipt.refused.pop_if(|_| !is_bundle) {
        Some(refused) => {
            Err(Failure::new(Code::named(&refused.code).unwrap_or(Code::Invalid), refused.error))
        }
        None => Ok(Json(receipt)),
    }
}
