//! Seeded projects of views over views, and events for them.

use penstock_engine::Engine;
use penstock_timeline::{HOUR, Instant, MINUTE};
use rand::prelude::*;

use crate::project::{Project, instant, iso, rows};

/// Each zone starts a day before a clock change or a month's end.
const SETTINGS: [(&str, &str); 6] = [
    ("UTC", "2024-02-28T00:00:00Z"),
    ("America/New_York", "2024-03-09T00:00:00Z"),
    ("America/New_York", "2024-11-02T00:00:00Z"),
    ("Asia/Kolkata", "2024-01-30T12:00:00Z"),
    ("Australia/Lord_Howe", "2024-04-05T12:00:00Z"),
    ("Asia/Kathmandu", "2024-03-30T00:00:00Z"),
];

const TABLES: &str = "
    CREATE TABLE a (t TIMESTAMP, k BIGINT, v BIGINT) WITH (time = 't', files = 'data/a*.jsonl', max_rejected = '100%');
    CREATE TABLE b (t TIMESTAMP, k BIGINT, v BIGINT) WITH (time = 't', files = 'data/b*.jsonl', wait = '2 hours');
    CREATE TABLE d (k BIGINT PRIMARY KEY, v BIGINT) WITH (files = 'data/d.csv', on_change = 'replace');";

/// Queries with the columns `t`, `k` and `v`, over `$1` and `$2`, which have them too.
const SHAPES: [&str; 34] = [
    "SELECT $BUCKET AS t, k, sum(v) AS v FROM $1 GROUP BY 1, 2",
    "SELECT $BUCKET AS t, k % 2 AS k, count(*) AS v FROM $1 GROUP BY 1, 2 HAVING count(*) < 9",
    "SELECT t $SIGN $SHIFT AS t, k, v FROM $1 WHERE v % 3 <> 0",
    "SELECT t, k, v FROM $1 UNION ALL SELECT t - $SHIFT, k, v FROM $2",
    "SELECT $BUCKET AS t, k, 1 AS v FROM $1 UNION SELECT $BUCKET, k, 1 FROM $2",
    "SELECT $BUCKET AS t, k, 1 AS v FROM $1 EXCEPT SELECT $BUCKET, k, 1 FROM $2",
    "SELECT x.t, x.k, y.v FROM $1 x $JOIN $2 y ON x.k = y.k AND y.t BETWEEN x.t AND x.t + $SHIFT",
    "SELECT y.t, x.k, x.v FROM $1 x $JOIN $2 y ON x.k = y.k AND y.t > x.t - $SHIFT AND y.t <= x.t",
    "SELECT x.t, y.k, y.v FROM $1 x, $2 y WHERE x.k = y.k AND x.t < y.t + $SHIFT AND y.t - $SHIFT < x.t",
    "SELECT x.t, x.k, count(y.v) AS v FROM $1 x LEFT JOIN $2 y ON x.k = y.k AND y.t <= x.t GROUP BY 1, 2",
    "SELECT x.t, x.k, count(y.v) AS v FROM $1 x LEFT JOIN $2 y ON x.k = y.k AND y.t > x.t GROUP BY 1, 2",
    "SELECT x.t, x.k, y.v FROM $1 x $JOIN $2 y ON x.k = y.k AND date_trunc('day', x.t) = date_trunc('day', y.t)",
    "SELECT x.t, x.k, d.v FROM $1 x LEFT JOIN d ON d.k = x.k",
    "WITH x AS (SELECT $BUCKET AS t, count(*) AS n FROM $1 GROUP BY 1),
          y AS (SELECT $BUCKET AS t, sum(v) AS v FROM $2 GROUP BY 1)
     SELECT coalesce(x.t, y.t) AS t, n AS k, v FROM x FULL JOIN y ON x.t = y.t",
    "SELECT t, k, v FROM (SELECT *, dense_rank() OVER (PARTITION BY $BUCKET ORDER BY v) AS n FROM $1) WHERE n <= 2",
    "WITH x AS (SELECT *, $BUCKET AS p FROM $1) SELECT t, k, sum(v) OVER (PARTITION BY k, p) AS v FROM x",
    "SELECT t, count(*) OVER (PARTITION BY $BUCKET) AS k, max(v) OVER (PARTITION BY $BUCKET) AS v FROM $1",
    "SELECT DISTINCT ON ($BUCKET, k) t, k, v FROM $1 ORDER BY $BUCKET, k, v, t",
    "SELECT t, k, x.v + y.v AS v FROM (SELECT $BUCKET AS t, k, v FROM $1) x $JOIN $2 y USING (t, k)",
    "SELECT DISTINCT $BUCKET AS t, k, 0 AS v FROM $1",
    "SELECT t, unnest([k, k + 1]) AS k, v FROM $1",
    "SELECT t, k, count(*) OVER (PARTITION BY k ORDER BY t) AS v FROM $1",
    "SELECT t, k, sum(v) OVER (PARTITION BY k ORDER BY t RANGE $SHIFT PRECEDING) AS v FROM $1",
    "SELECT t, count(*) OVER (ORDER BY t RANGE BETWEEN $SHIFT PRECEDING AND $SHIFT FOLLOWING) AS k,
            min(v) OVER (ORDER BY t RANGE $SHIFT PRECEDING) AS v FROM $1",
    "SELECT $BUCKET AS t, 0 AS k, sum(count(*)) OVER (ORDER BY $BUCKET RANGE $SHIFT PRECEDING) AS v FROM $1 GROUP BY 1",
    "SELECT t, k, sum(v) OVER (PARTITION BY k, $BUCKET ORDER BY t) AS v FROM $1",
    "SELECT t, k, CAST(rank() OVER (PARTITION BY $BUCKET ORDER BY t) AS BIGINT) + count(*) OVER (ORDER BY t NULLS FIRST) AS v FROM $1",
    "SELECT t, k, sum(v) OVER (PARTITION BY $BUCKET ORDER BY t DESC RANGE $SHIFT PRECEDING) AS v FROM $1",
    "SELECT t, k, v FROM $1 ORDER BY v, k, t LIMIT 15",
    "SELECT t, k, sum(v) AS v FROM (SELECT $BUCKET AS t, k, v FROM $1) GROUP BY ROLLUP (t, k)",
    "SELECT t, k, v FROM $1 WHERE v > (SELECT avg(v) FROM $2)",
    "SELECT t, k, v FROM $1 x WHERE NOT EXISTS (SELECT 1 FROM $2 y WHERE y.k = x.k AND y.v = x.v + 1)",
    "SELECT max(t) AS t, k, count(*) AS v FROM $1 GROUP BY k",
    "SELECT CASE WHEN v % 5 = 0 THEN NULL ELSE t END AS t, k, v FROM $1",
];

const CHOICES: [(&str, &[&str]); 4] = [
    (
        "$BUCKET",
        &[
            "date_trunc('hour', t)",
            "date_trunc('day', t)",
            "date_trunc('month', t)",
            "date_bin(INTERVAL '6 hours', t)",
            "date_bin(INTERVAL '50 minutes', t)",
            "CAST(CAST(t AS DATE) AS TIMESTAMP)",
            "date_trunc('day', t - INTERVAL '5 hours')",
            "date_trunc('day', t AT TIME ZONE 'Asia/Tokyo')",
        ],
    ),
    (
        "$SHIFT",
        &["INTERVAL '45 minutes'", "INTERVAL '3 hours'", "INTERVAL '1 day'", "INTERVAL '1 month'"],
    ),
    ("$JOIN", &["JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"]),
    ("$SIGN", &["+", "-"]),
];

fn random_query(random: &mut StdRng, inputs: &[String]) -> String {
    let mut sql = SHAPES.choose(random).unwrap().to_string();
    for (placeholder, choices) in CHOICES {
        // These must repeat their expression; elsewhere each use is drawn anew.
        let uses = if sql.contains("DISTINCT ON") || sql.contains("sum(count") { 2 } else { 1 };
        while sql.contains(placeholder) {
            sql = sql.replacen(placeholder, choices.choose(random).unwrap(), uses);
        }
    }
    sql.replace("$1", inputs.choose(random).unwrap())
        .replace("$2", inputs[..2].choose(random).unwrap())
}

/// Events from `earliest` to a little past `now`, many of them on the edge of an interval.
pub fn random_events(
    random: &mut StdRng,
    earliest: Instant,
    now: Instant,
    may_lack_time: bool,
) -> String {
    let mut lines = String::new();
    for _ in 0..random.random_range(0..12) {
        let mut time = random.random_range(earliest..now + HOUR);
        if random.random_bool(0.4) {
            time = (time - time % (15 * MINUTE) - random.random_range(0..2)).max(earliest);
        }
        let time = if may_lack_time && random.random_bool(0.1) {
            "null".into()
        } else {
            format!("\"{}\"", iso(time))
        };
        let key = *["0", "1", "2", "null"].choose(random).unwrap();
        lines += &format!("{{\"t\":{time},\"k\":{key},\"v\":{}}}\n", random.random_range(0..40));
    }
    lines
}

pub fn sorted(engine: &Engine, sql: &str) -> Vec<String> {
    let mut rows = rows(engine, sql).unwrap_or_else(|error| panic!("{sql}: {error}"));
    rows.sort();
    rows
}

#[derive(Clone)]
pub struct RandomView {
    pub name: String,
    pub sql: String,
    pub is_materialized: bool,
    pub every: Option<&'static str>,
    /// It has a `check` that `v` is not this.
    pub forbidden: Option<u32>,
}

impl RandomView {
    pub fn new(random: &mut StdRng, nth: usize) -> Self {
        let inputs: Vec<String> = ["a".into(), "b".into()]
            .into_iter()
            .chain((0..nth).map(|it| format!("v{it}")))
            .collect();
        RandomView {
            name: format!("v{nth}"),
            sql: random_query(random, &inputs),
            is_materialized: random.random_bool(0.8),
            every: *[None, None, None, Some("1 day"), Some("20 minutes")].choose(random).unwrap(),
            forbidden: None,
        }
    }

    fn definition(&self) -> String {
        let RandomView { name, sql, every, forbidden, .. } = self;
        let options = every
            .iter()
            .map(|it| format!("every = '{it}', "))
            .chain(forbidden.map(|it| format!("check = 'v <> {it}'")));
        match self.is_materialized {
            true => format!(
                "\nCREATE MATERIALIZED VIEW {name} WITH ({}) AS {sql};",
                options.collect::<String>()
            ),
            false => format!("\nCREATE VIEW {name} AS {sql};"),
        }
    }
}

pub struct RandomProject {
    pub project: Project,
    pub views: Vec<RandomView>,
    /// The table `a` rejects the events whose `v` is 30 or more.
    pub is_picky: bool,
    pub start: Instant,
    /// What a failure should show.
    pub context: String,
}

impl RandomProject {
    pub fn new(random: &mut StdRng, seed: u64) -> Self {
        let (zone, start) = *SETTINGS.choose(random).unwrap();
        let (project, views) =
            (Project::new(""), (0..5).map(|nth| RandomView::new(random, nth)).collect());
        // Else a view could answer the SELECT that it is compared with.
        project.write("penstock.toml", format!("timezone = '{zone}'\nrollup_rewrite = 'off'"));
        project.write("data/d.csv", "k,v\n0,1\n");
        let context = format!("seed {seed} in {zone}: {TABLES}");
        let mut made =
            RandomProject { project, views, is_picky: false, start: instant(start), context };
        made.define();
        made
    }

    /// Writes the definitions.
    pub fn define(&mut self) {
        let views: String = self.views.iter().map(RandomView::definition).collect();
        let check = if self.is_picky { "v BIGINT CHECK (v < 30))" } else { "v BIGINT)" };
        self.project.write("project.sql", TABLES.replacen("v BIGINT)", check, 1) + &views);
        self.context += &format!("\n{views}");
    }
}

/// `SEEDS=0..500 cargo test _seeds` tries more.
pub fn seeds() -> std::ops::Range<u64> {
    let wanted = std::env::var("SEEDS").unwrap_or("0..24".into());
    let (first, end) = wanted.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}
