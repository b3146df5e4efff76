use std::io::{BufReader, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use arrow::ipc::reader::StreamReader;
use penstock_engine::Progress;

use super::{RELEASE, Reply, Request, receive, send, socket_path};
use crate::arguments::Output;
use crate::commands::{Order, Outcome};
use crate::output;

pub struct Client(PathBuf);

impl Client {
    /// `None` if no server of this user has the project open.
    pub fn find(environment: Option<&str>) -> Result<Option<Self>> {
        use ErrorKind::{
            ConnectionRefused, InvalidInput, NotADirectory, NotFound, PermissionDenied,
        };
        let path = socket_path(environment);
        match UnixStream::connect(&path) {
            Err(it)
                if matches!(
                    it.kind(),
                    NotFound | NotADirectory | ConnectionRefused | PermissionDenied | InvalidInput
                ) =>
            {
                Ok(None)
            }
            connected => Ok(connected.map(|_| Some(Client(path)))?),
        }
    }

    fn ask(&self, request: &Request) -> Result<BufReader<UnixStream>> {
        let stream = UnixStream::connect(&self.0).context("the server has stopped")?;
        send(&stream, &(RELEASE, request))?;
        Ok(BufReader::with_capacity(256 << 10, stream))
    }

    pub fn order(&self, order: Order, progress: &dyn Progress) -> Result<Outcome> {
        outcome(&mut self.ask(&Request::Order(order))?, progress)
    }

    /// Prints the rows, and returns the notes on them.
    pub fn query(&self, sql: &str, statement: usize, output: Output) -> Result<String> {
        let mut stream = self.ask(&Request::Query { sql: sql.into(), statement })?;
        if let Reply::Failed(error) = receive(&mut stream)? {
            bail!(error);
        }
        let (mut rows, mut notes) = (StreamReader::try_new(stream, None)?, None);
        let schema = rows.schema();
        // The last message is read before the output is finished, so an error leaves it unfinished.
        let mut batches = std::iter::from_fn(|| match rows.next() {
            Some(batch) => Some(batch.context("the server stopped before it had answered")),
            None => {
                outcome(rows.get_mut(), &()).map(|done| notes = Some(done.stderr)).err().map(Err)
            }
        });
        output::write(schema, &mut batches, output)?;
        Ok(notes.unwrap_or_default())
    }
}

fn outcome(stream: &mut BufReader<UnixStream>, progress: &dyn Progress) -> Result<Outcome> {
    loop {
        match receive(stream)? {
            Reply::Started { label, total } => progress.start(&label, total),
            Reply::Advanced(amount) => progress.advance(amount),
            Reply::Said(lines) => progress.say(&lines),
            Reply::Done(outcome) => return Ok(outcome),
            Reply::Failed(error) => return Err(anyhow!(error)),
            Reply::Rows => bail!("the server sent rows out of turn"),
        }
    }
}
