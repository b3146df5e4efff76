//! Time as Penstock reasons about it: ranges, buckets, the maps between a view's time and its
//! inputs' time, and which ranges changed when. No I/O.

mod bucket;
mod changes;
mod clock;
mod map;
mod range;
mod shift;
mod zone;

pub use bucket::{Bucket, Grid};
pub use changes::Changes;
pub use clock::{Clock, ManualClock, SystemClock};
pub use map::{Step, TimeMap};
pub use range::{Range, RangeSet};
pub use shift::Period;
pub use zone::Zone;

/// Microseconds since 1970-01-01T00:00:00Z.
pub type Instant = i64;

/// Where rows with a NULL time live: one point before all real time, which no map moves.
pub const NULL_TIME: Instant = i64::MIN;
/// Before every real instant.
pub const BEGINNING: Instant = i64::MIN + 1;
/// After every real instant.
pub const END: Instant = i64::MAX;

pub const MILLISECOND: i64 = 1_000;
pub const SECOND: i64 = 1_000_000;
pub const MINUTE: i64 = 60 * SECOND;
pub const HOUR: i64 = 60 * MINUTE;
pub const DAY: i64 = 24 * HOUR;

/// The years 1 to 9999: what Delta Lake can store, and where calendar arithmetic is defined.
pub const CALENDAR: Range = Range::new(-719_162 * DAY, 2_932_897 * DAY);

/// Whether `instant` is a real moment, not one of the three markers.
pub fn is_finite(instant: Instant) -> bool {
    instant > BEGINNING && instant < END
}

/// In UTC. `None` for the three markers.
pub fn to_rfc_3339(instant: Instant) -> Option<String> {
    let time = chrono::DateTime::from_timestamp_micros(instant).filter(|_| is_finite(instant))?;
    Some(time.to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true))
}
