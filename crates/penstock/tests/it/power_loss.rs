//! A seeded day of a server, with a failure at each of its writes in turn, and then a power cut.
//! What was acknowledged is there, once; and when the producers have retried, so is all the rest.

use std::collections::BTreeSet;
use std::sync::Arc;

use object_store::memory::InMemory;
use penstock_engine::{Access, Engine, Identity, Refusal};
use penstock_timeline::{Clock, HOUR, MINUTE, SECOND};
use rand::prelude::*;

use crate::disk::SimulatedDisk;
use crate::faults::{Fault, Steps};
use crate::project::{Project, iso, rows, send, succeeded, tick};

const DEFINITIONS: &str = "
    CREATE TABLE events (ts TIMESTAMP NOT NULL, n BIGINT CHECK (n % 5 <> 0)) WITH (time = 'ts');
    CREATE MATERIALIZED VIEW hourly AS SELECT date_trunc('hour', ts) AS hour, sum(n) AS n FROM events GROUP BY 1;";

enum Action {
    /// Lines by their numbers: a keyed request's own, or a stretch of the one source.
    Send {
        lines: std::ops::Range<u64>,
        is_keyed: bool,
    },
    Wait(i64),
}

/// Of one length, so that a line's position follows from its number.
fn line(number: u64) -> String {
    format!("{{\"ts\":{},\"n\":{number:6}}}\n", 1_735_680_000 + number * 997 % 20_000)
}

fn script(random: &mut StdRng) -> Vec<Action> {
    let (mut keyed, mut shipped) = (1000, 0);
    let mut actions = Vec::new();
    for round in 0..5 {
        for _ in 0..random.random_range(1..3) {
            let count = random.random_range(2..7);
            actions.push(Action::Send { lines: keyed..keyed + count, is_keyed: true });
            keyed += count;
        }
        let lines =
            shipped - random.random_range(0..=shipped.min(3))..shipped + random.random_range(1..5);
        shipped = lines.end;
        actions.push(Action::Send { lines, is_keyed: false });
        actions.extend((round < 4).then_some(Action::Wait(HOUR + MINUTE)));
    }
    actions
}

/// The lines that are acknowledged.
fn act(project: &Project, engine: &Engine, action: &Action) -> std::ops::Range<u64> {
    match action {
        Action::Wait(time) => {
            project.clock.set(project.clock.now() + time);
            let _ = tick(engine);
            0..0
        }
        Action::Send { lines, is_keyed } => {
            let identity = match is_keyed {
                true => Identity::Key(lines.start.to_string()),
                false => Identity::Position {
                    source: "host".into(),
                    offset: (lines.start as usize * line(0).len()) as i64,
                },
            };
            let receipt =
                send(engine, "events", lines.clone().map(line).collect::<String>(), identity);
            receipt.map_or(0..0, |it| {
                assert_eq!(it.accepted + it.rejected + it.duplicate, lines.end - lines.start);
                lines.clone()
            })
        }
    }
}

/// The numbers of the lines that are stored or rejected. None may be there twice.
fn stored(engine: &Engine, context: &str) -> BTreeSet<u64> {
    let sql = "SELECT n FROM events UNION ALL SELECT json_get_int(raw, 'n') FROM events_rejected";
    let numbers: Vec<u64> =
        rows(engine, sql).unwrap().iter().map(|it| it.parse().unwrap()).collect();
    let distinct: BTreeSet<u64> = numbers.iter().copied().collect();
    assert_eq!(distinct.len(), numbers.len(), "{context}: doubles in {numbers:?}");
    distinct
}

fn mount(project: &mut Project, lake: &Arc<InMemory>, disk: &SimulatedDisk, steps: Arc<Steps>) {
    let lake = lake.clone();
    project.host.storage = Arc::new(move |_| steps.over(lake.clone()));
    project.host.disk = Arc::new(disk.clone());
}

fn fail_every_step(fault: Fault, seed: u64) {
    let actions = script(&mut StdRng::seed_from_u64(seed));
    for failing in 0.. {
        let context = &format!("{fault:?} at step {failing} of seed {seed}");
        let (mut project, steps) = (Project::new(DEFINITIONS), Steps::failing(failing, fault));
        let (lake, disk) =
            (Arc::new(InMemory::new()), SimulatedDisk::new(&project.path(""), steps.clone()));
        mount(&mut project, &lake, &disk, steps.clone());
        let mut acknowledged = BTreeSet::new();
        if let Ok(engine) = project.open(Access::Serve) {
            for action in actions.iter().take_while(|_| !steps.is_cut_off()) {
                acknowledged.extend(act(&project, &engine, action));
            }
        }
        let has_failed = steps.has_failed();

        disk.cut_power(&mut StdRng::seed_from_u64(seed + failing as u64));
        mount(&mut project, &lake, &disk, Steps::sound());
        let engine =
            project.open(Access::Serve).unwrap_or_else(|error| panic!("{context}: {error:#}"));
        assert!(stored(&engine, context).is_superset(&acknowledged), "{context}: an event is lost");
        let sends = || {
            actions.iter().filter_map(|it| {
                if let Action::Send { lines, .. } = it { Some((it, lines)) } else { None }
            })
        };
        for (action, lines) in sends() {
            assert_eq!(act(&project, &engine, action), *lines, "{context}");
        }
        project.clock.set(project.clock.now() + 5 * HOUR);
        succeeded(tick(&engine).unwrap()).unwrap();
        let sent: BTreeSet<u64> = sends().flat_map(|(_, lines)| lines.clone()).collect();
        assert_eq!(stored(&engine, context), sent, "{context}");
        let total: u64 = sent.iter().filter(|n| *n % 5 != 0).sum();
        assert_eq!(
            rows(&engine, "SELECT sum(n) FROM hourly").unwrap(),
            [total.to_string()],
            "{context}"
        );
        assert_eq!(disk.used_bytes(), 0, "{context}: the log is not trimmed");
        if !has_failed {
            assert!(failing > 80, "only {failing} steps");
            let compactions = rows(&engine, "SELECT 1 FROM system.runs WHERE kind = 'compaction'");
            return assert!(!compactions.unwrap().is_empty());
        }
    }
}

#[test]
fn the_power_fails_at_any_step() {
    fail_every_step(Fault::Crash, 1);
}

#[test]
fn any_one_step_is_refused() {
    fail_every_step(Fault::Refused, 2);
}

#[test]
fn any_one_step_lands_unanswered() {
    fail_every_step(Fault::Unanswered, 3);
}

#[test]
fn a_full_disk_refuses_events_until_there_is_room() {
    let mut project = Project::new(DEFINITIONS);
    let disk = SimulatedDisk::new(&project.path(""), Steps::sound());
    project.host.disk = Arc::new(disk.clone());
    let engine = project.open(Access::Serve).unwrap();
    let post =
        |number: u64| send(&engine, "events", line(number), Identity::Key(number.to_string()));
    assert_eq!(post(1).unwrap().accepted, 1);

    disk.set_free_bytes(60 << 20);
    assert!(matches!(post(2), Err(Refusal::DiskFull(_))));
    assert_eq!(post(1).unwrap().duplicate, 1);
    project.clock.set(project.clock.now() + 10 * SECOND);
    succeeded(tick(&engine).unwrap()).unwrap();
    assert_eq!(disk.used_bytes(), 0, "there is still room to flush");

    disk.set_free_bytes(70 << 20);
    assert_eq!(post(2).unwrap().accepted, 1);
    assert_eq!(stored(&engine, ""), [1, 2].into());
}

#[test]
fn a_failing_lake_fills_the_memory_and_then_recovers() {
    let project = Project::new(DEFINITIONS);
    project.write("penstock.toml", "ingest_memory = '1 MiB'");
    let engine = project.open(Access::Serve).unwrap();
    let post = |batch: u64| {
        let event = format!("{{\"ts\":\"{}\",\"n\":1}}\n", iso(project.clock.now() - 2 * HOUR));
        send(&engine, "events", event.repeat(2000), Identity::Key(batch.to_string()))
    };
    let (folder, aside) = (project.path("lake/public/events"), project.path("aside"));
    std::fs::rename(&folder, &aside).unwrap();
    std::fs::write(&folder, "in the way").unwrap();
    let taken = (0..100).take_while(|batch| post(*batch).is_ok()).count() as u64;
    assert!(matches!(post(taken), Err(Refusal::MemoryFull)));
    tick(&engine).unwrap();
    assert!(engine.flush_troubles()[0].contains("the flush of events fails"));
    assert_eq!(
        rows(&engine, "SELECT n FROM hourly").unwrap(),
        [""; 0],
        "nothing partial is published"
    );
    assert_eq!(rows(&engine, "SELECT n FROM hourly_live").unwrap(), [(2000 * taken).to_string()]);

    std::fs::remove_file(&folder).unwrap();
    std::fs::rename(&aside, &folder).unwrap();
    project.clock.set(project.clock.now() + MINUTE);
    succeeded(tick(&engine).unwrap()).unwrap();
    assert_eq!(rows(&engine, "SELECT n FROM hourly").unwrap(), [(2000 * taken).to_string()]);
    assert_eq!(post(taken).unwrap().accepted, 2000);
}
