"""What is measured of live copies of PostgreSQL, on the tables of `pgbench`."""

import os
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from statistics import median, quantiles

from bench import check, debezium, duck
from bench.check import Digest
from bench.database import DatabaseError, Postgres
from bench.harness import Bench
from bench.report import Result, medians
from bench.server import Server, serve, wait_for

# Without `pgbench_`, as names that end in `_history` are reserved.
# The first column is the key, and the second is an amount.
TABLES = {
    "accounts": {"aid": "INTEGER", "abalance": "INTEGER", "bid": "INTEGER"},
    "tellers": {"tid": "INTEGER", "tbalance": "INTEGER", "bid": "INTEGER"},
    "branches": {"bid": "INTEGER", "bbalance": "INTEGER"},
    "history": {
        "hid": "BIGINT",
        "delta": "INTEGER",
        **dict.fromkeys(["tid", "bid", "aid"], "INTEGER"),
        "mtime": "TIMESTAMP",
    },
}
TABLES = {name: columns | {"filler": "TEXT"} for name, columns in TABLES.items()}
SOURCES = {name: f"public.pgbench_{name}" for name in TABLES}
BRANCHES = 10
BRANCH_ACCOUNTS = 100_000
SMALL_TRANSACTIONS = 100_000
SMALL_TO_A_LARGE = 1000
LARGE_ROWS = 2000
DEBEZIUM_TUNING = {
    "max.batch.size": "8192",
    "max.queue.size": "32768",
    "poll.interval.ms": "10",
}
JAVA_TUNING = ["-XX:-UseG1GC", "-XX:+UseParallelGC", "-Xms2g", "-Xmx2g"]
PROBES = 500
MEAN_GAP_SECONDS = 0.03
LOAD_RATE = 500
LATENCY_LIMIT = {"limit": 250.0}


def drain(bench: Bench) -> list[Result]:
    with _copied(bench) as (postgres, project):
        postgres.sql(f"CREATE PUBLICATION debezium FOR TABLE {', '.join(SOURCES.values())}")
        return medians([_drain_once(bench, postgres, project, run) for run in range(bench.runs)])


def _drain_once(bench: Bench, postgres: Postgres, project: Path, run: int) -> list[Result]:
    # A new slot and no offsets, as Debezium may repeat events when it resumes.
    slot = f"debezium_{run}"
    postgres.sql(f"SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')")
    changes = _write_backlog(postgres, round(SMALL_TRANSACTIONS * bench.scale))
    os.sync()
    ours = bench.penstock.measure(project, "run")
    with debezium.capturing(
        postgres,
        bench.emptied("debezium"),
        list(SOURCES.values()),
        slot=slot,
        properties={"snapshot.mode": "no_data", "publication.name": "debezium", **DEBEZIUM_TUNING},
        java_options=JAVA_TUNING,
    ) as peer:
        # The JVM's start and its compiler's warm-up, at a third of the speed, are left out.
        peer.await_events(changes // 5)
        start, early = time.perf_counter(), peer.count()
        peer.await_events(changes)
        theirs = {"Debezium": (changes - early) / (time.perf_counter() - start)}
    with bench.duckdb() as db:
        _check_copies(db, bench, postgres, project)
        _check_events(db, peer.events, changes)
    case = f"draining {changes:,} changes"
    return [
        Result(case, changes / ours.seconds, theirs, "/s"),
        Result(f"{case}: peak memory", ours.peak_bytes / 1e6, unit="MB"),
    ]


def _write_backlog(postgres: Postgres, small: int) -> int:
    """Gives the number of changes. A loop in the server is several times as fast as `pgbench`."""
    branches = postgres.value("SELECT count(*) FROM pgbench_branches")
    accounts = branches * BRANCH_ACCOUNTS
    with postgres.connect() as connection:
        connection.execute("SET synchronous_commit = off")
        loop = f"""
            DO $$ DECLARE a int; t int; b int; amount int; BEGIN
            FOR n IN 1..{small} LOOP
                a := 1 + floor(random() * {accounts});
                t := 1 + floor(random() * {branches * 10});
                b := 1 + floor(random() * {branches});
                amount := floor(random() * 10001) - 5000;
                UPDATE pgbench_accounts SET abalance = abalance + amount WHERE aid = a;
                UPDATE pgbench_tellers SET tbalance = tbalance + amount WHERE tid = t;
                UPDATE pgbench_branches SET bbalance = bbalance + amount WHERE bid = b;
                INSERT INTO pgbench_history (tid, bid, aid, delta, mtime)
                VALUES (t, b, a, amount, now());
                COMMIT;
                IF n % {SMALL_TO_A_LARGE} = 0 THEN
                    a := least(a, {accounts - LARGE_ROWS});
                    UPDATE pgbench_accounts SET abalance = abalance + 1
                    WHERE aid >= a AND aid < a + {LARGE_ROWS};
                    COMMIT;
                END IF;
            END LOOP; END $$"""
        connection.execute(loop.encode())
        # So that the log is all on disk, and neither reader competes with this work.
        connection.execute("VACUUM ANALYZE")
        connection.execute("CHECKPOINT")
    return 4 * small + small // SMALL_TO_A_LARGE * LARGE_ROWS


def latency(bench: Bench) -> list[Result]:
    count, runs = max(round(PROBES * bench.scale), 2), []
    with _copied(bench) as (postgres, project):
        # `pgbench` never touches this account, so its balance can count the probes.
        postgres.sql("INSERT INTO pgbench_accounts (aid, abalance) VALUES (0, 0)")
        with serve(bench.penstock, project) as server:
            for _ in range(bench.runs):
                idle = _percentiles("idle", _delays(postgres, server, count))
                with postgres.pgbench_running("-n", "-c", 4, "-R", LOAD_RATE, "-T", 86400) as load:
                    start, before = time.perf_counter(), _transactions(postgres)
                    busy = _percentiles("under pgbench", _delays(postgres, server, count))
                    rate = (_transactions(postgres) - before) / (time.perf_counter() - start)
                    if load.poll() is not None:
                        raise DatabaseError(load.communicate()[0])
                runs.append([*idle, *busy, Result("that pgbench's transactions", rate, unit="/s")])
                # Or the next idle turn would pay for folding what this one wrote.
                wait_for("the flush", server.is_flushed, 0.1)
        bench.penstock.output(project, "run")
        with bench.duckdb() as db:
            _check_copies(db, bench, postgres, project)
    return medians(runs)


def _transactions(postgres: Postgres) -> int:
    return int(postgres.value("SELECT count(*) FROM pgbench_history"))


def _percentiles(condition: str, delays: list[float]) -> list[Result]:
    case, p99 = f"commit to query, {condition}", quantiles(delays, n=100, method="inclusive")[-1]
    return [
        Result(f"{case}: median", median(delays), unit="ms"),
        Result(f"{case}: p99", p99, LATENCY_LIMIT, "ms"),
    ]


def _delays(postgres: Postgres, server: Server, count: int) -> list[float]:
    """Milliseconds from sending each UPDATE to the end of the first answer that shows it."""
    query = "SELECT abalance FROM accounts WHERE aid = 0"
    update = "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = 0 RETURNING abalance"
    seen = postgres.value("SELECT abalance FROM pgbench_accounts WHERE aid = 0")
    wait_for("the server to catch up", lambda: server.rows(query) == [[seen]])
    commits: SimpleQueue[tuple[int, float] | None] = SimpleQueue()

    def commit_at_random() -> None:
        """Waits for no answer, so that a stall counts in full."""
        chance = random.Random(0)
        try:
            with postgres.connect() as connection:
                for _ in range(count):
                    time.sleep(chance.expovariate(1 / MEAN_GAP_SECONDS))
                    sent = time.perf_counter()
                    commits.put((connection.execute(update).fetchall()[0][0], sent))
        finally:
            commits.put(None)

    def shows_more() -> bool:
        nonlocal seen
        known, seen = seen, server.value(query)
        check.equal("whether the balance went back", seen < known, False)
        return bool(seen > known)

    delays, answered = [], 0.0
    with ThreadPoolExecutor(1) as thread:
        committing = thread.submit(commit_at_random)
        for balance, sent in iter(commits.get, None):
            while seen < balance:
                wait_for("a commit to show", shows_more, 0.001)
                answered = time.perf_counter()
            delays.append((answered - sent) * 1000)
        committing.result()
    return delays


@contextmanager
def _copied(bench: Bench) -> Iterator[tuple[Postgres, Path]]:
    """A filled database, and a project that has taken its snapshot."""
    with Postgres(shared_buffers="512MB", max_replication_slots=bench.runs + 10) as postgres:
        postgres.pgbench("-i", "-q", "-s", max(round(BRANCHES * bench.scale), 1))
        postgres.sql("ALTER TABLE pgbench_history ADD hid bigserial PRIMARY KEY")
        postgres.sql("CHECKPOINT")
        project = bench.emptied("penstock")
        project.mkdir()
        connection = f'[connections.bank]\ntype = "postgres"\nurl = "{postgres.url()}"\n'
        (project / "penstock.toml").write_text(connection)
        (project / "project.sql").write_text("".join(map(_definition, TABLES)))
        bench.penstock.output(project, "run")
        yield postgres, project


def _definition(table: str) -> str:
    key, *others = [f"{name} {kind}" for name, kind in TABLES[table].items()]
    source = f"source = 'bank', source_table = '{SOURCES[table]}'"
    return f"CREATE TABLE {table} ({key} PRIMARY KEY, {', '.join(others)}) WITH ({source});\n"


def _check_copies(db: duck.Connection, bench: Bench, postgres: Postgres, project: Path) -> None:
    """Each Delta table equals its source, which DuckDB then has under the table's name."""
    for table, columns in TABLES.items():
        file = bench.scratch / f"{table}.csv"
        export = f"COPY {SOURCES[table]} ({', '.join(columns)}) TO STDOUT (FORMAT csv)".encode()
        with postgres.connect() as source, source.cursor().copy(export) as rows:
            file.write_bytes(b"".join(rows))
        options = f"columns = {columns}, auto_detect = false, header = false"
        db.execute(f"CREATE TABLE {table} AS FROM read_csv({duck.quote(file)}, {options})")
        Digest.of(db, f"FROM {table}").check(db, project, table)


def _check_events(db: duck.Connection, events: Path, changes: int) -> None:
    """Debezium gave as many events as there were changes, and each key's last amount is right."""
    shape = {"after": "JSON", "source": 'STRUCT("table" TEXT, lsn BIGINT)'}
    db.execute(f"CREATE TABLE events AS FROM read_json({duck.quote(events)}, columns = {shape})")
    check.equal("the number of Debezium's events", len(db.table("events")), changes)
    for table, (key, amount, *_) in TABLES.items():
        wrong = db.execute(f"""
            SELECT (after->>'{key}')::BIGINT, arg_max(after->>'{amount}', source.lsn)::INTEGER
            FROM events WHERE source."table" = 'pgbench_{table}' GROUP BY 1
            EXCEPT SELECT {key}, {amount} FROM {table} LIMIT 3""").fetchall()
        check.equal(f"what Debezium has of {table} that the source lacks", wrong, [])


CASES = {"drain": drain, "commit-to-query": latency}
