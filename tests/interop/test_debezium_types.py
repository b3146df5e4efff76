"""Debezium's encodings of values. Each is worked out here from the value that it stands for."""

import json
from base64 import b64encode
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from hashlib import md5
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from kafka import rows
from test_debezium import INT, LONG, TEXT, UNCHANGED, Change, _connect, field, struct

connect = pytest.fixture(_connect, name="connect")

ZONE = ZoneInfo("America/New_York")
EPOCH = datetime(1970, 1, 1)
MILLI, MICRO = timedelta(milliseconds=1), timedelta(microseconds=1)
BYTES = field("bytes")
ANY_SCALE = struct("io.debezium.data.VariableScaleDecimal", scale=INT, value=BYTES)
JSON = field("string", "io.debezium.data.Json")


def timed(name, kind="int64"):
    return field(kind, f"io.debezium.time.{name}")


def kafkas(name, kind, **parameters):
    attributes = {"parameters": parameters} if parameters else {}
    return field(kind, f"org.apache.kafka.connect.data.{name}", **attributes)


def decimal(scale):
    return kafkas("Decimal", "bytes", scale=str(scale))


def bits(length):
    return field("bytes", "io.debezium.data.Bits", parameters={"length": str(length)})


def array(items):
    return field("array", items=items)


def unscaled(text):
    """As Java's `BigInteger.toByteArray`."""
    number = int(text.replace(".", ""))
    return number.to_bytes((number if number >= 0 else ~number).bit_length() // 8 + 1, signed=True)


def any_scale(text):
    return {"scale": len(text.partition(".")[2]), "value": unscaled(text)}


def decimals(*texts, encode=unscaled):
    return [(encode(it), Decimal(it)) for it in texts]


def walls(unit, *times, factor=1):
    """A wall clock's reading is sent as if it were in UTC."""
    return [
        ((it - EPOCH) // unit * factor, it.replace(tzinfo=ZONE).astimezone(UTC)) for it in times
    ]


def same(*values):
    return [(it, it) for it in values]


DAYS = [date(1970, 1, 1), date(1969, 12, 31), date(2024, 2, 29), date(1, 1, 1), date(9999, 12, 31)]
DATES = [((it - EPOCH.date()).days, it) for it in DAYS]
# In winter, in summer, before 1970, and in the hour that comes twice.
TIMES = [datetime(2024, 1, 2, 3, 4, 5, 6000), datetime(2024, 7, 1, 23, 59, 59, 999000)]
TIMES += [datetime(1955, 11, 5, 6, 0, 0, 1000), datetime(2024, 11, 3, 1, 30)]
FINE = [it + 7 * MICRO for it in TIMES]
ZONED = ["2024-07-01T12:00:00Z", "2024-07-01T12:00:00.123456Z", "1969-12-31T23:59:59.5+02:00"]
BLOBS = same(b"", b"text", b"\xff\0\x80", rb"\x41", b"AAAA", bytes(range(256)))
DOCUMENTS = ['{"a": [1, null, "é"]}', "[]", '"text"', "1.50", "true", '{\n"a": 1}']
MILLIS_OF_DAY = [(0, "00:00:00"), (45_296_789, "12:34:56.789")]
POINT = struct("io.debezium.data.geometry.Point", x=field("double"), wkb=BYTES, srid=INT)
LINE = struct("shop.Line", price=decimal(2), day=timed("Date", "int32"), tags=array(BYTES))

# For each field: its schema, its column's type, and pairs of what is sent and what is stored.
# The column's type is enough to read these.
PLAIN = {
    "flag": (field("boolean"), "BOOLEAN", same(True, False)),
    "tiny_flag": (field("int16"), "BOOLEAN", [(1, True), (0, False)]),
    "large": (LONG, "BIGINT", same(2**63 - 1, -(2**63), 2**53 + 1)),
    "twice": (field("double"), "DOUBLE", same(0.1, -1e300)),
    "words": (TEXT, "TEXT", same("", "AAAA", 'é"\\\n\0😀', "null", "avro:00", f"{UNCHANGED}!")),
    "price": (
        decimal(2),
        "DECIMAL(12, 2)",
        decimals("-1.50", "1.28", "-0.01", "0.00", "-1.28", "9999999999.99", "655.36"),
    ),
    "wide": (
        decimal(10),
        "DECIMAL(38, 10)",
        decimals(*(f"{s}{'9' * 28}.{'9' * 10}" for s in "+-")),
    ),
    "unsigned": (decimal(0), "DECIMAL(20, 0)", decimals(str(2**64 - 1))),
    "as_double": (field("double"), "DECIMAL(9, 2)", [(1.1, Decimal("1.10"))]),
    "as_string": (TEXT, "DECIMAL(9, 2)", decimals("12.5", "-123", "7", "1234.50", encode=str)),
    "any_scale": (
        ANY_SCALE,
        "DECIMAL(38, 18)",
        decimals("0", "-1.5", "3.141592653589793238", "1" + "0" * 19, encode=any_scale),
    ),
    "any_double": (ANY_SCALE, "DOUBLE", [(any_scale("-2.25"), -2.25)]),
    "day": (timed("Date", "int32"), "DATE", DATES),
    "kafkas_day": (kafkas("Date", "int32"), "DATE", DATES),
    "millis": (
        timed("Timestamp"),
        "TIMESTAMP",
        walls(MILLI, *TIMES, EPOCH, datetime(9999, 12, 31)),
    ),
    "micros": (timed("MicroTimestamp"), "TIMESTAMP", walls(MICRO, *FINE, datetime(9999, 12, 31))),
    "nanos": (timed("NanoTimestamp"), "TIMESTAMP", walls(MICRO, *FINE, factor=1000)),
    "kafkas_millis": (kafkas("Timestamp", "int64"), "TIMESTAMP", walls(MILLI, *TIMES)),
    "zoned": (
        timed("ZonedTimestamp", "string"),
        "TIMESTAMP",
        [(it, datetime.fromisoformat(it)) for it in ZONED],
    ),
    "zoned_time": (timed("ZonedTime", "string"), "TEXT", same("10:15:30.5Z")),
    "raw_time": (timed("MicroTime"), "BIGINT", same(45_296_000_001)),
    "raw_nanos": (timed("NanoTime"), "BIGINT", same(45_296_000_000_001)),
    "duration": (timed("MicroDuration"), "BIGINT", same(-86_400_000_000)),
    "year": (timed("Year", "int32"), "INT", same(2024)),
    "uuid": (field("string", "io.debezium.data.Uuid"), "TEXT", same(str(UUID(int=7)))),
    "choices": (field("string", "io.debezium.data.EnumSet"), "TEXT", same("a,b", "")),
    "blob": (BYTES, "BINARY", BLOBS),
    "raw_bits": (bits(10), "BINARY", same(b"\x05\x02")),
    "document": (JSON, "JSON", [(it, json.loads(it)) for it in DOCUMENTS]),
    "document_text": (JSON, "TEXT", same(*DOCUMENTS)),
    "document_struct": (JSON, "STRUCT<a INT, b TEXT>", [('{"a": 1}', {"a": 1, "b": None})]),
    "pairs": (field("map", keys=TEXT, values=TEXT), "JSON", same({"a": "b", "c": None}, {})),
    "point": (
        POINT,
        "STRUCT<x DOUBLE, wkb BINARY, srid INT>",
        same({"x": 1.5, "wkb": b"\1\xff", "srid": None}),
    ),
    "numbers": (array(INT), "ARRAY<INT>", same([], [1, None, -1])),
    "prices": (
        array(decimal(2)),
        "ARRAY<DECIMAL(5, 2)>",
        [([unscaled("-1.50"), None], [Decimal("-1.50"), None])],
    ),
    "moments": (
        array(timed("MicroTimestamp")),
        "ARRAY<TIMESTAMP>",
        [tuple(map(list, zip(*walls(MICRO, *FINE), strict=True)))],
    ),
    "lines": (
        array(LINE),
        "ARRAY<STRUCT<price DECIMAL(5, 2), day DATE, tags ARRAY<BINARY>>>",
        [
            (
                [{"price": unscaled("1.28"), "day": 1, "tags": [b"\xff"]}],
                [{"price": Decimal("1.28"), "day": date(1970, 1, 2), "tags": [b"\xff"]}],
            )
        ],
    ),
}
# These need the schema.
NAMED = {
    "rescaled": (decimal(1), "DECIMAL(9, 3)", decimals("-1.5")),
    "like_digits": (decimal(2), "DECIMAL(9, 2)", [(b"\xd7\x6d\xf8", Decimal("-26588.24"))]),
    "digits": (TEXT, "DECIMAL(9, 2)", decimals("1234", encode=str)),
    "price_double": (decimal(2), "DOUBLE", [(unscaled("-1.50"), -1.5)]),
    "price_text": (decimal(2), "TEXT", [(unscaled("-1.50"), "-1.50")]),
    "whole": (decimal(0), "BIGINT", [(unscaled("20000000000"), 20_000_000_000)]),
    "any_text": (ANY_SCALE, "TEXT", [(any_scale("1" * 50 + ".5"), "1" * 50 + ".5")]),
    "early_micros": (timed("MicroTimestamp"), "TIMESTAMP", walls(MICRO, EPOCH - MICRO)),
    "late_millis": (timed("Timestamp"), "TIMESTAMP", walls(MILLI, datetime(2500, 1, 1))),
    "day_text": (timed("Date", "int32"), "TEXT", [(19_782, "2024-02-29")]),
    "time_millis": (timed("Time", "int32"), "TEXT", MILLIS_OF_DAY),
    "kafkas_time": (kafkas("Time", "int32"), "TEXT", MILLIS_OF_DAY),
    "time_micros": (
        timed("MicroTime"),
        "TEXT",
        [
            (45_296_000_001, "12:34:56.000001"),
            (86_400 * 10**6, "24:00:00"),
            (-(838 * 3600 + 3599) * 10**6, "-838:59:59"),
        ],
    ),
    "time_nanos": (timed("NanoTime"), "TEXT", [(45_296_000_000_001, "12:34:56.000000001")]),
    "iso_day": (timed("IsoDate", "string"), "DATE", [("2024-02-29Z", date(2024, 2, 29))]),
    "iso_wall": (
        timed("IsoTimestamp", "string"),
        "TIMESTAMP",
        [(f"{it.isoformat()}Z", it.replace(tzinfo=ZONE).astimezone(UTC)) for it in FINE],
    ),
    "bits_number": (bits(10), "INT", [((517).to_bytes(2, "little"), 517), (b"", 0)]),
    "bits_wide": (bits(64), "DECIMAL(20, 0)", [(b"\xff" * 8, Decimal(2**64 - 1))]),
    "bits_flag": (bits(2), "BOOLEAN", [(b"\1", True), (b"\0", False)]),
    "bits_text": (bits(12), "TEXT", [((517).to_bytes(2, "little"), f"{517:012b}")]),
    "bits_varying": (bits(2**31 - 1), "TEXT", [(b"\5", "101")]),
}


def stored(project, types):
    found = project.sql(f"SELECT {', '.join(types)} FROM events ORDER BY id").to_pydict()
    for name in (name for name, it in types.items() if it[1] == "JSON"):
        found[name] = [it and json.loads(it) for it in found[name]]
    return found


def table_of(connect, types, way="file", form="schema", options=""):
    feed = connect(way, form, fields={"id": INT} | {name: it[0] for name, it in types.items()})
    columns = "".join(f", {name} {it[1]}" for name, it in types.items())
    return feed.define(f"id INT PRIMARY KEY{columns}", options, timezone=ZONE.key)


def assert_read(connect, types, way="file", form="schema", options=""):
    """Each value has a row of its own, so that a reject hides no other."""
    feed = table_of(connect, types, way, form, f"max_rejected = '100%'{options}")
    cases = [(name, *pair) for name, it in types.items() for pair in it[2]]
    nulls = dict.fromkeys(types)
    images = (nulls | {"id": at, name: sent} for at, (name, sent, _) in enumerate(cases))
    feed.send(*(Change("c", 1, None, it) for it in images))
    found = stored(feed.project, {"id": (INT, "INT")} | types)
    pairs = ((cases[key], found[cases[key][0]][at]) for at, key in enumerate(found["id"]))
    misread = [f"{name}: {sent} gave {it}" for (name, sent, due), it in pairs if it != due]
    faults = "\n".join(feed.reasons() + misread)
    assert not faults, faults
    assert sum(it is not None for name in types for it in found[name]) == len(cases)


def test_the_encoder_agrees_with_known_decimals():
    found = [b64encode(unscaled(it)) for it in ("-1.50", "1.28", "-0.01")]
    assert found == [b"/2o=", b"AIA=", b"/w=="]


@pytest.mark.parametrize(
    ("way", "form"), [("file", "schema"), ("file", "avro"), ("topic", "avro"), ("http", "schema")]
)
def test_every_type_with_its_schema(connect, way, form):
    assert_read(connect, PLAIN | NAMED, way, form)


def test_every_type_by_its_column(connect):
    assert_read(connect, PLAIN, form="bare")


@pytest.mark.parametrize("form", ["bare", "schema", "avro"])
def test_infinity_is_stored_as_from_postgresql_itself(connect, form):
    counts, words = (9223372036825200000, -9223372036832400000), ("infinity", "-infinity")
    sent = {"micros": counts, "millis": counts, "zoned": words}
    feed = table_of(connect, {name: PLAIN[name] for name in sent}, "http", form)
    images = ({"id": at} | {name: it[at] for name, it in sent.items()} for at in (0, 1))
    feed.send(*(Change("c", 1, None, it) for it in images))
    sides = ", ".join(f"{it} > '9999-12-30', {it} < '0001-01-03'" for it in sent)
    assert feed.reasons() == []
    assert feed.rows(f"id, {sides}") == [(0, *(True, False) * 3), (1, *(False, True) * 3)]


def test_a_wall_time_that_the_zone_skips_keeps_its_row(connect):
    skipped = walls(MILLI, datetime(2024, 3, 10, 2, 30))
    assert_read(connect, {"millis": (timed("Timestamp"), "TIMESTAMP", skipped)})


def test_a_decimal_may_be_a_number_under_its_schema(connect):
    numbers = [(1.1, Decimal("1.10")), (-7, Decimal(-7)), (1e3, Decimal(1000))]
    assert_read(connect, {"price": (decimal(2), "DECIMAL(9, 2)", numbers)})


@pytest.mark.parametrize(
    ("column", "sent", "option", "expected"),
    [
        ("DECIMAL(9, 2)", "1234", "decimal_handling = 'string'", Decimal(1234)),
        ("DECIMAL(9, 2)", "1234", "decimal_handling = 'precise'", Decimal("-26588.24")),
        ("TIMESTAMP", 10**13, "epoch = 'us'", walls(MICRO, EPOCH + 10**13 * MICRO)[0][1]),
        ("TIMESTAMP", 10**13, "epoch = 'ms'", walls(MILLI, EPOCH + 10**13 * MILLI)[0][1]),
    ],
)
def test_an_ambiguous_value_waits_for_its_option(connect, column, sent, option, expected):
    types = {"v": (TEXT, column)}
    feed = table_of(connect, types, form="bare", options="max_rejected = '100%'")
    feed.send(Change("c", 1, None, {"id": 1, "v": sent}))
    (reason,) = feed.reasons()
    assert f"`{option.split()[0]}`" in reason
    table_of(connect, types, options=option).project.penstock("run")
    feed.project.penstock("replay", "events")
    assert rows(feed.project, "SELECT v FROM events") == [(expected,)]


def test_a_value_that_does_not_fit_is_rejected(connect):
    types = {
        "narrow": (decimal(2), "DECIMAL(3, 2)", unscaled("10.00")),
        "garbled": (decimal(2), "DECIMAL(9, 2)", "not base64"),
        "blob": (BYTES, "BINARY", "not base64"),
        "no_scale": (ANY_SCALE, "DECIMAL(9, 2)", {"value": b"\1"}),
        "vast": (ANY_SCALE, "DECIMAL(9, 2)", {"scale": -(2**31), "value": b"\1"}),
        "day": (timed("Date", "int32"), "DATE", 10**8),
        "millis": (timed("Timestamp"), "TIMESTAMP", 2**62),
        "mask": (bits(64), "BIGINT", b"\xff" * 8),
    }
    feed = table_of(connect, types, "http")
    feed.send(*(Change("c", 1, None, {"id": 1, name: it[2]}) for name, it in types.items()))
    pairs = zip(types, feed.reasons(), strict=True)
    assert [(name, it) for name, it in pairs if f"`{name}`" not in it] == []


@pytest.mark.parametrize("form", ["bare", "schema", "avro"])
def test_every_form_of_the_placeholder_keeps_the_value(connect, form):
    marker = UNCHANGED.encode()
    uuid, codes = str(UUID(bytes=md5(marker).digest(), version=3)), list(marker)
    pair, price = {UNCHANGED: UNCHANGED}, unscaled("1.50")
    # With what is sent first, and then in its place.
    types = {
        "words": (TEXT, "TEXT", "a", UNCHANGED),
        "blob": (BYTES, "BINARY", b"\xff", marker),
        "document": (JSON, "JSON", "[1]", UNCHANGED),
        "hstore": (JSON, "JSON", '{"a": "b"}', json.dumps(pair, separators=(",", ":"))),
        "pairs": (field("map", keys=TEXT, values=TEXT), "JSON", {"a": "b"}, pair),
        "texts": (array(TEXT), "ARRAY<TEXT>", ["a"], [UNCHANGED]),
        "blobs": (array(BYTES), "ARRAY<BINARY>", [b"a"], [marker]),
        "uuids": (array(TEXT), "ARRAY<TEXT>", [str(UUID(int=1))], [uuid]),
        "numbers": (array(LONG), "ARRAY<BIGINT>", [1], codes),
        "doubles": (array(field("double")), "ARRAY<DOUBLE>", [0.5], list(map(float, codes))),
        "days": (array(timed("Date", "int32")), "ARRAY<DATE>", [1], codes),
        "moments": (array(timed("MicroTimestamp")), "ARRAY<TIMESTAMP>", [10**15], codes),
        "prices": (
            array(decimal(2)),
            "ARRAY<DECIMAL(9, 2)>",
            [price],
            [unscaled(f"{it}.00") for it in codes],
        ),
        "any_scales": (
            array(ANY_SCALE),
            "ARRAY<DECIMAL(9, 2)>",
            [any_scale("1.5")],
            [any_scale(str(it)) for it in codes],
        ),
    }
    feed = table_of(connect, types, form=form)
    first, second = ({"id": 1} | {name: it[at] for name, it in types.items()} for at in (2, 3))
    feed.send(Change("c", 1, None, first))
    before = stored(feed.project, types)
    feed.send(Change("u", 2, None, second))
    after = stored(feed.project, types)
    assert (feed.reasons(), [name for name in types if after[name] != before[name]]) == ([], [])
    assert all(it is not None for (it,) in after.values())
