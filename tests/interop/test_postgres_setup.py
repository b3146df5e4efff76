"""Mistakes in setting up PostgreSQL, each put right by what its message says; logins and TLS."""

import re
import shutil
import subprocess
from urllib.parse import quote

import pytest
from kafka import output, status
from server import eventually
from test_postgres import ITEMS, Shop, new_shop, shared_postgres
from test_server_guards import write_certificate

from bench.database import Postgres

PASSWORD = "p@ss:w/rd?#%41 &'\"\\é"

postgres = pytest.fixture(shared_postgres, name="postgres", scope="module")
shop = pytest.fixture(new_shop, name="shop")


def follow_advice(shop, mention):
    message = shop.failure()
    assert mention in message
    advice = re.search(r"run `([A-Z][^`]+)`", message)
    assert advice, message
    shop.sql(advice[1])


def assert_follows(shop, source="items"):
    shop.run()
    shop.sql(f"UPDATE {source} SET id = 9 WHERE id = 1; DELETE FROM {source} WHERE id = 2")
    shop.run()
    shop.assert_same(query=f"SELECT id, name FROM {source}")


def require(postgres, rule):
    """Puts a rule first in `pg_hba.conf`."""
    file = postgres.data / "pg_hba.conf"
    file.write_text(f"{rule}\n{file.read_text()}")
    postgres.restart()


def test_wal_level(project):
    postgres = Postgres(fsync="off")
    del postgres.settings["wal_level"]
    with postgres:
        shop = Shop(postgres, project)
        shop.create()
        follow_advice(shop, "restart")
        postgres.restart()
        assert_follows(shop)


def test_a_role_is_led_to_the_least_rights_that_it_needs(shop):
    source = '"Sales Data"."it\'s"'
    shop.sql(f"""
        CREATE ROLE "Copy-Cat" LOGIN;
        CREATE SCHEMA "Sales Data";
        CREATE TABLE {source} ({ITEMS});
        INSERT INTO {source} VALUES (1, 'a'), (2, 'b')""")
    shop.declare("items", source_table=source)
    shop.configure({"url": shop.url("Copy-Cat")})
    follow_advice(shop, "REPLICATION")
    follow_advice(shop, "GRANT SELECT")
    follow_advice(shop, "CREATE PUBLICATION")
    assert_follows(shop, source)
    shop.create("later")
    follow_advice(shop, "GRANT SELECT")
    follow_advice(shop, "ALTER PUBLICATION")
    shop.run()
    shop.assert_same("later")


@pytest.mark.parametrize(
    ("columns", "mistake", "mention"),
    [
        (ITEMS, "REPLICA IDENTITY NOTHING", "replica identity"),
        ("id INT NOT NULL UNIQUE, name TEXT, n SERIAL PRIMARY KEY", None, "replica identity"),
        ("id INT UNIQUE, name TEXT", None, "replica identity"),
        ("id INT, name TEXT", None, "unique"),
        ("id INT, name TEXT, n SERIAL PRIMARY KEY", None, "unique"),
        ("id INT PRIMARY KEY DEFERRABLE, name TEXT", None, "unique"),
        (ITEMS, "SET UNLOGGED", "unlogged"),
    ],
    ids=[
        "no identity",
        "other identity",
        "nullable",
        "no key",
        "other key",
        "deferrable",
        "unlogged",
    ],
)
def test_an_unfit_table_is_put_right(shop, columns, mistake, mention):
    shop.create(columns=columns)
    shop.declare("items")
    if mistake:
        shop.sql(f"ALTER TABLE items {mistake}")
    assert mention in shop.failure()
    # Had it been published, PostgreSQL might refuse this.
    shop.sql("UPDATE items SET name = 'still writable'")
    for _ in range(2):
        if shop.project.attempt("run").returncode:
            follow_advice(shop, "items")
    assert_follows(shop)


def test_a_partition_with_no_identity_is_not_published(shop):
    shop.sql(f"""
        CREATE TABLE items ({ITEMS}) PARTITION BY RANGE (id);
        CREATE TABLE part PARTITION OF items DEFAULT;
        ALTER TABLE part REPLICA IDENTITY NOTHING;
        INSERT INTO items VALUES (1, 'a'), (2, 'b')""")
    shop.declare("items")
    shop.project.attempt("run")
    shop.sql("UPDATE items SET name = 'still writable'")
    follow_advice(shop, "part")
    assert_follows(shop)


def test_a_partitioned_table_with_no_primary_key(shop):
    shop.sql("""
        CREATE TABLE items (id INT NOT NULL UNIQUE, name TEXT) PARTITION BY RANGE (id);
        CREATE TABLE part PARTITION OF items DEFAULT;
        INSERT INTO items VALUES (1, 'a'), (2, 'b')""")
    shop.declare("items")
    for _ in range(2):
        if shop.project.attempt("run").returncode:
            follow_advice(shop, "replica identity")
    assert_follows(shop)


def test_changes_made_under_another_identity_are_not_lost(shop):
    shop.create(columns=f"{ITEMS} NOT NULL UNIQUE")
    shop.declare("items")
    shop.run()
    shop.sql("ALTER TABLE items REPLICA IDENTITY USING INDEX items_name_key")
    shop.sql("DELETE FROM items WHERE id = 1; UPDATE items SET id = 9 WHERE id = 2")
    follow_advice(shop, "replica identity")
    shop.run()
    shop.assert_same()


def test_a_snapshot_says_that_it_waits_for_open_transactions(shop, tmp_path):
    shop.create()
    said, project = tmp_path / "said", shop.project
    with shop.connect() as slow, slow.transaction(), said.open("wb") as file:
        slow.execute("DELETE FROM items WHERE id = 3")
        with subprocess.Popen([project.program, "run"], cwd=project.folder, stderr=file) as run:
            try:
                eventually(lambda: "transaction" in said.read_text(), said.read_text)
            finally:
                run.kill()
    assert_follows(shop)


def test_a_database_that_went_back_is_reported(project):
    with Postgres(fsync="off") as postgres:
        shop = Shop(postgres, project)
        shop.create()
        shop.run()
        postgres.stop()
        backup = postgres.folder / "backup"
        subprocess.run(["cp", "-a", postgres.data, backup], check=True)
        postgres.start()
        shop.sql("DELETE FROM items WHERE id = 3")
        shop.run()
        postgres.stop()
        shutil.rmtree(postgres.data)
        backup.rename(postgres.data)
        postgres.start()
        assert "gone back" in shop.failure()
        # Its log now reaches past the copy's position again.
        shop.sql("CREATE TABLE filler AS SELECT generate_series(1, 10000)")
        assert "--resnapshot" in shop.failure()
        shop.run("--resnapshot", "shop")
        assert_follows(shop)


def test_rows_hidden_by_a_policy_are_not_silently_left_out(shop):
    shop.create()
    shop.sql("""
        CREATE ROLE fenced LOGIN REPLICATION;
        GRANT SELECT ON items TO fenced;
        CREATE PUBLICATION ready FOR TABLE items;
        ALTER TABLE items ENABLE ROW LEVEL SECURITY;
        CREATE POLICY few ON items USING (id = 1)""")
    shop.configure({"url": shop.url("fenced"), "publication": "ready"})
    follow_advice(shop, "security")
    assert_follows(shop)


@pytest.mark.parametrize(
    "tables", ["items WHERE (id > 1)", "items (id)", "items WITH (publish = 'insert')"]
)
def test_a_publication_that_leaves_changes_out_is_refused(shop, tables):
    shop.create()
    shop.sql(f"CREATE PUBLICATION partial FOR TABLE {tables}")
    shop.configure({"publication": "partial"})
    assert "every change" in shop.failure()


def test_a_publication_of_all_tables_and_a_slot_made_beforehand(shop):
    shop.create()
    shop.sql("CREATE PUBLICATION everything FOR ALL TABLES; CREATE TABLE other (n INT)")
    shop.sql("SELECT pg_create_logical_replication_slot('prepared', 'pgoutput')")
    shop.sql("INSERT INTO other VALUES (1); DELETE FROM items WHERE id = 3")
    shop.configure({"publication": "everything", "slot": "prepared"})
    assert_follows(shop)
    assert shop.slot("array_agg(slot_name::text)") == ["prepared"]


def test_a_slot_name_that_postgres_refuses(shop):
    shop.create()
    shop.configure({"slot": "Bad-Name"})
    message = shop.failure()
    assert "Bad-Name" in message
    assert "max_replication_slots" not in message


def test_a_slot_that_is_older_than_its_publication(shop):
    shop.create()
    shop.sql("SELECT pg_create_logical_replication_slot('early', 'pgoutput')")
    shop.sql("DELETE FROM items WHERE id = 3")
    shop.configure({"slot": "early"})
    assert_follows(shop)


def test_a_dropped_publication_is_made_again(shop):
    shop.create()
    shop.run()
    shop.sql(f"DROP PUBLICATION {shop.slot()}")
    shop.sql("DELETE FROM items WHERE id = 3")
    assert_follows(shop)


def test_names_that_the_database_lacks(shop):
    shop.create(columns=f"{ITEMS}, twice INT GENERATED ALWAYS AS (id * 2) STORED")
    shop.declare("items", source_table="public.item")
    assert "no table public.item" in shop.failure()
    shop.sql("CREATE VIEW item AS SELECT * FROM items")
    assert "view" in shop.failure()
    shop.declare("items", "id INT PRIMARY KEY, nmae TEXT")
    assert "no column `nmae`" in shop.failure()
    shop.declare("items", f"{ITEMS}, twice INT")
    assert "GENERATED ALWAYS AS" in shop.failure()
    shop.declare("items", f"{ITEMS}, twice INT GENERATED ALWAYS AS (id * 2)")
    shop.run()
    shop.sql("UPDATE items SET id = 9 WHERE id = 1")
    shop.run()
    shop.assert_same()


def test_a_server_and_its_views_wait_until_a_mistake_is_put_right(shop, serve):
    shop.create()
    shop.sql("ALTER TABLE items SET UNLOGGED")
    shop.project.write(
        "total.sql", "CREATE MATERIALIZED VIEW total AS SELECT count(*) n FROM items"
    )
    serve(shop.project)
    eventually(lambda: "SET LOGGED" in str(status(shop.project, "items")))
    assert "database shop" in str(status(shop.project, "items")["senders"])
    assert shop.copied("SELECT * FROM total") == []
    follow_advice(shop, "unlogged")
    shop.await_same()
    shop.await_same("total", "SELECT count(*) FROM items")


def test_too_few_slots_and_a_slot_that_the_database_gave_up(project):
    with Postgres(fsync="off", max_replication_slots=1, max_slot_wal_keep_size=0) as postgres:
        shop = Shop(postgres, project)
        shop.create()
        assert "max_replication_slots" in shop.failure()
        postgres.settings["max_replication_slots"] = 2
        postgres.stop()
        assert str(postgres.port) in shop.failure()
        postgres.start()
        shop.run()
        while shop.slot("wal_status") != "lost":
            shop.sql("UPDATE items SET name = name || '!'")
            shop.sql("SELECT pg_switch_wal()")
            shop.sql("CHECKPOINT")
        assert "--resnapshot shop" in shop.failure()
        shop.run("--resnapshot", "shop")
        assert_follows(shop)


@pytest.mark.parametrize("place", ["url", "key", "init"])
def test_a_password_with_special_characters(shop, monkeypatch, place):
    user, literal = f"user_{place}", PASSWORD.replace("'", "''")
    shop.create()
    shop.sql(f"""
        CREATE ROLE {user} LOGIN REPLICATION PASSWORD '{literal}';
        GRANT CREATE ON DATABASE {shop.database} TO {user};
        ALTER TABLE items OWNER TO {user}""")
    require(shop.postgres, f"host all {user} 127.0.0.1/32 scram-sha-256")
    url = shop.url(f"{user}:{quote(PASSWORD, safe='')}")
    shop.configure({"url": shop.url(f"{user}:not-the-secret")})
    message = shop.failure()
    assert "password" in message
    assert "not-the-secret" not in message
    if place == "url":
        shop.configure({"url": url})
    elif place == "key":
        shop.configure({"url": shop.url(user), "password": "${SHOP_PASSWORD}"})
        assert "SHOP_PASSWORD" in shop.failure()
        monkeypatch.setenv("SHOP_PASSWORD", PASSWORD)
    else:
        for name in ["penstock.toml", "items.sql"]:
            (shop.project.folder / name).unlink()
        assert "PGPASSWORD" in output(shop.project.attempt("init", "--from", url))
        monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert_follows(shop)
    files = [it for it in shop.project.folder.rglob("*") if it.is_file()]
    with_password = [it.name for it in files if re.search(rb"p(@|%40)ss", it.read_bytes())]
    assert with_password == (["penstock.toml"] if place == "url" else [])


def test_tls_checks_the_certificate(project):
    write_certificate(project, "server")
    write_certificate(project, "stranger")
    with Postgres(fsync="off") as postgres:
        shop = Shop(postgres, project)
        shop.create()

        def trust(stem, host="127.0.0.1"):
            options = f"?sslmode=verify-full&sslrootcert={project.folder / stem}.crt"
            shop.configure({"url": shop.url("secure").replace("127.0.0.1", host) + options})

        shop.sql("CREATE ROLE secure LOGIN SUPERUSER")
        trust("server")
        assert re.search("SSL|TLS", shop.failure())
        for name in ["server.crt", "server.key"]:
            shutil.copy(project.folder / name, postgres.data)
            shutil.chown(postgres.data / name, postgres.data.owner())
            (postgres.data / name).chmod(0o600)
        postgres.settings["ssl"] = "on"
        require(postgres, "hostnossl all secure 127.0.0.1/32 reject")
        trust("stranger")
        assert "certificate" in shop.failure()
        trust("server", host="localhost")
        assert "certificate" in shop.failure()
        trust("server")
        assert_follows(shop)
