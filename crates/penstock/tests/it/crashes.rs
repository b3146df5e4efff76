//! A run cut off at any write, or killed at any moment, loses nothing, doubles nothing and shows
//! nothing half done.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Instant;

use penstock_engine::Access;
use rand::prelude::*;

use crate::faults::{Fault, Steps};
use crate::project::{Project, rows};

const DEFINITIONS: &str = "
    CREATE TABLE events (ts TIMESTAMP NOT NULL, k BIGINT, n BIGINT) WITH (time = 'ts', files = 'data/*.jsonl');
    CREATE TABLE names (k BIGINT PRIMARY KEY, name TEXT) WITH (files = 'data/names.csv');
    CREATE MATERIALIZED VIEW hourly AS
    SELECT date_trunc('hour', ts) AS hour, name, sum(n) AS n FROM events JOIN names USING (k) GROUP BY 1, 2;
    CREATE MATERIALIZED VIEW daily AS SELECT date_trunc('day', hour) AS day, sum(n) AS n FROM hourly GROUP BY 1;";

const QUERIES: [&str; 7] = [
    "SELECT n FROM events ORDER BY n",
    "SELECT line FROM events_rejected ORDER BY line",
    "SELECT k, name FROM names ORDER BY k",
    "SELECT _op, k FROM names_changes ORDER BY _load, k",
    "SELECT line FROM names_rejected",
    "SELECT name, n FROM hourly ORDER BY hour",
    "SELECT n FROM daily",
];

/// What [`QUERIES`] give before any run, after the first and after the second, worked out from the input.
const STATES: [[&str; 7]; 3] = [
    ["", "", "", "", "", "", ""],
    ["1,2", "2,4", "1 one,2 two,3 three", "upsert 1,upsert 2,upsert 3", "5", "one 1,two 2", "3"],
    [
        "1,2,40,100",
        "2,6",
        "1 uno,2 two",
        "upsert 1,upsert 2,upsert 3,upsert 1,delete 3",
        "",
        "uno 101,two 42",
        "143",
    ],
];

fn write_inputs(project: &Project, round: usize) {
    let event =
        |hour, key, rest| format!(r#"{{"ts":"2024-03-01T{hour}:00:00Z","k":{key},"n":{rest}"#);
    if round == 1 {
        let lines = [event(10, 1, "1}"), "bad".into(), event(11, 2, "2}"), event(11, 2, "4")];
        project.write("data/events.jsonl", lines.join("\n"));
        project.write("data/names.csv", "k,name\n1,one\n2,two\n3,three\nx,bad\n");
    } else {
        project.append("data/events.jsonl", format!("0}}\n{}\nworse\n", event(10, 1, "100}")));
        project.write("data/names.csv", "k,name\n1,uno\n2,two\n");
    }
}

fn state(project: &Project) -> [String; 7] {
    let engine = project.open(Access::Read).unwrap();
    QUERIES.map(|sql| rows(&engine, sql).unwrap().join(","))
}

fn fail_every_write(fault: Fault) {
    for round in [1, 2] {
        for failing in 0.. {
            let mut project = Project::new(DEFINITIONS);
            write_inputs(&project, 1);
            if round == 2 {
                project.run().unwrap();
                write_inputs(&project, 2);
            }
            let (sound, steps) = (project.host.clone(), Steps::failing(failing, fault));
            let counted = steps.clone();
            project.host.storage = Arc::new(move |inner| counted.over(inner));
            let outcome = project.run();
            project.host = sound;
            if !steps.has_failed() {
                assert!(
                    outcome.is_ok() && failing > 15,
                    "round {round} made only {failing} writes"
                );
                break;
            }
            let context = format!("{fault:?} at write {failing} of round {round}");
            assert!(outcome.is_err(), "{context} went unreported");
            for (at, seen) in state(&project).iter().enumerate() {
                let whole = [STATES[round - 1][at], STATES[round][at]];
                assert!(whole.contains(&seen.as_str()), "{context}: {} gave {seen}", QUERIES[at]);
            }
            project.run().unwrap();
            assert_eq!(state(&project), STATES[round], "{context}");
        }
    }
}

#[test]
fn a_crash_at_any_write() {
    fail_every_write(Fault::Crash);
}

#[test]
fn any_one_write_refused() {
    fail_every_write(Fault::Refused);
}

#[test]
fn any_one_write_landing_unanswered() {
    fail_every_write(Fault::Unanswered);
}

#[test]
fn killed_at_random_moments() {
    const LINES: u64 = 2000;
    let project = Project::new(DEFINITIONS);
    project.write("data/names.csv", "k,name\n0,even\n1,odd\n");
    let add_lines = |batch: u64| {
        let line = |n: u64| match n % 100 {
            0 => "bad\n".into(),
            _ => format!(
                "{{\"ts\":{},\"k\":{},\"n\":{n}}}\n",
                1_709_251_200 + n * 7919 % 200_000,
                n % 2
            ),
        };
        project.append(
            "data/events.jsonl",
            (batch * LINES..(batch + 1) * LINES).map(line).collect::<String>(),
        );
    };
    let total = |batches: u64| (0..batches * LINES).filter(|n| n % 100 != 0).sum::<u64>();
    let run = || project.command(&["run"]).stderr(Stdio::null()).spawn().unwrap();
    add_lines(0);
    let started = Instant::now();
    assert!(run().wait().unwrap().success());
    let (usual, mut random, mut kills) = (started.elapsed(), StdRng::seed_from_u64(1), 0);
    for batches in 2..=25 {
        add_lines(batches - 1);
        let mut child = run();
        std::thread::sleep(usual.mul_f64(random.random_range(0.05..1.0)));
        child.kill().unwrap();
        kills += usize::from(!child.wait().unwrap().success());
        for relation in ["events", "hourly", "daily"] {
            let seen: u64 =
                project.rows(&format!("SELECT sum(n) FROM {relation}"))[0].parse().unwrap();
            assert!(
                (1..=batches).any(|whole| total(whole) == seen),
                "{relation} shows part of a load"
            );
        }
    }
    assert!(kills > 0);
    assert!(run().wait().unwrap().success());
    let books = "SELECT count(*), (SELECT count(*) FROM events_rejected) AS rejects, (SELECT sum(n) FROM daily) AS total FROM events";
    assert_eq!(
        project.rows(books),
        [format!("{} {} {}", 25 * LINES / 100 * 99, 25 * LINES / 100, total(25))]
    );
}
