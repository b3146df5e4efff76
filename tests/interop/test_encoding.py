"""What Penstock's own page encoder writes, outside readers read back bit for bit."""

import csv
import json
import math
import random
import struct
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from project import json_lines
from readers import READERS, assert_same_rows, exact

PAGE_ROWS = 32_768
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def any_finite_double(rng):
    (value,) = struct.unpack("d", rng.randbytes(8))
    return value if math.isfinite(value) else 0.0


def any_integer(rng, bits):
    return rng.getrandbits(bits) - 2 ** (bits - 1)


# By SQL type: the Arrow type, the awkward values, and a source of nearly unique ones.
TYPES = {
    "INT": (pa.int32(), [-(2**31), 2**31 - 1, 0, -1], lambda rng: any_integer(rng, 32)),
    "BIGINT": (pa.int64(), [-(2**63), 2**63 - 1, 0, -1], lambda rng: any_integer(rng, 64)),
    "DOUBLE": (
        pa.float64(),
        [-0.0, 0.0, math.nan, math.inf, -math.inf, 5e-324, 1.7976931348623157e308],
        any_finite_double,
    ),
    "DATE": (
        pa.date32(),
        [date.min, date.max, date(1970, 1, 1), date(1969, 12, 31)],
        lambda rng: date.fromordinal(rng.randint(1, date.max.toordinal())),
    ),
    "TIMESTAMP": (
        pa.timestamp("us", "UTC"),
        [datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC), EPOCH],
        lambda rng: EPOCH + timedelta(microseconds=any_integer(rng, 55)),
    ),
    "TEXT": (
        pa.string(),
        ["", "\U0001f600 é 日本", 'a "b",\nc', " ", "x" * 130, "\\"],
        lambda rng: rng.randbytes(rng.randint(0, 9)).hex() + rng.choice(["", "ß"]),
    ),
}


def shapes(kind, count):
    """Columns that lead an encoder to each of its choices, and to change its mind midway."""
    _, edges, draw = TYPES[kind]
    rng = random.Random(f"{kind} {count}")
    unique = [draw(rng) for _ in range(count)]
    few = [draw(rng) for _ in range(257)]
    turn = min(PAGE_ROWS, count // 2)
    rules = {
        "alternating": lambda n: edges[n % 2],
        "edges": lambda n: rng.choice([*edges, None]),
        "constant": lambda n: edges[1],
        "distinct_values": lambda n: unique[n],
        "edges_among_distinct": lambda n: edges[n % len(edges)] if n % 7 < 2 else unique[n],
        "few": lambda n: rng.choice(few),
        "runs": lambda n: few[n // 11 % 3] if n // 100 % 2 else few[n % 5],
        "few_then_distinct": lambda n: few[n % 3] if n < turn else unique[n],
        "all_null": lambda n: None,
        "mostly_null": lambda n: unique[n] if rng.random() < 0.01 else None,
        "null_page_first": lambda n: None if n < turn else unique[n],
        "null_page_between": lambda n: None if turn <= n < 2 * turn else few[n % 9],
    }
    return {name: [rule(n) for n in range(count)] for name, rule in rules.items()}


def write_csv(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


def assert_read_back(project, expected):
    """Compares each column in the order of `id`."""
    assert project.jsonl("SELECT reason FROM t_rejected LIMIT 3") == []
    tables = {reader: read(project.table("t")) for reader, read in READERS.items()}
    tables["penstock"] = project.sql("SELECT * FROM t")
    for reader, table in tables.items():
        found = table.select(expected.column_names).cast(expected.schema).sort_by("id")
        for name in expected.column_names:
            assert bits(found[name]).equals(bits(expected[name])), (reader, name)


def bits(column):
    array = column.combine_chunks()
    return array.view(pa.int64()) if array.type == pa.float64() else array


def load(project, kind, columns):
    count = len(next(iter(columns.values())))
    declared = ", ".join(f"{name} {kind}" for name in columns)
    project.define(f"CREATE TABLE t (id INT NOT NULL, {declared});")
    arrays = {name: pa.array(values, TYPES[kind][0]) for name, values in columns.items()}
    expected = pa.table({"id": pa.array(range(count), pa.int32()), **arrays})
    if count > PAGE_ROWS:
        # Parquet input spares a debug build the parsing of a million values.
        pq.write_table(expected, project.folder / "t.parquet")
    elif kind == "TEXT":
        project.write("t.jsonl", json_lines(expected.to_pylist()))
    else:
        write_csv(project.folder / "t.csv", {"id": range(count), **columns})
    project.penstock("load", "t", *project.folder.glob("t.*"))
    return expected


@pytest.mark.parametrize("count", [1, 2, 129, 130, 70_000])
@pytest.mark.parametrize("kind", TYPES)
def test_values_come_back(project, kind, count):
    assert_read_back(project, load(project, kind, shapes(kind, count)))


@pytest.mark.parametrize(("kind", "width"), [("INT", 32), ("BIGINT", 64)])
def test_deltas_of_every_bit_width(project, kind, width):
    rng = random.Random(width)

    def climb(step_bits):
        value = 0
        for _ in range(1500):
            value += 1 + rng.getrandbits(step_bits)
            yield value % 2**width - 2 ** (width - 1)

    columns = {f"bits_{n}": list(climb(n)) for n in range(width + 1)}
    assert_read_back(project, load(project, kind, columns))
    assert "DELTA_BINARY_PACKED" in encodings(project)


def test_the_shapes_reach_every_text_encoding(project):
    load(project, "TEXT", shapes("TEXT", 5000))
    assert encodings(project) >= {"RLE_DICTIONARY", "DELTA_LENGTH_BYTE_ARRAY"}


def encodings(project):
    (file,) = DeltaTable(project.table("t")).file_uris()
    chunks = pq.read_metadata(file).row_group(0).to_dict()["columns"]
    return {it for chunk in chunks if chunk["path_in_schema"] != "id" for it in chunk["encodings"]}


POINT = pa.struct([("x", pa.int64()), ("tag", pa.string())])
HUGE = Decimal("9" * 28 + "." + "9" * 10)
OTHER_TYPES = {
    "BOOLEAN": (pa.bool_(), [True, False]),
    "TINYINT": (pa.int8(), [-128, 127, 0]),
    "SMALLINT": (pa.int16(), [-32768, 32767, 0]),
    "REAL": (pa.float32(), [0.1, -0.0, 3.4028234663852886e38, 1e-45]),
    "DECIMAL(5, 2)": (pa.decimal128(5, 2), [Decimal("-999.99"), Decimal("19.99")]),
    "DECIMAL(18, 0)": (pa.decimal128(18, 0), [Decimal(10**18 - 1), Decimal(-1)]),
    "DECIMAL(38, 10)": (pa.decimal128(38, 10), [HUGE, HUGE.copy_negate()]),
    "STRUCT<x BIGINT, tag TEXT>": (POINT, [{"x": -(2**63), "tag": "é"}, {"x": None, "tag": None}]),
    "ARRAY<TEXT>": (pa.list_(pa.string()), [[], [None], ["", "é", None]]),
    "ARRAY<ARRAY<INT>>": (pa.list_(pa.list_(pa.int32())), [[[]], [None, [1, None]], []]),
    "ARRAY<STRUCT<x BIGINT, tag TEXT>>": (pa.list_(POINT), [[], [None, {"x": 1, "tag": None}]]),
}


def test_other_types_come_back(project):
    rng = random.Random(1)
    documents = [{"a": [1, None, {"b": "é"}]}, [], 2**64, "text", True, None]
    rows = [
        {"id": n, "document": rng.choice(documents)}
        | {f"c{at}": rng.choice([*it, None]) for at, (_, it) in enumerate(OTHER_TYPES.values())}
        for n in range(2000)
    ]
    declared = ", ".join(f"c{at} {kind}" for at, kind in enumerate(OTHER_TYPES))
    project.define(f"CREATE TABLE t (id BIGINT, {declared}, document JSON);")
    project.write("t.jsonl", json_lines(rows))
    project.penstock("load", "t", "t.jsonl")

    fields = [(f"c{at}", kind) for at, (kind, _) in enumerate(OTHER_TYPES.values())]
    expected = pa.Table.from_pylist(rows, pa.schema([("id", pa.int64()), *fields]))
    tables = {reader: read(project.table("t")) for reader, read in READERS.items()}
    for reader, found in (tables | {"penstock": project.sql("SELECT * FROM t")}).items():
        assert_same_rows(found, expected, reader)
        texts = dict(zip(exact(found["id"]), exact(found["document"]), strict=True))
        stored = [json.loads(texts[row["id"]] or "null") for row in rows]
        assert stored == [row["document"] for row in rows], reader
