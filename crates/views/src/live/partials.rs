//! Partial aggregates of files and chunks, which never change, so that a repeated query pays only
//! for new events. The cache is disposable: whatever it lacks is computed with the query.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::concat_batches;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, resources_err};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use penstock_query::Session;
use penstock_store::threads::lock;
use penstock_store::{Chunk, DataFile, Pinned};
use penstock_timeline::{Bucket, Instant, NULL_TIME, Range, RangeSet};

use super::merging::Mergeable;
use crate::analysis::scan_id;
use crate::{Materialized, Standings};

const CAPACITY_BYTES: usize = 256 << 20;
const MAX_ENTRIES: usize = 4096;
const MAX_ENTRY_ROWS: usize = 1 << 20;
/// Fewer new rows are aggregated again by each query.
const WORTH_CACHING_ROWS: usize = 4096;
/// Each shelf is a branch of the plan. Older ones are computed together.
const MAX_SHELVES: usize = 48;

/// Least recently used first.
#[derive(Default)]
pub struct Partials(Mutex<VecDeque<Arc<Entry>>>);

/// Parts share an entry if they are likely to go at the same time: by a flush, by compaction, or
/// when their interval is published.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Shelf {
    scan: usize,
    interval: Instant,
    lifetime: Lifetime,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lifetime {
    UntilFlushed,
    UntilCompacted,
    Lasting,
}

/// The merged results of all rows of some parts. It holds while the table has every one of them.
struct Entry {
    shelf: Shelf,
    parts: HashSet<PartId>,
    /// `None` if they are too many, or computing them failed.
    results: Option<RecordBatch>,
}

#[derive(Clone, Copy)]
enum Part<'a> {
    File(&'a DataFile),
    Chunk(&'a Arc<Chunk>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum PartId {
    File(String),
    Chunk(u64),
}

impl Part<'_> {
    fn id(&self) -> PartId {
        match self {
            Part::File(file) => PartId::File(file.name.clone()),
            Part::Chunk(chunk) => PartId::Chunk(chunk.id),
        }
    }

    fn rows(&self) -> usize {
        match self {
            Part::File(file) => file.rows as usize,
            Part::Chunk(chunk) => chunk.batch.num_rows(),
        }
    }

    fn times(&self, table: &Pinned) -> RangeSet {
        match self {
            Part::File(file) => table.snapshot.times(file),
            Part::Chunk(chunk) => chunk.times.clone(),
        }
    }

    fn lifetime(&self, table: &Pinned) -> Option<Lifetime> {
        match self {
            Part::File(file) if !table.outdated(file).is_empty() => None,
            Part::Chunk(_) if table.unfolded.is_some() => None,
            Part::File(file) if file.is_small() => Some(Lifetime::UntilCompacted),
            Part::File(_) => Some(Lifetime::Lasting),
            Part::Chunk(chunk) => (!chunk.is_small()).then_some(Lifetime::UntilFlushed),
        }
    }
}

fn only(table: &Pinned, parts: &[Part]) -> Pinned {
    let (mut files, mut tail) = (Vec::new(), Vec::new());
    for part in parts {
        match *part {
            Part::File(file) => files.push(file.clone()),
            Part::Chunk(chunk) => tail.push(chunk.clone()),
        }
    }
    Pinned {
        snapshot: Arc::new(table.snapshot.with_files(files)),
        tail,
        unfolded: table.unfolded.clone(),
    }
}

impl Partials {
    /// The view's plan with its mergeable aggregates read from the cache. It is exact in `range`.
    pub(super) fn apply(
        &self,
        session: &Session,
        view: &Materialized,
        range: Range,
        inputs: &Standings,
    ) -> Result<LogicalPlan> {
        let cached = view.plan.clone().transform_down(|node| {
            if let LogicalPlan::Aggregate(aggregate) = &node
                && let Some(mergeable) = Mergeable::of(session, aggregate)
                && let Some(scan) =
                    view.scans.iter().find(|it| it.id == scan_id(&mergeable.scan.source))
            {
                let interval =
                    view.time.filter(|_| scan.map.is_bounded()).map(|time| time.interval);
                let (table, needed) = (&inputs[&scan.input].pinned, scan.map.needs(range));
                if let Some(partial) = self.partial(session, &mergeable, table, needed, interval)? {
                    return Ok(Transformed::new(
                        mergeable.finish(partial)?,
                        true,
                        TreeNodeRecursion::Jump,
                    ));
                }
            }
            Ok(Transformed::no(node))
        });
        Ok(cached?.data)
    }

    /// `None` if the cache is of no help. Rows outside `needed` may count too: they cannot matter.
    fn partial(
        &self,
        session: &Session,
        aggregate: &Mergeable,
        table: &Pinned,
        needed: Range,
        interval: Option<Bucket>,
    ) -> Result<Option<LogicalPlan>> {
        let parts =
            table.snapshot.files.iter().map(Part::File).chain(table.tail.iter().map(Part::Chunk));
        let is_needed = |part: &Part| part.times(table).overlaps(needed);
        let (mut shelves, mut uncached) = (BTreeMap::<Shelf, Vec<Part>>::new(), Vec::new());
        for part in parts {
            let latest = part.times(table).hull().map_or(NULL_TIME, |range| range.end - 1);
            let (scan, interval) =
                (scan_id(&aggregate.scan.source), interval.map_or(0, |it| it.floor(latest)));
            match part.lifetime(table) {
                Some(lifetime) => {
                    shelves.entry(Shelf { scan, interval, lifetime }).or_default().push(part)
                }
                None => uncached.extend(Some(part).filter(is_needed)),
            }
        }
        let mut cached = Vec::new();
        for (shelf, mut parts) in
            shelves.into_iter().rev().filter(|(_, it)| it.iter().any(is_needed))
        {
            if cached.len() < MAX_SHELVES {
                let mut entry = self.find(shelf, &parts);
                let is_in = |entry: &Option<Arc<Entry>>, part: &Part| {
                    entry
                        .as_ref()
                        .is_some_and(|it| it.results.is_some() && it.parts.contains(&part.id()))
                };
                parts.retain(|part| is_needed(part) && !is_in(&entry, part));
                let cached_rows =
                    entry.as_ref().map_or(Some(0), |it| Some(it.results.as_ref()?.num_rows()));
                let new_rows: usize = parts.iter().map(Part::rows).sum();
                if cached_rows.is_some_and(|rows| new_rows >= WORTH_CACHING_ROWS.max(rows)) {
                    let earlier = entry.iter().filter_map(|it| it.scan()).collect::<Result<_>>()?;
                    let results =
                        collect(session, &aggregate.partial(only(table, &parts), earlier)?);
                    session.check_stop()?;
                    let ids = entry
                        .iter()
                        .flat_map(|it| it.parts.iter().cloned())
                        .chain(parts.iter().map(Part::id));
                    entry = Some(self.keep(Entry {
                        shelf,
                        parts: ids.collect(),
                        results: results.ok(),
                    }));
                    parts.retain(|part| !is_in(&entry, part));
                    if entry.as_ref().is_some_and(|it| it.results.is_none()) {
                        return Ok(None);
                    }
                }
                cached.extend(entry.and_then(|it| it.scan()).transpose()?);
            }
            uncached.extend(parts.into_iter().filter(is_needed));
        }
        (!cached.is_empty()).then(|| aggregate.partial(only(table, &uncached), cached)).transpose()
    }

    fn find(&self, shelf: Shelf, present: &[Part]) -> Option<Arc<Entry>> {
        let present: HashSet<PartId> = present.iter().map(Part::id).collect();
        let mut entries = lock(&self.0);
        let holding = entries
            .iter()
            .enumerate()
            .filter(|(_, it)| it.shelf == shelf && it.parts.is_subset(&present));
        let (at, _) = holding.max_by_key(|(_, entry)| entry.parts.len())?;
        let entry = entries.remove(at)?;
        Some(entries.push_back_mut(entry).clone())
    }

    fn keep(&self, entry: Entry) -> Arc<Entry> {
        let (entry, mut entries) = (Arc::new(entry), lock(&self.0));
        // One older entry stays, for the queries that pinned the table a moment earlier.
        let last = entries.iter().rfind(|it| it.shelf == entry.shelf).cloned();
        entries.retain(|it| {
            it.shelf != entry.shelf || last.as_ref().is_some_and(|last| Arc::ptr_eq(it, last))
        });
        entries.push_back(entry.clone());
        let mut bytes: usize = entries.iter().map(|it| it.bytes()).sum();
        while bytes > CAPACITY_BYTES || entries.len() > MAX_ENTRIES {
            bytes -= entries.pop_front().map_or(0, |it| it.bytes());
        }
        entry
    }
}

impl Entry {
    fn bytes(&self) -> usize {
        self.results.as_ref().map_or(0, RecordBatch::get_array_memory_size)
    }

    fn scan(&self) -> Option<Result<LogicalPlan>> {
        let results = self.results.as_ref()?;
        let table = MemTable::try_new(results.schema(), vec![vec![results.clone()]]);
        Some(table.and_then(|it| {
            LogicalPlanBuilder::scan("cached", provider_as_source(Arc::new(it)), None)?.build()
        }))
    }
}

fn collect(session: &Session, plan: &LogicalPlan) -> Result<RecordBatch> {
    let rows = session.run(plan, session.full_effort())?;
    let (schema, mut batches, mut count) = (rows.schema.clone(), Vec::new(), 0);
    for batch in rows {
        count += batches.push_mut(batch?).num_rows();
        if count > MAX_ENTRY_ROWS {
            return resources_err!("too many groups to cache");
        }
    }
    // Views of text would keep whole pages of the input alive.
    let compact = |column: &ArrayRef| match column.as_string_view_opt() {
        Some(text) => Arc::new(text.gc()),
        None => column.clone(),
    };
    let columns = concat_batches(&schema, &batches)?.columns().iter().map(compact).collect();
    Ok(RecordBatch::try_new(schema, columns)?)
}
