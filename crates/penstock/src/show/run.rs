use std::time::Duration;

use penstock_engine::{Chore, LoadReport, RunReport, SinkRun, Span, TableRun, ViewRun};
use penstock_timeline::{NULL_TIME, Range, RangeSet, Zone};

use super::{audit, count, expiry, labelled, number, open_intervals, spans, text};

/// With `follows_work`, the command had done something before its pass.
pub fn run(report: &RunReport, zone: Zone, took: Duration, follows_work: bool) -> String {
    let tables = report.tables.iter().map(|table| (&table.name, table_lines(table)));
    let views = report.views.iter().map(|view| (&view.name, view_lines(view, zone)));
    let chores = report.chores.iter().map(|chore| (&chore.name, chore_lines(chore, zone)));
    let sinks = report.sinks.iter().map(|sink| (&sink.label, sink_lines(sink)));
    let busy =
        tables.chain(views).chain(sinks).chain(chores).filter(|(_, lines)| !lines.is_empty());
    let busy: Vec<_> = busy.map(|(name, lines)| (name, lines.join("\n"))).collect();
    let mut all: Vec<String> = labelled(&busy).collect();
    all.extend(report.pause.clone());
    all.push(
        match report.failures().map(|(name, _)| name).collect::<Vec<_>>().join(", ").as_str() {
            "" if busy.is_empty() && !follows_work => "Everything is up to date.".into(),
            "" => format!("Done in {:.2} s.", took.as_secs_f64()),
            failed => format!("error: the run failed for {failed}"),
        },
    );
    text(all)
}

pub fn load(table: &str, report: &LoadReport) -> String {
    let skipped = report.skipped.iter().map(|skipped| {
        let what =
            if skipped.partly { "skipped its start, which is" } else { "skipped, its content is" };
        let renamed = if skipped.loaded_as == skipped.file {
            String::new()
        } else {
            format!(" from {}", skipped.loaded_as)
        };
        format!("{}: {what} already loaded{renamed}", skipped.file)
    });
    text(skipped.chain([match load_lines(table, report).join("\n") {
        lines if lines.is_empty() => format!("{table}: nothing new to load"),
        lines => format!("{table}: {lines}"),
    }]))
}

fn sink_lines(sink: &SinkRun) -> Vec<String> {
    match &sink.delivered {
        Ok(rows) => rows.iter().map(|it| format!("delivered {}", count(*it, "row"))).collect(),
        Err(error) => vec![format!("error: {error:#}")],
    }
}

/// Compaction and vacuum change no row, so they are not news.
fn chore_lines(chore: &Chore, zone: Zone) -> Vec<String> {
    let expired = chore.expired.iter().map(|it| format!("expired {}", expiry(it, zone)));
    expired.chain(chore.error.iter().map(|error| format!("error: {error}"))).collect()
}

fn load_lines(table: &str, report: &LoadReport) -> Vec<String> {
    let mut parts = Vec::new();
    let files = (report.files > 0).then(|| count(report.files as u64, "file"));
    let origins: Vec<String> = files
        .into_iter()
        .chain(report.topic.iter().map(|it| format!("the topic {it}")))
        .chain(report.source_table.clone())
        .collect();
    if !origins.is_empty() {
        parts.push(format!(
            "loaded {} from {}",
            count(
                report.accepted,
                if report.source_table.is_some() && report.keyed.is_none() {
                    "change"
                } else {
                    "row"
                }
            ),
            origins.join(" and ")
        ));
    }
    if let Some(keys) = &report.keyed {
        let counts = [keys.inserted, keys.updated, keys.deleted].map(number);
        parts.push(format!("{} inserted, {} updated, {} deleted", counts[0], counts[1], counts[2]));
        parts.extend((keys.outdated > 0).then(|| format!("{} outdated", number(keys.outdated))));
    }
    if report.replaced > 0 {
        parts.push(format!("replacing {}", count(report.replaced, "row")));
    }
    if report.rejected > 0 {
        parts.push(format!("rejected {} (see {table}_rejected)", number(report.rejected)));
    }
    let summary = (!parts.is_empty()).then(|| parts.join("; "));
    summary.into_iter().chain(report.first_rejects.iter().map(|note| format!("  {note}"))).collect()
}

fn table_lines(table: &TableRun) -> Vec<String> {
    let mut lines = match &table.load {
        Ok(report) => load_lines(&table.name, report),
        Err(error) => return vec![format!("error: {error:#}")],
    };
    let skipped = table
        .load
        .iter()
        .flat_map(|report| &report.skipped)
        .filter(|it| it.partly && it.file != it.loaded_as);
    lines.extend(skipped.map(|it| format!("  {} continues {}", it.file, it.loaded_as)));
    let is_implied = table.changes == ["create"] && !lines.is_empty();
    if !table.changes.is_empty() && !is_implied {
        lines.insert(0, format!("applied: {}", table.changes.join("; ")));
    }
    lines.extend(table.load.iter().flat_map(|it| &it.warnings).map(|it| format!("warning: {it}")));
    lines.extend(
        table.unmatched.iter().map(|patterns| format!("warning: no file matches '{patterns}'")),
    );
    lines
}

/// Without the empty time before the view's first row and after its last.
fn with_rows(view: &ViewRun, spans: &[Span]) -> Vec<Span> {
    let real = view.extent.real_hull();
    let extent: RangeSet =
        real.into_iter().chain(view.extent.contains(NULL_TIME).then_some(Range::NULL)).collect();
    let shown = extent.intersect(&spans.iter().map(|it| it.range()).collect());
    if shown.is_empty() { spans.into() } else { shown.iter().map(Span::from).collect() }
}

fn view_lines(view: &ViewRun, zone: Zone) -> Vec<String> {
    let mut parts = Vec::new();
    let published = view.published.first().zip(view.published.last());
    let published =
        published.map(|(first, last)| zone.format_range(first.range().hull(last.range())));
    match (published, view.restated.is_empty()) {
        _ if view.was_rebuilt => parts.push("rebuilt for its new definition".into()),
        (None, true) => {}
        _ if view.is_whole => parts.push("computed whole".into()),
        (published, is_all_new) => {
            parts.extend(published.map(|range| format!("published {range}")));
            parts
                .extend((!is_all_new).then(|| {
                    format!("restated {}", spans(&with_rows(view, &view.restated), zone))
                }));
        }
    }
    let summary =
        (!parts.is_empty()).then(|| format!("{}: {}", parts.join(", "), count(view.rows, "row")));
    let failure = view.error.as_ref().map(|error| match view.failed.is_empty() || view.is_whole {
        true => format!("error: {error}"),
        false => format!("error: {} failed: {error}", spans(&with_rows(view, &view.failed), zone)),
    });
    let held = view.held_by.as_ref().map(|input| format!("held back by {input}"));
    let open = view.open.map(|open| format!("not yet {}", open_intervals(&open, zone)));
    let restored =
        view.was_restored.then(|| "put back the rows that it had under this definition".into());
    let late = (view.late_events > 0).then(|| {
        format!(
            "left {} out of intervals that no longer change",
            count(view.late_events, "late event")
        )
    });
    let waiting = match (view.is_rolled_back, view.awaits_rebuild) {
        (true, _) => Some("rolled back, and not refreshed".into()),
        (_, true) => Some("keeps the rows of its earlier definition".into()),
        _ => None,
    };
    let audits = view.audits.iter().flat_map(|it| audit(it, zone));
    [restored, summary, failure]
        .into_iter()
        .flatten()
        .chain(audits)
        .chain([late, waiting, held, open].into_iter().flatten())
        .collect()
}
