//! Sends bundles to a server or a relay, by whichever of its addresses works.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

use crate::{Receipt, bundle};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A silent peer must not keep a sender from its other addresses for long.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// As long as a server waits for a body.
const BODY_TIMEOUT: Duration = Duration::from_secs(300);
const LONGEST_RETRY_AFTER: u64 = 300;
const MAX_IDLE_CONNECTIONS: usize = 512;
const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'.');

pub struct Upstream {
    urls: Vec<String>,
    /// The position of the one that worked last.
    current: AtomicUsize,
    token: Option<String>,
    client: Agent,
}

/// Why a bundle was not acknowledged. Some of it may have been stored.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{error}")]
pub struct Undelivered {
    /// With its `code`, if there was an answer.
    pub status: Option<(u16, String)>,
    pub error: String,
    pub retry_after: Duration,
}

impl Undelivered {
    pub fn because(why: impl std::fmt::Display) -> Self {
        Undelivered { status: None, error: format!("{why:#}"), retry_after: Duration::ZERO }
    }

    pub fn refused(status: u16, code: &str, why: impl std::fmt::Display) -> Self {
        Undelivered { status: Some((status, code.into())), ..Self::because(why) }
    }

    /// Trying again can help, without anything being changed.
    pub fn is_transient(&self) -> bool {
        self.status.as_ref().is_none_or(|(status, _)| matches!(status, 408 | 429 | 500..))
    }
}

/// It trusts the certificates in `authority`, or else the system's. It follows no redirect and
/// uses no proxy, so a secret goes only where it was meant to.
pub fn http_client(authority: Option<&Path>) -> Result<Agent> {
    let roots = match authority {
        None => RootCerts::PlatformVerifier,
        Some(path) => {
            let pem = fs_err::read(path)?;
            let certificates: Vec<_> = parse_pem(&pem)
                .filter_map(|item| match item {
                    Ok(PemItem::Certificate(certificate)) => Some(certificate),
                    _ => None,
                })
                .collect();
            ensure!(
                !certificates.is_empty(),
                "{} holds no certificate in PEM form",
                path.display()
            );
            certificates.into()
        }
    };
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(provider);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .max_redirects(0)
        .proxy(None)
        .max_idle_connections(MAX_IDLE_CONNECTIONS)
        .max_idle_connections_per_host(MAX_IDLE_CONNECTIONS)
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_send_request(Some(BODY_TIMEOUT))
        .timeout_recv_response(Some(ANSWER_TIMEOUT))
        .timeout_recv_body(Some(ANSWER_TIMEOUT));
    Ok(config.build().into())
}

impl Upstream {
    /// Every address must lead to the same tables.
    pub fn new(urls: &[String], token: Option<String>, authority: Option<&Path>) -> Result<Self> {
        ensure!(!urls.is_empty(), "there is no address to send to");
        for url in urls {
            let uri = url.parse::<Uri>().ok().filter(|it| {
                it.query().is_none()
                    && it
                        .authority()
                        .is_some_and(|at| at.port().is_some() || at.as_str() == at.host())
            });
            if url.contains('@') {
                bail!("an address cannot hold a user or a password; give a token instead");
            }
            uri.filter(|it| matches!(it.scheme_str(), Some("http" | "https"))).with_context(
                || format!("`{url}` is not an address such as http://127.0.0.1:4141"),
            )?;
        }
        ensure!(
            token.iter().all(|it| !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_graphic())),
            "the token must be printable ASCII without spaces, and not empty"
        );
        let urls = urls.iter().map(|url| url.trim_end_matches('/').to_owned()).collect();
        Ok(Upstream { urls, current: AtomicUsize::new(0), token, client: http_client(authority)? })
    }

    pub fn can_fail_over(&self) -> bool {
        self.urls.len() > 1
    }

    /// Tries each address once.
    pub fn send(&self, table: &str, bundle: &[u8]) -> Result<Receipt, Undelivered> {
        let (first, mut failures) = (self.current.load(Ordering::Relaxed), Vec::new());
        for at in (first..self.urls.len()).chain(0..first) {
            match self.post(&self.urls[at], table, bundle) {
                Ok(receipt) => {
                    self.current.store(at, Ordering::Relaxed);
                    return Ok(receipt);
                }
                Err(failure) => failures.push(failure),
            }
        }
        let error = failures.iter().map(|it| &*it.error).collect::<Vec<_>>().join("; ");
        let telling = failures.into_iter().max_by_key(|it| (it.is_transient(), it.retry_after));
        Err(Undelivered { error, ..telling.expect("there is an address") })
    }

    fn post(&self, url: &str, table: &str, bundle: &[u8]) -> Result<Receipt, Undelivered> {
        #[derive(Deserialize)]
        struct Failure {
            error: String,
            code: String,
        }
        /// A link must carry at least this much in a second.
        const SLOWEST_BYTES: usize = 16 << 10;
        let failed =
            |why: &dyn std::fmt::Display| Undelivered::because(format_args!("{url}: {why}"));
        let sending = ANSWER_TIMEOUT + Duration::from_secs((bundle.len() / SLOWEST_BYTES) as u64);
        let mut request = self
            .client
            .post(format!("{url}/v1/tables/{}/events", utf8_percent_encode(table, IN_PATH)))
            .config()
            .timeout_send_body(Some(sending.min(BODY_TIMEOUT)))
            .build()
            .content_type(bundle::MEDIA_TYPE)
            .header("Content-Encoding", "zstd");
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let mut response = request.send(bundle).map_err(|why| failed(&why))?;
        let body = response.body_mut().read_to_vec().map_err(|why| failed(&why))?;
        let status = response.status();
        if status.is_success() {
            return serde_json::from_slice(&body)
                .map_err(|_| failed(&"the answer is not a receipt"));
        }
        let Failure { error, code } = serde_json::from_slice(&body)
            .unwrap_or(Failure { error: status.to_string(), code: "unavailable".into() });
        let seconds =
            response.headers().get("Retry-After").and_then(|it| it.to_str().ok()?.parse().ok());
        Err(Undelivered {
            status: Some((status.as_u16(), code)),
            retry_after: Duration::from_secs(seconds.unwrap_or(0).min(LONGEST_RETRY_AFTER)),
            ..failed(&error)
        })
    }
}
