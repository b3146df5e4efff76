"""Script steps with real programs: every type comes back as it went, as JSON lines and as Arrow."""

import math
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import json_lines
from readers import READERS, assert_read_by_all, assert_same_rows

INSTANT = datetime(2026, 10, 25, 0, 30, 0, 123456, tzinfo=UTC)
TIMESTAMP = pa.timestamp("us", "UTC")
# By name: the SQL type, the Arrow type and the values.
COLUMNS = {
    "booleans": ("BOOLEAN", pa.bool_(), [True, False]),
    "tiny": ("TINYINT", pa.int8(), [-128, 127]),
    "small": ("SMALLINT", pa.int16(), [-(2**15), 2**15 - 1]),
    "ints": ("INT", pa.int32(), [-(2**31), 2**31 - 1]),
    "big": ("BIGINT", pa.int64(), [-(2**63), 2**63 - 1]),
    "reals": ("REAL", pa.float32(), [0.1, -0.0, 3e38, 1e-45]),
    "doubles": ("DOUBLE", pa.float64(), [0.1, -0.0, 5e-324, 1.7976931348623157e308]),
    "not_finite": ("DOUBLE", pa.float64(), [math.nan, math.inf, -math.inf]),
    "decimals": ("DECIMAL(38, 10)", pa.decimal128(38, 10), [Decimal(f"{'9' * 28}.{'9' * 10}")]),
    "texts": ("TEXT", pa.string(), ["", 'a "b"\\\n\t\0', "\U0001f600 é\u2028", "null", "007"]),
    "bytes": ("BINARY", pa.binary(), [b"", b"abc", b"\xff\x00\n"]),
    "documents": ("JSON", pa.string(), ['{"a":[1,null]}', '"text"', "7"]),
    "dates": ("DATE", pa.date32(), [date.min, date(1969, 12, 31), date.max]),
    "instants": (
        "TIMESTAMP",
        TIMESTAMP,
        [INSTANT, INSTANT.replace(hour=1), datetime(1880, 1, 1, tzinfo=UTC)],
    ),
    "arrays": ("ARRAY<BIGINT>", pa.list_(pa.int64()), [[], [1, None]]),
    "structs": (
        "STRUCT<seen TIMESTAMP, tags ARRAY<TEXT>>",
        pa.struct({"seen": TIMESTAMP, "tags": pa.list_(pa.string())}),
        [{"seen": INSTANT, "tags": ["a", None]}, {"seen": None, "tags": None}],
    ),
}
ROWS = 6
TYPED = pa.table(
    {"id": range(ROWS)}
    | {
        name: pa.array(values + [None] * (ROWS - len(values)), kind)
        for name, (_, kind, values) in COLUMNS.items()
    }
)
CARRIED = {"json": [name for name in COLUMNS if name != "bytes"], "arrow": list(COLUMNS)}
CAT = "CREATE MATERIALIZED VIEW v WITH (command = 'cat') AS"
SCORE = """
import os
import sys

import pyarrow as pa

with pa.ipc.open_stream(sys.stdin.buffer) as batches:
    schema = batches.schema.append(pa.field("score", pa.int64()))
    schema = schema.append(pa.field("step", pa.string()))
    with pa.ipc.new_stream(sys.stdout.buffer, schema) as output:
        for batch in batches:
            scores = [n * FACTOR for n in batch["n"].to_pylist()]
            step = [os.environ["PENSTOCK_VIEW"]] * len(batch)
            output.write(pa.record_batch([*batch.columns, scores, step], schema=schema))
"""


def declared(names):
    return ", ".join(["id BIGINT", *(f"{name} {COLUMNS[name][0]}" for name in names)])


@pytest.fixture(scope="module")
def piped(new_project):
    project = new_project()
    sql = f"CREATE TABLE t ({declared(COLUMNS)}) WITH (files = 'a.parquet');"
    for form, names in CARRIED.items():
        for kind, columns in [("inferred", ""), ("declared", f", columns = '{declared(names)}'")]:
            sql += f"""
            CREATE MATERIALIZED VIEW {form}_{kind}
            WITH (command = 'cat', format = '{form}'{columns})
            AS SELECT id, {", ".join(names)} FROM t;"""
    # Its clocks go back between the first two instants, and were not whole minutes off in 1880.
    project.define(sql, timezone="Europe/Berlin")
    pq.write_table(TYPED, project.folder / "a.parquet")
    project.penstock("run")
    assert_same_rows(READERS["pyarrow"](project.table("t")), TYPED)
    return project


@pytest.mark.parametrize("kind", ["inferred", "declared"])
@pytest.mark.parametrize(
    ("form", "column"), [(form, name) for form, names in CARRIED.items() for name in names]
)
def test_cat_changes_no_value(piped, form, column, kind):
    found = READERS["pyarrow"](piped.table(f"{form}_{kind}"))
    assert_same_rows(found, TYPED.select(["id", column]))


def test_json_refuses_bytes(project):
    project.define(f"{CAT} SELECT CAST('a' AS BYTEA) AS x;")
    refused = project.attempt("plan")
    assert refused.returncode == 1
    assert b"format = 'arrow'" in refused.stderr


def test_the_largest_real_comes_back(project):
    largest = (2 - 2**-23) * 2**127
    project.define(f"{CAT} SELECT CAST({largest} AS REAL) AS x;")
    project.penstock("run")
    assert_read_by_all(project, "v", [{"x": largest}])


def test_a_pyarrow_step(project):
    project.define(f"""
        CREATE TABLE t (ts TIMESTAMP, n BIGINT) WITH (time = 'ts', files = 'a.jsonl');
        CREATE MATERIALIZED VIEW scored WITH (
            command = '"{sys.executable}" score.py', depends = 'score.py', format = 'arrow',
            columns = 'ts TIMESTAMP, n BIGINT, score BIGINT, step TEXT'
        ) AS SELECT * FROM t;""")
    # More than a batch, and more than a pipe holds.
    events = [{"ts": datetime(2026, 3, 1, n % 3, tzinfo=UTC), "n": n} for n in range(10_000)]
    project.write("a.jsonl", json_lines(events))
    for factor in (2, 3):
        project.write("score.py", SCORE.replace("FACTOR", str(factor)))
        project.penstock("run")
        rows = [it | {"score": it["n"] * factor, "step": "scored"} for it in events]
        assert_same_rows(READERS["kernel"](project.table("scored")), pa.Table.from_pylist(rows))

    project.write("score.py", SCORE.replace("FACTOR", "4 // (n - 9000)"))
    failed = project.attempt("run")
    assert failed.returncode == 1
    assert b"ZeroDivisionError" in failed.stderr
    assert "Traceback" in (project.folder / ".penstock/failed/scored/stderr").read_text()
    assert_read_by_all(project, "scored", rows)
