"""What is measured of keyed tables: folding changes into one, and reading through unfolded ones."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake

from bench import check, orders
from bench.check import Digest
from bench.harness import Bench
from bench.orders import Orders
from bench.report import Result, medians
from bench.server import Server, serve

ROWS = 10_000_000
MEMORY_LIMIT = {"limit": 1.5 * 2**30 / 1e6}
BATCH_CHANGES = 2000
# The last changes go one at a time, each followed by a scan.
SINGLE_CHANGES = 3
REPEATS = 5
SCAN = """
    SELECT status, count(*), sum(quantity), sum(total), max(customer_id), max(updated_at)
    FROM orders GROUP BY status ORDER BY status"""


def apply(bench: Bench) -> list[Result]:
    data = orders.generate(bench.work, round(ROWS * bench.scale))
    count = data.rows // 10
    loaded, written = _loaded(bench, data), bench.emptied("written")
    with pq.ParquetFile(data.initial) as file:
        batches = pa.RecordBatchReader.from_batches(file.schema_arrow, file.iter_batches())
        write_deltalake(written, batches)
    case, runs = f"{count:,} changes to {data.rows:,} rows", []
    with bench.duckdb() as db:
        digest = Digest.of(db, data.after(count))
        for _ in range(bench.runs):
            project = _project_copy(bench, loaded)
            ours = bench.penstock.measure(project, "load", "orders", str(data.changes))
            # Reads only the Delta table, so it also shows that the fold was within the time.
            digest.check(db, project, "orders")
            table = _copy(bench, written, "deltalake")
            seconds, peak = _merge(table, data.changes)
            digest.check_files(db, DeltaTable(table).file_uris(), "deltalake's orders")
            peaks = {"deltalake MERGE": peak, **MEMORY_LIMIT}
            runs.append(
                [
                    Result(case, ours.seconds, {"deltalake MERGE": seconds}),
                    Result(f"{case}: peak memory", ours.peak_bytes / 1e6, peaks, "MB"),
                ]
            )
    return medians(runs)


def _merge(table: Path, changes: Path) -> tuple[float, float]:
    command = [sys.executable, "-m", "bench.merge", str(table), str(changes)]
    seconds, peak = subprocess.check_output(command, cwd=Path(__file__).parents[1]).split()
    return float(seconds), float(peak)


def unfolded_scan(bench: Bench) -> list[Result]:
    data = orders.generate(bench.work, round(ROWS * bench.scale))
    count = data.rows // 100
    with bench.duckdb() as db:
        numbered = f"SELECT to_json(c) FROM ({data.first_changes(count)}) c"
        db.execute("SET preserve_insertion_order = true")
        lines = [line.encode() for (line,) in db.execute(numbered).fetchall()]
        answers = {}
        for sent in [0, *range(count - SINGLE_CHANGES, count + 1)]:
            db.execute(f"CREATE OR REPLACE VIEW orders AS {data.after(sent)}")
            answers[sent] = db.execute(SCAN).fetchall()
    loaded = _loaded(bench, data)
    return medians([_scans(bench, loaded, lines, answers) for _ in range(bench.runs)])


def _scans(
    bench: Bench, loaded: Path, lines: list[bytes], answers: dict[int, list[tuple[Any, ...]]]
) -> list[Result]:
    def milliseconds(server: Server, sent: int) -> float:
        start = time.perf_counter()
        reply = server.arrow(SCAN)
        seconds = time.perf_counter() - start
        columns = [it.to_pylist() for it in pa.ipc.open_stream(reply).read_all().columns]
        check.equal("the scan", list(zip(*columns, strict=True)), answers[sent])
        return seconds * 1000

    def files() -> set[str]:
        return set(check.stored_files(project, "orders"))

    project, bulk = _project_copy(bench, loaded), len(lines) - SINGLE_CHANGES
    with serve(bench.penstock, project) as server:
        before = files()
        # Each server's very first query opens the files, and is not counted.
        milliseconds(server, 0)
        for start in range(0, bulk, BATCH_CHANGES):
            server.send("orders", b"\n".join(lines[start : min(start + BATCH_CHANGES, bulk)]))
        first, singles = milliseconds(server, bulk), []
        for sent, line in enumerate(lines[bulk:], bulk + 1):
            server.send("orders", line)
            singles.append(milliseconds(server, sent))
        again = median(milliseconds(server, len(lines)) for _ in range(REPEATS))
        check.equal("whether the changes were still unfolded", files() == before, True)
    check.equal("whether the server folded them at its exit", files() != before, True)
    os.sync()
    with serve(bench.penstock, project) as server:
        milliseconds(server, len(lines))
        folded = {"folded": median(milliseconds(server, len(lines)) for _ in range(REPEATS))}
    case = "scan with 1% of keys unfolded"
    return [
        Result(f"{case}: the first", first, folded, "ms"),
        Result(f"{case}: after one more change", median(singles), folded, "ms"),
        Result(f"{case}: repeated", again, folded, "ms"),
    ]


def _loaded(bench: Bench, data: Orders) -> Path:
    project = bench.emptied("loaded")
    project.mkdir()
    (project / "penstock.toml").write_text('flush_after = "1 hour"\nresult_cache = "off"\n')
    (project / "project.sql").write_text(orders.DEFINITION)
    bench.penstock.output(project, "load", "orders", str(data.initial))
    bench.penstock.output(project, "run")
    return project


def _project_copy(bench: Bench, loaded: Path) -> Path:
    project = _copy(bench, loaded, "penstock")
    # No timed command should pay for settling into a new folder.
    bench.penstock.output(project, "run")
    os.sync()
    return project


def _copy(bench: Bench, folder: Path, name: str) -> Path:
    """Parquet files are hard links, which share cached pages."""

    def link_or_copy(source: str, target: str) -> None:
        (os.link if source.endswith(".parquet") else shutil.copy2)(source, target)

    return shutil.copytree(folder, bench.emptied(name), copy_function=link_or_copy)


CASES = {"apply": apply, "unfolded-scan": unfolded_scan}
