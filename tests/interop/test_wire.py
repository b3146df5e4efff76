"""The Postgres wire protocol, through psycopg: values, parameters, sessions, cancelling, log-in."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, time, timedelta

import psycopg
import pytest
from psycopg import errors
from psycopg.pq import TransactionStatus
from server import DEADLINE
from test_server_guards import TLS, TOKEN, write_certificate
from wire import (
    ARRAYS,
    AS_JSON,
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
    connect,
    serve_typed,
    twin_address,
    values_of,
)

both_formats = pytest.mark.parametrize("binary", [False, True], ids=["text", "binary"])
both_ways = pytest.mark.parametrize("mark", ["%t", "%b"], ids=["text", "binary"])


@pytest.fixture(scope="module")
def server(new_project, serve_for_module):
    return serve_typed(new_project(), serve_for_module)


@pytest.fixture(scope="module")
def twin():
    with twin_address() as address:
        yield address


@pytest.fixture
def ours(server):
    with connect(server.postgres) as connection:
        yield connection


@pytest.fixture
def theirs(twin):
    with connect(twin) as connection:
        yield connection


def value(connection, sql, params=None, **options):
    ((found,),) = connection.execute(sql, params, **options).fetchall()
    return found


def as_sent(connection, sql, binary):
    result = connection.execute(sql, binary=binary).pgresult
    return [
        (result.ftype(column), [result.get_value(row, column) for row in range(result.ntuples)])
        for column in range(result.nfields)
    ]


@both_formats
@pytest.mark.parametrize("column", TYPED)
def test_each_type_is_sent_as_postgres_sends_it(ours, theirs, column, binary):
    sql = f"SELECT {column} FROM typed ORDER BY id"
    cursor = ours.execute(sql, binary=binary)
    assert comparable([it for (it,) in cursor]) == values_of(column)
    assert [*cursor.description[0]] == [*theirs.execute(sql).description[0]]
    if column not in AS_JSON:
        assert as_sent(ours, sql, binary) == as_sent(theirs, sql, binary)


@both_formats
@pytest.mark.parametrize(
    "expression",
    [
        "TIME '23:59:59.999999', TIME '00:00:00', TIME '01:02:03.5'",
        "INTERVAL '14 months 3 days 4 hours 5.5 seconds', INTERVAL '0 days', INTERVAL '1 day'",
        "INTERVAL '-1 month 2 days -3 hours', INTERVAL '100 hours', INTERVAL '-0.5 seconds'",
        "NULL, 'text', true, count(*), sum(medium), max(day) FROM typed",
        "row_number() OVER (ORDER BY id), length(note), note || '!' FROM typed ORDER BY id",
        "DATE '0001-01-01' - 1, DATE '9999-12-31' + 1",
        "note::varchar::text, price::float8, 0.1::float4 FROM typed ORDER BY id",
        "'-3.4028235e38'::float4, '1e-45'::float4, '-0'::float8, '0.00001'::float8",
        "id FROM typed WHERE false",
        "DISTINCT flag::text FROM typed ORDER BY flag FETCH FIRST 2 ROWS ONLY",
        "now() > '2020-01-01', current_catalog::text, version() LIKE 'PostgreSQL 15%'",
    ],
)
def test_computed_values_are_sent_as_postgres_sends_them(ours, theirs, expression, binary):
    sql = f"SELECT {expression}"
    assert as_sent(ours, sql, binary) == as_sent(theirs, sql, binary)


@both_ways
@pytest.mark.parametrize("column", SCALARS | ARRAYS)
def test_parameters_of_each_type_find_their_row(ours, column, mark):
    # psycopg sends a list of text with no type, which the column then gives it.
    sql = f"SELECT id, {column} FROM typed WHERE {column} = {mark}"
    for n, sent in enumerate(TYPED[column][2]):
        assert comparable(ours.execute(sql, [sent]).fetchall()) == comparable([(n, sent)])
    assert ours.execute(sql, [None]).fetchall() == []


@both_ways
def test_parameters_come_back(ours, mark):
    sent = [it for _, _, values in SCALARS.values() for it in values]
    sent += [None, time(1, 2, 3, 4), timedelta(days=-2, microseconds=5), [1, None]]
    marks = ", ".join(f"{mark} AS c{n}" for n in range(len(sent)))
    assert comparable(ours.execute(f"SELECT {marks}", sent).fetchone()) == comparable(sent)


@pytest.mark.parametrize(
    ("sql", "params"),
    [
        ("WHERE id = ANY(%s) ORDER BY id LIMIT %s OFFSET %s", [[5, 1, 3], 2, 1]),
        ("WHERE note = ANY(%s) ORDER BY id", [["NULL", "{x,y}"]]),
        ("WHERE id IN (%s, %s) AND note LIKE %s", [1, 2, "N%"]),
        (
            "WHERE id = %s AND day = %s AND price < %s AND flag = %s",
            ["0", "2026-02-28", "1.5", "t"],
        ),
        ("WHERE instant = %s", ["2026-07-01 09:30:00.000001"]),
        ("WHERE instant = %s", [datetime(2026, 7, 1, 9, 30, 0, 1)]),
        ("WHERE instant >= %s AND instant < %s", [date(2026, 7, 1), date(2026, 7, 2)]),
        ("WHERE id = %(n)s OR id = %(n)s + 1 ORDER BY id", {"n": 2}),
        ("WHERE (%(n)s::int IS NULL OR id = %(n)s) AND id < 2 ORDER BY id", {"n": None}),
    ],
)
def test_parameters_mean_what_they_do_in_postgres(ours, theirs, sql, params):
    sql = f"SELECT id FROM typed {sql}"
    assert ours.execute(sql, params).fetchall() == theirs.execute(sql, params).fetchall() != []


def test_a_statement_is_described_before_it_has_parameters(ours, theirs):
    def described(connection):
        sql = b"SELECT id, price FROM typed WHERE big = $1 AND instant > $2 AND note = $3"
        connection.pgconn.prepare(b"named", sql)
        it = connection.pgconn.describe_prepared(b"named")
        columns = [(it.fname(n), it.ftype(n)) for n in range(it.nfields)]
        return [it.param_type(n) for n in range(it.nparams)], columns

    assert described(ours) == described(theirs)


def test_a_prepared_statement_sees_new_events(server, ours):
    sql = "SELECT count(*) FROM shop.orders WHERE country = %s"
    for n in range(3):
        assert value(ours, sql, ["DE"], prepare=True) == n
        server.send("shop.orders", [{"ts": "2026-03-01T12:00:00Z", "country": "DE"}]).counts()
    assert value(ours, sql, ["FR"], prepare=True) == 0
    ours.execute("DEALLOCATE ALL")
    assert value(ours, sql, ["DE"], prepare=True) == 3


def test_columns_may_share_a_name(ours):
    assert ours.execute("SELECT 1, 1, id, id FROM typed WHERE id = 2").fetchall() == [(1, 1, 2, 2)]


@both_formats
def test_a_named_cursor(ours, binary):
    sql = "SELECT value FROM generate_series(1, 20000) WHERE value > %s ORDER BY 1"
    with ours.transaction(), ours.cursor("pages", binary=binary) as cursor:
        cursor.execute(sql, [10])
        assert cursor.fetchmany(2) == [(11,), (12,)]
        assert value(ours, "SELECT count(*) FROM typed") == 8
        cursor.scroll(9000)
        assert cursor.fetchone() == (9013,)
        assert list(cursor) == [(n,) for n in range(9014, 20001)]


@pytest.mark.parametrize(
    "script",
    [
        "BEGIN | SELECT 1 | COMMIT | START TRANSACTION READ ONLY | END | BEGIN | ABORT",
        "BEGIN ISOLATION LEVEL READ COMMITTED | SELECT 1 / 0 | SELECT 1 | SHOW timezone | COMMIT",
        "BEGIN | SAVEPOINT a | SELEC | ROLLBACK TO a | SELECT 1 | RELEASE a | COMMIT | ROLLBACK",
        "SELECT 1; SELECT ';' -- ;\n; | SELECT 1; SELECT 1 / 0; SELECT 2 | ; | -- nothing",
        "BEGIN; DECLARE c CURSOR FOR SELECT id FROM typed ORDER BY id | FETCH 2 FROM c | MOVE 1 c"
        " | FETCH NEXT c | FETCH ALL IN c | FETCH c | CLOSE c | FETCH c | ROLLBACK",
        "BEGIN; DECLARE c CURSOR FOR SELECT 1; DECLARE h CURSOR WITH HOLD FOR SELECT 2; COMMIT"
        " | FETCH c | FETCH h | CLOSE ALL | FETCH h",
        "SELECT * FROM orders | SET search_path TO shop, public | SHOW search_path"
        " | SELECT current_schema() | SELECT count(*) FROM rates, typed | RESET search_path"
        " | SELECT * FROM rates",
        "SET application_name = 'bi' | SHOW application_name | DISCARD ALL | SHOW application_name",
        "BEGIN | SET LOCAL search_path = shop | SELECT * FROM rates | COMMIT | SELECT * FROM rates",
        "SET extra_float_digits = 3 | SET DateStyle = 'ISO' | SET client_encoding = 'UTF8'"
        " | SHOW standard_conforming_strings | SHOW transaction isolation level | SHOW nothing",
        "SELECT current_database(), current_user, current_setting('TimeZone') | DEALLOCATE nothing",
        "SELECT 1 + | SELECT * FROM nothing | SELECT nothing FROM typed | SELECT nothing(1)",
        "SELECT 1 / id FROM typed | SELECT note::int FROM typed | SELECT big::int FROM typed",
    ],
)
def test_a_session_goes_as_in_postgres(ours, theirs, script):
    def outcome(connection, sql):
        try:
            cursor = connection.execute(sql, prepare=False)
            said = [(it.statusmessage, it.description and it.fetchall()) for it in cursor.results()]
        except psycopg.Error as error:
            said = error.sqlstate
        return sql, said, connection.info.transaction_status

    for sql in script.split(" | "):
        assert outcome(ours, sql) == outcome(theirs, sql)


def test_a_cursor_outlasts_a_change_of_definitions(project, serve):
    project.define("CREATE TABLE events (n INT);")
    sql = "SELECT value FROM generate_series(1, 300000) WHERE value % 3 = 0"
    with connect(serve(project, *LISTEN).postgres) as it, it.transaction(), it.cursor("c") as rows:
        first = rows.execute(sql).fetchmany(1)
        project.write("more.sql", "CREATE TABLE more (n INT);")
        project.penstock("run")
        assert sorted(first + rows.fetchall()) == [(n,) for n in range(3, 300001, 3)]


def test_each_connection_has_its_own_settings(server, ours):
    with connect(server.postgres, options="-c search_path=shop", dbname="any") as other:
        assert value(other, "SELECT count(*) FROM rates") == 0
        assert value(other, "SELECT current_database()") == "penstock"
        with pytest.raises(errors.UndefinedTable):
            ours.execute("SELECT count(*) FROM rates")


def test_the_zone_stays_that_of_the_project(ours):
    notices = []
    ours.add_notice_handler(lambda it: notices.append(it.message_primary))
    ours.execute("SET TIME ZONE 'Asia/Tokyo'")
    assert value(ours, "SHOW TimeZone") == ours.info.parameter_status("TimeZone") == ZONE
    assert len(notices) == 1
    assert ours.info.server_version // 10000 == 15


def test_a_pipeline_skips_to_its_end_after_an_error(ours):
    with pytest.raises(errors.DivisionByZero), ours.pipeline():
        first, _, last = (ours.execute("SELECT 6 / %s", [n]) for n in (2, 0, 3))
    assert first.fetchall() == [(3,)]
    assert not last.description
    assert value(ours, "SELECT %s", [1]) == 1


@both_formats
def test_an_error_after_the_first_rows_is_not_lost(ours, binary):
    with pytest.raises(errors.DivisionByZero):
        ours.execute(FAILING, binary=binary)
    assert ours.info.transaction_status == TransactionStatus.IDLE


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO typed (id) VALUES (9)",
        "UPDATE typed SET id = 9",
        "DELETE FROM typed",
        "TRUNCATE typed",
        "DROP TABLE typed",
        "CREATE TABLE other (n INT)",
        "SELECT id INTO other FROM typed",
        "COPY typed TO STDOUT",
    ],
)
def test_nothing_is_written(ours, sql):
    with pytest.raises((errors.ReadOnlySqlTransaction, errors.FeatureNotSupported)):
        ours.execute(sql)
    assert value(ours, "SELECT sum(id) FROM typed") == sum(range(8))


@both_formats
def test_no_file_is_reached(server, ours, binary):
    def run(sql):
        ours.execute(sql, binary=binary)

    assert_no_file_is_reached(server.project, run, psycopg.DatabaseError)
    assert not ours.broken


def test_cancelling_stops_the_work(server, ours):
    sql = f"{ENDLESS} AS cancelled"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(ours.execute, sql)
        await_busy(server)
        ours.cancel_safe()
        assert isinstance(running.exception(DEADLINE), errors.QueryCanceled)
    await_cancelled(server, sql)
    ours.cancel_safe()
    assert value(ours, "SELECT count(*) FROM typed") == 8


def test_going_away_stops_the_work(server, ours):
    sql = f"{ENDLESS} AS abandoned"
    ours.pgconn.send_query(sql.encode())
    await_busy(server)
    ours.close()
    await_cancelled(server, sql)


def test_statement_timeout(ours):
    ours.execute("SET statement_timeout = '100ms'")
    with pytest.raises(errors.QueryCanceled):
        ours.execute(ENDLESS)
    ours.execute("SET statement_timeout = 0")
    assert value(ours, "SELECT count(*) FROM typed") == 8


@pytest.mark.parametrize(
    "message",
    [b"Q" + struct.pack("!i", n) for n in (-1, 3, 17 << 20)] + [b"B\0\0\0\5x", b"?\0\0\0\4"],
)
def test_a_broken_message_gets_an_error_or_ends_the_connection(server, ours, message):
    with socket.fromfd(ours.fileno(), socket.AF_INET, socket.SOCK_STREAM) as client:
        client.settimeout(10)
        client.sendall(message)
        assert client.recv(1) in (b"E", b"")
    ours.close()
    with connect(server.postgres) as other:
        assert value(other, "SELECT 1") == 1


def test_scram(project, serve):
    project.define("CREATE TABLE events (n INT);", token=TOKEN)
    project.append("penstock.toml", '[roles.reader]\nread = ["events"]\n')
    token = project.penstock("token", "create", "ada", "--role", "reader").decode().strip()
    address = serve(project, *LISTEN).postgres
    for user, password in [("ada", token), ("anyone", TOKEN)]:
        with connect(address, user=user, password=password, require_auth="scram-sha-256") as it:
            assert value(it, "SELECT count(*) FROM events") == 0
    for user, password in [("ada", token[:-1]), ("anyone", token), ("anyone", f"{TOKEN}x")]:
        with pytest.raises(psycopg.OperationalError, match="password"):
            connect(address, user=user, password=password)


def test_tls(project, serve):
    write_certificate(project, "server")
    project.define("CREATE TABLE events (n INT);", token=TOKEN, **TLS)
    server = serve(project, *LISTEN)
    trusting = {"sslmode": "verify-full", "sslrootcert": project.folder / "server.crt"}
    with connect(server.postgres, password=TOKEN, **trusting) as it, ThreadPoolExecutor() as pool:
        assert it.pgconn.ssl_in_use
        assert len(it.execute("SELECT * FROM generate_series(1, 50000)").fetchall()) == 50000
        # The older way sends its request in the clear, as JDBC and psycopg2 do.
        for cancel in (it.cancel_safe, it.cancel):
            running = pool.submit(it.execute, ENDLESS)
            await_busy(server)
            cancel()
            assert isinstance(running.exception(DEADLINE), errors.QueryCanceled)
    with pytest.raises(psycopg.OperationalError, match="TLS"):
        connect(server.postgres, password=TOKEN, sslmode="disable")
