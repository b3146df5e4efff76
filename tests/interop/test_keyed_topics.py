"""Keyed tables without Debezium: deletes by tombstone in topics, and by `_op` in files."""

import json
from contextlib import closing
from datetime import date

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from kafka import any_cluster, output, rows
from readers import assert_read_by_all
from registry import Registry, framed, record
from server import eventually

COLUMNS = "id INT PRIMARY KEY, name TEXT NOT NULL"
ALL = "SELECT * FROM events ORDER BY 1, 2"


@pytest.fixture
def cluster():
    with closing(any_cluster()) as cluster:
        yield cluster


@pytest.fixture
def topic(cluster):
    return cluster.topic()


def upsert(key, name="a", **fields):
    return {"key": str(key), "value": json.dumps({"id": key, "name": name} | fields)}


def tombstone(key):
    return {"key": json.dumps(key) if isinstance(key, dict) else key, "value": None}


def read(project, topic, *messages):
    topic.produce(messages)
    project.penstock("run")
    return rows(project, ALL)


def rejects(project):
    return rows(project, "SELECT line, reason FROM events_rejected ORDER BY line")


def test_a_tombstone_deletes_by_each_form_of_key(project, topic):
    wrapped = {"schema": {"type": "struct"}, "payload": {"id": 4}}
    scalar = {"schema": {"type": "int32", "optional": False}, "payload": 5}
    keys = ["1", '"2"', {"id": 3}, wrapped, scalar, '{\n"ID": 6, "more": 1}', "99"]
    topic.define(project, COLUMNS)
    assert len(read(project, topic, *map(upsert, range(7)))) == 7
    assert (read(project, topic, *map(tombstone, keys)), rejects(project)) == ([(0, "a")], [])
    deletes = "SELECT id, name FROM events_changes WHERE _op = 'delete' ORDER BY id"
    assert rows(project, deletes) == [(key, "a") for key in range(1, 7)]
    assert topic.committed() == [14]


def test_a_text_key_is_taken_as_it_is(project, topic):
    keys = ["plain", "007", "1.50", "true", "null", " padded ", 'é"\\\n', "a,b", "[1]", "{", ""]
    topic.define(project, "id TEXT PRIMARY KEY, name TEXT")
    kept = ["7", "1.5", "padded", "\ufffd"]
    topic.produce(map(upsert, keys + kept))
    assert read(project, topic, *map(tombstone, [*keys, b"\xff"])) == [
        (it, "a") for it in sorted(kept)
    ]
    assert [line for line, _ in rejects(project)] == [2 * len(keys) + len(kept)]


def test_a_composite_key_needs_all_its_parts(project, topic):
    topic.define(project, "id INT, day DATE, name TEXT, PRIMARY KEY (id, day)")
    topic.produce(upsert(key, day=f"2024-01-0{day}") for key in (1, 2) for day in (1, 2))
    keys = [{"day": "2024-01-02", "id": 1}, {"id": 2}, "2", {"id": 2, "day": None}]
    days = [(1, date(2024, 1, 1)), (2, date(2024, 1, 1)), (2, date(2024, 1, 2))]
    assert read(project, topic, *map(tombstone, keys)) == [(*it, "a") for it in days]
    assert [(line, "lacks its key" in it) for line, it in rejects(project)] == [
        (line, True) for line in (5, 6, 7)
    ]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("TEXT", ["a", "b"]), ("TEXT", ['{"k": 1}', "b"]), ("BINARY", [b"\xff", b"b"])],
)
def test_the_tables_key_may_be_the_messages(project, topic, kind, keys):
    topic.define(project, f"id {kind} PRIMARY KEY WITH (metadata = 'key'), name TEXT")
    topic.produce({"key": it, "value": '{"name": "a"}'} for it in keys)
    assert (read(project, topic, tombstone(keys[0])), rejects(project)) == ([(keys[1], "a")], [])


def test_a_tombstone_in_a_csv_topic(project, topic):
    topic.define(project, "name TEXT, id INT PRIMARY KEY", "format = 'csv'")
    messages = ["a,1", "b,2", tombstone("1"), "c,3", tombstone({"id": 2}), "d,2"]
    assert (read(project, topic, *messages), rejects(project)) == ([("c", 3), ("d", 2)], [])


def test_avro_keys(project, topic):
    key, value = record("Id", id="int"), record(id="int", name="string")
    with closing(Registry()) as registry:
        ids = [registry.register(it) for it in (key, "int", value)]
        topic.define(project, COLUMNS, "format = 'avro'", f'schema_registry = "{registry.url}"')
        topic.produce(framed(ids[2], value, {"id": it, "name": "a"}) for it in range(4))
        keys = [framed(ids[0], key, {"id": 1}), framed(ids[1], "int", 2), "3"]
        assert (read(project, topic, *map(tombstone, keys)), rejects(project)) == ([(0, "a")], [])


def test_a_tombstone_with_no_key_only_moves_the_offset(project, topic):
    topic.define(project, COLUMNS)
    assert read(project, topic, upsert(1), tombstone(None)) == [(1, "a")]
    assert topic.committed() == [2]


def test_only_the_keyed_reader_of_a_topic_deletes(project, topic):
    source = f"WITH (source = 'kafka', topic = '{topic.name}');"
    tables = f"CREATE TABLE events ({COLUMNS}) {source} CREATE TABLE plain (id INT) {source}"
    project.define(tables, name=topic.name)
    project.append("penstock.toml", topic.cluster.connection())
    assert read(project, topic, upsert(1), upsert(2), tombstone("1")) == [(2, "a")]
    assert rows(project, "SELECT id FROM plain ORDER BY id") == [(1,), (2,)]
    assert rows(project, "SELECT count(*) FROM plain_rejected") == [(0,)]


def test_a_server_follows_upserts_and_deletes_through_a_kill(project, cluster, serve):
    topic = cluster.topic(3)
    topic.define(project, COLUMNS)
    server = serve(project)
    topic.produce([upsert(1), upsert(2), upsert(3), tombstone("2"), upsert(1, "b")])
    server.await_rows(ALL, [[1, "b"], [3, "a"]])
    server.kill()
    topic.produce([tombstone("1"), upsert(2, "c"), tombstone("3"), upsert(3, "d")])
    topic.produce([upsert(4), upsert(4, None, _op="delete")])
    server.start()
    project.penstock("run")
    assert_read_by_all(project, "events", [{"id": 2, "name": "c"}, {"id": 3, "name": "d"}])
    assert server.value("SELECT count(*) FROM events_changes") == 11


def test_a_tombstone_takes_the_version_of_its_row(project, topic):
    topic.define(project, f"{COLUMNS}, v INT", "version = 'v'")
    assert read(project, topic, upsert(1, v=5), upsert(2, v=5), tombstone("1")) == [(2, "a", 5)]
    assert read(project, topic, upsert(1, v=5), tombstone("2"), upsert(2, v=4)) == []
    assert read(project, topic, upsert(1, v=6)) == [(1, "a", 6)]


def test_the_offset_may_be_the_version(project, topic):
    topic.define(project, f"{COLUMNS}, o BIGINT WITH (metadata = 'offset')", "version = 'o'")
    messages = [upsert(1), upsert(2), tombstone("1"), tombstone("2"), upsert(1, "b")]
    assert read(project, topic, *messages) == [(1, "b", 4)]


@pytest.mark.parametrize("shape", ["json", "csv"])
def test_a_rejected_tombstone_is_replayed(project, topic, shape):
    large = 2**40
    topic.define(project, COLUMNS, f"format = '{shape}'")
    values = [upsert(it) if shape == "json" else f"{it},a" for it in (1, large)]
    assert read(project, topic, *values, tombstone(str(large))) == [(1, "a")]
    assert [line for line, _ in rejects(project)] == [1, 2]
    topic.define(project, COLUMNS.replace("INT", "BIGINT"), f"format = '{shape}'")
    project.penstock("run")
    project.penstock("replay", "events")
    assert (rows(project, ALL), rejects(project)) == ([(1, "a")], [])


@pytest.mark.parametrize("to", ["server", "spool", "topic"])
def test_a_relay_passes_tombstones_on(project, new_project, cluster, topic, serve, to):
    if to == "topic":
        core = cluster.topic(2)
        core.define(project, COLUMNS)
        route = f'[[routes]]\ntables = "*"\nto = "kafka"\ntopic = "{core.name}"\n'
    else:
        project.define(f"CREATE TABLE events ({COLUMNS});")
        route = f'[connections.core]\ntype = "penstock"\nurl = "{serve(project).url}"\n'
        route += '[[routes]]\ntables = "*"\nto = "core"\n'
    topic.produce([*map(upsert, range(4)), tombstone("1"), tombstone("2"), upsert(2, "b")])
    topic.produce([tombstone("3")])
    source = f'source = "kafka"\ntable = "events"\ntopic = "{topic.name}"\ngroup = "{topic.name}"\n'
    site, spool = new_project(), 'spool = "spool"\n' * (to == "spool")
    site.write("relay.toml", f"{spool}{cluster.connection()}{route}[[sources]]\n{source}")
    serve(site, "relay", "--config", "relay.toml")
    eventually(lambda: topic.committed() == [8])

    def current():
        project.penstock("run")
        return rows(project, ALL)

    eventually(lambda: current() == [(0, "a"), (2, "b")], current)
    assert rejects(project) == []


def write_changes(path, changes):
    names = ("_op", "id", "name")
    records = [dict(zip(names, it, strict=True)) for it in changes]
    if path.suffix == ".csv":
        lines = (",".join(str(it or "") for it in line) + "\n" for line in [names, *changes])
        path.write_text("".join(lines))
    elif path.suffix == ".avro":
        text = ["null", "string"]
        with path.open("wb") as out:
            fastavro.writer(out, record(_op=text, id=["null", "int"], name=text), records)
    else:
        table = pa.Table.from_pylist(records)
        # As pandas writes a category.
        pq.write_table(table.set_column(0, "_op", table["_op"].dictionary_encode()), path)


@pytest.mark.parametrize("shape", ["csv", "parquet", "avro"])
def test_a_file_deletes_by_op(project, shape):
    project.define(
        "CREATE TABLE events (id INT PRIMARY KEY, name TEXT NOT NULL CHECK (name < 'x'))"
    )
    first = [("insert", key, "a") for key in range(1, 6)]
    second = [("delete", 1, None), ("DELETE", 2, "x"), ("delete", 3, None), ("upsert", 3, "b")]
    second += [("update", 4, "c"), (None, 6, "d"), ("insert", 7, "e"), ("delete", 7, None)]
    second += [("delete", 99, None), ("truncate", 5, "f"), ("delete", None, "a"), (None, 5, None)]
    for name, changes in ((f"first.{shape}", first), (f"second.{shape}", second)):
        write_changes(project.folder / name, changes)
        done = project.attempt("load", "events", name)
    assert "1 inserted, 2 updated, 2 deleted; rejected 3" in output(done)
    expected = [{"id": key, "name": name} for key, name in zip((3, 4, 5, 6), "bcad", strict=True)]
    assert_read_by_all(project, "events", expected)
    named = zip(("`truncate`", "`id`", "`name`"), rejects(project), strict=True)
    assert [reason for word, (_, reason) in named if word not in reason] == []


@pytest.mark.parametrize("shape", ["csv", "parquet"])
def test_a_file_of_deletes_needs_only_the_key(project, shape):
    project.define(f"CREATE TABLE events ({COLUMNS}, a INT, b INT, c INT)")
    project.write("rows.csv", "id,name,a,b,c\n1,a,,,\n2,b,,,\n")
    project.write("deletes.csv", "id,_op\n1,delete\n")
    pq.write_table(pa.table({"id": [1], "_op": ["delete"]}), project.folder / "deletes.parquet")
    for name in ("rows.csv", f"deletes.{shape}"):
        project.penstock("load", "events", name)
    assert rows(project, "SELECT id, name FROM events") == [(2, "b")]


@pytest.mark.parametrize("shape", ["csv", "parquet"])
def test_a_rejected_delete_is_replayed_as_a_delete(project, shape):
    large, path = 2**40, project.folder / f"changes.{shape}"
    write_changes(
        path, [(None, 1, "a"), (None, 2, "a"), (None, large, "b"), ("delete", large, "b")]
    )
    project.define(f"CREATE TABLE events ({COLUMNS})")
    project.penstock("load", "events", path.name)
    project.define(f"CREATE TABLE events ({COLUMNS.replace('INT', 'BIGINT')})")
    project.penstock("run")
    project.penstock("replay", "events")
    assert (rows(project, ALL), rejects(project)) == ([(1, "a"), (2, "a")], [])


def test_exported_changes_rebuild_the_table(project, topic):
    topic.define(project, COLUMNS, views=f"CREATE TABLE copy ({COLUMNS});")
    expected = read(project, topic, upsert(1), upsert(2), tombstone("1"), upsert(2, "b"))
    query = "SELECT id, name, _op FROM events_changes ORDER BY _load, _sequence"
    project.write("changes.csv", project.penstock("sql", "--format", "csv", query).decode())
    project.penstock("load", "copy", "changes.csv")
    assert rows(project, "SELECT * FROM copy") == expected == [(2, "b")]
