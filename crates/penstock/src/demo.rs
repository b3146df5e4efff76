use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use penstock_engine::{Access, Engine, Host};
use penstock_timeline::{Clock, HOUR, MILLISECOND};
use penstock_workload::{EXAMPLES, Example, Traffic};
use ureq::Agent;

use crate::arguments::{Demo, LogFormat, Output, Serve};
use crate::commands::Order;
use crate::serve;
use crate::shell::Backend;

const EVENTS_PER_SECOND: u64 = 200;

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
        example.write(
            folder,
            Traffic {
                rows,
                seed,
                start_millis: start / MILLISECOND,
                span_millis: u64::from(hours) * 3_600_000,
            },
        )?;
        fs_err::write(folder.join(MARKER), settings)?;
        eprintln!("Wrote the {} example to {}\n", example.name, folder.display());
    }
    if demo.no_run {
        return Ok(true);
    }
    std::env::set_current_dir(folder)?;
    let succeeded = crate::order(
        Order::Run { trusts_clock: false, drops: Vec::new(), resnapshots: Vec::new() },
        None,
        host,
    )?;
    eprintln!("\n{}\n", example.queries.report);
    Backend::Own(Engine::open(Path::new("."), None, Access::Read, host)?.into())
        .answer(example.queries.report, Output::default())?;
    let (folder, name) = (folder.display(), example.name);
    if demo.once {
        eprintln!(
            "\nNext: read {folder}/{name}.sql, then try `penstock -C {folder} plan` and `penstock -C {folder} serve`."
        );
        return Ok(succeeded);
    }
    let options = Serve {
        http: demo.http.clone(),
        postgres: None,
        flight: None,
        watch: true,
        log_format: Some(LogFormat::Text),
    };
    serve::run(&options, None, host, tracing::Level::WARN, |url| {
        let live = example.queries.live;
        eprintln!(
            "\nServing on {url}, with {EVENTS_PER_SECOND} events a second, a few of them late or bad. In another terminal:\n\n  \
             penstock -C {folder} sql \"{live}\"\n  \
             penstock -C {folder} sql \"SELECT * FROM system.restatements\"\n  \
             penstock -C {folder} status\n  \
             curl {url}/v1/sql -d '{{\"sql\": \"{live}\"}}'\n\n\
             Edits to {folder}/{name}.sql apply as you save them. Ctrl-C stops."
        );
        let (flowing, stopped) = channel();
        let (url, clock) = (url.to_owned(), host.clock.clone());
        std::thread::spawn(move || {
            flow(example, &url, &*clock, stopped)
                .inspect_err(|error| tracing::warn!("the traffic has ended: {error}"))
        });
        Ok(flowing)
    })?;
    Ok(true)
}

/// Sends each second's events until the other end of `stopped` is dropped.
fn flow(example: &Example, url: &str, clock: &dyn Clock, stopped: Receiver<()>) -> Result<()> {
    let (scratch, agent) =
        (tempfile::tempdir()?, Agent::from(Agent::config_builder().proxy(None).build()));
    let send = |table: &str, lines: &[u8]| {
        agent.post(format!("{url}/v1/tables/{table}/events")).send(lines)
    };
    for second in 0.. {
        let now = clock.now() / MILLISECOND;
        let on_time = Traffic {
            rows: EVENTS_PER_SECOND,
            seed: now as u64,
            start_millis: now - 3000,
            span_millis: 1000,
        };
        let late = Traffic {
            rows: 3,
            seed: !on_time.seed,
            start_millis: now - 4 * HOUR / MILLISECOND,
            ..on_time
        };
        for (table, lines) in example.events(on_time, scratch.path())? {
            send(&table, &lines)?;
        }
        if second % 10 == 0 {
            for (table, lines) in example.events(late, scratch.path())? {
                let cut_off = &lines[..lines.len().min(30)];
                send(&table, &[&lines, cut_off].concat())?;
            }
        }
        if stopped.recv_timeout(Duration::from_secs(1)) != Err(RecvTimeoutError::Timeout) {
            break;
        }
    }
    Ok(())
}
