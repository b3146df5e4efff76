"""What is measured of the agent. Each function is one run, on new servers and lakes."""

import json
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from statistics import median, quantiles

from bench import agent, data, meters, rsyslog
from bench.agent import Agent
from bench.example import Table
from bench.harness import Bench, repeated
from bench.report import Result
from bench.rsyslog import Rsyslog
from bench.server import wait_for

LOGS = {"JSON": ("adtech", "auctions"), "nginx": ("cdn", "access")}
LIVE_RATE = 10_000
MANY_FILES = 1000
MEAN_GAP_SECONDS = 0.04
MEMORY_LIMIT = {"limit": 30.0}
BINARY_LIMIT = {"limit": 10.0}
LATENCY_LIMIT = {"limit": 250.0}


def whole_file(bench: Bench) -> list[Result]:
    results, lines = [], bench.rows
    for kind, (name, table_name) in LOGS.items():
        example = bench.example(name).only(table_name)
        table = example.tables[table_name]
        data.warm(example)
        with agent.following(bench, example, table) as ours:
            start = time.perf_counter()
            ours.await_lines(lines)
            seconds = time.perf_counter() - start
            cpu, peak = meters.cpu_seconds(ours.pid), meters.peak_megabytes(ours.pid)
        with rsyslog.following(bench.emptied("rsyslog"), table.file) as theirs:
            theirs.await_lines(lines)
            peer = {"rsyslog": lines / meters.cpu_seconds(theirs.pid)}
        case = f"agent, whole {kind} file"
        results += [
            Result(f"{case}: lines for its CPU", lines / cpu, peer, "/CPU-s"),
            Result(f"{case}: lines", lines / seconds, unit="/s"),
            Result(f"{case}: peak memory", peak, MEMORY_LIMIT, "MB"),
        ]
    size = agent.beside(bench.penstock.program).stat().st_size / 1e6
    return [*results, Result("agent: binary", size, BINARY_LIMIT, "MB")]


def growing_file(bench: Bench) -> list[Result]:
    results = []
    for kind, (name, table_name) in LOGS.items():
        example = bench.example(name)
        table = example.tables[table_name]
        lines = list(islice(data.endless_lines(table), round(10 * bench.scale * LIVE_RATE)))
        growing = data.first_lines(table, 1, bench.scratch)
        with agent.following(bench, example, growing) as ours:
            rate = _lines_per_cpu_second(ours, growing.file, lines[1:])
        growing = data.first_lines(table, 1, bench.scratch)
        with rsyslog.following(bench.emptied("rsyslog"), growing.file) as theirs:
            peer = {"rsyslog": _lines_per_cpu_second(theirs, growing.file, lines[1:])}
        case = f"agent, {kind} written at {LIVE_RATE:,} lines a second: lines for its CPU"
        results.append(Result(case, rate, peer, "/CPU-s"))
    return results


def _lines_per_cpu_second(shipper: Agent | Rsyslog, file: Path, lines: list[bytes]) -> float:
    """Appends each line with a write of its own, once the file's first line shows a start."""
    shipper.await_lines(1)
    before, start = meters.cpu_seconds(shipper.pid), time.perf_counter()
    with file.open("ab", buffering=0) as log:
        for number, line in enumerate(lines):
            if (early := start + number / LIVE_RATE - time.perf_counter()) > 0:
                time.sleep(early)
            log.write(line)
    shipper.await_lines(1 + len(lines))
    return len(lines) / (meters.cpu_seconds(shipper.pid) - before)


def idle(bench: Bench) -> list[Result]:
    adtech, seconds = bench.example("adtech"), 30 * bench.scale
    auctions = adtech.tables["auctions"]
    logs, _ = _one_line_files(bench, auctions, data.endless_lines(auctions), MANY_FILES)
    with agent.following(bench, adtech, logs) as ours:
        ours.await_lines(MANY_FILES)
        # It saves its state a second after it has sent.
        time.sleep(2)
        before = meters.cpu_seconds(ours.pid)
        time.sleep(seconds)
        share = (meters.cpu_seconds(ours.pid) - before) / seconds
        memory = meters.megabytes(ours.pid)
    case = f"agent idle on {MANY_FILES:,} files"
    return [
        Result(f"{case}: share of a core", share * 100, unit="%"),
        Result(f"{case}: memory", memory, MEMORY_LIMIT, "MB"),
    ]


def latency(bench: Bench) -> list[Result]:
    adtech, count = bench.example("adtech"), max(round(500 * bench.scale), 10)
    auctions, results = adtech.tables["auctions"], []
    for file_count in [1, MANY_FILES]:
        lines = data.endless_lines(auctions)
        logs, files = _one_line_files(bench, auctions, lines, file_count)
        with agent.following(bench, adtech, logs) as ours, ThreadPoolExecutor() as threads:
            ours.await_lines(file_count)
            since = datetime.now(UTC)
            writing = threads.submit(_write_at_random, files, lines, count)
            seen = _first_sightings(ours, since, count)
            delays = [(seen[key] - at) * 1000 for key, at in writing.result().items()]
        case = f"write to query, {file_count:,} file{'s' * (file_count > 1)}"
        p99 = quantiles(delays, n=100, method="inclusive")[-1]
        results += [
            Result(f"{case}: median", median(delays), unit="ms"),
            Result(f"{case}: p99", p99, LATENCY_LIMIT, "ms"),
        ]
    return results


def _write_at_random(files: list[Path], lines: Iterator[bytes], count: int) -> dict[str, float]:
    """Gives when each auction was written. Waits for none, so that a stall counts in full."""
    chance, written = random.Random(0), {}
    for _ in range(count):
        time.sleep(chance.expovariate(1 / MEAN_GAP_SECONDS))
        line = data.happening_now(lines, 1)
        with chance.choice(files).open("ab", buffering=0) as file:
            written[json.loads(line)["auction_id"]] = time.perf_counter()
            file.write(line)
    return written


def _first_sightings(ours: Agent, since: datetime, count: int) -> dict[str, float]:
    """Gives when the first answer came that held each auction."""
    query = f"SELECT auction_id FROM auctions WHERE ts >= TIMESTAMP '{since.isoformat()}'"
    seen: dict[str, float] = {}

    def sees_more_than(known: int) -> bool:
        rows, now = ours.server.rows(query), time.perf_counter()
        for (key,) in rows:
            seen.setdefault(key, now)
        return len(seen) > known

    while len(seen) < count:
        wait_for("a written line", lambda: sees_more_than(len(seen)), 0.002)
    return seen


def _one_line_files(
    bench: Bench, table: Table, lines: Iterator[bytes], count: int
) -> tuple[Table, list[Path]]:
    """The table with a glob for its file, and what that matches."""
    folder = bench.emptied("logs")
    folder.mkdir()
    files = [folder / f"{number}.jsonl" for number in range(count)]
    for file in files:
        file.write_bytes(next(lines))
    return replace(table, file=folder / "*.jsonl"), files


CASES = {
    "agent-file": repeated(whole_file),
    "agent-live": repeated(growing_file),
    "agent-idle": repeated(idle),
    "agent-latency": repeated(latency),
}
