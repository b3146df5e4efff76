"""Runs the Penstock program."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Penstock:
    program: Path

    def version(self) -> str:
        return _output(self.program, "--version").strip()

    def demo(self, folder: Path, example: str, rows: int, days: int = 1) -> None:
        span = ("--hours", str(24 * days), "--start", "2026-03-01T00:00:00Z")
        what = ("--example", example, "--rows", str(rows))
        _output(self.program, "demo", folder, *what, *span, "--no-run")

    def measure(self, project: Path, *arguments: str) -> Usage:
        """The cost of the whole process, start-up included."""
        launcher = (sys.executable, "-I", "-S", Path(__file__).with_name("launch.py"))
        seconds, peak = _output(*launcher, self.program, "-C", project, *arguments).split()
        return Usage(float(seconds), int(peak))

    def output(self, project: Path, *arguments: str) -> str:
        return _output(self.program, "-C", project, *arguments)

    def row_counts(self, project: Path) -> dict[str, int]:
        status = json.loads(self.output(project, "status", "--format", "json"))
        return {relation["name"]: relation["rows"] for relation in status["relations"]}


def _output(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout
