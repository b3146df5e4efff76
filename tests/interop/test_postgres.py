"""Copies of tables in a real PostgreSQL: changes, the slot, and changes of shape."""

import itertools
import json
import shutil
import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

import psycopg
import pytest
from kafka import output, status
from readers import READERS
from server import eventually, in_background

from bench.database import Postgres

ITEMS = "id INT PRIMARY KEY, name TEXT"
# Random enough that PostgreSQL keeps it out of line, and leaves it out of an update's record.
LARGE = "(SELECT string_agg(md5(random()::text), '') FROM generate_series(1, 300))"
_databases = itertools.count()


class Shop:
    """A database, and a project with a connection `shop` to it."""

    def __init__(self, postgres, project):
        self.postgres, self.project = postgres, project
        self.database = f"shop{next(_databases)}"
        postgres.sql(f"CREATE DATABASE {self.database}")
        self.configure()

    def configure(self, connection=None, **settings):
        self.project.configure(**settings)
        keys = {"type": "postgres", "url": self.url()} | (connection or {})
        lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        self.project.append("penstock.toml", f"[connections.shop]\n{lines}")

    def url(self, user="postgres"):
        return self.postgres.url(self.database, user)

    def sql(self, statements):
        return self.postgres.sql(statements, self.database)

    def value(self, query):
        return self.postgres.value(query, self.database)

    def connect(self):
        return self.postgres.connect(self.database)

    def declare(self, name, columns=ITEMS, source_table=None, options=""):
        source_table = (source_table or f"public.{name}").replace("'", "''")
        options = f"source = 'shop', source_table = '{source_table}'{options}"
        self.project.write(f"{name}.sql", f"CREATE TABLE {name} ({columns}) WITH ({options})")

    def create(self, name="items", columns=ITEMS, rows=3, options=""):
        """On both sides. The rows have only their first two columns."""
        self.sql(f"CREATE TABLE {name} ({columns})")
        self.sql(f"INSERT INTO {name} SELECT n, n * 10 FROM generate_series(1, {rows}) n")
        self.declare(name, columns, options=options)

    def run(self, *arguments):
        done = self.project.attempt("run", *arguments)
        assert done.returncode == 0, output(done)
        return output(done)

    def failure(self, *arguments):
        done = self.project.attempt(*arguments or ["run"])
        assert done.returncode == 1, output(done)
        return output(done)

    def copied(self, query):
        return rows_of(self.project.sql(query))

    def count(self, name):
        return self.copied(f"SELECT count(*) FROM {name}")[0][0]

    def difference(self, name, query=None):
        ours = self.copied(f"SELECT * FROM {name}")
        return difference(ours, self.sql(query or f"SELECT * FROM {name}"))

    def assert_same(self, name="items", query=None):
        found = self.difference(name, query)
        assert not found, f"{name}: {found}"

    def await_same(self, name="items", query=None):
        eventually(lambda: not self.difference(name, query), lambda: self.difference(name, query))

    def slot(self, column="slot_name"):
        ours = "database = current_database() AND NOT temporary"
        return self.value(f"SELECT {column} FROM pg_replication_slots WHERE {ours}")

    def confirmed(self):
        return self.slot("confirmed_flush_lsn - '0/0'")

    def log_end(self):
        return self.value("SELECT pg_current_wal_lsn() - '0/0'")

    def drop_slot(self):
        """A server connects again soon after it is thrown out."""

        def is_dropped():
            self.slot("pg_terminate_backend(active_pid)")
            try:
                return self.slot("pg_drop_replication_slot(slot_name) IS NOT NULL")
            except psycopg.errors.ObjectInUse:
                return False

        eventually(is_dropped, pause=0.005)


def rows_of(table):
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def comparable(value):
    match value:
        case datetime(tzinfo=None):
            return value.replace(tzinfo=UTC)
        case list() | tuple():
            return tuple(map(comparable, value))
        case float() if value != value:
            return "NaN"
    return value


def difference(ours, theirs):
    ours, theirs = Counter(map(comparable, ours)), Counter(map(comparable, theirs))
    sides = {"extra": list((ours - theirs).elements()), "lost": list((theirs - ours).elements())}
    return "; ".join(f"{len(it)} {side}: {it[:3]!s:.600}" for side, it in sides.items() if it)


def lose_log(project):
    for folder in project.folder.glob(".penstock/lake-*/log-*"):
        shutil.rmtree(folder)


def shared_postgres():
    with Postgres(fsync="off", autovacuum="off", max_replication_slots=100) as postgres:
        yield postgres


def new_shop(postgres, project):
    shop = Shop(postgres, project)
    yield shop
    # Files that have had time to reach the disk are much slower to delete.
    with suppress(psycopg.errors.ObjectInUse):
        postgres.sql(f"DROP DATABASE {shop.database} WITH (FORCE)")


postgres = pytest.fixture(shared_postgres, name="postgres", scope="module")
shop = pytest.fixture(new_shop, name="shop")


@pytest.fixture(params=["run", "serve"])
def catch_up(request, shop, serve):
    """Waits until a table equals its source, by runs or under one server that is left alone."""
    servers = []

    def catch_up(name="items", query=None):
        if request.param == "run":
            shop.run()
            return shop.assert_same(name, query)
        servers[:] = servers or [serve(shop.project)]
        shop.await_same(name, query)

    catch_up.servers = servers
    return catch_up


def test_each_kind_of_change_is_copied(shop, catch_up):
    shop.create(rows=5)
    catch_up()
    shop.sql("""
        BEGIN;
        INSERT INTO items VALUES (6, 'new'), (7, NULL), (8, '');
        UPDATE items SET name = 'changed' WHERE id = 1;
        UPDATE items SET id = 20 WHERE id = 2;
        DELETE FROM items WHERE id IN (3, 6);
        INSERT INTO items VALUES (3, 'back');
        UPDATE items SET id = -4 WHERE id = 4;
        UPDATE items SET id = 4 WHERE id = 5;
        UPDATE items SET id = 5 WHERE id = -4;
        SAVEPOINT before; DELETE FROM items; ROLLBACK TO before;
        COMMIT""")
    shop.sql("BEGIN; DELETE FROM items; ROLLBACK")
    catch_up()
    shop.sql("INSERT INTO items VALUES (9); TRUNCATE items; INSERT INTO items VALUES (1, 'only')")
    catch_up()
    shop.sql("TRUNCATE items")
    catch_up()


def test_a_run_with_nothing_new_changes_nothing(shop):
    shop.create()
    shop.create("empty", rows=0)
    shop.run()
    shop.sql("UPDATE items SET name = name")
    shop.run()
    shop.run()
    assert (shop.count("items_changes"), shop.count("empty")) == (3, 0)
    assert (
        shop.value("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()")
        == 1
    )


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_large_values_outlive_updates_that_leave_them_out(shop, catch_up, identity):
    shop.create(columns="id INT PRIMARY KEY, name TEXT, body TEXT NOT NULL DEFAULT ''", rows=4)
    shop.sql(f"ALTER TABLE items REPLICA IDENTITY {identity}")
    shop.sql(f"UPDATE items SET body = id || {LARGE}")
    catch_up()
    shop.sql(f"""
        UPDATE items SET name = 'changed' WHERE id = 1;
        UPDATE items SET id = 20 WHERE id = 2;
        UPDATE items SET id = 21, name = 'moved twice' WHERE id = 20;
        UPDATE items SET id = -3 WHERE id = 3;
        UPDATE items SET id = 3 WHERE id = 4;
        UPDATE items SET id = 4 WHERE id = -3;
        INSERT INTO items VALUES (5, 'new', {LARGE});
        UPDATE items SET name = NULL WHERE id = 5;
        UPDATE items SET id = 2 WHERE id = 5""")
    catch_up()
    shop.sql("UPDATE items SET id = id + 100")
    catch_up()


def test_a_transactions_changes_to_a_table_appear_together(shop, serve):
    shop.create("accounts", "id INT PRIMARY KEY, balance INT", rows=2000)
    shop.configure(flush_after="100 milliseconds")
    shop.run()
    totals = "SELECT count(*), sum(balance), max(id) - min(id) FROM accounts"
    (expected,), seen = shop.sql(totals), set()
    server = serve(shop.project)

    def write():
        shop.sql("""
            UPDATE accounts SET balance = balance + CASE id % 2 WHEN 0 THEN 1 ELSE -1 END;
            UPDATE accounts SET id = id + 2000 WHERE id = (SELECT min(id) FROM accounts)""")
        time.sleep(0.1)

    def read_outside():
        rows = READERS["kernel"](shop.project.table("accounts")).to_pydict()
        ids = rows["id"]
        assert (len(ids), sum(rows["balance"]), max(ids) - min(ids)) == expected
        time.sleep(0.05)

    def has_seen_enough():
        ((*found, first),) = server.rows(totals.replace(" FROM", ", min(id) FROM"))
        assert tuple(found) == expected
        seen.add(first)
        return len(seen) > 15

    with in_background(write, read_outside):
        eventually(has_seen_enough, pause=0)
    shop.await_same("accounts")


def test_transactions_count_in_the_order_of_their_commits(shop):
    shop.create()
    shop.run()
    with shop.connect() as slow, slow.transaction():
        slow.execute("UPDATE items SET name = 'slow' WHERE id = 1")
        shop.sql("UPDATE items SET name = 'quick' WHERE id = 2")
        shop.run()
        shop.assert_same()
        slow.execute("UPDATE items SET name = 'slow' WHERE id = 2")
    shop.run()
    shop.assert_same()


def test_the_slot_keeps_what_is_only_in_the_log(shop, serve):
    shop.create()
    shop.configure(flush_after="1 hour")
    shop.run()
    server = serve(shop.project)
    shop.sql("UPDATE items SET name = 'not flushed'")
    committed = shop.log_end()
    shop.await_same()
    time.sleep(1.5)
    assert shop.confirmed() < committed
    server.kill()
    lose_log(shop.project)
    shop.run()
    shop.assert_same()
    eventually(lambda: shop.confirmed() >= committed)


def test_the_slot_advances_while_the_tables_are_idle(shop, serve):
    shop.create()
    shop.configure(flush_after="100 milliseconds")
    shop.run()

    def write_elsewhere():
        shop.sql("CREATE TABLE IF NOT EXISTS other (n INT); INSERT INTO other VALUES (1)")
        return shop.log_end()

    end = write_elsewhere()
    shop.run()
    eventually(lambda: shop.confirmed() >= end)
    serve(shop.project)
    end = write_elsewhere()
    eventually(lambda: shop.confirmed() >= end)
    assert shop.count("items_changes") == 3


def test_a_column_is_copied_once_it_is_declared(shop):
    shop.create()
    shop.run()
    shop.sql("UPDATE items SET name = 'before' WHERE id = 1")
    shop.sql("ALTER TABLE items ADD size INT DEFAULT 7")
    shop.sql("INSERT INTO items VALUES (4, 'after', 8)")
    shop.run()
    shop.assert_same(query="SELECT id, name FROM items")
    shop.declare("items", f"{ITEMS}, size INT")
    shop.run()
    shop.assert_same()


def test_a_server_takes_up_a_new_column_and_a_new_table(shop, serve):
    shop.create()
    server = serve(shop.project)
    shop.await_same()
    shop.sql("ALTER TABLE items ADD size INT DEFAULT 7; INSERT INTO items VALUES (4, 'after', 8)")
    shop.await_same(query="SELECT id, name FROM items")
    shop.declare("items", f"{ITEMS}, size INT")
    shop.create("later")
    shop.run()
    shop.assert_same()
    shop.assert_same("later")
    shop.sql("UPDATE items SET size = 9; DELETE FROM later WHERE id = 1")
    shop.await_same()
    shop.await_same("later")
    server.stop()


def test_a_dropped_column_becomes_null(shop, catch_up):
    shop.create(columns=f"{ITEMS}, size INT")
    shop.sql("UPDATE items SET size = id")
    catch_up()
    shop.sql("ALTER TABLE items DROP name; INSERT INTO items VALUES (4, 4)")
    catch_up(query="SELECT id, NULL, size FROM items")
    said = shop.run()
    eventually(lambda: "no column `name`" in said + "".join(it.log() for it in catch_up.servers))


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE items ALTER size TYPE BIGINT USING size * 2",
        "ALTER TABLE items ALTER size TYPE INT USING size * 2",
        "ALTER TABLE items DROP size; ALTER TABLE items ADD size INT DEFAULT 5",
        "DROP TABLE items; CREATE TABLE items (id INT PRIMARY KEY, size INT)",
    ],
    ids=["retyped", "rewritten", "replaced", "table made anew"],
)
def test_values_that_the_log_does_not_tell_of_are_copied_again(shop, catch_up, change):
    shop.create(columns="id INT PRIMARY KEY, size INT")
    catch_up()
    shop.sql(f"{change}; INSERT INTO items VALUES (4, 4)")
    catch_up()


@pytest.mark.parametrize(
    ("renamed", "columns"),
    [
        ("name TO title", "id INT PRIMARY KEY, title TEXT WITH (renamed_from = 'name')"),
        ("id TO code", "code INT PRIMARY KEY WITH (renamed_from = 'id'), name TEXT"),
    ],
    ids=["value", "key"],
)
def test_a_column_is_renamed_on_both_sides_with_changes_unread(shop, renamed, columns):
    shop.create()
    shop.run()
    shop.sql("UPDATE items SET name = 'changed' WHERE id = 1; DELETE FROM items WHERE id = 2")
    shop.sql(f"ALTER TABLE items RENAME {renamed}; INSERT INTO items VALUES (4, 'after')")
    shop.declare("items", columns)
    shop.run()
    shop.assert_same()


def test_a_type_is_widened_on_both_sides(shop):
    shop.create(columns="id INT PRIMARY KEY, size INT")
    shop.run()
    shop.sql("ALTER TABLE items ALTER id TYPE BIGINT, ALTER size TYPE BIGINT")
    shop.sql("INSERT INTO items VALUES (5000000000, 5000000000)")
    shop.declare("items", "id BIGINT PRIMARY KEY, size BIGINT")
    shop.run()
    shop.assert_same()
    assert shop.count("items_changes") == 4


def test_a_table_added_later_shares_the_slot(shop):
    shop.create()
    shop.run()
    shop.create("later")
    shop.sql("UPDATE items SET name = 'meanwhile'; DELETE FROM later WHERE id = 1")
    shop.run()
    shop.sql("DELETE FROM items WHERE id = 2; UPDATE later SET name = 'then' WHERE id = 2")
    shop.run()
    shop.assert_same()
    shop.assert_same("later")
    assert (shop.count("items_changes"), shop.count("later_changes")) == (7, 3)
    assert shop.slot("count(*)") == 1


def test_a_table_that_was_out_of_the_project_is_behind_the_slot(shop):
    shop.create()
    shop.create("others")
    shop.run()
    (shop.project.folder / "others.sql").unlink()
    shop.sql("DELETE FROM others WHERE id = 1")
    shop.run()
    shop.declare("others")
    assert "--resnapshot others" in shop.failure()
    shop.run("--resnapshot", "others")
    shop.assert_same("others")


def test_upkeep_at_the_source_copies_nothing_again(shop):
    shop.create()
    shop.run()
    for upkeep in ["VACUUM FULL", "VACUUM FREEZE", "ANALYZE", "CREATE INDEX ON items (name)"]:
        shop.sql(upkeep)
    shop.sql("ALTER TABLE items ADD undeclared INT; DELETE FROM items WHERE id = 1")
    assert "copying" not in shop.run()
    shop.assert_same(query="SELECT id, name FROM items")


def test_a_table_that_left_the_publication_is_copied_again(shop):
    shop.create()
    shop.run()
    shop.sql(f"ALTER PUBLICATION {shop.slot()} DROP TABLE items")
    shop.sql("DELETE FROM items WHERE id = 1")
    shop.run()
    shop.assert_same()


def test_a_partitioned_table_is_one_table(shop):
    columns = "id INT, region TEXT, name TEXT, PRIMARY KEY (id, region)"
    shop.sql(f"""
        CREATE TABLE items ({columns}) PARTITION BY LIST (region);
        CREATE TABLE north PARTITION OF items FOR VALUES IN ('north');
        CREATE TABLE south (name TEXT, region TEXT NOT NULL, id INT NOT NULL);
        ALTER TABLE items ATTACH PARTITION south FOR VALUES IN ('south');
        INSERT INTO items VALUES (1, 'north', 'a'), (2, 'north', {LARGE}), (3, 'south', 'c')""")
    shop.declare("items", columns)
    shop.run()
    shop.assert_same()
    shop.sql("""
        UPDATE items SET region = 'south' WHERE id = 2;
        UPDATE south SET name = 'changed' WHERE id = 3;
        CREATE TABLE east PARTITION OF items FOR VALUES IN ('east');
        INSERT INTO items VALUES (4, 'east', 'd');
        DELETE FROM items WHERE id = 1""")
    assert "copying" not in shop.run()
    shop.assert_same()
    for change in [
        "ALTER TABLE items DETACH PARTITION south",
        "ALTER TABLE items ATTACH PARTITION south FOR VALUES IN ('south')",
        "TRUNCATE south",
        "DROP TABLE east",
    ]:
        shop.sql(change)
        shop.run()
        shop.assert_same()


def test_a_partition_that_comes_and_goes_between_runs(shop):
    shop.sql(f"CREATE TABLE items ({ITEMS}) PARTITION BY RANGE (id)")
    shop.declare("items")
    shop.run()
    for gone in ["DROP TABLE part", "TRUNCATE part"]:
        shop.sql("CREATE TABLE part PARTITION OF items DEFAULT; INSERT INTO items VALUES (1, 'a')")
        shop.sql(gone)
        shop.run()
        shop.assert_same()


def test_composite_and_text_keys(shop):
    columns = "a TEXT, b TEXT, day DATE, n INT, PRIMARY KEY (day, a, b)"
    keys = [
        "",
        " ",
        "a",
        "A",
        "a ",
        "ab",
        "b",
        "null",
        "é",
        "e\u0301",
        "😀",
        'q"\\',
        "x\ny",
        "1",
        "01",
    ]
    shop.sql(f"CREATE TABLE items ({columns})")
    shop.declare("items", columns)
    with shop.connect() as connection:
        pairs = "unnest(%s::text[]) a, unnest(%s::text[]) b"
        insert = f"INSERT INTO items SELECT a, b, %s::date, row_number() OVER () FROM {pairs}"
        connection.execute(insert, ["2026-01-01", keys, keys])
        shop.run()
        shop.assert_same()
        connection.execute(insert, ["1969-12-31", keys, keys])
    shop.sql("""
        DELETE FROM items WHERE n % 3 = 0;
        UPDATE items SET b = b || '!' WHERE n % 5 = 0;
        UPDATE items SET n = -n WHERE n % 2 = 0""")
    shop.run()
    shop.assert_same()


def test_a_key_that_is_a_unique_index(shop):
    shop.sql("""
        CREATE TABLE items (id SERIAL PRIMARY KEY, code TEXT NOT NULL UNIQUE, name TEXT);
        ALTER TABLE items REPLICA IDENTITY USING INDEX items_code_key;
        INSERT INTO items (code) VALUES ('a'), ('b'), ('c')""")
    shop.declare("items", "code TEXT PRIMARY KEY, name TEXT")
    shop.run()
    shop.sql("UPDATE items SET code = 'z' WHERE code = 'a'; DELETE FROM items WHERE code = 'b'")
    shop.run()
    shop.assert_same(query="SELECT code, name FROM items")


def test_a_row_that_does_not_fit_is_rejected_and_the_earlier_one_stays(shop):
    shop.create(columns="id INT PRIMARY KEY, size INT")
    shop.declare("items", "id INT PRIMARY KEY, size TINYINT")
    shop.run()
    shop.sql("UPDATE items SET size = 1000 WHERE id = 1; UPDATE items SET size = 2 WHERE id = 2")
    assert "rejected" in shop.run()
    assert shop.copied("SELECT size FROM items ORDER BY id") == [(10,), (2,), (30,)]
    assert shop.count("items_rejected") == 1
    assert "resnapshot" in shop.failure("replay", "items")
    shop.declare("items", "id INT PRIMARY KEY, size INT")
    shop.run()
    shop.assert_same()


def test_a_copy_takes_no_other_input(shop, serve):
    shop.create()
    shop.run()
    shop.project.write("more.jsonl", '{"id": 9}\n')
    assert "public.items" in shop.failure("load", "items", "more.jsonl")
    assert serve(shop.project).send("items", [{"id": 9}]).status in range(400, 500)
    shop.assert_same()


def test_a_lost_slot_is_reported_and_only_differences_are_copied_again(shop):
    shop.create()
    shop.create("others")
    shop.run()
    shop.drop_slot()
    shop.sql("UPDATE items SET id = 9 WHERE id = 1; DELETE FROM others WHERE id = 1")
    for _ in range(2):
        assert "penstock run --resnapshot shop" in shop.failure()
    assert "`others`" in shop.failure("run", "--resnapshot", "items")
    assert "shop" in shop.failure("run", "--resnapshot", "shopp").replace("shopp", "")
    shop.run("--resnapshot", "shop")
    shop.sql("UPDATE items SET name = 'after' WHERE id = 2")
    shop.run()
    shop.assert_same()
    shop.assert_same("others")
    assert (shop.count("items_changes"), shop.count("others_changes")) == (6, 4)


def test_a_slot_is_lost_under_a_server(shop, serve):
    shop.create()
    serve(shop.project)
    shop.await_same()
    shop.drop_slot()
    shop.sql("DELETE FROM items WHERE id = 1")
    eventually(lambda: "--resnapshot shop" in json.dumps(status(shop.project, "items")))
    assert "--resnapshot shop" in shop.failure()
    shop.run("--resnapshot", "shop")
    shop.assert_same()
    shop.sql("DELETE FROM items WHERE id = 2")
    shop.await_same()
    assert "--resnapshot" not in json.dumps(status(shop.project, "items"))


def test_a_slot_that_has_moved_on_is_reported(shop):
    shop.create()
    shop.run()
    shop.sql("DELETE FROM items WHERE id = 1")
    eventually(lambda: not shop.slot("active"))
    shop.slot("pg_replication_slot_advance(slot_name, pg_current_wal_lsn())")
    assert "--resnapshot shop" in shop.failure()
    shop.run("--resnapshot", "shop")
    shop.assert_same()


def test_another_database_is_noticed(shop, new_project):
    shop.create()
    shop.run()
    other = Shop(shop.postgres, new_project())
    other.create(rows=5)
    shop.configure({"url": other.url(), "slot": "elsewhere"})
    assert "--resnapshot shop" in shop.failure()
    shop.run("--resnapshot", "shop")
    assert shop.count("items") == 5


def test_two_lakes_copy_one_table_and_a_moved_lake_keeps_its_slot(shop, new_project):
    shop.create()
    shop.run()
    first, second = shop.project, new_project()
    for name in ["penstock.toml", "items.sql"]:
        shutil.copy(first.folder / name, second.folder)
    second.penstock("run")
    first.folder = first.folder.rename(f"{first.folder}-moved")
    shop.sql("DELETE FROM items WHERE id = 1")
    for shop.project in [first, second]:
        shop.run()
        shop.assert_same()
    assert shop.slot("count(*)") == 2


def test_a_transaction_too_large_for_memory(shop, catch_up):
    shop.create()
    shop.create("others")
    shop.configure(ingest_memory="4 MiB")
    catch_up()
    shop.sql("DELETE FROM others WHERE id = 1")
    shop.sql("""
        DELETE FROM others WHERE id = 2;
        INSERT INTO items SELECT n, repeat(md5(n::text), 100) FROM generate_series(4, 4000) n""")
    shop.sql("DELETE FROM items WHERE id = 5")
    catch_up()
    catch_up("others")


@pytest.mark.parametrize("rows", [300, 2000])
def test_a_transaction_near_the_limit_of_memory(shop, rows):
    shop.create()
    shop.configure(ingest_memory="4 MiB")
    shop.run()
    shop.sql(
        f"INSERT INTO items SELECT n, repeat(md5(n::text), 100) FROM generate_series(4, {rows}) n"
    )
    shop.run()
    shop.assert_same()


def test_outside_readers_see_plain_rows(shop):
    shop.create(columns="id INT PRIMARY KEY, price DECIMAL(10, 2)", rows=500)
    shop.run()
    for step in (2, 3):
        shop.sql(f"""
            UPDATE items SET price = price + 0.01 WHERE id % {step} = 0;
            UPDATE items SET id = id + 1000 * {step} WHERE id % 7 = {step};
            DELETE FROM items WHERE id % 11 = {step}""")
        shop.run()
    expected = shop.sql("SELECT * FROM items")
    assert any(price % 1 == Decimal("0.02") for _, price in expected)
    for reader, read in READERS.items():
        found = read(shop.project.table("items"))
        assert found.column_names == ["id", "price"], reader
        assert not difference(rows_of(found), expected), reader


def test_history_has_the_times_of_commits(shop):
    shop.create(rows=1)
    shop.run()
    before = shop.value("SELECT clock_timestamp()")
    shop.sql("UPDATE items SET name = 'passing'; UPDATE items SET name = 'second'")
    between = shop.value("SELECT clock_timestamp()")
    shop.sql("DELETE FROM items")
    after = shop.value("SELECT clock_timestamp()")
    shop.run()
    first, second = shop.copied("SELECT name, valid_from, valid_to FROM items_history ORDER BY 2")
    assert (first[0], first[1].year, first[2], second[0]) == ("10", 1970, second[1], "second")
    assert before < second[1] < between < second[2] < after
