use penstock_engine::{EventCost, Plan, Reach, TablePlan, ViewAction, ViewPlan};
use penstock_timeline::Zone;

use super::{count, expiry, printable, size, spans};

pub fn plan(plan: &Plan, zone: Zone) -> String {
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
    let width = steps.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let mut lines = vec![
        if steps.is_empty() {
            "`penstock run` has nothing to do."
        } else {
            "`penstock run` would:"
        }
        .into(),
    ];
    lines.extend(steps.iter().map(|(name, step)| format!("  {name:width$}  {step}")));
    if !plan.undefined.is_empty() {
        lines.push(format!(
            "\nIn the lake but no longer defined, and left as they are: {}",
            plan.undefined.join(", ")
        ));
    }
    if !plan.views.is_empty() {
        lines.push("\nWhat one new event costs:".into());
    }
    for view in &plan.views {
        lines.push(match view.every.as_ref().zip(view.time.as_ref()) {
            Some((every, time)) => format!("  {} (intervals of {every}, by {time})", view.name),
            None => format!("  {} (no intervals)", view.name),
        });
        let width = view.inputs.iter().map(|cost| cost.input.len()).max().unwrap_or(0);
        lines.extend(
            view.inputs
                .iter()
                .map(|cost| format!("    in {:width$}  restates {}", cost.input, reach(cost))),
        );
    }
    printable(&lines.join("\n")) + "\n"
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
    let steps: Vec<String> = table.changes.iter().cloned().chain(load).collect();
    (!steps.is_empty()).then(|| steps.join("; "))
}

fn view_step(view: &ViewPlan, zone: Zone) -> Option<String> {
    Some(match view.action {
        ViewAction::None => return None,
        ViewAction::Build => "build".into(),
        ViewAction::Rebuild => "rebuild, as its definition has changed".into(),
        ViewAction::Refresh if view.due.is_empty() => "refresh what the new input touches".into(),
        ViewAction::Refresh => format!("refresh {}", spans(&view.due, zone)),
    })
}

fn reach(cost: &EventCost) -> String {
    match &cost.reach {
        Reach::Intervals { at_most: 1 } => "1 interval".into(),
        Reach::Intervals { at_most } => format!("up to {}", count(*at_most, "interval")),
        Reach::EarlierIntervals => "every earlier interval".into(),
        Reach::LaterIntervals => "every later interval".into(),
        Reach::Everything { because } => format!("everything: {because}"),
    }
}
