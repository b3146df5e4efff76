//! What a pass did.

use anyhow::Result;
use penstock_ingest::LoadReport;
use penstock_timeline::RangeSet;

use crate::evolve::TableChange;
use crate::{AuditStatus, Chore, Open, SinkRun, Span};

#[derive(Default)]
pub struct RunReport {
    pub tables: Vec<TableRun>,
    pub views: Vec<ViewRun>,
    pub sinks: Vec<SinkRun>,
    pub chores: Vec<Chore>,
    /// Why closing and expiry did not follow the clock.
    pub pause: Option<String>,
}

pub struct TableRun {
    pub name: String,
    /// What applying the definition did.
    pub changes: Vec<String>,
    /// The table's `files`, if they match nothing and never have.
    pub unmatched: Option<String>,
    pub load: Result<LoadReport>,
}

#[derive(Default)]
pub struct ViewRun {
    pub name: String,
    pub was_rebuilt: bool,
    /// The definition is the previous one again, and so are its rows.
    pub was_restored: bool,
    pub was_backfilled: bool,
    /// It still has the rows of an earlier definition.
    pub awaits_rebuild: bool,
    pub is_rolled_back: bool,
    /// The view's inputs give it no intervals, so it is computed whole.
    pub is_whole: bool,
    pub rows: u64,
    pub published: Vec<Span>,
    pub restated: Vec<Span>,
    pub failed: Vec<Span>,
    pub error: Option<String>,
    /// Those that block, and those that have just warned.
    pub audits: Vec<AuditStatus>,
    pub late_events: u64,
    /// Where it has rows or input, had them, or may have.
    pub extent: RangeSet,
    /// The input whose failure holds some intervals back.
    pub held_by: Option<String>,
    pub open: Option<Open>,
}

impl RunReport {
    /// With what applying the definitions did to each table.
    pub(crate) fn with_changes(mut self, changes: Vec<TableChange>) -> Self {
        self.tables
            .iter_mut()
            .zip(changes)
            .for_each(|(table, changes)| table.changes = changes.words);
        self
    }

    /// Each relation that failed, and why.
    pub fn failures(&self) -> impl Iterator<Item = (&str, String)> {
        let tables = self
            .tables
            .iter()
            .filter_map(|it| Some((&*it.name, format!("{:#}", it.load.as_ref().err()?))));
        let refusal = |view: &ViewRun| {
            view.audits
                .iter()
                .find(|it| it.blocks)
                .map(|it| format!("the audit `{}` did not pass", it.audit))
                .or(view.awaits_rebuild.then(|| "its new definition is not applied".into()))
        };
        let views = self
            .views
            .iter()
            .filter_map(move |it| Some((&*it.name, it.error.clone().or(refusal(it))?)));
        let chores = self.chores.iter().filter_map(|it| Some((&*it.name, it.error.clone()?)));
        let sinks = self
            .sinks
            .iter()
            .filter_map(|it| Some((&*it.label, format!("{:#}", it.delivered.as_ref().err()?))));
        tables
            .chain(views)
            .chain(sinks)
            .chain(chores)
            .chain(self.pause.clone().map(|why| ("the clock", why)))
    }
}
