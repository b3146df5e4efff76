"""The shop example's marts equal the same SQL in PostgreSQL, after its story and under a server."""

import os
import random
import re
import subprocess
from pathlib import Path

from server import eventually

from bench.database import Postgres, program

SHOP = Path(__file__).parents[2] / "examples" / "shop"
VIEW = re.compile(r"CREATE MATERIALIZED VIEW (\S+).*? AS\n(.*?);", re.DOTALL)
VIEWS = {
    name: query
    for path in sorted(SHOP.glob("*/*.sql"))
    for name, query in VIEW.findall(path.read_text())
}

# The names that the views read, with a history that PostgreSQL keeps for itself.
COUNTERPARTS = """
    CREATE SCHEMA shop; CREATE SCHEMA sales; CREATE SCHEMA supply;
    CREATE VIEW shop.customers AS TABLE customers; CREATE VIEW shop.products AS TABLE products;
    CREATE VIEW shop.orders AS TABLE orders; CREATE VIEW shop.items AS TABLE items;
    CREATE TABLE shop.customers_history AS
    SELECT *, 'epoch'::timestamptz AS valid_from, NULL::timestamptz AS valid_to FROM customers;
    CREATE FUNCTION remember() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        UPDATE shop.customers_history SET valid_to = now() WHERE id = NEW.id AND valid_to IS NULL;
        INSERT INTO shop.customers_history SELECT NEW.*, now();
        RETURN NULL;
    END $$;
    CREATE TRIGGER remember AFTER UPDATE ON customers FOR EACH ROW EXECUTE FUNCTION remember();
"""

CHANGES = [
    "INSERT INTO orders VALUES ({new}, now(), {customer});"
    "INSERT INTO items VALUES ({new}, 1, now(), {product}, 3, 9.99)",
    "UPDATE orders SET status = 'cancelled' WHERE id = {old}",
    "UPDATE orders SET created_at = created_at - interval '30 hours' WHERE id = {old}",
    "UPDATE orders SET id = {new} WHERE id = {old}",
    "DELETE FROM orders WHERE id = {old}",
    "UPDATE items SET quantity = quantity + 1, product_id = {product} WHERE order_id = {old}",
    "UPDATE customers SET country = 'X{product}' WHERE id = {customer}",
    "UPDATE customers SET segment = 'tier {product}' WHERE id = {customer}",
]


def test_the_marts_follow_the_database(project, serve, monkeypatch):
    with Postgres(fsync="off") as postgres:
        postgres.sql((SHOP / "database.psql").read_text())
        postgres.sql(COUNTERPARTS)
        assert len(VIEWS) == 4
        for name, query in VIEWS.items():
            postgres.sql(f"CREATE VIEW {name} AS {query}")

        def differing(suffix, where=""):
            def is_equal(name):
                copied = project.sql(f"SELECT * FROM {name}{suffix} {where}").to_pylist()
                expected = postgres.sql(f"SELECT * FROM {name} {where}")
                assert expected
                return sorted(tuple(row.values()) for row in copied) == sorted(expected)

            names = [name for name in VIEWS if name.endswith("_daily") or not where]
            return [name for name in names if not is_equal(name)]

        monkeypatch.setenv("SHOP_URL", postgres.url())
        monkeypatch.setenv("PENSTOCK", str(project.program))
        monkeypatch.setenv("PATH", str(Path(program("psql")).parent), prepend=os.pathsep)
        story = subprocess.run(
            [SHOP / "story.sh", project.folder],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert story.returncode == 0, story.stdout
        assert differing("_live") == []

        # What each of the story's runs restated.
        runs = [it.split("\n$ ")[0] for it in story.stdout.split("$ penstock run\n")[1:]]
        restated = [set(re.findall(r"^(\S+) +restated", it, re.MULTILINE)) for it in runs]
        assert restated == [set(), set(VIEWS), set(), set(), {"sales.segment_daily"}, set()]

        serve(project)
        pick = random.Random(1).randint
        for n, change in enumerate(CHANGES * 10):
            keys = {"old": pick(1, 672), "customer": pick(1, 5), "product": pick(1, 20)}
            postgres.sql(change.format(new=2000 + n, **keys))
        eventually(lambda: not differing("_live"), lambda: differing("_live"))

        # Yesterday is still open just after midnight.
        closed = f"WHERE day < '{postgres.value('SELECT current_date - 1')}'"
        eventually(lambda: not differing("", closed), lambda: differing("", closed))
