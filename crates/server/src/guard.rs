//! Who is calling. Without a token, only programs on this machine may, and a web page in its
//! browser is not one of them.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail};
use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use penstock_engine::{Credential, Engine, Verifier};
use penstock_project::Listeners;
use subtle::ConstantTimeEq;

use crate::failure::{Code, Failure};

/// They tell nothing of the project, and a load balancer has no token.
const PUBLIC_PATHS: [&str; 3] = ["/healthz", "/readyz", "/openapi.json"];

/// Of one address.
#[derive(Clone)]
pub(crate) struct Guard {
    token: Option<String>,
    is_on_loopback: bool,
}

/// The rest of an `Authorization` header of this scheme.
pub(crate) fn authorization<'a>(header: Option<&'a str>, scheme: &str) -> Option<&'a str> {
    header?.split_once(' ').filter(|it| it.0.eq_ignore_ascii_case(scheme)).map(|it| it.1.trim())
}

impl Guard {
    pub fn new(settings: &Listeners, has_roles: bool, addresses: &[SocketAddr]) -> Result<Self> {
        let token = settings.token.clone().transpose()?;
        match addresses.iter().find(|address| !address.ip().is_loopback()) {
            Some(open) if token.is_none() && !has_roles => bail!(
                "other machines can reach {open}, so it needs a token\n\
                 help: add token = \"${{PENSTOCK_TOKEN}}\" to the settings and set that variable, or listen on 127.0.0.1"
            ),
            open => Ok(Guard { token, is_on_loopback: open.is_none() }),
        }
    }

    /// A relay has no engine, and so no roles.
    fn holder_of(&self, secret: &str, engine: Option<&Engine>) -> Option<Credential> {
        let is_own =
            self.token.as_ref().is_some_and(|it| it.as_bytes().ct_eq(secret.as_bytes()).into());
        is_own.then_some(Credential::Owner).or_else(|| engine?.identify(secret))
    }

    pub fn anonymous(&self, engine: Option<&Engine>) -> Option<Credential> {
        let is_open = self.is_on_loopback && self.token.is_none();
        Some(Credential::Anonymous)
            .filter(|it| is_open && engine.is_none_or(|engine| engine.rights(it).is_ok()))
    }

    pub fn identify(&self, secret: Option<&str>, engine: &Engine) -> Option<Credential> {
        secret
            .and_then(|it| self.holder_of(it, Some(engine)))
            .or_else(|| self.anonymous(Some(engine)))
    }

    /// What checks a user's password, and who it is if that passes. A name that no token has goes
    /// with the server's own, or is asked for a password all the same.
    pub fn verifier(&self, user: &str, engine: &Engine) -> (Option<Credential>, Verifier) {
        let owners = Verifier::new(user, self.token.as_deref().unwrap_or_default());
        match engine.verifier(user) {
            Some((credential, verifier)) => (Some(credential), verifier),
            None => (self.token.as_ref().map(|_| Credential::Owner), owners),
        }
    }

    /// `None` for a path that needs nothing.
    pub fn check(
        &self,
        request: &Request,
        engine: Option<&Engine>,
    ) -> Result<Option<Credential>, Failure> {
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
        let secret = authorization(header(AUTHORIZATION.as_str()), "bearer");
        if let Some(holder) = secret.and_then(|it| self.holder_of(it, engine)) {
            return Ok(Some(holder));
        }
        // Another site can point its own name at this machine, and is then the same origin.
        if self.is_on_loopback && !host.is_none_or(names_loopback) {
            return Err(Failure::new(
                Code::Forbidden,
                "without a token, Host must be localhost or a loopback address",
            ));
        }
        match self.anonymous(engine) {
            None if !PUBLIC_PATHS.contains(&request.uri().path()) => Err(Failure::new(
                Code::Unauthorized,
                "send a valid token as `Authorization: Bearer TOKEN`",
            )),
            caller => Ok(caller),
        }
    }
}

fn names_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse::<IpAddr>().is_ok_and(|it| it.is_loopback())
    })
}
