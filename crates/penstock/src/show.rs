//! Reports as text for people.

mod changes;
mod grid;
mod plan;
mod run;
mod status;

use penstock_engine::{AuditStatus, Caveat, Copied, Expiry, Open, Span, Started};
use penstock_timeline::Zone;

pub use changes::{backfill, replay, rollback};
pub use grid::Grid;
pub use plan::plan;
pub use run::{load, run};
pub use status::status;

pub fn error(error: &anyhow::Error) -> String {
    text([format!("error: {error:#}")])
}

/// Text that may quote input, with nothing in it that a terminal would obey.
fn printable(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() && letter != '\n', "\u{fffd}")
}

pub fn started(tables: &[Started]) {
    for Started { file, table, view, format, columns, time } in tables {
        let time = time.as_ref().map_or("no time column".into(), |time| format!("time is {time}"));
        let columns = count(*columns as u64, "column");
        eprintln!(
            "{file}: the table {table} ({format}, {columns}, {}) and the view {view}",
            printable(&time)
        );
    }
    match tables.first() {
        Some(first) => {
            eprintln!("Next: `penstock run`, then `penstock sql \"SELECT * FROM {}\"`.", first.view)
        }
        None => eprintln!(
            "Started a project. Edit events.sql, or add a table with `penstock init FILE`."
        ),
    }
}

pub fn copied(database: &Copied) {
    eprintln!("{}: copies of {}", database.file, count(database.tables as u64, "table"));
    database.notes.iter().for_each(|note| eprintln!("  {}", printable(note)));
    eprintln!("Next: remove the tables and columns that you do not need, then `penstock run`.");
}

pub fn caveats(caveats: &[Caveat], zone: Zone) -> String {
    let line = |caveat: &Caveat| match caveat {
        Caveat::Open { view, open, has_live } => {
            let instead =
                if *has_live { format!("; {view}_live has it now") } else { String::new() };
            format!("note: {view} leaves out {}{instead}", open_intervals(open, zone))
        }
        Caveat::Behind { relation, why, needs_run: false } => {
            format!("note: {relation} is not up to date: {why}")
        }
        Caveat::Behind { relation, why, .. } => {
            format!(
                "note: {relation} is not up to date, which takes a `penstock run` that succeeds: {why}"
            )
        }
        Caveat::Rejected { count: rejected, first } => {
            format!(
                "warning: left out {} that could not be read; the first is {first}",
                count(*rejected, "record")
            )
        }
    };
    text(caveats.iter().map(line))
}

pub fn text(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| printable(&line) + "\n").collect()
}

/// Each text beside its name, in two columns.
fn labelled<'a>(texts: &'a [(&String, String)]) -> impl Iterator<Item = String> + 'a {
    let width = texts.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    texts.iter().flat_map(move |(name, text)| {
        let labels = [name.as_str()].into_iter().chain(std::iter::repeat(""));
        labels.zip(text.lines()).map(move |(label, line)| format!("{label:width$}  {line}"))
    })
}

/// A line, and then a few of the offending rows.
fn audit(audit: &AuditStatus, zone: Zone) -> impl Iterator<Item = String> {
    const SAMPLES_SHOWN: usize = 5;
    let (name, ranges) = (&audit.audit, spans(&audit.ranges, zone));
    let heading = match audit.blocks {
        true => format!("error: {ranges} failed the audit `{name}`"),
        false => format!("warning: {ranges} is published, but failed the audit `{name}`"),
    };
    [heading]
        .into_iter()
        .chain(audit.samples.iter().take(SAMPLES_SHOWN).map(|row| format!("  {row}")))
}

fn expiry(expiry: &Expiry, zone: Zone) -> String {
    format!("{} from before {}", count(expiry.rows, "row"), zone.format(expiry.before.0))
}

fn open_intervals(open: &Open, zone: Zone) -> String {
    let (span, first) = (zone.format_range(open.span.range()), zone.format(open.first_closes_at.0));
    match open.first_closes_at == open.last_closes_at {
        true => format!("{span}, which is still open and closes at {first}"),
        false => format!(
            "{span}, which is still open and closes from {first} to {}",
            zone.format(open.last_closes_at.0)
        ),
    }
}

fn spans(spans: &[Span], zone: Zone) -> String {
    match spans {
        [first, _, _, .., last] => {
            let hull = first.range().hull(last.range());
            format!("{} ranges within {}", spans.len(), zone.format_range(hull))
        }
        _ => {
            spans.iter().map(|span| zone.format_range(span.range())).collect::<Vec<_>>().join(", ")
        }
    }
}

fn number(value: u64) -> String {
    indicatif::HumanCount(value).to_string()
}

pub fn count(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(value), if value == 1 { "" } else { "s" })
}

fn size(bytes: u64) -> String {
    indicatif::DecimalBytes(bytes).to_string()
}
