use penstock_engine::{EventCost, Plan, Reach, TablePlan, ViewAction, ViewPlan};
use penstock_timeline::Zone;

use super::{count, expiry, labelled, printable, size, spans};

pub fn plan(plan: &Plan, zone: Zone, is_offline: bool) -> String {
    let mut lines = if is_offline { vec![summary(plan)] } else { steps(plan, zone) };
    if !plan.views.is_empty() {
        lines.push("\nWhat one new event costs:".into());
    }
    for view in &plan.views {
        lines.push(match view.every.as_ref().zip(view.time.as_ref()) {
            Some((every, time)) => format!("  {} (intervals of {every}, by {time})", view.name),
            None => format!("  {} (no intervals)", view.name),
        });
        let width = view.inputs.iter().map(|cost| cost.input.len()).max().unwrap_or(0);
        for cost in &view.inputs {
            lines.push(format!("    in {:width$}  restates {}", cost.input, reach(cost)));
            let columns = cost.columns.as_ref().map(|names| match &names[..] {
                [] => "an update costs nothing".into(),
                _ => format!("an update counts only if it changes {}", names.join(", ")),
            });
            let downstream = (!cost.downstream.is_empty())
                .then(|| format!("then also: {}", cost.downstream.join(", ")));
            lines.extend(
                columns
                    .into_iter()
                    .chain(downstream)
                    .map(|it| format!("       {:width$}  {it}", "")),
            );
        }
    }
    printable(&lines.join("\n")) + "\n"
}

fn summary(plan: &Plan) -> String {
    let (tables, views) = (
        count(plan.tables.len() as u64, "table"),
        count(plan.views.len() as u64, "materialized view"),
    );
    format!("The project is valid, with {tables} and {views}.")
}

fn steps(plan: &Plan, zone: Zone) -> Vec<String> {
    let tables = plan.tables.iter().map(|table| (&table.name, table_steps(table)));
    let views = plan.views.iter().map(|view| (&view.name, view_step(view, zone)));
    let expiring = plan.expiring.iter().map(|(name, it)| {
        (name, Some(format!("delete {}, as its retention says", expiry(it, zone))))
    });
    let steps: Vec<_> = tables
        .chain(views)
        .chain(expiring)
        .filter_map(|(name, step)| Some((name, step?)))
        .collect();
    let heading = if steps.is_empty() {
        "`penstock run` has nothing to do."
    } else {
        "`penstock run` would:"
    };
    let mut lines = vec![heading.into()];
    lines.extend(labelled(&steps).map(|line| format!("  {line}")));
    if !plan.undefined.is_empty() {
        let names = plan.undefined.join(", ");
        lines.push(format!("\nIn the lake but no longer defined, and kept until `penstock run --drop NAME`: {names}"));
    }
    lines
}

fn table_steps(table: &TablePlan) -> Option<String> {
    let load = match &table.files[..] {
        [] => None,
        [file] => Some(format!("load what is new in {file} ({})", size(table.bytes))),
        files => Some(format!(
            "load what is new in {} ({})",
            count(files.len() as u64, "file"),
            size(table.bytes)
        )),
    };
    let rewrite = (table.rewritten_bytes > 0)
        .then(|| format!("rewrite {} of its files for that", size(table.rewritten_bytes)));
    let steps: Vec<String> = table.changes.iter().cloned().chain(rewrite).chain(load).collect();
    (!steps.is_empty()).then(|| steps.join(if table.rewritten_bytes > 0 { "\n" } else { "; " }))
}

fn view_step(view: &ViewPlan, zone: Zone) -> Option<String> {
    let input = size(view.input_bytes);
    let step = match (view.action, view.kept_before) {
        (ViewAction::None, _) => return None,
        (ViewAction::Build, _) => "build".into(),
        (ViewAction::Rebuild, None) => {
            format!(
                "rebuild its {} from {input} of input, as its definition has changed",
                count(view.stored_rows, "row")
            )
        }
        (ViewAction::Rebuild, Some(kept)) => {
            format!(
                "rebuild from {} on, from {input} of input, as its definition has changed; earlier intervals stay",
                zone.format(kept.0)
            )
        }
        (ViewAction::Restore, _) => "put back the rows that it had under this definition".into(),
        (ViewAction::Refresh, _) if view.has_backfill => {
            format!("go on with its backfill, and so refresh {}", spans(&view.due, zone))
        }
        (ViewAction::Refresh, _) if view.due.is_empty() => {
            "refresh what the new input touches".into()
        }
        (ViewAction::Refresh, _) => {
            format!("refresh {}, from {input} of input", spans(&view.due, zone))
        }
        (ViewAction::Audit, _) => "run its changed audits on what is published".into(),
        (ViewAction::Hold, _) => "leave it as it is, as it is rolled back".into(),
    };
    let kept = view.replaces_kept_before.filter(|_| view.action == ViewAction::Rebuild);
    let kept = kept.map(|it| {
        format!(
            "warning: this also replaces intervals before {}, which `rebuild_from` had kept",
            zone.format(it.0)
        )
    });
    let diff =
        view.diff.iter().flat_map(|diff| diff.lines()).filter(|line| !line.starts_with("@@"));
    let downstream = (!view.downstream.is_empty())
        .then(|| format!("downstream: {}", view.downstream.join(", ")));
    Some(
        [step]
            .into_iter()
            .chain(kept)
            .chain(diff.map(|line| format!("  {line}")))
            .chain(downstream)
            .collect::<Vec<_>>()
            .join("\n"),
    )
}

fn reach(cost: &EventCost) -> String {
    match &cost.reach {
        Reach::Intervals { at_most: 1 } => "1 interval".into(),
        Reach::Intervals { at_most } => format!("up to {}", count(*at_most, "interval")),
        Reach::EarlierIntervals => "every earlier interval".into(),
        Reach::LaterIntervals => "every later interval".into(),
        Reach::FromTheChangeOn => "the intervals from the time of the change on".into(),
        Reach::Nothing => "nothing, as `ignore_changes` says".into(),
        Reach::Everything { because } => format!("everything: {because}"),
    }
}
