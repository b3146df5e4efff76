"""What is measured of `penstock serve`. Each function is one run, on a new server and lake."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import TypeVar

import pyarrow.ipc

from bench import check, clickhouse, data, duck
from bench.example import Example
from bench.harness import Bench, repeated
from bench.producer import Load, Tally, produce
from bench.report import Result
from bench.server import Server, ServerError, wait_for

T = TypeVar("T")

MEMORY_LIMIT_MEGABYTES = 1.5 * 2**30 / 1e6
CDN_RATE = 500_000
CDN_INTERVAL_SECONDS = 10
TOP_HOSTS = "SELECT host, sum(requests) FROM host_traffic_live GROUP BY 1 ORDER BY 2 DESC LIMIT 10"
ROLLUPS = {
    "by_country": ["country", "device", "format"],
    "by_publisher": ["country", "device", "format", "publisher_id"],
}


def ingest(bench: Bench) -> list[Result]:
    adtech = bench.example("adtech")
    auctions = data.first_lines(adtech.tables["auctions"], 500_000, bench.scratch)
    with bench.serve(adtech) as server:
        load = Load(60 * bench.scale, connections=4, lines=2000)
        tally = produce(bench.penstock, server, auctions, load)
        peak = server.peak_megabytes()
        _check_count(server, "auctions", tally.accepted)
    _check_stored_count(bench, server, "auctions", tally.accepted)
    return [
        Result("HTTP ingest: events", tally.rate, _load_rates(bench, adtech), "/s"),
        Result("HTTP ingest: peak memory", peak, {"limit": MEMORY_LIMIT_MEGABYTES}, "MB"),
        Result("HTTP ingest: answers of 429", tally.refused, unit=""),
    ]


def _load_rates(bench: Bench, adtech: Example) -> dict[str, float]:
    """Auctions a second that the peers load from a file."""
    auctions = adtech.only("auctions")
    data.warm(auctions)
    with bench.duckdb() as db:
        duckdb = duck.build(db, bench.emptied("duckdb"), auctions)
        chdb = clickhouse.build(bench.emptied("clickhouse"), auctions)
        check.equal("DuckDB's count of auctions", len(db.table("auctions")), bench.rows)
        check.clickhouse_totals(db, bench.scratch / "clickhouse", auctions)
    return {"DuckDB": bench.rows / duckdb, "ClickHouse": bench.rows / chdb}


def latency(bench: Bench) -> list[Result]:
    adtech, seconds = bench.example("adtech"), 10 * bench.scale
    auctions = data.first_lines(adtech.tables["auctions"], 100_000, bench.scratch)
    with bench.serve(adtech) as server:
        bare = _fsync_milliseconds(bench.scratch, data.endless_lines(auctions), seconds / 2)
        one = produce(bench.penstock, server, auctions, Load(seconds, connections=1, lines=1))
        many = produce(bench.penstock, server, auctions, Load(seconds, connections=64, lines=1))
        _check_count(server, "auctions", one.accepted + many.accepted)
    _check_stored_count(bench, server, "auctions", one.accepted + many.accepted)
    limit = {"bare fsync + 1 ms": bare + 1}
    return [
        Result("one-event request: median", one.median_seconds * 1000, limit, "ms"),
        Result("one-event requests, 64 connections", many.rate, {"1 connection": one.rate}, "/s"),
    ]


def _fsync_milliseconds(folder: Path, records: Iterator[bytes], seconds: float) -> float:
    """The median cost of appending a record to a file and syncing it."""
    costs: list[float] = []
    end = time.perf_counter() + seconds
    with (folder / "appended").open("wb", buffering=0) as file:
        while not costs or time.perf_counter() < end:
            record, start = next(records), time.perf_counter()
            file.write(record)
            os.fsync(file.fileno())
            costs.append((time.perf_counter() - start) * 1000)
    return median(costs)


def cdn_live(bench: Bench) -> list[Result]:
    # At full length this is the default `wait`.
    wait_seconds = max(round(60 * bench.scale), 1)
    cdn = bench.example("cdn").waiting("access", wait_seconds)
    access = data.first_lines(cdn.tables["access"], 1_000_000, bench.scratch)
    load = Load(100 * bench.scale, connections=4, lines=5000, rate=CDN_RATE)
    with bench.serve(cdn) as server, ThreadPoolExecutor() as threads:
        producing = threads.submit(produce, bench.penstock, server, access, load)
        lags = threads.submit(_sample, producing, 0.1, partial(_lag_seconds, server))
        queries = _sample(producing, 1, lambda: _timed(partial(server.rows, TOP_HOSTS))[0])
        tally, peak = producing.result(), server.peak_megabytes()
        lag = max(max(lags.result()) - wait_seconds - CDN_INTERVAL_SECONDS, 0)
        published = server.value("SELECT count(DISTINCT at) FROM host_traffic")
        live = server.value("SELECT sum(requests) FROM host_traffic_live")
        check.equal("the sum of requests in host_traffic_live", live, tally.accepted)
        top = server.rows(TOP_HOSTS)
    _check_traffic(bench, server, top, published)
    return [
        Result("cdn live: lines", tally.rate, {"offered": CDN_RATE}, "/s"),
        Result("cdn live: answers of 429", tally.refused, unit=""),
        Result("cdn live: top-10 query, median", median(queries), unit="ms"),
        Result("cdn live: top-10 query, worst", max(queries), unit="ms"),
        Result(f"cdn live: top-10 queries in {load.seconds:g} s", len(queries), unit=""),
        Result("cdn live: intervals published", published, unit=""),
        Result("cdn live: worst lag beyond wait and interval", lag * 1000, unit="ms"),
        Result("cdn live: peak memory", peak, unit="MB"),
    ]


def _sample(during: Future[Tally], period: float, measure: Callable[[], float]) -> list[float]:
    """Measures once a period. One that overruns puts off the next, which is not made up for."""
    samples = []
    due = time.monotonic() + period
    while not wait([during], max(due - time.monotonic(), 0)).done:
        due = max(due, time.monotonic()) + period
        samples.append(measure())
    return samples or [measure()]


def _lag_seconds(server: Server) -> float:
    return _metric(server.metrics(), 'lag_seconds{relation="host_traffic"}')


def _check_traffic(bench: Bench, server: Server, top: list[list[object]], published: int) -> None:
    """The top hosts and the published intervals are what DuckDB makes of the stored lines."""
    with bench.duckdb() as db:
        _attach(db, server, "access", "time_local")
        hosts = dict(db.execute("SELECT host, count(*) FROM access GROUP BY 1").fetchall())
        most = sorted(hosts.values(), reverse=True)[:10]
        check.equal("the top ten", top, [[host, hosts.get(host)] for host, _ in top])
        check.equal("the top ten's requests", [requests for _, requests in top], most)
        if published:
            _attach(db, server, "host_traffic", "at")
            closed = f"""
                SELECT date_bin(INTERVAL '{CDN_INTERVAL_SECONDS} seconds', time_local) AS bucket,
                       host, count(*) AS requests
                FROM access WHERE bucket <= (SELECT max("at") FROM host_traffic) GROUP BY 1, 2"""
            db.execute(f"CREATE TABLE closed AS {closed}")
            db.sql('SELECT "at" AS bucket, host, requests FROM host_traffic').to_view("published")
            check.same_groups(db, "published", "closed", ["bucket", "host"])


def live_cache(bench: Bench) -> list[Result]:
    adtech, rows = bench.example("adtech"), round(10_000_000 * bench.scale)
    lines = data.endless_lines(adtech.tables["auctions"])
    views = {name: _hourly(keys) for name, keys in ROLLUPS.items()}
    project = replace(adtech, views=views).waiting("auctions", 24 * 3600)
    live: dict[str, list[float]] = {name: [] for name in views}
    scratch: dict[str, list[float]] = {name: [] for name in views}
    with bench.duckdb() as db:
        with bench.serve(project, 'rollup_rewrite = "off"\nresult_cache = "off"\n') as server:
            for sent in range(0, rows, 10_000):
                server.send("auctions", data.happening_now(lines, min(10_000, rows - sent)))
            backlog = 'unflushed_bytes{table="auctions"}'
            wait_for("a flush", lambda: not _metric(server.metrics(), backlog))
            # The first round fills the cache.
            for _ in range(6):
                rows += server.send("auctions", data.happening_now(lines, 1000))
                for name, query in views.items():
                    live[name].append(_fetch(db, server, name, f"SELECT * FROM {name}_live"))
                    scratch[name].append(_fetch(db, server, "from_scratch", query))
                    check.same_groups(db, name, "from_scratch", ["hour", *ROLLUPS[name]])
            _check_count(server, "auctions", rows)
        _attach(db, server, "auctions", "ts")
        results = []
        for name, query in views.items():
            build = partial(db.execute, f"CREATE OR REPLACE TABLE reference AS {query}")
            duckdb = median(_timed(build)[0] for _ in range(3))
            check.same_groups(db, name, "reference", ["hour", *ROLLUPS[name]])
            case, (first, *repeats) = f"hourly rollup {name.replace('_', ' ')}", live[name]
            select = median(scratch[name][1:])
            results += [
                Result(f"{case}: groups", len(db.table(name)), unit=""),
                Result(f"{case}: live, repeated", median(repeats), {"its SELECT": select}, "ms"),
                Result(f"{case}: live, first", first, {"its SELECT": select}, "ms"),
                Result(f"{case}: its SELECT", select, {"DuckDB": duckdb}, "ms"),
            ]
    return results


def _hourly(keys: list[str]) -> str:
    return f"""
        SELECT date_trunc('hour', ts) AS hour, {", ".join(keys)}, count(*) AS auctions,
               sum(bid_count) AS bids, sum(top_bid_cpm) AS top_bids,
               max(latency_ms) AS slowest_ms, avg(floor_cpm) AS mean_floor
        FROM auctions
        GROUP BY 1, {", ".join(keys)}"""


def _fetch(db: duck.Connection, server: Server, name: str, query: str) -> float:
    """Gives DuckDB the answer under this name. Returns the milliseconds until its last byte."""
    milliseconds, answer = _timed(partial(server.arrow, query))
    db.register(name, pyarrow.ipc.open_stream(answer).read_all())
    return milliseconds


def commits(bench: Bench) -> list[Result]:
    adtech, last = bench.example("adtech"), max(round(10_000 * bench.scale), 200)
    lines, sent = data.endless_lines(adtech.tables["auctions"]), 0
    with bench.serve(adtech.tables_only(), 'flush_after = "1 millisecond"\n') as server:
        log = server.project / "lake" / "public" / "auctions" / "_delta_log"
        version, readings = 0, []
        for mark in [50, 150, last - 50, last + 50]:
            while version < mark:
                sent += server.send("auctions", data.happening_now(lines, 100))
                # Asking the server would take time from the commit that is being measured.
                wait_for("a commit", (log / f"{version + 1:020}.json").exists, 0.001)
                # Compaction commits too.
                while (log / f"{version + 1:020}.json").exists():
                    version += 1
            readings.append((server.metrics(), server.megabytes()))
        _check_count(server, "auctions", sent)
    _check_stored_count(bench, server, "auctions", sent)
    if (reached := check.stored(server.project, "auctions").version()) < last:
        raise check.Disagreement(f"auctions reached version {reached}, short of {last}")
    metrics, (_, early, _, late) = zip(*readings, strict=True)
    first = {"commit 100": _flush_milliseconds(*metrics[:2])}
    return [
        Result(f"commit {last:,}: flush", _flush_milliseconds(*metrics[2:]), first, "ms"),
        Result(f"commit {last:,}: memory", late, {"commit 100": early}, "MB"),
    ]


def _flush_milliseconds(before: dict[str, float], after: dict[str, float]) -> float:
    """The mean of the flushes between two readings."""
    seconds, count = (
        _metric(after, name) - _metric(before, name)
        for name in ["flush_seconds_sum", "flush_seconds_count"]
    )
    return seconds / count * 1000


def _metric(metrics: dict[str, float], name: str) -> float:
    if name not in metrics:
        raise ServerError(f"/metrics has no penstock_{name}")
    return metrics[name]


def _timed(action: Callable[[], T]) -> tuple[float, T]:
    """In milliseconds."""
    start = time.perf_counter()
    outcome = action()
    return (time.perf_counter() - start) * 1000, outcome


def _attach(db: duck.Connection, server: Server, name: str, time_column: str) -> None:
    """Shows DuckDB a stopped server's Parquet files. The time is zoneless, its faster kind."""
    files = db.read_parquet(check.stored_files(server.project, name))
    zoneless = f'make_timestamp(epoch_us("{time_column}")) AS "{time_column}"'
    files.project(f"* REPLACE ({zoneless})").create_view(name)


def _check_count(server: Server, table: str, accepted: int) -> None:
    check.equal(f"the count of {table}", server.value(f"SELECT count(*) FROM {table}"), accepted)


def _check_stored_count(bench: Bench, server: Server, table: str, accepted: int) -> None:
    with bench.duckdb() as db:
        count = len(db.read_parquet(check.stored_files(server.project, table)))
    check.equal(f"the count of {table} in the lake", count, accepted)


CASES = {
    "ingest": repeated(ingest),
    "latency": repeated(latency),
    "cdn-live": repeated(cdn_live),
    "live-cache": repeated(live_cache),
    "commits": repeated(commits),
}
