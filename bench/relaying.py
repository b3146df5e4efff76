"""What is measured of the relay. Each case is one run, on new servers and lakes."""

import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import background, check, data, duck
from bench.example import Table
from bench.harness import Bench, repeated
from bench.producer import Load, produce
from bench.report import Result
from bench.server import Server, relay

ROUND_TRIP_SECONDS = 0.1
FILE_LINES = 200_000
LOADS = {
    "2,000 a request": Load(10, connections=4, lines=2000),
    "one a request": Load(10, connections=64, lines=1),
}
# Bounds the spool on the disk.
FILL_RATE = 500_000

# From a server's address to the one that the relay is given.
Link = Callable[[str], AbstractContextManager[str]]


def draining(bench: Bench, auctions: Table, shape: str, load: Load) -> Result:
    full = bench.emptied("full")
    with _refusing() as upstream, _spooling(bench, full, upstream) as site:
        events = produce(bench.penstock, site, auctions, replace(load, rate=FILL_RATE)).accepted

    def rate(link: Link) -> float:
        folder = shutil.copytree(full, bench.emptied("relay"))
        with (
            _serve(bench) as server,
            link(server.address) as upstream,
            _spooling(bench, folder, upstream),
        ):
            start = time.perf_counter()
            server.await_events("auctions", events)
            seconds = time.perf_counter() - start
        _check_each_once(bench, server, auctions, load, events)
        return events / seconds

    return _far_against_near(f"relay drains its spool, {shape}", rate)


def live(bench: Bench, auctions: Table, shape: str, load: Load) -> Result:
    def rate(link: Link) -> float:
        with (
            _serve(bench) as server,
            link(server.address) as upstream,
            _spooling(bench, bench.emptied("relay"), upstream) as site,
        ):
            tally = produce(bench.penstock, site, auctions, load)
            start = time.perf_counter()
            server.await_events("auctions", tally.accepted)
            seconds = tally.seconds + time.perf_counter() - start
        _check_each_once(bench, server, auctions, load, tally.accepted)
        return tally.accepted / seconds

    return _far_against_near(f"spooling relay, {shape}", rate)


def stateless(bench: Bench, auctions: Table, shape: str, load: Load) -> Result:
    with (
        _serve(bench) as server,
        relay(bench.penstock, bench.emptied("relay"), server.address) as site,
    ):
        relayed = produce(bench.penstock, site, auctions, load)
    _check_each_once(bench, server, auctions, load, relayed.accepted)
    with _serve(bench) as server:
        direct = produce(bench.penstock, server, auctions, load)
    _check_each_once(bench, server, auctions, load, direct.accepted)
    return Result(f"stateless relay, {shape}", relayed.rate, {"no relay": direct.rate}, "/s")


def _far_against_near(case: str, rate: Callable[[Link], float]) -> Result:
    far = rate(lambda to: background.listening("link.py", to, str(ROUND_TRIP_SECONDS)))
    link = f"{ROUND_TRIP_SECONDS * 1000:g} ms round trip"
    return Result(f"{case}, {link}", far, {"loopback": rate(nullcontext)}, "/s")


def _serve(bench: Bench) -> AbstractContextManager[Server]:
    return bench.serve(bench.example("adtech").only("auctions"))


def _spooling(bench: Bench, folder: Path, upstream: str) -> AbstractContextManager[Server]:
    return relay(bench.penstock, folder, upstream, "--spool", str(folder / "spool"))


@contextmanager
def _refusing() -> Iterator[str]:
    """An address that is ours, and where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def _check_each_once(bench: Bench, server: Server, table: Table, load: Load, events: int) -> None:
    """Each connection goes round its own share of the file, so counts along a share drop once."""
    share = min(FILE_LINES, bench.rows) // load.lines // load.connections * load.lines
    with bench.duckdb() as db:
        check.attach(db, server.project, table.name)
        check.equal(f"the count of {table.name}", len(db.table(table.name)), events)
        db.execute("SET preserve_insertion_order = true")
        db.execute(f"CREATE TABLE sent AS SELECT auction_id FROM ({duck.scan(table)})")
        uneven = db.sql(f"""
            WITH stored AS (SELECT auction_id, count(*) AS n FROM {table.name} GROUP BY 1)
            SELECT auction_id, coalesce(n, 0) AS copies
            FROM sent LEFT JOIN stored USING (auction_id)
            WINDOW share AS (PARTITION BY sent.rowid // {share} ORDER BY sent.rowid)
            QUALIFY copies > lag(copies) OVER share OR copies < first(copies) OVER share - 1""")
        check.equal("the number of lines that were lost or doubled", len(uneven), 0)


def _each_load(case: Callable[[Bench, Table, str, Load], Result], bench: Bench) -> list[Result]:
    table = bench.example("adtech").tables["auctions"]
    auctions = data.first_lines(table, FILE_LINES, bench.scratch)
    return [
        case(bench, auctions, shape, replace(load, seconds=load.seconds * bench.scale))
        for shape, load in LOADS.items()
    ]


CASES = {
    "relay-drain": repeated(partial(_each_load, draining)),
    "relay-live": repeated(partial(_each_load, live)),
    "relay-stateless": repeated(partial(_each_load, stateless)),
}
