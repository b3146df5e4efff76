//! What `backfill`, `rollback` and `replay` say.

use penstock_engine::{BackfillPlan, ReplayReport, RolledBack};
use penstock_timeline::Zone;

use super::{count, number, size, spans, text};

pub fn backfill(plan: &BackfillPlan, zone: Zone, is_dry_run: bool) -> String {
    let heading = match (is_dry_run, plan.is_resumed) {
        (true, false) => "The backfill would compute:",
        (true, true) => "The backfill has begun, and has yet to compute:",
        (false, false) => "Backfill, which any later run or server resumes if it is cut off:",
        (false, true) => "Backfill, resumed:",
    };
    let width = plan.steps.iter().map(|step| step.view.len()).max().unwrap_or(0);
    let mut lines = vec![heading.to_owned()];
    for step in &plan.steps {
        lines.push(match step.ranges.is_empty() {
            true => format!("  {:width$}  nothing", step.view),
            false => format!(
                "  {:width$}  {}, from {} of input",
                step.view,
                spans(&step.ranges, zone),
                size(step.input_bytes)
            ),
        });
        lines.extend(step.spared.iter().map(|(why, ranges)| {
            format!("  {:width$}  not {}, which is {why}", "", spans(ranges, zone))
        }));
    }
    text(lines)
}

pub fn rollback(view: &str, done: &RolledBack, zone: Zone) -> String {
    let mut lines = vec![match done.replaced_at {
        Some(time) => {
            format!("{view}: rolled back to the rows that it had until {}", zone.format(time.0))
        }
        None => format!("{view}: it is back on its earlier definition already"),
    }];
    if let Some(definition) = &done.to_restore {
        lines.push(
            "It is not refreshed until the project has that definition again, or a new one:".into(),
        );
        lines.extend(definition.lines().map(|line| format!("  {line}")));
    }
    text(lines)
}

pub fn replay(table: &str, report: &ReplayReport, is_reparse: bool) -> String {
    let (accepted, rejected) = (count(report.accepted, "row"), number(report.rejected));
    let mut parts = vec![match (is_reparse, report.accepted + report.rejected) {
        (true, 0) => "no raw records to read again".into(),
        (false, 0) => "no rejected records to replay".into(),
        (true, _) => format!("read {accepted} again"),
        (false, _) => format!("stored {accepted}"),
    }];
    if report.rejected > 0 {
        let verb = if is_reparse { "rejected" } else { "still rejects" };
        parts.push(format!("{verb} {rejected} (see {table}_rejected)"));
    }
    if report.without_raw > 0 {
        parts.push(format!("left {} from before `keep_raw`", count(report.without_raw, "row")));
    }
    let notes = report.first_rejects.iter().map(|note| format!("  {note}"));
    text([format!("{table}: {}", parts.join("; "))].into_iter().chain(notes))
}
