//! A keyed table under a change feed equals the database that the feed is from, whatever is sent
//! again, flushed, killed or fails.

use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_engine::{Access, Engine, Identity, LoadSource};
use penstock_timeline::{Clock, DAY, HOUR, Instant, MILLISECOND, SECOND};
use rand::prelude::*;
use serde_json::{Value, json};

use crate::faults::{Fault, Steps};
use crate::project::{Project, instant, iso, rows, send, succeeded, tick};
use crate::random_views::seeds;

const DEFINITIONS: &str = "
    CREATE TABLE orders (shop TEXT, id INT, day TIMESTAMP, n INT, doc TEXT NOT NULL, PRIMARY KEY (shop, id))
    WITH (format = 'debezium', time = 'day');
    CREATE TABLE visits (ts TIMESTAMP, shop TEXT, id INT) WITH (time = 'ts');
    CREATE MATERIALIZED VIEW daily AS SELECT date_trunc('day', day) AS day, sum(n) AS n FROM orders GROUP BY 1;
    CREATE MATERIALIZED VIEW seen WITH (refresh = 'incremental') AS
    SELECT v.ts, o.n FROM visits v LEFT JOIN orders_history o
    ON o.shop = v.shop AND o.id = v.id AND v.ts >= o.valid_from AND (v.ts < o.valid_to OR o.valid_to IS NULL);";

type Key = (&'static str, u8);
/// Its day, its number and its large value.
type Row = (Instant, u8, String);

#[derive(Default)]
struct Database {
    rows: BTreeMap<Key, Row>,
    /// Each step's events.
    log: Vec<String>,
    /// The rows from each time on.
    past: Vec<(Instant, BTreeMap<Key, Row>)>,
}

fn any_key(random: &mut StdRng) -> Key {
    (["a", "b"].choose(random).unwrap(), random.random_range(0..4))
}

impl Database {
    fn change(&mut self, random: &mut StdRng, time: Instant) {
        let source =
            json!({"name": "db", "lsn": 100 + self.log.len(), "ts_ms": time / MILLISECOND});
        let event = |op: &str, before: Value, after: Value| {
            format!("{}\n", json!({"op": op, "before": before, "after": after, "source": source}))
        };
        let image = |(shop, id): Key, (day, n, doc): &Row, has_doc: bool| {
            let doc = if has_doc { doc } else { "__debezium_unavailable_value" };
            json!({"shop": shop, "id": id, "day": iso(*day), "n": n, "doc": doc})
        };
        let delete =
            |(shop, id): Key| event("d", json!({"shop": shop, "id": id}), Value::Null) + "null\n";
        let (key, other) = (any_key(random), any_key(random));
        let day = instant("2024-12-01T00:00:00Z") + random.random_range(0..4) * DAY;
        let fresh = (day, random.random_range(0..3), format!("doc{}", self.log.len()));
        let events = match (self.rows.get(&key).cloned(), random.random_range(0..30)) {
            (_, 0) => {
                self.rows.clear();
                event("t", Value::Null, Value::Null)
            }
            (Some(_), 1..5) => self.rows.remove(&key).map(|_| delete(key)).unwrap(),
            (Some(row), 5..14) if !self.rows.contains_key(&other) => {
                self.rows.remove(&key);
                delete(key)
                    + &event(
                        "c",
                        Value::Null,
                        image(other, self.rows.entry(other).or_insert(row), false),
                    )
            }
            (Some(row), 5..25) => {
                let row = (if random.random() { row.0 } else { fresh.0 }, fresh.1, row.2);
                self.rows.insert(key, row.clone());
                event("u", Value::Null, image(key, &row, false))
            }
            (old, _) => {
                self.rows.insert(key, fresh.clone());
                event(if old.is_some() { "u" } else { "c" }, Value::Null, image(key, &fresh, true))
            }
        };
        self.log.push(events);
        self.past.push((time, self.rows.clone()));
    }

    fn check(&self, engine: &Engine, visits: &BTreeMap<Instant, Key>, suffix: &str, context: &str) {
        let check = |sql: &str, expected: Vec<String>| {
            assert_eq!(rows(engine, sql).unwrap(), expected, "{sql}, {context}")
        };
        let spell = |((shop, id), (day, n, doc)): (&Key, &Row)| {
            format!("{shop} {id} {} {n} {doc}", iso(*day))
        };
        check("SELECT * FROM orders ORDER BY 1, 2", self.rows.iter().map(spell).collect());
        check("SELECT count(*) FROM orders", vec![self.rows.len().to_string()]);
        let current =
            "SELECT shop, id, day, n, doc FROM orders_history WHERE valid_to IS NULL ORDER BY 1, 2";
        check(current, self.rows.iter().map(spell).collect());
        let mut days = BTreeMap::<Instant, u32>::new();
        self.rows.values().for_each(|(day, n, _)| *days.entry(*day).or_default() += u32::from(*n));
        check(
            &format!("SELECT * FROM daily{suffix} ORDER BY 1"),
            days.iter().map(|(day, n)| format!("{} {n}", iso(*day))).collect(),
        );
        let seen = |(time, key): (&Instant, &Key)| {
            let row = self.past.iter().rfind(|it| it.0 <= *time).and_then(|it| it.1.get(key));
            format!("{} {}", iso(*time), row.map_or("NULL".into(), |it| it.1.to_string()))
        };
        check(&format!("SELECT * FROM seen{suffix} ORDER BY 1"), visits.iter().map(seen).collect());
    }
}

fn check_seed(seed: u64) {
    let (random, mut project) = (&mut StdRng::seed_from_u64(seed), Project::new(DEFINITIONS));
    let (mut database, mut visits) = (Database::default(), BTreeMap::new());
    project.run().unwrap();
    let fault = *[Fault::Refused, Fault::Unanswered, Fault::Crash].choose(random).unwrap();
    let steps = Steps::failing(random.random_range(0..60), fault);
    project.host.storage = Arc::new(move |storage| steps.over(storage));
    let mut engine = project.open(Access::Serve).unwrap();
    // The feed lags, so its changes fall in intervals that are published.
    let mut time = project.clock.now() - 2 * DAY;
    for step in 0..10 {
        let (context, start) = (format!("seed {seed}, step {step}"), database.log.len());
        let visit = (time + random.random_range(0..8) * HOUR + step * SECOND, any_key(random));
        visits.insert(visit.0, visit.1);
        send(
            &engine,
            "visits",
            json!({"ts": iso(visit.0), "shop": visit.1.0, "id": visit.1.1}).to_string(),
            Identity::None,
        )
        .unwrap();
        for _ in 0..random.random_range(1..12) {
            time += random.random_range(0..2) * HOUR / 2;
            database.change(random, time);
        }
        let mut text: String = database.log[..start].sample(random, 3).cloned().collect();
        text += &database.log[start..].concat();
        text.extend(database.log.sample(random, 3).cloned());
        project.write("feed.jsonl", &text);
        let load =
            || engine.load("orders", vec![LoadSource::File(project.path("feed.jsonl"))], None, &());
        if random.random_bool(0.7) || engine.flush_all().and_then(|()| load()).is_err() {
            assert_eq!(
                send(&engine, "orders", text, Identity::None).unwrap().rejected,
                0,
                "{context}"
            );
        }
        database.check(&engine, &visits, "_live", &context);
        project.clock.set(project.clock.now() + 10 * SECOND);
        match random.random_range(0..4) {
            0 => {
                drop(engine);
                database.check(&project.open(Access::Read).unwrap(), &visits, "_live", &context);
                engine = project.open(Access::Serve).unwrap_or_else(|_| {
                    project.host.storage = Arc::new(|storage| storage);
                    project.open(Access::Serve).unwrap()
                });
            }
            1 => {}
            _ => drop(tick(&engine)),
        }
    }
    drop(engine);
    project.host.storage = Arc::new(|storage| storage);
    project.run().unwrap();
    database.check(&project.open(Access::Read).unwrap(), &visits, "", &format!("seed {seed}"));
}

#[test]
fn a_copy_equals_its_database() {
    seeds().take(12).for_each(check_seed);
}

/// Enough keys for several files, and for more changes to one file than a thread takes at once.
#[test]
fn only_the_files_that_are_hit_are_written_again() {
    let project = Project::new("CREATE TABLE t (id BIGINT PRIMARY KEY, n BIGINT);");
    let engine = project.open(Access::Serve).unwrap();
    let load = |name: &str, ids: &mut dyn Iterator<Item = u64>, n: u64| {
        project
            .write(name, ids.fold("id,n\n".to_owned(), |text, id| text + &format!("{id},{n}\n")));
        engine
            .load("t", vec![LoadSource::File(project.path(name))], None, &())
            .unwrap()
            .keyed
            .unwrap()
    };
    load("few.csv", &mut (0..1000).map(|it| it * 700), 1);
    let counts = load("many.csv", &mut (0..600_000).rev(), 2);
    assert_eq!((counts.updated, counts.inserted), (858, 600_000 - 858));
    let totals = || rows(&engine, "SELECT count(*), sum(n) FROM t").unwrap();
    assert_eq!(totals(), ["600142 1200142"]);

    let files = || project.path("lake/public/t").read_dir().unwrap().count();
    let before = files();
    send(&engine, "t", "id,n,_op\n5,12,\n6,,delete\n599999,2,", Identity::None).unwrap();
    assert_eq!((totals(), files()), (vec!["600141 1200150".into()], before));
    succeeded(engine.run(&()).unwrap()).unwrap();
    assert_eq!((totals(), files()), (vec!["600141 1200150".into()], before + 1));
}
