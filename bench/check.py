"""Checks that the engines gave the same answers. DuckDB's are the reference."""

from dataclasses import dataclass
from pathlib import Path

from deltalake import DeltaTable
from duckdb import DuckDBPyRelation

from bench import clickhouse
from bench.duck import Connection
from bench.example import Example


class Disagreement(Exception):
    pass


def equal(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise Disagreement(f"{what} is {found}, and should be {expected}")


def stored(project: Path, name: str) -> DeltaTable:
    return DeltaTable(project / "lake" / "public" / name)


def stored_files(project: Path, name: str) -> list[str]:
    if files := stored(project, name).file_uris():
        return files
    raise Disagreement(f"{name} is empty in Penstock")


def attach(db: Connection, project: Path, *names: str) -> None:
    """Shows DuckDB the Parquet files of these relations, under their names."""
    for name in names:
        db.read_parquet(stored_files(project, name)).create_view(name)


@dataclass(frozen=True)
class Digest:
    """A query's rows in any order, for those that are too many to compare after every run."""

    # Each cast to the query's own type.
    columns: str
    rows: int
    hashes: int

    @classmethod
    def of(cls, db: Connection, query: str) -> "Digest":
        relation = db.sql(query)
        types = zip(relation.columns, relation.types, strict=True)
        return cls._over(relation, ", ".join(f'"{name}"::{kind}' for name, kind in types))

    @classmethod
    def _over(cls, relation: DuckDBPyRelation, columns: str) -> "Digest":
        return cls(columns, *relation.aggregate(f"count(*), sum(hash({columns}))").fetchall()[0])

    def times(self, copies: int) -> "Digest":
        return Digest(self.columns, self.rows * copies, self.hashes * copies)

    def check(self, db: Connection, project: Path, name: str) -> None:
        self.check_files(db, stored_files(project, name), name)

    def check_files(self, db: Connection, files: list[str], name: str) -> None:
        found = self._over(db.read_parquet(files), self.columns)
        equal(f"the count of {name}", found.rows, self.rows)
        equal(f"the sum of the hashes of {name}'s rows", found.hashes, self.hashes)


def same_groups(db: Connection, left: str, right: str, keys: list[str]) -> None:
    """Two rollups without NULLs agree, but for the order in which doubles were added up."""
    equal(f"the shape of {left}", db.table(left).shape, db.table(right).shape)
    close = " AND ".join(
        f"abs(l.{column} - r.{column}) <= 1e-10 * abs(r.{column})"
        for column in db.table(right).columns
        if column not in keys
    )
    pairs = f"{left} l FULL JOIN {right} r USING ({', '.join(keys)})"
    if rows := db.execute(f"FROM {pairs} WHERE ({close}) IS NOT TRUE LIMIT 3").fetchall():
        raise Disagreement(f"{left} and {right} differ in groups such as {rows}")


def penstock_rows(db: Connection, project: Example) -> None:
    """Every table and view in the project's lake holds exactly the rows of its namesake."""
    for name in [*project.tables, *project.views]:
        db.read_parquet(stored_files(project.folder, name)).create_view("penstock")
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
