//! After every acknowledged write, `NAME_live` equals its SELECT over the tables themselves.

use penstock_engine::{Access, Identity, LoadSource};
use penstock_timeline::{Clock, DAY, HOUR, MINUTE, SECOND};
use rand::prelude::*;

use crate::project::{Project, iso, rows, send, succeeded, tick};
use crate::random_views::{RandomProject, RandomView, random_events, seeds, sorted};

fn check_seed(seed: u64) {
    let random = &mut StdRng::seed_from_u64(seed);
    let RandomProject { project, views, start, context, .. } = RandomProject::new(random, seed);
    project.clock.set(start);
    let engine = project.open(Access::Serve).unwrap_or_else(|error| panic!("{context}\n{error}"));
    // These hide the views of the same names, so nothing that is published is read.
    let written_out: Vec<String> = views
        .iter()
        .map(|RandomView { name, sql, is_materialized, .. }| match is_materialized {
            // Stored times have the project's zone.
            true => format!("{name} AS (SELECT CAST(t AS TIMESTAMP) AS t, k, v FROM ({sql}))"),
            false => format!("{name} AS ({sql})"),
        })
        .collect();
    for step in 0..4 {
        let now = project.clock.now() + random.random_range(HOUR..DAY);
        project.clock.set(now);
        if random.random_bool(0.7) {
            succeeded(tick(&engine).unwrap()).unwrap_or_else(|error| panic!("{context}\n{error}"));
        }
        let table = *["a", "b"].choose(random).unwrap();
        let events =
            random_events(random, start, now, true) + &random_events(random, start, now, false);
        send(&engine, table, events, Identity::None).unwrap();
        if random.random_bool(0.3) {
            project.write("data/d.csv", format!("k,v\n{},{step}", random.random_range(0..3)));
            engine
                .load("d", vec![LoadSource::File(project.path("data/d.csv"))], None, &())
                .unwrap();
        }
        for (at, RandomView { name, .. }) in views.iter().enumerate() {
            let time = iso(random.random_range(start..now) / HOUR * HOUR);
            let filters = [
                "true".into(),
                "true".into(),
                format!("t >= '{time}'"),
                format!("t <= '{time}' AND k > 0"),
                format!("t = '{time}' OR t IS NULL"),
            ];
            let select = |from: &str| {
                format!(
                    "SELECT CAST(t AS TIMESTAMP), k, v FROM {from} WHERE {}",
                    filters[(at + step) % 5]
                )
            };
            let expected = sorted(
                &engine,
                &format!("WITH {} {}", written_out[..=at].join(", "), select(name)),
            );
            assert_eq!(
                sorted(&engine, &select(&format!("{name}_live"))),
                expected,
                "{} at step {step}, {context}",
                select(name)
            );
        }
    }
}

#[test]
fn even_seeds() {
    seeds().filter(|seed| seed % 2 == 0).for_each(check_seed);
}

#[test]
fn odd_seeds() {
    seeds().filter(|seed| seed % 2 == 1).for_each(check_seed);
}

/// Enough rows to be cached, through flushes, compaction, closing and a replaced file.
#[test]
fn cached_aggregates_equal_a_model() {
    let project = Project::new(
        "CREATE TABLE events (ts TIMESTAMP, k TEXT, v BIGINT) WITH (time = 'ts', files = 'data/*.csv', on_change = 'replace');
         CREATE MATERIALIZED VIEW hourly AS
         SELECT date_trunc('hour', ts) AS hour, k, count(*) AS n, sum(v) AS total, max(v) AS most,
                avg(v) AS mean, count(*) FILTER (WHERE v % 2 = 0) AS even
         FROM events WHERE v <> 7 GROUP BY 1, 2 HAVING min(v) < 50;
         CREATE MATERIALIZED VIEW overall AS SELECT count(*) AS n, sum(v::DECIMAL(9, 2)) AS total FROM events;",
    );
    let (engine, random) = (project.open(Access::Serve).unwrap(), &mut StdRng::seed_from_u64(1));
    let (mut sent, mut filed, mut cache_hits) = (Vec::new(), Vec::new(), 0);
    for step in 0..24 {
        let now = project.clock.now() + [10 * SECOND, 25 * MINUTE][usize::from(step % 5 == 4)];
        project.clock.set(now);
        let mut event = |_| {
            (
                now / SECOND - random.random_range(0..4000),
                random.random_range(0..3u8),
                random.random_range(0..100i64),
            )
        };
        let events: Vec<_> = (0..[5000, 1500, 3][step % 3]).map(&mut event).collect();
        let lines: String = events.iter().map(|(ts, k, v)| format!("{ts},{k},{v}\n")).collect();
        if step % 9 == 3 {
            project.write("data/events.csv", format!("ts,k,v\n{lines}"));
            filed = events;
        } else {
            send(&engine, "events", format!("ts,k,v\n{lines}"), Identity::None).unwrap();
            sent.extend(events);
        }
        if step % 2 == 1 || step % 9 == 3 {
            succeeded(tick(&engine).unwrap()).unwrap();
        }

        let mut groups = std::collections::BTreeMap::<_, Vec<i64>>::new();
        for &(ts, k, v) in sent.iter().chain(&filed).filter(|(.., v)| *v != 7) {
            groups.entry((ts / 3600 * HOUR, k)).or_default().push(v);
        }
        let expected = groups.iter().filter(|(_, values)| values.iter().any(|v| *v < 50)).map(
            |((hour, k), values)| {
                let (n, total, most) =
                    (values.len(), values.iter().sum::<i64>(), values.iter().max().unwrap());
                let even = values.iter().filter(|v| *v % 2 == 0).count();
                format!(
                    "{} {k} {n} {total} {most} {:?} {even}",
                    iso(*hour),
                    total as f64 / n as f64
                )
            },
        );
        assert_eq!(
            sorted(&engine, "SELECT * FROM hourly_live"),
            expected.collect::<Vec<_>>(),
            "step {step}"
        );
        let values = || sent.iter().chain(&filed).map(|(.., v)| v);
        assert_eq!(
            sorted(&engine, "SELECT * FROM overall_live"),
            [format!("{} {}.00", values().count(), values().sum::<i64>())]
        );
        let plan = rows(&engine, "EXPLAIN SELECT * FROM hourly_live").unwrap().join("");
        cache_hits += usize::from(plan.contains("cached"));
    }
    assert!(cache_hits > 12, "the cache served only {cache_hits} queries");
}
