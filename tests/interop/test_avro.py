"""Avro from fastavro: in container files, and in topics with Confluent's framing."""

import gzip
import io
import json
import math
import random
import struct
from contextlib import closing
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import fastavro
import pyarrow as pa
import pytest
from kafka import any_cluster, await_numbers, numbers, output, rows, status
from registry import Registry, encoded, framed, record
from server import eventually, keyed

SECRET = "correct-horse-battery"
NUMBERED = record(n="long", note="string")
MARKER = b"0123456789abcdef"


def logical(base, name, /, **attributes):
    return {"type": base, "logicalType": name, **attributes}


def array(items):
    return {"type": "array", "items": items}


def single(number):
    return struct.unpack("f", struct.pack("f", number))[0]


BYTES = [b"", b"text", b"\xff\0\x80", rb"\x41", rb"\xzz", b"\0", b"null", bytes(range(256))]
TIMES = [
    datetime(1970, 1, 1, tzinfo=UTC),
    datetime(1969, 12, 31, 23, 59, 59, 999000, UTC),
    datetime(1900, 2, 28, 1, 2, 3, 4000, UTC),
    datetime(1, 1, 2, tzinfo=UTC),
    datetime(9999, 12, 30, tzinfo=UTC),
]
MICROS = [*TIMES, datetime(1969, 12, 31, 23, 59, 59, 999999, UTC)]
SPECIAL = [0.0, -0.0, math.nan, math.inf, -math.inf]
POINT = record("Point", x="double", tag=["null", "bytes"], on=logical("int", "date"))
TREE = record("Tree", value="long", children=array("Tree"), next=["null", "Tree"])
LEAF = {"value": 2, "children": [], "next": None}
SHAPES = [record("Circle", radius="int"), record("Square", side="int")]
ID = UUID("123e4567-e89b-12d3-a456-426614174000")

# For each field: its Avro type, its column's type, the values, and what they are stored as.
TYPES = {
    "flag": ("boolean", "BOOLEAN", [True, False]),
    "small": ("int", "INT", [0, -1, 2**31 - 1, -(2**31)]),
    "large": ("long", "BIGINT", [0, 2**53 + 1, 2**63 - 1, -(2**63)]),
    "single": ("float", "REAL", [*SPECIAL, *map(single, [0.1, 3.4e38, 1e-45, 7.038531e-26])]),
    "twice": ("double", "DOUBLE", [*SPECIAL, 0.1, 5e-324, 1.7976931348623157e308]),
    "words": ("string", "TEXT", ["", 'é"\\\n\0\u2028😀', "null", rb"\x41".decode(), " a "]),
    "raw": ("bytes", "BINARY", BYTES),
    "four": ({"type": "fixed", "name": "Four", "size": 4}, "BINARY", [b"abcd", b"\xff\0\0\1"]),
    "suit": ({"type": "enum", "name": "Suit", "symbols": ["A", "B"]}, "TEXT", ["A", "B"]),
    "maybe": (["null", "string"], "TEXT", [None, "", "a"]),
    "maybe_last": (["long", "null"], "BIGINT", [None, 0]),
    "longs": (array(["null", "long"]), "ARRAY<BIGINT>", [[], [1, None, -1], list(range(200))]),
    "blobs": (array("bytes"), "ARRAY<BINARY>", [BYTES]),
    "grid": (array(array("double")), "ARRAY<ARRAY<DOUBLE>>", [[[], [math.nan, 1.5]]]),
    "point": (
        ["null", POINT],
        'STRUCT<x DOUBLE, tag BINARY, "on" DATE>',
        [None, {"x": -math.inf, "tag": b"\xfe", "on": date(1950, 1, 1)}],
    ),
    "counts": ({"type": "map", "values": "long"}, "JSON", [{}, {"a": 1, 'é"': -(2**63), "": 0}]),
    "either": (["null", "long", "string"], "JSON", [None, 1, "1", "plain", "{}"]),
    "shape": (SHAPES, "JSON", [{"radius": 1}, {"side": 2}]),
    "tree": (TREE, "JSON", [LEAF, {"value": 1, "children": [LEAF, LEAF], "next": LEAF}]),
    "price": (
        logical("bytes", "decimal", precision=9, scale=2),
        "DECIMAL(9, 2)",
        [Decimal(it) for it in ["-1.50", "1.28", "-0.01", "0.00", "-1.28", "9999999.99"]],
    ),
    "wide": (
        logical("fixed", "decimal", name="Wide", size=16, precision=38, scale=18),
        "DECIMAL(38, 18)",
        [Decimal(it) for it in [f"-{'9' * 20}.{'9' * 18}", "1E-18", "-1E-18"]],
    ),
    "id": (logical("string", "uuid"), "TEXT", [ID], [str(ID)]),
    "id_bytes": (logical("fixed", "uuid", name="Id", size=16), "TEXT", [ID.bytes], [str(ID)]),
    "day": (logical("int", "date"), "DATE", [it.date() for it in TIMES]),
    "clock": (
        logical("int", "time-millis"),
        "TEXT",
        [time(0), time(23, 59, 59, 999000)],
        ["00:00:00", "23:59:59.999"],
    ),
    "fine_clock": (logical("long", "time-micros"), "TEXT", [time(1, 2, 3, 4)], ["01:02:03.000004"]),
    "millis": (logical("long", "timestamp-millis"), "TIMESTAMP", TIMES),
    "micros": (logical("long", "timestamp-micros"), "TIMESTAMP", MICROS),
    "nanos": (logical("long", "timestamp-nanos"), "TIMESTAMP", [0, -1], [MICROS[0], MICROS[-1]]),
    "wall": (
        logical("long", "local-timestamp-millis"),
        "TIMESTAMP",
        [it.replace(tzinfo=None) for it in TIMES],
        TIMES,
    ),
    "span": (
        logical("fixed", "duration", name="Span", size=12),
        "JSON",
        [struct.pack("<3I", 1, 2, 2**32 - 1)],
        [{"months": 1, "days": 2, "milliseconds": 2**32 - 1}],
    ),
    "custom": (logical("long", "not-in-the-specification"), "BIGINT", [7]),
}
EVERY_TYPE = record(n="long", **{name: it[0] for name, it in TYPES.items()})
EVERY_COLUMN = ", ".join(["n BIGINT", *(f"{name} {it[1]}" for name, it in TYPES.items())])
EVERY_VALUE = [
    {"n": n} | {name: it[2][n % len(it[2])] for name, it in TYPES.items()} for n in range(10)
]


def assert_holds_every_value(project, names=TYPES):
    assert rows(project, "SELECT reason FROM events_rejected") == []
    stored = project.sql("SELECT * FROM events ORDER BY n")
    for name in names:
        _, column_type, *_, values = TYPES[name]
        found = stored[name].to_pylist()
        if column_type == "JSON":
            found = [it and json.loads(it) for it in found]
        if column_type == "TIMESTAMP":
            found = [it.astimezone(UTC) for it in found]
        # As text, NaN equals itself and the zeros differ.
        expected = [values[n % len(values)] for n in range(len(EVERY_VALUE))]
        assert (name, repr(found)) == (name, repr(expected))


def container(schema, records, codec="null", **options):
    if codec == "zstandard":
        # fastavro would need one more package for it.
        blocks = fastavro.block_reader(io.BytesIO(container(schema, records, **options)))
        packed = ((it.num_records, pa.compress(it.bytes_.read(), "zstd", True)) for it in blocks)
        return handmade(schema, *packed, codec=codec)
    out = io.BytesIO()
    fastavro.writer(out, schema, records, codec, sync_marker=MARKER, **options)
    return out.getvalue()


def handmade(schema, *blocks, codec="null"):
    """For what fastavro would refuse to write. A block is its count of records, and its bytes."""
    header = {"avro.schema": json.dumps(schema), "avro.codec": codec}
    parts = [b"Obj\1" + encoded({"type": "map", "values": "string"}, header)]
    parts += [encoded("long", count) + encoded("bytes", data) for count, data in blocks]
    return b"".join(part + MARKER for part in parts)


def numbered(span, **options):
    records = ({"n": n, "note": "x" * 20} for n in span)
    return container(NUMBERED, records, sync_interval=200, **options)


def put(project, name, content):
    (project.folder / name).write_bytes(content)


@pytest.fixture
def topic():
    with closing(any_cluster()) as cluster:
        yield cluster.topic()


@pytest.fixture
def registry():
    with closing(Registry()) as registry:
        yield registry


def define(project, topic, registry, columns="n BIGINT", options="", connection="", path=""):
    connection = f'schema_registry = "{registry.url}{path}"\n{connection}'
    topic.define(project, columns, f"format = 'avro'{options}", connection)


def produce(topic, registry, schema, *values):
    number = registry.register(schema)
    topic.produce(framed(number, schema, value) for value in values)


def test_every_type_in_a_file(project):
    project.define(f"CREATE TABLE events ({EVERY_COLUMN}) WITH (files = '*.avro');")
    put(project, "events.avro", container(EVERY_TYPE, EVERY_VALUE))
    project.penstock("run")
    assert_holds_every_value(project)


def test_every_type_is_inferred(project):
    put(project, "events.avro", container(EVERY_TYPE, EVERY_VALUE))
    project.penstock("init", "events.avro")
    project.penstock("run")
    assert_holds_every_value(project, TYPES.keys() - {"tree"})
    # A type is a struct until it recurs.
    ((tree,),) = rows(project, "SELECT tree FROM events WHERE n = 1")
    assert (tree["value"], json.loads(tree["next"])) == (1, LEAF)
    assert [json.loads(it) for it in tree["children"]] == [LEAF, LEAF]


def test_every_type_in_a_topic_and_parsed_again(project, topic, registry):
    produce(topic, registry, EVERY_TYPE, *EVERY_VALUE)
    define(project, topic, registry, EVERY_COLUMN, ", keep_raw = true")
    project.penstock("run")
    assert_holds_every_value(project)
    project.penstock("replay", "events", "--reparse")
    assert_holds_every_value(project)


@pytest.mark.parametrize("way", ["file", "topic"])
def test_every_type_is_replayed_from_the_rejects(project, topic, registry, way):
    put(project, "events.avro", container(EVERY_TYPE, EVERY_VALUE))
    produce(topic, registry, EVERY_TYPE, *EVERY_VALUE)
    for columns in (EVERY_COLUMN.replace("n BIGINT", "n BIGINT CHECK (n < 0)", 1), EVERY_COLUMN):
        if way == "file":
            options = "files = '*.avro', max_rejected = '100%'"
            project.define(f"CREATE TABLE events ({columns}) WITH ({options});")
        else:
            define(project, topic, registry, columns)
        project.penstock("run")
    assert numbers(project) == []
    project.penstock("replay", "events")
    assert_holds_every_value(project)


@pytest.mark.parametrize("options", ["", ", format = 'avro'"])
def test_every_type_fills_new_columns_from_extra(project, options):
    put(project, "events.avro", container(EVERY_TYPE, EVERY_VALUE))
    for columns in ("n BIGINT", EVERY_COLUMN):
        project.define(f"CREATE TABLE events ({columns}) WITH (files = '*.avro'{options});")
        project.penstock("run")
    assert_holds_every_value(project)


def test_every_codec_by_every_way_in(project, serve):
    project.define("CREATE TABLE events (n BIGINT) WITH (files = 'data-*');")
    server, spans = serve(project), (range(n, n + 50) for n in range(0, 1000, 50))
    for codec in ("null", "deflate", "snappy", "zstandard"):
        put(project, f"data-{codec}.avro", numbered(next(spans), codec=codec))
        put(project, f"data-{codec}.avro.gz", gzip.compress(numbered(next(spans), codec=codec)))
        put(project, codec, numbered(next(spans), codec=codec))
        project.penstock("load", "events", codec)
        body, headers = numbered(next(spans), codec=codec), {"Content-Type": "application/avro"}
        assert server.send("events", body, headers | keyed(codec)).counts() == (50, 0, 0)
        assert server.send("events", body, headers | keyed(codec)).counts() == (0, 0, 50)
        assert server.send("events", numbered(next(spans), codec=codec)).counts() == (50, 0, 0)
    await_numbers(server, range(1000))


def test_a_file_is_queried_in_place_and_loaded_from_a_pipe(project):
    put(project, "events.avro", numbered(range(100), codec="snappy"))
    assert rows(project, "SELECT sum(n) FROM 'events.avro'") == [(sum(range(100)),)]
    project.define("CREATE TABLE events (n BIGINT);")
    done = project.attempt("load", "events", "-", stdin=numbered(range(5)))
    assert (done.returncode, numbers(project)) == (0, list(range(5)))


def test_a_local_time_is_in_the_projects_zone(project):
    schema = record(wall=logical("long", "local-timestamp-micros"))
    put(project, "a.avro", container(schema, [{"wall": datetime(2024, 7, 1, 12)}]))
    sql = "CREATE TABLE events (wall TIMESTAMP) WITH (files = '*.avro');"
    project.define(sql, timezone="Europe/Berlin")
    project.penstock("run")
    assert rows(project, "SELECT wall FROM events") == [(datetime(2024, 7, 1, 10, tzinfo=UTC),)]


def test_names_that_sql_does_not_tell_apart_are_inferred(project):
    value = {"id": 1, "ID": 2, "_source": 3, "select": 4, "userName": 5}
    put(project, "events.avro", container(record(**dict.fromkeys(value, "int")), [value]))
    project.penstock("init", "events.avro")
    project.penstock("run")
    (row,) = project.jsonl("SELECT * FROM events")
    extra = json.loads(rows(project, "SELECT _extra FROM events")[0][0] or "{}")
    assert sorted(it for it in [*row.values(), *extra.values()] if type(it) is int) == [
        1,
        2,
        3,
        4,
        5,
    ]


@pytest.mark.parametrize(
    "field",
    [
        {"type": ["int", "null"], "default": None},
        {"type": "int", "default": None},
        {"type": "int", "default": "0"},
        {"type": {"type": "int", "connect.type": "int16"}, "aliases": ["old-name"]},
        {"type": logical("int", "decimal", precision=2)},
        {"type": logical("int", "timestamp-millis")},
        {"name": "with-hyphen", "type": "int"},
    ],
    ids=str,
)
def test_flaws_of_a_schema_that_do_not_bear_on_reading(project, field):
    schema = record(n="long")
    schema["fields"].append({"name": "other"} | field)
    branch = b"\0" if isinstance(field["type"], list) else b""
    content = handmade(schema, (1, b"\x02" + branch + b"\x04"))
    put(project, "events.avro", content)
    assert rows(project, "SELECT * FROM 'events.avro'") == [(1, 2)]


def test_blocks_with_sizes_and_blocks_without_records(project):
    sized_array = b"\x03\x04\x02\x04" + b"\x02\x06" + b"\0"
    content = handmade(record(items=array("int")), (0, b""), (1, sized_array), (0, b""))
    assert list(fastavro.reader(io.BytesIO(content))) == [{"items": [1, 2, 3]}]
    put(project, "events.avro", content)
    assert rows(project, "SELECT * FROM 'events.avro'") == [([1, 2, 3],)]


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (logical("long", "timestamp-millis"), 0, 2**63 - 1),
        (logical("int", "date"), 0, 2**31 - 1),
        (logical("int", "time-millis"), 0, 86_400_000),
        ("string", b"a", b"\xff"),
    ],
    ids=["timestamp", "date", "time", "string"],
)
def test_a_value_that_cannot_be_stored_does_not_stop_its_file(project, kind, good, bad):
    plain = record(n="long", value="bytes" if kind == "string" else "long")
    data = b"".join(encoded(plain, {"n": n, "value": it}) for n, it in enumerate([good, bad, good]))
    put(project, "a.avro", handmade(record(n="long", value=kind), (3, data)))
    project.define("CREATE TABLE events (n BIGINT, value TEXT) WITH (files = '*.avro');")
    project.penstock("run")
    assert {0, 2} <= set(numbers(project))
    assert len(numbers(project)) + status(project)["rejected"] == 3


def test_a_file_that_grows_adds_only_its_new_records(project):
    project.define("CREATE TABLE events (n BIGINT) WITH (files = '*.avro');")
    put(project, "a.avro", numbered([], codec="deflate"))
    project.penstock("run")
    for first in (0, 30):
        with (project.folder / "a.avro").open("a+b") as file:
            fastavro.writer(file, None, ({"n": n, "note": ""} for n in range(first, first + 30)))
        project.penstock("run")
        assert numbers(project) == list(range(first + 30))


def test_a_file_that_is_cut_off_is_loaded_once_it_is_whole(project):
    project.define("CREATE TABLE events (n BIGINT) WITH (files = '*.avro');")
    content = numbered(range(100))
    for length in (30, len(content) // 2, len(content) - 1):
        put(project, "a.avro", content[:length])
        done = project.attempt("run")
        assert done.returncode == 1
        assert "a.avro" in output(done)
        assert "cut off" in output(done)
    assert numbers(project) == []
    put(project, "a.avro", content)
    project.penstock("run")
    assert numbers(project) == list(range(100))


def test_damaged_files_are_refused_whole(project, serve):
    project.define("CREATE TABLE events (n BIGINT);")
    server, one, snappy = serve(project), b"\x02\0", numbered(range(50), codec="snappy")
    damaged = {
        "marker": numbered(range(50))[:-1] + b"?",
        "checksum": snappy[:-17] + bytes([snappy[-17] ^ 1]) + MARKER,
        "too few records": handmade(NUMBERED, (2, one)),
        "too many records": handmade(NUMBERED, (1, one * 2)),
        "negative count": handmade(NUMBERED, (-1, one)),
        "huge block": handmade(NUMBERED) + b"\x02" + encoded("long", 2**62),
        "endless array": handmade(record(a=array("null")), (1, encoded("long", 2**62))),
        "endless record": handmade(record(next="Event"), (1, b"\0")),
        "schema": handmade({"type": "nothing"}),
        "bzip2": numbered(range(5), codec="bzip2"),
        "empty snappy": handmade(NUMBERED, (1, b""), codec="snappy"),
        "bad deflate": handmade(NUMBERED, (1, b"\xff" * 9), codec="deflate"),
        "bad zstandard": handmade(NUMBERED, (1, b"\xff" * 9), codec="zstandard"),
    }
    replies = {name: server.send("events", body) for name, body in damaged.items()}
    assert {name: it.status for name, it in replies.items()} == dict.fromkeys(damaged, 400)
    assert "`bzip2`" in replies["bzip2"].json()["error"]
    assert server.value("SELECT count(*) FROM events") == 0


def test_random_damage_never_breaks_a_server(project, serve):
    project.define(f"CREATE TABLE events ({EVERY_COLUMN});")
    server, chance, accepted = serve(project), random.Random(1), 0
    for codec in ("null", "deflate", "snappy", "zstandard"):
        content = container(EVERY_TYPE, EVERY_VALUE[:2], codec=codec)
        for _ in range(40):
            body = bytearray(content)
            start = chance.choice([4, content.index(MARKER)])
            body[chance.randrange(start, len(body))] = chance.randrange(256)
            reply = server.send("events", bytes(body))
            assert reply.status in (200, 400), reply.body
            accepted += reply.json().get("accepted", 0)
    assert server.value("SELECT count(*) FROM events") == accepted


def test_fields_match_columns_across_versions(project, topic, registry):
    versions = [
        (record(n="int", price="float", old="string"), {"n": 0, "price": 1.5, "old": "a"}),
        (record(new="string", n="long", price="double"), {"new": "b", "n": 2**40, "price": 0.1}),
        (record(n="long", new=["null", "bytes"], more="int"), {"n": 2**41, "new": None, "more": 1}),
    ]
    ids = [registry.register(schema) for schema, _ in versions]
    topic.produce([framed(it, *version) for it, version in zip(ids, versions, strict=True)] * 2)
    define(project, topic, registry, "n BIGINT, price DOUBLE, old TEXT, new TEXT DEFAULT 'none'")
    project.penstock("run")
    assert rows(project, "SELECT n, price, old, new, _extra FROM events ORDER BY n") == [
        *[(0, 1.5, "a", "none", None)] * 2,
        *[(2**40, 0.1, None, "b", None)] * 2,
        *[(2**41, None, None, None, '{"more":1}')] * 2,
    ]
    assert registry.requests == len(versions)


def test_schemas_refer_to_others(project, topic, registry):
    unit = {"type": "enum", "name": "shop.Unit", "symbols": ["EUR", "USD"]}
    money = record("shop.Money", cents="long", unit="Unit")
    schema = record("shop.Order", n="long", paid="Money", unit="shop.Unit")
    registry.register(unit, "types/unit é")
    registry.register(money, "money", {"shop.Unit": "types/unit é"})
    number = registry.register(
        schema, references={"shop.Money": "money", "shop.Unit": "types/unit é"}
    )
    whole = record(n="long", paid=record("shop.Money", cents="long", unit=unit), unit="shop.Unit")
    paid = {"cents": -5, "unit": "USD"}
    topic.produce([framed(number, whole, {"n": 1, "paid": paid, "unit": "EUR"})])
    define(project, topic, registry, "n BIGINT, paid STRUCT<cents BIGINT, unit TEXT>, unit TEXT")
    project.penstock("run")
    assert rows(project, "SELECT reason FROM events_rejected") == []
    assert rows(project, "SELECT n, paid, unit FROM events") == [(1, paid, "EUR")]


def test_a_subject_may_be_a_union_of_references(project, topic, registry):
    kinds = [record("Opened", n="long"), record("Closed", why="string", n="long")]
    for kind in kinds:
        registry.register(kind, kind["name"])
    names = ["Opened", "Closed"]
    number = registry.register(names, references={it: it for it in names})
    values = [("Opened", {"n": 0}), ("Closed", {"why": "", "n": 1})]
    topic.produce(framed(number, kinds, value) for value in values)
    define(project, topic, registry)
    project.penstock("run")
    assert rows(project, "SELECT reason FROM events_rejected") == []
    assert numbers(project) == [0, 1]


def test_each_bad_message_is_rejected_with_its_bytes(project, topic, registry):
    number, other = registry.register(NUMBERED), registry.register({}, kind="JSON")
    good = framed(number, NUMBERED, {"n": 1, "note": "note"})
    bad = {
        b'{"n": 2}': "not Avro in Confluent's framing",
        b"\0\0": "not Avro in Confluent's framing",
        b"\0\xff\xff\xff\xff\x02": "the registry has no schema",
        framed(other, "int", 1): "is JSON, not Avro",
        good[:5]: "cut off",
        good[:-1]: "cut off",
        good + b"\n": "left over",
    }
    topic.produce(it for value in bad for it in (value, good, None))
    define(project, topic, registry)
    project.penstock("run")
    assert numbers(project) == [1] * len(bad)
    found = rows(project, "SELECT raw, _raw_bytes, reason FROM events_rejected ORDER BY line")
    assert [exact or raw.encode() for raw, exact, _ in found] == list(bad)
    for (*_, reason), expected in zip(found, bad.values(), strict=True):
        assert expected in reason


def test_a_string_that_is_not_utf8_rejects_its_message(project, topic, registry):
    good = framed(registry.register(NUMBERED), NUMBERED, {"n": 1, "note": "note"})
    topic.produce([good[:-1] + b"\xff", good])
    define(project, topic, registry, "n BIGINT, note TEXT")
    project.penstock("run")
    assert rows(project, "SELECT note FROM events") == [("note",)]
    ((exact, reason),) = rows(project, "SELECT _raw_bytes, reason FROM events_rejected")
    assert b"not\xff" in exact
    assert "UTF-8" in reason


def test_replay_does_not_blame_json_for_an_unknown_schema(project, topic, registry):
    topic.produce([framed(1, NUMBERED, {"n": 1, "note": "a"})])
    define(project, topic, registry)
    project.penstock("run")
    project.penstock("replay", "events")
    assert rows(project, "SELECT reason FROM events_rejected") == [
        ("the registry has no schema 1",)
    ]


def test_a_schema_that_is_registered_late_is_found(project, topic, registry, serve):
    define(project, topic, registry)
    server = serve(project)
    topic.produce([framed(1, NUMBERED, {"n": 0, "note": ""})])
    server.await_rows("SELECT count(*) FROM events_rejected", [[1]])
    produce(topic, registry, NUMBERED, {"n": 1, "note": ""})
    await_numbers(server, [1])


def test_a_registry_that_is_down_rejects_nothing(project, topic, registry, serve):
    define(project, topic, registry)
    server = serve(project)
    for n, outage in enumerate(["hang up", 50001]):
        registry.outage = outage
        produce(topic, registry, NUMBERED, {"n": n, "note": ""})
        eventually(lambda: "the schema registry at" in (status(project)["held_back_by"] or ""))
        registry.outage = None
        await_numbers(server, range(n + 1))
        eventually(lambda: "registry" not in (status(project)["held_back_by"] or ""))
    assert server.value("SELECT count(*) FROM events_rejected") == 0


def test_a_wrong_address_or_password_rejects_nothing(project, topic, registry, monkeypatch):
    registry.login = f"reader:{SECRET}:é"
    produce(topic, registry, NUMBERED, {"n": 1, "note": ""})
    login = 'schema_registry_username = "reader"\nschema_registry_password = "${PASSWORD}"'
    for path, password, message in [("", SECRET, "401"), ("/wrong", f"{SECRET}:é", "404")]:
        monkeypatch.setenv("PASSWORD", password)
        define(project, topic, registry, connection=login, path=path)
        done = project.attempt("run")
        assert done.returncode == 1
        assert f"it answers {message}" in output(done)
        assert SECRET not in output(done)
    define(project, topic, registry, connection=login, path="/")
    project.penstock("run")
    assert (numbers(project), status(project)["rejected"]) == ([1], 0)


def test_a_password_in_the_registrys_address_is_refused_and_not_shown(project, topic, registry):
    url = registry.url.replace("//", f"//reader:{SECRET}@")
    topic.define(project, options="format = 'avro'", connection=f'schema_registry = "{url}"')
    said = output(project.attempt("run"))
    assert "`schema_registry_username`" in said
    assert SECRET not in said
