//! Who may call. Without a token, only programs on this machine may, and a web page in its
//! browser is not one of them.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail};
use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use penstock_project::HttpSettings;
use subtle::ConstantTimeEq;

use crate::failure::{Code, Failure};

/// They tell nothing of the project, and a load balancer has no token.
const PUBLIC_PATHS: [&str; 3] = ["/healthz", "/readyz", "/openapi.json"];

pub(crate) struct Guard {
    token: Option<String>,
    is_on_loopback: bool,
}

impl Guard {
    pub fn new(settings: &HttpSettings, addresses: &[SocketAddr]) -> Result<Self> {
        let token = settings.token.clone().transpose()?;
        let is_on_loopback = addresses.iter().all(|address| address.ip().is_loopback());
        if !is_on_loopback && token.is_none() {
            bail!(
                "other machines can reach {}, so it needs a token\n\
                 help: add token = \"${{PENSTOCK_TOKEN}}\" to the settings and set that variable, or listen on 127.0.0.1",
                settings.address
            );
        }
        Ok(Guard { token, is_on_loopback })
    }

    pub fn check(&self, request: &Request) -> Result<(), Failure> {
        let header = |name: &str| request.headers().get(name).map(|it| it.to_str().unwrap_or("?"));
        let host = header(HOST.as_str());
        // A browser's own word comes first: behind a proxy, Host is not the name that it used.
        let is_cross_site = match (header("sec-fetch-site"), header(ORIGIN.as_str())) {
            (Some(site), _) => !matches!(site, "same-origin" | "none"),
            (None, Some(origin)) => origin.split_once("://").is_none_or(|(_, it)| Some(it) != host),
            (None, None) => false,
        };
        if is_cross_site {
            return Err(Failure::new(
                Code::Forbidden,
                "requests from the pages of other sites are refused",
            ));
        }
        if self.bears_token(header(AUTHORIZATION.as_str())) {
            return Ok(());
        }
        // Another site can point its own name at this machine, and is then the same origin.
        if self.is_on_loopback && !host.is_none_or(names_loopback) {
            return Err(Failure::new(
                Code::Forbidden,
                "without a token, Host must be localhost or a loopback address",
            ));
        }
        if self.token.is_some() && !PUBLIC_PATHS.contains(&request.uri().path()) {
            return Err(Failure::new(
                Code::Unauthorized,
                "send the server's token as `Authorization: Bearer TOKEN`",
            ));
        }
        Ok(())
    }

    fn bears_token(&self, authorization: Option<&str>) -> bool {
        let given = authorization
            .and_then(|it| it.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        self.token.as_ref().zip(given).is_some_and(|(token, (_, given))| {
            token.as_bytes().ct_eq(given.trim().as_bytes()).into()
        })
    }
}

fn names_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse::<IpAddr>().is_ok_and(|it| it.is_loopback())
    })
}
