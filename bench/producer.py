"""Runs the load generator, which sends a file's lines round and round with the present time."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from bench import check
from bench.example import Table
from bench.penstock import Penstock
from bench.server import Server, ServerError

# By the file's suffix: the text before a line's time, and that time's format.
TIMES = {".jsonl": ('"ts":"', "%Y-%m-%dT%H:%M:%S%.3fZ"), ".log": ("[", "%d/%b/%Y:%H:%M:%S")}


@dataclass(frozen=True)
class Load:
    seconds: float
    connections: int
    # In each request.
    lines: int
    # Lines a second, or as many as are taken.
    rate: int | None = None


@dataclass(frozen=True)
class Tally:
    seconds: float
    accepted: int
    refused: int
    median_seconds: float

    @property
    def rate(self) -> float:
        return self.accepted / self.seconds


def beside(program: Path) -> Path:
    return program.with_name("penstock-producer")


def produce(penstock: Penstock, server: Server, table: Table, load: Load) -> Tally:
    after, time_format = TIMES[table.file.suffix]
    options = vars(load) | {"time-after": after, "time-format": time_format}
    command = [str(beside(penstock.program)), server.address, table.name, str(table.file)]
    command += [f"--{name}={value}" for name, value in options.items() if value is not None]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ServerError(f"{' '.join(command)} failed:\n{done.stderr}")
    tally = json.loads(done.stdout)
    check.equal("the number of accepted events", tally["accepted"], tally["requests"] * load.lines)
    return Tally(tally["seconds"], tally["accepted"], tally["refused"], tally["median_seconds"])
