"""Metrics, logs and the tables in `system` tell what the server did."""

from datetime import datetime

import pytest
from description import DESCRIPTION
from openapi_spec_validator import OpenAPIV31SpecValidator
from project import json_lines
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from server import eventually, keyed

SQL = """
CREATE TABLE events (ts TIMESTAMP NOT NULL, n BIGINT) WITH (time = 'ts');
CREATE MATERIALIZED VIEW hourly AS
SELECT date_trunc('hour', ts) AS hour, sum(n) AS total FROM events GROUP BY 1;
CREATE MATERIALIZED VIEW failing AS SELECT hour, total / (total - total) AS ratio FROM hourly;
"""
NOON, ONE = "2026-03-01T12:00:00Z", "2026-03-01T13:00:00Z"


def events(*numbers):
    return json_lines({"ts": "2026-03-01T12:30:00Z", "n": n} for n in numbers)


@pytest.fixture(scope="module")
def server(new_project, serve_for_module):
    project = new_project()
    project.define(SQL, flush_after="50 milliseconds")
    server = serve_for_module(project)
    for _ in range(2):
        server.send("events", events(1, 2, 2.6), keyed("a"))
    server.send("events", events(9), keyed("a"))
    server.await_rows("SELECT total FROM hourly", [[3]])
    project.write("late.jsonl", events(3, 4, 4.5))
    project.penstock("load", "events", "late.jsonl")
    server.await_rows("SELECT total FROM hourly", [[10]])
    # It waits for the refresh under way, which is counted only after it has published.
    assert project.attempt("run").returncode == 1
    return server


def metrics(server):
    families = text_string_to_metric_families(server.get("/metrics").body.decode())
    return {
        (sample.name.removeprefix("penstock_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_the_books_balance(server):
    found = metrics(server)
    books = {"received": 9, "accepted": 4, "rejected": 2, "duplicate": 3}
    assert {name: found[f"events_{name}_total", "events"] for name in books} == books
    assert server.value("SELECT count(*) FROM events") == books["accepted"]
    assert server.value("SELECT count(*) FROM events_rejected") == books["rejected"]
    assert found["requests_refused_total", "key_reused"] == 1


def test_metrics_show_refreshes_and_lag(server):
    found = metrics(server)
    assert found["refreshes_total", "hourly", "ok"] == 2
    assert found["restatements_total", "hourly"] >= 1
    assert found["refreshes_total", "failing", "failed"] >= 1
    assert (found["held_back", "events"], found["held_back", "failing"]) == (0, 1)
    assert found["lag_seconds", "events"] == pytest.approx(60)
    assert 60 <= found["lag_seconds", "hourly"] < 3600 + 120
    assert found["unflushed_bytes", "events"] == 0


def test_queries_are_counted_and_recorded(server):
    before = metrics(server)
    server.ask("SELECT n AS counted FROM events WHERE n > $1", params=[1])
    server.ask("SELECT counted FROM events")
    after = metrics(server)
    for name, more in {
        ("queries_total", "ok"): 1,
        ("queries_total", "failed"): 1,
        ("query_duration_seconds_count",): 2,
    }.items():
        assert after[name] - before.get(name, 0) == more
    assert server.rows(
        "SELECT sql, interface, rows, outcome, error IS NULL FROM system.queries "
        "WHERE sql LIKE '%counted%' ORDER BY started_at"
    ) == [
        ["SELECT n AS counted FROM events WHERE n > $1", "http", 3, "ok", True],
        ["SELECT counted FROM events", "http", 0, "failed", False],
    ]


def test_runs_are_recorded(server):
    runs = "SELECT rows, outcome FROM system.runs WHERE relation = $1 AND kind = $2"
    assert server.rows(runs, params=["events", "load"]) == [[2, "ok"]]
    assert server.rows(runs, params=["hourly", "refresh"]) == [[1, "ok"]] * 2
    failures = server.rows("SELECT relation, error FROM system.runs WHERE outcome = 'failed'")
    assert {relation for relation, _ in failures} == {"failing"}
    assert all("by zero" in error for _, error in failures)


def test_restatements_are_recorded(server):
    assert server.rows(
        "SELECT range_from, range_to, cause FROM system.restatements WHERE relation = 'hourly' "
        "ORDER BY restated_at DESC LIMIT 1"
    ) == [[NOON, ONE, "events"]]


def test_logs_are_lines_of_json(server):
    records = server.log_records()
    assert all(datetime.fromisoformat(it["timestamp"]).tzinfo for it in records)
    assert {(it["level"], it["message"], it.get("relation")) for it in records} >= {
        ("INFO", "listening", None),
        ("INFO", "load done", "events"),
        ("INFO", "refresh done", "hourly"),
        ("ERROR", "intervals failed", "failing"),
    }


def test_health_and_readiness(server):
    assert server.get("/healthz").body == b"ok\n"
    eventually(lambda: server.get("/readyz").status == 200)


def test_the_description_is_valid():
    OpenAPIV31SpecValidator(DESCRIPTION).validate()


def test_the_description_is_served(server):
    assert server.get("/openapi.json").json() == DESCRIPTION
