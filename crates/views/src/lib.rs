//! Materialized views: which input each output time depends on, what is due, and its refresh.
//!
//! There is one strategy: recompute the stale ranges from the view's own SELECT.

mod analysis;
mod audit;
mod compile;
mod late;
mod live;
mod materialized;
mod refresh;
mod rollup;
mod schedule;
mod script;
mod slices;
mod standing;
pub mod wanted;

pub use compile::compile;
pub use live::{Live, Partials};
pub use materialized::{Definition, Materialized, Scan, ViewTime};
pub use refresh::{Refresh, RefreshReport, can_carry};
pub use rollup::{Candidate, Rollups};
pub use schedule::Schedule;
pub use slices::{input_bytes, published};
pub use standing::{Standing, Standings, closes_at};
