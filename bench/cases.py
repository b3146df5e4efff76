"""What is measured."""

import json
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from statistics import median

from bench import (
    avro,
    backfills,
    changes,
    check,
    clickhouse,
    data,
    duck,
    folding,
    planning,
    querying,
    relaying,
    replicating,
    serving,
    tailing,
    topics,
)
from bench.example import Example, Table
from bench.harness import Bench
from bench.report import Result


def compare(
    bench: Bench, case: str, example: Example, reader: Callable[[Table], str] = duck.scan
) -> list[Result]:
    """Builds the example from nothing in each engine by turns. Gives the time, then the size."""
    data.warm(example)
    ours, duckdb, chdb = [], [], []
    for _ in range(bench.runs):
        project, usage = bench.first_run(example)
        ours.append(usage.seconds)
        with bench.duckdb() as db:
            duckdb.append(duck.build(db, bench.emptied("duckdb"), example, reader))
        if clickhouse.can_load(example):
            chdb.append(clickhouse.build(bench.emptied("clickhouse"), example))
    seconds = {"DuckDB": median(duckdb)}
    with bench.duckdb() as db:
        for file in (bench.scratch / "duckdb").iterdir():
            db.read_parquet(str(file)).create_view(file.stem)
        check.penstock_rows(db, project)
        if chdb:
            check.clickhouse_totals(db, bench.scratch / "clickhouse", example)
            seconds["ClickHouse"] = median(chdb)
    parquet = {"DuckDB": _megabytes(bench.scratch / "duckdb")}
    return [
        Result(case, median(ours), seconds),
        Result(f"{case}: stored", _megabytes(project.folder / "lake"), parquet, "MB"),
    ]


def _megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def load(bench: Bench, case: str, name: str, rows: int | None = None) -> list[Result]:
    return compare(bench, case, bench.example(name, rows).tables_only())


def load_auctions(bench: Bench, case: str, extension: str) -> list[Result]:
    return compare(bench, case, data.auctions_as(bench.example("adtech"), extension))


def nginx(bench: Bench) -> list[Result]:
    cdn = bench.example("cdn")
    as_csv = compare(bench, "nginx load", cdn.tables_only())
    by_regex, _ = compare(
        bench, "nginx load, DuckDB by regex", cdn.tables_only(), duck.scan_log_by_regex
    )
    return [*as_csv, by_regex]


def late_click(bench: Bench) -> list[Result]:
    project = bench.example("adtech").write(bench.emptied("penstock"))
    clicks = project.tables["clicks"]
    # Swap the hard link for a copy, so that the kept data is safe even if this is interrupted.
    content = clicks.file.read_bytes()
    clicks.file.unlink()
    clicks.file.write_bytes(content)
    bench.penstock.measure(project.folder, "run")
    ours, duckdb = [], []
    with bench.duckdb() as db:
        folder = bench.emptied("duckdb")
        duck.build(db, folder, project)
        for click in _late_clicks(db, bench.runs):
            with clicks.file.open("a") as file:
                file.write(click)
            os.sync()
            ours.append(bench.penstock.measure(project.folder, "run").seconds)
            duck.store(db, folder, {"clicks": duck.scan(clicks)})
            os.sync()
            duckdb.append(duck.store(db, folder, project.views))
        check.penstock_rows(db, project)
    return [Result("run after one late click", median(ours), {"DuckDB": median(duckdb)})]


def _late_clicks(db: duck.Connection, count: int) -> list[str]:
    """Clicks before minute 45, whose 45-minute join window reaches into the hour before."""
    auctions = db.execute(f"""
        SELECT ts, auction_id FROM ad_events
        WHERE revenue_micros IS NOT NULL AND auction_id NOT IN (SELECT auction_id FROM clicks)
          AND hour(ts) BETWEEN 11 AND 13 AND minute(ts) BETWEEN 5 AND 30
        ORDER BY auction_id LIMIT {count}""").fetchall()
    if len(auctions) < count:
        raise SystemExit("too few auctions for a late click in each run: raise --rows")
    clicks = [
        {"ts": f"{(ts + timedelta(minutes=5)).isoformat()}Z", "auction_id": key, "x": 1, "y": 1}
        for ts, key in auctions
    ]
    return [json.dumps(click) + "\n" for click in clicks]


def no_op(bench: Bench) -> list[Result]:
    adtech = bench.example("adtech")
    data.warm(adtech)
    whole, idle = [], []
    for _ in range(bench.runs):
        project, usage = bench.first_run(adtech)
        whole.append(usage.seconds)
        idle.append(bench.penstock.measure(project.folder, "run").seconds)
    with bench.duckdb() as db:
        duck.build(db, bench.emptied("duckdb"), adtech)
        check.penstock_rows(db, project)
    return [Result("run with nothing to do", median(idle), {"whole run": median(whole)})]


def _peak_megabytes(bench: Bench, adtech: Example, rows: int) -> float:
    peaks = []
    for _ in range(bench.runs):
        project, usage = bench.first_run(adtech)
        peaks.append(usage.peak_bytes / 1e6)
        counts = bench.penstock.row_counts(project.folder)
        if not counts["auctions"] == counts["ad_events"] == rows:
            raise check.Disagreement(f"{rows} auctions became {counts}")
    return median(peaks)


def memory(bench: Bench) -> list[Result]:
    peak = _peak_megabytes(bench, bench.example("adtech"), bench.rows)
    return [Result("adtech run: peak memory", peak, unit="MB")]


def memory_10x(bench: Bench) -> list[Result]:
    usual = _peak_megabytes(bench, bench.example("adtech"), bench.rows)
    rows = bench.rows * 10
    # In the scratch folder, as it is too big to keep.
    large = data.generate(bench.penstock, bench.scratch, "adtech", rows)
    peak = _peak_megabytes(bench, large, rows)
    return [Result("adtech run, 10 times the rows: peak memory", peak, {"1x": usual}, "MB")]


def small(bench: Bench) -> list[Result]:
    adtech = bench.example("adtech", 1000)
    run, sql, status = [], [], []
    for _ in range(bench.runs):
        project, usage = bench.first_run(adtech)
        run.append(usage)
        sql.append(bench.penstock.measure(project.folder, "sql", "SELECT * FROM country_daily"))
        status.append(bench.penstock.measure(project.folder, "status"))
    return [
        Result(f"{command} on 1,000 rows", median(usage.seconds for usage in usages))
        for command, usages in {"run": run, "sql": sql, "status": status}.items()
    ]


COLLECTING: dict[str, Callable[[Bench], list[Result]]] = {
    **tailing.CASES,
    **relaying.CASES,
    **topics.CASES,
    "avro": avro.load,
}
CAPTURING: dict[str, Callable[[Bench], list[Result]]] = {**folding.CASES, **replicating.CASES}
QUERYING: dict[str, Callable[[Bench], list[Result]]] = {**querying.CASES}
CASES: dict[str, Callable[[Bench], list[Result]]] = {
    "json": lambda bench: load(bench, "JSON load", "adtech"),
    "nginx": nginx,
    "adtech": lambda bench: compare(bench, "adtech run", bench.example("adtech")),
    "cdn": lambda bench: compare(bench, "cdn run", bench.example("cdn")),
    "late-click": late_click,
    "no-op": no_op,
    "memory": memory,
    "memory-10x": memory_10x,
    "narrow": lambda bench: load(bench, "narrow load", "narrow"),
    "wide": lambda bench: load(bench, "wide load, 1/8 the rows", "wide", max(bench.rows // 8, 1)),
    "nested": lambda bench: load(bench, "nested load", "nested"),
    "shuffled": lambda bench: load(bench, "shuffled keys load", "shuffled"),
    "csv": lambda bench: load_auctions(bench, "CSV load", "csv"),
    "gzip": lambda bench: load_auctions(bench, "gzip JSON load", "jsonl.gz"),
    "small": small,
    **serving.CASES,
    **backfills.CASES,
    **changes.CASES,
    "plan": planning.plan,
    **COLLECTING,
    **CAPTURING,
    **QUERYING,
}
NEED_PRODUCER = {*serving.CASES, *relaying.CASES, "backfill-ingest"}
NEED_AGENT = set(tailing.CASES)
NEED_RSYSLOG = {"agent-file", "agent-live"}
OPT_IN = ["memory-10x", *COLLECTING, *CAPTURING, *QUERYING]
