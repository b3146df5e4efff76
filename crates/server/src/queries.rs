//! What every protocol needs to run a query.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use penstock_engine::{Caller, Credential, Engine, Service, Stop};
use tokio::runtime::Handle;
use tokio_util::sync::DropGuard;

/// One query's engine and caller. Dropping `wanted` stops the query.
pub(crate) struct Visit {
    pub engine: Arc<Engine>,
    pub caller: Caller,
    pub wanted: DropGuard,
}

#[derive(Clone)]
pub(crate) struct Queries {
    pub service: Arc<Service>,
    /// Keeps the time limits. Queries run on other threads, so it is never late.
    pub runtime: Handle,
}

impl Queries {
    /// The query also stops with `connection`.
    pub fn visit(
        &self,
        interface: &'static str,
        credential: &Credential,
        patience: Option<Duration>,
        connection: Option<&Stop>,
    ) -> Result<Visit> {
        let engine = self.service.engine();
        let mut caller = engine.caller(interface, credential, patience)?;
        caller.stop = connection.map_or(caller.stop, Stop::child_token);
        if let Some(deadline) = caller.deadline {
            let caller = caller.clone();
            self.runtime.spawn(async move {
                caller.stop.run_until_cancelled(tokio::time::sleep_until(deadline.into())).await;
                caller.end();
            });
        }
        Ok(Visit { engine, wanted: caller.stop.clone().drop_guard(), caller })
    }
}
