//! A thread that reads one database. Its calls can wait for long, so nobody waits for it to end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use penstock_project::{Replica, Table};
use penstock_store::ReplicaState;
use penstock_timeline::{Clock, Instant};

use crate::client::{Address, Client};
use crate::{setup, slot, snapshot, stream};

pub struct Subscription {
    pub address: Address,
    pub slot: String,
    pub publication: String,
    pub tables: Vec<Wanted>,
    /// A transaction that is larger as JSON is not held in memory; its tables are copied again.
    pub most_bytes: usize,
    pub clock: Arc<dyn Clock>,
}

pub struct Wanted {
    pub table: Table,
    pub state: Option<ReplicaState>,
    pub is_copied_again: bool,
}

impl Wanted {
    pub fn replica(&self) -> &Replica {
        self.table.replica.as_ref().expect("only copies are wanted")
    }
}

/// Tables go by their position in the subscription.
pub enum Event {
    /// Its rows follow, up to [`Event::SnapshotEnd`].
    Snapshot(usize, ReplicaState),
    Rows(Vec<u8>),
    SnapshotEnd,
    Changes(Changes),
    Notice(usize, String),
    Waiting(String),
    /// It must be remembered, as it no longer shows once the database has written enough.
    GoneBack(usize),
}

/// Whole transactions.
pub struct Changes {
    /// For each table, its lines and where it then stands.
    pub tables: Vec<(Vec<u8>, ReplicaState)>,
    /// All that was committed by this time has now been given.
    pub through: Option<Instant>,
}

/// Dropping it stops the thread.
pub struct Feed {
    events: Receiver<Result<Event>>,
    shared: Arc<Shared>,
}

#[derive(Default)]
pub(crate) struct Shared {
    pub stored: AtomicU64,
    /// What the database is known to have been told of that.
    pub confirmed: AtomicU64,
    pub is_dropped: AtomicBool,
}

pub(crate) struct Outlet {
    pub events: SyncSender<Result<Event>>,
    pub shared: Arc<Shared>,
}

impl Outlet {
    pub fn check_reader(&self) -> Result<()> {
        anyhow::ensure!(!self.shared.is_dropped.load(Ordering::Relaxed), "nobody is reading");
        Ok(())
    }

    pub fn send(&self, event: Event) -> Result<()> {
        self.events.send(Ok(event)).map_err(|_| anyhow!("nobody is reading"))
    }
}

impl Feed {
    pub fn start(mut subscription: Subscription) -> Result<Self> {
        let ((sender, events), shared) = (sync_channel(1), Arc::<Shared>::default());
        let outlet = Outlet { events: sender, shared: shared.clone() };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let work = move || {
            let error = loop {
                if let Err(error) = runtime.block_on(session(&mut subscription, &outlet)) {
                    break error;
                }
            };
            let _ = outlet.events.send(Err(error));
        };
        std::thread::Builder::new().name("postgres".into()).spawn(work)?;
        Ok(Feed { events, shared })
    }

    pub fn next(&self, patience: Duration) -> Result<Option<Event>> {
        match self.events.recv_timeout(patience) {
            Err(RecvTimeoutError::Timeout) => Ok(None),
            event => event.context("its reader has stopped")?.map(Some),
        }
    }

    /// Lets the database forget what comes before `next`. Says whether it has been told.
    pub fn confirm(&self, next: u64) -> bool {
        self.shared.stored.store(next, Ordering::Relaxed);
        self.shared.confirmed.load(Ordering::Relaxed) >= next
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.shared.is_dropped.store(true, Ordering::Relaxed);
    }
}

/// It ends without an error when a table must be copied again.
async fn session(subscription: &mut Subscription, outlet: &Outlet) -> Result<()> {
    let mut control = Client::connect(&subscription.address, false)?;
    let stream = setup::check_server(&mut control, subscription)?;
    let mut replication = setup::connect_for_replication(&mut control, subscription)?;
    let copies = setup::copies(&mut control, subscription)?;
    slot::check(&mut control, subscription, &stream, outlet)?;
    for (at, (copy, wanted)) in copies.iter().zip(&mut subscription.tables).enumerate() {
        for column in &copy.missing {
            outlet.send(Event::Notice(
                at,
                format!("{} has no column `{column}`", wanted.replica()),
            ))?;
        }
        wanted.is_copied_again |= wanted.state.as_ref().is_none_or(|it| !copy.continues(it));
        wanted.state.iter_mut().for_each(|it| it.partitions = copy.partition_files());
    }
    if subscription.tables.iter().any(|it| it.is_copied_again) {
        slot::await_transactions(&mut control, outlet)?;
        snapshot::take(&mut replication, subscription, &copies, &stream, outlet)?;
        if subscription.tables.iter().any(|it| it.is_copied_again) {
            return Ok(());
        }
    }
    stream::follow([control, replication], subscription, &copies, outlet).await
}
