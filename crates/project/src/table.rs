mod history;
mod input_options;
mod replica;
mod syntax;
mod topic;

use penstock_timeline::{DAY, MINUTE};
use sqlparser::ast::Expr;

use crate::{Format, InputOptions, MaxRejected, Member, Name, OnChange, Retention, Site};
pub use history::HISTORY_MARK;
pub use replica::Replica;
pub use topic::{Metadata, Topic};

/// The columns that Penstock adds to tables. `SELECT *` leaves them out.
pub mod hidden {
    pub const INGESTED_AT: &str = "_ingested_at";
    pub const SOURCE: &str = "_source";
    pub const EXTRA: &str = "_extra";
    pub const RAW: &str = "_raw";
    /// Which load stored the row, so that a file's rows can be replaced.
    pub const LOAD: &str = "_load";
    /// The exact bytes of a rejected record that is not valid UTF-8.
    pub const RAW_BYTES: &str = "_raw_bytes";
    /// The header that a CSV record came under, so that it can be read again.
    pub const HEADER: &str = "_header";
    /// The order of a keyed table's changes within one `_load`.
    pub const SEQUENCE: &str = "_sequence";
    /// When a change was made at its source, if that is known.
    pub const CHANGED_AT: &str = "_changed_at";
    /// Where a change is in its database's log.
    pub const POSITION: &str = "_position";
    pub const ALL: [&str; 10] =
        [INGESTED_AT, SOURCE, EXTRA, RAW, LOAD, RAW_BYTES, HEADER, SEQUENCE, CHANGED_AT, POSITION];
    /// In a keyed table's changes: `upsert` or `delete`. It is not hidden.
    pub const OPERATION: &str = "_op";
}

#[derive(Clone, Debug)]
pub struct Table {
    pub name: Name,
    pub site: Site,
    pub comment: Option<String>,
    pub columns: Vec<Column>,
    pub checks: Vec<Expr>,
    /// The positions of the primary key's columns. Empty for a table of events.
    pub key: Vec<usize>,
    /// The position of the time column.
    pub time: Option<usize>,
    /// The position of the column that orders a key's changes.
    pub version: Option<usize>,
    pub files: Vec<String>,
    pub topic: Option<Topic>,
    pub replica: Option<Replica>,
    pub input: InputOptions,
    pub on_change: Option<OnChange>,
    pub max_rejected: MaxRejected,
    /// How far behind the clock the table counts as complete, in microseconds.
    pub wait: i64,
    /// How long a sender that makes no progress holds it open, in microseconds.
    pub source_timeout: i64,
    /// How far ahead of the clock an event's time may be, in microseconds.
    pub max_future: i64,
    pub retention: Option<Retention>,
    pub rejected_retention: Option<Retention>,
}

#[derive(Clone, Debug)]
pub struct Column {
    pub member: Member,
    pub site: Site,
    pub comment: Option<String>,
    pub not_null: bool,
    pub default: Option<Expr>,
    pub generated: Option<Expr>,
    pub metadata: Option<Metadata>,
}

impl Column {
    pub fn plain(member: Member, site: Site) -> Self {
        Column {
            member,
            site,
            comment: None,
            not_null: false,
            default: None,
            generated: None,
            metadata: None,
        }
    }
}

impl Table {
    pub const DEFAULT_MAX_FUTURE: i64 = 7 * DAY;

    pub fn is_keyed(&self) -> bool {
        !self.key.is_empty()
    }

    pub fn is_debezium(&self) -> bool {
        self.input.format == Some(Format::Debezium)
    }

    /// Its input is the change log of a database.
    pub fn is_feed(&self) -> bool {
        self.is_debezium() || self.replica.is_some()
    }

    /// The column by which an older change loses to a newer one, whichever arrives last.
    pub fn ordered_by(&self) -> Option<&str> {
        let version = self.version.map(|at| self.columns[at].member.name.as_str());
        version.or(self.is_debezium().then_some(hidden::POSITION))
    }

    /// A keyed table whose `files` are its whole content.
    pub fn is_its_files(&self) -> bool {
        self.is_keyed()
            && !self.is_feed()
            && !self.files.is_empty()
            && self.on_change != Some(OnChange::Append)
    }

    /// The Delta tables behind it: the one that is appended to, the rejects, and if it is keyed
    /// the one that holds the latest rows.
    pub fn stored_names(&self) -> Vec<Name> {
        match self.is_keyed() {
            true => vec![self.name.changes(), self.name.rejected(), self.name.clone()],
            false => vec![self.name.clone(), self.name.rejected()],
        }
    }

    /// The column that orders the table in time. A keyed table need not have one.
    pub fn time_column(&self) -> Option<&str> {
        match self.time {
            Some(at) => Some(&self.columns[at].member.name),
            None => (!self.is_keyed()).then_some(hidden::INGESTED_AT),
        }
    }

    /// A table of events with these columns, and every option at its default.
    pub fn of_members(name: Name, site: &Site, members: Vec<Member>, time: Option<usize>) -> Self {
        let columns = members.into_iter().map(|member| Column::plain(member, site.clone()));
        Table {
            name,
            site: site.clone(),
            comment: None,
            columns: columns.collect(),
            checks: Vec::new(),
            key: Vec::new(),
            time,
            version: None,
            files: Vec::new(),
            topic: None,
            replica: None,
            input: InputOptions::default(),
            on_change: None,
            max_rejected: MaxRejected::default(),
            wait: MINUTE,
            source_timeout: 5 * MINUTE,
            max_future: Table::DEFAULT_MAX_FUTURE,
            retention: None,
            rejected_retention: None,
        }
    }
}
