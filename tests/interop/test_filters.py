"""No reader skips a file that holds a match, whichever statistics the file has."""

import math
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
from deltalake import DeltaTable
from project import json_lines
from readers import COMPARISONS, READERS, Filter

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
LONG = "m" * 300
BIG = Decimal("12345678901234567890.123456789012345678")


def after_noon(microseconds):
    return NOON + timedelta(microseconds=microseconds)


# A type, then each file's values, which repeat to fill it. One more file is all NULL.
COLUMNS = {
    "tiny": ("TINYINT", [-128, 0], [1, None], [127]),
    "small": ("SMALLINT", [-32768, 0], [1, None], [32767]),
    "medium": ("INT", [-(2**31), 0], [1, None], [2**31 - 1]),
    "large": ("BIGINT", [-(2**63) + 1, 0], [2**53 + 1, None], [2**63 - 1]),
    "narrow": ("REAL", [-1.5, 0.25], [0.5, None], [1024.0]),
    "wide": ("DOUBLE", [-1e300, 0.1], [0.30000000000000004, None], [1e300]),
    "price": ("DECIMAL(9, 2)", [Decimal("-0.01")], [Decimal("19.99"), None], [Decimal("20.00")]),
    "exact": ("DECIMAL(38, 18)", [BIG.copy_negate()], [BIG, None], [Decimal(1)]),
    "flag": ("BOOLEAN", [False], [True, None], [True, False]),
    "day": ("DATE", [date(1969, 12, 31)], [date(2026, 3, 1), None], [date(9999, 12, 31)]),
    "seen": (
        "TIMESTAMP",
        [datetime(1969, 12, 31, 23, 59, 59, 999_500, tzinfo=UTC)],
        [after_noon(900), None],
        [after_noon(1000)],
    ),
    "word": ("TEXT", ["", "a"], ["b", None], ["é", "\U0001f600"]),
    "essay": ("TEXT", ["a", "b"], [LONG + "a", None], [LONG + "z", "\U0010ffff" * 100]),
    "token": ("TEXT", ["a"], [f"k{n:031}" for n in range(200)], ["z", None]),
}
ROWS_PER_FILE = 200


def rows_of(file):
    for n in range(ROWS_PER_FILE):
        row = {"id": file * ROWS_PER_FILE + n, "ts": NOON + timedelta(days=file)}
        for name, (_, *files) in COLUMNS.items():
            values = [*files, [None]][file]
            row[name] = values[n % len(values)]
        yield row


FILES = [list(rows_of(file)) for file in range(4)]


def filters_on(column):
    yield Filter(column, "IS NULL")
    yield Filter(column, "IS NOT NULL")
    first, second, third = (values[0] for values in COLUMNS[column][1:])
    yield from (Filter(column, test, second) for test in COMPARISONS)
    yield Filter(column, "<=", first)
    yield Filter(column, ">=", third)


def matches(where):
    return [row["id"] for rows in FILES for row in rows if where.keeps(row)]


def ids(table):
    return sorted(table["id"].to_pylist())


@pytest.fixture(scope="module")
def lake(new_project):
    project = new_project()
    columns = ", ".join(f"{name} {kind}" for name, (kind, *_) in COLUMNS.items())
    project.define(f"CREATE TABLE t (id BIGINT, ts TIMESTAMP, {columns}) WITH (time = 'ts');")
    for number, rows in enumerate(FILES):
        project.write(f"{number}.jsonl", json_lines(rows))
        project.penstock("load", "t", f"{number}.jsonl")
    assert len(DeltaTable(project.table("t")).file_uris()) == len(FILES)
    return project


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("column", COLUMNS)
def test_outside_readers(lake, column, reader):
    found = {it: ids(READERS[reader](lake.table("t"), it)) for it in filters_on(column)}
    assert [str(where) for where in found if found[where] != matches(where)] == []


@pytest.mark.parametrize("column", COLUMNS)
def test_penstock(lake, column):
    filters = list(filters_on(column))
    queries = [f"SELECT {n} AS n, id FROM t WHERE {where}" for n, where in enumerate(filters)]
    rows = lake.jsonl(" UNION ALL ".join(queries))
    for n, where in enumerate(filters):
        assert sorted(row["id"] for row in rows if row["n"] == n) == matches(where), str(where)


def test_a_decimal_literal_keeps_all_its_digits(project):
    project.define("CREATE TABLE t (id INT, total DECIMAL(20, 2));")
    project.write("t.csv", "id,total\n1,123456789012345678.91\n2,123456789012345678.92\n")
    project.penstock("load", "t", "t.csv")
    assert project.jsonl("SELECT id FROM t WHERE total = 123456789012345678.91") == [{"id": 1}]


def test_a_time_between_two_milliseconds(project):
    project.define("CREATE TABLE t (id INT, ts TIMESTAMP) WITH (time = 'ts', files = '*.jsonl');")
    project.write("t.jsonl", json_lines([{"id": 1, "ts": after_noon(900)}]))
    project.penstock("run")
    for where in [Filter("ts", ">", after_noon(500)), Filter("ts", "<", after_noon(950))]:
        assert project.jsonl(f"SELECT id FROM t WHERE {where}") == [{"id": 1}]
        for reader, read in READERS.items():
            assert ids(read(project.table("t"), where)) == [1], reader


@pytest.fixture(scope="module")
def floats(new_project):
    project = new_project()
    project.define("CREATE TABLE t (id INT, x DOUBLE);")
    files = ["1,1\n2,2", "3,3\n4,NaN", "5,NaN", "6,inf\n7,-inf", "8,"]
    for number, lines in enumerate(files):
        project.write(f"{number}.csv", f"id,x\n{lines}\n")
        project.penstock("load", "t", f"{number}.csv")
    return project


@pytest.mark.parametrize("reader", [*READERS, "penstock"])
def test_files_with_nan_and_infinity(floats, reader):
    def read(where):
        if reader == "penstock":
            return floats.sql(f"SELECT * FROM t WHERE {where}")
        return READERS[reader](floats.table("t"), where)

    # To pyarrow NaN is unordered. To the others it is the greatest value.
    nans = [4, 5] if reader != "pyarrow" else []
    assert ids(read(Filter("x", "=", 3.0))) == [3]
    assert ids(read(Filter("x", "<", 2.0))) == [1, 7]
    assert ids(read(Filter("x", ">", 100.0))) == [*nans, 6]
    assert ids(read(Filter("x", "IS NULL"))) == [8]
    assert sum(map(math.isnan, read(Filter("x", "IS NOT NULL"))["x"].to_pylist())) == 2


@pytest.fixture(scope="module")
def nested(new_project):
    project = new_project()
    project.define("CREATE TABLE t (id INT, point STRUCT<x INT>, tags ARRAY<TEXT>, doc JSON);")
    rows = [
        {"id": 1, "point": {"x": 1}, "tags": ["a"], "doc": {"a": 1}},
        {"id": 2, "point": {"x": None}, "tags": [None], "doc": {}},
        {"id": 3, "point": {}, "tags": [], "doc": []},
        {"id": 4},
    ]
    for row in rows:
        project.write(f"{row['id']}.jsonl", json_lines([row]))
        project.penstock("load", "t", f"{row['id']}.jsonl")
    return project


@pytest.mark.parametrize("column", ["point", "tags", "doc"])
def test_a_null_inside_a_value_is_not_a_null_value(nested, column):
    for test, expected in {"IS NULL": [4], "IS NOT NULL": [1, 2, 3]}.items():
        where = Filter(column, test)
        found = {reader: ids(read(nested.table("t"), where)) for reader, read in READERS.items()}
        found["penstock"] = ids(nested.sql(f"SELECT id FROM t WHERE {where}"))
        assert found == dict.fromkeys(found, expected)


def test_negative_zero_equals_zero(project):
    project.define("CREATE TABLE t (id INT, x DOUBLE);")
    project.write("t.csv", "id,x\n1,-0.0\n")
    project.penstock("load", "t", "t.csv")
    for test, expected in {"=": [1], ">=": [1], "<": []}.items():
        where = Filter("x", test, 0.0)
        assert ids(project.sql(f"SELECT id FROM t WHERE {where}")) == expected, str(where)
        for reader, read in READERS.items():
            assert ids(read(project.table("t"), where)) == expected, (reader, str(where))
