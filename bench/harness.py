"""What every case is given: the program, its folders, and how much to measure."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from bench import data, duck
from bench.example import Example
from bench.penstock import Penstock, Usage


@dataclass(frozen=True)
class Bench:
    penstock: Penstock
    work: Path
    scratch: Path
    rows: int
    runs: int
    # Multiplies the seconds, open rows and commits of the server's cases.
    scale: float

    def example(self, name: str, rows: int | None = None) -> Example:
        return data.generate(self.penstock, self.work, name, rows or self.rows)

    def emptied(self, name: str) -> Path:
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        # Or one engine's fsync would wait for the writes that another left behind.
        os.sync()
        return self.scratch / name

    def first_run(self, example: Example) -> tuple[Example, Usage]:
        project = example.write(self.emptied("penstock"))
        os.sync()
        return project, self.penstock.measure(project.folder, "run")

    def duckdb(self) -> duck.Connection:
        db = duck.connect()
        db.execute(f"SET temp_directory = {duck.quote(self.scratch / 'spill')}")
        return db
