"""ClickHouse as a peer, through chdb: unsorted MergeTree tables, with fsync."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from chdb.session import Session

from bench.duck import quote
from bench.example import Example

# Not Nullable, which is slower. A NULL becomes zero or '', and totals are still the same.
TYPES = {
    "BIGINT": "Int64",
    "BOOLEAN": "Bool",
    "DOUBLE": "Float64",
    "TEXT": "String",
    "TIMESTAMP": "DateTime64(6, 'UTC')",
}
STORAGE = "ENGINE = MergeTree ORDER BY () SETTINGS fsync_after_insert = 1"
SETTINGS = {
    "date_time_input_format": "'best_effort'",
    "join_use_nulls": 1,
    "max_insert_threads": os.cpu_count(),
    "prefer_column_name_to_alias": 1,
}


def can_load(example: Example) -> bool:
    return all(
        table.file.suffix != ".log" and set(table.columns.values()) <= TYPES.keys()
        for table in example.tables.values()
    )


def build(folder: Path, example: Example) -> float:
    """Returns the seconds spent in statements. The session ends, so no merge outlives it."""
    with closing(Session(str(folder))) as session:
        for name, value in SETTINGS.items():
            session.query(f"SET {name} = {value}")
        start = time.perf_counter()
        for statement in _statements(example):
            session.query(statement)
        return time.perf_counter() - start


def avro_to_parquet(folder: Path, source: Path, target: Path) -> float:
    """Returns the seconds spent in the statement, which does not fsync."""
    with closing(Session(str(folder))) as session:
        start = time.perf_counter()
        session.query(f"""
            INSERT INTO FUNCTION file({quote(target)}, Parquet)
            SELECT * FROM file({quote(source)}, Avro)""")
        return time.perf_counter() - start


def first_rows(folder: Path, queries: list[str]) -> list[list[int]]:
    with closing(Session(str(folder))) as session:
        lines = [str(session.query(query, "JSONCompactEachRow")) for query in queries]
    return [[int(value or 0) for value in json.loads(line)] for line in lines]


def _statements(example: Example) -> Iterator[str]:
    for name, table in example.tables.items():
        columns = ", ".join(f"{column} {TYPES[kind]}" for column, kind in table.columns.items())
        layout = "CSVWithNames" if table.file.suffix == ".csv" else "JSONEachRow"
        source = f"file({quote(table.file)}, {quote(layout)}, {quote(columns)})"
        yield f"CREATE TABLE {name} ({columns}) {STORAGE}"
        yield f"INSERT INTO {name} SELECT * FROM {source}"
    for name, query in example.views.items():
        # After a join ClickHouse would name the column `a.ts`, and later views ask for `ts`.
        named = re.sub(r"\b(\w+\.(\w+)),", r"\1 AS \2,", query)
        yield f"CREATE TABLE {name} {STORAGE} AS {named}"
