//! Reads PostgreSQL tables, and then their changes by logical replication, as JSON lines.

mod catalog;
mod client;
mod feed;
mod lines;
mod setup;
mod slot;
mod snapshot;
mod stream;

pub use catalog::{SourceColumn, SourceTable, UniqueKey, tables};
pub use client::{Address, Client, identifier, literal};
pub use feed::{Changes, Event, Feed, Subscription, Wanted};
