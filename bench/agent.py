"""Runs `penstock-agent`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench import background, duck
from bench.check import Digest
from bench.example import Example, Table
from bench.harness import Bench
from bench.server import Server


@dataclass(frozen=True)
class Agent:
    pid: int
    server: Server
    table: str

    def await_lines(self, count: int) -> None:
        self.server.await_events(self.table, count)


def beside(program: Path) -> Path:
    return program.with_name("penstock-agent")


@contextmanager
def following(bench: Bench, example: Example, table: Table) -> Iterator[Agent]:
    """Ships the table's file or glob to a new server, which must end with each line once."""
    state, log = bench.emptied("agent"), bench.scratch / "agent.log"
    with bench.serve(example.only(table.name)) as server:
        options = [f"--to=http://{server.address}", f"--table={table.name}", f"--state={state}"]
        with background.running(log, beside(bench.penstock.program), *options, table.file) as pid:
            yield Agent(pid, server, table.name)
    with bench.duckdb() as db:
        Digest.of(db, duck.scan(table)).check(db, server.project, table.name)
