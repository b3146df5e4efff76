//! Who asks a query, and for how long.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use penstock_query::{STACK_BYTES, Stop};
use penstock_store::threads::lock;

use crate::workloads::{Limits, Turn};
use crate::{Credential, Engine, Fault, Rights};

/// For one query.
#[derive(Clone)]
pub struct Caller {
    pub stop: Stop,
    /// When the caller must call [`Caller::end`], if the query has not ended.
    pub deadline: Option<Instant>,
    pub(crate) interface: &'static str,
    pub(crate) rights: Rights,
    /// `None` for the user who runs Penstock, who also reads files and skips queues and the cache.
    pub(crate) limits: Option<Limits>,
    /// The place of a query that has begun to give rows.
    pub(crate) turn: Arc<Mutex<Option<Turn>>>,
}

impl Caller {
    pub fn command_line() -> Self {
        Caller {
            stop: Stop::new(),
            deadline: None,
            interface: "cli",
            rights: Rights::OWNER,
            limits: None,
            turn: Arc::default(),
        }
    }

    /// Stops the query, and frees its place even if nobody reads its rows.
    pub fn end(&self) {
        self.stop.cancel();
        lock(&self.turn).take();
    }

    /// Why the query was stopped.
    pub fn interruption(&self) -> anyhow::Error {
        match self.limits.filter(|_| self.deadline.is_some_and(|it| it <= Instant::now())) {
            Some(Limits { time, .. }) => {
                Fault::Timeout.error(format!("the query was stopped at its time limit of {time:?}"))
            }
            None => Fault::Cancelled.error("the query was cancelled"),
        }
    }

    /// For the thread that is to call the engine.
    pub fn thread() -> std::thread::Builder {
        std::thread::Builder::new().stack_size(STACK_BYTES)
    }

    /// Such a thread, which nobody joins. It does not end before it is detached: glibc can read the
    /// freed stack of one that ends just then (its bug 19951).
    pub fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
        let (_attached, detached) = std::sync::mpsc::channel::<()>();
        let thread = Self::thread().spawn(move || {
            work();
            let _ = detached.recv();
        });
        thread.map(drop)
    }
}

impl Engine {
    /// `patience` can only shorten the time that its role allows.
    pub fn caller(
        &self,
        interface: &'static str,
        credential: &Credential,
        patience: Option<Duration>,
    ) -> Result<Caller> {
        let rights = self.rights(credential)?;
        let mut limits = Limits::of(self.settings(), rights.role());
        limits.time = limits.time.min(patience.unwrap_or(Duration::MAX));
        let deadline = Instant::now().checked_add(limits.time);
        Ok(Caller { deadline, interface, rights, limits: Some(limits), ..Caller::command_line() })
    }
}
