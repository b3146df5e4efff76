"""What is measured of a backfill: the four views of `adtech`, over 30 days of loaded tables."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from bench import check, data, duck
from bench.example import Example, Table
from bench.harness import Bench
from bench.producer import Load, Tally, produce
from bench.report import Result, medians
from bench.server import Server, serve, wait_for

END = datetime(2026, 3, 31, tzinfo=UTC)
# The other views depend on this one, which has a row for each auction. A few auctions fall just
# outside the 30 days.
BACKFILL = ("backfill", "ad_events", "--from", "2026-02-28", "--to", "2026-04-01")


def month(bench: Bench) -> Example:
    return bench.example("adtech", 2 * bench.rows, days=30)


def alone(bench: Bench) -> list[Result]:
    adtech = month(bench)
    loaded = bench.loaded(adtech)
    with bench.duckdb() as db:
        expected = _digests(bench, db, loaded.folder, adtech)

        def run(case: str, is_served: bool) -> Result:
            project = bench.copy(loaded).folder
            with serve(bench.penstock, project) if is_served else nullcontext():
                adtech.write_sql(project)
                cold = bench.penstock.measure(project, "run").seconds
                built = _files(project, adtech)
                backfill = bench.penstock.measure(project, *BACKFILL).seconds
                # The cold build's time includes compaction, which `backfill` leaves for later.
                backfill += bench.penstock.measure(project, "run").seconds
            check.equal("the files that the backfill left", built & _files(project, adtech), set())
            for name, digest in expected.items():
                digest.check(db, project, name)
            return Result(case, backfill, {"cold build": cold})

        cases = {"backfill of 30 days": False, "backfill of 30 days, through a server": True}
        return medians([[run(*it) for it in cases.items()] for _ in range(bench.runs)])


def under_ingest(bench: Bench) -> list[Result]:
    # No interval of the new events closes, at whatever minute of the hour this runs.
    adtech = month(bench).waiting("auctions", 2 * 3600)
    built = replace(bench.loaded(adtech), views=adtech.views)
    built.write_sql(built.folder)
    bench.penstock.output(built.folder, "run")
    auctions = data.first_lines(adtech.tables["auctions"], 500_000, bench.scratch)
    load = Load(25 * bench.scale, connections=4, lines=2000)
    with bench.duckdb() as db:
        expected = _digests(bench, db, built.folder, adtech)
        rows = expected["ad_events"].rows

        def check_lake(project: Path, tally: Tally) -> None:
            count = len(db.read_parquet(check.stored_files(project, "auctions")))
            check.equal("the count of auctions in the lake", count, rows + tally.accepted)
            for name, digest in expected.items():
                digest.check(db, project, name)

        def run() -> list[Result]:
            with serve(bench.penstock, bench.copy(built).folder) as server:
                idle = rows / bench.penstock.measure(server.project, *BACKFILL).seconds
            with serve(bench.penstock, bench.copy(built).folder) as server:
                plain = produce(bench.penstock, server, auctions, load)
            check_lake(server.project, plain)
            with serve(bench.penstock, bench.copy(built).folder) as server:
                beside, rate = _produce_while_backfilling(bench, server, auctions, load)
            check_lake(server.project, beside)
            case = "HTTP ingest beside a backfill"
            return [
                Result(f"{case}: events", beside.rate, {"no backfill": plain.rate}, "/s"),
                Result(f"{case}: answers of 429", beside.refused, unit=""),
                Result(f"{case}: auctions backfilled", rate, {"no ingest": idle}, "/s"),
            ]

        return medians([run() for _ in range(bench.runs)])


def _produce_while_backfilling(
    bench: Bench, server: Server, auctions: Table, load: Load
) -> tuple[Tally, float]:
    """Starts the backfill again whenever it ends. Also gives the auctions a second that it did."""
    has_ended = threading.Event()

    def keep_backfilling() -> None:
        while not has_ended.is_set():
            bench.penstock.output(server.project, *BACKFILL)

    version = check.stored(server.project, "ad_events").version()
    with ThreadPoolExecutor() as threads:
        backfilling = threads.submit(keep_backfilling)
        try:
            wait_for(
                "the backfill's start",
                lambda: (
                    backfilling.done()
                    or check.stored(server.project, "ad_events").version() > version
                ),
            )
            start = datetime.now(UTC).timestamp()
            tally = produce(bench.penstock, server, auctions, load)
        finally:
            has_ended.set()
        backfilling.result()
    steps = server.rows("""
        SELECT date_part('epoch', started_at), duration_ms / 1000, rows FROM system.runs
        WHERE relation = 'ad_events' AND kind = 'refresh'""")
    # A step that reaches outside the ingest counts by the share of its time that lies within.
    rows = sum(
        rows * max(min(began + seconds, start + tally.seconds) - max(began, start), 0) / seconds
        for began, seconds, rows in steps
    )
    return tally, rows / tally.seconds


def _digests(
    bench: Bench, db: duck.Connection, project: Path, adtech: Example
) -> dict[str, check.Digest]:
    """Of the views, as DuckDB computes them from the project's stored tables."""
    check.attach(db, project, *adtech.tables)
    duck.store(db, bench.emptied("duckdb"), adtech.views)
    return {name: check.Digest.of(db, f"FROM {name}") for name in adtech.views}


def _files(project: Path, adtech: Example) -> set[str]:
    return {file for name in adtech.views for file in check.stored_files(project, name)}


CASES = {"backfill": alone, "backfill-ingest": under_ingest}
