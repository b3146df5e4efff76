//! How commands reach a running server: a Unix socket in `.penstock/` that only its user can open.
//! A connection carries one request. Messages are lines of JSON, and rows are an Arrow stream.

mod client;
mod host;

use std::io::{BufRead, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use penstock_project::STATE_FOLDER;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use client::Client;
pub use host::Socket;

use crate::commands::{Order, Outcome};

/// Sent first, as another release may mean something else by a request.
const RELEASE: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
enum Request {
    Order(Order),
    /// One of the statements in `sql`.
    Query {
        sql: String,
        statement: usize,
    },
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Started {
        label: String,
        total: u64,
    },
    Advanced(u64),
    Said(String),
    /// An Arrow stream follows, and then the last message.
    Rows,
    Done(Outcome),
    Failed(String),
}

/// Relative to the project, which is the working directory: a socket's path must be short.
fn socket_path(environment: Option<&str>) -> PathBuf {
    let name = environment.map_or("default".into(), |it| format!("env-{}", it.replace('/', "%")));
    Path::new(STATE_FOLDER).join("servers").join(name)
}

fn send(mut stream: impl Write, message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

fn receive<T: DeserializeOwned>(stream: &mut impl BufRead) -> Result<T> {
    let line = stream.lines().next().context("the server stopped before it had answered")??;
    Ok(serde_json::from_str(&line)?)
}
