"""What every case is given: the program, its folders, and how much to measure."""

import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from bench import data, duck
from bench.example import Example
from bench.penstock import Penstock, Usage
from bench.report import Result, medians
from bench.server import Server, serve


@dataclass(frozen=True)
class Bench:
    penstock: Penstock
    work: Path
    scratch: Path
    rows: int
    runs: int
    # Multiplies the sizes that are not `rows`: seconds, open rows, commits, piped bytes and views.
    scale: float

    def example(self, name: str, rows: int | None = None, days: int = 1) -> Example:
        return data.generate(self.penstock, self.work, name, rows or self.rows, days)

    def emptied(self, name: str) -> Path:
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        # Or one engine's fsync would wait for the writes that another left behind.
        os.sync()
        return self.scratch / name

    def first_run(self, example: Example) -> tuple[Example, Usage]:
        project = example.write(self.emptied("penstock"))
        os.sync()
        return project, self.penstock.measure(project.folder, "run")

    def serve(self, example: Example, settings: str = "") -> AbstractContextManager[Server]:
        """A server on the example's definitions, with an empty lake and no data files."""
        project = self.emptied("penstock")
        example.write_definitions(project, settings)
        return serve(self.penstock, project)

    def loaded(self, example: Example) -> Example:
        """A project with the example's tables loaded and no views, to make copies of."""
        project = example.tables_only().write(self.emptied("loaded"))
        self.penstock.output(project.folder, "run")
        return project

    def copy(self, project: Example, name: str = "penstock") -> Example:
        """With its lake. Files that nothing rewrites are hard links, which share cached pages."""

        def link_or_copy(source: str, target: str) -> None:
            is_fixed = Path(source).parent.name == "data" or source.endswith(".parquet")
            (os.link if is_fixed else shutil.copy2)(source, target)

        folder = shutil.copytree(project.folder, self.emptied(name), copy_function=link_or_copy)
        # Linking changes a file's stamp, and no timed run should pay for reading it again.
        self.penstock.output(folder, "run")
        os.sync()
        return replace(project, folder=folder)

    def duckdb(self) -> duck.Connection:
        db = duck.connect()
        db.execute(f"SET temp_directory = {duck.quote(self.scratch / 'spill')}")
        return db


def repeated(run: Callable[[Bench], list[Result]]) -> Callable[[Bench], list[Result]]:
    return lambda bench: medians([run(bench) for _ in range(bench.runs)])
