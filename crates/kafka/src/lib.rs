//! Reads and writes Kafka topics, and asks a schema registry.

mod client;
mod reader;
mod registry;
mod subscription;
mod survey;
mod topic_id;
mod writer;

pub use reader::{Place, Reader};
pub use subscription::{Start, Subscription};
pub use writer::{Outgoing, Writer};

/// The headers in which a relay passes on a request's identity, and a record's place in it.
const SENDER_HEADER: &str = "penstock-sender";
const PLACE_HEADER: &str = "penstock-place";
