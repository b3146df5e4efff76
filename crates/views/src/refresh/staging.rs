//! The files that a refresh adds and removes.

use anyhow::{Result, ensure};
use arrow::array::{RecordBatch, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef};
use penstock_ingest::{widen, widens};
use penstock_store::{Commit, Snapshot, TableSpec, TableWriter, instants, rows_within, type_name};
use penstock_timeline::RangeSet;

use super::{Outcome, Refresh};
use crate::Schedule;

/// The commit that would publish all that was computed. Every file in it is written.
pub(super) fn stage(
    refresh: &Refresh,
    snapshot: &Snapshot,
    schedule: &Schedule,
    outcome: &mut Outcome,
    rest: TableWriter,
) -> Result<Commit> {
    let mut commit = Commit {
        spec: refresh.view.spec.clone(),
        add: std::mem::take(&mut outcome.files),
        changed: outcome.touched.clone(),
        ..snapshot.begin("REFRESH")
    };
    if schedule.is_rebuild {
        let (kept, fields) = (&schedule.state.kept, commit.spec.schema.fields());
        let has_columns = snapshot.spec.schema.fields().iter().all(|it| fields[..].contains(it));
        let stays = |file: &&_| has_columns && snapshot.times(file).subtract(kept).is_empty();
        commit.remove = snapshot.files.iter().filter(|file| !stays(file)).cloned().collect();
        carry(&snapshot.with_files(commit.remove.clone()), kept, &commit.spec, &rest)?;
        commit.changed = if has_columns { kept.complement() } else { RangeSet::all() };
        commit.ledger.floor.take_if(|_| commit.spec.time != snapshot.spec.time);
    } else {
        commit.changed = snapshot.cut(&outcome.done, &rest, &mut commit)?.union(&commit.changed);
    }
    commit.add.extend(rest.finish(refresh.session.threads)?.files);
    Ok(commit)
}

/// Takes the new rows in `ranges` out of `commit` again, and counts them. The old rows stay, unless
/// they are of another definition.
pub(super) fn withhold(
    snapshot: &Snapshot,
    commit: &mut Commit,
    ranges: &RangeSet,
    is_rebuild: bool,
) -> Result<u64> {
    if ranges.is_empty() {
        return Ok(0);
    }
    let staged = Snapshot { spec: commit.spec.clone(), ..snapshot.with_files(commit.add.clone()) };
    let (writer, mut undoing) = (TableWriter::new(snapshot, &commit.spec), staged.begin("REFRESH"));
    staged.cut(ranges, &writer, &mut undoing)?;
    let mut restored = 0;
    if !is_rebuild {
        restored =
            carry(&snapshot.with_files(commit.remove.clone()), ranges, &commit.spec, &writer)?;
        commit.changed = commit.changed.subtract(ranges);
    }
    undoing.add = writer.finish(1)?.files;
    let left = staged.after(&undoing);
    snapshot.discard(&undoing.remove);
    commit.add = left.files.clone();
    Ok(staged.rows() + restored - left.rows())
}

/// Whether rows that `rebuild_from` keeps may be able to take a column's new type.
pub fn can_carry(from: &DataType, to: &DataType) -> Result<(), String> {
    widens(from, to).or_else(|why| (from.is_numeric() && to.is_numeric()).then_some(()).ok_or(why))
}

/// Writes the rows that `from` has in `ranges` with the columns of `spec`, and counts them.
fn carry(
    from: &Snapshot,
    ranges: &RangeSet,
    spec: &TableSpec,
    writer: &TableWriter,
) -> Result<u64> {
    let (zone, mut rows) = (from.lake.zone, 0);
    for file in from.files_within(ranges) {
        for batch in from.read(file)? {
            let mut batch = batch?;
            if let Some(time) = from.spec.time_position() {
                batch = rows_within(&batch, &instants(batch.column(time), zone), ranges)?;
            }
            let column = |field: &FieldRef| {
                let (name, kind) = (field.name(), field.data_type());
                let Some(old) = batch.column_by_name(name) else {
                    return Ok(new_null_array(kind, batch.num_rows()));
                };
                let new = widen(old, kind, zone)?;
                ensure!(
                    widens(old.data_type(), kind).is_ok() || *cast(&new, old.data_type())? == **old,
                    "the intervals before `rebuild_from` have a `{name}` that {} cannot hold exactly",
                    type_name(kind)
                );
                Ok(new)
            };
            let columns = spec.schema.fields().iter().map(column).collect::<Result<_>>()?;
            rows += batch.num_rows() as u64;
            writer.push(0, RecordBatch::try_new(spec.schema.clone(), columns)?)?;
        }
    }
    Ok(rows)
}
