"""Workload classes: queues and limits, and what `system` records of each query."""

import json
import random
import select
from contextlib import ExitStack, contextmanager

import psycopg
import pytest
from adbc_driver_flightsql import DatabaseOptions
from adbc_driver_flightsql import dbapi as flight
from server import DEADLINE, eventually, reply_on, response_on

OWNER = "made-up-for-this-test"
SQL = """
CREATE TABLE events (ts TIMESTAMP NOT NULL, n BIGINT, noise TEXT) WITH (time = 'ts');
CREATE TABLE sales (ts TIMESTAMP NOT NULL, n BIGINT) WITH (time = 'ts');
CREATE MATERIALIZED VIEW hourly AS
SELECT date_trunc('hour', ts) AS hour, sum(n) AS total FROM sales GROUP BY 1;
"""
ROLES = {
    "dashboard": 'team = "growth"',
    "export": 'class = "batch"',
    "patient": 'class = "batch"\ntimeout = "300 milliseconds"',
    "single": "concurrency = 1",
    "hasty": 'timeout = "300 milliseconds"',
    "frugal": 'max_scan = "64 KiB"',
    "small": 'memory = "16 MiB"',
}
CLASSES = "[classes.interactive]\nqueue = 1\n[classes.batch]\nconcurrency = 1\nqueue = 1\n"
ENDLESS = "SELECT max(value % 7) FROM generate_series(1, 1000000000000000)"
STREAM = "SELECT value FROM generate_series(1, 1000000000000000)"
NOISE = "SELECT max(noise || '') FROM events"
ROWS = 10_000


@pytest.fixture(scope="module")
def server(new_project, serve_for_module):
    project = new_project()
    project.define(SQL, token=OWNER, flush_after="50 milliseconds")
    roles = (f'[roles.{name}]\nread = ["*"]\n{keys}\n' for name, keys in ROLES.items())
    project.append("penstock.toml", CLASSES + "".join(roles))
    noise = random.Random(1)
    lines = (f"2026-03-01T12:30:00Z,{n % 2},{noise.randbytes(32).hex()}\n" for n in range(ROWS))
    project.write("events.csv", "ts,n,noise\n" + "".join(lines))
    project.penstock("load", "events", "events.csv")
    listeners = ("--postgres", "127.0.0.1:0", "--flight", "127.0.0.1:0")
    server = serve_for_module(project, "serve", *listeners, token=OWNER)
    server.tokens = {
        role: project.penstock("token", "create", f"{role}_1", "--role", role).decode().strip()
        for role in ROLES
    }
    return server


def ask(server, role, sql, **fields):
    return server.ask(sql, {"Authorization": f"Bearer {server.tokens[role]}"}, **fields)


def begin_query(server, role, sql):
    body = json.dumps({"sql": sql}).encode()
    client = server.begin("/v1/sql", len(body), f"Authorization: Bearer {server.tokens[role]}\r\n")
    client.sendall(body)
    return client


@contextmanager
def running(server, role):
    """A query that keeps its place, as nobody reads its rows."""
    with begin_query(server, role, STREAM) as client, response_on(client) as response:
        assert response.status == 200
        yield


@contextmanager
def queued(server, role, sql):
    """Fills the queue: of two queries one is refused, and then the other is waiting."""
    with begin_query(server, role, sql) as first, begin_query(server, role, sql) as second:
        (refused,), _, _ = select.select([first, second], [], [], DEADLINE)
        reply = reply_on(refused)
        assert reply.failure() == (429, "too_many_queries")
        assert "Retry-After" in reply.headers
        yield second if refused is first else first


def logged(server, sql, columns, count=1):
    order = ", ".join(str(n + 1) for n in range(len(columns.split(","))))
    rows = f"SELECT {columns} FROM system.queries WHERE sql = $1 ORDER BY {order}"
    return eventually(lambda: len(found := server.rows(rows, params=[sql])) >= count and found)


def code_by_postgres(server, role, sql):
    url, token = f"postgresql://{server.postgres}/penstock", server.tokens[role]
    with psycopg.connect(url, user=f"{role}_1", password=token, autocommit=True) as db:
        try:
            db.execute(sql)
        except psycopg.Error as error:
            return error.sqlstate


def error_by_flight(server, role, sql):
    bearer = {DatabaseOptions.AUTHORIZATION_HEADER.value: f"Bearer {server.tokens[role]}"}
    url = f"grpc://{server.flight}"
    with flight.connect(url, db_kwargs=bearer, autocommit=True) as db, db.cursor() as cursor:
        try:
            cursor.execute(sql).fetchall()
        except flight.Error as error:
            return str(error)


@pytest.mark.parametrize("role", ["export", "single"])
def test_a_query_waits_its_turn_and_a_full_queue_refuses(server, role):
    sql = f"SELECT count(*) AS queued_{role} FROM events"
    with ExitStack() as stack:
        with running(server, role):
            waiting = stack.enter_context(queued(server, role, sql))
            assert code_by_postgres(server, role, f"{sql} a") == "53300"
            assert "ResourceExhausted" in error_by_flight(server, role, f"{sql} b")
            assert ask(server, "dashboard", "SELECT count(*) FROM events").status == 200
            assert server.project.jsonl("SELECT count(*) AS n FROM events") == [{"n": ROWS}]
            assert select.select([waiting], [], [], 0)[0] == []
        assert reply_on(waiting).json()["rows"] == [[ROWS]]
    found = logged(server, sql, "outcome, rows, outcome = 'refused' OR queued_ms > 0", count=2)
    assert found == [["ok", 1, True], ["refused", 0, True]]


def test_leaving_the_queue_frees_the_place(server):
    sql = "SELECT count(*) AS gone FROM events"
    with running(server, "export"):
        with queued(server, "export", sql):
            pass
        assert logged(server, sql, "outcome", count=2) == [["cancelled"], ["refused"]]
        # Time in the queue counts, so this runs out without having run.
        sql = "SELECT count(*) AS waited FROM events"
        assert ask(server, "patient", sql).failure() == (504, "timeout")
        assert logged(server, sql, "outcome, scanned_bytes") == [["timeout", 0]]
    assert ask(server, "export", sql).status == 200


def test_a_roles_time_limit(server):
    assert ask(server, "hasty", ENDLESS, timeout_ms=10**9).failure() == (504, "timeout")
    assert code_by_postgres(server, "hasty", ENDLESS) == "57014"
    assert "DeadlineExceeded" in error_by_flight(server, "hasty", ENDLESS)
    assert logged(server, ENDLESS, "interface, outcome, cpu_ms > 0", count=3) == [
        [interface, "timeout", True] for interface in ("flight", "http", "postgres")
    ]


def test_a_roles_scan_limit_counts_what_is_read(server):
    assert ask(server, "dashboard", NOISE).status == 200
    reply = ask(server, "frugal", NOISE)
    assert reply.failure() == (400, "query_failed")
    assert "max_scan" in reply.json()["error"]
    assert code_by_postgres(server, "frugal", NOISE) == "53400"
    assert "ResourceExhausted" in error_by_flight(server, "frugal", NOISE)
    assert ask(server, "frugal", "SELECT sum(n) FROM events").json()["rows"] == [[ROWS // 2]]
    assert ask(server, "frugal", f"{NOISE} WHERE ts < '2026-01-01'").json()["rows"] == [[None]]


def test_a_roles_memory_is_its_own(server):
    sql = "SELECT cardinality(array_agg(repeat(noise, 64))) FROM events"
    assert ask(server, "small", sql).failure() == (400, "query_failed")
    assert code_by_postgres(server, "small", sql) == "53200"
    assert ask(server, "dashboard", sql).json()["rows"] == [[ROWS]]
    assert ask(server, "small", NOISE).status == 200


def test_queries_are_recorded_by_team(server):
    sql = "SELECT min(noise || '') AS recorded FROM events"
    for role in ("dashboard", "dashboard", "export"):
        assert ask(server, role, sql).status == 200
    columns = "class, cached, team, role, token, outcome, rows, scanned_bytes"
    batch, first, again = logged(server, sql, columns, count=3)
    assert batch[:-1] == ["batch", False, "export", "export", "export_1", "ok", 1]
    assert first[:-1] == ["interactive", False, "growth", "dashboard", "dashboard_1", "ok", 1]
    assert again == ["interactive", True, *first[2:-1], 0]
    stored = sum(path.stat().st_size for path in server.project.table("events").glob("*.parquet"))
    assert 32 * ROWS <= first[-1] <= 1.5 * stored
    assert server.value("SELECT count(*) = count(DISTINCT query_id) FROM system.queries")


def test_stale_reads_say_who_read_what_was_restated(server):
    def sell(hour, total):
        server.send("sales", [{"ts": f"2026-03-01T{hour}:30:00Z", "n": 1}])
        server.project.penstock("run")
        assert server.project.jsonl("SELECT sum(total) AS n FROM hourly") == [{"n": total}]

    def read(sql):
        assert ask(server, "dashboard", sql).status == 200
        return sql

    sell(10, 1)
    sell(12, 2)
    noon = "hour >= '2026-03-01T12:00:00Z' AND hour < '2026-03-01T13:00:00Z'"
    stale = [
        read(f"SELECT total AS at_noon FROM hourly WHERE {noon}"),
        read("SELECT total AS cached FROM hourly"),
        read("SELECT total AS cached FROM hourly"),
        read("SELECT total AS live FROM hourly_live"),
        read("SELECT sum(n) AS rewritten FROM sales"),
    ]
    read("SELECT total AS earlier FROM hourly WHERE hour < '2026-03-01T12:00:00Z'")
    read("SELECT n AS raw FROM sales")
    sell(12, 3)
    read("SELECT total AS afterwards FROM hourly")

    rows = server.rows(
        "SELECT sql, team, token, interface, relation, range_from, range_to, cause, "
        "read_at < restated_at FROM system.stale_reads WHERE role = 'dashboard' ORDER BY read_at"
    )
    hour = ["2026-03-01T12:00:00Z", "2026-03-01T13:00:00Z"]
    assert rows == [
        [sql, "growth", "dashboard_1", "http", "hourly", *hour, "sales", True] for sql in stale
    ]
