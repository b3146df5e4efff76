"""Each view of the example projects equals DuckDB's result of the same SQL over the raw files."""

from datetime import UTC, timedelta

import duckdb
import pytest
from project import json_lines
from readers import assert_same_rows, by_duckdb

from bench import duck
from bench.example import Example

SPANS = [
    pytest.param("UTC", "2026-03-01T00:00:00Z", id="utc"),
    pytest.param("America/New_York", "2026-03-07T12:00:00Z", id="clocks-forward"),
    pytest.param("America/New_York", "2025-11-01T12:00:00Z", id="clocks-back"),
    pytest.param("Asia/Kolkata", "2026-03-07T12:00:00Z", id="half-hour-offset"),
]


def from_scratch(project, zone):
    example = Example.read(project.folder)
    db = duckdb.connect()
    db.execute("SET TimeZone = 'UTC'")
    db.execute("CREATE MACRO date_bin(width, instant) AS time_bucket(width, instant)")
    for name, table in example.tables.items():
        times = [column for column, kind in table.columns.items() if kind == "TIMESTAMP"]
        instants = f"REPLACE ({times[0]}::TIMESTAMPTZ AS {times[0]})" if times else ""
        db.execute(f"CREATE TABLE {name} AS SELECT * {instants} FROM ({duck.scan(table)})")
    db.execute(f"SET TimeZone = '{zone}'")
    # When clocks go back, DuckDB's date_trunc moves the first 01:30 forward to the second 01:00.
    db.execute(
        "CREATE MACRO hour_of(t) AS t - to_minutes(minute(t)) - to_microseconds(microsecond(t))"
    )
    for name, query in example.views.items():
        db.execute(f"CREATE TABLE {name} AS " + query.replace("date_trunc('hour', ", "hour_of("))
    return db


def run_and_compare(project, zone):
    project.penstock("run")
    db = from_scratch(project, zone)
    for (name,) in db.execute("SHOW TABLES").fetchall():
        expected = db.table(name).to_arrow_table()
        assert expected.num_rows > 0
        assert_same_rows(by_duckdb(project.table(name)), expected, name)
    return db


@pytest.mark.parametrize(("zone", "start"), SPANS)
def test_adtech_before_and_after_late_clicks(project, zone, start):
    project.demo("adtech", 4000, start, hours=48)
    project.set_timezone(zone)
    db = run_and_compare(project, zone)
    (before,) = project.jsonl("SELECT sum(clicks) AS n FROM country_daily")

    # Late in their hours, so that the clicks fall in the next: past midnight or a clock change.
    auctions = db.execute("""
        SELECT max(ts), arg_max(auction_id, ts) FROM ad_events
        WHERE revenue_micros IS NOT NULL AND auction_id NOT IN (SELECT auction_id FROM clicks)
        GROUP BY hour_of(ts)
        HAVING hour(max(ts)) IN (1, 23)""").fetchall()
    assert auctions
    delay = timedelta(minutes=45)
    clicks = [{"ts": ts.astimezone(UTC) + delay, "auction_id": key} for ts, key in auctions]
    project.append("data/clicks.jsonl", json_lines(clicks))
    run_and_compare(project, zone)
    (after,) = project.jsonl("SELECT sum(clicks) AS n FROM country_daily")
    assert after["n"] == before["n"] + len(clicks)


@pytest.mark.parametrize(("zone", "start"), SPANS)
def test_cdn_before_and_after_late_lines(project, zone, start):
    project.demo("cdn", 5000, start, hours=48)
    project.set_timezone(zone)
    run_and_compare(project, zone)

    lines = (project.folder / "data/access.log").read_text().splitlines(keepends=True)
    repeated = lines[::500]
    shifted = [line.replace("+0000]", "-0330]") for line in repeated]
    project.append("data/access.log", "".join(repeated + shifted))
    run_and_compare(project, zone)
    assert project.jsonl("SELECT sum(requests) AS n FROM host_traffic") == [{"n": 5020}]
