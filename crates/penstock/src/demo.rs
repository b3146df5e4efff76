use std::path::Path;

use anyhow::{Context, Result, ensure};
use penstock_engine::{Access, Engine, Host};
use penstock_timeline::{HOUR, MILLISECOND};
use penstock_workload::{EXAMPLES, Traffic};

use crate::arguments::{Demo, Output};
use crate::shell;

/// Holds the settings that a demo's folder was made with.
const MARKER: &str = ".penstock-demo";

pub fn run(demo: &Demo, host: &Host) -> Result<bool> {
    let example =
        EXAMPLES.iter().find(|example| example.name == demo.example).context("unknown example")?;
    let folder = demo.folder.as_deref().unwrap_or(Path::new("penstock-demo"));
    let Demo { rows, hours, seed, start, .. } = *demo;
    let settings = format!("{} {rows} {hours} {seed} {start:?}\n", example.name);
    // A second `demo` runs the same project again, with any edits, and overwrites nothing.
    if fs_err::read_to_string(folder.join(MARKER)).ok().as_ref() != Some(&settings) {
        let is_free = folder.read_dir().map_or(true, |mut entries| entries.next().is_none());
        ensure!(
            is_free,
            "{} is not empty; delete it, or name another folder: penstock demo FOLDER",
            folder.display()
        );
        let start = start
            .map_or(host.clock.now() - i64::from(hours) * HOUR, |start| start.timestamp_micros());
        example.write(folder, Traffic { rows, seed, start_millis: start / MILLISECOND, hours })?;
        fs_err::write(folder.join(MARKER), settings)?;
        eprintln!("Wrote the {} example to {}\n", example.name, folder.display());
    }
    if demo.no_run {
        return Ok(true);
    }
    let engine = Engine::open(folder, None, Access::Write, host)?;
    let succeeded = crate::run(&engine)?;
    eprintln!("\n{}\n", example.report);
    shell::answer(&engine, example.report, Output::default())?;
    eprintln!(
        "\nNext: read {0}/{1}.sql, then try `penstock -C {0} plan` and `penstock -C {0} sql`.",
        folder.display(),
        example.name
    );
    Ok(succeeded)
}
