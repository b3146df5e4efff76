use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{MAX_NAME_BYTES, MAX_POSITION, Messages};

/// One thing that is sent to a table.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Parcel {
    Events(Request),
    Messages(Messages),
    Heartbeat(Heartbeat),
}

/// A body of events.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    /// Plain, gzip or zstd. An agent's is always plain.
    #[serde(skip)]
    pub body: Bytes,
    /// The table's `format` overrides it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<MediaType>,
    pub identity: Identity,
    /// A pattern for the lines that start a record. Other lines continue one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub record_start: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MediaType {
    Json,
    Csv,
    Parquet,
    Avro,
}

/// How a resend is told from new events.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Identity {
    #[default]
    None,
    Key(String),
    /// The body's first byte is at `offset` in the source.
    Position {
        source: String,
        offset: i64,
    },
    /// A relay's spool numbers the requests that come with no identity.
    Numbered {
        stream: String,
        number: i64,
    },
    /// The body is the file's first `repeated` bytes again, which tell how it is laid out, and
    /// then its bytes from `offset` on.
    File {
        generation: Generation,
        offset: i64,
        repeated: usize,
    },
}

/// One file's content from its first byte on, whatever it is renamed or copied to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    pub agent: String,
    /// Where the agent first saw it.
    pub file: String,
    /// Drawn when the agent's state is made.
    pub state: u32,
    /// Drawn when the content is first seen.
    pub id: u64,
    /// A hash of each of its first lines. They identify it once the state is lost.
    pub lines: Vec<u32>,
}

impl Generation {
    pub const LINES: usize = 32;

    /// Generations that start with the same line sort together.
    pub fn name(first_line: u32, state: u32, id: u64) -> String {
        format!("{first_line:08x}-{state:x}-{id:x}")
    }

    /// How many first lines two contents share, unless one is known to differ from the other.
    pub fn agreement(lines: &[u32], others: &[u32]) -> Option<usize> {
        let shared = lines.len().min(others.len());
        (lines[..shared] == others[..shared]).then_some(shared)
    }
}

/// How current a sender is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    pub sender: String,
    /// All that was written before this time has been acknowledged. In microseconds.
    pub through: Option<i64>,
    /// It has a backlog, and has delivered some of it since its last heartbeat.
    pub is_catching_up: bool,
    /// It will send no more.
    pub has_ended: bool,
    /// The names of generations that no longer exist.
    pub gone: Vec<String>,
}

impl Identity {
    /// What rows carry as `_source`.
    pub fn source(&self) -> Option<String> {
        match self {
            Identity::None | Identity::Key(_) | Identity::Numbered { .. } => None,
            Identity::Position { source, .. } => Some(source.clone()),
            Identity::File { generation, .. } => {
                Some(format!("{}:{}", generation.agent, generation.file))
            }
        }
    }

    pub(crate) fn is_within_limits(&self) -> bool {
        const MAX_PATH_BYTES: usize = 4096;
        let is_position = |offset: &i64| (0..=MAX_POSITION).contains(offset);
        match self {
            Identity::None => true,
            Identity::Key(key) => is_name(key),
            Identity::Position { source, offset }
            | Identity::Numbered { stream: source, number: offset } => {
                is_name(source) && is_position(offset)
            }
            Identity::File { generation, offset, repeated } => {
                is_name(&generation.agent)
                    && generation.file.len() <= MAX_PATH_BYTES
                    && (1..=Generation::LINES).contains(&generation.lines.len())
                    && is_position(offset)
                    && *repeated as u64 <= *offset as u64
            }
        }
    }
}

/// A receiver joins the parts of its own names with newlines.
pub(crate) fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len()) && !text.contains('\n')
}

impl Parcel {
    pub fn body(&self) -> &[u8] {
        match self {
            Parcel::Events(Request { body, .. }) | Parcel::Messages(Messages { body, .. }) => body,
            Parcel::Heartbeat(_) => &[],
        }
    }
}
