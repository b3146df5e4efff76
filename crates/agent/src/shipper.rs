//! Sends what one table's files hold, one bundle at a time.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use penstock_wire::{Backoff, Heartbeat, Parcel, Receipt, Upstream, bundle, now};

use crate::metrics::TableMetrics;
use crate::watch::Watch;
use crate::{Metrics, Tailer, Waker};

/// After a bundle that was not full, lines gather for this long.
const LINGER: Duration = Duration::from_millis(20);
/// Scans find what no notification tells, and give heartbeats their time. Between these bounds,
/// they take a thousandth of the time.
const SCAN_PERIODS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(10)];
const SAVE_EVERY: Duration = Duration::from_secs(1);
/// `--once` gives up after this long without an answer.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Once,
    Follow,
}

pub struct Shipper<'a> {
    tailer: Tailer,
    upstream: &'a Upstream,
    metrics: TableMetrics,
    waker: Waker,
    watch: Option<Watch>,
    mode: Mode,
    /// When the next scan may be, and when it must be.
    next_scan: [Instant; 2],
    next_heartbeat: Instant,
    /// The time in the last heartbeat.
    reported: Option<i64>,
    next_save: Instant,
    errors: BTreeSet<String>,
    is_stopping: bool,
    total: Receipt,
}

impl<'a> Shipper<'a> {
    pub fn new(
        tailer: Tailer,
        upstream: &'a Upstream,
        metrics: &Metrics,
        waker: Waker,
        mode: Mode,
    ) -> Self {
        let watch = (mode == Mode::Follow).then(|| Watch::new(waker.clone()));
        let warn = |error: &_| {
            tracing::warn!(
                "files are only looked at now and then, as they cannot be watched: {error}"
            )
        };
        let started = Instant::now();
        Shipper {
            metrics: metrics.of(tailer.table()),
            watch: watch.and_then(|it| it.inspect_err(warn).ok()),
            tailer,
            upstream,
            waker,
            mode,
            next_scan: [started; 2],
            next_heartbeat: started,
            reported: None,
            next_save: started,
            errors: BTreeSet::new(),
            is_stopping: false,
            total: Receipt::default(),
        }
    }

    /// Until it is stopped, or with `Mode::Once` has sent what there is.
    pub fn run(mut self) -> Result<()> {
        self.wait(Duration::ZERO);
        if self.tailer.size().0 == 0 {
            tracing::warn!(table = self.tailer.table(), "no file with content matches");
        }
        // The table is held open from now on, and its answer tells its format.
        let greeting = Parcel::Heartbeat(self.tailer.heartbeat());
        self.deliver(vec![greeting])?;
        while !self.is_stopping && (self.mode == Mode::Follow || self.tailer.has_more()) {
            let mut parcels = self.tailer.collect(now())?;
            let through = self.tailer.through();
            if Instant::now() >= self.next_heartbeat
                && (through != self.reported || !parcels.is_empty())
            {
                parcels.push(Parcel::Heartbeat(self.tailer.heartbeat()));
                (self.reported, self.next_heartbeat) =
                    (through, Instant::now() + SCAN_PERIODS[0] / 2);
            }
            let has_sent = !parcels.is_empty();
            if has_sent {
                self.deliver(parcels)?;
            }
            if Instant::now() >= self.next_save {
                self.tailer.save()?;
                self.report();
                self.next_save = Instant::now() + SAVE_EVERY;
            }
            let due_in = self
                .tailer
                .due_at()
                .map(|at| Duration::from_micros(at.saturating_sub(now()).max(0) as u64));
            if has_sent && due_in != Some(Duration::ZERO) && self.mode == Mode::Follow {
                std::thread::sleep(LINGER);
            }
            if self.mode == Mode::Follow || self.tailer.has_more() {
                self.wait(due_in.unwrap_or(Duration::MAX));
            }
        }
        self.tailer.save()?;
        if self.mode == Mode::Once { self.finish() } else { Ok(()) }
    }

    /// Takes note of what changes meanwhile.
    fn wait(&mut self, longest: Duration) {
        let scan_at = |it: &Self| it.next_scan[usize::from(!it.tailer.must_scan)];
        let news =
            self.waker.wait(longest.min(scan_at(self).saturating_duration_since(Instant::now())));
        news.written.iter().for_each(|path| self.tailer.note_write(path));
        self.tailer.must_scan |= news.must_scan;
        self.is_stopping |= news.must_stop;
        let started = Instant::now();
        if started >= scan_at(self) {
            self.tailer.scan(now());
            self.tailer.must_scan |=
                self.watch.as_mut().is_some_and(|it| it.follow(&self.tailer.folders));
            let (took, [shortest, longest]) = (started.elapsed(), SCAN_PERIODS);
            let period = if self.mode == Mode::Once {
                1000 * longest
            } else {
                (1000 * took).clamp(shortest, longest)
            };
            self.next_scan = [started + LINGER.max(5 * took), started + period];
        }
    }

    /// Files are still followed while it tries, so that none is rotated away unseen.
    fn deliver(&mut self, parcels: Vec<Parcel>) -> Result<()> {
        let (bytes, packed) =
            (parcels.iter().map(|it| it.body().len() as u64).sum(), bundle::pack(&parcels));
        drop(parcels);
        let (mut backoff, mut answered_at, mut last_error) =
            (Backoff::default(), Instant::now(), None);
        while !self.is_stopping {
            let failure = match self.upstream.send(self.tailer.table(), &packed) {
                Ok(receipt) => {
                    last_error.inspect(|_| {
                        tracing::info!(table = self.tailer.table(), "sending works again")
                    });
                    receipt.is_csv.then(|| self.tailer.note_csv());
                    self.tailer.acknowledge(&receipt.refused, now());
                    self.metrics.count(&receipt, bytes);
                    self.total.add(receipt);
                    return Ok(());
                }
                Err(failure) => failure,
            };
            self.metrics.failures.inc();
            match failure.status {
                Some((413, _)) if self.tailer.shrink() => return Ok(()),
                Some((429, _)) => answered_at = Instant::now(),
                _ => {}
            }
            if self.mode == Mode::Once
                && (!failure.is_transient() || answered_at.elapsed() > PATIENCE)
            {
                bail!(failure);
            }
            if last_error.replace(failure.error.clone()).as_ref() != Some(&failure.error) {
                tracing::warn!(
                    table = self.tailer.table(),
                    "cannot send, and will try again: {failure}"
                );
            }
            let retry_at = Instant::now() + backoff.pause().max(failure.retry_after);
            while !self.is_stopping && Instant::now() < retry_at {
                std::thread::sleep(LINGER);
                self.wait(retry_at.saturating_duration_since(Instant::now()));
            }
            self.report();
        }
        Ok(())
    }

    fn report(&mut self) {
        let errors = self.tailer.errors();
        for error in errors.difference(&self.errors).filter(|_| self.mode == Mode::Follow) {
            tracing::error!(table = self.tailer.table(), "{error}");
        }
        self.metrics.set(self.tailer.size(), errors.len(), self.tailer.through());
        self.errors = errors;
    }

    fn finish(mut self) -> Result<()> {
        let heartbeat = Heartbeat { has_ended: true, ..self.tailer.heartbeat() };
        self.deliver(vec![Parcel::Heartbeat(heartbeat)])?;
        let (table, Receipt { accepted, rejected, duplicate, .. }) =
            (self.tailer.table(), &self.total);
        tracing::info!(table, files = self.tailer.size().0, accepted, rejected, duplicate, "sent");
        for path in self.tailer.unfinished() {
            tracing::warn!(
                "the last line of {path} has no newline yet, so it is not sent; if the file is whole, add --complete"
            );
        }
        match Vec::from_iter(self.tailer.errors()).join("\n") {
            _ if self.is_stopping => bail!("stopped before all was sent"),
            errors if errors.is_empty() => Ok(()),
            errors => bail!(errors),
        }
    }
}
