//! Cuts due ranges into slices, each the work of one query, and plans that query.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, DFSchema, Result, ScalarValue};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableScan, ident, lit};
use penstock_project::Name;
use penstock_query::StoredTable;
use penstock_store::{Pinned, Snapshot};
use penstock_timeline::{Bucket, CALENDAR, Instant, NULL_TIME, Range, RangeSet, Zone, is_finite};

use crate::analysis::scan_id;
use crate::{Materialized, Scan, Standings, ViewTime};

/// Of Parquet input. Small slices keep hash tables in the processor's cache.
const SLICE_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Slice {
    pub range: Range,
    pub bytes: u64,
}

pub(crate) fn cut(view: &Materialized, due: &RangeSet, inputs: &Standings) -> Vec<Slice> {
    // Each input file weighs in at the first due interval that reads it.
    let (mut weights, mut shared_bytes): (Vec<(Instant, u64)>, u64) = (Vec::new(), 0);
    for scan in &view.scans {
        let input = &inputs[&scan.input].pinned.snapshot;
        if !scan.map.is_bounded() {
            shared_bytes += input.bytes();
            continue;
        }
        shared_bytes += overlap_bytes(view, scan, input);
        for file in &input.files {
            let reach = view.affected(&scan.map, &input.times(file)).intersect(due);
            weights.extend(reach.iter().next().map(|range| (range.start, file.bytes)));
        }
    }
    weights.sort();
    // Every slice reads the unmapped inputs and its overlaps again, so slices must be worth that.
    let target = SLICE_BYTES.max(2 * shared_bytes);
    let mut weights = weights.into_iter().peekable();
    let mut slices = Vec::new();
    for range in due.iter() {
        let (mut slice, mut last_start) = (Slice { range, bytes: 0 }, range.start);
        while let Some((start, bytes)) = weights.next_if(|(start, _)| *start < range.end) {
            if start > last_start && slice.bytes >= target {
                slices.push(Slice { range: Range::new(slice.range.start, start), ..slice });
                slice = Slice { range: Range::new(start, range.end), bytes: 0 };
            }
            (slice.bytes, last_start) = (slice.bytes + bytes, start);
        }
        slices.push(slice);
    }
    slices
}

/// About how much of `input` a rolling window makes two neighbouring slices both read.
fn overlap_bytes(view: &Materialized, scan: &Scan, input: &Snapshot) -> u64 {
    let bytes = |time: ViewTime| {
        let stored = input.extent(&input.files).real_hull()?;
        let width = |range: Range| range.end.abs_diff(range.start) as f64;
        let interval = time.interval.around(stored.end - 1);
        let overlap = width(scan.map.needs(interval)) - width(interval);
        (overlap > 2.0 * width(interval))
            .then(|| input.bytes() as f64 * (overlap / width(stored)).min(1.0))
    };
    view.time.and_then(bytes).unwrap_or(0.0) as u64
}

/// The stored bytes of the inputs that `ranges` are computed from.
pub fn input_bytes(view: &Materialized, ranges: &RangeSet, inputs: &Standings) -> u64 {
    let of_scan = |scan: &Scan| -> u64 {
        let needed = ranges.map(|range| scan.map.needs(range));
        inputs[&scan.input].pinned.snapshot.files_within(&needed).map(|file| file.bytes).sum()
    };
    view.scans.iter().map(of_scan).sum()
}

/// Parts of `slice`, so that less memory is needed or a failure is narrowed down.
pub(crate) fn split(view: &Materialized, slice: Slice, occupied: &RangeSet) -> Option<Vec<Slice>> {
    let interval = view.time?.interval;
    let Range { start, end } = slice.range;
    let rows = occupied.intersect(&slice.range.into()).real_hull();
    let rows = rows.filter(|rows| is_finite(rows.start) && is_finite(rows.end))?;
    let middle = interval.around(rows.start.midpoint(rows.end));
    let inner =
        [middle.start, middle.end].into_iter().find(|&cut| rows.start < cut && cut < rows.end);
    let cuts = inner.map_or(vec![start, rows.start, rows.end, end], |cut| vec![start, cut, end]);
    let ranges =
        cuts.windows(2).map(|pair| Range::new(pair[0], pair[1])).filter(|range| !range.is_empty());
    let ranges: Vec<Range> = ranges.collect();
    let bytes = slice.bytes / ranges.len() as u64;
    (ranges.len() > 1).then(|| ranges.into_iter().map(|range| Slice { range, bytes }).collect())
}

/// Limits a view's or an audit's query to a range of its time.
pub(crate) struct Limit<'a> {
    pub scans: &'a [Scan],
    pub time: Option<usize>,
    pub zone: Zone,
    pub reads_live: bool,
    /// No filter of the query meets a row outside the range, and so none fails for one. It is slower.
    pub isolates: bool,
}

impl<'a> Limit<'a> {
    pub fn of(view: &'a Materialized, zone: Zone) -> Self {
        let time = view.time.map(|time| time.column);
        Limit { scans: &view.scans, time, zone, reads_live: false, isolates: false }
    }

    pub fn apply(
        &self,
        plan: LogicalPlan,
        range: Range,
        pinned: impl Fn(&Name) -> Pinned,
    ) -> Result<LogicalPlan> {
        let limited = plan.transform_up_with_subqueries(|node| {
            let LogicalPlan::TableScan(scan) = &node else { return Ok(Transformed::no(node)) };
            let known = self.scans.iter().find(|known| known.id == scan_id(&scan.source));
            let Some((known, mut table)) = known.zip(StoredTable::of_scan(scan)) else {
                return Ok(Transformed::no(node));
            };
            table.pinned = pinned(&known.input);
            table.is_live = self.reads_live && table.is_view;
            let time = known
                .time
                .as_ref()
                .filter(|_| !known.is_history)
                .and_then(|it| scan.projected_schema.index_of_column_by_name(None, it));
            let source = provider_as_source(Arc::new(table));
            let pinned = LogicalPlan::TableScan(TableScan { source, ..scan.clone() });
            let mut rows =
                LogicalPlanBuilder::from(within(pinned, time, known.map.needs(range), self.zone)?);
            if self.isolates {
                // Filters do not move past a LIMIT.
                rows = rows.limit(0, Some(i64::MAX as usize))?;
            }
            rows.build().map(Transformed::yes)
        })?;
        within(limited.data, self.time, range, self.zone)
    }
}

fn within(plan: LogicalPlan, time: Option<usize>, range: Range, zone: Zone) -> Result<LogicalPlan> {
    if time.is_none() || range == Range::ALL {
        return Ok(plan);
    }
    let condition = condition(plan.schema(), time, range, zone);
    LogicalPlanBuilder::from(plan).filter(condition)?.build()
}

/// Whether a row's `time` column lies in `range`.
pub(crate) fn condition(schema: &DFSchema, time: Option<usize>, range: Range, zone: Zone) -> Expr {
    let Some(time) = time.filter(|_| range != Range::ALL) else { return lit(true) };
    let (qualifier, field) = schema.qualified_field(time);
    let column = || Expr::Column(Column::from((qualifier, field)));
    let value = |instant: Instant| match field.data_type() {
        DataType::Timestamp(_, label) => {
            lit(ScalarValue::TimestampMicrosecond(Some(instant), label.clone()))
        }
        _ => lit(ScalarValue::Date32(Some(
            zone.date(Bucket::day(zone).ceil(instant.clamp(CALENDAR.start, CALENDAR.end - 1))),
        ))),
    };
    let from = is_finite(range.start).then(|| column().gt_eq(value(range.start)));
    let until = is_finite(range.end).then(|| column().lt(value(range.end)));
    let real =
        from.into_iter().chain(until).reduce(Expr::and).unwrap_or_else(|| column().is_not_null());
    match range {
        Range::NULL => column().is_null(),
        Range { start: NULL_TIME, .. } => column().is_null().or(real),
        _ => real,
    }
}

/// A view's stored rows in `range`. In order, the NULL time comes first.
pub fn published(snapshot: &Arc<Snapshot>, range: Range, in_order: bool) -> Result<LogicalPlan> {
    let (rows, time) = (StoredTable::scan_of(snapshot.clone())?, snapshot.spec.time_position());
    let within = condition(rows.schema(), time, range, snapshot.lake.zone);
    match snapshot.spec.time.as_ref().filter(|_| in_order) {
        Some(time) => rows.filter(within)?.sort([ident(time).sort(true, true)])?.build(),
        None => rows.filter(within)?.build(),
    }
}
