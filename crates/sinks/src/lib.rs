//! Delivers a view's published intervals to PostgreSQL, files and webhooks.
//!
//! A delivery replaces a range of whole intervals, so making it twice does no harm. The destination
//! keeps a [`Cursor`] with the rows, and what is left to do follows from that and the view's ledger.

mod files;
mod intervals;
mod postgres;
mod webhook;

use std::path::Path;

use anyhow::Result;
use penstock_project::{Name, Settings, Sink};
use penstock_render::Batches;
use penstock_store::{Position, Snapshot};
use penstock_timeline::{Bucket, Instant, MILLISECOND, NULL_TIME, Range, RangeSet, to_rfc_3339};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
/// About what one delivery holds, unless an interval has more.
const ROWS_PER_DELIVERY: u64 = 500_000;

/// How far a destination has got.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cursor {
    format: u32,
    /// The version of the view that it equals, outside `pending`.
    position: Option<Position>,
    pending: RangeSet,
    pub revision: i64,
}

impl Default for Cursor {
    fn default() -> Self {
        Cursor { format: FORMAT, position: None, pending: RangeSet::all(), revision: 0 }
    }
}

/// A view at one version.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub name: &'a Name,
    pub snapshot: &'a Snapshot,
    /// `None` for a view without time.
    pub interval: Option<Bucket>,
}

pub trait Destination {
    /// As it was stored, if anything has been delivered.
    fn cursor(&self) -> Option<Cursor>;

    /// Whether rows must come in the order of their time, NULL first.
    fn needs_order(&self) -> bool {
        true
    }

    /// Replaces what it has in `range` by `rows`, and stores `after`.
    fn replace(&mut self, range: Range, rows: Batches, after: &Cursor) -> Result<()>;
}

/// Relative paths start at `root`.
pub fn open<'a>(
    name: &'a str,
    settings: &Settings,
    root: &Path,
    source: Source<'a>,
) -> Result<Box<dyn Destination + 'a>> {
    let destination: Box<dyn Destination> = match &settings.sinks[name] {
        Sink::Postgres(sink) => {
            Box::new(postgres::Table::open(sink, settings.destination(sink)?, source)?)
        }
        Sink::Files(sink) => {
            Box::new(files::Folder::open(sink, root, settings.vacuum_after, source)?)
        }
        Sink::Webhook(sink) => Box::new(webhook::Hook::open(name, sink, root, source)?),
    };
    let is_known = destination.cursor().is_none_or(|it| it.format <= FORMAT);
    anyhow::ensure!(is_known, "a later release of Penstock has delivered to it");
    Ok(destination)
}

impl Cursor {
    /// The range to deliver next, and the cursor after that.
    pub fn next(&self, source: Source, now: Instant) -> Option<(Range, Cursor)> {
        let Source { snapshot, interval, .. } = source;
        let changed = snapshot.changed_since(self.position.as_ref()).union(&self.pending);
        let whole = |range| interval.map_or(Range::ALL, |it| it.round_out(range));
        // The destination keeps what has expired here.
        let pending = changed.map(whole).subtract(&snapshot.expired().map(whole));
        let mut range = pending.iter().next()?;
        let start_of = |file| snapshot.times(file).real_hull().map_or(NULL_TIME, |it| it.start);
        let within = range.into();
        let mut files: Vec<_> =
            snapshot.files_within(&within).map(|it| (start_of(it), it.rows)).collect();
        files.sort();
        let mut rows = 0;
        for (start, more) in files {
            let cut = whole(Range::new(start, start + 1)).start;
            if rows >= ROWS_PER_DELIVERY && cut > range.start {
                range.end = cut;
                break;
            }
            rows += more;
        }
        // By the clock, so that it rises even where a delivery was made and its cursor was not stored.
        let revision = (now / MILLISECOND).max(self.revision + 1);
        let pending = pending.subtract(&range.into());
        Some((range, Cursor { format: FORMAT, position: snapshot.position(), pending, revision }))
    }
}

/// A range as receivers see it.
#[derive(Clone, Serialize, Deserialize)]
struct Bounds {
    from: Option<String>,
    to: Option<String>,
    null_time: bool,
}

impl From<Range> for Bounds {
    fn from(range: Range) -> Self {
        // Else the NULL time alone would read as all time.
        let first =
            || to_rfc_3339(penstock_timeline::CALENDAR.start).filter(|_| range == Range::NULL);
        Bounds {
            from: to_rfc_3339(range.start).or_else(first),
            to: to_rfc_3339(range.end).or_else(first),
            null_time: range.start == NULL_TIME,
        }
    }
}
