//! HTTP, PostgreSQL's protocol and Flight SQL, and who may call them.

mod body;
mod events;
mod failure;
mod flight;
mod guard;
mod http;
mod listen;
mod parameters;
mod posted;
mod postgres;
mod queries;
mod relay;
mod schemas;
mod sql;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use penstock_engine::Service;
use penstock_project::Listeners;
use penstock_relay::Relay;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use listen::{Listener, Protocol};
use queries::Queries;

/// How long requests under way get to finish when the server stops.
const DRAIN: Duration = Duration::from_secs(10);

/// Addresses that are bound, but do not answer yet.
pub struct Door {
    http: Listener,
    postgres: Option<Listener>,
    flight: Option<Listener>,
}

pub struct Server {
    pub url: String,
    stopping: CancellationToken,
    listening: JoinSet<()>,
    runtime: Runtime,
}

impl Door {
    /// Paths in `settings` are relative to `root`.
    pub fn open(settings: &Listeners, has_roles: bool, root: &Path) -> Result<Self> {
        let given = [
            (Protocol::Http, Some(&settings.http)),
            (Protocol::Postgres, settings.postgres.as_ref()),
            (Protocol::Flight, settings.flight.as_ref()),
        ];
        // Nothing is bound before every address is known to be guarded.
        let [http, postgres, flight] = given.map(|(protocol, address)| {
            address.map(|it| listen::Address::new(protocol, it, settings, has_roles)).transpose()
        });
        let (http, postgres, flight) = (http?.expect("it is given"), postgres?, flight?);
        let bind = |it| Listener::bind(it, settings, root);
        Ok(Door {
            http: bind(http)?,
            postgres: postgres.map(bind).transpose()?,
            flight: flight.map(bind).transpose()?,
        })
    }

    pub fn serve(self, service: Arc<Service>, threads: usize) -> Result<Server> {
        // A blocking thread decodes a request, and then waits for its sync.
        let mut server = Server::new(&self.http, threads, 2 * threads + 2)?;
        let queries = Queries { service, runtime: server.runtime.handle().clone() };
        if let Some(listener) = self.postgres {
            tracing::info!(address = %listener.address()?, "postgres listening");
            let shared = Arc::new(postgres::Shared::new(queries.clone(), listener.guard.clone()));
            server.listen(listener, move |stream, tls, stopping| {
                postgres::converse(stream, tls, stopping, shared.clone())
            })?;
        }
        if let Some(listener) = self.flight {
            tracing::info!(address = %listener.address()?, "flight listening");
            let flight = Arc::new(flight::Flight::new(queries.clone(), listener.guard.clone()));
            server.listen(listener, move |stream, tls, stopping| {
                flight::converse(stream, tls, stopping, flight.clone())
            })?;
        }
        let routes = http::routes(queries, self.http.guard.clone());
        server.with_http(self.http, routes)
    }

    pub fn relay(self, relay: Arc<Relay>, threads: usize) -> Result<Server> {
        let routes = relay::routes(relay, self.http.guard.clone());
        Server::new(&self.http, threads, relay::MAX_UNDER_WAY)?.with_http(self.http, routes)
    }
}

impl Server {
    fn new(http: &Listener, threads: usize, blocking_threads: usize) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .max_blocking_threads(blocking_threads)
            .enable_all()
            .build()?;
        Ok(Server {
            url: http.url()?,
            stopping: CancellationToken::new(),
            listening: JoinSet::new(),
            runtime,
        })
    }

    fn listen<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        listener: Listener,
        converse: impl listen::Converse<F>,
    ) -> Result<()> {
        let _context = self.runtime.enter();
        self.listening.spawn(listener.accept(converse, self.stopping.clone())?);
        Ok(())
    }

    fn with_http(mut self, listener: Listener, routes: Router) -> Result<Self> {
        self.listen(listener, move |stream, tls, stopping| {
            http::converse(stream, tls, stopping, routes.clone())
        })?;
        Ok(self)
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
            let all = async { while self.listening.join_next().await.is_some() {} };
            let _ = tokio::time::timeout(DRAIN, all).await;
            self.listening.abort_all();
        });
    }
}
