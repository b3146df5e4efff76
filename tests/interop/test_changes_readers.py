"""Outside readers find the right rows after rebuilds, rollbacks, schema changes and replays."""

import time
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
from deltalake import DeltaTable
from project import json_lines
from readers import READERS, Filter, assert_read_by_all, assert_same_rows
from server import eventually

TABLE = "CREATE TABLE t (ts TIMESTAMP NOT NULL, n BIGINT) WITH (time = 'ts', files = '*.jsonl');"
DAYS = range(1, 7)


def day(number):
    return datetime(2026, 3, number, tzinfo=UTC)


def daily(columns, options=""):
    return f"""{TABLE}
    CREATE MATERIALIZED VIEW daily {options} AS
    SELECT date_trunc('day', ts) AS day, {columns} FROM t GROUP BY 1;
    CREATE MATERIALIZED VIEW overall AS SELECT sum(total) AS total FROM daily;"""


def build_two_definitions(project, **settings):
    """Gives the rows of the first definition and of the second."""
    project.define(daily("sum(n) AS total"), **settings)
    project.write("a.jsonl", json_lines({"ts": day(n), "n": n} for n in [*DAYS, *DAYS]))
    project.penstock("run")
    project.write("test.sql", daily("sum(n) * 10 AS total, count(*) AS events"))
    project.penstock("run")
    old = [{"day": day(n), "total": 2 * n} for n in DAYS]
    return old, [{"day": day(n), "total": 20 * n, "events": 2} for n in DAYS]


def assert_daily(project, rows):
    assert DeltaTable(project.table("daily")).to_pyarrow_table().column_names == list(rows[0])
    assert_read_by_all(project, "daily", rows)
    # A file that is added again must bring its statistics along.
    assert_read_by_all(project, "daily", rows, Filter("total", ">", 6))
    assert_read_by_all(project, "overall", [{"total": sum(row["total"] for row in rows)}])


def files(project, name):
    return {Path(uri).name for uri in DeltaTable(project.table(name)).file_uris()}


def test_rebuild_from_keeps_earlier_days_under_the_new_columns(project):
    project.define(daily("sum(n) AS total"))
    project.write("a.jsonl", json_lines({"ts": day(n), "n": n} for n in DAYS))
    project.penstock("run")
    columns = "count(*) AS events, sum(n) * 2.5 AS total"
    project.write("test.sql", daily(columns, "WITH (rebuild_from = '2026-03-04')"))
    project.append("a.jsonl", json_lines({"ts": day(n), "n": 100} for n in (2, 5)))
    project.penstock("run")
    rows = [{"day": day(n), "events": None, "total": float(n)} for n in (1, 2, 3)]
    rows += [
        {"day": day(4), "events": 1, "total": 10.0},
        {"day": day(5), "events": 2, "total": 262.5},
        {"day": day(6), "events": 1, "total": 15.0},
    ]
    assert_daily(project, rows)
    assert_read_by_all(project, "daily", rows, Filter("events", "IS NULL"))

    project.penstock("rollback", "daily")
    assert_read_by_all(project, "daily", [{"day": day(n), "total": n} for n in DAYS])
    project.write("test.sql", daily("sum(n) AS total"))
    project.penstock("run")
    assert_daily(project, [{"day": day(n), "total": n + 100 * (n in (2, 5))} for n in DAYS])


def test_rollback_and_undo_add_the_same_files_again(project):
    old, new = build_two_definitions(project)
    rebuilt, version = files(project, "daily"), DeltaTable(project.table("daily")).version()
    assert_daily(project, new)
    project.penstock("rollback", "daily")
    assert_daily(project, old)
    first = DeltaTable(project.table("daily"), version=version - 1).file_uris()
    assert files(project, "daily") == {Path(uri).name for uri in first}
    project.penstock("rollback", "daily", "--undo")
    assert_daily(project, new)
    assert files(project, "daily") == rebuilt


def test_rollback_across_a_checkpoint_and_a_vacuum(project, serve):
    old, new = build_two_definitions(project)
    table = project.table("daily")

    server = serve(project)
    while not project.delta_log("daily", "*.checkpoint.parquet"):
        project.penstock("rollback", "daily")
        project.penstock("rollback", "daily", "--undo")
        assert DeltaTable(table).version() < 200
    server.stop()
    assert_daily(project, new)

    def vacuum():
        project.configure(vacuum_after="1 second")
        time.sleep(1)
        project.penstock("run")
        return not project.delta_log("daily", f"{0:020}.json")

    eventually(vacuum)
    project.penstock("rollback", "daily")
    assert_daily(project, old)
    vacuum()
    assert_daily(project, old)
    project.penstock("rollback", "daily", "--undo")
    assert_daily(project, new)


def test_a_rename_a_wider_type_and_a_column_from_extra(project):
    options = "files = '*.jsonl'"
    project.define(f"""
        CREATE TABLE t (ts TIMESTAMP, cc TEXT, n INT, price DECIMAL(5, 1), device STRUCT<os TEXT>)
        WITH (time = 'ts', {options});""")
    events = [
        {"ts": day(1), "cc": "DE", "n": 1, "price": 1.5, "seats": 3, "device": {"os": "a", "v": 7}},
        {"ts": day(2), "cc": "FR", "n": 2, "price": None, "seats": "many"},
        {"ts": day(3), "cc": None, "n": -(2**31), "price": 9999.9, "other": True},
    ]
    project.write("a.jsonl", json_lines(events))
    project.penstock("run")
    before = DeltaTable(project.table("t")).version()
    project.define(f"""
        CREATE TABLE t (
            seen TIMESTAMP WITH (renamed_from = 'ts'), country TEXT WITH (renamed_from = 'cc'),
            n BIGINT, price DECIMAL(12, 3), device STRUCT<os TEXT, v INT>, seats INT
        ) WITH (time = 'seen', {options});""")
    project.append("a.jsonl", json_lines([{"ts": day(4), "cc": "IT", "n": 2**40, "seats": 9}]))
    project.penstock("run")

    names = ["seen", "country", "n", "price", "device", "seats"]
    values = [
        (day(1), "DE", 1, Decimal("1.500"), {"os": "a", "v": 7}, 3),
        (day(2), "FR", 2, None, None, None),
        (day(3), None, -(2**31), Decimal("9999.900"), None, None),
        (day(4), "IT", 2**40, None, None, 9),
    ]
    rows = [dict(zip(names, row, strict=True)) for row in values]
    assert_read_by_all(project, "t", rows)
    for where in [
        Filter("country", "=", "DE"),
        Filter("seen", "<", day(3)),
        Filter("n", "<", 2),
        Filter("seats", "=", 3),
    ]:
        assert_read_by_all(project, "t", rows, where)
    for reader, read in READERS.items():
        found = read(project.table("t"))
        assert [name for name in found.column_names if name[0] != "_"] == names, reader
        assert (found["n"].type, found["price"].type) == (pa.int64(), pa.decimal128(12, 3)), reader
    left = [None, '{"seats":"many"}', '{"other":true}', None]
    extra = pa.table({"seen": [row["seen"] for row in rows], "_extra": left})
    assert_same_rows(READERS["kernel"](project.table("t")), extra)
    earlier = DeltaTable(project.table("t"), version=before).to_pyarrow_table().sort_by("ts")
    assert earlier["cc"].to_pylist() == ["DE", "FR", None]


def test_replay_moves_each_record_once(project):
    sql = daily("sum(n) AS total")
    project.define(sql.replace("n BIGINT", "n BIGINT CHECK (n < 5)"))
    events = [{"ts": day(n), "n": n} for n in DAYS]
    project.write("a.jsonl", json_lines(events) + "not JSON\n")
    project.penstock("run")
    assert_read_by_all(project, "t", events[:4])
    project.define(sql)
    for _ in range(2):
        project.penstock("replay", "t")
        assert_read_by_all(project, "t", events)
        assert_read_by_all(project, "t_rejected", [{"raw": "not JSON", "line": 7}])
    assert_daily(project, [{"day": day(n), "total": n} for n in DAYS])


def test_reparse_moves_rows_to_their_right_time(project):
    sql = daily("sum(n) AS total").replace("'ts',", "'ts', keep_raw = true, time_format = '?',")
    project.define(sql.replace("?", "%m/%d/%Y %H:%M"))
    project.write("a.jsonl", json_lines({"ts": f"0{n}/03/2026 00:00", "n": n} for n in DAYS))
    project.penstock("run")
    project.define(sql.replace("?", "%d/%m/%Y %H:%M"))
    project.penstock("replay", "t", "--reparse", "--from", "2026-01-01", "--to", "2026-07-01")
    events = [{"ts": day(n), "n": n} for n in DAYS]
    assert_read_by_all(project, "t", events, Filter("ts", ">=", day(2)))
    assert_daily(project, [{"day": day(n), "total": n} for n in DAYS])
