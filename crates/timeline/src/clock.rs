use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};

use crate::Instant;

/// The source of "now", passed in so that tests can move time.
pub trait Clock: Send + Sync {
    fn now(&self) -> Instant;

    /// Microseconds since some moment in this process. Setting the clock does not change it.
    fn elapsed(&self) -> i64;
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        chrono::Utc::now().timestamp_micros()
    }

    fn elapsed(&self) -> i64 {
        static START: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
        START.elapsed().as_micros() as i64
    }
}

/// A clock that moves only when told to.
pub struct ManualClock {
    now: AtomicI64,
    elapsed: AtomicI64,
}

impl ManualClock {
    pub fn new(now: Instant) -> Self {
        Self { now: now.into(), elapsed: 0.into() }
    }

    /// Lets time pass until `now`.
    pub fn set(&self, now: Instant) {
        let before = self.now.swap(now, Ordering::Relaxed);
        self.elapsed.fetch_add((now - before).max(0), Ordering::Relaxed);
    }

    /// Shows `now`, though no time has passed.
    pub fn jump(&self, now: Instant) {
        self.now.store(now, Ordering::Relaxed);
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Instant {
        self.now.load(Ordering::Relaxed)
    }

    fn elapsed(&self) -> i64 {
        self.elapsed.load(Ordering::Relaxed)
    }
}
