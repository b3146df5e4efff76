//! `penstock test`.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, bail};
use penstock_engine::{Difference, Engine, Host};
use penstock_project::Case;
use penstock_timeline::Zone;

use crate::show::{self, Grid, count};

const MOST_ROWS_SHOWN: usize = 50;

/// Runs the cases whose file, name or view has `filter` in it, and says whether all passed.
pub fn run(filter: Option<&str>, environment: Option<&str>, host: &Host) -> Result<bool> {
    let (root, mut out) = (Path::new("."), io::stdout());
    let (engine, mut cases) = (Engine::offline(root, environment, host)?, Case::read_all(root)?);
    cases.retain(|it| {
        [&it.file, &it.name, &it.view.to_string()]
            .iter()
            .any(|it| it.contains(filter.unwrap_or("")))
    });
    match filter {
        _ if !cases.is_empty() => {}
        Some(filter) => bail!("no case in tests/ matches `{filter}`"),
        None => bail!(
            "there are no cases in tests/\nhelp: a .toml file there holds each under a [heading], with `view`, `input.TABLE` and `expect`"
        ),
    }
    let mut failed = 0;
    for case in &cases {
        let failure = match engine.run_case(case, host) {
            Ok(difference) => difference.map(|it| describe(&it, engine.zone())),
            Err(error) => Some(format!("{error:#}")),
        };
        let verdict = if failure.is_some() { "FAILED" } else { "ok" };
        let details = failure.iter().flat_map(|it| it.lines()).map(|line| format!("    {line}"));
        let lines =
            [format!("{verdict:6}  {}: {}", case.file, case.name)].into_iter().chain(details);
        out.write_all(show::text(lines).as_bytes())?;
        failed += usize::from(failure.is_some());
    }
    writeln!(out, "{} passed, {failed} failed", count((cases.len() - failed) as u64, "case"))?;
    Ok(failed == 0)
}

/// Rows that are alike stand together.
fn describe(difference: &Difference, zone: Zone) -> String {
    let Difference { columns, missing, unexpected, matching, caveats, undeclared } = difference;
    let mut rows: Vec<_> =
        missing.iter().map(|it| (it, "-")).chain(unexpected.iter().map(|it| (it, "+"))).collect();
    rows.sort_by_key(|(row, _)| *row);
    let mut grid =
        Grid::new([""].into_iter().chain(columns.iter().map(String::as_str)).map(|it| (it, false)));
    for (row, sign) in rows.iter().take(MOST_ROWS_SHOWN) {
        grid.push([sign.to_string()].into_iter().chain(row.iter().map(cell)));
    }
    let counts = [missing.len(), unexpected.len(), *matching].map(|it| count(it as u64, "row"));
    let summary = format!(
        "{} missing (-), {} not expected (+), {} as expected",
        counts[0], counts[1], counts[2]
    );
    let notes = show::text(undeclared.iter().map(|it| format!("note: {it}")))
        + &show::caveats(caveats, zone);
    // The rule under the heading must not look like a missing row.
    format!("{summary}\n{}{notes}", grid.take_text().replacen("\n-", "\n ", 1))
}

/// Text is in quotes where it could be mistaken.
fn cell(value: &Option<String>) -> String {
    match value.as_deref() {
        None => "NULL".into(),
        Some(text) if text.is_empty() || text == "NULL" || text != text.trim() => {
            format!("'{text}'")
        }
        Some(text) => text.into(),
    }
}
