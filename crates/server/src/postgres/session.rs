//! One connection's state, and the messages that change it. Nothing is written, so a transaction
//! only keeps cursors and settings, and refuses statements after an error.

use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use penstock_engine::Stop;
use penstock_store::threads::lock;

use super::Shared;
use super::command::{self, Command, Parsed};
use super::extended::{Portal, Prepared};
use super::failure::{PROTOCOL_VIOLATION, TOO_LARGE, coded, report};
use super::login::Login;
use super::messages::{Fields, Message, Output, texts};
use super::rows::{Formats, describe};

const MAX_SAVEPOINTS: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(super) enum Transaction {
    Idle = b'I',
    Open = b'T',
    Failed = b'E',
}

pub(super) struct Session {
    pub shared: Arc<Shared>,
    pub login: Login,
    pub out: Output,
    pub closed: Stop,
    pub prepared: HashMap<String, Rc<Prepared>>,
    /// Cursors too.
    pub portals: HashMap<String, Portal>,
    transaction: Transaction,
    savepoints: Vec<String>,
    /// After an error, until the next Sync.
    is_skipping: bool,
}

impl Session {
    pub fn new(shared: Arc<Shared>, login: Login, out: Output, closed: Stop) -> Self {
        let (prepared, portals, savepoints, is_skipping) = Default::default();
        Session {
            shared,
            login,
            out,
            closed,
            prepared,
            portals,
            transaction: Transaction::Idle,
            savepoints,
            is_skipping,
        }
    }

    /// An error ends the connection.
    pub fn handle(&mut self, message: io::Result<Message>) -> io::Result<()> {
        let known = message.and_then(|it| match b"QPBDECSH".contains(&it.kind) {
            true => Ok(it),
            false => Err(io::Error::other("a message is of an unknown kind")),
        });
        let Message { kind, body } = known.inspect_err(|error| {
            self.out.put(b'E', &report("FATAL", &coded(PROTOCOL_VIOLATION, error)));
            let _ = self.out.flush();
        })?;
        let fields = &mut Fields(&body);
        let outcome = match kind {
            b'S' | b'H' => Ok(()),
            _ if self.is_skipping => return Ok(()),
            b'Q' => fields.text().and_then(|sql| self.simple_query(sql)),
            b'P' => self.parse(fields),
            b'B' => self.bind(fields),
            b'D' => self.describe(fields),
            b'E' => self.execute(fields),
            _ => self.close(fields),
        };
        *lock(&self.login.running) = None;
        if let Err(error) = &outcome {
            self.fail(error);
        }
        if matches!(kind, b'Q' | b'S') {
            self.is_skipping = false;
            if self.transaction == Transaction::Idle {
                self.end_transaction(true);
            }
            self.login.settings.announce(&mut self.out.unsent);
            self.out.put(b'Z', &[self.transaction as u8]);
        }
        if matches!(kind, b'Q' | b'S' | b'H') || outcome.is_err() || self.out.is_full() {
            self.out.flush()
        } else {
            Ok(())
        }
    }

    fn fail(&mut self, error: &Error) {
        self.out.put(b'E', &report("ERROR", error));
        self.is_skipping = true;
        match self.transaction {
            Transaction::Idle => self.end_transaction(false),
            _ => self.transaction = Transaction::Failed,
        }
    }

    fn end_transaction(&mut self, commits: bool) {
        self.transaction = Transaction::Idle;
        self.savepoints.clear();
        self.portals.retain(|_, it| it.is_held);
        self.login.settings.end_transaction(commits);
    }

    fn simple_query(&mut self, sql: &str) -> Result<()> {
        for parsed in command::parse(sql)? {
            let mut portal = Portal::new(
                Prepared::new(parsed, Vec::new(), 0).into(),
                Vec::new(),
                Formats::default(),
            );
            if let Some(columns) = self.open(&mut portal)? {
                describe(&mut self.out, Some(&columns), &portal.formats)?;
            }
            self.run(&mut portal, None)?;
        }
        Ok(())
    }

    pub fn check_transaction(&self, command: &Command) -> Result<()> {
        let ends = matches!(
            command,
            Command::Commit | Command::Rollback | Command::RollbackTo(_) | Command::Empty
        );
        let message =
            "current transaction is aborted, commands ignored until end of transaction block";
        ensure!(ends || self.transaction != Transaction::Failed, coded("25P02", message));
        Ok(())
    }

    fn warn(&mut self, message: &str) {
        self.out.put(b'N', &report("WARNING", &coded("01000", message)));
    }

    pub fn complete(&mut self, tag: &str) {
        self.out.put(b'C', &texts([tag]));
    }

    fn savepoint(&self, name: &str) -> Result<usize> {
        let found = self.savepoints.iter().rposition(|it| it == name);
        found.ok_or_else(|| coded("3B001", format!("savepoint \"{name}\" does not exist")))
    }

    /// Carries out a command that involves no rows.
    pub fn change(&mut self, Parsed { command, tag, wants_isolation }: &Parsed) -> Result<()> {
        let has_failed = self.transaction == Transaction::Failed;
        match command {
            Command::Begin => self.transaction = Transaction::Open,
            Command::Commit => self.end_transaction(!has_failed),
            Command::Rollback => self.end_transaction(false),
            Command::Savepoint(name) => {
                ensure!(
                    self.transaction != Transaction::Idle,
                    coded("25P01", "SAVEPOINT needs a transaction")
                );
                ensure!(
                    self.savepoints.len() < MAX_SAVEPOINTS,
                    coded(TOO_LARGE, "there are too many savepoints")
                );
                self.savepoints.push(name.clone());
            }
            Command::Release(name) => self.savepoints.truncate(self.savepoint(name)?),
            Command::RollbackTo(name) => {
                self.savepoints.truncate(self.savepoint(name)? + 1);
                self.transaction = Transaction::Open;
            }
            Command::Set { name, value, is_local } => {
                let warning = self.login.settings.set(name, value.as_deref(), *is_local)?;
                warning.inspect(|it| self.warn(it));
            }
            Command::ResetAll => self.login.settings.reset(),
            Command::DiscardAll => {
                self.login.settings.reset();
                (self.prepared, self.portals) = Default::default();
            }
            Command::Deallocate(None) => self.prepared.clear(),
            Command::Deallocate(Some(name)) => {
                self.prepared(name).map(|_| drop(self.prepared.remove(name)))?
            }
            Command::Close(None) => self.portals.clear(),
            Command::Close(Some(name)) => drop(self.take_portal(name)?),
            _ => {}
        }
        if *wants_isolation {
            self.warn("each statement sees its own snapshot, as under READ COMMITTED");
        }
        self.complete(if has_failed { "ROLLBACK" } else { tag });
        Ok(())
    }
}
