//! PostgreSQL's protocol, version 3.0. A task reads a connection's messages, so that a client which
//! leaves stops its query, and a thread of the connection's own answers them.

mod binary;
mod command;
mod dialect;
mod extended;
mod failure;
mod login;
mod messages;
mod rows;
mod session;
mod settings;
mod statements;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use penstock_engine::{Caller, Stop};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio_rustls::TlsAcceptor;

use crate::guard::Guard;
use crate::listen::HEAD_TIMEOUT;
use crate::queries::Queries;
use messages::{Message, Output};
use session::Session;

/// As for a query over HTTP, with room for its parameters.
const MAX_MESSAGE_BYTES: usize = 4 << 20;
const MESSAGES_AHEAD: usize = 8;

/// The query that a request to cancel would stop now.
type Running = Mutex<Option<Stop>>;

pub(crate) struct Shared {
    queries: Queries,
    guard: Guard,
    /// By the secret that each connection was given.
    running: Mutex<HashMap<[u8; 8], Weak<Running>>>,
}

impl Shared {
    pub fn new(queries: Queries, guard: Guard) -> Self {
        Shared { queries, guard, running: Mutex::default() }
    }
}

pub(crate) async fn converse(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    stopping: Stop,
    shared: Arc<Shared>,
) {
    let greeting = tokio::time::timeout(HEAD_TIMEOUT, login::greet(stream, tls, &shared));
    let Some(Ok(Ok(Some((stream, login))))) = stopping.run_until_cancelled(greeting).await else {
        return;
    };
    let (reader, writer) = tokio::io::split(stream);
    let ((messages, mut inbox), (ended, end), closed) =
        (mpsc::channel(MESSAGES_AHEAD), oneshot::channel::<()>(), Stop::new());
    let (output, _closes) = (
        Output::new(writer, shared.queries.runtime.clone(), closed.clone()),
        closed.clone().drop_guard(),
    );
    let answer = move || {
        let (mut session, _ended) = (Session::new(shared, login, output, closed), ended);
        while let Some(message) = inbox.blocking_recv()
            && session.handle(message).is_ok()
        {}
    };
    if Caller::spawn(answer).is_err() {
        return;
    }
    let read = async move {
        let mut reader = BufReader::new(reader);
        loop {
            match stopping.run_until_cancelled(Message::read(&mut reader, MAX_MESSAGE_BYTES)).await
            {
                // The session finishes what it has been sent.
                None => return true,
                Some(Ok(Message { kind: b'X', .. })) => return false,
                Some(Ok(message)) => drop(messages.send(Ok(message)).await),
                Some(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                    return messages.send(Err(error)).await.is_ok();
                }
                Some(Err(_)) => return false,
            }
        }
    };
    tokio::select! {
        _ = end => {}
        () = async { if read.await { std::future::pending().await } } => {}
    }
}
