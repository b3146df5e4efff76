"""Changes to a project while its server takes events."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest
from readers import READERS, assert_read_by_all
from server import DEADLINE, eventually, in_background, keyed

DAYS = 5
TABLE = "CREATE TABLE events (ts TIMESTAMP NOT NULL, n INT) WITH (time = 'ts');"
HANG = """
import os
import subprocess
import time
from pathlib import Path

child = subprocess.Popen(["sleep", "120"])
Path("pids.new").write_text(f"{os.getpid()} {child.pid}")
Path("pids.new").rename("pids")
time.sleep(120)
"""


def daily(factor):
    return f"""
    CREATE MATERIALIZED VIEW daily AS
    SELECT date_trunc('day', ts) AS day, {factor} AS factor, sum(n) * {factor} AS total
    FROM events GROUP BY 1;"""


def day(n):
    return datetime(2026, 3, 1 + n % DAYS, tzinfo=UTC)


def totals(sent, factor):
    return [
        {"day": day(n), "factor": factor, "total": sum(sent[n::DAYS]) * factor} for n in range(DAYS)
    ]


@pytest.fixture
def project(project):
    project.define(TABLE + daily(1), flush_after="100 milliseconds")
    return project


@contextmanager
def traffic(server, *readers, fields=lambda n: {}):
    """Sends the numbers from 0, each late, from before the block until after. Yields those sent."""
    sent = []

    def produce():
        n = len(sent)
        reply = server.send("events", [{"ts": day(n), "n": n} | fields(n)], keyed(str(n)))
        assert sum(reply.counts()[:2]) == 1
        sent.append(n)

    with in_background(produce):
        await_more(sent)
        server.project.penstock("run")
        with in_background(*readers or [lambda: await_more(sent)]):
            yield sent
        await_more(sent)


def await_more(sent):
    enough = len(sent) + 2 * DAYS
    eventually(lambda: len(sent) >= enough, pause=0.01)


def assert_settled(server, sent, factor):
    server.project.penstock("run")
    server.stop()
    assert_read_by_all(server.project, "events", [{"n": n} for n in sent])
    assert_read_by_all(server.project, "daily", totals(sent, factor))


def test_readers_see_one_definition_at_a_time_through_a_change_and_its_rollback(project, serve):
    server, inside, outside = serve(project), [], []

    def note(seen, factors):
        assert factors in ([1] * DAYS, [7] * DAYS)
        seen.append(factors[0])

    def read_inside():
        note(inside, [factor for (factor,) in server.rows("SELECT factor FROM daily")])

    def read_outside():
        note(outside, READERS["kernel"](project.table("daily"))["factor"].to_pylist())

    def await_readers(factor):
        eventually(lambda: inside[-1:] == outside[-1:] == [factor], pause=0.01)

    with traffic(server, read_inside, read_outside) as sent:
        await_readers(1)
        project.write("test.sql", TABLE + daily(7))
        for command, factor in [
            (["run"], 7),
            (["rollback", "daily"], 1),
            (["rollback", "daily", "--undo"], 7),
            (["rollback", "daily"], 1),
        ]:
            project.penstock(*command)
            assert server.value("SELECT DISTINCT factor FROM daily") == factor
            await_readers(factor)
        project.write("test.sql", TABLE + daily(1))
        project.penstock("run")
    assert_settled(server, sent, 1)


def test_columns_change_under_ingest(project, serve):
    server = serve(project)
    changed = """
    CREATE TABLE events (ts TIMESTAMP NOT NULL, label TEXT, number BIGINT WITH (renamed_from = 'n'))
    WITH (time = 'ts');"""

    def read():
        count, distinct = server.rows("SELECT count(*), count(DISTINCT _ingested_at) FROM events")[
            0
        ]
        assert count == distinct

    with traffic(server, read, fields=lambda n: {"label": f"no. {n}"}) as sent:
        project.write("test.sql", changed + daily(1).replace("sum(n)", "sum(number)"))
        project.penstock("run")
    assert server.value("SELECT count(_extra) FROM events") == 0
    project.penstock("run")
    server.stop()
    assert_read_by_all(project, "events", [{"number": n, "label": f"no. {n}"} for n in sent])
    assert_read_by_all(project, "daily", totals(sent, 1))


def test_replay_under_ingest(project, serve):
    project.write("test.sql", TABLE.replace("n INT", "n INT CHECK (n % 3 > 0)") + daily(1))
    server = serve(project)
    with traffic(server) as sent:
        project.penstock("replay", "events")
        assert server.value("SELECT count(*) FROM events WHERE n % 3 = 0") == 0
        project.write("test.sql", TABLE + daily(1))
        for _ in range(2):
            project.penstock("replay", "events")
    assert server.value("SELECT count(*) FROM events_rejected") == 0
    assert_settled(server, sent, 1)


def test_backfill_under_ingest(project, serve):
    """The script's answer depends on a file outside its definition, so a backfill shows."""
    project.write("rate", "1")
    project.write("rate.sh", """sed "s/}$/,\\"rate\\":$(cat rate)}/" """)
    project.write(
        "rated.sql",
        """
        CREATE TABLE orders (ts TIMESTAMP) WITH (time = 'ts');
        CREATE MATERIALIZED VIEW rated
        WITH (command = 'sh rate.sh', columns = 'ts TIMESTAMP, rate INT') AS SELECT ts FROM orders;
        CREATE MATERIALIZED VIEW billed AS SELECT sum(rate) AS rate FROM rated;""",
    )
    server = serve(project)
    server.send("orders", [{"ts": day(n)} for n in range(DAYS)])
    with traffic(server) as sent:
        project.write("rate", "10")
        project.penstock("backfill", "rated", "--from", "2026-03-02", "--to", "2026-03-04")
        assert server.rows("SELECT rate FROM rated ORDER BY ts") == [[1], [10], [10], [1], [1]]
        assert server.value("SELECT rate FROM billed") == 23
        project.penstock("backfill", "daily", "--from", "2026-03-01", "--to", "2026-04-01")
    assert_settled(server, sent, 1)


def test_wait_ends_when_a_correction_lets_the_interval_through(project, serve):
    project.write("test.sql", TABLE + daily(1).replace("daily", "daily WITH (check = 'total > 0')"))
    server = serve(project)
    server.send("events", [{"ts": day(0), "n": -1}])
    assert project.attempt("run").returncode == 1
    command = [project.program, "wait", "daily", "--through", "2026-03-02", "--timeout", "60s"]
    with subprocess.Popen(command, cwd=project.folder, stderr=subprocess.PIPE) as waiting:
        assert b"`check`" in waiting.stderr.readline()
        assert waiting.poll() is None
        server.send("events", [{"ts": day(0), "n": 3}])
        assert waiting.wait(DEADLINE) == 0
    assert READERS["kernel"](project.table("daily"))["total"].to_pylist() == [2]


def define_hanging_step(project):
    project.write("hang.py", HANG)
    project.write(
        "test.sql",
        f"""{TABLE}{daily(1)}
        CREATE MATERIALIZED VIEW a_stuck WITH (command = '"{sys.executable}" hang.py') AS
        SELECT * FROM events;""",
    )


def script_processes(project):
    eventually((project.folder / "pids").exists)
    pids = (project.folder / "pids").read_text().split()
    assert all(map(is_running, pids))
    return pids


def is_running(pid):
    """A zombie has ended: it only waits for a parent, which a container may not have."""
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_hanging_script_holds_up_nothing_and_ends_with_the_server(project, serve):
    define_hanging_step(project)
    server = serve(project)
    server.send("events", [{"ts": day(0), "n": 1}])
    pids = script_processes(project)
    server.send("events", [{"ts": day(0), "n": 2}])
    server.await_rows("SELECT total FROM daily", [[3]])
    server.stop()
    eventually(lambda: not any(map(is_running, pids)))
    assert_read_by_all(project, "events", [{"n": 1}, {"n": 2}])
    assert project.jsonl("SELECT * FROM a_stuck") == []


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT], ids=lambda it: it.name)
def test_a_hanging_script_ends_with_its_run(project, ending):
    define_hanging_step(project)
    project.attempt("load", "events", "-", stdin=b'{"ts":"2026-03-01","n":1}')
    with subprocess.Popen([project.program, "run"], cwd=project.folder) as run:
        pids = script_processes(project)
        run.send_signal(ending)
        assert run.wait(DEADLINE) != 0
    eventually(lambda: not any(map(is_running, pids)))
