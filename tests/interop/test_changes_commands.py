"""Exit codes, and what goes to stdout and to stderr, as a scheduler or a pull request sees them."""

import json
from datetime import UTC, datetime

import pytest
from project import json_lines
from readers import assert_read_by_all

TABLE = "CREATE TABLE t (ts TIMESTAMP, n BIGINT) WITH (time = 'ts', files = 'a.jsonl');"
VIEWS = """
CREATE MATERIALIZED VIEW daily WITH (check = 'total >= 0') AS
SELECT date_trunc('day', ts) AS day, sum(n) AS total FROM t GROUP BY 1;
CREATE MATERIALIZED VIEW monthly AS
SELECT date_trunc('month', day) AS month, sum(total) AS total FROM daily GROUP BY 1;
"""
CASES = """
[adds_up]
view = "daily"
input.t = [{ ts = 2026-03-01T10:00:00, n = 20 }, { ts = 2026-03-01T11:00:00, n = 3 }]
expect = [{ day = 2026-03-01, total = 23 }]

[is_mistaken]
view = "monthly"
input.t = [{ ts = 2026-03-01T10:00:00, n = 41 }]
expect = [{ total = 42 }]
"""


@pytest.fixture
def project(project):
    project.define(TABLE + VIEWS)
    project.write("a.jsonl", json_lines({"ts": f"2026-03-0{n}", "n": n} for n in (1, 2, 3)))
    (project.folder / "tests").mkdir()
    project.write("tests/totals.toml", CASES)
    return project


def outcome(project, *arguments):
    done = project.attempt(*arguments)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def assert_fails(project, *arguments, saying, code=1):
    found, stdout, stderr = outcome(project, *arguments)
    assert (found, stdout) == (code, "")
    assert saying in stderr


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_test(project):
    before = contents(project.folder)
    code, stdout, stderr = outcome(project, "test")
    assert (code, stderr) == (1, "")
    lines = [line.split() for line in stdout.splitlines()]
    assert ["ok", "tests/totals.toml:", "adds_up"] in lines
    assert ["FAILED", "tests/totals.toml:", "is_mistaken"] in lines
    assert ["-", "42"] in lines
    assert ["+", "41"] in lines

    code, stdout, stderr = outcome(project, "test", "adds_up")
    assert (code, stderr) == (0, "")
    assert "is_mistaken" not in stdout
    assert_fails(project, "test", "misspelt", saying="no case")
    assert contents(project.folder) == before


@pytest.mark.parametrize("lake", ["${PENSTOCK_UNSET_LAKE}", "a.jsonl/under/a/file"])
def test_a_pull_request_needs_no_lake_and_no_secrets(project, lake):
    project.configure(lake=lake, token="${PENSTOCK_UNSET_TOKEN}")
    assert project.attempt("run").returncode == 1
    before = contents(project.folder)
    code, stdout, stderr = outcome(project, "plan", "--offline", "--format", "json")
    assert (code, stderr) == (0, "")
    assert [it["name"] for it in json.loads(stdout)["views"]] == ["daily", "monthly"]
    assert outcome(project, "test", "adds_up")[0] == 0
    assert contents(project.folder) == before

    project.write("test.sql", TABLE + VIEWS.replace("sum(n)", "sum(m)"))
    assert_fails(project, "plan", "--offline", saying="unknown column `m`")


def test_wait(project):
    wait = ("wait", "daily", "--timeout", "1s", "--through")
    assert_fails(project, *wait, "2026-03-04", saying="not built yet")
    project.penstock("run")
    assert outcome(project, *wait, "2026-03-04") == (0, "", "")
    assert_fails(project, *wait, "2999-01-01", saying="not complete through 2999-01-01")
    assert_fails(project, *wait, "soon", saying="`soon` is not a time", code=2)
    assert_fails(project, "wait", "daly", "--through", "2026-03-04", saying="`daily`")


def test_a_failed_audit_fails_run_and_wait(project):
    project.append("a.jsonl", json_lines([{"ts": "2026-03-02", "n": -9}]))
    assert_fails(project, "run", saying="`check`")
    assert_read_by_all(project, "daily", [{"total": 1}, {"total": 3}])
    wait = ("wait", "daily", "--timeout", "1s", "--through")
    assert outcome(project, *wait, "2026-03-02")[0] == 0
    assert_fails(project, *wait, "2026-03-03", saying="`check`")

    project.penstock("backfill", "daily", "--to", "2026-03-03", "--ignore-audits")
    assert outcome(project, *wait, "2026-03-03")[0] == 0
    month = datetime(2026, 3, 1, tzinfo=UTC)
    assert_read_by_all(project, "monthly", [{"month": month, "total": -3}])


def test_a_dry_run_writes_nothing(project):
    project.penstock("run")
    before = contents(project.folder / "lake")
    span = ("--from", "2026-03-02", "--to", "2026-03-03")
    code, stdout, stderr = outcome(project, "backfill", "daily", *span, "--dry-run")
    assert (code, stderr) == (0, "")
    assert "daily    2026-03-02 00:00 to 2026-03-03 00:00" in stdout
    assert "monthly  2026-03-01 00:00 to 2026-04-01 00:00" in stdout
    backwards = ("--from", "2026-03-03", "--to", "2026-03-02")
    assert_fails(project, "backfill", "daily", *backwards, saying="--to must be after --from")
    assert_fails(project, "backfill", "t", saying="not a materialized view")
    assert contents(project.folder / "lake") == before


def test_data_goes_only_when_it_is_dropped_by_name(project):
    project.penstock("run")
    assert_fails(project, "run", "--drop", "monthly", saying="still defined")
    project.write("test.sql", TABLE)
    before = contents(project.table("daily"))
    project.penstock("run")
    assert b"--drop" in project.penstock("plan")
    assert_fails(project, "run", "--drop", "monthly", "--drop", "daly", saying="`daly`")
    assert project.table("monthly").exists()

    code, stdout, stderr = outcome(project, "run", "--drop", "monthly")
    assert (code, stdout) == (0, "")
    assert "monthly: dropped" in stderr
    assert not project.table("monthly").exists()
    assert contents(project.table("daily")) == before
