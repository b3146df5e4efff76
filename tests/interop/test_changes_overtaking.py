"""A command whose pass is held up by a script, while the server's own passes overtake it."""

import subprocess
from contextlib import contextmanager

import pytest
from server import DEADLINE, eventually

TABLE = "CREATE TABLE events (ts TIMESTAMP, n INT) WITH (time = 'ts');"
GATE = "touch started; while [ -e closed ]; do sleep 0.05; done; cat\n"


def views(version, check):
    """In the order in which a pass takes them."""
    return f"""{TABLE}
    CREATE MATERIALIZED VIEW slow WITH (command = 'sh gate.sh {version}') AS SELECT * FROM events;
    CREATE MATERIALIZED VIEW plain AS SELECT * FROM events;
    CREATE MATERIALIZED VIEW top WITH (check = '{check}') AS
    SELECT ts, n * {version} AS n FROM slow;
    """


@pytest.fixture
def server(project, serve):
    project.define(views(1, "n > 0"), flush_after="50 milliseconds")
    project.write("gate.sh", GATE)
    server = serve(project)
    server.send("events", [{"ts": "2026-03-01", "n": 1}])
    project.penstock("run")
    return server


@contextmanager
def held_run(project):
    """A `run` whose script waits until the block has ended."""
    (project.folder / "started").unlink()
    project.write("closed", "")
    command = [project.program, "run"]
    with subprocess.Popen(command, cwd=project.folder, stderr=subprocess.PIPE, text=True) as run:
        try:
            eventually((project.folder / "started").exists)
            yield run
        finally:
            (project.folder / "closed").unlink()
        run.errors = run.communicate(timeout=DEADLINE)[1]


def test_other_views_stay_fresh_and_the_run_still_tries_every_change(project, server):
    project.write("test.sql", views(2, "n < 2"))
    with held_run(project) as run:
        server.send("events", [{"ts": "2026-03-01", "n": 10}])
        server.await_rows("SELECT sum(n) FROM plain", [[11]])
    assert run.returncode == 1
    assert "failed the audit `check`" in run.errors
    assert server.rows("SELECT n FROM top") == [[1]]


def test_a_backfill_of_another_view_does_not_wait_for_it(project, server):
    project.write("test.sql", views(2, "n > 0"))
    with held_run(project) as run:
        project.penstock("backfill", "plain")
        backfills = "SELECT DISTINCT relation FROM system.restatements WHERE cause = 'backfill'"
        assert server.rows(backfills) == [["plain"]]
    assert run.returncode == 0
    assert server.rows("SELECT n FROM top") == [[2]]
