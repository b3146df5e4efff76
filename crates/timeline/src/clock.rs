use std::sync::atomic::{AtomicI64, Ordering};

use crate::Instant;

/// The source of "now", passed in so that tests can move time.
pub trait Clock: Send + Sync {
    fn now(&self) -> Instant;
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        chrono::Utc::now().timestamp_micros()
    }
}

/// A clock that moves only when told to.
pub struct ManualClock(AtomicI64);

impl ManualClock {
    pub fn new(now: Instant) -> Self {
        Self(AtomicI64::new(now))
    }

    pub fn set(&self, now: Instant) {
        self.0.store(now, Ordering::Relaxed);
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Instant {
        self.0.load(Ordering::Relaxed)
    }
}
