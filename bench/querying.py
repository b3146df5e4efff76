"""What is measured of serving reports: Postgres wire, Flight SQL, classes and a sink."""

import math
import os
import random
import secrets
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median, quantiles
from threading import Event
from typing import Any

import psycopg
import pyarrow as pa
from adbc_driver_flightsql import dbapi as flight_sql

from bench import check, data, duck
from bench.check import Digest, Disagreement
from bench.dashboards import COVERED, NOT_COVERED
from bench.database import Postgres, program
from bench.example import Example
from bench.harness import Bench
from bench.report import Result, medians
from bench.server import Server, ServerError, serve, wait_for

Rows = list[tuple[Any, ...]]
Wire = psycopg.Connection[tuple[Any, ...]]

NO_CACHE = 'result_cache = "off"\n'
TURNS = 3
SMALL_QUERIES = {
    "no table": "SELECT 1",
    "a lookup": """
        SELECT day, auctions, revenue_micros FROM country_daily
        WHERE country = 'US' AND tier = 'premium' ORDER BY day""",
    "an aggregate": """
        SELECT country, sum(clicks) AS clicks FROM country_daily GROUP BY 1 ORDER BY 1""",
}
SMALL_REPEATS = 300
SMALL_LIMIT = {"limit": 3.0}
TRANSFER_ROWS = 1_000_000
ROLES = """
[roles.viewer]
read = ["*"]
[roles.analyst]
read = ["*"]
class = "batch"
"""
IDLE_ROUNDS, BUSY_ROUNDS = 30, 60
MEAN_GAP_SECONDS = 0.01
INGEST_RATE = 100_000
INGEST_LINES = 2000
SINK = """
[connections.warehouse]
type = "postgres"
url = "{url}"
[sinks.hourly]
type = "postgres"
view = "publisher_hourly"
connection = "warehouse"
"""


def dashboards(bench: Bench) -> list[Result]:
    results = []
    with (
        _served(bench, NO_CACHE) as server,
        _wire(server) as wire,
        _duckdb(bench, server.project) as zoned,
        _duckdb(bench, server.project, is_zoneless=True) as zoneless,
    ):
        for kind, queries in {"covered": COVERED, "not covered": NOT_COVERED}.items():
            rows = [
                _dashboard(bench, server, wire, [zoned, zoneless], f"{kind}: {name}", query)
                for name, query in queries.items()
            ]
            ours = geometric_mean(it.penstock for it in rows)
            theirs = geometric_mean(it.others["DuckDB"] for it in rows)
            results += [*rows, Result(f"{kind}: geometric mean", ours, {"DuckDB": theirs}, "ms")]
    return results


def _dashboard(
    bench: Bench, server: Server, wire: Wire, peers: list[duck.Connection], case: str, query: str
) -> Result:
    engines: list[Wire | duck.Connection] = [wire, *peers]
    expected = _ask(peers[0], query)
    turns = [
        [_checked_milliseconds(engine, query, expected) for engine in engines]
        for _ in range(1 + TURNS * bench.runs)
    ]
    # The first turn warms up.
    ours, *theirs = map(median, zip(*turns[1:], strict=True))
    logged = f"SELECT rollups, cached FROM system.queries WHERE sql = {duck.quote(query.strip())}"
    wait_for("the log of queries", lambda: bool(server.rows(logged)), 0.2)
    rollups, cached = zip(*server.rows(logged), strict=True)
    check.equal(f"whether {case} came from the cache", any(cached), False)
    return Result(f"{case} ({rollups[0] or 'ad_events'})", ours, {"DuckDB": min(theirs)}, "ms")


def small_query(bench: Bench) -> list[Result]:
    results, repeats = [], max(round(SMALL_REPEATS * bench.scale), 2)
    for cache, settings in {"off": NO_CACHE, "on": ""}.items():
        with _served(bench, settings) as server, _wire(server) as wire, bench.duckdb() as db:
            check.attach(db, server.project, "country_daily")
            for name, query in SMALL_QUERIES.items():
                ask = partial(_checked_milliseconds, wire, query, _ask(db, query))
                typical = median(ask() for _ in range(repeats * bench.runs))
                case = f"small query, {name}, cache {cache}: median"
                results.append(Result(case, typical, SMALL_LIMIT, "ms"))
    return results


def transfer(bench: Bench) -> list[Result]:
    with (
        _served(bench, NO_CACHE) as server,
        _wire(server) as wire,
        flight_sql.connect(f"grpc://{server.listener('flight')}", autocommit=True) as flight,
        _duckdb(bench, server.project) as db,
    ):
        first = f"SELECT ts FROM ad_events ORDER BY ts LIMIT {round(TRANSFER_ROWS * bench.scale)}"
        ((last,),) = _ask(db, f"SELECT max(ts) FROM ({first})")
        query = f"SELECT * FROM ad_events WHERE ts <= '{last.isoformat()}'"
        expected = Digest.of(db, query)

        def check_rows(how: str, table: pa.Table) -> None:
            db.register("received", table)
            check.equal(f"what came by {how}", Digest.of(db, "FROM received"), expected)

        def by_flight() -> float:
            with flight.cursor() as cursor:
                start = time.perf_counter()
                cursor.execute(query)
                table = cursor.fetch_arrow_table()
                seconds = time.perf_counter() - start
            check_rows("Flight", table)
            return seconds

        def by_wire(is_binary: bool, is_checked: bool = False) -> float:
            """Until libpq holds the rows. Making Python values of them would only time Python."""
            with wire.cursor(binary=is_binary) as cursor:
                start = time.perf_counter()
                cursor.execute(query.encode())
                seconds = time.perf_counter() - start
                check.equal("the count of rows by Postgres wire", cursor.rowcount, expected.rows)
                if is_checked:
                    schema = db.sql(f"{query} LIMIT 0").to_arrow_table().schema
                    columns = list(zip(*cursor.fetchall(), strict=True))
                    check_rows("Postgres wire", pa.table(columns, schema=schema))
            return seconds

        # These warm up too.
        by_flight(), by_wire(False, is_checked=True), by_wire(True, is_checked=True)
        case = f"{expected.rows:,} rows by Flight SQL"

        def run() -> list[Result]:
            wires = {"Postgres wire, text": by_wire(False), "Postgres wire, binary": by_wire(True)}
            return [Result(case, by_flight(), wires)]

        return medians([run() for _ in range(bench.runs)])


def isolation(bench: Bench) -> list[Result]:
    token, runs, outcomes = secrets.token_hex(), [], []
    auctions = bench.example("adtech", INGEST_LINES).tables["auctions"]
    body = data.happening_now(data.endless_lines(auctions), INGEST_LINES)
    with (
        _served(bench, f'{NO_CACHE}token = "{token}"\n{ROLES}') as anonymous,
        _duckdb(bench, anonymous.project) as db,
    ):
        server = replace(anonymous, token=token)
        viewer, analyst = (_login(bench, server, role) for role in ["viewer", "analyst"])
        light, heavy = ({q: _ask(db, q) for q in it.values()} for it in [COVERED, NOT_COVERED])
        stored = server.value("SELECT count(*) FROM auctions")
        _view(viewer, light, 1)
        for _ in range(bench.runs):
            idle = _view(viewer, light, IDLE_ROUNDS * bench.scale)
            check.equal("the number of queries that failed when idle", idle.count(math.inf), 0)
            # Four times as many clients as the class runs at once, so its queue is never empty.
            clients, ended = max(2 * (os.cpu_count() or 1), 4), Event()
            with ThreadPoolExecutor(clients + 1) as threads:
                try:
                    batch = [
                        threads.submit(_analyse, analyst, heavy, n, ended) for n in range(clients)
                    ]
                    ingest = threads.submit(_ingest, server, body, ended)
                    time.sleep(min(bench.scale, 1))
                    busy = _view(viewer, light, BUSY_ROUNDS * bench.scale)
                finally:
                    ended.set()
            events, rate = ingest.result()
            stored += events
            outcomes += busy
            case = "interactive beside batch and ingest"
            runs.append(
                [
                    Result(f"{case}: median", median(busy), {"idle": median(idle)}, "ms"),
                    Result(f"{case}: p95", _p95(busy), {"idle": _p95(idle)}, "ms"),
                    Result("that ingest", rate, {"offered": INGEST_RATE}, "/s"),
                    Result("batch queries in a run", sum(it.result() for it in batch), unit=""),
                ]
            )
            # Or the next idle turn would pay for it.
            wait_for("the flush", server.is_flushed, 0.1)
        check.equal("the count of auctions", server.value("SELECT count(*) FROM auctions"), stored)
    share = 100 * (1 - outcomes.count(math.inf) / len(outcomes))
    return [*medians(runs), Result(f"{case}: succeeded, of {len(outcomes):,}", share, unit="%")]


def _login(bench: Bench, server: Server, role: str) -> Callable[[], Wire]:
    token = bench.penstock.output(server.project, "token", "create", role, "--role", role)
    return partial(_wire, server, role, token.strip())


def _view(connect: Callable[[], Wire], answers: dict[str, Rows], rounds: float) -> list[float]:
    """Each query's milliseconds, which are infinite if it failed."""
    chance, taken = random.Random(0), []
    with connect() as wire:
        for query in list(answers) * math.ceil(rounds):
            time.sleep(chance.expovariate(1 / MEAN_GAP_SECONDS))
            try:
                taken.append(_checked_milliseconds(wire, query, answers[query]))
            except psycopg.Error:
                taken.append(math.inf)
    return taken


def _analyse(
    connect: Callable[[], Wire], answers: dict[str, Rows], first: int, ended: Event
) -> int:
    """Asks without a pause, and gives the number of answers."""
    queries, count = list(answers), 0
    with connect() as wire:
        while not ended.is_set():
            query = queries[(first + count) % len(queries)]
            _checked_milliseconds(wire, query, answers[query])
            count += 1
    return count


def _ingest(server: Server, body: bytes, ended: Event) -> tuple[int, float]:
    """Gives the number of events, and their rate."""
    start, events = time.perf_counter(), 0
    while not ended.wait(max(start + events / INGEST_RATE - time.perf_counter(), 0)):
        events += server.send("auctions", body)
    return events, events / (time.perf_counter() - start)


def _p95(milliseconds: list[float]) -> float:
    return quantiles(milliseconds, n=20, method="inclusive")[-1]


def sink(bench: Bench) -> list[Result]:
    runs, file = [], bench.scratch / "delivered.csv"
    with Postgres(shared_buffers="512MB", wal_level="replica") as postgres, bench.duckdb() as db:
        project = _project(bench, SINK.format(url=postgres.url()))
        check.attach(db, project, "publisher_hourly")
        expected, view = Digest.of(db, "FROM publisher_hourly"), db.table("publisher_hourly")
        columns = dict(zip(view.columns, map(str, view.types), strict=True))
        delivered = f"FROM read_csv({duck.quote(file)}, columns = {columns}, header = false)"

        def copy(how: str) -> float:
            command = [program("psql"), "-Xqc", f"\\copy {how} {duck.quote(file)} csv"]
            start = time.perf_counter()
            subprocess.run([*command, postgres.url()], check=True)
            return time.perf_counter() - start

        for _ in range(bench.runs):
            postgres.sql("CHECKPOINT")
            os.sync()
            ours = bench.penstock.measure(project, "run")
            copy(f"(SELECT {', '.join(columns)} FROM publisher_hourly) TO")
            check.equal("what the sink holds", Digest.of(db, delivered), expected)
            postgres.sql("TRUNCATE publisher_hourly")
            postgres.sql("CHECKPOINT")
            os.sync()
            psql = {"psql's \\copy": expected.rows / copy("publisher_hourly FROM")}
            postgres.sql("DROP TABLE publisher_hourly, penstock_deliveries")
            case = f"{expected.rows:,} rows into PostgreSQL"
            runs.append(
                [
                    Result(case, expected.rows / ours.seconds, psql, "/s"),
                    Result(f"{case}: peak memory", ours.peak_bytes / 1e6, unit="MB"),
                ]
            )
    return medians(runs)


def _project(bench: Bench, settings: str) -> Path:
    """A copy of `adtech` with its views built, and these further lines in `penstock.toml`."""
    built = data.built(bench.penstock, bench.work, "adtech", round(bench.rows * bench.scale))
    project = bench.copy(Example(built, {}, {})).folder
    with (project / "penstock.toml").open("a") as file:
        file.write(settings)
    return project


@contextmanager
def _served(bench: Bench, settings: str) -> Iterator[Server]:
    listeners = ["--postgres", "127.0.0.1:0", "--flight", "127.0.0.1:0"]
    with serve(bench.penstock, _project(bench, settings), *listeners) as server:
        try:
            yield server
        except (psycopg.Error, flight_sql.Error) as error:
            raise ServerError(f"a query failed: {error}") from error


def _wire(server: Server, user: str = "bench", password: str | None = None) -> Wire:
    """It prepares nothing, so each query is planned anew."""
    url = f"postgres://{user}@{server.listener('postgres')}/penstock"
    return psycopg.connect(url, password=password, autocommit=True, prepare_threshold=None)


def _duckdb(bench: Bench, project: Path, is_zoneless: bool = False) -> duck.Connection:
    """On the files of `ad_events`. Zoneless times are faster to bucket, but skip no files."""
    db = bench.duckdb()
    db.execute("SET parquet_metadata_cache = true")
    files = db.read_parquet(check.stored_files(project, "ad_events"))
    columns = "* REPLACE (make_timestamp(epoch_us(ts)) AS ts)" if is_zoneless else "*"
    files.project(columns).create_view("ad_events")
    return db


def _ask(engine: Wire | duck.Connection, query: str) -> Rows:
    return engine.execute(query.strip()).fetchall()


def _checked_milliseconds(engine: Wire | duck.Connection, query: str, expected: Rows) -> float:
    start = time.perf_counter()
    found = _ask(engine, query)
    milliseconds = (time.perf_counter() - start) * 1000
    check.equal(f"the count of rows of {query}", len(found), len(expected))
    for ours, theirs in zip(found, expected, strict=True):
        if not all(_same(*it) for it in zip(ours, theirs, strict=True)):
            raise Disagreement(f"{query} gives {ours}, and should give {theirs}")
    return milliseconds


def _same(ours: object, theirs: object) -> bool:
    """Every time is in UTC, whether it says so or not."""
    match ours, theirs:
        case float() as left, float() as right:
            return math.isclose(left, right, rel_tol=1e-10)
        case datetime() as one, datetime() as other:
            return one.replace(tzinfo=None) == other.replace(tzinfo=None)
    return ours == theirs


CASES = {
    "dashboards": dashboards,
    "small-query": small_query,
    "transfer": transfer,
    "isolation": isolation,
    "sink": sink,
}
