//! Where a view is not simply its query, and where input is not as declared.

use penstock_ingest::PinnedTable;
use penstock_project::{Member, Table};
use penstock_store::{Backfill, Extras, Finding, Late};
use penstock_timeline::RangeSet;
use serde::Serialize;

use crate::Span;
use crate::backfill::share_left;

#[derive(Clone, Serialize)]
pub struct AuditStatus {
    pub audit: String,
    /// If not, the intervals are published.
    pub blocks: bool,
    pub ranges: Vec<Span>,
    /// Some of the offending rows.
    pub samples: Vec<String>,
}

#[derive(Serialize)]
pub struct BackfillStatus {
    pub left: Vec<Span>,
    /// Of its time.
    pub percent_done: u8,
}

/// What `final_after` and `rebuild_from` have kept out.
#[derive(Serialize)]
pub struct LateStatus {
    pub events: u64,
    pub ranges: Vec<Span>,
}

/// A field that input has, and that stands in `_extra`.
#[derive(Serialize)]
pub struct Drift {
    pub field: String,
    pub count: u64,
    /// A column has its name, but these values did not fit it, or have yet to be moved there.
    pub is_declared: bool,
}

impl AuditStatus {
    pub(crate) fn of(finding: &Finding) -> Self {
        let samples = finding.samples.iter().map(|(_, row)| row.clone()).collect();
        AuditStatus {
            audit: finding.audit.clone(),
            blocks: finding.blocks,
            ranges: Span::all(&finding.ranges),
            samples,
        }
    }
}

impl BackfillStatus {
    pub(super) fn of(backfill: &Backfill, occupied: &RangeSet) -> Option<Self> {
        let done = 1.0 - share_left(backfill, occupied);
        (!backfill.left.is_empty()).then(|| BackfillStatus {
            left: Span::all(&backfill.left),
            percent_done: (100.0 * done) as u8,
        })
    }
}

impl LateStatus {
    pub(super) fn of(late: &Late) -> Option<Self> {
        let events = late.events.iter().map(|(_, count)| count).sum();
        (!late.ranges.is_empty()).then(|| LateStatus { events, ranges: Span::all(&late.ranges) })
    }
}

/// The commonest first.
pub(super) fn drift(table: &Table, stored: &PinnedTable) -> Vec<Drift> {
    let mut extras = stored.appended.snapshot.extras();
    extras.add(&Extras::of(stored.appended.tail.iter().map(|chunk| &chunk.batch)));
    let members: Vec<Member> = table.columns.iter().map(|it| it.member.clone()).collect();
    let drift = |(field, count): (String, u64)| Drift {
        is_declared: Member::find(&members, &field).is_some(),
        field,
        count,
    };
    let mut all: Vec<Drift> = extras.0.into_iter().map(drift).collect();
    // A keyed table's earlier changes are never filled.
    all.retain(|it| !(it.is_declared && table.is_keyed()));
    all.sort_by_key(|it| std::cmp::Reverse(it.count));
    all
}
