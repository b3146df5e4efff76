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
            if found := re.fullmatch(r"(?s)CREATE MATERIALIZED VIEW (\w+) AS\s+(.*)", statement):
                views[found[1]] = found[2]
            elif statement:
                table = _table(folder, statement)
                tables[table.name] = table
        return cls(folder, tables, views)

    def tables_only(self) -> "Example":
        return Example(self.folder, self.tables, {})

    def waiting(self, table: str, seconds: int) -> "Example":
        """With this `wait` on one table."""
        return self.edited(table, ") WITH (", f") WITH (wait = '{seconds} seconds', ")

    def edited(self, table: str, old: str, new: str) -> "Example":
        """With this text replaced in one table's statement."""
        before = self.tables[table]
        if old not in before.statement:
            raise ValueError(f"the statement of {table} has no `{old}`")
        after = replace(before, statement=before.statement.replace(old, new))
        return replace(self, tables=self.tables | {table: after})

    def only(self, table: str) -> "Example":
        return Example(self.folder, {table: self.tables[table]}, {})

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
        self.write_sql(folder)

    def write_sql(self, folder: Path, *further: str) -> None:
        """Replaces the definitions in a copy by these, and any further statements."""
        statements = [table.statement for table in self.tables.values()]
        statements += [view(name, query) for name, query in self.views.items()]
        (folder / "project.sql").write_text("".join(f"{it};\n" for it in [*statements, *further]))


def view(name: str, query: str, options: str = "") -> str:
    return f"CREATE MATERIALIZED VIEW {name} {f'WITH ({options}) ' if options else ''}AS\n{query}"


def _table(folder: Path, statement: str) -> Table:
    parts = re.match(r"(?s)CREATE TABLE (\w+) \(\n(.*?)\n\) WITH.*files = '(.*?)'", statement)
    if not parts:
        raise ValueError(f"cannot read this statement: {statement}")
    name, body, pattern = parts.groups()
    column = r"(?m)^\s*(\w+)\s+(.+?)(?: (?:NOT NULL|PRIMARY KEY|CHECK|COMMENT).*)?,?$"
    (file,) = folder.glob(pattern)
    return Table(name, dict(re.findall(column, body)), file, statement)
