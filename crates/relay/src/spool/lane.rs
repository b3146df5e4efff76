//! One table's log in the spool, and the threads that deliver it.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Error, Result};
use bytes::Bytes;
use penstock_wal::{GroupCommit, LocalDisk, Log, Segments, Sequence};
use penstock_wire::{
    Backoff, Heartbeat, Identity, Parcel, Refused, Undelivered, bundle, now, write_durably,
};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;

use super::Spool;
use super::entry::Entry;
use super::queue::{Queue, Shipment};
use crate::metrics::{Counts, Metrics};
use crate::route::Route;
use crate::{Load, lock, records};

const TICK: Duration = Duration::from_secs(1);
/// Holds the last record that is delivered, which only saves sending it again.
const DELIVERED_FILE: &str = "delivered.json";
const REFUSED_FOLDER: &str = "refused";

type Appended = (Entry, Sender<Result<(), String>>);

pub(super) struct Lane {
    shared: Arc<Shared>,
    commits: GroupCommit<Appended>,
    /// Names this process's numbers for requests that come without an identity.
    stream: String,
    numbered: AtomicI64,
}

struct Shared {
    table: String,
    sender: String,
    folder: PathBuf,
    route: Route,
    log: Log,
    queue: Mutex<Queue>,
    changed: Condvar,
    /// The last record that `DELIVERED_FILE` names.
    noted: Mutex<Sequence>,
    counts: Counts,
    spool_bytes: Gauge,
    failures: Counter,
}

/// The next segment's records after `after`.
fn read(folder: &Path, after: Sequence) -> Result<Vec<(Sequence, Vec<Entry>)>> {
    let records = Segments::read_next(&LocalDisk, folder, after)?.records(after)?.into_iter();
    records.map(|it| Ok((it.sequence, Entry::decode_all(it.payload)?))).collect()
}

impl Lane {
    pub fn start(
        spool: &Spool,
        table: &str,
        route: &Route,
        metrics: &Metrics,
    ) -> Result<Arc<Self>> {
        let (folder, counts) = (spool.folder.join(table), metrics.of(table));
        let note = fs_err::read(folder.join(DELIVERED_FILE)).ok();
        let note = note.and_then(|it| {
            serde_json::from_slice::<serde_json::Value>(&it).ok()?["through"].as_u64()
        });
        let segments = Segments::read_next(&LocalDisk, &folder, 0)?;
        let delivered = note.unwrap_or(0).max(segments.first().map_or(0, |first| first - 1));
        let mut last = delivered;
        while let records @ [.., (end, _)] =
            &read(&folder, last).with_context(|| format!("the spool of {table}"))?[..]
        {
            for entry in records.iter().flat_map(|(_, entries)| entries) {
                counts.receive(entry.records);
                metrics.spool_bytes.inc_by(entry.bundle.len() as i64);
            }
            last = *end;
        }
        let shared = Arc::new(Shared {
            table: table.into(),
            sender: spool.name.clone(),
            route: route.clone(),
            log: Log::resume(
                Arc::new(LocalDisk),
                spool.folder.parent().unwrap_or(&spool.folder),
                &segments,
                last,
            )?,
            folder,
            queue: Mutex::new(Queue::resume(delivered, last)),
            changed: Condvar::new(),
            noted: Mutex::new(0),
            counts,
            spool_bytes: metrics.spool_bytes.clone(),
            failures: metrics.failures.clone(),
        });
        let ([committing, dispatching, ticking], parallel) =
            ([(); 3].map(|()| shared.clone()), spool.parallel);
        std::thread::spawn(move || dispatching.dispatch(parallel));
        std::thread::spawn(move || {
            while !lock(&ticking.queue).is_stopping {
                ticking.tick();
                std::thread::sleep(TICK);
            }
        });
        let commits = GroupCommit::start(move |group| committing.commit(group));
        Ok(Arc::new(Lane {
            shared,
            commits,
            stream: uuid::Uuid::new_v4().to_string(),
            numbered: 0.into(),
        }))
    }

    /// Anything may be delivered twice, so everything needs an identity. Says whether one lacked it.
    pub fn identify(&self, parcels: &mut [Parcel]) -> bool {
        let mut has_changed = false;
        for parcel in parcels {
            if let Parcel::Events(request) = parcel
                && request.identity == Identity::None
            {
                let number = self.numbered.fetch_add(1, Ordering::Relaxed);
                (request.identity, has_changed) =
                    (Identity::Numbered { stream: self.stream.clone(), number }, true);
            }
        }
        has_changed
    }

    /// Returns once it is durable.
    pub fn append(&self, entry: Entry) -> Result<()> {
        let (reply, outcome) = channel();
        self.commits.submit((entry, reply));
        outcome.recv()?.map_err(Error::msg).context("cannot write the spool")
    }

    pub fn hold(&self, heartbeats: Vec<Heartbeat>) {
        heartbeats.into_iter().for_each(|heartbeat| lock(&self.shared.queue).hold(heartbeat));
    }

    /// Whether the table is keyed, and whether it is CSV, as far as upstream has said.
    pub fn table_traits(&self) -> (bool, bool) {
        let queue = lock(&self.shared.queue);
        (queue.is_ordered != Some(false), queue.is_csv)
    }

    pub fn stop(&self) {
        self.shared.change(|queue| queue.is_stopping = true);
        self.shared.tick();
    }
}

impl Shared {
    fn change<T>(&self, change: impl FnOnce(&mut Queue) -> T) -> T {
        let outcome = change(&mut lock(&self.queue));
        self.changed.notify_one();
        outcome
    }

    fn commit(&self, group: Vec<Appended>) {
        let (entries, replies): (Vec<Entry>, Vec<_>) = group.into_iter().unzip();
        let outcome = self.log.append(&entries.iter().map(Entry::encode).collect::<Vec<_>>()).map(
            |sequence| {
                self.counts.receive(entries.iter().map(|it| it.records).sum());
                self.spool_bytes.inc_by(entries.iter().map(|it| it.bundle.len() as i64).sum());
                self.change(|queue| {
                    queue.last = sequence;
                    queue.offer(sequence, entries, false);
                });
            },
        );
        let outcome = outcome.map_err(|why| why.to_string());
        replies.into_iter().for_each(|reply| drop(reply.send(outcome.clone())));
    }

    /// Each shipment has a thread, and so a connection, of its own.
    fn dispatch(self: Arc<Self>, parallel: usize) {
        let (mut queue, mut backoff) = (lock(&self.queue), Backoff::default());
        while !queue.is_stopping {
            if let Some(shipment) = queue.next_shipment(parallel) {
                let shared = self.clone();
                std::thread::spawn(move || shared.ship(&shipment));
            } else if queue.must_load() {
                let (loaded, last) = (queue.loaded, queue.last);
                drop(queue);
                let records = read(&self.folder, loaded).and_then(|it| {
                    Some(it).filter(|it| !it.is_empty()).context("its records are gone")
                });
                let records = records.unwrap_or_else(|error| {
                    self.fail(format!("cannot read the spool: {error:#}"));
                    std::thread::sleep(backoff.pause());
                    Vec::new()
                });
                queue = lock(&self.queue);
                for (sequence, entries) in
                    records.into_iter().filter(|(sequence, _)| *sequence <= last)
                {
                    queue.offer(sequence, entries, true);
                }
            } else {
                queue = self.changed.wait(queue).unwrap_or_else(PoisonError::into_inner);
            }
        }
    }

    fn fail(&self, why: String) {
        self.failures.inc();
        if lock(&self.queue).failure.replace(why.clone()).as_ref() != Some(&why) {
            tracing::warn!(table = self.table, "cannot deliver, and will try again: {why}");
        }
    }

    fn ship(&self, shipment: &Shipment) {
        let bundles: Vec<&[u8]> = shipment.entries.iter().map(|it| &*it.bundle).collect();
        let (packed, mut backoff) = (Bytes::from(bundles.concat()), Backoff::default());
        let attempt = || {
            let receipt = self.route.deliver(&self.table, Load::Packed(packed.clone()))?;
            Ok((self.set_aside(&packed, &receipt.refused).map_err(Undelivered::because)?, receipt))
        };
        let (refused, receipt) = loop {
            match attempt() {
                Ok(outcome) => break outcome,
                Err(Undelivered { error, retry_after, .. }) => {
                    self.fail(error);
                    std::thread::sleep(backoff.pause().max(retry_after));
                }
            }
        };
        self.counts.deliver(shipment.entries.iter().map(|it| it.records).sum::<u64>() - refused);
        self.counts.set_aside(refused);
        self.spool_bytes.dec_by(packed.len() as i64);
        let failure = self.change(|queue| {
            queue.finish(shipment);
            (queue.is_ordered, queue.is_csv) = (Some(receipt.is_ordered), receipt.is_csv);
            queue.failure.take()
        });
        failure.inspect(|_| tracing::info!(table = self.table, "delivery works again"));
    }

    /// Keeps what upstream will never take, and says how many records that is.
    fn set_aside(&self, packed: &[u8], refused: &[Refused]) -> Result<u64> {
        let (parcels, mut records) =
            (if refused.is_empty() { Vec::new() } else { bundle::unpack(packed)? }, 0);
        for (Refused { error, .. }, parcel) in
            refused.iter().filter_map(|it| Some((it, parcels.get(it.parcel)?)))
        {
            let path =
                self.folder.join(REFUSED_FOLDER).join(format!("{}.bundle", uuid::Uuid::new_v4()));
            write_durably(&path, &bundle::pack([parcel]))?;
            tracing::error!(table = self.table, file = %path.display(), "a request is refused, and set aside: {error}");
            records += records::count(parcel)?;
        }
        Ok(records)
    }

    /// Frees what is delivered, and tells upstream how current the spool and its senders are.
    fn tick(&self) {
        let mut noted = lock(&self.noted);
        let mut queue = lock(&self.queue);
        let (delivered, mut heartbeats) = (queue.delivered(), queue.release_heartbeats());
        let is_empty = delivered == queue.last;
        heartbeats.push(Heartbeat {
            sender: self.sender.clone(),
            through: if is_empty {
                Some(now())
            } else {
                queue.oldest().map(|(_, arrived_at)| arrived_at)
            },
            is_catching_up: std::mem::take(&mut queue.has_advanced) && !is_empty,
            has_ended: is_empty && queue.is_stopping,
            gone: Vec::new(),
        });
        drop(queue);
        if delivered > *noted {
            let note = serde_json::json!({"format": 1, "through": delivered}).to_string();
            match write_durably(&self.folder.join(DELIVERED_FILE), note.as_bytes())
                .and_then(|()| self.log.trim(delivered))
            {
                Ok(()) => *noted = delivered,
                Err(error) => {
                    tracing::warn!(table = self.table, "cannot free the spool: {error:#}")
                }
            }
        }
        drop(noted);
        let parcels = heartbeats.iter().cloned().map(Parcel::Heartbeat).collect();
        if self.route.deliver(&self.table, Load::Parcels(parcels)).is_err() {
            // Others are followed by a later one.
            heartbeats
                .into_iter()
                .filter(|it| it.has_ended)
                .for_each(|it| lock(&self.queue).hold(it));
        }
    }
}
