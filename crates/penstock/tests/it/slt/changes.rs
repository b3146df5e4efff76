//! The commands that change a pipeline, and the reports on them.

use anyhow::{Result, bail};
use penstock_engine::{Engine, Span, ViewAction};
use penstock_project::Case;
use penstock_timeline::{END, NULL_TIME, Range};

use super::{restated, spans, time};
use crate::project::{Project, instant};

fn range(from: &str, to: &str) -> Range {
    let bound = |text, open| if text == "*" { open } else { instant(text) };
    Range::new(bound(from, NULL_TIME), bound(to, END))
}

pub fn change(engine: &Engine, command: &str) -> Result<Vec<String>> {
    match command.split(' ').collect::<Vec<_>>()[..] {
        ["BACKFILL", view, from, to, "--dry-run"] => {
            let steps = engine.plan_backfill(view, range(from, to))?.steps.into_iter();
            let lines = steps.map(|step| {
                let spared: String =
                    step.spared.iter().map(|(why, it)| format!(" ({why} {})", spans(it))).collect();
                format!("{} {}{spared}", step.view, spans(&step.ranges))
            });
            return Ok(lines.collect());
        }
        ["BACKFILL", view, from, to, ref flags @ ..] => {
            drop(engine.start_backfill(view, range(from, to), !flags.is_empty())?)
        }
        ["ROLLBACK", view] => drop(engine.rollback(view)?),
        ["ROLLBACK", view, "--undo"] => engine.undo_rollback(view)?,
        ["DROP", name] => drop(engine.drop_undefined(&[name.into()])?),
        ["REPLAY", table, ref times @ ..] => {
            let report =
                engine.replay(table, times.first().map(|from| range(from, times[1])), &())?;
            return Ok(vec![format!("{} {}", report.accepted, report.rejected)]);
        }
        _ => bail!("unknown command"),
    }
    restated(engine.run(&())?)
}

pub fn report(engine: &Engine, command: &str) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    match command.split(' ').collect::<Vec<_>>()[..] {
        ["AWAITED", relation, through] => {
            let ranges = engine.outstanding(relation, instant(through), None)?.ranges;
            lines.extend(ranges.iter().map(|range| spans(&[Span::from(range)])));
        }
        ["CHANGES"] => {
            let plan = engine.plan()?;
            lines.extend(
                plan.tables.iter().flat_map(|it| {
                    it.changes.iter().map(|change| format!("{}: {change}", it.name))
                }),
            );
            for view in plan.views.iter().filter(|it| it.action != ViewAction::None) {
                let downstream: String =
                    view.downstream.iter().map(|name| format!(" > {name}")).collect();
                lines.push(format!(
                    "{}: {}{downstream}",
                    view.name,
                    serde_json::json!(view.action).as_str().unwrap()
                ));
                lines.extend(
                    view.diff
                        .iter()
                        .flat_map(|it| it.lines())
                        .filter(|it| it.starts_with(['+', '-']))
                        .map(String::from),
                );
            }
            lines.extend(plan.undefined.iter().map(|name| format!("{name}: undefined")));
        }
        _ => {
            for it in engine.status()?.relations {
                let mut note = |text: String| lines.push(format!("{}: {text}", it.name));
                for audit in &it.audits {
                    note(format!(
                        "{} {} {}",
                        audit.audit,
                        if audit.blocks { "blocks" } else { "warns" },
                        spans(&audit.ranges)
                    ));
                    audit.samples.iter().cloned().for_each(&mut note);
                }
                it.kept_before.iter().for_each(|it| note(format!("kept before {}", time(*it))));
                it.final_before.iter().for_each(|it| note(format!("final before {}", time(*it))));
                it.late
                    .iter()
                    .for_each(|it| note(format!("{} late in {}", it.events, spans(&it.ranges))));
                it.drift.iter().for_each(|drift| note(format!("{} {}", drift.field, drift.count)));
            }
        }
    }
    Ok(lines)
}

pub fn cases(project: &Project) -> Result<Vec<String>> {
    let (engine, mut lines) =
        (Engine::offline(&project.path(""), None, &project.host)?, Vec::new());
    for case in Case::read_all(&project.path(""))? {
        let mut note = |text: String| lines.push(format!("{}: {text}", case.name));
        match engine.run_case(&case, &project.host) {
            Ok(None) => note("ok".into()),
            Ok(Some(difference)) => {
                for (sign, rows) in [("-", difference.missing), ("+", difference.unexpected)] {
                    let cells = |row: Vec<Option<String>>| {
                        row.into_iter().map(|it| it.unwrap_or("NULL".into())).collect::<Vec<_>>()
                    };
                    rows.into_iter()
                        .for_each(|row| note(format!("{sign} {}", cells(row).join(" "))));
                }
            }
            Err(error) => format!("{error:#}").lines().take(1).for_each(|line| note(line.into())),
        }
    }
    Ok(lines)
}
