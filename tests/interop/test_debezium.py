"""Debezium's change events, by file, request and topic, as JSON and as Avro."""

import io
import itertools
import json
import random
from base64 import b64encode
from contextlib import closing
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import fastavro
import pytest
from confluent_kafka import Producer
from deltalake import DeltaTable
from kafka import REAL_BROKERS, any_cluster, metric, output, rows
from registry import Registry, framed, record
from server import DEADLINE, eventually

UNCHANGED = "__debezium_unavailable_value"
START = datetime(2024, 5, 1, tzinfo=UTC)
COLUMNS = "id INT PRIMARY KEY, name TEXT, body TEXT"
WAYS = ["file", "http", "topic"]


def field(kind, name=None, /, **attributes):
    """A schema of Kafka Connect."""
    return {"type": kind, "optional": True} | ({"name": name} if name else {}) | attributes


def struct(name, /, **fields):
    return field("struct", name, fields=[it | {"field": key} for key, it in fields.items()])


INT, LONG, TEXT = field("int32"), field("int64"), field("string")
FIELDS = {"id": INT, "name": TEXT, "body": TEXT}
SOURCE = struct(
    "io.debezium.connector.Source",
    **dict.fromkeys(["connector", "name", "sequence", "file"], TEXT),
    **dict.fromkeys(["ts_ms", "ts_us", "lsn", "server_id", "pos", "row"], LONG),
)


def envelope(fields):
    row = struct("shop.public.events.Value", **fields)
    parts = {"before": row, "after": row, "source": SOURCE, "op": TEXT, "ts_ms": LONG}
    return struct("shop.public.events.Envelope", **parts)


def as_avro(schema, named):
    """As Confluent's converter writes it. `named` gathers the records that are defined."""
    kind, name, parameters = schema["type"], schema.get("name"), schema.get("parameters")
    if name in named:
        return name
    avro = {"type": {"int16": "int", "int32": "int", "int64": "long"}.get(kind, kind)}
    if kind == "struct":
        named.add(name)
        parts = {it["field"]: ["null", as_avro(it, named)] for it in schema["fields"]}
        avro = record(name, **parts)
        for part, it in zip(avro["fields"], schema["fields"], strict=True):
            if "default" in it:
                part |= {"type": part["type"][::-1], "default": it["default"]}
    elif kind == "array":
        avro["items"] = ["null", as_avro(schema["items"], named)]
    elif kind == "map":
        avro["values"] = ["null", as_avro(schema["values"], named)]
    avro |= {"connect.parameters": parameters} if parameters else {}
    avro |= {"connect.name": name} if name else {}
    match (name or "").removeprefix("org.apache.kafka.connect.data."):
        case "Decimal":
            avro |= {"logicalType": "decimal", "precision": 64, "scale": int(parameters["scale"])}
        case "Date":
            avro["logicalType"] = "date"
        case "Time" | "Timestamp" as word:
            avro["logicalType"] = f"{word.lower()}-millis"
    return avro if len(avro) > 1 else avro["type"]


def as_json(value):
    return json.dumps(value, default=lambda it: b64encode(it).decode())


def postgres(at):
    # The places pass from three digits to four, where the order of text is not that of numbers.
    lsn = 960 + 8 * at
    sequence = json.dumps([str(lsn - 4), str(lsn)], separators=(",", ":"))
    return {"connector": "postgresql", "name": "shop", "lsn": lsn, "sequence": sequence}


def mysql(at):
    # The offset starts again in each file, and both gain a digit.
    file, pos, row = f"mysql-bin.{999_999 + at // 6}", 700 + 150 * (at % 6), at % 2
    server = {"connector": "mysql", "name": "shop", "server_id": 7}
    return server | {"file": file, "pos": pos, "row": row}


class Change(NamedTuple):
    op: str
    at: int
    before: dict | None = None
    after: dict | None = None
    source: dict | None = None
    key: dict | bytes | None = None


def put(at, key, name, body=None, op="u", **source):
    return Change(op, at, None, {"id": key, "name": name, "body": body}, source)


def create(*arguments, **source):
    return put(*arguments, op="c", **source)


def delete(at, key, **source):
    return Change("d", at, {"id": key}, None, source)


def truncate(at):
    return Change("t", at)


def move(at, old, new, name, body=UNCHANGED):
    return [delete(at, old), create(at, new, name, body)]


class Feed:
    """The table `events`, and a connector that writes to it.

    `form` is `bare` or `schema` for JSON, or `avro`. Only `http` has a server from the start.
    """

    def __init__(self, project, serve, topic, registry, way, form, log, fields):
        self.project, self.serve, self.topic, self.registry = project, serve, topic, registry
        self.way, self.form, self.log, self.fields = way, form, log, fields
        self.server, self.numbers, self.ids = None, itertools.count(), {}

    def define(self, columns=COLUMNS, options="", **settings):
        options = ", ".join(filter(None, ["format = 'debezium'", options]))
        if self.way == "topic":
            connection = "" if REAL_BROKERS else "properties.check.crcs = false\n"
            connection += f'schema_registry = "{self.registry.url}"' * (self.form == "avro")
            self.topic.define(self.project, columns, options, connection, **settings)
        else:
            self.project.define(f"CREATE TABLE events ({columns}) WITH ({options});", **settings)
        if self.way == "http" and not self.server:
            self.server = self.serve(self.project)
        return self

    def payload(self, change):
        time = round((START + timedelta(seconds=change.at)).timestamp() * 1000)
        source = self.log(change.at) | {"ts_ms": time} | (change.source or {})
        images = {"before": change.before, "after": change.after}
        return images | {"source": source, "op": change.op, "ts_ms": source["ts_ms"] + 250}

    def encode(self, schema, value):
        if self.form != "avro":
            return as_json({"schema": schema, "payload": value} if self.form == "schema" else value)
        avro = as_avro(schema, set())
        if (text := json.dumps(avro)) not in self.ids:
            self.ids[text] = self.registry.register(avro)
        return framed(self.ids[text], avro, value)

    def messages(self, change):
        image = change.after or change.before
        key = change.key or (image and {"id": image["id"]})
        if isinstance(key, dict):
            parts = {name: self.fields[name] for name in key}
            key = self.encode(struct("shop.public.events.Key", **parts), key)
        value = self.encode(envelope(self.fields), self.payload(change))
        return [{"key": key, "value": it} for it in [value] + [None] * (change.op == "d")]

    def body(self, changes):
        if self.form == "avro":
            out = io.BytesIO()
            fastavro.writer(out, as_avro(envelope(self.fields), set()), map(self.payload, changes))
            return out.getvalue()
        values = (it["value"] or "null" for change in changes for it in self.messages(change))
        return "".join(f"{it}\n" for it in values).encode()

    def send(self, *changes):
        """Gives what the command printed."""
        if self.way == "http":
            self.server.send("events", self.body(changes)).counts()
            return ""
        if self.way == "topic":
            self.topic.produce(it for change in changes for it in self.messages(change))
            return self.command("run")
        # A file is skipped if its content is known, so a replay's has to differ.
        number = next(self.numbers)
        filler = [Change("m", number)] * (number > 0)
        (self.project.folder / f"changes-{number}").write_bytes(self.body([*changes, *filler]))
        return self.command("load", "events", f"changes-{number}")

    def command(self, *arguments):
        done = self.project.attempt(*arguments)
        assert done.returncode == 0, output(done)
        return output(done)

    def flush(self):
        if self.server:
            self.project.penstock("run")

    def restart(self):
        if self.server:
            self.server.kill()
            self.server.start()

    def ask(self, query):
        return (
            list(map(tuple, self.server.rows(query))) if self.server else rows(self.project, query)
        )

    def rows(self, columns="id, name, body"):
        return self.ask(f"SELECT {columns} FROM events ORDER BY 1, 2")

    def reasons(self):
        return [it for (it,) in self.ask("SELECT reason FROM events_rejected ORDER BY _load, line")]

    def assert_holds(self, *expected):
        """Before a flush and after it, and for an outside reader."""
        assert (self.reasons(), self.rows()) == ([], list(expected))
        self.flush()
        stored = DeltaTable(self.project.table("events")).to_pyarrow_table(columns=list(FIELDS))
        assert sorted(tuple(it.values()) for it in stored.to_pylist()) == list(expected)


def _connect(project, serve):
    with closing(any_cluster()) as cluster, closing(Registry()) as registry:

        def connect(way="file", form="bare", log=postgres, fields=FIELDS, partitions=1):
            topic = cluster.topic(partitions) if way == "topic" else None
            return Feed(project, serve, topic, registry, way, form, log, fields)

        yield connect


connect = pytest.fixture(_connect, name="connect")


@pytest.mark.parametrize("form", ["bare", "schema", "avro"])
@pytest.mark.parametrize("way", WAYS)
def test_a_snapshot_and_every_kind_of_change(connect, way, form):
    feed = connect(way, form, mysql if form == "schema" else postgres).define()
    feed.send(*(put(0, key, "first", f"large {key}", op="r") for key in (1, 2, 3, 4)))
    feed.send(
        put(1, 1, "second", UNCHANGED),
        delete(2, 2),
        *move(3, 3, 30, "moved"),
        put(4, 4, None, None),
        create(5, 5, 'é "\\\n', "large 5"),
        put(6, 5, "second", UNCHANGED),
        Change("m", 7),
        delete(8, 99),
    )
    feed.assert_holds(
        (1, "second", "large 1"),
        (4, None, None),
        (5, "second", "large 5"),
        (30, "moved", "large 3"),
    )
    feed.send(create(9, 6, "gone"), truncate(10), create(11, 1, "anew"))
    feed.assert_holds((1, "anew", None))
    if way == "topic":
        assert feed.topic.committed() == [feed.topic.end()]


@pytest.mark.parametrize("log", [postgres, mysql])
@pytest.mark.parametrize("way", WAYS)
def test_replayed_changes_lose(connect, way, log):
    feed = connect(way, log=log).define()
    changes = [create(1, 1, "truncated"), create(2, 2, "truncated"), truncate(3)]
    changes += [create(4, 2, "old", "large"), put(5, 2, "new", UNCHANGED)]
    changes += [create(6, 3, "deleted"), delete(7, 3)]
    changes += [create(8, 4, "old"), delete(9, 4), create(10, 4, "back")]
    changes += [create(11, 5, "old", "moving"), *move(12, 5, 6, "moved")]
    expected = [(2, "new", "large"), (4, "back", None), (6, "moved", "moving")]
    steps = "SELECT _op, id, name, body FROM events_changes ORDER BY _load, _sequence"
    feed.send(*changes, *changes[:6])
    feed.restart()
    feed.assert_holds(*expected)
    before = feed.ask(steps)
    feed.restart()
    for replay in (changes[:9], changes[3:], changes[::-1]):
        feed.send(*replay)
        feed.assert_holds(*expected)
    assert feed.ask(steps) == before
    if way != "file":
        assert b"older" in feed.project.penstock("status")


@pytest.mark.parametrize(("way", "log"), [("file", mysql), ("http", postgres), ("topic", mysql)])
def test_a_connector_that_keeps_going_back(connect, way, log):
    chance, table, changes, states = random.Random(way), {}, [], []
    for at in range(1, 150):
        key, other, roll = chance.randrange(12), chance.randrange(12), chance.random()
        if roll < 0.03:
            step, table = [truncate(at)], {}
        elif key not in table:
            table[key] = (f"name {at}", f"body {at}")
            step = [create(at, key, *table[key])]
        elif roll < 0.25:
            step = [delete(at, key)]
            del table[key]
        elif roll < 0.6 and other not in table:
            table[other] = table.pop(key)
            step = move(at, key, other, table[other][0])
        else:
            table[key] = (f"name {at}", table[key][1])
            step = [put(at, key, f"name {at}", UNCHANGED)]
        changes.append(step)
        states.append([(key, *table[key]) for key in sorted(table)])
    feed, sent = connect(way, log=log).define(), 0
    while sent < len(changes):
        start, sent = max(0, sent - chance.randrange(40)), min(sent + 19, len(changes))
        feed.send(*itertools.chain(*changes[start:sent]))
        assert feed.rows() == states[sent - 1]
        chance.choice([feed.flush, feed.restart, lambda: None])()
    feed.assert_holds(*states[-1])


def test_a_load_counts_what_is_outdated(connect):
    feed = connect().define()
    feed.send(put(5, 1, "new"), delete(6, 2))
    assert "2 outdated" in feed.send(put(1, 1, "old"), put(2, 2, "old"), put(3, 3, "only"))
    feed.assert_holds((1, "new", None), (3, "only", None))


@pytest.mark.parametrize("log", [postgres, mysql])
def test_the_log_orders_changes_and_not_the_clock(connect, log):
    feed, now = connect("http", log=log).define(), 1_700_000_000_000
    feed.send(*(put(at, 1, f"step {at}", ts_ms=now - 1000 * at) for at in (1, 2, 3)))
    feed.send(create(4, 2, "a", ts_ms=now), delete(5, 2, ts_ms=now), create(6, 2, "b", ts_ms=now))
    feed.assert_holds((1, "step 3", None), (2, "b", None))
    backwards = "SELECT count(*) FROM events_history WHERE valid_to <= valid_from"
    current = "SELECT id, name FROM events_history WHERE valid_to IS NULL ORDER BY id"
    assert (feed.ask(backwards), feed.ask(current)) == ([(0,)], [(1, "step 3"), (2, "b")])


@pytest.mark.parametrize("log", [postgres, mysql])
def test_arrival_decides_where_positions_do_not(connect, log):
    feed, nowhere = connect(log=log).define(), {"lsn": None, "file": ""}
    feed.send(*(put(9, key, "first") for key in range(1, 5)), delete(9, 5))
    feed.send(
        put(9, 1, "same place"),
        put(1, 2, "other connector")._replace(source={"name": "rebuilt"}),
        put(1, 3, "no place", **nowhere),
        put(1, 4, "other server")._replace(source=mysql(1) | {"lsn": None, "server_id": 8}),
        create(9, 5, "after its delete"),
    )
    names = ["same place", "other connector", "no place", "other server", "after its delete"]
    assert feed.rows("id, name") == list(enumerate(names, 1))


def test_the_statements_of_a_compressed_transaction_share_a_place(connect):
    # With MySQL's binlog_transaction_compression, `pos` stays and `row` starts again.
    feed = connect(log=mysql).define()
    inserts = [create(1, key, "inserted", row=key) for key in (0, 1, 2)]
    feed.send(*inserts, put(1, 1, "updated", row=0), delete(1, 2, row=0))
    feed.assert_holds((0, "inserted", None), (1, "updated", None))


def test_an_offset_that_is_not_known_orders_nothing(connect):
    # MariaDB 11.4 gives a row event no end, so its start comes out negative.
    feed = connect(log=mysql).define()
    feed.send(put(1, 1, "snapshot", op="r"), put(2, 1, "updated", pos=-60))
    feed.assert_holds((1, "updated", None))


def test_a_transaction_that_was_open_during_the_snapshot_counts(connect):
    feed = connect().define()
    feed.send(*(put(9, key, "snapshot", op="r") for key in (1, 2, 3)))
    later = json.dumps([str(postgres(10)["lsn"]), str(postgres(6)["lsn"])])
    first = json.dumps([None, str(postgres(5)["lsn"])])
    feed.send(put(5, 1, "open", sequence=first), put(6, 2, "open", sequence=later))
    # A change that the snapshot holds.
    feed.send(put(2, 3, "replayed"))
    assert feed.rows("id, name") == [(1, "open"), (2, "open"), (3, "snapshot")]


def test_history_has_the_sources_times(connect):
    feed = connect("http").define()
    exact = START + timedelta(seconds=20, microseconds=7)
    micros = round(START.timestamp()) * 10**6 + 20_000_007
    feed.send(put(0, 1, "a", op="r"), put(10, 1, "b"), put(20, 1, "c", ts_us=micros), delete(30, 1))
    feed.send(create(40, 2, "d"), truncate(50))
    epoch, at = datetime(1970, 1, 1, tzinfo=UTC), lambda it: START + timedelta(seconds=it)
    expected = [("a", epoch, at(10)), ("b", at(10), exact), ("c", exact, at(30))]
    for _ in range(2):
        found = rows(
            feed.project, "SELECT name, valid_from, valid_to FROM events_history ORDER BY 1"
        )
        assert found == [*expected, ("d", at(40), at(50))]
        feed.flush()


@pytest.mark.parametrize("way", WAYS)
def test_a_large_value_follows_its_row_from_key_to_key(connect, way):
    feed = connect(way).define()
    feed.send(create(1, 1, "a", "large a"), create(2, 2, "b", "large b"), create(3, 7, "c", "old"))
    feed.flush()
    swap = [*move(4, 1, 3, "a"), *move(5, 2, 1, "b"), *move(6, 3, 2, "a")]
    feed.send(*swap, put(7, 2, "a2", UNCHANGED), *move(8, 7, 8, "c", "new"))
    feed.assert_holds((1, "b", "large b"), (2, "a2", "large a"), (8, "c", "new"))


def test_a_change_of_key_may_span_partitions(connect):
    feed = connect("topic", partitions=2).define()

    def send(*placed):
        feed.topic.produce(
            it | {"partition": partition}
            for partition, change in placed
            for it in feed.messages(change)
        )
        feed.project.penstock("run")

    send((0, create(1, 1, "a", "large a")), (1, create(2, 2, "b", "large b")))
    # Whichever partition is read first, one of the creates comes before its delete.
    send(*zip((0, 1, 1, 0), [*move(3, 1, 11, "a"), *move(4, 2, 12, "b")], strict=True))
    feed.assert_holds((11, "a", "large a"), (12, "b", "large b"))


def test_a_large_value_that_never_came_is_reported(connect):
    feed = connect("topic").define()
    feed.send(put(1, 1, "no earlier row", UNCHANGED))
    feed.assert_holds((1, "no earlier row", None))
    assert b"REPLICA IDENTITY FULL" in feed.project.penstock("status")


def test_rules_pass_over_unchanged_values(connect):
    body = "body TEXT NOT NULL DEFAULT 'none' CHECK (length(body) < 9)"
    size = "size BIGINT GENERATED ALWAYS AS (length(body))"
    feed = connect().define(f"id INT PRIMARY KEY, name TEXT, {body}, {size}")
    feed.send(create(1, 1, "a", "large"))
    feed.send(put(2, 1, "b", UNCHANGED))
    assert (feed.reasons(), feed.rows("name, body, size")) == ([], [("b", "large", 5)])


def test_a_column_made_of_changed_and_unchanged_values_rejects(connect):
    both = "joined TEXT GENERATED ALWAYS AS (name || body)"
    feed = connect("http").define(f"{COLUMNS}, {both}")
    feed.send(create(1, 1, "a", "b"), put(2, 1, "c", UNCHANGED))
    (reason,) = feed.reasons()
    assert ("`joined`" in reason, feed.rows("name, joined")) == (True, [("a", "ab")])


def test_a_placeholder_needs_no_column(connect):
    feed = connect().define("id INT PRIMARY KEY, name TEXT")
    feed.send(create(1, 1, "a", "large"), put(2, 1, "b", UNCHANGED), *move(3, 1, 2, "c"))
    assert (feed.reasons(), feed.rows("id, name")) == ([], [(2, "c")])


@pytest.mark.parametrize("form", ["bare", "schema", "avro"])
def test_a_delete_without_a_row_has_the_messages_key(connect, form):
    day = field("int32", "io.debezium.time.Date")
    feed = connect("topic", form, fields=FIELDS | {"day": day})
    feed.define("id INT, day DATE, name TEXT NOT NULL, PRIMARY KEY (id, day)")
    keys = [{"id": key, "day": day} for key in (1, 2) for day in (0, 1)]
    feed.send(*(Change("c", 1, None, key | {"name": "a"}, key=key) for key in keys))
    feed.send(Change("d", 2, key=keys[1]), Change("d", 3, key=keys[2]), Change("d", 4))
    assert feed.rows("id, CAST(day AS TEXT)") == [(1, "1970-01-01"), (2, "1970-01-02")]
    (reason,) = feed.reasons()
    assert "REPLICA IDENTITY" in reason


def test_a_delete_with_its_row_needs_nothing_of_the_messages_key(connect):
    keys = [b"1", b'"2"', b"Struct{id=3}", b"\xff", b'{"schema":{"type":"int32"},"payload":5}']
    keys += [b'{"id": 6, "__dbz__physicalTableIdentifier": "shop.a"}', b"null", b'{\r\n"id": 8}']
    feed = connect("topic").define()
    feed.send(*(create(1, key, "a") for key in range(9)))
    feed.send(*(delete(2, at)._replace(key=key) for at, key in enumerate(keys, 1)))
    feed.assert_holds((0, "a", None))


def test_a_deleted_row_may_hold_fillers(connect):
    columns = "id INT PRIMARY KEY, name TEXT NOT NULL CHECK (name <> ''), body DECIMAL(5, 2)"
    feed = connect("http").define(columns)
    feed.send(create(1, 1, "a", 1.5), create(2, 2, "b", 2.5))
    fillers = [{"id": 1, "name": "", "body": ""}, {"id": 2, "name": None, "body": "not a number"}]
    feed.send(*(Change("d", 3, it) for it in fillers))
    deletes = "SELECT name FROM events_changes WHERE _op = 'delete' ORDER BY 1"
    assert (feed.reasons(), feed.rows(), feed.ask(deletes)) == ([], [], [("a",), ("b",)])


@pytest.mark.parametrize("form", ["bare", "schema", "avro"])
def test_a_null_is_not_replaced_by_a_default(connect, form):
    feed = connect(form=form, fields=FIELDS | {"name": field("string", default="theirs")})
    feed.define("id INT PRIMARY KEY, name TEXT DEFAULT 'ours', body TEXT")
    feed.send(create(1, 1, "a"), put(2, 1, None), create(3, 2, None))
    feed.fields = {"id": INT}
    feed.send(Change("c", 4, None, {"id": 3}))
    feed.assert_holds((1, None, None), (2, None, None), (3, "ours", None))


def test_a_topic_may_end_in_a_transaction_marker(connect, serve):
    feed = connect("topic").define()
    producer = feed.topic.cluster.client(Producer, transactional_id=feed.topic.name)
    producer.init_transactions(DEADLINE)
    # The markers leave gaps between the offsets, as compaction does.
    for change in (create(1, 1, "a"), create(2, 2, "b"), delete(3, 1)):
        producer.begin_transaction()
        for message in feed.messages(change):
            producer.produce(feed.topic.name, **message)
        producer.commit_transaction(DEADLINE)
    eventually(lambda: feed.topic.end() == 7)
    feed.server = serve(feed.project)
    feed.server.await_rows("SELECT id FROM events", [[2]])
    eventually(lambda: metric(feed.server, "penstock_topic_lag") == 0)
    feed.assert_holds((2, "b", None))
    assert b"offsets" not in feed.project.penstock("status")


def test_changes_lost_to_retention_are_reported(connect):
    feed = connect("topic").define()
    feed.send(create(1, 1, "a"))
    feed.topic.produce(it for key in (2, 3, 4) for it in feed.messages(create(key, key, "b")))
    feed.topic.delete_before(3)
    assert "offsets 1 to 2 of partition 0 were deleted" in feed.command("run")
    assert feed.rows("id, name") == [(1, "a"), (4, "b")]


def test_a_tombstone_alone_deletes_nothing(connect):
    feed = connect("topic").define()
    feed.topic.produce([*feed.messages(create(1, 1, "a")), {"key": '{"id": 1}', "value": None}])
    feed.topic.produce([{"key": '{"id": 1}', "value": '{"schema": null, "payload": null}'}])
    feed.project.penstock("run")
    feed.assert_holds((1, "a", None))
    assert feed.topic.committed() == [3]


def test_files_are_followed_as_they_grow(connect, project):
    feed = connect().define(options="files = '*.jsonl'")
    project.write("a.jsonl", feed.body([create(1, 1, "a", "large"), create(2, 2, "b")]).decode())
    project.penstock("run")
    project.append("a.jsonl", feed.body([put(5, 1, "c", UNCHANGED), delete(6, 2)]).decode())
    project.write("b.jsonl", feed.body([put(3, 2, "late"), create(4, 3, "d")]).decode())
    project.penstock("run")
    (project.folder / "a.jsonl").unlink()
    project.penstock("run")
    feed.assert_holds((1, "c", "large"), (3, "d", None))


def test_each_bad_event_is_rejected_alone(connect):
    feed = connect("http").define()
    bad = {
        '{"id": 1, "name": "flattened"}': "no `op`",
        '{"op": "x", "after": {"id": 1}}': "unknown `op`",
        '{"op": "u", "after": null}': "no `after`",
        '{"op": "c", "after": {"name": "a"}}': "`id`",
        '{"op": "c", "after": {"id": "one"}}': "`id`",
        '{"op": "d", "before": {"id": "one"}}': "`one`",
        '{"op": "d", "before": null}': "REPLICA IDENTITY",
        '{"op": "c", "after": "{\\"id\\": 1}"}': "`after`",
        '{"op": "c", "after": {"id": 1}, "source": 7}': "`source`",
        '{"op": "c", "after": {"id": 1': "",
        "7": "not a JSON object",
    }
    good = (feed.body([create(at, at + 10, "a")]).decode() for at in itertools.count())
    body = "".join(f"{next(good)}{it}\n" for it in bad)
    assert feed.server.send("events", body).counts() == (len(bad), len(bad), 0)
    found = feed.ask("SELECT raw, reason FROM events_rejected ORDER BY line")
    assert [raw for raw, _ in found] == list(bad)
    assert [(raw, reason) for raw, reason in found if bad[raw] not in reason] == []


def test_a_rows_fields_do_not_pass_for_hidden_columns(connect):
    feed = connect().define()
    fields = {"_op": "delete", "_position": "9" * 30, "_changed_at": "never", "_sequence": "x"}
    feed.send(Change("c", 1, None, {"id": 1, "name": "a"} | fields))
    feed.assert_holds((1, "a", None))
    feed.send(put(2, 1, "b"))
    feed.assert_holds((1, "b", None))


@pytest.mark.parametrize(
    ("way", "form"), [("file", "schema"), ("file", "avro"), ("http", "bare"), ("topic", "avro")]
)
def test_replayed_rejects_keep_their_place_in_the_log(connect, way, form):
    options = "max_rejected = '100%'"
    feed = connect(way, form).define(COLUMNS.replace("name TEXT", "name INT"), options)
    feed.send(*(create(key, key, "1", "large") for key in (1, 2, 3)))
    feed.send(*(put(3 + key, key, "word", UNCHANGED) for key in (1, 2, 3)), create(7, 4, "word"))
    feed.send(put(8, 2, "2", UNCHANGED), delete(9, 3))
    assert (len(feed.reasons()), feed.rows("id, name")) == (4, [(1, 1), (2, 2)])
    feed.define(options=options).project.penstock("run")
    feed.project.penstock("replay", "events")
    feed.assert_holds((1, "word", "large"), (2, "2", "large"), (4, "word", None))


def test_a_rejected_delete_is_replayed_with_its_messages_key(connect):
    feed = connect("topic").define("key INT PRIMARY KEY, name TEXT, body TEXT")
    feed.send(create(1, 1, "a"), create(2, 2, "b"), Change("d", 3, key={"id": 1}))
    assert len(feed.reasons()) == 3
    feed.define(COLUMNS.replace("KEY", "KEY WITH (renamed_from = 'key')")).project.penstock("run")
    feed.project.penstock("replay", "events")
    feed.assert_holds((2, "b", None))


@pytest.mark.parametrize("form", ["schema", "avro"])
def test_the_sources_columns_change(connect, form):
    feed = connect("topic", form, fields={"id": INT, "name": TEXT}).define()
    feed.topic.produce(feed.messages(Change("c", 1, None, {"id": 1, "name": "a"})))
    feed.fields = {"body": TEXT, "id": LONG, "more": INT}
    feed.send(Change("c", 2, None, {"body": "b", "id": 2, "more": 3}))
    feed.assert_holds((1, "a", None), (2, None, "b"))
    assert feed.ask("SELECT _extra FROM events_changes WHERE id = 2") == [('{"more":3}',)]


@pytest.mark.parametrize("form", ["schema", "avro"])
def test_a_relay_carries_changes_with_their_keys(connect, new_project, serve, form):
    site, core = connect("topic", form), connect("http").define()
    changes = [create(1, 1, "a", "large"), create(2, 2, "b"), put(3, 1, "c", UNCHANGED)]
    changes += [Change("d", 4, key={"id": 2}), put(2, 2, "b")]
    site.topic.produce(it for change in changes for it in site.messages(change))
    is_avro, folder = form == "avro", new_project()
    folder.write(
        "relay.toml",
        site.topic.cluster.connection(f'schema_registry = "{site.registry.url}"' * is_avro)
        + f'[connections.core]\ntype = "penstock"\nurl = "{core.server.url}"\n'
        + '[[routes]]\ntables = "*"\nto = "core"\n[[sources]]\nsource = "kafka"\ntable = "events"\n'
        + f'topic = "{site.topic.name}"\ngroup = "{site.topic.name}"\n'
        + 'format = "avro"\n' * is_avro,
    )
    serve(folder, "relay", "--config", "relay.toml")
    eventually(lambda: site.topic.committed() == [6])
    core.assert_holds((1, "c", "large"))
