"""The command line beside a running server, edits under way, and how a server ends."""

import json
import re
import signal
import socket
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
from project import json_lines
from readers import READERS, assert_same_rows
from server import DEADLINE, eventually, in_background, keyed, reply_on

SQL = """
CREATE TABLE events (ts TIMESTAMP NOT NULL, n BIGINT) WITH (time = 'ts', files = 'data/*.jsonl');
CREATE MATERIALIZED VIEW hourly AS
SELECT date_trunc('hour', ts) AS hour, sum(n) AS total FROM events GROUP BY 1;
"""
DAILY = """
CREATE MATERIALIZED VIEW daily AS
SELECT date_trunc('day', hour) AS day, sum(total) AS total FROM hourly GROUP BY 1;
"""
NUMBERS = "SELECT n FROM events ORDER BY n"


@pytest.fixture
def project(project):
    """Flushes nothing by age, so that events are only in the server's log."""
    project.define(SQL, flush_after="1 hour")
    return project


def events(numbers, ts="2026-03-01T12:30:00Z"):
    return json_lines({"ts": ts, "n": n} for n in numbers)


def status(project):
    return json.loads(project.penstock("status", "--format", "json"))


def test_commands_go_through_the_server(project, serve):
    server = serve(project)
    server.send("events", events([1, 2, 2.6]))
    assert project.jsonl(NUMBERS) == [{"n": 1}, {"n": 2}]
    logged = "SELECT interface, rows FROM system.queries WHERE sql = $1"
    assert server.rows(logged, params=[NUMBERS]) == [["cli", 2]]

    project.write("more.jsonl", events([3]))
    project.penstock("load", "events", "more.jsonl")
    assert b"already" in project.attempt("load", "events", "more.jsonl").stderr
    assert project.attempt("load", "events", "-", stdin=events([4]).encode()).returncode == 0
    sources = "SELECT n, _source FROM events ORDER BY n"
    assert server.rows(sources) == [[1, "http"], [2, "http"], [3, "more.jsonl"], [4, "stdin"]]
    assert project.jsonl("SELECT n FROM 'more.jsonl'") == [{"n": 3}]

    project.write("daily.sql", DAILY)
    project.penstock("run")
    assert server.rows("SELECT total FROM daily") == [[10]]
    report = status(project)
    relations = {it["name"]: (it["rows"], it["rejected"]) for it in report["relations"]}
    assert report["is_served"]
    assert relations == {"events": (4, 1), "hourly": (1, None), "daily": (1, None)}

    for wrong in [("sql", "SELECT nope FROM events"), ("load", "nope", "more.jsonl")]:
        done = project.attempt(*wrong)
        assert (done.returncode, done.stdout) == (1, b"")
        assert b"nope" in done.stderr


def test_a_view_that_leaves_open_intervals_out_names_its_live_twin(project, serve):
    server = serve(project)
    server.send("events", events([1]) + events([2], datetime.now(UTC) + timedelta(hours=1)))
    project.penstock("run")
    published = project.attempt("sql", "--format", "csv", "SELECT sum(total) AS n FROM hourly")
    assert published.stdout == b"n\n1\n"
    assert b"hourly_live" in published.stderr
    live = project.attempt("sql", "--format", "csv", "SELECT sum(total) AS n FROM hourly_live")
    assert (live.stdout, live.stderr) == (b"n\n3\n", b"")


def test_edits_apply_under_traffic_and_a_broken_one_changes_nothing(project, serve):
    server, sent = serve(project, "serve", "--watch"), []

    def produce():
        assert server.send("events", events([len(sent)])).counts() == (1, 0, 0)
        sent.append(len(sent))
        assert server.value("SELECT sum(total) FROM hourly_live") == sum(sent)

    def await_traffic():
        enough = len(sent) + 3
        eventually(lambda: len(sent) >= enough)

    with in_background(produce):
        await_traffic()
        project.write("daily.sql", DAILY)
        eventually(lambda: server.ask("SELECT * FROM daily").status == 200)

        for right, wrong in [("MATERIALIZED", "MATERIALISED"), ("sum(total)", "sum(totl)")]:
            project.write("daily.sql", DAILY.replace(right, wrong))
            eventually(lambda wrong=wrong: wrong in "".join(status(project)["notes"]))
            assert project.attempt("run").returncode == 1
            await_traffic()
            assert server.ask("SELECT total FROM daily_live").status == 200

        project.write("daily.sql", DAILY.replace("sum(total)", "-sum(total)"))
        project.write("test.sql", SQL.replace("n BIGINT", "n BIGINT, note TEXT"))
        eventually(lambda: server.ask("SELECT note FROM events LIMIT 1").status == 200)
        await_traffic()

    assert status(project)["notes"] == []
    assert "the last good definitions keep running" in server.log()
    assert server.rows(NUMBERS) == [[n] for n in sent]
    assert server.value("SELECT total FROM daily_live") == -sum(sent)
    project.penstock("run")
    assert server.value("SELECT total FROM daily") == -sum(sent)


def test_files_are_watched(project, serve):
    (project.folder / "data").mkdir()
    project.write("data/a.jsonl", events([1]))
    server = serve(project)
    server.await_rows(NUMBERS, [[1]])
    project.append("data/a.jsonl", events([2]))
    project.write("data/b.jsonl", events([3]))
    server.await_rows("SELECT total FROM hourly", [[6]])
    assert server.rows(NUMBERS) == [[1], [2], [3]]


def test_sigterm_drains_and_flushes(project, serve):
    server, last = serve(project), events([100]).encode()
    server.send("events", events(range(100)) + "not JSON\n")
    assert READERS["kernel"](project.table("events")).num_rows == 0

    def is_closed():
        try:
            socket.create_connection(server.address, DEADLINE).close()
        except ConnectionError:
            return True

    with server.begin("/v1/tables/events/events", len(last), "Expect: 100-continue\r\n") as client:
        assert client.recv(1024).startswith(b"HTTP/1.1 100")
        server.process.send_signal(signal.SIGTERM)
        eventually(is_closed)
        client.sendall(last)
        assert reply_on(client).counts() == (1, 0, 0)
    assert server.process.wait(DEADLINE) == 0
    for name, read in READERS.items():
        assert_same_rows(read(project.table("events")), pa.table({"n": range(101)}), name)
        assert read(project.table("events_rejected"))["raw"].to_pylist() == ["not JSON"]
    assert not status(project)["is_served"]


def test_acknowledged_events_are_seen_after_a_kill_without_a_server(project, serve):
    server, body = serve(project), events([1, 2, 2.6])
    assert server.send("events", body, keyed("a")).counts() == (2, 1, 0)
    server.kill()
    assert READERS["kernel"](project.table("events")).num_rows == 0
    assert project.jsonl(NUMBERS) == [{"n": 1}, {"n": 2}]
    assert project.jsonl("SELECT total FROM hourly_live") == [{"total": 3}]
    assert project.jsonl("SELECT line FROM events_rejected") == [{"line": 3}]

    project.penstock("run")
    assert_same_rows(READERS["kernel"](project.table("events")), pa.table({"n": [1, 2]}))
    assert server.start().send("events", body, keyed("a")).counts() == (0, 0, 3)


def test_demo_serves_traffic_with_late_and_bad_events(new_project, serve):
    server = serve(new_project(), "demo", ".", "--rows", "500", "--hours", "6")
    for sql in [
        "SELECT count(*) > 300 FROM auctions WHERE _source = 'http'",
        "SELECT count(*) > 0 FROM auctions_rejected WHERE source = 'http'",
        "SELECT count(*) > 0 FROM system.restatements",
    ]:
        server.await_rows(sql, [[True]])
    eventually(lambda: "Ctrl-C" in server.log())
    suggested = re.search(r'sql "(.*_live.*)"', server.log())[1]
    assert server.project.jsonl(suggested)
    server.stop()


def test_a_slow_view_holds_up_no_other(project, serve):
    endless = """
    CREATE TABLE spins (n BIGINT);
    CREATE MATERIALIZED VIEW a_slow AS
    SELECT count(*) AS n FROM spins, range(1000000000000000) WHERE value % 7 = n;
    """
    project.define(endless + SQL, flush_after="100 milliseconds")
    server = serve(project)
    server.send("spins", '{"n": 1}')
    for total, number in [(1, 1), (3, 2), (7, 4)]:
        server.send("events", events([number]))
        server.await_rows("SELECT total FROM hourly", [[total]])
    server.stop()
