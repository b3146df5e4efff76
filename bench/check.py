"""Checks that the engines gave the same answers. DuckDB's are the reference."""

from pathlib import Path

from deltalake import DeltaTable

from bench import clickhouse
from bench.duck import Connection
from bench.example import Example


class Disagreement(Exception):
    pass


def penstock_rows(db: Connection, project: Example) -> None:
    """Every table and view in the project's lake holds exactly the rows of its namesake."""
    for name in [*project.tables, *project.views]:
        files = DeltaTable(project.folder / "lake" / "public" / name).file_uris()
        if not files:
            raise Disagreement(f"{name} is empty in Penstock")
        db.read_parquet(files).create_view("penstock")
        theirs = db.table(name)
        columns = ", ".join(
            f'"{column}"::{"TEXT" if str(kind) == "JSON" else kind}'
            for column, kind in zip(theirs.columns, theirs.types, strict=True)
        )
        for left, right in [("penstock", name), (name, "penstock")]:
            query = f"SELECT {columns} FROM {left} EXCEPT ALL SELECT {columns} FROM {right}"
            if rows := db.execute(f"FROM ({query}) LIMIT 3").fetchall():
                engine = "Penstock" if left == "penstock" else "DuckDB"
                raise Disagreement(f"{name} has rows only in {engine}, such as {rows}")


def clickhouse_totals(db: Connection, folder: Path, example: Example) -> None:
    """Every table and view has the same row count, and the same sum in each integer column."""
    queries = []
    for name in [*example.tables, *example.views]:
        relation = db.table(name)
        columns = zip(relation.columns, relation.types, strict=True)
        # In a view, a double is a sum of integers: DuckDB has no wider type for it in Parquet.
        sums = [
            f"sum({column})"
            for column, kind in columns
            if str(kind) == "BIGINT" or (name in example.views and str(kind) == "DOUBLE")
        ]
        queries.append(f"SELECT {', '.join(['count(*)', *sums])} FROM {name}")
    for query, found in zip(queries, clickhouse.first_rows(folder, queries), strict=True):
        expected = [int(value or 0) for value in db.execute(query).fetchall()[0]]
        if found != expected:
            raise Disagreement(f"{query} is {found} in ClickHouse and {expected} in DuckDB")
