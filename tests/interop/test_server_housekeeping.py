"""Outside readers, and Penstock itself, read a table after each kind of housekeeping."""

import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
from deltalake import DeltaTable
from readers import READERS, Filter, assert_read_by_all, assert_same_rows
from server import eventually, keyed

SQL = """
CREATE TABLE events (ts TIMESTAMP NOT NULL, n BIGINT) WITH (time = 'ts');
CREATE MATERIALIZED VIEW daily AS
SELECT date_trunc('day', ts) AS day, sum(n) AS total FROM events GROUP BY 1;
"""
TODAY = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)


def event(n, days_ago):
    return {"ts": TODAY - timedelta(days=days_ago) + timedelta(seconds=n), "n": n}


def daily(events):
    totals = Counter()
    for it in events:
        totals[it["ts"].replace(hour=0, minute=0, second=0)] += it["n"]
    return [{"day": day, "total": total} for day, total in totals.items()]


def commit_each(server, events):
    for it in events:
        assert server.send("events", [it], keyed(str(it["n"]))).counts() == (1, 0, 0)
        eventually(lambda: is_flushed(server), pause=0.01)


def is_flushed(server):
    return b'penstock_unflushed_bytes{table="events"} 0.0' in server.get("/metrics").body


def assert_whole(project, events):
    assert_read_by_all(project, "events", events)
    # A checkpoint and a merged file each carry statistics of their own.
    assert_read_by_all(project, "events", events, Filter("n", ">=", 30))
    assert_read_by_all(project, "events", events, Filter("ts", "<", TODAY - timedelta(days=3)))


def test_checkpoint_compaction_and_vacuum(project, serve):
    project.define(SQL, flush_after="1 millisecond")
    server, table = serve(project), project.table("events")
    events = [event(n, 2 + n % 4) for n in range(60)]
    commit_each(server, events)
    eventually(lambda: project.delta_log("events", "*.checkpoint.parquet"))
    eventually(lambda: "OPTIMIZE" in project.operations("events"))
    assert_whole(project, events)
    assert len(DeltaTable(table).file_uris()) < 30
    assert DeltaTable(table, version=1).to_pyarrow_table()["n"].to_pylist() == [0]
    server.stop()

    def is_vacuumed():
        if project.delta_log("events", f"{0:020}.json"):
            return False
        live = {Path(uri).name for uri in DeltaTable(table).file_uris()}
        return {path.name for path in table.glob("*.parquet")} == live

    project.configure(flush_after="1 millisecond", vacuum_after="1 second")
    # The round of housekeeping at the start then finds everything old enough.
    time.sleep(1)
    server.start()
    eventually(is_vacuumed)
    server.stop()
    assert len(project.delta_log("events", "*.json")) < 30
    assert_whole(project, events)

    server.start()
    assert server.send("events", events[:1], keyed("0")).counts() == (0, 0, 1)
    events += [event(n, 9) for n in (60, 61)]
    commit_each(server, events[-2:])
    server.stop()
    project.penstock("run")
    assert_whole(project, events)
    assert_read_by_all(project, "daily", daily(events))


def test_a_rollup_outlives_its_expired_events(project, serve):
    project.define(SQL)
    server = serve(project)
    events = [event(n, (2, 3, 5, 40, 41)[n % 5]) for n in range(60)]
    kept = [it for it in events if it["ts"] > TODAY - timedelta(days=30)]
    assert server.send("events", events).counts() == (60, 0, 0)
    server.stop()

    project.define(SQL.replace("'ts'", "'ts', retention = '30 days'"), vacuum_after="1 second")
    server.start()
    expired = "SELECT sum(rows) FROM system.runs WHERE relation = 'events' AND kind = 'expiry'"
    server.await_rows(expired, [[len(events) - len(kept)]])
    server.stop()
    assert_whole(project, kept)
    assert_read_by_all(project, "daily", daily(events))

    server.start()
    late = [event(60, 40), event(61, 2)]
    reply = server.send("events", late)
    assert reply.counts() == (1, 1, 0)
    assert "expired" in reply.json()["rejects"][0]["reason"]
    events.append(late[1])
    assert_same_rows(project.sql("FROM daily_live"), pa.Table.from_pylist(daily(events)))
    server.stop()
    project.penstock("run")
    assert_whole(project, [*kept, late[1]])
    assert_read_by_all(project, "daily", daily(events))


def test_history_has_a_retention(project, serve):
    project.define(SQL)
    server = serve(project)
    server.ask("SELECT 'old'")
    server.stop()
    queries = project.table("queries", "system")
    for read in READERS.values():
        assert read(queries)["sql"].to_pylist() == ["SELECT 'old'"]

    def is_expired():
        project.penstock("run")
        return not project.jsonl("SELECT sql FROM system.queries")

    project.configure(queries_retention="1 second")
    eventually(is_expired)
    for read in READERS.values():
        assert read(queries).num_rows == 0
