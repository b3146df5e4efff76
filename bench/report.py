"""Prints the results as Markdown."""

import math
import os
import platform
import re
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Literal

PEERS = ["DuckDB", "ClickHouse"]
PACKAGES = {"deltalake MERGE": "deltalake", "Debezium": "pydbzengine"}
FORMATS = {
    "s": "{:.3f} s",
    "ms": "{:,.2f} ms",
    "µs": "{:.2f} µs",
    "MB": "{:.1f} MB",
    "/s": "{:,.0f}/s",
    "/CPU-s": "{:,.0f}/CPU-s",
    "%": "{:.2f}%",
    "": "{:,.0f}",
}


@dataclass(frozen=True)
class Result:
    case: str
    penstock: float
    # By engine, or by a description where Penstock is compared with itself.
    others: dict[str, float] = field(default_factory=dict)
    unit: Literal["s", "ms", "µs", "MB", "/s", "/CPU-s", "%", ""] = "s"

    def cells(self) -> list[str]:
        peers = [self._show(self.others[it]) if it in self.others else "" for it in PEERS]
        own = [f"{self._show(n)} ({it})" for it, n in self.others.items() if it not in PEERS]
        ratio = f"{self._ratio():.3f}" if self.others else ""
        return [self.case, self._show(self.penstock), *peers, ", ".join(own), ratio]

    def _ratio(self) -> float:
        over, under = self.penstock, min(self.others.values())
        if self.unit.startswith("/"):
            over, under = max(self.others.values()), self.penstock
        return over / under if under else math.inf

    def _show(self, value: float) -> str:
        return FORMATS[self.unit].format(value)


def medians(runs: list[list[Result]]) -> list[Result]:
    """Each figure's median, over runs that gave the same rows."""
    return [
        replace(
            same[0],
            penstock=median(it.penstock for it in same),
            others={name: median(it.others[name] for it in same) for name in same[0].others},
        )
        for same in zip(*runs, strict=True)
    ]


def render(results: list[Result], penstock: str, rows: int | None, runs: int, scale: float) -> str:
    """`rows` is None if every case had a size of its own."""
    size = f"{rows:,} rows, the" if rows else "The"
    table = [["Case", "Penstock", *PEERS, "Baseline", "Ratio"], ["---", *["---:"] * 5]]
    table += [result.cells() for result in sorted(results, key=lambda it: it.unit != "s")]
    return "\n".join(
        [
            *(f"| {' | '.join(cells)} |" for cells in table),
            "",
            "Ratio is Penstock's figure over the best other one in its row: lower is better.",
            "For a rate it is the inverse, so that lower is better there too.",
            f"{size} median of {runs} runs, input in the page cache.",
            *([f"The cases that --scale sizes ran at {scale:g} times."] if scale != 1 else []),
            f"{penstock}, DuckDB {version('duckdb')}, ClickHouse {version('chdb-core')} (chdb).",
            *_further_peers(results),
            f"{_processor()}, {os.cpu_count()} cores, {platform.system()}.",
        ]
    )


def _further_peers(results: list[Result]) -> list[str]:
    used = {name for result in results for name in result.others}
    return [f"{name}: {it} {version(it)}." for name, it in PACKAGES.items() if name in used]


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return model[1] if model else platform.machine()
