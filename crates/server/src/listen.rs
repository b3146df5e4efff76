//! Connections: TLS, their number, their time limits, and how they end.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use penstock_project::Listeners;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use crate::guard::Guard;

const MAX_CONNECTIONS: u64 = 4096;
/// For a handshake, and for a request's headers. It also ends idle HTTP connections.
pub(crate) const HEAD_TIMEOUT: Duration = Duration::from_secs(75);

pub(crate) type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// Serves one connection, which should end soon after its token is cancelled.
pub(crate) trait Converse<F>:
    Fn(TcpStream, Option<TlsAcceptor>, CancellationToken) -> F + Send + 'static
{
}
impl<F, T: Fn(TcpStream, Option<TlsAcceptor>, CancellationToken) -> F + Send + 'static> Converse<F>
    for T
{
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    Http,
    Postgres,
    Flight,
}

pub(crate) struct Address {
    protocol: Protocol,
    given: String,
    resolved: Vec<SocketAddr>,
    guard: Guard,
}

impl Address {
    pub fn new(
        protocol: Protocol,
        given: &str,
        settings: &Listeners,
        has_roles: bool,
    ) -> Result<Self> {
        let resolved = given
            .to_socket_addrs()
            .with_context(|| format!("`{given}` is not an address such as 127.0.0.1:4141"))?;
        let resolved = Vec::from_iter(resolved);
        Ok(Address {
            protocol,
            given: given.into(),
            guard: Guard::new(settings, has_roles, &resolved)?,
            resolved,
        })
    }
}

pub(crate) struct Listener {
    pub guard: Guard,
    protocol: Protocol,
    socket: std::net::TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    pub fn bind(
        Address { protocol, given, resolved, guard }: Address,
        settings: &Listeners,
        root: &Path,
    ) -> Result<Self> {
        let tls = match (&settings.tls_certificate, &settings.tls_key) {
            (None, None) => None,
            (Some(certificate), Some(key)) => {
                Some(acceptor(&root.join(certificate), &root.join(key), protocol)?)
            }
            _ => bail!("`tls_certificate` and `tls_key` must be set together"),
        };
        let flag = ["http", "postgres", "flight"][protocol as usize];
        let socket = std::net::TcpListener::bind(&resolved[..]).with_context(|| {
            format!("cannot listen on {given}; choose another address with --{flag}")
        })?;
        socket.set_nonblocking(true)?;
        Ok(Listener { guard, protocol, socket, tls })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.socket.local_addr()?)
    }

    pub fn url(&self) -> Result<String> {
        Ok(format!("http{}://{}", if self.tls.is_some() { "s" } else { "" }, self.address()?))
    }

    /// Ends once `stopping` is cancelled and the last connection has closed.
    pub fn accept<F: Future<Output = ()> + Send + 'static>(
        self,
        converse: impl Converse<F>,
        stopping: CancellationToken,
    ) -> Result<impl Future<Output = ()> + Send + 'static> {
        // HTTP may take half of the open files, and the others an eighth each. The lake and the log
        // need the rest.
        let most =
            (rlimit::increase_nofile_limit(4 * MAX_CONNECTIONS)? / 2).min(MAX_CONNECTIONS) as usize;
        let most = if self.protocol == Protocol::Http { most } else { most / 4 };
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
                connections.spawn(converse(stream, self.tls.clone(), stopping.child_token()));
            }
            drop(socket);
            while connections.join_next().await.is_some() {}
        })
    }
}

/// With TLS, if the server has it.
pub(crate) async fn secure(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    stopping: &CancellationToken,
) -> Option<Stream> {
    let Some(tls) = tls else { return Some(Either::Left(stream)) };
    let handshake = stopping.run_until_cancelled(timeout(HEAD_TIMEOUT, tls.accept(stream)));
    Some(Either::Right(handshake.await?.ok()?.ok()?.into()))
}

fn acceptor(certificate: &Path, key: &Path, protocol: Protocol) -> Result<TlsAcceptor> {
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
    let mut config = config.context("`tls_certificate` and `tls_key` cannot be used")?;
    config.alpn_protocols.extend((protocol == Protocol::Flight).then(|| b"h2".into()));
    Ok(Arc::new(config).into())
}
