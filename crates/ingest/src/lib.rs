//! File loads and requests, each stored once.
//! SQL stays behind the [`RowRules`] and [`Sorter`] traits.

mod content;
mod copy;
mod envelope;
mod events;
mod flush;
mod input;
mod intake;
mod keyed;
mod matching;
mod migrate;
mod pipeline;
mod rejects;
mod replace;
mod replay;
mod rotation;
mod rows;
mod specs;

use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::BooleanBuffer;
use penstock_project::{OnChange, Table};
use penstock_store::Snapshot;
use serde::Serialize;

pub use input::{Folder, Input};
pub use intake::{
    Backlog, Budget, Intake, Intaker, LogHome, PinnedTable, Refusal, Sender, is_quick,
};
pub use keyed::{Detail, Unflushed};
pub use migrate::{Migration, Misfit, Rewritten, widen, widens};
pub use replay::ReplayReport;
pub use specs::specs;

/// How many rejects a report quotes.
const NOTES_SHOWN: usize = 5;

/// A table's DEFAULT, generated, NOT NULL and CHECK clauses.
pub trait RowRules: Send + Sync {
    /// From the columns that input gives, and which of their values it left out, makes all the
    /// table's columns. Also returns each row that breaks a rule, and why. What is generated from
    /// `unchanged` values is added to them.
    fn apply(
        &self,
        columns: &[ArrayRef],
        absent: &[Option<BooleanBuffer>],
        unchanged: &mut Unchanged,
    ) -> Result<(Vec<ArrayRef>, Failures)>;

    /// Whether a column's DEFAULT or generated value would be another one a second time.
    fn is_volatile(&self, column: usize) -> bool;
}

pub type Failures = std::collections::BTreeMap<usize, String>;

/// By row, the columns that a change has left out because they stay as they are.
pub type Unchanged = std::collections::BTreeMap<usize, Vec<usize>>;

/// Sorts more rows than fit in memory.
pub trait Sorter: Sync {
    /// The rows of `table`, ordered by `columns` with NULLs first.
    fn sort(&self, table: &Snapshot, columns: &[&str]) -> Result<Batches>;
}

pub type Batches = Box<dyn Iterator<Item = Result<RecordBatch>>>;

/// Told how a long piece of work is going. The amounts are bytes of input.
pub trait Progress: Sync {
    fn start(&self, _label: &str, _total: u64) {}
    fn advance(&self, _amount: u64) {}
    /// Whole lines, about a step that is done or about to begin.
    fn say(&self, _lines: &str) {}
}

/// Reports to nobody.
impl Progress for () {}

/// The Delta tables behind one `CREATE TABLE`.
#[derive(Clone)]
pub struct Stored {
    /// The events, or a keyed table's `NAME_changes`.
    pub appended: Arc<Snapshot>,
    pub rejected: Arc<Snapshot>,
    /// A keyed table's latest row for each key.
    pub folded: Option<Arc<Snapshot>>,
}

impl Stored {
    /// In the order of [`specs`].
    pub fn snapshots(&self) -> impl Iterator<Item = &Arc<Snapshot>> {
        [&self.appended, &self.rejected].into_iter().chain(&self.folded)
    }

    /// Whether no commit came between the opening of one part and another.
    pub fn is_of_one_moment(&self) -> bool {
        self.folded.as_ref().is_none_or(|folded| keyed::agree(&self.appended, folded))
    }

    pub fn snapshots_mut(&mut self) -> impl Iterator<Item = &mut Arc<Snapshot>> {
        [&mut self.appended, &mut self.rejected].into_iter().chain(&mut self.folded)
    }
}

pub struct Loader<'a> {
    pub table: &'a Table,
    pub folder: &'a Folder,
    pub rules: &'a dyn RowRules,
    pub sorter: &'a dyn Sorter,
    pub progress: &'a dyn Progress,
    pub threads: usize,
    /// Once this is true, a load gives up.
    pub is_stopped: &'a (dyn Fn() -> bool + Sync),
}

/// Who chose the files, which decides what equal content under two names means.
#[derive(Clone, Copy, PartialEq)]
pub enum Selection {
    /// The table's `files`: two hosts may well write equal files.
    Pattern,
    /// A user named them, with `--append`, `--replace` or neither.
    Named(Option<OnChange>),
}

#[derive(Debug, Default, Serialize)]
pub struct LoadReport {
    /// How many files had something new.
    pub files: usize,
    pub accepted: u64,
    pub rejected: u64,
    /// Rows taken out because their file was replaced or their last line grew.
    pub replaced: u64,
    pub first_rejects: Vec<RejectNote>,
    /// Files whose content, or its start, had been loaded before.
    pub skipped: Vec<Skipped>,
    pub keyed: Option<KeyedChanges>,
    /// The topic that the rows were read from, if there were any.
    pub topic: Option<String>,
    /// The same for a PostgreSQL table.
    pub source_table: Option<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct RejectNote {
    pub source: String,
    /// 0 if it is not known.
    pub line: u64,
    pub reason: String,
}

#[derive(Debug, Serialize)]
pub struct Skipped {
    pub file: String,
    pub loaded_as: String,
    /// Only its start was skipped.
    pub partly: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct KeyedChanges {
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
    pub unchanged: u64,
    /// Changes that lost to newer ones.
    pub outdated: u64,
    /// Changes that left a value out as unchanged, where no earlier row had it.
    pub incomplete: u64,
}

impl KeyedChanges {
    fn add(&mut self, more: &KeyedChanges) {
        self.inserted += more.inserted;
        self.updated += more.updated;
        self.deleted += more.deleted;
        self.unchanged += more.unchanged;
        self.outdated += more.outdated;
        self.incomplete += more.incomplete;
    }
}

impl Loader<'_> {
    /// Loads what is new in `inputs`: all of it or, on an error, none. `stored` follows each
    /// commit that is known to have landed.
    pub fn load(
        &self,
        stored: &mut Stored,
        inputs: Vec<Input>,
        selection: Selection,
    ) -> Result<LoadReport> {
        self.complete(stored)?;
        let Stored { appended, rejected, folded } = stored;
        let is_log = self.table.is_feed();
        ensure!(
            !is_log || self.on_change(selection) != Some(OnChange::Replace),
            "a file of change events is never a table's whole content, so it replaces nothing"
        );
        let report = match folded.as_deref() {
            Some(folded) if !is_log => {
                keyed::load(self, appended, folded, rejected, inputs, selection)?
            }
            folded => events::load(self, appended, folded, rejected, inputs, selection)?,
        };
        self.complete(stored)?;
        Ok(report)
    }

    /// Makes the commits that follow from the last load's, which a crash may have cut off.
    pub fn complete(&self, stored: &mut Stored) -> Result<()> {
        rejects::complete_pair(&stored.appended, &mut stored.rejected)?;
        stored
            .folded
            .as_mut()
            .map_or(Ok(()), |folded| keyed::complete(self, &stored.appended, folded))
    }

    fn on_change(&self, selection: Selection) -> Option<OnChange> {
        match selection {
            Selection::Named(Some(choice)) => Some(choice),
            _ => self.table.on_change,
        }
    }
}

impl std::fmt::Display for RejectNote {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // The reason quotes the input, which must not reach a terminal as control codes.
        let reason = self.reason.replace(char::is_control, "\u{fffd}");
        match self.line {
            0 => write!(out, "{}: {reason}", self.source),
            line => write!(out, "{}:{line}: {reason}", self.source),
        }
    }
}
