//! A server over a long time, on a clock that the test moves.

use penstock_engine::{Access, Caller, Identity, Statement};
use penstock_timeline::{Clock, DAY, HOUR, SECOND};

use crate::project::{Project, iso, rows, send, succeeded, tick};

/// The number of files under `folder`, and their bytes.
fn usage(project: &Project, folder: &str) -> (u64, u64) {
    let entries = walkdir::WalkDir::new(project.path(folder)).into_iter();
    let files = entries.map(|it| it.unwrap().metadata().unwrap()).filter(|it| it.is_file());
    files.fold((0, 0), |(count, bytes), file| (count + 1, bytes + file.len()))
}

#[test]
fn four_hundred_days_under_a_retention_of_thirty() {
    const EVENTS: i64 = 40;
    let project = Project::new(
        "CREATE TABLE events (ts TIMESTAMP, n BIGINT, padding TEXT) WITH (time = 'ts', retention = '30 days');
         CREATE MATERIALIZED VIEW hourly WITH (retention = '90 days') AS
         SELECT date_trunc('hour', ts) AS hour, sum(n) AS n FROM events GROUP BY 1;
         CREATE MATERIALIZED VIEW monthly AS SELECT date_trunc('month', hour) AS month, sum(n) AS n FROM hourly GROUP BY 1;",
    );
    project.write("penstock.toml", "restatements_retention = '30 days'");
    let (start, mut engine) = (project.clock.now(), project.open(Access::Serve).unwrap());
    let (mut months, mut peaks) = (std::collections::BTreeMap::<String, i64>::new(), [(0, 0); 4]);
    for day in 0..400 {
        let today = start + day * DAY;
        project.clock.set(today + 23 * HOUR);
        let mut events: Vec<(i64, i64)> =
            (0..EVENTS).map(|n| (today + n * HOUR / 2, day + n)).collect();
        events.extend((day > 20 && day % 7 == 0).then_some((today - 20 * DAY, 1000)));
        for (time, n) in &events {
            *months.entry(iso(*time)[..7].into()).or_default() += n;
        }
        let too_late = (day > 40 && day % 10 == 0).then_some((today - 35 * DAY, 1 << 40));
        let line = |(time, n): &(i64, i64)| {
            format!(
                "{{\"ts\":{time},\"n\":{n},\"padding\":\"{:x}\"}}\n",
                time.wrapping_mul(0x1e37_79b9_7f4a_7c15)
            )
        };
        let body = events.iter().chain(&too_late).map(line).collect::<String>();
        let receipt = send(&engine, "events", body, Identity::Key(day.to_string())).unwrap();
        assert_eq!(
            (receipt.accepted, receipt.rejected),
            (events.len() as u64, too_late.is_some().into()),
            "day {day}"
        );
        assert!(receipt.rejects.iter().all(|it| it.reason.contains("past the `retention`")));
        project.clock.set(today + DAY);
        succeeded(tick(&engine).unwrap()).unwrap();
        if day % 97 == 0 {
            drop(engine);
            engine = project.open(Access::Serve).unwrap();
        }
        let (peak, (files, bytes)) = (&mut peaks[day as usize / 100], usage(&project, ""));
        *peak = (peak.0.max(files), peak.1.max(bytes));
    }
    let expected: Vec<String> =
        months.iter().map(|(month, n)| format!("{month}-01T00:00:00Z {n}")).collect();
    assert_eq!(rows(&engine, "SELECT * FROM monthly_live ORDER BY 1").unwrap(), expected);
    assert_eq!(project.rows("SELECT * FROM monthly ORDER BY 1"), expected[..expected.len() - 1]);
    let now = project.clock.now();
    assert_eq!(project.rows("SELECT min(ts) FROM events"), [iso(now - 30 * DAY)]);
    assert_eq!(project.rows("SELECT min(hour) FROM hourly"), [iso(now - 90 * DAY)]);
    assert_eq!(project.rows("SELECT count(*) FROM events_rejected"), ["3"]);
    let [_, (early_files, early_bytes), _, (files, bytes)] = peaks;
    assert!(
        10 * files < 13 * early_files && 10 * bytes < 13 * early_bytes,
        "the peaks are {peaks:?}"
    );
}

#[test]
fn vacuum_spares_what_a_query_reads_and_takes_what_a_crash_left() {
    let project = Project::new("CREATE TABLE events (n BIGINT)");
    let engine = project.open(Access::Serve).unwrap();
    for _ in 0..20 {
        send(&engine, "events", "{\"n\":1}\n".repeat(1000), Identity::None).unwrap();
        engine.flush_all().unwrap();
    }
    let strays = [
        "0a0a0a0a-0a0a-4a0a-8a0a-0a0a0a0a0a0a.zstd.parquet",
        ".Ab12Cd.tmp",
        "_penstock/00000000000000000007.keys",
        "notes.txt",
    ];
    let strays = strays.map(|name| format!("lake/public/events/{name}"));
    strays.iter().for_each(|name| project.write(name, "x"));
    let slow = engine
        .query(Statement::parse("SELECT n FROM events").unwrap().remove(0), &Caller::command_line())
        .unwrap();
    let parquet_files = || {
        project.clock.set(project.clock.now() + HOUR + SECOND);
        succeeded(tick(&engine).unwrap()).unwrap();
        let files = project.path("lake/public/events").read_dir().unwrap();
        files
            .filter(|it| it.as_ref().unwrap().path().extension().is_some_and(|it| it == "parquet"))
            .count()
    };
    assert_eq!([parquet_files(), parquet_files()], [21, 21]);
    assert_eq!(strays.map(|name| project.path(&name).exists()), [false, false, false, true]);
    assert_eq!(slow.map(|batch| batch.unwrap().num_rows()).sum::<usize>(), 20_000);
    assert_eq!(parquet_files(), 1);
    assert_eq!(project.rows("SELECT sum(n) FROM events"), ["20000"]);
}

#[test]
fn keys_are_remembered_for_a_day_in_few_files() {
    let project = Project::new("CREATE TABLE events (n BIGINT)");
    let mut engine = project.open(Access::Serve).unwrap();
    let is_known = |engine: &_, key: i64| {
        send(engine, "events", "{}", Identity::Key(key.to_string())).unwrap().duplicate == 1
    };
    for key in 0..150 {
        assert!(!is_known(&engine, key));
        project.clock.set(project.clock.now() + HOUR / 4);
        succeeded(tick(&engine).unwrap()).unwrap();
    }
    drop(engine);
    engine = project.open(Access::Serve).unwrap();
    assert!((150 - 96..150).all(|key| is_known(&engine, key)));
    assert!(usage(&project, "lake/public/events/_penstock").0 < 25);
    assert!(!is_known(&engine, 150));
    engine.flush_all().unwrap();
    assert!(!is_known(&engine, 0));
}
