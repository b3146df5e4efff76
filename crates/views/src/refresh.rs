//! Recomputes a view's due ranges, and swaps them in.

mod compute;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use penstock_ingest::Progress;
use penstock_query::Session;
use penstock_store::{Commit, Snapshot, TableWriter};
use penstock_timeline::RangeSet;

use crate::slices::{self, Slice};
use crate::{Materialized, Schedule, Standings};
use compute::Computation;

/// Of Parquet input. A long backfill commits as it goes, so that a crash loses little of it.
const COMMIT_BYTES: u64 = 512 << 20;

#[derive(Debug, Default)]
pub struct RefreshReport {
    /// Rows in the ranges that were computed.
    pub rows: u64,
    /// Ranges with rows that were published for the first time.
    pub published: RangeSet,
    /// Ranges that had been published and were computed again.
    pub restated: RangeSet,
    pub failed: RangeSet,
    pub error: Option<String>,
    /// Unlike other failures of a query, this may pass with no change in the inputs.
    pub lacked_memory: bool,
    /// The inputs whose changes the restatements are for.
    pub causes: BTreeSet<String>,
}

/// Brings `snapshot` and `schedule` up to date with `inputs`. An interval whose query fails keeps
/// its old rows and is reported; only a failure of storage is an error.
pub fn refresh(
    session: &Session,
    view: &Materialized,
    snapshot: &mut Arc<Snapshot>,
    schedule: &mut Schedule,
    inputs: &Standings,
    most_commits: usize,
    progress: &dyn Progress,
) -> Result<RefreshReport> {
    let has_changed = |scan: &&crate::Scan| {
        let consumed = snapshot.ledger.consumed.get(&scan.input.to_string());
        let changed =
            view.affected(scan, &inputs[&scan.input].pinned.snapshot.changed_since(consumed));
        !changed.intersect(&schedule.due).intersect(&schedule.state.published).is_empty()
    };
    let causes = view.scans.iter().filter(has_changed).map(|scan| scan.input.to_string());
    let mut report = RefreshReport { causes: causes.collect(), ..RefreshReport::default() };
    let mut slices = slices::cut(view, &schedule.due, inputs);
    if slices.iter().map(|slice| slice.bytes).sum::<u64>() > COMMIT_BYTES {
        // What has just closed goes before restatements and older work.
        slices.sort_by_key(|it| (schedule.state.published.covers(it.range), Reverse(it.range)));
    }
    progress
        .start(&format!("refreshing {}", view.name), slices.iter().map(|slice| slice.bytes).sum());
    let mut groups = group(slices, if schedule.is_rebuild { u64::MAX } else { COMMIT_BYTES });
    groups.truncate(most_commits);
    let is_redescribed = !schedule.is_rebuild && snapshot.spec != view.spec;
    if groups.is_empty() && is_redescribed {
        groups.push(Vec::new());
    }
    let mut untried = schedule.resting.clone();
    for slices in groups {
        let rest = TableWriter::new(snapshot, &view.spec);
        let computation = Computation {
            session,
            view,
            snapshot,
            inputs,
            occupied: &schedule.occupied,
            rest: &rest,
            progress,
        };
        let outcome = computation.run(slices)?;
        report.failed = report.failed.union(&outcome.failed);
        report.error = report.error.or(outcome.error);
        report.lacked_memory |= outcome.lacked_memory;
        if report.error.is_some() && schedule.is_rebuild {
            snapshot.discard(&outcome.files);
            break;
        }
        let mut commit = Commit {
            spec: view.spec.clone(),
            add: outcome.files,
            changed: outcome.touched,
            ..snapshot.begin("REFRESH")
        };
        let with_rows = view
            .time
            .map_or(RangeSet::all(), |time| commit.changed.map(|it| time.interval.round_out(it)));
        if schedule.is_rebuild {
            (commit.remove, commit.changed) = (snapshot.files.clone(), RangeSet::all());
        } else {
            commit.changed =
                snapshot.cut(&outcome.done, &rest, &mut commit)?.union(&commit.changed);
        }
        commit.add.extend(rest.finish(session.threads)?.files);

        let mut state = schedule.state.clone();
        report.rows += outcome.rows;
        report.restated = report.restated.union(&outcome.done.intersect(&state.published));
        report.published =
            report.published.union(&outcome.done.subtract(&state.published).intersect(&with_rows));
        (state.published, state.current) =
            (state.published.union(&outcome.done), state.current.union(&outcome.done));
        untried = untried.subtract(&outcome.done);
        state.failed = report.failed.union(&untried);
        state.error = report.error.clone().or(state.error.filter(|_| !untried.is_empty()));
        commit.ledger.view = Some(state.clone());
        let positions = view
            .scans
            .iter()
            .map(|scan| (scan.input.to_string(), inputs[&scan.input].pinned.snapshot.position()));
        commit.ledger.consumed =
            positions.filter_map(|(name, position)| Some((name, position?))).collect();
        *snapshot = snapshot.commit(commit)?;
        (schedule.state, schedule.is_rebuild) = (state, false);
        schedule.due = schedule.due.subtract(&outcome.done);
    }
    Ok(report)
}

fn group(slices: Vec<Slice>, bytes_per_group: u64) -> Vec<Vec<Slice>> {
    let (mut groups, mut bytes) = (Vec::<Vec<Slice>>::new(), 0);
    for slice in slices {
        match groups.last_mut().filter(|_| bytes < bytes_per_group) {
            Some(group) => group.push(slice),
            None => {
                groups.push(vec![slice]);
                bytes = 0;
            }
        }
        bytes += slice.bytes;
    }
    groups
}
