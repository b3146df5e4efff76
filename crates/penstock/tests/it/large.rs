//! Behaviour that shows only past a chunk, a file or a memory limit.

use std::collections::BTreeSet;

use penstock_timeline::{DAY, HOUR, SECOND};

use crate::project::{Project, instant};

const EVENTS: &str = "CREATE TABLE events (ts TIMESTAMP, n BIGINT, pad TEXT) WITH (time = 'ts', files = 'data/*.jsonl');";

fn events(times: impl Iterator<Item = i64>, padding: usize) -> String {
    let line = |(n, ts)| format!("{{\"ts\":{ts},\"n\":{n},\"pad\":\"{n:0padding$}\"}}\n");
    times.enumerate().map(line).collect()
}

fn data_files(project: &Project, table: &str) -> BTreeSet<std::path::PathBuf> {
    let paths = project
        .path(&format!("lake/public/{table}"))
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|ending| ending == "parquet")).collect()
}

#[test]
fn busy_hours_get_their_own_files_and_a_late_event_rewrites_one() {
    let project =
        Project::new(&format!("{EVENTS} CREATE MATERIALIZED VIEW copy AS SELECT * FROM events;"));
    let start = instant("2024-03-01T00:00:00Z");
    project.write("data/a.jsonl", events((0..15_000).map(|n| start + n % 3 * HOUR + n), 1000));
    project.run().unwrap();
    assert_eq!([data_files(&project, "events").len(), data_files(&project, "copy").len()], [3, 3]);

    project.write("data/late.jsonl", events([start + HOUR + SECOND].into_iter(), 1));
    assert_eq!(project.run().unwrap().views[0].rows, 5001);
    assert_eq!(data_files(&project, "copy").len(), 4);
    assert_eq!(
        project.rows("SELECT count(*), sum(n) FROM copy"),
        [format!("15001 {}", 14_999 * 15_000 / 2)]
    );
}

#[test]
fn events_scattered_over_fifty_years_share_a_file() {
    let view = "CREATE MATERIALIZED VIEW hourly AS SELECT date_trunc('hour', ts) AS hour, count(*) AS n FROM events GROUP BY 1;";
    let project = Project::new(&format!("{EVENTS} {view}"));
    let start = instant("1974-01-01T00:00:00Z");
    project.write("data/a.jsonl", events((0..18_000).map(|n| start + n * 7919 % 18_000 * DAY), 1));
    project.run().unwrap();
    assert_eq!(
        [data_files(&project, "events").len(), data_files(&project, "hourly").len()],
        [1, 1]
    );
    assert_eq!(project.rows("SELECT count(*), sum(n) FROM hourly"), ["18000 18000"]);
}

#[test]
fn a_file_in_the_wrong_format_stops_early_and_leaves_nothing() {
    let project = Project::new(EVENTS);
    project.write("data/a.jsonl", "this is a log line, and no JSON\n".repeat(600_000));
    let error = project.run().err().unwrap().to_string();
    let read: u64 = error.split(' ').next().unwrap().parse().unwrap();
    assert!(read < 300_000 && error.contains("data/a.jsonl:1: not a JSON object"), "{error}");
    assert!(
        data_files(&project, "events").is_empty()
            && data_files(&project, "events_rejected").is_empty()
    );
}

#[test]
fn a_record_past_the_limit_fails_its_file() {
    let project = Project::new(EVENTS);
    project.write("data/a.jsonl", format!("{{\"n\":1}}\n{}", "x".repeat(65 << 20)));
    assert_eq!(
        project.run().err().unwrap().to_string(),
        "data/a.jsonl: the record at line 2 is longer than the limit of 64 MiB"
    );
}

#[test]
fn a_join_too_big_for_memory_is_halved_and_then_sort_merged() {
    let join = "SELECT a.ts, length(b.pad) AS size FROM events a JOIN events b ON a.pad = b.pad";
    let views = format!(
        "CREATE MATERIALIZED VIEW halved AS {join} AND a.ts = b.ts; CREATE MATERIALIZED VIEW merged AS {join};"
    );
    let project = Project::new(&format!("{EVENTS} {views}"));
    project.write("penstock.toml", "refresh_memory = '24 MiB'");
    let start = instant("2024-03-01T00:00:00Z");
    project.write("data/a.jsonl", events((0..150_000).map(|n| start + n * SECOND / 10), 150));
    project.run().unwrap();
    for view in ["halved", "merged"] {
        assert_eq!(
            project.rows(&format!("SELECT count(*), sum(size) FROM {view}")),
            ["150000 22500000"]
        );
    }
}

#[test]
fn the_last_row_of_a_key_wins_across_chunks_and_files() {
    let project = Project::new(
        "CREATE TABLE latest (k TEXT, j INT, n BIGINT, pad TEXT, PRIMARY KEY (k, j)) WITH (files = 'data/*.csv');",
    );
    for (name, numbers) in [("data/a.csv", 0..30_000), ("data/b.csv", 30_000..40_000)] {
        let lines: String =
            numbers.map(|n| format!("key{},{},{n},{n:080}\n", n % 3000 / 3, n % 3)).collect();
        project.write(name, format!("k,j,n,pad\n{lines}"));
    }
    project.run().unwrap();
    assert_eq!(project.rows("SELECT count(*), min(n), max(n) FROM latest"), ["3000 37000 39999"]);
}
