//! Events that arrive one request at a time: decoded, deduplicated, logged, and kept in the tail
//! until a flush.

mod admit;
mod budget;
mod commit;
mod contents;
mod entry;
mod keys;
mod messages;
mod request;
mod senders;
mod singles;
mod sources;
mod tombstones;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use bytes::Bytes;
use futures::channel::oneshot;
use penstock_store::threads::lock;
use penstock_store::{PartitionState, ReplicaState};
use penstock_timeline::Instant;
use penstock_wal::{Disk, GroupCommit, Log, Segments};
use penstock_wire::{Heartbeat, Parcel, Receipt};

pub use budget::Budget;
use budget::Lease;
use contents::Contents;
pub(crate) use contents::Sealed;
pub use contents::{Backlog, PinnedTable};
pub use request::{Intaker, Refusal, is_quick};
pub use senders::Sender;

use crate::Stored;
use commit::{Submission, Waiting};
use singles::Single;

/// One table of the process that writes: its snapshots, its tail and its log.
pub struct Intake {
    shared: Arc<Shared>,
    queue: Mutex<Queue>,
}

enum Queue {
    /// Many tables never get a request, so they get no thread.
    Unused,
    Open(GroupCommit<Waiting>),
    Closed,
}

struct Shared {
    contents: Mutex<Contents>,
    /// Of the memory that the tail takes.
    lease: Mutex<Lease>,
    budget: Arc<Budget>,
    log: Log,
    observer: Observer,
}

/// Where the logs of one lake are. Each is named by its table's id, so it is never recovered into
/// another table.
pub struct LogHome {
    pub disk: Arc<dyn Disk>,
    /// Tells these logs from those of another machine, and from lost ones.
    pub id: String,
    pub folder: PathBuf,
    /// A folder above `folder` that exists.
    pub root: PathBuf,
}

impl LogHome {
    fn read(&self, table_id: &str) -> Result<Segments> {
        Ok(Segments::read(&*self.disk, &self.folder.join(table_id))?)
    }

    pub fn read_all(&self) -> Result<HashMap<String, Segments>> {
        let ids = self.disk.list(&self.folder)?.into_iter().filter(|name| !name.starts_with('.'));
        ids.map(|id| Ok((id.clone(), self.read(&id)?))).collect()
    }
}

/// Told of each request that is stored, whether or not its sender still waits.
pub type Observer = Box<dyn Fn(&Receipt) + Send + Sync>;

impl Intake {
    /// Recovers what was acknowledged, but is not in `stored`.
    pub fn open(
        stored: Stored,
        home: &LogHome,
        budget: &Arc<Budget>,
        observer: Observer,
    ) -> Result<Self> {
        let segments = home.read(&stored.appended.id)?;
        let keys = keys::Keys::read(&stored.appended)?;
        let contents = Contents::new(stored, &home.id, keys).replay(&segments)?;
        let log = Log::resume(home.disk.clone(), &home.root, &segments, contents.last)?;
        let (contents, lease) = (Mutex::new(contents), Mutex::new(budget.lease()));
        let shared = Arc::new(Shared { contents, lease, budget: budget.clone(), log, observer });
        shared.change(|_| ());
        Ok(Intake { shared, queue: Mutex::new(Queue::Unused) })
    }

    pub fn pin(&self) -> PinnedTable {
        lock(&self.shared.contents).pin()
    }

    pub fn stored(&self) -> Stored {
        lock(&self.shared.contents).stored.clone()
    }

    /// Whether the table has ever had a request.
    pub fn has_producers(&self) -> bool {
        let contents = lock(&self.shared.contents);
        contents.last > 0 || !contents.stored.appended.ledger.flushed.is_empty()
    }

    pub fn backlog(&self) -> Option<Backlog> {
        lock(&self.shared.contents).backlog()
    }

    /// Decodes a request on this thread. The answer comes once it is durable and can be queried.
    pub fn submit(
        &self,
        intaker: Arc<Intaker>,
        parcel: Parcel,
    ) -> impl Future<Output = Result<Receipt, Refusal>> + use<> {
        let ((reply, answer), mut lease) = (oneshot::channel(), self.shared.budget.lease());
        let waiting = match parcel {
            Parcel::Events(request)
                if intaker.is_single(&request) && lease.grow(request.body.len()).is_ok() =>
            {
                Some(Waiting::Single(Single { intaker, request, lease, reply }))
            }
            parcel => {
                let contents = lock(&self.shared.contents);
                let maker = intaker.maker(&contents.stored, contents.floor);
                let received_to = contents.sources.received_to(&parcel);
                drop(contents);
                Submission::of(intaker.decode(parcel, received_to, &maker, lease), reply)
                    .map(Waiting::Decoded)
            }
        };
        self.await_answer(waiting, answer)
    }

    /// The same for whole transactions of the table's source, as JSON lines, and where they end.
    pub fn submit_changes(
        &self,
        intaker: &Intaker,
        (source, lines): (&str, Bytes),
        state: ReplicaState,
    ) -> impl Future<Output = Result<Receipt, Refusal>> + use<> {
        let ((reply, answer), maker) = (oneshot::channel(), intaker.maker(&self.stored(), None));
        let decoded =
            intaker.decode_changes(source, lines, state, &maker, self.shared.budget.lease());
        self.await_answer(Submission::of(decoded, reply).map(Waiting::Decoded), answer)
    }

    /// With what is only in the log.
    pub fn replica(&self) -> Option<ReplicaState> {
        lock(&self.shared.contents).replica()
    }

    fn await_answer(
        &self,
        waiting: Option<Waiting>,
        answer: oneshot::Receiver<Result<Receipt, Refusal>>,
    ) -> impl Future<Output = Result<Receipt, Refusal>> + use<> {
        let is_open = waiting.is_none_or(|waiting| self.enqueue(waiting));
        let lost = move |_| {
            Err(if is_open {
                Refusal::Failed("the log has stopped".into())
            } else {
                Refusal::Closed
            })
        };
        async move { answer.await.unwrap_or_else(lost) }
    }

    /// With what is only in the log.
    pub fn partitions(&self) -> Vec<PartitionState> {
        lock(&self.shared.contents)
            .sources
            .0
            .values()
            .filter_map(|it| it.partition.clone())
            .collect()
    }

    /// All time is open until this sender is heard, or `source_timeout` has passed.
    pub fn expect_sender(&self, name: String, now: Instant) {
        lock(&self.shared.contents).senders.expect(name, now);
    }

    pub fn hear(&self, heartbeat: &Heartbeat, now: Instant, source_timeout: i64) {
        let mut contents = lock(&self.shared.contents);
        contents.senders.hear(heartbeat, now, source_timeout);
        heartbeat.gone.iter().for_each(|generation| contents.sources.mark_gone(generation, now));
    }

    /// The time that every sender that still holds has delivered through.
    pub fn sent_through(&self, now: Instant, source_timeout: i64) -> Option<Instant> {
        lock(&self.shared.contents).senders.through(now, source_timeout)
    }

    pub fn senders(&self) -> BTreeMap<String, Sender> {
        lock(&self.shared.contents).senders.0.clone()
    }

    pub fn review_senders(&self, now: Instant, source_timeout: i64) {
        lock(&self.shared.contents).review_senders(now, source_timeout);
    }

    fn enqueue(&self, waiting: Waiting) -> bool {
        let mut queue = lock(&self.queue);
        if let Queue::Unused = *queue {
            let shared = self.shared.clone();
            *queue = Queue::Open(GroupCommit::start(move |group| shared.commit(group)));
        }
        let Queue::Open(queue) = &*queue else { return false };
        queue.submit(waiting);
        true
    }

    /// Refuses further requests, and waits until those under way are in the tail.
    pub fn close(&self) {
        let open = std::mem::replace(&mut *lock(&self.queue), Queue::Closed);
        drop(open);
    }

    /// Makes `stored` what queries see. Rows that it holds leave the tail in the same step.
    pub fn publish(&self, stored: Stored) {
        self.shared.change(|contents| contents.publish(stored));
    }

    /// Deletes the part of the log that is in the lake.
    pub fn trim(&self) -> Result<()> {
        let flushed = lock(&self.shared.contents).confirmed;
        Ok(self.shared.log.trim(flushed)?)
    }

    /// From now on, rejects events before `floor`. Returns the earliest time of those that were
    /// taken before, and are not flushed yet.
    pub fn raise_floor(&self, floor: Instant) -> Instant {
        let mut contents = lock(&self.shared.contents);
        contents.floor = contents.floor.max(Some(floor));
        let tail = contents.pin().appended.tail;
        tail.iter().map(|chunk| chunk.earliest()).fold(contents.earliest_being_logged, Instant::min)
    }

    pub(crate) fn confirm(&self) {
        lock(&self.shared.contents).confirm();
    }

    pub(crate) fn seal(&self, now: Instant, source_timeout: i64) -> Option<Sealed> {
        lock(&self.shared.contents).seal(now, source_timeout)
    }
}

impl Shared {
    fn change(&self, change: impl FnOnce(&mut Contents)) {
        let mut contents = lock(&self.contents);
        change(&mut contents);
        lock(&self.lease).set(contents.bytes());
    }
}
