use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;

use crate::Caller;

/// A job that runs again and again on a thread of its own, until this is dropped.
pub(crate) struct Periodic {
    stop: Option<Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Periodic {
    pub fn start(
        period: Duration,
        mut job: impl FnMut() -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (stop, stopped) = channel();
        let thread = Caller::thread().spawn(move || {
            loop {
                // A bug in one round must not end the job for good. The panic has been printed.
                if let Ok(Err(error)) = catch_unwind(AssertUnwindSafe(&mut job)) {
                    tracing::error!("{error:#}");
                }
                if stopped.recv_timeout(period) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
        })?;
        Ok(Periodic { stop: Some(stop), thread: Some(thread) })
    }
}

impl Drop for Periodic {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
