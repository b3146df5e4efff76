//! Connections: TLS, their number, their time limits, and how they end.

use std::net::SocketAddr;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use penstock_project::HttpSettings;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_util::sync::CancellationToken;

const MAX_CONNECTIONS: u64 = 4096;
/// For a handshake, and for a request's headers. It also ends idle connections.
const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
const LINGER: Duration = Duration::from_secs(5);

pub(crate) struct Listener {
    socket: std::net::TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    pub fn bind(addresses: &[SocketAddr], settings: &HttpSettings, root: &Path) -> Result<Self> {
        let tls = match (&settings.tls_certificate, &settings.tls_key) {
            (None, None) => None,
            (Some(certificate), Some(key)) => {
                Some(acceptor(&root.join(certificate), &root.join(key))?)
            }
            _ => bail!("`tls_certificate` and `tls_key` must be set together"),
        };
        let socket = std::net::TcpListener::bind(addresses).with_context(|| {
            format!("cannot listen on {}; choose another address with --http", settings.address)
        })?;
        socket.set_nonblocking(true)?;
        Ok(Listener { socket, tls })
    }

    pub fn url(&self) -> Result<String> {
        Ok(format!(
            "http{}://{}",
            if self.tls.is_some() { "s" } else { "" },
            self.socket.local_addr()?
        ))
    }

    /// Ends once `stopping` is cancelled and the last connection has closed.
    pub fn accept(
        self,
        routes: Router,
        stopping: CancellationToken,
    ) -> Result<impl Future<Output = ()>> {
        // Half of the files that may be open are left for the lake and the log.
        let most =
            (rlimit::increase_nofile_limit(4 * MAX_CONNECTIONS)? / 2).min(MAX_CONNECTIONS) as usize;
        let socket = TcpListener::from_std(self.socket)?;
        Ok(async move {
            let mut connections = JoinSet::new();
            loop {
                let accepted = tokio::select! {
                    () = stopping.cancelled() => break,
                    Some(_) = connections.join_next() => continue,
                    accepted = socket.accept(), if connections.len() < most => accepted,
                };
                let Ok((stream, _)) =
                    accepted.inspect_err(|error| tracing::warn!("cannot accept: {error}"))
                else {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let _ = stream.set_nodelay(true);
                let (tls, routes, stopping) =
                    (self.tls.clone(), routes.clone(), stopping.child_token());
                connections.spawn(async move {
                    let Some(tls) = tls else { return converse(stream, routes, stopping).await };
                    let handshake =
                        stopping.run_until_cancelled(timeout(HEAD_TIMEOUT, tls.accept(stream)));
                    if let Some(Ok(Ok(stream))) = handshake.await {
                        converse(stream, routes, stopping).await;
                    }
                });
            }
            drop(socket);
            while connections.join_next().await.is_some() {}
        })
    }
}

async fn converse(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    routes: Router,
    stopping: CancellationToken,
) {
    let ended = {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
        let mut connection = pin!(
            http.serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(routes))
        );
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

fn acceptor(certificate: &Path, key: &Path) -> Result<TlsAcceptor> {
    let chain: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(&fs_err::read(certificate)?).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    let chain = chain
        .with_context(|| format!("{} holds no certificate in PEM form", certificate.display()))?;
    let key = PrivateKeyDer::from_pem_slice(&fs_err::read(key)?).with_context(|| {
        format!("{} holds no unencrypted private key in PEM form", key.display())
    })?;
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let config = config
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key);
    Ok(Arc::new(config.context("`tls_certificate` and `tls_key` cannot be used")?).into())
}
