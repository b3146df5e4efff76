"""Penstock and PostgreSQL are killed at random under `pgbench`, and the copies still end exact."""

import os
import random
import subprocess
import time
from contextlib import ExitStack

import pytest
from readers import READERS
from server import eventually
from test_postgres import LARGE, Shop, difference, lose_log, rows_of

from bench.database import Postgres

KILLS = 10
SEEDS = range(*map(int, os.environ.get("SEEDS", "0..2").split("..")))
TABLES = {
    "pgbench_accounts": "aid INT PRIMARY KEY, bid INT, abalance INT, filler TEXT",
    "pgbench_tellers": "tid INT PRIMARY KEY, bid INT, tbalance INT, filler TEXT",
    "pgbench_branches": "bid INT PRIMARY KEY, bbalance INT, filler TEXT",
}
TRANSFERS = "tid INT, bid INT, aid INT, delta INT, mtime TIMESTAMP, filler TEXT, id INT PRIMARY KEY"
ORDERS = (
    """id BIGINT PRIMARY KEY, tid INT, created_at TIMESTAMP, amount DECIMAL(12, 2), note TEXT"""
)
SOME_DAY = "TIMESTAMP '2026-01-01' + random() * INTERVAL '10 days'"
SOME_ORDER = "id = (SELECT id FROM orders ORDER BY md5(id::text || :pick) LIMIT 1)"
NEW_ORDER = f"nextval('ids'), 1 + random() * 9, {SOME_DAY}, random() * 100"
# Each with its weight beside pgbench's own transaction.
SCRIPTS = {
    f"INSERT INTO orders SELECT {NEW_ORDER}, {LARGE}": 10,
    f"UPDATE orders SET amount = amount + 1 WHERE {SOME_ORDER}": 20,
    f"UPDATE orders SET created_at = {SOME_DAY} WHERE {SOME_ORDER}": 10,
    f"UPDATE orders SET id = nextval('ids') WHERE {SOME_ORDER}": 20,
    f"DELETE FROM orders WHERE {SOME_ORDER}": 10,
    "UPDATE pgbench_accounts SET aid = -aid WHERE aid IN (:pick, -(:pick))": 10,
    "DELETE FROM pgbench_accounts WHERE aid = :pick": 5,
    "INSERT INTO carts VALUES (:pick % 50, 1) ON CONFLICT (id) DO UPDATE SET n = carts.n + 1": 20,
    "TRUNCATE carts": 1,
}
MARTS = {
    "daily": """SELECT date_trunc('day', created_at) AS day, count(*) AS orders,
        sum(amount) AS amount, sum(length(note)) AS notes FROM orders GROUP BY 1""",
    "by_branch": """SELECT date_trunc('day', o.created_at) AS day, t.bid, max(o.amount) AS most
        FROM orders o JOIN pgbench_tellers t ON t.tid = o.tid GROUP BY 1, 2""",
    "balances": "SELECT bid, count(*) n, sum(abalance) total FROM pgbench_accounts GROUP BY 1",
}


def prepare(shop):
    """Gives the arguments of `pgbench`."""
    shop.postgres.pgbench("--initialize", "--quiet", database=shop.database)
    shop.sql("DELETE FROM pgbench_accounts WHERE aid > 30000")
    shop.sql("ALTER TABLE pgbench_history ADD id SERIAL PRIMARY KEY; CREATE SEQUENCE ids")
    for name, columns in TABLES.items():
        shop.declare(name, columns)
    shop.declare("transfers", TRANSFERS, "public.pgbench_history")
    shop.create("carts", "id INT PRIMARY KEY, n INT")
    shop.create("orders", ORDERS, rows=0, options=", time = 'created_at'")
    shop.sql(f"INSERT INTO orders SELECT {NEW_ORDER}, {LARGE} FROM generate_series(1, 100)")
    views = (f"CREATE MATERIALIZED VIEW {name} AS {query};\n" for name, query in MARTS.items())
    shop.project.write("marts.sql", "".join(views))
    arguments = ["--no-vacuum", "--client=2", "--rate=200", "--time=600", "--builtin=tpcb-like@60"]
    for n, (script, weight) in enumerate(SCRIPTS.items()):
        shop.project.write(f"{n}.pgbench", f"\\set pick random(1, 30000)\n{script};\n")
        arguments.append(f"--file={shop.project.folder}/{n}.pgbench@{weight}")
    return arguments


@pytest.mark.parametrize("seed", SEEDS)
def test_both_sides_are_killed_at_random(project, serve, seed):
    chance = random.Random(seed)
    with Postgres(fsync="off") as postgres, ExitStack() as load:
        shop = Shop(postgres, project)
        shop.configure(flush_after="200 milliseconds")
        arguments = prepare(shop)

        def start_load():
            seeded = f"--random-seed={chance.getrandbits(32)}"
            running = postgres.pgbench_running(*arguments, seeded, database=shop.database)
            return load.enter_context(running)

        def kill(victims, pgbench):
            assert pgbench.poll() is None, pgbench.stdout.read()
            if "postgres" in victims:
                postgres.kill()
            if "penstock" in victims:
                server.kill()
                assert "panicked" not in server.log()
                if "log" in victims:
                    lose_log(project)
                server.start()
            if "postgres" in victims:
                pgbench.kill()
                postgres.start()
                return start_load()
            return pgbench

        pgbench, server = start_load(), serve(project)
        # Fetches grow, so one of a thousand rows is part-way through the snapshot of the accounts.
        fetching = "SELECT pid FROM pg_stat_activity WHERE query ~ '^FETCH [0-9]{4}'"
        killed = set()
        for victims in chance.sample(["penstock", "postgres"], 2):
            copying = eventually(lambda: set(shop.sql(fetching)) - killed, server.log, pause=0.005)
            killed.update(copying)
            pgbench = kill(victims, pgbench)
        eventually(lambda: server.value("SELECT count(*) FROM transfers"), server.log)
        for _ in range(KILLS):
            time.sleep(chance.uniform(0.1, 1.5))
            victims = ["penstock", "penstock and its log", "postgres", "postgres and penstock"]
            pgbench = kill(chance.choice(victims), pgbench)
        time.sleep(0.5)
        load.close()
        clients = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'pgbench'"
        eventually(lambda: not shop.sql(clients))

        shop.sql("INSERT INTO carts VALUES (-1, 0)")
        shop.await_same("carts")
        for name, query in MARTS.items():
            shop.await_same(f"{name}_live", query)
        server.stop()
        shop.run()
        sources = {name: name for name in [*TABLES, "orders", "carts"]}
        for name, source in (sources | {"transfers": "pgbench_history"}).items():
            expected = shop.sql(f"SELECT * FROM {source}")
            assert not difference(shop.copied(f"SELECT * FROM {name}"), expected), name
            assert not difference(rows_of(READERS["kernel"](project.table(name))), expected), name
        for name, query in MARTS.items():
            shop.assert_same(name, query)
        # Its rows are only ever inserted, so an overlap would show.
        assert shop.count("transfers_changes") == shop.count("transfers") > 100


def test_runs_are_killed_at_random(project):
    chance = random.Random(3)
    with Postgres(fsync="off") as postgres:
        shop = Shop(postgres, project)
        arguments = [it for it in prepare(shop) if not it.startswith(("--time", "--rate"))]
        shop.run()
        took = 0
        for n in range(9):
            postgres.pgbench(*arguments, "-t50", f"--random-seed={n}", database=shop.database)
            started = time.monotonic()
            with subprocess.Popen([project.program, "run"], cwd=project.folder) as run:
                if took:
                    time.sleep(chance.uniform(0, took))
                    run.kill()
            took = took or time.monotonic() - started
        shop.run()
        for name in [*TABLES, "orders", "carts"]:
            shop.assert_same(name)
        for name, query in MARTS.items():
            shop.assert_same(name, query)


def test_postgres_shuts_down_cleanly_under_a_server(project, serve):
    with Postgres(fsync="off") as postgres:
        shop = Shop(postgres, project)
        shop.configure(flush_after="1 hour")
        shop.create()
        serve(project)
        shop.await_same()
        shop.sql("DELETE FROM items WHERE id = 1")
        shop.await_same()
        # It waits until its readers have confirmed all that it sent.
        postgres.restart()
        shop.sql("DELETE FROM items WHERE id = 2")
        shop.await_same()
