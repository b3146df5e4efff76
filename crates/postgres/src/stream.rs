//! Follows a slot, and hands on what it has gathered whenever the reader is ready.

mod transactions;

use std::sync::atomic::Ordering;
use std::sync::mpsc::TrySendError;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use futures::FutureExt;
use pg_walstream::{CancellationToken, LogicalReplicationParser, parse_keepalive_message};

use crate::client::{Client, identifier, said};
use crate::feed::Outlet;
use crate::setup::{self, Copy};
use crate::{Changes, Event, Subscription};
use transactions::Transactions;

const TICK: Duration = Duration::from_millis(50);
/// How soon a busy reader is tried again.
const RETRY: Duration = Duration::from_millis(1);
const GOAL_EVERY: Duration = Duration::from_millis(500);
const SHAPES_EVERY: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(120);
/// The database takes a moment to notice that the slot's last reader has gone.
const SLOT_AWAITED: Duration = Duration::from_secs(5);
const BATCH_BYTES: usize = 8 << 20;
/// The tag of a message with part of the log, and its positions and time.
const DATA_HEADER: usize = 25;

struct Stream<'a> {
    control: Client,
    replication: Client,
    subscription: &'a mut Subscription,
    copies: &'a [Copy],
    outlet: &'a Outlet,
    transactions: Transactions,
    /// Where the log ended, and by what time of ours.
    goal: Option<(u64, i64)>,
    /// What the reader was too busy for.
    refused: Option<Event>,
    next_goal: Instant,
    next_shapes: Instant,
}

pub(crate) async fn follow(
    [control, mut replication]: [Client; 2],
    subscription: &mut Subscription,
    copies: &[Copy],
    outlet: &Outlet,
) -> Result<()> {
    let (transactions, now) = (Transactions::new(subscription, copies), Instant::now());
    let publication = identifier(&subscription.publication);
    let options = [("proto_version", "1"), ("publication_names", &publication)];
    while let Err(error) =
        replication.0.start_replication(&subscription.slot, transactions.next, &options)
    {
        let error = said(error);
        ensure!(error.to_string().contains("is active"), error);
        ensure!(
            now.elapsed() < SLOT_AWAITED,
            "{error}\nhelp: if another lake reads it, set another `slot`"
        );
        std::thread::sleep(TICK);
    }
    let (goal, refused, next_shapes) = (None, None, now + SHAPES_EVERY);
    Stream {
        control,
        replication,
        subscription,
        copies,
        outlet,
        transactions,
        goal,
        refused,
        next_goal: now,
        next_shapes,
    }
    .run()
    .await
}

impl Stream<'_> {
    async fn run(mut self) -> Result<()> {
        let (mut parser, never) =
            (LogicalReplicationParser::with_protocol_version(1), CancellationToken::new());
        let (mut next_tick, mut heard_at) = (Instant::now(), Instant::now());
        for count in 0u64.. {
            if count % 256 == 0 && Instant::now() >= next_tick {
                self.tick().await?;
                next_tick = Instant::now() + TICK;
            }
            let is_full = self.is_full();
            let ready = (!is_full)
                .then(|| self.replication.0.get_copy_data_async(&never).now_or_never())
                .flatten();
            let message = match ready {
                Some(message) => message,
                None => {
                    if !self.transactions.is_open() {
                        if self.has_new_shapes()? {
                            return Ok(());
                        }
                        self.hand_on()?;
                    }
                    if Instant::now() >= next_tick {
                        self.tick().await?;
                        next_tick = Instant::now() + TICK;
                    }
                    if self.is_full() {
                        tokio::time::sleep(RETRY).await;
                        heard_at = Instant::now();
                        continue;
                    }
                    let patience = if self.refused.is_some() { RETRY } else { TICK };
                    let Ok(message) = tokio::time::timeout(
                        patience,
                        self.replication.0.get_copy_data_async(&never),
                    )
                    .await
                    else {
                        ensure!(
                            heard_at.elapsed() < SILENCE,
                            "it has sent nothing for {} seconds",
                            SILENCE.as_secs()
                        );
                        continue;
                    };
                    heard_at = Instant::now();
                    message
                }
            };
            let message = message.map_err(said)?;
            match message.first() {
                Some(b'k') => self.transactions.skip_to(parse_keepalive_message(&message)?.wal_end),
                Some(b'w') if message.len() > DATA_HEADER => {
                    let change =
                        parser.parse_wal_message_bytes(message.slice(DATA_HEADER..))?.message;
                    self.transactions.add(change, self.subscription, self.copies)?;
                }
                _ => bail!("it has sent a message of an unknown kind"),
            }
            if let Some(at) = self.transactions.unreadable {
                return self.copy_again(
                    at,
                    "part of the log has other columns, or another replica identity",
                );
            }
            if self.transactions.bytes() > self.batch_bytes() + self.subscription.most_bytes {
                return self.copy_again(
                    self.transactions.largest(),
                    "a transaction is too large for `ingest_memory`",
                );
            }
        }
        Ok(())
    }

    fn batch_bytes(&self) -> usize {
        BATCH_BYTES.min(self.subscription.most_bytes / 2)
    }

    fn is_full(&self) -> bool {
        !self.transactions.is_open() && self.transactions.bytes() >= self.batch_bytes()
    }

    async fn tick(&mut self) -> Result<()> {
        let (shared, now) = (&self.outlet.shared, Instant::now());
        self.outlet.check_reader()?;
        let is_due = now >= self.next_goal;
        if is_due {
            let time = self.subscription.clock.now();
            self.goal =
                Some(self.goal.map_or_else(|| self.control.log_end().map(|end| (end, time)), Ok)?);
            self.next_goal = now + GOAL_EVERY;
        }
        let (stored, is_behind) = (
            shared.stored.load(Ordering::Relaxed),
            self.goal.is_some_and(|it| it.0 > self.transactions.next),
        );
        if is_due || is_behind || stored > shared.confirmed.load(Ordering::Relaxed) {
            self.replication
                .0
                .send_standby_status_update(self.transactions.next, stored, stored, true)
                .await
                .map_err(said)?;
            shared.confirmed.store(stored, Ordering::Relaxed);
        }
        Ok(())
    }

    /// The log does not say what a change of columns did to the rows that were there.
    fn has_new_shapes(&mut self) -> Result<bool> {
        if !std::mem::take(&mut self.transactions.has_new_columns)
            && Instant::now() < self.next_shapes
        {
            return Ok(false);
        }
        let copies = setup::copies(&mut self.control, self.subscription)?;
        self.next_shapes = Instant::now() + SHAPES_EVERY;
        // One that came and went between two looks has left only its rows in the log.
        for (at, oid) in std::mem::take(&mut self.transactions.partitions) {
            if !copies[at].partition_files().contains_key(&oid) {
                return self.copy_again(at, "a partition has gone").map(|()| true);
            }
        }
        let look = |copy: &Copy| (copy.shape.clone(), copy.partition_files());
        Ok(!copies.iter().map(look).eq(self.copies.iter().map(look)))
    }

    fn hand_on(&mut self) -> Result<()> {
        for _ in 0..2 {
            let reached = self.goal.filter(|it| it.0 <= self.transactions.next);
            if self.refused.is_none() && (self.transactions.bytes() > 0 || reached.is_some()) {
                self.goal = self.goal.filter(|_| reached.is_none());
                let tables = self.transactions.take();
                self.refused =
                    Some(Event::Changes(Changes { tables, through: reached.map(|it| it.1) }));
            }
            let Some(Event::Changes(changes)) = self.refused.take() else { break };
            let states: Vec<_> = changes.tables.iter().map(|it| it.1.clone()).collect();
            match self.outlet.events.try_send(Ok(Event::Changes(changes))) {
                Ok(()) => self
                    .subscription
                    .tables
                    .iter_mut()
                    .zip(states)
                    .for_each(|(it, state)| it.state = Some(state)),
                Err(TrySendError::Full(event)) => self.refused = event.ok(),
                Err(TrySendError::Disconnected(_)) => bail!("nobody is reading"),
            }
        }
        Ok(())
    }

    fn copy_again(&mut self, at: usize, why: &str) -> Result<()> {
        self.subscription.tables[at].is_copied_again = true;
        self.outlet.send(Event::Notice(at, format!("{why}, so the table is copied again")))
    }
}
