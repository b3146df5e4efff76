//! Runs a view's audits on rows that are written, but not published yet.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, Result};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use penstock_project::{ColumnType, Name};
use penstock_query::{Effort, Rows, Session, is_out_of_memory, is_storage_failure, message};
use penstock_store::{Failures, Finding, Pinned, Snapshot, instants, intervals_of};
use penstock_timeline::{END, Instant, NULL_TIME, Range, RangeSet, is_finite};

use super::Planned;
use crate::slices::{self, Slice};
use crate::{Materialized, Standings};

/// Each is a query.
const MOST_RANGES: usize = 4;
const MOST_SPLITS: usize = 32;
const SAMPLES_PER_INTERVAL: usize = 3;
const LONGEST_SAMPLE: usize = 1000;

/// How a query that has failed is tried once more.
#[derive(Clone, Copy, PartialEq)]
enum Care {
    None,
    Isolate,
    Spill,
}

pub(crate) struct Examiner<'a> {
    pub session: &'a Session,
    pub view: &'a Materialized,
    /// The view as it would be.
    pub candidate: Arc<Snapshot>,
    pub inputs: &'a Standings,
    /// Known to pass `check` and `unique`.
    pub sieved: &'a RangeSet,
}

impl Examiner<'_> {
    /// What fails in `ranges`. So does an audit that cannot be computed: as an error if memory is
    /// why, since that may pass, and otherwise as a finding.
    pub fn failures(&self, ranges: &RangeSet) -> Result<Failures> {
        let mut failures = Failures::default();
        for audit in &self.view.audits.list {
            let mut finding = Finding {
                audit: audit.name.clone(),
                blocks: audit.blocks,
                ranges: RangeSet::default(),
                samples: Vec::new(),
            };
            let is_sieved = audit.unique.is_some() || audit.offence.is_some();
            let spared = if is_sieved { self.sieved.clone() } else { self.beyond_reach(audit) };
            for (ranges, error) in
                self.examine_all(audit, &ranges.subtract(&spared), &mut finding)?
            {
                if is_out_of_memory(&error) && audit.blocks {
                    failures.failed = failures.failed.union(&ranges);
                    failures.error = Some(format!(
                        "the audit `{}` needs more memory than `refresh_memory` in penstock.toml allows",
                        audit.name
                    ));
                    continue;
                }
                finding.ranges = finding.ranges.union(&ranges);
                let why = format!("it cannot be computed: {}", message(&error));
                finding.samples.extend(ranges.hull().map(|it| (it.start, why)));
            }
            finding.samples.truncate(Finding::MOST_SAMPLES);
            failures.findings.extend((!finding.ranges.is_empty()).then_some(finding));
        }
        Ok(failures)
    }

    /// Returns where the audit's query fails, as narrowly as halving finds it.
    fn examine_all(
        &self,
        audit: &Planned,
        ranges: &RangeSet,
        finding: &mut Finding,
    ) -> Result<Vec<(RangeSet, DataFusionError)>> {
        let (mut errors, mut splits) = (Vec::new(), 0..MOST_SPLITS);
        let mut queue: Vec<(Range, Care)> =
            ranges.coarsen(MOST_RANGES).iter().rev().map(|it| (it, Care::None)).collect();
        while let Some((range, care)) = queue.pop() {
            let wanted = ranges.intersect(&range.into());
            let error = match self.examine(audit, range, &wanted, care, finding) {
                Ok(()) => continue,
                Err(error) if is_storage_failure(&error) => return Err(error),
                Err(error) => error,
            };
            let stored =
                self.candidate.extent(&self.candidate.files).map(|it| self.view.intervals(it));
            match slices::split(self.view, Slice { range, bytes: 0 }, &stored)
                .filter(|_| splits.next().is_some())
            {
                Some(parts) => queue.extend(parts.iter().rev().map(|it| (it.range, Care::None))),
                None if care != Care::None => errors.push((wanted, error)),
                None => queue.push((
                    range,
                    if is_out_of_memory(&error) { Care::Spill } else { Care::Isolate },
                )),
            }
        }
        Ok(errors)
    }

    /// Where what an audit compares the view with has expired.
    fn beyond_reach(&self, audit: &Planned) -> RangeSet {
        let bounded =
            audit.scans.iter().filter(|it| it.input != self.view.name && it.map.is_bounded());
        let expired = bounded.map(|it| {
            self.view.affected(&it.map, &self.inputs[&it.input].pinned.snapshot.expired())
        });
        expired.fold(RangeSet::default(), |all, more| all.union(&more))
    }

    fn examine(
        &self,
        audit: &Planned,
        range: Range,
        wanted: &RangeSet,
        care: Care,
        finding: &mut Finding,
    ) -> Result<()> {
        let counts = self.count(audit, range, care)?;
        let interval = |start: Instant| self.view.intervals(Range::new(start, start + 1));
        let failing = match audit.min_rows {
            Some(least) => {
                let enough = counts.iter().filter(|(_, rows)| **rows >= least);
                self.expects_rows(wanted)
                    .subtract(&enough.map(|(start, _)| interval(*start)).collect())
            }
            None => counts.keys().map(|start| interval(*start)).collect(),
        };
        let failing = failing.intersect(wanted);
        let mut left = failing.clone();
        while let Some(first) =
            left.hull().filter(|_| finding.samples.len() < Finding::MOST_SAMPLES)
        {
            let first = interval(first.start);
            let samples = match audit.min_rows {
                Some(least) => {
                    let (zone, rows) =
                        (self.session.lake.zone, counts.get(&first.start).unwrap_or(&0));
                    vec![format!(
                        "{} has {rows} of the {least} rows needed",
                        zone.format_range(first)
                    )]
                }
                None => self.samples(audit, first, care)?,
            };
            finding.samples.extend(samples.into_iter().map(|row| (first.start, row)));
            left = left.subtract(&first.into());
        }
        finding.ranges = finding.ranges.union(&failing);
        Ok(())
    }

    /// From when the view has a row, or all its inputs have begun. Where no input closes an
    /// interval, up to its last row.
    fn expects_rows(&self, wanted: &RangeSet) -> RangeSet {
        let Some(time) = self.view.time else { return RangeSet::all() };
        let rows = self
            .candidate
            .extent(&self.candidate.files)
            .real_hull()
            .map(|it| time.interval.round_out(it));
        let bounded = self.view.scans.iter().filter(|scan| scan.map.is_bounded());
        let starts = bounded.filter_map(|it| {
            self.view.affected(&it.map, &self.inputs[&it.input].occupied).real_hull()
        });
        let begun = starts.map(|range| range.start).max().filter(|it| is_finite(*it));
        let start = begun.into_iter().chain(rows.map(|it| it.start)).min().unwrap_or(END);
        let end =
            wanted.hull().map(|it| it.end).filter(|it| is_finite(*it)).or(rows.map(|it| it.end));
        Range::new(start, end.unwrap_or(start)).into()
    }

    fn plan(&self, audit: &Planned, range: Range, isolates: bool) -> Result<LogicalPlanBuilder> {
        let pinned = |name: &Name| match *name == self.view.name {
            true => Pinned::from(self.candidate.clone()),
            false => self.inputs[name].pinned.clone(),
        };
        let limit = slices::Limit {
            scans: &audit.scans,
            time: audit.time,
            zone: self.session.lake.zone,
            reads_live: false,
            isolates,
        };
        limit.apply(audit.plan.clone(), range, pinned).map(LogicalPlanBuilder::from)
    }

    fn run(&self, plan: &LogicalPlan, care: Care) -> Result<Rows> {
        self.session
            .run(plan, Effort { hash_joins: care != Care::Spill, ..self.session.full_effort() })
    }

    /// The query's rows, by the start of their interval. Only their time is read.
    fn count(&self, audit: &Planned, range: Range, care: Care) -> Result<BTreeMap<Instant, u64>> {
        let (rows, zone) =
            (self.plan(audit, range, care == Care::Isolate)?, self.session.lake.zone);
        let time = audit.time.map(|at| Expr::from(rows.schema().qualified_field(at)));
        let plan: LogicalPlan = rows.project(time)?.build()?;
        let mut counts = BTreeMap::new();
        for batch in self.run(&plan, care)? {
            let batch = batch?;
            match batch.columns().first().zip(self.view.time) {
                Some((times, time)) if *times.data_type() == DataType::Date32 => {
                    intervals_of(&instants(times, zone), time.interval, &mut counts)
                }
                Some((times, time)) => {
                    let times = cast(times, &ColumnType::Timestamp.arrow(zone))?;
                    intervals_of(&instants(&times, zone), time.interval, &mut counts)
                }
                None if batch.num_rows() > 0 => {
                    *counts.entry(NULL_TIME).or_default() += batch.num_rows() as u64
                }
                None => {}
            }
        }
        Ok(counts)
    }

    fn samples(&self, audit: &Planned, interval: Range, care: Care) -> Result<Vec<String>> {
        let plan = self
            .plan(audit, interval, care == Care::Isolate)?
            .limit(0, Some(SAMPLES_PER_INTERVAL))?
            .build()?;
        let batches = self.run(&plan, care)?.collect::<Result<Vec<_>>>()?;
        let mut json = Vec::new();
        if let Err(why) = penstock_render::json_lines(&mut batches.into_iter().map(Ok), &mut json) {
            return Ok(vec![format!("its rows cannot be shown: {why}")]);
        }
        let shorten = |row: &str| row[..row.floor_char_boundary(LONGEST_SAMPLE)].to_owned();
        Ok(String::from_utf8_lossy(&json).lines().map(shorten).collect())
    }
}
