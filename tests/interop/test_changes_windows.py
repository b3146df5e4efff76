"""Rolling and month-to-date views equal DuckDB's, as events arrive in any order."""

import random
from datetime import UTC, datetime, timedelta

import duckdb
import pyarrow as pa
import pytest
from project import json_lines
from readers import READERS, assert_same_rows

VIEWS = {
    "daily": "SELECT date_trunc('day', ts) AS day, k, sum(n) AS n FROM t GROUP BY 1, 2",
    "last_week": """
        SELECT day, k, sum(n) OVER w AS n, max(n) OVER w AS most, count(*) OVER w AS days FROM daily
        WINDOW w AS (PARTITION BY k ORDER BY day
                     RANGE BETWEEN INTERVAL '6 days' PRECEDING AND CURRENT ROW)""",
    "days_before": """
        SELECT day, k, sum(n) OVER (
            ORDER BY day RANGE BETWEEN INTERVAL '3 days' PRECEDING AND INTERVAL '1 day' PRECEDING
        ) AS n FROM daily""",
    "recent": """
        SELECT ts, k, sum(n) OVER (
            PARTITION BY k ORDER BY ts RANGE BETWEEN INTERVAL '30 hours' PRECEDING AND CURRENT ROW
        ) AS n FROM t""",
    "month_to_date": """
        SELECT day, k, sum(n) OVER (PARTITION BY k, date_trunc('month', day) ORDER BY day) AS n
        FROM daily""",
}
# The 50 days from here hold the ends of two months, and New York's change to summer time.
START = datetime(2026, 2, 20, tzinfo=UTC)


@pytest.mark.parametrize("zone", ["UTC", "America/New_York"])
def test_windows_after_late_events(project, zone):
    views = "".join(
        f"CREATE MATERIALIZED VIEW {name} WITH (refresh = 'incremental') AS {query};"
        for name, query in VIEWS.items()
    )
    table = "CREATE TABLE t (ts TIMESTAMP, k TEXT, n INT) WITH (time = 'ts', files = 'a.jsonl');"
    project.define(table + views, timezone=zone)
    rng, events = random.Random(zone), []

    def event(hours):
        key, n = rng.choice(["a", "b", None]), rng.choice([None, *range(-3, 20)])
        return {"ts": START + timedelta(hours=hours), "k": key, "n": n}

    # The late ones fall at the end of a month, before the change of clocks, and before all others.
    for hours in [rng.choices(range(50 * 24), k=200), [8 * 24 + 23], [15 * 24 + 12, -30]]:
        batch = [event(it) for it in hours]
        events += batch
        project.append("a.jsonl", json_lines(batch))
        project.penstock("run")
        with duckdb.connect() as db:
            db.execute(f"SET TimeZone = '{zone}'")
            db.register("t", pa.Table.from_pylist(events))
            for name, query in VIEWS.items():
                db.execute(f"CREATE TABLE {name} AS {query}")
                expected = db.sql(f"SELECT * REPLACE (n::BIGINT AS n) FROM {name}").to_arrow_table()
                assert_same_rows(READERS["kernel"](project.table(name)), expected, name)

    since = "SELECT DISTINCT relation FROM system.restatements WHERE range_to > '2026-04-02'"
    assert project.jsonl(since) == []
