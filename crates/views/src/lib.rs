//! Materialized views: which input each output time depends on, what is due, and its refresh.
//!
//! There is one strategy: recompute the stale ranges from the view's own SELECT.

mod analysis;
mod compile;
mod live;
mod refresh;
mod schedule;
mod slices;

pub use compile::{Materialized, Scan, ViewTime, compile};
pub use live::{Live, Partials};
pub use refresh::{RefreshReport, refresh};
pub use schedule::{Schedule, Standing, Standings, closes_at};
