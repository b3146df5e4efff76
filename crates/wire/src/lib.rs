//! The ingest API as senders and receivers share it, and the sending side. It has no Arrow, so that
//! the agent stays small.

mod backoff;
pub mod bundle;
mod durable;
mod messages;
mod parcel;
mod receipt;
mod settings;
mod upstream;

pub use backoff::Backoff;
pub use durable::write_durably;
pub use messages::{Forwarded, Message, MessageWriter, Messages, Partition};
pub use parcel::{Generation, Heartbeat, Identity, MediaType, Parcel, Request};
pub use receipt::{Receipt, Refused, Rejection};
pub use settings::{expand_variables, one_or_more, read_toml, table_name, token_from_environment};
pub use upstream::{Undelivered, Upstream, http_client};

pub const METRICS_MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Of a key, or a source's name.
pub const MAX_NAME_BYTES: usize = 1024;
/// Leaves room to add a body's length.
pub const MAX_POSITION: i64 = 1 << 62;

/// Tells a key's resend from its reuse.
pub fn content_hash(content: &[u8]) -> u64 {
    twox_hash::XxHash3_128::oneshot(content) as u64
}

/// This machine's name, which its agents and relays go by unless they are given another.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// The clock, in microseconds since 1970.
pub fn now() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |it| it.as_micros() as i64)
}
