//! A connection's first messages: TLS, a request to cancel, and SCRAM.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use penstock_engine::Credential;
use penstock_store::threads::lock;
use pgwire::api::auth::sasl::scram::{ScramSecret, ScramServerAuth};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

use super::failure::{UNSUPPORTED, coded, report};
use super::messages::{Fields, Message, put, read_body, texts};
use super::settings::Settings;
use super::{Running, Shared};
use crate::listen::Stream;

const CANCEL: i32 = 80_877_102;
const TLS: i32 = 80_877_103;
const GSSAPI: i32 = 80_877_104;
/// As in PostgreSQL, for what comes before the log-in.
const MAX_BYTES: usize = 10_000;
const MECHANISM: &str = "SCRAM-SHA-256";

pub(super) struct Login {
    pub credential: Credential,
    pub user: String,
    pub settings: Settings,
    pub running: Arc<Running>,
}

/// `None` if the connection ends here.
pub(super) async fn greet(
    stream: TcpStream,
    mut tls: Option<TlsAcceptor>,
    shared: &Shared,
) -> Result<Option<(Stream, Login)>> {
    // Nothing is read ahead, so no plain text can pass for part of the TLS stream.
    let mut stream = Either::Left(stream);
    loop {
        let body = read_body(&mut stream, MAX_BYTES).await?;
        let mut fields = Fields(&body);
        stream = match (fields.int()?, stream) {
            (TLS, Either::Left(mut plain)) if let Some(tls) = tls.take() => {
                plain.write_all(b"S").await?;
                Either::Right(Box::new(tls.accept(plain).await?))
            }
            (TLS | GSSAPI, mut stream) => stream.write_all(b"N").await.map(|()| stream)?,
            (CANCEL, mut stream) => {
                let running =
                    lock(&shared.running).get(&fields.array()?).and_then(|it| it.upgrade());
                running.and_then(|it| lock(&it).clone()).inspect(|it| it.cancel());
                return Ok(stream.shutdown().await.map(|()| None)?);
            }
            (version, mut stream) => {
                let mut out = Vec::new();
                let login = match tls {
                    Some(_) => Err(coded("28000", "this server takes only connections with TLS")),
                    None => log_in(&mut stream, version, fields, shared, &mut out).await,
                };
                login.as_ref().inspect_err(|it| put(&mut out, b'E', &report("FATAL", it))).ok();
                send(&mut stream, &mut out).await?;
                return Ok(Some((stream, login?)));
            }
        };
    }
}

async fn send(stream: &mut Stream, out: &mut Vec<u8>) -> Result<()> {
    stream.write_all(&std::mem::take(out)).await?;
    Ok(stream.flush().await?)
}

fn ask(out: &mut Vec<u8>, step: u32, data: &[u8]) {
    put(out, b'R', &[&step.to_be_bytes(), data].concat());
}

async fn log_in(
    stream: &mut Stream,
    version: i32,
    mut fields: Fields<'_>,
    shared: &Shared,
    out: &mut Vec<u8>,
) -> Result<Login> {
    ensure!(version >> 16 == 3, coded(UNSUPPORTED, "only version 3 of the protocol is supported"));
    let mut given = Vec::new();
    while let name = fields.text()?
        && !name.is_empty()
    {
        given.push((name, fields.text()?));
    }
    let extensions =
        Vec::from_iter(given.iter().map(|it| it.0).filter(|it| it.starts_with("_pq_.")));
    if version != 3 << 16 || !extensions.is_empty() {
        let head = [3 << 16, extensions.len() as u32].map(u32::to_be_bytes);
        put(out, b'v', &[head.as_flattened(), &texts(extensions)].concat());
    }
    let user = given.iter().find(|it| it.0 == "user").context("no user is named")?.1;
    let engine = shared.queries.service.engine();
    let (mut settings, anonymous) =
        (Settings::new(engine.zone(), &given)?, shared.guard.anonymous(Some(&engine)));
    let credential = match anonymous {
        Some(anonymous) => anonymous,
        None => {
            let (credential, verifier) = shared.guard.verifier(user, &engine);
            drop(engine);
            let secret = ScramSecret::Verifier {
                salt: hex::decode(verifier.salt)?,
                iterations: verifier.iterations.get() as usize,
                stored_key: hex::decode(verifier.stored_key)?,
                server_key: hex::decode(verifier.server_key)?,
            };
            let Some((credential, proof)) = credential.zip(scram(stream, secret, out).await.ok())
            else {
                bail!(coded(
                    "28P01",
                    format!("password authentication failed for user \"{user}\"")
                ));
            };
            ask(out, 12, proof.as_bytes());
            credential
        }
    };
    let (running, mut key) = (Arc::default(), [0; 8]);
    aws_lc_rs::rand::fill(&mut key)?;
    // Its first half shows as a process id.
    key[0] &= 0x7f;
    let mut all = lock(&shared.running);
    all.retain(|_, it| it.strong_count() > 0);
    all.insert(key, Arc::downgrade(&running));
    ask(out, 0, &[]);
    settings.announce(out);
    put(out, b'K', &key);
    put(out, b'Z', b"I");
    Ok(Login { credential, user: user.into(), settings, running })
}

/// Gives the server's own proof, if the client's holds.
async fn scram(stream: &mut Stream, secret: ScramSecret, out: &mut Vec<u8>) -> Result<String> {
    ask(out, 10, &texts([MECHANISM, ""]));
    send(stream, out).await?;
    let first = Message::read(stream, MAX_BYTES).await?;
    let mut fields = Fields(&first.body);
    ensure!(fields.text()? == MECHANISM, "another mechanism");
    let (challenge, check) = ScramServerAuth::new()
        .on_client_first_message_with_secret(fields.value()?.unwrap_or_default(), secret)?;
    ask(out, 11, challenge.as_bytes());
    send(stream, out).await?;
    let proof = check.on_client_final_message(&Message::read(stream, MAX_BYTES).await?.body)?;
    // RFC 5802: a failure can also come as the last message.
    ensure!(proof.starts_with("v="), "a wrong password");
    Ok(proof)
}
