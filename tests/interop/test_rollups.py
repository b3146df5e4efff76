"""Answers from rollups and from the cache equal the plain ones, and DuckDB's.

`SEEDS=0..50` tries more queries and events.
"""

import os
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest
from project import json_lines
from server import eventually

COLUMNS = """
ts TIMESTAMP, country TEXT, device TEXT, size INT, visitor BIGINT,
n BIGINT, x DOUBLE, price DECIMAL(12, 2), flag BOOLEAN
"""
SQL = f"""
CREATE TABLE events ({COLUMNS}) WITH (time = 'ts');

CREATE MATERIALIZED VIEW hourly AS
SELECT date_trunc('hour', ts) AS hour, country, device, size, count(*) AS events,
    count(n) AS ns, sum(n) AS sum_n, min(n) AS min_n, max(n) AS max_n,
    count(x) AS xs, sum(x) AS sum_x, count(price) AS prices, sum(price) AS sum_price,
    bool_and(flag) AS all_flags, bool_or(flag) AS any_flag
FROM events GROUP BY 1, 2, 3, 4;

CREATE MATERIALIZED VIEW daily AS
SELECT date_trunc('day', hour) AS day, country, sum(events) AS events, sum(ns) AS ns,
    sum(sum_n) AS sum_n, max(max_n) AS max_n, sum(prices) AS prices, sum(sum_price) AS sum_price
FROM hourly GROUP BY 1, 2;

CREATE MATERIALIZED VIEW phones AS
SELECT CAST(ts AS DATE) AS day, count(*) AS events, sum(n) AS sum_n
FROM events WHERE device = 'phone' GROUP BY 1;

-- The rest are small, so they would be chosen if they were thought to fit.
CREATE MATERIALIZED VIEW settled WITH (final_after = '1 day') AS
SELECT date_trunc('day', ts) AS day, count(*) AS events, sum(n) AS sum_n FROM events GROUP BY 1;

CREATE MATERIALIZED VIEW busy AS
SELECT date_trunc('day', ts) AS day, count(*) AS events FROM events GROUP BY 1 HAVING count(*) > 99;

CREATE MATERIALIZED VIEW uniques AS
SELECT date_trunc('day', ts) AS day, count(DISTINCT visitor) AS visitors, avg(x) AS mean_x
FROM events GROUP BY 1;
"""
ZONES = ["UTC", "Europe/Berlin", "Asia/Kolkata", "America/St_Johns"]
# Each has a clock change in Berlin or St John's, and the end of a week or a month.
STARTS = [datetime(*day, tzinfo=UTC) for day in [(2025, 10, 25), (2025, 11, 1), (2026, 3, 28)]]
DAYS = 4
# In the middle of a day. No event is within two hours of it.
FLOOR = STARTS[1] + timedelta(days=1, hours=14)
SEEDS = range(*map(int, os.environ.get("SEEDS", f"0..{len(ZONES)}").split("..")))
QUERIES = 24

DIMENSIONS = ["country", "country", "device", "size", "lower(country)", "coalesce(size, 0) > 1"]
MEASURES = [
    *["count(*)", "sum(n)"] * 4,
    *["count(n)", "min(n)", "max(n)", "avg(n)", "sum(x)", "avg(x)", "sum(price)", "avg(price)"],
    *["bool_and(flag)", "bool_or(flag)", "count(country)", "min(country)", "max(size)"],
    *["count(DISTINCT country)", "sum(DISTINCT size)", "sum(size)", "avg(size)"],
    "count(*) FILTER (WHERE country = 'DE')",
    "sum(n) FILTER (WHERE device <> 'phone')",
    "avg(price) FILTER (WHERE country = 'none')",
    "sum(n)::DOUBLE / nullif(count(*), 0)",
]
UNCOVERED = ["count(DISTINCT visitor)", "max(ts)", "count(*) FILTER (WHERE n > 0)", "count(ts)"]
CONDITIONS = [
    *["device = 'phone'", "device = 'phone' OR size = 1", "device <> 'phone'", "size >= 2"],
    *["country IS NULL", "country IN ('DE', 'FR')", "country = 'none'", "n > 0"],
    *["ts IS NULL", "ts IS NOT NULL"],
]
OF_HOURLY = ["sum(events)", "sum(sum_n)", "max(max_n)", "count(*)", "sum(sum_price)", "avg(ns)"]


def some_time(draw):
    step = draw.choice([1, 1, 1800, 3600, 86400])
    ts = draw.choice(STARTS) + timedelta(seconds=draw.randrange(0, DAYS * 86400, step))
    return ts if abs(ts - FLOOR) > timedelta(hours=2) else some_time(draw)


def some_events(draw, times):
    def maybe(*values):
        return draw.choice([None, *values])

    def event(ts):
        return {
            "ts": ts,
            "country": maybe("DE", "FR"),
            "device": maybe("phone", "phone", "tv"),
            "size": maybe(1, 2),
            "visitor": maybe(*range(9)),
            "n": maybe(-3, 0, 1, 20, 2**40),
            # Quarters add up exactly in any order.
            "x": maybe(-1.25, 0.5, 100.75),
            "price": maybe("0.01", "-3.33", "19.99"),
            "flag": maybe(True, True, False),
        }

    return [event(ts) for ts in times for _ in range(draw.randint(1, 5))]


def some_bucket(draw, time):
    """In Penstock's SQL, and in DuckDB's."""
    unit, zone = draw.choice(["day", "day", "week", "month", "year"]), draw.choice(ZONES)
    zoned = f"date_trunc('{unit}', {time} AT TIME ZONE '{zone}')"
    part = f"date_part('{draw.choice(['hour', 'dow', 'month', 'minute'])}', {time})"
    return draw.choice(
        [
            *[(f"date_trunc('{unit}', {time})",) * 2] * 3,
            (f"CAST({time} AS DATE)",) * 2,
            (part, part),
            (zoned, f"{zoned} AT TIME ZONE '{zone}'"),
            (
                f"date_trunc('hour', {time})",
                f"{time} - to_seconds(minute({time}) * 60 + second({time}))",
            ),
            (f"date_bin(INTERVAL '1 day', {time})", f"date_trunc('day', {time})"),
            (
                f"date_bin(INTERVAL '15 minutes', {time})",
                f"to_timestamp(epoch({time})::BIGINT // 900 * 900)",
            ),
        ]
    )


def some_range(draw, time):
    def bound(ts):
        text = draw.choice([ts.isoformat(), ts.isoformat(), str(ts.date())])
        return f"CAST('{text}' AS TIMESTAMP WITH TIME ZONE)"

    start, end = map(bound, sorted([some_time(draw), some_time(draw)]))
    return draw.choice(
        [
            f"{time} >= {start} AND {time} < {end}",
            f"{time} BETWEEN {start} AND {end}",
            f"{time} > {start}",
            f"{time} <= {end}",
            f"{time} < {start} OR {time} >= {end}",
            f"{time} >= {start} OR {time} IS NULL",
            f"CAST({time} AS DATE) >= CAST({start} AS DATE)",
        ]
    )


def some_query(draw):
    """In Penstock's SQL, and in DuckDB's if that has the relation."""
    relation = draw.choice(["events"] * 8 + ["hourly", "hourly_live"])
    if relation == "events":
        time, measures = "ts", draw.sample(MEASURES, draw.randint(1, 3))
        measures += draw.sample(UNCOVERED, draw.random() < 0.1)
        dimensions = draw.sample(DIMENSIONS, draw.choice([0, 0, 1, 1, 2]))
        conditions = draw.sample(CONDITIONS, draw.random() < 0.4)
    else:
        time, measures = "hour", draw.sample(OF_HOURLY, draw.randint(1, 2))
        dimensions, conditions = draw.sample(["country"], draw.random() < 0.5), []
    if draw.random() < 0.5:
        conditions.append(some_range(draw, time))
    buckets = [some_bucket(draw, time)] if draw.random() < 0.6 else []
    where = " AND ".join(f"({it})" for it in conditions) or "true"
    having = " HAVING count(*) > 2" if draw.random() < 0.1 else ""

    def text(dialect):
        keys = [it[dialect] for it in buckets] + list(dict.fromkeys(dimensions))
        columns = ", ".join(f"{it} AS c{n}" for n, it in enumerate(keys + measures))
        group = f" GROUP BY {', '.join(str(n + 1) for n in range(len(keys)))}" if keys else ""
        return f"SELECT {columns} FROM {relation} WHERE {where}{group}{having}"

    return text(0), text(1) if relation == "events" else None


def ask(server, sql):
    reply = server.ask(sql, {"Accept": "application/vnd.apache.arrow.stream"})
    assert reply.status == 200, (sql, reply.body)
    return pa.ipc.open_stream(reply.body).read_all()


def rows_of(table):
    def plain(value):
        return value.timestamp() if isinstance(value, datetime) else value

    rows = ([plain(value) for value in row.values()] for row in table.to_pylist())
    return sorted(rows, key=lambda row: [(it is None, it) for it in row])


def assert_close(found, expected, what):
    """DuckDB gives the average of a DECIMAL as a float."""

    def values(table):
        return [it for row in rows_of(table) for it in row]

    def near(it):
        is_number = isinstance(it, Decimal | float)
        return pytest.approx(float(it), abs=2e-6, rel=1e-15) if is_number else it

    plain = [float(it) if isinstance(it, Decimal) else it for it in values(found)]
    assert plain == [near(it) for it in values(expected)], what


def oracle(zone):
    db = duckdb.connect(config={"threads": 1})
    db.execute(f"SET TimeZone = '{zone}'")
    db.execute(f"CREATE TABLE events ({COLUMNS.replace('TIMESTAMP', 'TIMESTAMPTZ')})")
    return db


def insert(db, rows):
    db.from_arrow(pa.Table.from_pylist(rows)).insert_into("events")


@pytest.mark.parametrize("seed", SEEDS)
def test_rewritten_and_cached_answers_equal_plain_ones(new_project, serve, seed):
    draw, zone = random.Random(seed), ZONES[seed % len(ZONES)]
    db, queries = oracle(zone), [some_query(draw) for _ in range(QUERIES)]
    servers = []
    for settings in [{}, {"rollup_rewrite": "off", "result_cache": "off"}]:
        project = new_project()
        project.define(SQL, timezone=zone, flush_after="1 hour", **settings)
        servers.append(serve(project))
    fast, plain = servers

    def send(times):
        insert(db, rows := some_events(draw, times))
        for server in servers:
            assert server.send("events", rows).counts() == (len(rows), 0, 0)

    def run():
        for server in servers:
            server.project.penstock("run")

    def check(stage):
        for sql, theirs in queries:
            expected = ask(plain, sql)
            if theirs:
                assert_close(expected, db.sql(theirs).to_arrow_table(), f"{stage}: {sql}")
            for found in (ask(fast, sql), ask(fast, sql)):
                assert found.schema.types == expected.schema.types, f"{stage}: {sql}"
                assert found.column_names == expected.column_names, f"{stage}: {sql}"
                assert rows_of(found) == rows_of(expected), f"{stage}: {sql}"

    send([None, *(some_time(draw) for _ in range(500))])
    run()
    check("published")

    soon = datetime.now(UTC).replace(microsecond=0) + timedelta(days=2)
    send([None, soon, *(some_time(draw) for _ in range(5))])
    check("late, open and not flushed")

    retention = f"retention = '{(datetime.now(UTC) - FLOOR) // timedelta(hours=1)} hours'"
    run()
    for server in servers:
        server.project.write("test.sql", SQL.replace("time = 'ts'", f"time = 'ts', {retention}"))
    run()
    db.execute("DELETE FROM events WHERE ts < ?", [FLOOR])
    check("restated and expired")

    logged = "SELECT count(*), count(nullif(rollups, '')) FROM system.queries WHERE sql LIKE '%c0%'"
    computed, rewritten = fast.rows(f"{logged} AND NOT cached")[0]
    assert rewritten >= 0.3 * computed
    assert fast.rows(f"{logged} AND cached")[0][0] >= 0.8 * 3 * QUERIES
    assert plain.rows(f"{logged} AND (cached OR rollups <> '')") == [[0, 0]]


@pytest.fixture(scope="module")
def server(new_project, serve_for_module):
    project, draw = new_project(), random.Random(0)
    project.define(SQL, timezone="Europe/Berlin", flush_after="1 hour")
    server = serve_for_module(project)
    server.send("events", some_events(draw, [some_time(draw) for _ in range(500)]))
    project.penstock("run")
    return server


def use_of(server, sql):
    """Whether the cache gave the answer, and which rollups did."""
    logged = "SELECT cached, coalesce(rollups, '') FROM system.queries WHERE sql = $1"
    before = len(server.rows(logged, params=[sql]))
    server.rows(sql)
    found = eventually(lambda: server.rows(f"{logged} ORDER BY started_at", params=[sql])[before:])
    return found[0]


@pytest.mark.parametrize(
    ("sql", "rollup"),
    [
        ("SELECT country, avg(price) FROM events GROUP BY 1", "daily"),
        ("SELECT count(DISTINCT country) FROM events", "daily"),
        ("SELECT date_trunc('month', ts), max(n) FROM events GROUP BY 1", "daily"),
        ("SELECT country, sum(events) FROM hourly_live GROUP BY 1", "daily"),
        ("SELECT device, avg(x) FROM events GROUP BY 1", "hourly"),
        (
            "SELECT date_trunc('day', ts AT TIME ZONE 'UTC'), max(n) FROM events GROUP BY 1",
            "hourly",
        ),
        ("SELECT min(n) FROM events WHERE ts >= '2025-10-25 10:17'", "hourly"),
        ("SELECT sum(n) FROM events WHERE device = 'phone'", "phones"),
        ("SELECT date_trunc('day', ts AT TIME ZONE '+05:30'), max(n) FROM events GROUP BY 1", None),
        ("SELECT count(DISTINCT visitor) FROM events", None),
        ("SELECT country, max(n) FROM events GROUP BY ROLLUP (country)", None),
    ],
)
def test_the_smallest_rollup_that_fits_is_used(server, sql, rollup):
    _, used = use_of(server, sql)
    assert rollup in used if rollup else not used
    assert not rollup or rollup in str(server.rows(f"EXPLAIN {sql}"))


@pytest.mark.parametrize(
    ("sql", "is_cached"),
    [
        ("SELECT max(visitor) FROM events", True),
        ("SELECT max(visitor) FROM events WHERE ts < now()", False),
        ("SELECT max(visitor) FROM events WHERE ts < current_date", False),
        ("SELECT max(visitor + random()) FROM events", False),
        ("SELECT count(*) FROM system.runs", False),
    ],
)
def test_only_answers_that_cannot_change_are_cached(server, sql, is_cached):
    assert [use_of(server, sql)[0] for _ in range(2)] == [False, is_cached]


def test_the_cache_follows_parameters_changes_and_definitions(project, serve):
    sql = "CREATE TABLE kv (k INT PRIMARY KEY, v INT); CREATE VIEW twice AS SELECT 2 * v v FROM kv;"
    project.define(sql, flush_after="1 hour")
    server = serve(project)
    for value in (1, 2):
        server.send("kv", [{"k": 1, "v": value}])
        for _ in range(2):
            for factor in (1, 3, 3):
                assert (
                    server.value("SELECT v * $1 FROM twice", params=[factor]) == 2 * value * factor
                )
            project.penstock("run")
    project.write("test.sql", sql.replace("2 * v", "5 * v"))
    project.penstock("run")
    assert server.value("SELECT v * $1 FROM twice", params=[3]) == 30


def test_stale_intervals_come_from_the_base_without_a_server(project):
    draw, db = random.Random(0), oracle("UTC")
    project.define(SQL)
    for name, count in [("first.jsonl", 500), ("late.jsonl", 3)]:
        project.penstock("run")
        insert(db, rows := some_events(draw, [some_time(draw) for _ in range(count)]))
        project.write(name, json_lines(rows))
        project.penstock("load", "events", name)
    sql = "SELECT country, count(*) AS events, avg(price) AS price FROM events GROUP BY 1"
    assert_close(project.sql(sql), db.sql(sql).to_arrow_table(), sql)
    plan = str(project.jsonl(f"EXPLAIN {sql}"))
    assert "daily" in plan
    assert "hourly" in plan
