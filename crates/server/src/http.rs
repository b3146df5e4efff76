//! The HTTP endpoints of a server.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router, middleware};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use penstock_engine::{Credential, Engine, Service};
use penstock_wire::METRICS_MEDIA_TYPE;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::failure::{Code, Failure};
use crate::guard::Guard;
use crate::listen::{HEAD_TIMEOUT, secure};
use crate::queries::Queries;
use crate::{body, events, schemas, sql};

pub(crate) const EVENTS_PATH: &str = "/v1/tables/{table}/events";
const LINGER: Duration = Duration::from_secs(5);

pub(crate) struct Shared {
    pub queries: Queries,
    guard: Guard,
    /// In bytes.
    pub bodies: Arc<Semaphore>,
}

impl Shared {
    pub fn service(&self) -> &Service {
        &self.queries.service
    }

    pub fn engine(&self) -> Arc<Engine> {
        self.service().engine()
    }
}

pub(crate) fn routes(queries: Queries, guard: Guard) -> Router {
    let shared = Arc::new(Shared {
        queries,
        guard,
        bodies: Semaphore::new(body::MAX_BYTES_IN_TRANSIT).into(),
    });
    let openapi = async || ([(CONTENT_TYPE, "application/json")], include_str!("../openapi.json"));
    let routes = Router::new()
        .route(EVENTS_PATH, post(events::receive))
        .route("/v1/tables/{table}/schemas", get(schemas::list))
        .route("/v1/tables/{table}/schemas/{version}", get(schemas::export))
        .route("/v1/sql", post(sql::answer))
        .route("/v1/report", post(sql::report))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .route("/openapi.json", get(openapi));
    with_fallbacks(routes, "no such endpoint; /openapi.json lists them")
        .layer(middleware::from_fn_with_state(shared.clone(), guarded))
        .with_state(shared)
}

pub(crate) fn with_fallbacks<S: Clone + Send + Sync + 'static>(
    routes: Router<S>,
    missing: &'static str,
) -> Router<S> {
    routes
        .fallback(async move || Failure::new(Code::NotFound, missing))
        .method_not_allowed_fallback(async || {
            Failure::new(Code::WrongMethod, "this endpoint takes another method")
        })
}

async fn guarded(
    State(shared): State<Arc<Shared>>,
    mut request: Request,
    next: middleware::Next,
) -> Response {
    let checked = shared.guard.check(&request, Some(&shared.engine()));
    let response = match checked {
        Ok(credential) => {
            credential.map(|it| request.extensions_mut().insert(it));
            next.run(request).await
        }
        Err(failure) => failure.into_response(),
    };
    if let Some(code) = response.extensions().get::<Code>()
        && let Ok(metrics) = shared.engine().metrics()
    {
        metrics.count_refusal(code.name());
    }
    response
}

async fn ready(State(shared): State<Arc<Shared>>) -> (StatusCode, &'static str) {
    match shared.service().is_ready() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "catching up with the files\n"),
    }
}

async fn metrics(
    State(shared): State<Arc<Shared>>,
    Extension(credential): Extension<Credential>,
) -> Result<impl IntoResponse, Failure> {
    let engine = shared.engine();
    if !engine.rights(&credential)?.reads_metrics() {
        return Err(Failure::new(Code::Forbidden, "metrics need the right to read `system.*`"));
    }
    let text = tokio::task::spawn_blocking(move || engine.metrics_text()).await;
    let text = text.map_err(Failure::internal)?.map_err(Failure::internal)?;
    Ok(([(CONTENT_TYPE, METRICS_MEDIA_TYPE)], text))
}

/// Serves one connection.
pub(crate) async fn converse(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    stopping: CancellationToken,
    routes: Router,
) {
    let Some(mut stream) = secure(stream, tls, &stopping).await else { return };
    let ended = {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
        let routes = TowerToHyperService::new(routes);
        let mut connection = pin!(http.serve_connection(TokioIo::new(&mut stream), routes));
        match stopping.run_until_cancelled(connection.as_mut()).await {
            Some(ended) => ended,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    };
    // Closing with a refused body unread would reset the connection, and hide the answer.
    if ended.is_ok() {
        let mut nowhere = tokio::io::sink();
        stopping
            .run_until_cancelled(timeout(LINGER, tokio::io::copy(&mut stream, &mut nowhere)))
            .await;
    }
}
