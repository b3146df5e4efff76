"""Prints the results as Markdown."""

import os
import platform
import re
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Literal

PEERS = ["DuckDB", "ClickHouse"]


@dataclass(frozen=True)
class Result:
    case: str
    penstock: float
    # By engine, or by a description where Penstock is compared with itself.
    others: dict[str, float] = field(default_factory=dict)
    unit: Literal["s", "MB"] = "s"

    def cells(self) -> list[str]:
        peers = [self._show(self.others[it]) if it in self.others else "" for it in PEERS]
        own = [f"{self._show(n)} ({it})" for it, n in self.others.items() if it not in PEERS]
        ratio = f"{self.penstock / min(self.others.values()):.3f}" if self.others else ""
        return [self.case, self._show(self.penstock), *peers, ", ".join(own), ratio]

    def _show(self, value: float) -> str:
        return f"{value:.3f} s" if self.unit == "s" else f"{value:.1f} MB"


def render(results: list[Result], penstock: str, rows: int, runs: int) -> str:
    table = [["Case", "Penstock", *PEERS, "Baseline", "Ratio"], ["---", *["---:"] * 5]]
    table += [result.cells() for result in sorted(results, key=lambda it: it.unit != "s")]
    return "\n".join(
        [
            *(f"| {' | '.join(cells)} |" for cells in table),
            "",
            "Ratio is Penstock's figure over the best other one in its row: lower is better.",
            f"{rows:,} rows, the median of {runs} runs, input in the page cache.",
            f"{penstock}, DuckDB {version('duckdb')}, ClickHouse {version('chdb-core')} (chdb).",
            f"{_processor()}, {os.cpu_count()} cores, {platform.system()}.",
        ]
    )


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return model[1] if model else platform.machine()
