"""The PostgreSQL sink: kills on both sides, types, and tables that others have touched."""

import os
import random
import time
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from project import json_lines
from server import eventually
from test_postgres import difference, shared_postgres
from test_sinks import (
    DAY,
    Files,
    Warehouse,
    daily,
    day,
    define,
    deliveries,
    events,
    failure,
    load,
    sink_maker,
)

from bench.database import Postgres

SEEDS = range(*map(int, os.environ.get("SEEDS", "0..1").split("..")))
TEXT = 'tab\t, line\n, \\N, "quotes", {é} 🌊'
# The declared type, PostgreSQL's, and values. A pair is what is sent and what then comes back.
TYPES = [
    ("BOOLEAN", "boolean", [True, False]),
    ("TINYINT", "smallint", [-128, 127]),
    ("SMALLINT", "smallint", [-(2**15), 2**15 - 1]),
    ("INT", "integer", [-(2**31), 2**31 - 1]),
    ("BIGINT", "bigint", [-(2**63), 2**63 - 1]),
    ("REAL", "real", [1.5, ("-inf", float("-inf"))]),
    ("DOUBLE", "double precision", [5e-324, 0.1, ("NaN", float("nan"))]),
    ("DECIMAL(9, 2)", "numeric(9,2)", [Decimal("-0.05"), Decimal(0), Decimal("10000.10")]),
    ("DECIMAL(38, 0)", "numeric(38,0)", [Decimal(10**38 - 1), Decimal(-(10**20))]),
    ("DECIMAL(38, 37)", "numeric(38,37)", [Decimal("1E-37"), Decimal("-9.87654321")]),
    ("TEXT", "text", [TEXT, "", "\\."]),
    ("JSON", "text", [({"a": 1}, '{"a": 1}')]),
    ("BINARY", "bytea", [("avro:hex:00ff", b"\0\xff"), ("", b"")]),
    ("DATE", "date", [date(1, 1, 1), date(1999, 12, 31), date(9999, 12, 31)]),
    (
        "TIMESTAMP",
        "timestamp with time zone",
        [datetime(1969, 12, 31, 23, 59, 59, 999999, UTC), datetime(9999, 1, 1, tzinfo=UTC)],
    ),
    ("ARRAY<INT>", "integer[]", [[1, None, 3], []]),
    ("ARRAY<TEXT>", "text[]", [[TEXT, None, "NULL", ""]]),
    ("ARRAY<DECIMAL(9, 2)>", "numeric(9,2)[]", [[Decimal("1.25")]]),
    ("ARRAY<TIMESTAMP>", "timestamp with time zone[]", [[datetime(2026, 3, 1, tzinfo=UTC)]]),
    ("ARRAY<ARRAY<INT>>", "json", [[[1], [], [2, 3]]]),
    ("STRUCT<a INT, b TEXT>", "json", [{"a": 1, "b": TEXT}]),
]

postgres = pytest.fixture(shared_postgres, name="postgres", scope="module")
make = pytest.fixture(sink_maker, name="make")


@pytest.fixture
def warehouse(project, make):
    warehouse = make(Warehouse)
    define(project, {"out": warehouse})
    return warehouse


@pytest.mark.parametrize("seed", SEEDS)
def test_both_sides_are_killed_at_random(project, serve, seed):
    chance, total, revision = random.Random(seed), 0, 0
    with Postgres(fsync="off") as postgres:
        warehouse = Warehouse(project, postgres)
        define(project, {"out": warehouse})
        load(project, "first", events(0, n=0))
        # So that kills land between the DELETE and the INSERT, and within the COMMIT.
        warehouse.sql("""
            CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(0.1); RETURN NULL; END';
            CREATE TRIGGER dawdle AFTER DELETE ON daily EXECUTE FUNCTION dawdle();
            CREATE CONSTRAINT TRIGGER dawdle AFTER INSERT OR UPDATE ON penstock_deliveries
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION dawdle()""")
        dawdling = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
        server = serve(project)
        for victims in chance.sample(["penstock", "postgres", "postgres and penstock"] * 3, 9):
            days = chance.sample([None, *range(10)], 3)
            total += server.send("events", events(*days)).counts()[0]
            eventually(lambda: warehouse.sql(dawdling), server.log, pause=0.02)
            time.sleep(chance.uniform(0, 0.3))
            if "postgres" in victims:
                postgres.kill()
            if "penstock" in victims:
                server.kill()
                assert "panicked" not in server.log()
                server.start()
            if "postgres" in victims:
                postgres.start()
            # Every interval has three keys, with one total.
            shapes = "SELECT DISTINCT count(*), count(DISTINCT total) FROM daily GROUP BY day"
            assert warehouse.sql(shapes) == [(3, 1)]
            earlier, ((revision,),) = (
                revision,
                warehouse.sql("SELECT revision FROM penstock_deliveries"),
            )
            assert revision >= earlier
        warehouse.await_total(total)


def test_a_database_that_is_down_holds_nothing_back_and_catches_up(project, serve, warehouse):
    files = Files(project)
    define(project, {"out": warehouse, "files": files})
    server = serve(project)
    server.send("events", events(1, 2))
    warehouse.await_total(6)
    warehouse.postgres.stop()
    try:
        server.send("events", events(2, 3))
        files.await_total(12)
        eventually(lambda: b"`out`" in project.penstock("status", "--format", "json"))
        assert "`out`" in failure(project)
    finally:
        warehouse.postgres.start()
    warehouse.await_total(12)
    eventually(lambda: b"`out`" not in project.penstock("status", "--format", "json"))
    server.stop()
    outcomes = [it["outcome"] for it in deliveries(project)]
    assert "failed" in outcomes
    assert outcomes[-1] == "ok"


def test_every_type(project, warehouse):
    columns = "".join(f", c{n} {declared}" for n, (declared, _, _) in enumerate(TYPES))
    project.write(
        "test.sql",
        f"""CREATE TABLE events (ts TIMESTAMP{columns}) WITH (time = 'ts', files = '*.jsonl');
        CREATE MATERIALIZED VIEW daily AS SELECT * FROM events""",
    )
    sent, expected = [], []
    for n in range(4):
        values = [it[n] if n < len(it) else None for _, _, it in TYPES]
        pairs = [it if isinstance(it, tuple) else (it, it) for it in values]
        sent.append({"ts": day(n)} | {f"c{n}": it for n, (it, _) in enumerate(pairs)})
        expected.append([day(n), *(it for _, it in pairs)])
    load(project, "first", sent)
    found = warehouse.sql("SELECT * FROM daily ORDER BY ts")
    for ours, theirs in zip(found, expected, strict=True):
        # The last is a dict, which cannot be counted.
        assert not difference(ours[:-1], theirs[:-1])
        assert ours[-1] == theirs[-1]
    types = warehouse.sql("""
        SELECT format_type(atttypid, atttypmod) FROM pg_attribute
        WHERE attrelid = 'daily'::regclass AND attnum > 1 ORDER BY attnum""")
    assert [it for (it,) in types] == [it for _, it, _ in TYPES]


def test_the_table_its_index_and_its_revision(project, warehouse):
    warehouse.keys["table"] = "reports.by_day"
    warehouse.sql("CREATE SCHEMA reports")
    odd = f'{DAY}, k AS "Order ""by""", sum(n) AS total'
    define(project, {"out": warehouse}, daily(odd))
    load(project, "first", events(1, 2))
    load(project, "late", events(2))
    warehouse.assert_same(6)
    ((index,),) = warehouse.sql("SELECT indexdef FROM pg_indexes WHERE tablename = 'by_day'")
    assert index.endswith("(day)")
    noted = warehouse.sql("SELECT target, source, revision FROM reports.penstock_deliveries")
    assert noted == [("by_day", "daily", deliveries(project)[-1]["revision"])]


def test_a_table_with_rows_of_others_is_refused(project, warehouse):
    warehouse.sql("CREATE TABLE daily (day timestamptz, k text); INSERT INTO daily VALUES (now())")
    project.write("first.jsonl", json_lines(events(1, 2)))
    assert "rows" in failure(project)
    assert len(warehouse.rows()) == 1
    warehouse.sql("DELETE FROM daily")
    project.penstock("run")
    warehouse.assert_same(6)
    warehouse.sql("DELETE FROM penstock_deliveries")
    assert "rows" in failure(project)
    warehouse.assert_same(6)


def test_a_dropped_table_is_filled_again(project, warehouse):
    load(project, "first", events(1, 2, None))
    warehouse.sql("DROP TABLE daily")
    project.penstock("run")
    warehouse.assert_same(9)


def test_a_database_that_went_back_catches_up(project, warehouse):
    load(project, "first", events(1, 2))
    warehouse.sql("CREATE TABLE a AS TABLE daily; CREATE TABLE b AS TABLE penstock_deliveries")
    load(project, "first", events(2, 3, n=5))
    warehouse.sql("""
        TRUNCATE daily, penstock_deliveries;
        INSERT INTO daily TABLE a; INSERT INTO penstock_deliveries TABLE b""")
    project.penstock("run")
    warehouse.assert_same(6)


def test_text_with_a_nul_fails_and_changes_nothing(project, warehouse):
    load(project, "first", events(1))
    before = warehouse.rows()
    project.write("late.jsonl", json_lines([{"ts": day(1), "k": "a\0b", "n": 1}]))
    assert "`out`" in failure(project)
    assert not warehouse.difference(before)
    load(project, "late", events(1))
    warehouse.assert_same(3)


def test_a_role_without_the_right_is_told_so(project, warehouse):
    warehouse.sql("CREATE ROLE loader LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    url = warehouse.postgres.url(warehouse.database, "loader:not-a-secret")
    warehouse.connection["url"] = url
    define(project, {"out": warehouse})
    project.write("first.jsonl", json_lines(events(1)))
    message = failure(project)
    assert "permission denied" in message
    assert "not-a-secret" not in message + str(deliveries(project))
    warehouse.sql("GRANT CREATE ON SCHEMA public TO loader")
    project.penstock("run")
    warehouse.assert_same(3)
