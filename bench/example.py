"""Reads the tables and views of a project made by `penstock demo`, so that peers run its SQL."""

import re
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, str]
    file: Path
    statement: str


@dataclass(frozen=True)
class Example:
    folder: Path
    tables: dict[str, Table]
    views: dict[str, str]

    @classmethod
    def read(cls, folder: Path) -> "Example":
        (source,) = folder.glob("*.sql")
        tables, views = {}, {}
        for text in re.sub(r"(?m)^--.*", "", source.read_text()).split(";"):
            statement = text.strip()
            if view := re.fullmatch(r"(?s)CREATE MATERIALIZED VIEW (\w+) AS\s+(.*)", statement):
                views[view[1]] = view[2]
            elif statement:
                table = _table(folder, statement)
                tables[table.name] = table
        return cls(folder, tables, views)

    def tables_only(self) -> "Example":
        return Example(self.folder, self.tables, {})

    def waiting(self, table: str, seconds: int) -> "Example":
        """With this `wait` on one table."""
        old = self.tables[table]
        statement = old.statement.replace(") WITH (", f") WITH (wait = '{seconds} seconds', ")
        return replace(self, tables=self.tables | {table: replace(old, statement=statement)})

    def write(self, folder: Path) -> "Example":
        """A copy with an empty lake. Its data files are hard links, which share cached pages."""
        self.write_definitions(folder)
        for table in self.tables.values():
            (folder / "data" / table.file.name).hardlink_to(table.file)
        return Example.read(folder)

    def write_definitions(self, folder: Path, settings: str = "") -> None:
        """A copy with no data files, and these further lines in `penstock.toml`."""
        (folder / "data").mkdir(parents=True)
        original = (self.folder / "penstock.toml").read_text()
        (folder / "penstock.toml").write_text(original + settings)
        statements = [table.statement for table in self.tables.values()]
        statements += [f"CREATE MATERIALIZED VIEW {n} AS\n{q}" for n, q in self.views.items()]
        (folder / "project.sql").write_text("".join(f"{it};\n" for it in statements))


def _table(folder: Path, statement: str) -> Table:
    parts = re.match(r"(?s)CREATE TABLE (\w+) \(\n(.*?)\n\) WITH.*files = '(.*?)'", statement)
    if not parts:
        raise ValueError(f"cannot read this statement: {statement}")
    name, body, pattern = parts.groups()
    column = r"(?m)^\s*(\w+)\s+(.+?)(?: (?:NOT NULL|PRIMARY KEY|CHECK|COMMENT).*)?,?$"
    (file,) = folder.glob(pattern)
    return Table(name, dict(re.findall(column, body)), file, statement)
