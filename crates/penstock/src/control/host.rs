use std::fs::Permissions;
use std::io::{BufReader, BufWriter, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use penstock_engine::{Caller, Progress, Service, Statement};
use serde_json::value::RawValue;

use super::{RELEASE, Reply, Request, receive, send, socket_path};
use crate::commands::Outcome;
use crate::executor::Executor;
use crate::show;

/// Takes commands until it is dropped.
pub struct Socket(PathBuf);

impl Socket {
    /// The service holds the lake's lock, so a socket that is there is a dead server's.
    pub fn open(environment: Option<&str>, service: &Arc<Service>) -> Result<Self> {
        let path = socket_path(environment);
        let folder = path.parent().expect("it is in a folder");
        fs_err::create_dir_all(folder)?;
        fs_err::set_permissions(folder, Permissions::from_mode(0o700))?;
        let _ = fs_err::remove_file(&path);
        let listener = UnixListener::bind(&path)
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        let service = service.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let service = service.clone();
                let _ = Caller::spawn(move || {
                    let outcome = attend(&stream, &service);
                    let _ = send(
                        &stream,
                        &outcome.map_or_else(|it| Reply::Failed(format!("{it:#}")), Reply::Done),
                    );
                    let _ = stream.shutdown(Shutdown::Both);
                });
            }
        });
        Ok(Socket(path))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs_err::remove_file(&self.0);
    }
}

fn attend(stream: &UnixStream, service: &Service) -> Result<Outcome> {
    let (release, request): (String, Box<RawValue>) = receive(&mut BufReader::new(stream))?;
    ensure!(
        release == RELEASE,
        "the server that has this project open is Penstock {RELEASE}; restart it"
    );
    match serde_json::from_str(request.get())? {
        Request::Order(order) => {
            order.carry_out(&Executor::Server(service), &Relay(Mutex::new(stream)))
        }
        Request::Query { sql, statement } => {
            let statement =
                Statement::parse(&sql)?.into_iter().nth(statement).context("no such statement")?;
            query(stream, service, statement)
        }
    }
}

fn query(stream: &UnixStream, service: &Service, statement: Statement) -> Result<Outcome> {
    let (engine, caller) = (service.engine(), Caller::command_line());
    let (mut watched, stop) = (stream.try_clone()?, caller.stop.clone());
    // The client sends no more, so this returns when it has gone.
    std::thread::spawn(move || {
        let _ = watched.read(&mut [0]);
        stop.cancel();
    });
    let mut answer = engine.query(statement, &caller)?;
    send(stream, &Reply::Rows)?;
    let (schema, mut failure, mut out) = (answer.schema.clone(), None, BufWriter::new(stream));
    let mut batches =
        answer.by_ref().map_while(|batch| batch.map_err(|it| failure = Some(it)).ok().map(Ok));
    penstock_render::arrow_stream(&schema, &mut batches, &mut out)?;
    out.flush()?;
    failure.map_or(Ok(()), Err)?;
    Ok(Outcome {
        stderr: show::caveats(&answer.into_caveats(), engine.zone()),
        ..Outcome::default()
    })
}

/// Sends progress to the client. If that has gone, the work goes on.
struct Relay<'a>(Mutex<&'a UnixStream>);

impl Relay<'_> {
    fn tell(&self, reply: Reply) {
        let _ = self.0.lock().map(|stream| send(*stream, &reply));
    }
}

impl Progress for Relay<'_> {
    fn start(&self, label: &str, total: u64) {
        self.tell(Reply::Started { label: label.into(), total });
    }

    fn say(&self, lines: &str) {
        self.tell(Reply::Said(lines.into()));
    }

    fn advance(&self, amount: u64) {
        self.tell(Reply::Advanced(amount));
    }
}
