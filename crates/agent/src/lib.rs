//! Tails log files, and ships their bytes to Penstock.

mod content;
mod framing;
mod listing;
mod metrics;
mod settings;
mod shipper;
mod state;
mod tailer;
mod watch;

pub use metrics::Metrics;
pub use settings::{Input, Settings};
pub use shipper::{Mode, Shipper};
pub use state::StateFolder;
pub use tailer::Tailer;
pub use watch::Waker;

/// Times are in microseconds.
const SECOND: i64 = 1_000_000;
