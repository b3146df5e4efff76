"""A project with every column type, and a real PostgreSQL that holds the same."""

import json
import os
import time
from contextlib import contextmanager
from datetime import UTC, date, datetime
from decimal import Decimal
from math import inf, nan
from pathlib import Path

import psycopg
import pytest
from project import json_lines
from server import eventually

from bench.database import HOST, Postgres

LISTEN = ("serve", "--postgres", "127.0.0.1:0", "--flight", "127.0.0.1:0")
ZONE = "America/St_Johns"
ENDLESS = "SELECT max(value % 7) FROM generate_series(1, 1000000000000000)"
# It fails well past the first rows to go out.
FAILING = "SELECT value AS n, 1 / (150000 - value) AS x FROM generate_series(1, 200000)"
TEXTS = ["", "NULL", " é☃😀 ", 'a"b\\c', "it's\n\t$1 ?", "{x,y}", "\\x41"]
DAYS = [date(2026, 2, 28), date(1969, 12, 31), date(2000, 1, 1), date.min, date.max]
INSTANTS = [
    datetime(2026, 7, 1, 12, 0, 0, 1, UTC),
    datetime(2026, 11, 1, 4, 45, tzinfo=UTC),  # The clocks show this time twice.
    datetime(1969, 12, 31, 23, 59, 59, 500000, UTC),
    datetime(1880, 1, 1, tzinfo=UTC),  # The offset has seconds.
    datetime(9999, 12, 31, 12, tzinfo=UTC),
]


def decimals(*texts):
    return [Decimal(it) for it in texts]


def extremes(bits):
    return [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, 0]


# The type of each column of `typed`, its type in PostgreSQL, and its values.
SCALARS = {
    "flag": ("BOOLEAN", "bool", [True, False]),
    "tiny": ("TINYINT", "int2", extremes(8)),
    "small": ("SMALLINT", "int2", extremes(16)),
    "medium": ("INT", "int4", extremes(32)),
    "big": ("BIGINT", "int8", extremes(64)),
    "single": ("REAL", "float4", [1.5, -0.25, 2.0**20, inf, nan]),
    "wide": ("DOUBLE", "float8", [0.1 + 0.2, 5e-324, 1e300, 1e15, 100.0, -inf, nan]),
    "price": ("DECIMAL(10,2)", "numeric(10,2)", decimals("-99999999.99", "0.01", "0", "10000")),
    "huge": ("DECIMAL(38,0)", "numeric(38,0)", decimals("9" * 38, "-" + "9" * 38, "1" + "0" * 36)),
    "fine": ("DECIMAL(38,37)", "numeric(38,37)", decimals("9." + "9" * 37, "-1e-37", "0.5")),
    "note": ("TEXT", "text", TEXTS),
    "document": ("JSON", "text", ['{"é": [1, null]}', "[]", "12"]),
    "bytes": ("BINARY", "bytea", [b"", b"\x00\xff\x10", b"abc"]),
    "day": ("DATE", "date", DAYS),
    "instant": ("TIMESTAMP", "timestamptz", INSTANTS),
}
ARRAYS = {
    f"{name}_list": (f"ARRAY<{ours}>", f"{theirs}[]", [[*values, None], []])
    for name, (ours, theirs, values) in SCALARS.items()
    if name != "document"
}
AS_JSON = {
    "person": (
        "STRUCT<name TEXT, id BIGINT, tags ARRAY<TEXT>>",
        "json",
        [
            {"name": 'é"\n', "id": 2**63 - 1, "tags": ["a", None]},
            {"name": None, "id": 1, "tags": []},
        ],
    ),
    "grid": ("ARRAY<ARRAY<INT>>", "json", [[[1, None], [], None, [2]], []]),
    "points": ("ARRAY<STRUCT<x INT>>", "json", [[{"x": 1}, None]]),
}
TYPED = SCALARS | ARRAYS | AS_JSON
# Each column has its values, and then NULLs.
ROWS = [
    {"id": n} | {name: it[n] if n < len(it) else None for name, (_, _, it) in TYPED.items()}
    for n in range(len(TEXTS) + 1)
]

SQL = f"""
CREATE TABLE typed (id INT NOT NULL, {", ".join(f"{n} {t[0]}" for n, t in TYPED.items())});
CREATE TABLE shop.orders (
    ts TIMESTAMP NOT NULL COMMENT 'When it''s paid', country TEXT, amount DECIMAL(10,2) COMMENT '€'
) WITH (time = 'ts') COMMENT 'Paid orders';
CREATE TABLE shop.rates (day DATE, code TEXT, rate DOUBLE, PRIMARY KEY (code, day));
CREATE VIEW shop.large COMMENT 'Over 100' AS SELECT ts, amount FROM shop.orders WHERE amount > 100;
CREATE MATERIALIZED VIEW shop.hourly AS
SELECT date_trunc('hour', ts) AS hour, max(amount) AS most FROM shop.orders GROUP BY 1;
"""
TWIN_SQL = f"""
CREATE TABLE typed (id int NOT NULL, {", ".join(f"{n} {t[1]}" for n, t in TYPED.items())});
CREATE SCHEMA shop;
CREATE TABLE shop.orders (ts timestamptz NOT NULL, country text, amount numeric(10,2));
COMMENT ON TABLE shop.orders IS 'Paid orders';
COMMENT ON COLUMN shop.orders.ts IS 'When it''s paid';
COMMENT ON COLUMN shop.orders.amount IS '€';
CREATE TABLE shop.rates (day date, code text, rate float8, PRIMARY KEY (code, day));
CREATE VIEW shop.large AS SELECT ts, amount FROM shop.orders WHERE amount > 100;
COMMENT ON VIEW shop.large IS 'Over 100';
CREATE TABLE shop.hourly (hour timestamptz, most numeric(10,2));
CREATE VIEW shop.hourly_live AS SELECT * FROM shop.hourly;
"""


def _field(value):
    if isinstance(value, list):
        return [_field(it) for it in value]
    if isinstance(value, bytes):
        return f"avro:hex:{value.hex()}" if b"\xff" in value else value.decode()
    return str(value) if isinstance(value, float) else value


def serve_typed(project, serve):
    project.define(SQL, timezone=ZONE, flush_after="50 milliseconds")
    events = [{name: _field(it) for name, it in row.items()} for row in ROWS]
    for event in events:
        event["document"] = json.loads(event["document"] or "null")
    project.write("typed.jsonl", json_lines(events))
    project.penstock("load", "typed", "typed.jsonl")
    return serve(project, *LISTEN)


@contextmanager
def twin_address():
    with Postgres(fsync="off", timezone=ZONE) as postgres:
        postgres.sql("CREATE ROLE penstock SUPERUSER LOGIN")
        postgres.sql("CREATE DATABASE penstock OWNER penstock")
        address = f"{HOST}:{postgres.port}"
        with connect(address) as twin:
            twin.execute(TWIN_SQL)
            for row in ROWS:
                row = row | {
                    name: json.dumps(row[name]) for name in AS_JSON if row[name] is not None
                }
                marks = ", ".join(["%s"] * len(row))
                twin.execute(f"INSERT INTO typed VALUES ({marks})", list(row.values()))
        yield address


def url(address):
    return f"postgresql://penstock@{address}/penstock"


def connect(address, **options):
    return psycopg.connect(url(address), **{"autocommit": True} | options)


def comparable(value):
    """NaN equals itself, and times are compared as instants."""
    if isinstance(value, list | tuple):
        return [comparable(it) for it in value]
    if isinstance(value, datetime):
        return value.astimezone(UTC)
    return "NaN" if value != value else value


def values_of(column):
    return comparable([row[column] for row in ROWS])


def cores_used(server, seconds=0.3):
    def ticks():
        fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    before = ticks()
    time.sleep(seconds)
    return (ticks() - before) / os.sysconf("SC_CLK_TCK") / seconds


def await_busy(server):
    eventually(lambda: cores_used(server) > 0.1)


def await_cancelled(server, sql):
    """Until the query is recorded as cancelled, and its work has stopped."""
    logged = "SELECT outcome FROM system.queries WHERE sql = $1"
    assert eventually(lambda: server.rows(logged, params=[sql])) == [["cancelled"]]
    eventually(lambda: cores_used(server, 0.6) < 0.05, lambda: "the server is still busy")


def assert_no_file_is_reached(project, run, error):
    project.write("private.csv", "n\nclassified\n")
    private, written = project.folder / "private.csv", project.folder / "written.csv"
    for sql in [
        "SELECT * FROM 'private.csv'",
        f"SELECT * FROM '{private}'",
        f'SELECT * FROM "file://{private}"',
        f"SELECT (SELECT max(n) FROM '{private}')",
        f"SELECT * FROM pg_catalog.pg_class, '{private}'",
        f"DESCRIBE '{private}'",
        f"EXPLAIN ANALYZE SELECT * FROM '{private}'",
        f"DECLARE c CURSOR WITH HOLD FOR SELECT * FROM '{private}'; FETCH ALL FROM c",
        f"SELECT * FROM read_csv('{private}')",
        f"SELECT pg_catalog.pg_read_file('{private}')",
        f"CREATE EXTERNAL TABLE private STORED AS CSV LOCATION '{private}'",
        f"COPY typed FROM '{private}'",
        f"COPY (SELECT 1 AS n) TO '{written}'",
        f"EXPLAIN ANALYZE COPY (SELECT 1 AS n) TO '{written}'",
        f"SELECT 1; COPY (SELECT 1 AS n) TO '{written}'",
    ]:
        with pytest.raises(error) as refusal:
            run(sql)
        assert "classified" not in str(refusal.value), sql
    assert not written.exists()
