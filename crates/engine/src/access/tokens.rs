//! The tokens of roles. The lake holds only their hashes.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::{hmac, pbkdf2};
use penstock_project::{Diagnostic, Role};
use penstock_store::threads::lock;
use penstock_store::{read_json, write_json};
use penstock_timeline::Instant;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::{Credential, Engine, Time};

const PATH: &str = "_access/tokens.json";
const FORMAT: u32 = 1;
/// PostgreSQL's clients send it as the user's name.
const LONGEST_NAME: usize = 63;

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    tokens: Vec<Token>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Token {
    pub(crate) name: String,
    pub(crate) role: String,
    pub(crate) values: BTreeMap<String, Box<RawValue>>,
    created_at: Instant,
    expires_at: Option<Instant>,
    pub(super) sha256: String,
    scram: Verifier,
}

#[derive(Serialize)]
pub struct TokenSummary {
    pub name: String,
    pub role: String,
    pub values: BTreeMap<String, Box<RawValue>>,
    pub created_at: Time,
    pub expires_at: Option<Time>,
}

/// What checks a password under SCRAM-SHA-256 (RFC 5802), in hexadecimal.
#[derive(Clone, Serialize, Deserialize)]
pub struct Verifier {
    pub salt: String,
    pub iterations: NonZeroU32,
    pub stored_key: String,
    pub server_key: String,
}

impl Verifier {
    /// The salt follows from the name, so it does not tell whether there is such a user.
    pub fn new(user: &str, password: &str) -> Self {
        let (salt, mut salted) = (digest(&SHA256, user.as_bytes()), [0; 32]);
        let (salt, iterations) = (&salt.as_ref()[..16], const { NonZeroU32::new(4096).unwrap() });
        pbkdf2::derive(
            pbkdf2::PBKDF2_HMAC_SHA256,
            iterations,
            salt,
            password.as_bytes(),
            &mut salted,
        );
        let key = |label: &[u8]| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &salted), label);
        Verifier {
            salt: hex::encode(salt),
            iterations,
            stored_key: sha256(key(b"Client Key").as_ref()),
            server_key: hex::encode(key(b"Server Key")),
        }
    }
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

/// A number stays text, which a comparison reads in the column's type. As a number it would make
/// a text column numeric, and then `042` would equal `42`.
fn value_of(text: &str) -> Result<Box<RawValue>> {
    match text.starts_with(['[', '"']) || text == "true" || text == "false" {
        true => serde_json::from_str(text).with_context(|| format!("`{text}` is not JSON")),
        false => Ok(to_raw_value(text)?),
    }
}

fn parameters(role: &Role) -> impl Iterator<Item = &String> {
    role.filters.values().flat_map(|it| &it.parameters)
}

impl Token {
    pub(super) fn missing_value<'a>(&self, role: &'a Role) -> Option<&'a String> {
        parameters(role).find(|it| !self.values.contains_key(*it))
    }
}

impl Engine {
    pub(super) fn valid_token(&self, is_wanted: impl Fn(&Token) -> bool) -> Option<Arc<Token>> {
        let found = lock(&self.tokens).iter().find(|it| is_wanted(it)).cloned();
        found.filter(|it| it.expires_at.is_none_or(|end| self.session.lake.clock.now() < end))
    }

    pub fn identify(&self, secret: &str) -> Option<Credential> {
        let hash = sha256(secret.as_bytes());
        self.valid_token(|it| it.sha256 == hash).map(|_| Credential::Token(hash))
    }

    /// Who a user would be, and what checks that.
    pub fn verifier(&self, user: &str) -> Option<(Credential, Verifier)> {
        let token = self.valid_token(|it| it.name == user)?;
        Some((Credential::Token(token.sha256.clone()), token.scram.clone()))
    }

    /// From now on, these are the ones that count.
    pub(crate) fn read_tokens(&self) -> Result<Vec<Token>> {
        let lake = &self.session.lake;
        let stored = lake.runtime.block_on(read_json(&*lake.storage, &PATH.into(), FORMAT))?;
        let tokens = stored.map(|it: Stored| it.tokens).unwrap_or_default();
        *lock(&self.tokens) = tokens.iter().cloned().map(Arc::new).collect();
        Ok(tokens)
    }

    fn write_tokens(&self, tokens: Vec<Token>) -> Result<()> {
        let (lake, stored) = (&self.session.lake, Stored { format: FORMAT, tokens });
        self.writer()?;
        let written = lake.runtime.block_on(write_json(&*lake.storage, &PATH.into(), &stored));
        // A write that failed may have landed.
        self.read_tokens().and(Ok(written?))
    }

    /// Gives the secret, which nothing can show again. `lifetime` is in microseconds.
    pub fn create_token(
        &self,
        name: &str,
        role: &str,
        values: &[(String, String)],
        lifetime: Option<i64>,
    ) -> Result<String> {
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "_-.@".contains(it);
        ensure!(
            (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(is_plain),
            "a token's name has up to {LONGEST_NAME} letters, digits and `_-.@`"
        );
        let Some(granted) = self.roles.get(role) else {
            let message = format!("the settings in use have no [roles.{role}]");
            bail!(Diagnostic::new(message).suggest(role, self.roles.keys()));
        };
        let mut tokens = self.read_tokens()?;
        ensure!(tokens.iter().all(|it| it.name != name), "there is a token `{name}` already");
        let mut random = [0; 24];
        aws_lc_rs::rand::fill(&mut random)?;
        let (secret, now) = (format!("pst_{}", hex::encode(random)), self.session.lake.clock.now());
        let values = values.iter().map(|(name, text)| Ok((name.clone(), value_of(text)?)));
        let token = tokens.push_mut(Token {
            name: name.into(),
            role: role.into(),
            values: values.collect::<Result<_>>()?,
            created_at: now,
            expires_at: lifetime.map(|it| now.saturating_add(it)),
            sha256: sha256(secret.as_bytes()),
            scram: Verifier::new(name, &secret),
        });
        if let Some(missing) = token.missing_value(granted) {
            bail!("the filters of `{role}` need a value: add --set {missing}=VALUE");
        }
        if let Some(unused) =
            token.values.keys().find(|it| parameters(granted).all(|used| used != *it))
        {
            bail!("no filter of `{role}` has ${unused}, so it would restrict nothing");
        }
        self.write_tokens(tokens).map(|()| secret)
    }

    pub fn revoke_token(&self, name: &str) -> Result<()> {
        let mut tokens = self.read_tokens()?;
        let Some(at) = tokens.iter().position(|it| it.name == name) else {
            let known = tokens.iter().map(|it| &it.name);
            bail!(Diagnostic::new(format!("there is no token `{name}`")).suggest(name, known));
        };
        tokens.remove(at);
        self.write_tokens(tokens)
    }

    pub fn list_tokens(&self) -> Result<Vec<TokenSummary>> {
        let summary = |Token { name, role, values, created_at, expires_at, .. }| TokenSummary {
            name,
            role,
            values,
            created_at: Time(created_at),
            expires_at: expires_at.map(Time),
        };
        Ok(self.read_tokens()?.into_iter().map(summary).collect())
    }
}
