//! The HTTP endpoints, and who may call them.

mod body;
mod events;
mod failure;
mod guard;
mod listen;
mod posted;
mod relay;
mod schemas;
mod sql;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use penstock_engine::Service;
use penstock_project::HttpSettings;
use penstock_relay::Relay;
use penstock_wire::METRICS_MEDIA_TYPE;
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use failure::{Code, Failure};
use guard::Guard;
use listen::Listener;

const EVENTS_PATH: &str = "/v1/tables/{table}/events";
/// How long requests under way get to finish when the server stops.
const DRAIN: Duration = Duration::from_secs(10);

/// An address that is bound, but does not answer yet.
pub struct Door {
    listener: Listener,
    guard: Guard,
}

pub struct Server {
    pub url: String,
    stopping: CancellationToken,
    listening: JoinHandle<()>,
    runtime: Runtime,
}

struct Shared {
    service: Arc<Service>,
    guard: Guard,
    /// In bytes.
    bodies: Arc<Semaphore>,
    queries: Arc<Semaphore>,
}

impl Door {
    /// Paths in `settings` are relative to `root`.
    pub fn open(settings: &HttpSettings, root: &Path) -> Result<Self> {
        let addresses: Vec<SocketAddr> =
            std::net::ToSocketAddrs::to_socket_addrs(&settings.address)
                .with_context(|| {
                    format!("`{}` is not an address such as 127.0.0.1:4141", settings.address)
                })?
                .collect();
        let guard = Guard::new(settings, &addresses)?;
        Ok(Door { listener: Listener::bind(&addresses, settings, root)?, guard })
    }

    pub fn serve(self, service: Arc<Service>, threads: usize) -> Result<Server> {
        let [bodies, queries] =
            [body::MAX_BYTES_IN_TRANSIT, sql::MAX_RUNNING].map(|it| Arc::new(Semaphore::new(it)));
        let shared = Arc::new(Shared { service, guard: self.guard, bodies, queries });
        // A blocking thread decodes a request, and then waits for its sync.
        Server::start(self.listener, routes(shared), threads, 2 * threads + 2)
    }

    pub fn relay(self, relay: Arc<Relay>, threads: usize) -> Result<Server> {
        Server::start(
            self.listener,
            relay::routes(relay, self.guard),
            threads,
            relay::MAX_UNDER_WAY,
        )
    }
}

impl Server {
    fn start(
        listener: Listener,
        routes: Router,
        threads: usize,
        blocking_threads: usize,
    ) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .max_blocking_threads(blocking_threads)
            .enable_all()
            .build()?;
        let (url, stopping) = (listener.url()?, CancellationToken::new());
        let accepting = {
            let _context = runtime.enter();
            listener.accept(routes, stopping.clone())?
        };
        Ok(Server { url, stopping, listening: runtime.spawn(accepting), runtime })
    }

    /// Catches SIGTERM and SIGINT from now on. The result blocks until one comes, or its
    /// argument is cancelled.
    pub fn signals(&self) -> Result<impl FnMut(&CancellationToken) + Send + use<>> {
        use tokio::signal::unix::{SignalKind, signal};
        let (runtime, _context) = (self.runtime.handle().clone(), self.runtime.enter());
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        Ok(move |other: &CancellationToken| {
            runtime.block_on(async {
                tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {}, () = other.cancelled() => {} }
            })
        })
    }

    /// Takes no more connections, and lets the requests under way finish.
    pub fn drain(&mut self) {
        self.stopping.cancel();
        self.runtime.block_on(async {
            if tokio::time::timeout(DRAIN, &mut self.listening).await.is_err() {
                self.listening.abort();
            }
        });
    }
}

fn routes(shared: Arc<Shared>) -> Router {
    let openapi = async || ([(CONTENT_TYPE, "application/json")], include_str!("../openapi.json"));
    let routes = Router::new()
        .route(EVENTS_PATH, post(events::receive))
        .route("/v1/tables/{table}/schemas", get(schemas::list))
        .route("/v1/tables/{table}/schemas/{version}", get(schemas::export))
        .route("/v1/sql", post(sql::answer))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .route("/openapi.json", get(openapi));
    with_fallbacks(routes, "no such endpoint; /openapi.json lists them")
        .layer(middleware::from_fn_with_state(shared.clone(), guarded))
        .with_state(shared)
}

fn with_fallbacks<S: Clone + Send + Sync + 'static>(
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
    request: Request,
    next: middleware::Next,
) -> Response {
    let response = match shared.guard.check(&request) {
        Ok(()) => next.run(request).await,
        Err(failure) => failure.into_response(),
    };
    if let Some(code) = response.extensions().get::<Code>()
        && let Ok(metrics) = shared.service.engine().metrics()
    {
        metrics.count_refusal(code.name());
    }
    response
}

async fn ready(State(shared): State<Arc<Shared>>) -> (StatusCode, &'static str) {
    match shared.service.is_ready() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "catching up with the files\n"),
    }
}

async fn metrics(State(shared): State<Arc<Shared>>) -> Result<impl IntoResponse, Failure> {
    let text = tokio::task::spawn_blocking(move || shared.service.engine().metrics_text()).await;
    let text = text.map_err(Failure::internal)?.map_err(Failure::internal)?;
    Ok(([(CONTENT_TYPE, METRICS_MEDIA_TYPE)], text))
}
