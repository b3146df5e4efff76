"""Parquet files from other writers load with their values intact."""

import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers import assert_same_rows, by_pyarrow

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
INSTANT = pa.timestamp("us", "UTC")
TIMES = [NOON, NOON + timedelta(milliseconds=1), NOON + timedelta(hours=5)]
POINT = pa.struct([("x", pa.int64()), ("tags", pa.list_(pa.string()))])

# The type to declare, the type in the file, and the values.
COLUMNS = {
    "ts": ("TIMESTAMP", INSTANT, TIMES),
    "nanos": ("TIMESTAMP", pa.timestamp("ns", "UTC"), [NOON.replace(microsecond=9), None, NOON]),
    "millis": ("TIMESTAMP", pa.timestamp("ms", "Asia/Tokyo"), TIMES),
    "zoneless": ("TIMESTAMP", pa.timestamp("us"), TIMES),
    "day": ("DATE", pa.date32(), [date(1969, 12, 31), None, date(2026, 3, 1)]),
    "country": ("TEXT", pa.dictionary(pa.int8(), pa.string()), ["日本", None, ""]),
    "u8": ("SMALLINT", pa.uint8(), [0, 255, None]),
    "u32": ("BIGINT", pa.uint32(), [0, 2**32 - 1, None]),
    "u64": ("DECIMAL(20, 0)", pa.uint64(), [0, 2**64 - 1, None]),
    "large": ("BIGINT", pa.int64(), [-(2**63), 2**53 + 1, None]),
    "price": ("DECIMAL(12, 2)", pa.decimal128(9, 2), [Decimal("-0.01"), Decimal("19.99"), None]),
    "ratio": ("DOUBLE", pa.float64(), [float("nan"), -0.0, float("inf")]),
    "flag": ("BOOLEAN", pa.bool_(), [True, None, False]),
    "point": (
        "STRUCT<x BIGINT, tags ARRAY<TEXT>>",
        POINT,
        [{"x": 1, "tags": ["a", None]}, None, {"x": None, "tags": []}],
    ),
    "counts": ("ARRAY<BIGINT>", pa.list_(pa.int32()), [[1, None], [], None]),
}
WRITTEN = pa.table({name: pa.array(values, kind) for name, (_, kind, values) in COLUMNS.items()})
EXPECTED = pa.table(
    {
        name: pa.array(values, {"TIMESTAMP": INSTANT, "TEXT": pa.string()}.get(declared, kind))
        for name, (declared, kind, values) in COLUMNS.items()
    }
)


@pytest.fixture(params=["pyarrow-snappy", "pyarrow-zstd", "duckdb-snappy", "duckdb-zstd"])
def with_file(project, request):
    writer, compression = request.param.split("-")
    path = str(project.folder / "events.parquet")
    if writer == "pyarrow":
        pq.write_table(WRITTEN, path, compression=compression, row_group_size=2)
    else:
        duckdb.connect().from_arrow(WRITTEN).write_parquet(path, compression=compression)
    return project


def test_init_then_run(with_file):
    with_file.penstock("init", "events.parquet")
    with_file.penstock("run")
    assert_same_rows(by_pyarrow(with_file.table("events")), EXPECTED)
    hourly = with_file.jsonl(
        "SELECT sum(events) AS n FROM events_hourly GROUP BY hour ORDER BY hour"
    )
    assert hourly == [{"n": 2}, {"n": 1}]


def test_a_declared_table(with_file):
    columns = ", ".join(f"{name} {declared}" for name, (declared, *_) in COLUMNS.items())
    with_file.define(f"CREATE TABLE events ({columns}) WITH (time = 'ts', files = '*.parquet');")
    with_file.penstock("run")
    assert_same_rows(by_pyarrow(with_file.table("events")), EXPECTED)


def test_a_query_on_the_file(with_file):
    assert_same_rows(with_file.sql("SELECT * FROM 'events.parquet'"), EXPECTED)
    found = with_file.jsonl("SELECT u32, large FROM 'events.parquet' WHERE price > 0")
    assert found == [{"u32": 2**32 - 1, "large": 2**53 + 1}]


def load(project, declared, columns, zone="UTC", **options):
    project.define(f"CREATE TABLE t ({declared});")
    project.set_timezone(zone)
    pq.write_table(pa.table(columns), project.folder / "t.parquet", **options)
    project.penstock("load", "t", "t.parquet")
    return by_pyarrow(project.table("t"))


def test_undeclared_columns_go_to_extra(project):
    extra = {"note": "é", "big": 2**53 + 1, "point": {"x": [1, 2]}}
    found = load(project, "id BIGINT", {"ID": [1]} | {name: [it] for name, it in extra.items()})
    assert found["id"].to_pylist() == [1]
    assert json.loads(found["_extra"][0].as_py()) == extra


def test_only_zoneless_times_are_in_the_projects_zone(project):
    columns = {
        "wall": pa.array([NOON], pa.timestamp("ms")),
        "instant": pa.array([NOON], pa.timestamp("ns", "UTC")),
    }
    found = load(project, "wall TIMESTAMP, instant TIMESTAMP", columns, "America/New_York")
    assert found["wall"].to_pylist() == [NOON + timedelta(hours=5)]
    assert found["instant"].to_pylist() == [NOON]


@pytest.mark.parametrize(
    ("declared", "kind", "good", "bad"),
    [
        ("BIGINT", pa.float64(), 42, 2.6),
        ("BIGINT", pa.float64(), 42, float("nan")),
        ("BIGINT", pa.uint64(), 2**63 - 1, 2**63),
        ("INT", pa.int64(), -(2**31), 2**31),
        ("DECIMAL(4, 2)", pa.decimal128(9, 2), Decimal("99.99"), Decimal("100.00")),
    ],
    ids=str,
)
def test_a_value_that_does_not_fit_is_rejected_with_its_row(project, declared, kind, good, bad):
    # Far enough in to be past the first row group and the first batch.
    values = [good] * 9000 + [bad, good]
    columns = {"id": range(1, 9003), "amount": pa.array(values, kind)}
    found = load(project, f"id BIGINT, amount {declared}", columns, row_group_size=5000)
    assert sorted(found["id"].to_pylist()) == [*range(1, 9001), 9002]
    assert set(found["amount"].to_pylist()) == {good}
    (rejected,) = project.jsonl("SELECT * FROM t_rejected")
    assert rejected["line"] == json.loads(rejected["raw"])["id"] == 9001
    assert "amount" in rejected["reason"]
