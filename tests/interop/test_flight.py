"""Arrow Flight SQL, through the ADBC driver."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from adbc_driver_flightsql import DatabaseOptions, dbapi
from server import DEADLINE
from test_server_guards import TLS, TOKEN, write_certificate
from wire import (
    ARRAYS,
    ENDLESS,
    FAILING,
    LISTEN,
    SCALARS,
    TYPED,
    ZONE,
    assert_no_file_is_reached,
    await_busy,
    await_cancelled,
    comparable,
    serve_typed,
    values_of,
)

ARROW = {
    "flag": pa.bool_(),
    "tiny": pa.int8(),
    "small": pa.int16(),
    "medium": pa.int32(),
    "big": pa.int64(),
    "single": pa.float32(),
    "wide": pa.float64(),
    "price": pa.decimal128(10, 2),
    "huge": pa.decimal128(38, 0),
    "fine": pa.decimal128(38, 37),
    "note": pa.string(),
    "document": pa.string(),
    "bytes": pa.binary(),
    "day": pa.date32(),
    "instant": pa.timestamp("us", ZONE),
}
ARROW |= {name: pa.list_(ARROW[name.removesuffix("_list")]) for name in ARRAYS}
ARROW |= {
    "person": pa.struct({"name": pa.string(), "id": pa.int64(), "tags": pa.list_(pa.string())}),
    "grid": pa.list_(pa.list_(pa.int32())),
    "points": pa.list_(pa.struct({"x": pa.int32()})),
}
BEARER = DatabaseOptions.AUTHORIZATION_HEADER.value


@pytest.fixture(scope="module")
def server(new_project, serve_for_module):
    return serve_typed(new_project(), serve_for_module)


def connect(server, options=None, scheme="grpc"):
    return dbapi.connect(f"{scheme}://{server.flight}", options, autocommit=True)


@pytest.fixture
def connection(server):
    with connect(server) as it:
        yield it


def table(connection, sql, params=None):
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return cursor.fetch_arrow_table()


def ids(connection, sql, params=None):
    return table(connection, sql, params)["id"].to_pylist()


def test_each_type(connection):
    found = table(connection, "SELECT * FROM typed ORDER BY id")
    for column in TYPED:
        assert found[column].type == ARROW[column], column
        assert comparable(found[column].to_pylist()) == values_of(column), column
    assert table(connection, "SELECT * FROM typed WHERE false").schema == found.schema
    listed = connection.adbc_get_table_schema("typed", db_schema_filter="public")
    assert listed == found.schema.set(0, found.schema.field("id").with_nullable(False))
    with connection.cursor() as cursor:
        assert cursor.adbc_execute_schema("SELECT * FROM typed") == found.schema


@pytest.mark.parametrize("column", SCALARS | ARRAYS)
def test_a_prepared_statement_takes_each_type(connection, column):
    with connection.cursor() as cursor:
        for n, sent in enumerate([*TYPED[column][2], None]):
            row = pa.record_batch([pa.array([sent], ARROW[column])], ["p"])
            cursor.execute(f"SELECT id FROM typed WHERE {column} = $1", row)
            assert cursor.fetchall() == ([] if sent is None else [(n,)])


def test_parameters(connection):
    sql = "SELECT id FROM typed WHERE id > ? AND note <> '?' AND note <> ? ORDER BY id LIMIT ?"
    assert ids(connection, sql, (0, "NULL", 2)) == [2, 3]
    assert ids(connection, "SELECT $2 - $1 AS id", (1, 5)) == [4]
    with connection.cursor() as cursor:
        wanted = cursor.adbc_prepare("SELECT id FROM typed WHERE big = $1 AND day = $2")
        assert wanted.types == [pa.int64(), pa.date32()]
    for params in [None, (1, 2), pa.record_batch({"p": [1, 2]})]:
        with pytest.raises(dbapi.Error):
            table(connection, "SELECT id FROM typed WHERE id = $1", params)


def test_results_larger_than_a_grpc_message(connection):
    found = table(connection, "SELECT value, repeat('x', 3000) FROM generate_series(1, 10000)")
    assert sorted(found["value"].to_pylist()) == list(range(1, 10001))


def test_objects(connection):
    def objects(**filters):
        (catalog,) = connection.adbc_get_objects(**filters).read_all().to_pylist()
        assert catalog["catalog_name"] == "penstock"
        return {
            schema["db_schema_name"]: {it["table_name"]: it for it in schema["db_schema_tables"]}
            for schema in catalog["catalog_db_schemas"]
        }

    everything = objects()
    assert everything.keys() == {"public", "shop", "system"}
    kinds = {name: it["table_type"] for name, it in everything["shop"].items()}
    tables = dict.fromkeys(["orders", "rates", "hourly"], "TABLE")
    assert kinds == tables | {"large": "VIEW", "hourly_live": "VIEW"}
    columns = everything["shop"]["orders"]["table_columns"]
    assert [it["column_name"] for it in columns] == ["ts", "country", "amount"]
    fields = connection.adbc_get_table_schema("orders", db_schema_filter="shop")
    remarks = [(it.metadata or {}).get(b"ARROW:FLIGHT:SQL:REMARKS") for it in fields]
    assert remarks == [b"When it's paid", None, "€".encode()]
    found = objects(db_schema_filter="sh_p", table_name_filter="%r%s")
    assert {schema: set(it) for schema, it in found.items()} == {"shop": {"orders", "rates"}}
    assert set(objects(table_types_filter=["VIEW"])["shop"]) == {"large", "hourly_live"}
    assert sorted(connection.adbc_get_table_types()) == ["TABLE", "VIEW"]
    assert connection.adbc_get_info()["vendor_name"] == "Penstock"


@pytest.mark.parametrize(
    ("sql", "code"),
    [
        ("SELEC 1", "InvalidArgument"),
        ("SELECT nothing FROM typed", "InvalidArgument"),
        ("SELECT * FROM nothing", "NotFound"),
        (FAILING, "InvalidArgument"),
    ],
)
def test_errors(connection, sql, code):
    with pytest.raises((dbapi.Error, pa.ArrowException, OSError), match=code):
        table(connection, sql)
    assert ids(connection, "SELECT 1 AS id") == [1]


def test_nothing_is_written(connection):
    with connection.cursor() as cursor:
        for write in [
            lambda: cursor.execute("DELETE FROM typed"),
            lambda: cursor.executemany("INSERT INTO typed (id) VALUES ($1)", [(9,)]),
            lambda: cursor.executescript("DROP TABLE typed"),
            lambda: cursor.adbc_ingest("typed", pa.table({"id": [9]}), "append"),
        ]:
            with pytest.raises(dbapi.Error):
                write()
    assert ids(connection, "SELECT id FROM typed ORDER BY id") == list(range(8))


def test_no_file_is_reached(server, connection):
    assert_no_file_is_reached(server.project, lambda sql: table(connection, sql), dbapi.Error)


def test_cancelling_stops_the_work(server, connection):
    with connection.cursor() as cursor, ThreadPoolExecutor() as pool:
        running = pool.submit(lambda: cursor.execute(ENDLESS).fetchall())
        await_busy(server)
        cursor.adbc_cancel()
        assert running.exception(DEADLINE)
    await_cancelled(server, ENDLESS)


def test_a_token_and_tls(project, serve):
    def count(options, scheme="grpc+tls"):
        trusting = {DatabaseOptions.TLS_ROOT_CERTS.value: certificate} if "tls" in scheme else {}
        with connect(server, options | trusting, scheme) as connection:
            return ids(connection, "SELECT count(*) AS id FROM events")

    write_certificate(project, "server")
    certificate = (project.folder / "server.crt").read_text()
    project.define("CREATE TABLE events (n INT);", token=TOKEN, **TLS)
    server = serve(project, *LISTEN)
    assert count({BEARER: f"Bearer {TOKEN}"}) == count({"username": "a", "password": TOKEN}) == [0]
    for wrong in [{}, {BEARER: f"Bearer {TOKEN}x"}, {"username": "a", "password": TOKEN[:-1]}]:
        with pytest.raises(dbapi.Error, match="UNAUTHENTICATED"):
            count(wrong)
    with pytest.raises(dbapi.Error):
        count({BEARER: f"Bearer {TOKEN}"}, "grpc")
    assert TOKEN not in server.log()
