"""`init --from`, every common type, and the same tables by way of real Debezium."""

import json
import re

import pytest
from kafka import output
from test_postgres import LARGE, comparable, difference, new_shop, rows_of, shared_postgres

from bench import debezium

# A type, and values of it. Those that have no like here are compared as PostgreSQL's text.
TYPED = {
    "boolean": ["true", "false"],
    "smallint": ["-32768", "32767"],
    "integer": ["-2147483648", "2147483647"],
    "bigint": ["-9223372036854775808", "9223372036854775807"],
    "oid": ["4294967295"],
    "real": ["0.1", "-3.4028235e38", "1e-45", "NaN", "Infinity"],
    "double precision": ["0.30000000000000004", "5e-324", "NaN", "-Infinity"],
    "numeric(10,2)": ["-99999999.99", "0.01", "0"],
    "numeric(38,0)": ["9" * 38],
    "numeric": ["12345678901234567890.123456789012345678", "-0.5"],
    "text": ["", "NULL", "null", " é😀 ", 'a"b\\c', "a\nb\t\x01", "{x,y}", "\\x41", "[1]"],
    "varchar(5)": ["abc"],
    "char(5)": ["ab"],
    "bytea": ["", "\\x00ff10", "abcd"],
    "date": ["2026-02-28", "1969-12-31", "0001-01-01", "9999-12-31"],
    "timestamp": ["2026-03-29 02:30:00.123456", "1969-12-31 23:59:59.5", "1500-01-01"],
    "timestamptz": ["2026-03-01 12:00:00.000001+05:30", "1900-01-01 00:00Z", "9999-12-31 23:59Z"],
    "positive": ["1.5"],
}
JSON = {
    "json": ['{"a":\n [1, 2.50, null], "é": "\\n"}', '"text"', "12", "true", "[]", '"[1]"'],
    "jsonb": ['{"b": {"c": 12345678901234567890}}', '""', "1.5"],
}
AS_TEXT = {
    "uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
    "time": ["23:59:59.999999", "24:00"],
    "timetz": ["01:02:03+04"],
    "interval": ["1 year 2 mons -3 days 04:05:06.7"],
    "inet": ["192.0.2.1/24"],
    "macaddr": ["08:00:2b:01:02:03"],
    "money": ["1234.56"],
    "bit(4)": ["0101"],
    "xml": ["<a>b</a>"],
    "point": ["(1,2)"],
    "box": ["(3,4),(1,2)"],
    "int4range": ["[1,5)", "empty"],
    "tsvector": ["a fat cat"],
    "numeric(50,2)": ["9" * 48 + ".25"],
    "mood": ["so so"],
    "pair": ['(1,"a b")'],
}
OWN_TYPES = """CREATE TYPE mood AS ENUM ('so so'); CREATE TYPE pair AS (n INT, s TEXT);
    CREATE DOMAIN positive AS numeric(4, 1) CHECK (VALUE > 0)"""

postgres = pytest.fixture(shared_postgres, name="postgres", scope="module")
shop = pytest.fixture(new_shop, name="shop")


def init(shop):
    (shop.project.folder / "penstock.toml").unlink()
    done = shop.project.attempt("init", "--from", shop.url())
    assert done.returncode == 0, output(done)
    return output(done)


def column_of(kind):
    return "a_" + re.sub(r"\W+", "_", kind).strip("_")


def quoted(text):
    return "NULL" if text is None else "'{}'".format(text.replace("'", "''"))


def fill(shop, table, kinds, first, as_arrays=False):
    """Row by row, each column takes its values in turn, and then NULL."""
    for n in range(max(map(len, kinds.values())) + 1):
        cells = [quoted(values[n] if n < len(values) else None) for values in kinds.values()]
        if as_arrays:
            cells = [
                "'{}'" if cell == "NULL" else f"ARRAY[{cell}, NULL, {cell}]::{kind}[]"
                for cell, kind in zip(cells, kinds, strict=True)
            ]
        shop.sql(f"INSERT INTO {table} VALUES ({first + n}, {', '.join(cells)})")


def create(shop, table, kinds, suffix=""):
    columns = ", ".join(f"{column_of(kind)} {kind}{suffix}" for kind in kinds)
    shop.sql(f"CREATE TABLE {table} (id INT PRIMARY KEY, {columns})")


def parsed(value):
    return [parsed(it) for it in value] if isinstance(value, list) else value and json.loads(value)


@pytest.mark.parametrize("suffix", ["", "[]"], ids=["scalars", "arrays"])
def test_every_type_has_its_value_in_the_snapshot_and_in_changes(shop, suffix):
    kinds = TYPED | JSON | AS_TEXT
    shop.sql(OWN_TYPES)
    create(shop, "things", kinds, suffix)
    fill(shop, "things", kinds, 0, as_arrays=suffix)
    unusual = ["datestyle = 'German'", "timezone = 'Asia/Kathmandu'", "bytea_output = 'escape'"]
    for setting in [*unusual, "extra_float_digits = -5", "intervalstyle = 'iso_8601'"]:
        shop.sql(f"ALTER DATABASE {shop.database} SET {setting}")
    init(shop)
    report = shop.run()
    shop.sql(f"ALTER DATABASE {shop.database} RESET ALL")
    fill(shop, "things", kinds, 100, as_arrays=suffix)
    shop.sql(f"ALTER DATABASE {shop.database} SET datestyle = 'German'")
    report += shop.run()
    shop.sql(f"ALTER DATABASE {shop.database} RESET ALL")
    assert shop.count("things_rejected") == 0, report
    copy, wrong = shop.project.sql("SELECT * FROM things ORDER BY id"), {}
    for kind in kinds:
        like = {"real": "float8", "positive": "numeric"}.get(kind, kind)
        like = like if kind in TYPED | JSON else "text"
        column = column_of(kind)
        theirs = [
            it for (it,) in shop.sql(f"SELECT {column}::{like}{suffix} FROM things ORDER BY id")
        ]
        ours = copy[column].to_pylist()
        ours = parsed(ours) if kind in JSON else ours
        if comparable(ours) != comparable(theirs):
            wrong[kind] = (ours, theirs)
    assert not wrong


def test_values_at_the_edges(shop):
    shop.sql("""
        CREATE TABLE edges (
            id INT PRIMARY KEY, day DATE, created_at TIMESTAMPTZ, n NUMERIC, a INT[]);
        INSERT INTO edges VALUES (1, 'infinity', 'infinity', 1, '[0:1]={1,2}'),
            (2, '-infinity', '-infinity', 2.0 / 3, NULL), (3, NULL, NULL, NULL, NULL),
            (4, NULL, NULL, 'NaN', NULL), (5, NULL, NULL, NULL, '{{1},{2}}')""")
    init(shop)
    shop.run()
    query = "SELECT id, day::TEXT, date_part('year', created_at), n::TEXT, a FROM edges ORDER BY id"
    assert shop.copied(query) == [
        (1, "9999-12-31", 9999, "1.000000000000000000", [1, 2]),
        (2, "0001-01-01", 1, "0.666666666666666667", None),
        (3, None, None, None, None),
    ]
    assert shop.count("edges_rejected") == 2


def test_init_takes_awkward_names_and_says_what_it_leaves_out(shop):
    awkward = '"Sales Data"."Order ""Lines"".v2"'
    shop.sql(f"""
        CREATE SCHEMA "Sales Data";
        CREATE TABLE {awkward} ("Line Id" INT, "select" TEXT, key TEXT, index INT, "naïve" TEXT,
            "a.b" INT, "it's ""so"" " INT, "CamelCase" INT, "2nd" INT,
            PRIMARY KEY ("Line Id", key));
        COMMENT ON TABLE {awkward} IS 'It''s odd';
        COMMENT ON COLUMN {awkward}.key IS 'a \\ and a ''quote''';
        CREATE TABLE "order" (id INT PRIMARY KEY, _op TEXT,
            twice INT GENERATED ALWAYS AS (id * 2) STORED);
        CREATE TABLE price_history (id INT PRIMARY KEY, valid_from DATE, created_at TIMESTAMP);
        CREATE TABLE _migrations (id INT PRIMARY KEY);
        CREATE TABLE keyless (n INT);
        CREATE TABLE parted (id INT PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE part PARTITION OF parted DEFAULT;
        CREATE VIEW seen AS SELECT 1;
        INSERT INTO {awkward} VALUES (1, 's', 'k', 2, 'n', 3, 4, 5, 6);
        INSERT INTO "order" VALUES (1, 'delete');
        INSERT INTO price_history VALUES (1, '2026-01-01', '2026-01-01');
        INSERT INTO _migrations VALUES (1);
        INSERT INTO parted VALUES (1)""")
    notes = init(shop)
    assert all(name in notes for name in ["keyless", "_op", "twice"]), notes
    assert shop.value("SELECT count(*) FROM pg_publication") == 0
    definitions = (shop.project.folder / f"{shop.database}.sql").read_text()
    assert "time = 'created_at'" in definitions
    names = re.findall(r"CREATE TABLE (\S+)", definitions)
    shop.run()
    shop.sql(f"""
        UPDATE {awkward} SET key = 'moved', "a.b" = 7;
        INSERT INTO {awkward} VALUES (2, 't', 'l', 3, 'o', 4, 5, 6, 7)""")
    shop.run()
    sources = [awkward, "_migrations", '(SELECT id FROM "order") it', "parted", "price_history"]
    for name, source in zip(names, sources, strict=True):
        shop.assert_same(name, f"SELECT * FROM {source}")


def test_a_timestamp_with_no_zone_is_read_in_the_projects(shop):
    shop.sql("""
        CREATE TABLE times (id INT PRIMARY KEY, wall TIMESTAMP, instant TIMESTAMPTZ);
        INSERT INTO times VALUES (1, '2026-07-01 12:00', '2026-07-01 12:00Z')""")
    init(shop)
    settings = shop.project.folder / "penstock.toml"
    settings.write_text(settings.read_text().replace('"UTC"', '"Europe/Berlin"'))
    shop.run()
    shop.assert_same("times", "SELECT id, wall AT TIME ZONE 'Europe/Berlin', instant FROM times")


BY_BOTH = {
    kind: TYPED[kind]
    for kind in ["boolean", "smallint", "integer", "bigint", "text", "char(5)", "bytea", "date"]
} | {
    "real": ["0.1", "-3.5"],
    "double precision": ["0.30000000000000004", "1e300"],
    "numeric(10,2)": ["-99999999.99", "0.01", "0"],
    "timestamp": ["2026-03-29 02:30:00.123456", "1960-12-31 23:59:59.5"],
    "timestamp(3)": ["2026-03-29 02:30:00.123"],
    "timestamptz": ["2026-03-01 12:00:00.000001+05:30"],
    "uuid": AS_TEXT["uuid"],
    "jsonb": JSON["jsonb"],
    "mood": AS_TEXT["mood"],
    "int[]": ["{1,NULL}", "{}"],
    "text[]": ['{"a b",""}'],
}
# Only a schema tells what these are.
BY_SCHEMA = {"numeric": TYPED["numeric"], "time": ["23:59:59.999999", "01:02:03"]}


@pytest.mark.parametrize("schemas", [True, False], ids=["with schemas", "without"])
def test_debezium_gives_the_same_tables(shop, new_project, tmp_path, schemas):
    kinds = {kind.replace("[]", " ARRAY"): it for kind, it in BY_BOTH.items()}
    kinds |= BY_SCHEMA if schemas else {}
    shop.sql(OWN_TYPES)
    create(shop, "things", kinds)
    fill(shop, "things", kinds, 0)
    shop.sql(f"""
        CREATE TABLE notes (id INT, part TEXT, n INT, body TEXT, PRIMARY KEY (id, part));
        INSERT INTO notes SELECT n, 'a', 0, n || {LARGE} FROM generate_series(1, 6) n;
        CREATE TABLE carts (id INT PRIMARY KEY, n INT);
        INSERT INTO carts VALUES (1, 1), (2, 2)""")
    init(shop)
    shop.run()
    names, project = ["things", "notes", "carts"], new_project()
    native = (shop.project.folder / f"{shop.database}.sql").read_text()
    options = r"format = 'debezium', files = '\1.jsonl'"
    project.define(re.sub(r"source = '\w+', source_table = 'public\.(\w+)'", options, native))

    def assert_same(capture):
        lines = capture.events.read_text().split("\n")[:-1]
        for name in names:
            own = (it for it in lines if it == "null" or f'"table":"{name}"' in it)
            project.write(f"{name}.jsonl", "".join(f"{it}\n" for it in own))
        report = output(project.attempt("run"))
        shop.run()
        for name in names:
            query = f"SELECT * FROM {name}"
            assert not difference(rows_of(project.sql(query)), shop.copied(query)), report
        shop.assert_same("notes")
        shop.assert_same("carts")

    tables, quick = [f"public.{name}" for name in names], ["-XX:TieredStopAtLevel=1"]
    with debezium.capturing(
        shop.postgres,
        tmp_path,
        tables,
        database=shop.database,
        slot=shop.database,
        schemas=schemas,
        java_options=quick,
    ) as capture:
        capture.await_events(sum(shop.value(f"SELECT count(*) FROM {name}") for name in names))
        assert_same(capture)
        fill(shop, "things", kinds, 100)
        shop.sql("""
            UPDATE things SET id = id + 1000 WHERE id % 2 = 0;
            DELETE FROM things WHERE id = 3;
            UPDATE notes SET n = 1 WHERE id < 3;
            UPDATE notes SET part = 'b' WHERE id IN (2, 3);
            DELETE FROM notes WHERE id = 4;
            INSERT INTO carts VALUES (3, 3);
            TRUNCATE carts;
            INSERT INTO carts VALUES (2, 20)""")
        with shop.connect() as slow, slow.transaction():
            slow.execute("UPDATE notes SET n = 5 WHERE id = 5")
            shop.sql("UPDATE notes SET n = 6 WHERE id = 6")
            slow.execute("UPDATE notes SET n = 7 WHERE id = 6")
        with (
            shop.connect() as connection,
            connection.cursor().copy("COPY carts FROM STDIN") as copy,
        ):
            copy.write("4\t4\n5\t5\n6\t424242\n")
        while '"n":424242' not in capture.events.read_text():
            capture.await_events(capture.count() + 1)
    assert_same(capture)
