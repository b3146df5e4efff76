"""Outside readers of a Delta table. Each is handed the filter, so that it may skip files by it."""

import operator
from collections import Counter
from datetime import date, datetime
from decimal import Decimal
from typing import NamedTuple

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable, QueryBuilder

COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Filter(NamedTuple):
    column: str
    test: str
    value: object = None

    def __str__(self):
        if self.test not in COMPARISONS:
            return f"{self.column} {self.test}"
        if isinstance(self.value, Decimal):
            # The SQL of `deltalake` reads a bare number with a fraction as a double.
            return f"{self.column} {self.test} CAST('{self.value}' AS DECIMAL(38, 18))"
        quoted = isinstance(self.value, str | date)
        text = self.value.isoformat() if isinstance(self.value, datetime) else str(self.value)
        return f"{self.column} {self.test} " + (f"'{text}'" if quoted else text)

    def keeps(self, row):
        found = row[self.column]
        if self.test in COMPARISONS:
            return found is not None and COMPARISONS[self.test](found, self.value)
        return (found is None) == (self.test == "IS NULL")

    def on(self, column):
        """The filter as a pyarrow or polars expression."""
        if self.test in COMPARISONS:
            return COMPARISONS[self.test](column, self.value)
        return column.is_null() if self.test == "IS NULL" else ~column.is_null()


def by_pyarrow(path, where=None):
    return DeltaTable(path).to_pyarrow_table(
        filters=where.on(pc.field(where.column)) if where else None
    )


def by_kernel(path, where=None):
    query = QueryBuilder().register("t", DeltaTable(path))
    return pa.table(query.execute(f"SELECT * FROM t WHERE {where or 'true'}").read_all())


def by_polars(path, where=None):
    frame = pl.scan_delta(str(path))
    return (frame.filter(where.on(pl.col(where.column))) if where else frame).collect().to_arrow()


def by_duckdb(path, where=None):
    table = DeltaTable(path)
    if not table.file_uris():
        return pa.schema(table.schema().to_arrow()).empty_table()
    with duckdb.connect() as db:
        db.execute("SET TimeZone = 'UTC'")
        return db.read_parquet(table.file_uris()).filter(str(where or "true")).to_arrow_table()


READERS = {"pyarrow": by_pyarrow, "kernel": by_kernel, "polars": by_polars, "duckdb": by_duckdb}


def assert_same_rows(found, expected, what=""):
    """Compares the columns that `expected` has, in any row order."""
    found = found.select(expected.column_names).cast(_nullable(expected.schema))
    ours, theirs = _bag(found), _bag(expected)
    extra, missing = list((ours - theirs).elements()), list((theirs - ours).elements())
    assert (extra[:3], missing[:3]) == ([], []), f"{what}: {len(extra)} extra, {len(missing)} lost"


def assert_read_by_all(project, name, rows, where=None):
    """Penstock and each outside reader find those of `rows` that pass the filter."""
    expected = pa.Table.from_pylist(rows).filter([not where or where.keeps(row) for row in rows])
    assert_same_rows(project.sql(f"SELECT * FROM {name} WHERE {where or 'true'}"), expected, name)
    for reader, read in READERS.items():
        assert_same_rows(read(project.table(name), where), expected, f"{name} by {reader}")


def _nullable(schema):
    return pa.schema([field.with_nullable(True) for field in schema])


def _bag(table):
    return Counter(zip(*(exact(column) for column in table.columns), strict=True))


def exact(column):
    """Hashable values under which NaN equals itself and -0.0 differs from 0.0."""
    if pa.types.is_timestamp(column.type):
        return column.cast(pa.timestamp("us", "UTC")).cast(pa.int64()).to_pylist()
    if pa.types.is_floating(column.type) or pa.types.is_nested(column.type):
        return [repr(value) for value in column.to_pylist()]
    return column.to_pylist()
