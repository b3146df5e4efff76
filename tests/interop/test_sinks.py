"""What every kind of sink must do: equal its view through restatements, changes and outages."""

import hashlib
import itertools
import json
import random
import re
import threading
import time
from contextlib import ExitStack, suppress
from datetime import UTC, date, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote
from zoneinfo import ZoneInfo

import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from kafka import output
from project import json_lines
from psycopg.rows import dict_row
from server import DEADLINE, eventually, in_background
from test_postgres import difference, shared_postgres

TABLE = """CREATE TABLE events (ts TIMESTAMP, k TEXT, n INT)
    WITH (time = 'ts', files = '*.jsonl', on_change = 'replace', wait = '0 seconds');"""
DAY = "date_trunc('day', ts) AS day"
TODAY = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
_databases = itertools.count()


def daily(columns=f"{DAY}, k, sum(n) AS total", options=""):
    options = options and f"WITH ({options})"
    return f"CREATE MATERIALIZED VIEW daily {options} AS SELECT {columns} FROM events GROUP BY ALL;"


def day(n):
    """Days from 0 to 50 are past, and closed in every zone."""
    return TODAY - timedelta(days=55 - n)


def events(*days, n=1):
    times = [None if it is None else day(it) + timedelta(hours=12) for it in days]
    return [{"ts": ts, "k": k, "n": n} for ts in times for k in ["a", "b", None]]


def load(project, name, rows):
    """Replaces what was loaded under this name."""
    project.write(f"{name}.new", json_lines([{"file": name} | row for row in rows]))
    (project.folder / f"{name}.new").replace(project.folder / f"{name}.jsonl")
    project.penstock("run")


def define(project, sinks, views=None, **settings):
    project.define(TABLE + (views or daily()), flush_after="50 milliseconds", **settings)
    project.append("penstock.toml", "".join(it.sections(name) for name, it in sinks.items()))


def failure(project, command="run"):
    done = project.attempt(command)
    assert done.returncode == 1, output(done)
    assert "panicked" not in output(done)
    return output(done)


def deliveries(project, sink="out"):
    return project.sql(
        f"SELECT * FROM system.deliveries WHERE sink = '{sink}' ORDER BY started_at, revision"
    ).to_pylist()


def section(title, keys):
    def lines(keys, prefix=""):
        for key, value in keys.items():
            if isinstance(value, dict):
                yield from lines(value, f"{key}.")
            elif value is not None:
                yield f"{prefix}{key} = {json.dumps(value)}\n"

    return f"[{title}]\n{''.join(lines(keys))}"


def parsed(value):
    """A time or date that came as text."""
    if isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\d", value):
        return (datetime if len(value) > 10 else date).fromisoformat(value)
    return value


class Sink:
    """The receiving end. `keys` are its settings, and `rows()` what a reader gets from it."""

    def __init__(self, project, **keys):
        self.project, self.keys = project, {"view": "daily"} | keys

    def sections(self, name):
        return section(f"sinks.{name}", self.keys)

    def difference(self, expected=None):
        """A column that a row lacks counts as NULL."""
        if expected is None:
            expected = self.project.sql(f"SELECT * FROM {self.keys['view']}").to_pylist()
        sides = (
            [sorted(it for it in row.items() if it[1] is not None) for row in rows]
            for rows in (self.rows(), expected)
        )
        return difference(*sides)

    def assert_same(self, count):
        assert not self.difference()
        assert len(self.rows()) == count

    def await_total(self, total):
        def is_there():
            return sum(it["total"] for it in self.rows()) == total

        eventually(is_there, self.difference)
        assert not self.difference()


class Warehouse(Sink):
    def __init__(self, project, postgres, **keys):
        self.postgres, self.database = postgres, f"warehouse{next(_databases)}"
        super().__init__(project, type="postgres", **{"connection": self.database} | keys)
        postgres.sql(f"CREATE DATABASE {self.database}")
        self.connection = {"type": "postgres", "url": postgres.url(self.database)}

    def sections(self, name):
        return section(f"connections.{self.database}", self.connection) + super().sections(name)

    def sql(self, statements):
        return self.postgres.sql(statements, self.database)

    def connect(self):
        return self.postgres.connect(self.database)

    def rows(self):
        with self.connect() as connection, suppress(psycopg.errors.UndefinedTable):
            table = self.keys.get("table", self.keys["view"])
            return connection.cursor(row_factory=dict_row).execute(f"TABLE {table}").fetchall()
        return []


class Files(Sink):
    def __init__(self, project, **keys):
        super().__init__(project, type="files", **{"path": "export"} | keys)

    def read(self, name):
        return (self.project.folder / self.keys["path"] / name).read_bytes()

    def names(self):
        folder = self.project.folder / self.keys["path"]
        return {str(it.relative_to(folder)) for it in folder.rglob("*") if it.is_file()}

    def manifest(self):
        return json.loads(self.read("manifest.json"))

    def rows(self):
        if "manifest.json" not in self.names():
            return []
        rows = []
        for interval in self.manifest()["intervals"]:
            file = interval["file"]
            own = pq.read_table(pa.BufferReader(self.read(file))).to_pylist() if file else []
            assert len(own) == interval["rows"]
            rows += own
        return rows


class Listener:
    """An HTTP server on loopback. `answer(request, body)` gives a status, headers and a body."""

    def __init__(self, answer, tls=None):
        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                length = int(self.headers.get("Content-Length", 0))
                with suppress(OSError):
                    body = self.rfile.read(length)
                    if len(body) == length and (reply := answer(self, body)):
                        status, headers, body = reply
                        self.send_response(status)
                        for header in (headers | {"Content-Length": len(body)}).items():
                            self.send_header(*header)
                        self.end_headers()
                        self.wfile.write(body)

            do_GET = do_PUT = do_POST = do_DELETE = respond

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Bucket(Files):
    """A stand-in for S3 that puts, gets and deletes objects. Signatures go unchecked."""

    def __init__(self, project):
        self.objects, self.refuses = {}, lambda method, key: False
        self.listener = Listener(self._answer)
        options = {
            "aws_endpoint": self.listener.url,
            "aws_allow_http": "true",
            "aws_region": "us-east-1",
            "aws_access_key_id": "loader",
            "aws_secret_access_key": "not-a-secret",
        }
        super().__init__(project, path="s3://reports/export", options=options)

    def read(self, name):
        return self.objects[f"export/{name}"]

    def names(self):
        return {it.removeprefix("export/") for it in list(self.objects)}

    def _answer(self, request, body):
        path, _, query = request.path.partition("?")
        key = unquote(path).removeprefix("/reports").lstrip("/")
        is_ours = "Credential=loader/" in request.headers["Authorization"]
        if not is_ours or self.refuses(request.command, key):
            return 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
        match request.command, query:
            case "PUT", "":
                self.objects[key] = body
                return 200, {"ETag": hashlib.md5(body).hexdigest()}, b""
            case "GET", "" if key in self.objects:
                return 200, {"ETag": hashlib.md5(self.objects[key]).hexdigest()}, self.objects[key]
            case "GET", "":
                return 404, {}, b"<Error><Code>NoSuchKey</Code></Error>"
            case "DELETE", "":
                self.objects.pop(key, None)
                return 204, {}, b""
            case "POST", "delete":
                keys = re.findall("<Key>(.*?)</Key>", body.decode())
                for it in keys:
                    self.objects.pop(it, None)
                deleted = "".join(f"<Deleted><Key>{it}</Key></Deleted>" for it in keys)
                return 200, {}, f"<DeleteResult>{deleted}</DeleteResult>".encode()
        return 400, {}, b"<Error><Code>NotImplemented</Code></Error>"


class Hook(Sink):
    """A receiver that does as docs/sinks.md says. `fault()` may give a status or `"no answer"`."""

    def __init__(self, project, tls=None, **keys):
        self.requests, self.fault, self.zone = [], lambda: None, UTC
        self._rows, self._lock = [], threading.Lock()
        self.listener = Listener(self._answer, tls)
        super().__init__(project, type="webhook", **{"url": f"{self.listener.url}/hook"} | keys)

    def rows(self):
        return self._rows

    def _answer(self, request, body):
        self.headers, fault = request.headers, self.fault()
        if isinstance(fault, int):
            return fault, {"Location": f"{self.listener.url}/elsewhere"}, b"not now"
        delivery = json.loads(body)
        rows = [{name: parsed(it) for name, it in row.items()} for row in delivery["rows"]]
        if not all(self._covers(delivery, it) for it in rows):
            return 400, {}, b"a row is outside of the range"
        with self._lock:
            self.requests.append(delivery)
            self._rows = [it for it in self._rows if not self._covers(delivery, it)] + rows
        return None if fault else (204, {}, b"")

    def _covers(self, delivery, row):
        at, start, end = row.get("day"), parsed(delivery["from"]), parsed(delivery["to"])
        if at is None:
            return delivery["null_time"]
        if not isinstance(at, datetime):
            at = datetime(at.year, at.month, at.day, tzinfo=self.zone)
        return (not start or start <= at) and (not end or at < end)


def sink_maker(project, request):
    """Gives a function that makes a sink of a class, which lasts as long as the test."""
    with ExitStack() as stack:

        def make(kind, **keys):
            if kind is Warehouse:
                sink = Warehouse(project, request.getfixturevalue("postgres"), **keys)
                stack.callback(sink.postgres.sql, f"DROP DATABASE {sink.database} WITH (FORCE)")
                return sink
            sink = kind(project, **keys)
            if kind is not Files:
                stack.callback(sink.listener.close)
            return sink

        yield make


postgres = pytest.fixture(shared_postgres, name="postgres", scope="module")
make = pytest.fixture(sink_maker, name="make")


@pytest.fixture
def sinks(make):
    return {kind.__name__.lower(): make(kind) for kind in (Warehouse, Files, Bucket, Hook)}


def assert_all_same(sinks, count):
    expected = sinks["hook"].project.sql("SELECT * FROM daily").to_pylist()
    assert len(expected) == count
    assert {name: it.difference(expected) for name, it in sinks.items()} == dict.fromkeys(sinks, "")


@pytest.mark.parametrize(
    ("time_column", "zone"),
    [
        (DAY, "UTC"),
        (DAY, "Asia/Kolkata"),
        ("CAST(ts AS DATE) AS day", "America/Los_Angeles"),
        ("CAST(ts AS DATE) AS day", "Asia/Tokyo"),
    ],
)
def test_restated_emptied_and_timeless_intervals(project, sinks, time_column, zone):
    define(project, sinks, daily(f"{time_column}, k, sum(n) AS total"), timezone=zone)
    sinks["hook"].zone = ZoneInfo(zone)
    project.penstock("run")
    assert_all_same(sinks, 0)
    load(project, "first", events(1, 2, 3, 5))
    assert_all_same(sinks, 12)
    load(project, "late", events(0, 2, 4, None, n=10))
    assert_all_same(sinks, 21)
    load(project, "late", events(3, None, n=20))
    assert_all_same(sinks, 15)
    load(project, "late", events(3, n=30))
    assert_all_same(sinks, 12)


def test_a_view_without_time_is_replaced_whole(project, sinks):
    define(project, sinks, daily("k, sum(n) AS total"))
    load(project, "first", events(1, 2))
    assert_all_same(sinks, 3)
    load(project, "first", events(1, 2, n=5)[:1])
    assert_all_same(sinks, 1)
    last = sinks["hook"].requests[-1]
    assert (last["from"], last["to"], last["null_time"]) == (None, None, True)


def test_rebuilds_and_a_rollback_are_delivered(project, sinks):
    define(project, sinks)
    load(project, "first", events(1, 2, 40, None))
    for columns, count in [
        (f"{DAY}, k, sum(n) * 2 AS total, count(*) AS added", 12),
        (f"{DAY}, sum(n)::DOUBLE / 8 AS total, 'n' || count(*) AS added", 4),
        ("date_trunc('month', ts) AS day, k, max(n) AS added", 9),
        ("k, sum(n) AS total", 3),
        ("CAST(ts AS DATE) AS day, k, sum(n) AS total", 12),
        ("date_trunc('day', ts) - INTERVAL '1 day' AS day, sum(n) AS total", 4),
    ]:
        define(project, sinks, daily(columns))
        project.penstock("run")
        assert_all_same(sinks, count)
    project.penstock("rollback", "daily")
    assert_all_same(sinks, 12)
    project.penstock("rollback", "daily", "--undo")
    assert_all_same(sinks, 4)


def test_a_view_that_is_dropped_and_made_again(project, sinks):
    define(project, sinks)
    load(project, "first", events(1, 2, 3))
    project.define(TABLE)
    project.penstock("run", "--drop", "daily")
    load(project, "first", events(2, 4, n=7))
    define(project, sinks)
    project.penstock("run")
    assert_all_same(sinks, 6)


def test_a_sink_keeps_what_expires(project, sinks):
    define(project, sinks)
    load(project, "first", events(1, 2, 45))
    old = project.sql(f"SELECT * FROM daily WHERE day < '{day(3)}'").to_pylist()
    for n, columns in enumerate([f"{DAY}, k, sum(n) AS total", f"{DAY}, k, max(n) AS total"]):
        define(project, sinks, daily(columns, "retention = '30 days'"))
        load(project, "late", events(45, n=n + 2))
        project.penstock("run")
        kept = project.sql("SELECT * FROM daily").to_pylist()
        assert len(kept) == 3
        for name, sink in sinks.items():
            assert not sink.difference(old + kept), name


def test_only_what_changed_is_delivered_and_all_is_recorded(project, sinks):
    define(project, sinks)
    load(project, "first", events(1, 2, 3))
    before = {name: deliveries(project, name) for name in sinks}
    project.penstock("run")
    load(project, "late", events(2))
    for name, earlier in before.items():
        assert sum(it["rows"] for it in earlier) == 9
        (last,) = deliveries(project, name)[len(earlier) :]
        assert last.pop("revision") > max(it["revision"] for it in earlier)
        assert abs(last.pop("started_at") - datetime.now(UTC)) < timedelta(minutes=5)
        assert last.pop("duration_ms") >= 0
        expected = {"sink": name, "relation": "daily", "range_from": day(2), "range_to": day(3)}
        assert last == expected | {"rows": 3, "outcome": "ok", "error": None}


def test_compaction_delivers_nothing(project, make):
    hook = make(Hook)
    define(project, {"out": hook})
    for n in range(7):
        load(project, f"day{n}", events(n))
    project.penstock("run")
    assert "OPTIMIZE" in project.operations("daily")
    assert sum(len(it["rows"]) for it in hook.requests) == 21


def test_readers_never_see_part_of_an_interval(project, serve, sinks):
    define(project, sinks)
    server, keys = serve(project), 500

    def reader(sink):
        def read():
            totals = {}
            for row in sink.rows():
                totals.setdefault(row["day"], []).append(row["total"])
            assert all(it == [it[0]] * keys for it in totals.values())
            assert len(totals) >= seen.get(sink, 0)
            seen[sink] = len(totals)
            time.sleep(0.01)

        return read

    seen = {}
    with in_background(*map(reader, sinks.values())):
        for n in range(1, 7):
            server.send("events", [{"ts": day(n % 2), "k": k, "n": 1} for k in range(keys)])
            for sink in sinks.values():
                sink.await_total(n * keys)


def test_a_sink_that_fails_holds_back_no_other_in_a_run(project, sinks):
    define(project, sinks)
    load(project, "first", events(1, 2))
    sinks["bucket"].refuses = lambda *_: True
    project.write("late.jsonl", json_lines(events(2, 3)))
    assert "bucket" in failure(project)
    assert_all_same({name: it for name, it in sinks.items() if name != "bucket"}, 9)
    last = deliveries(project, "bucket")[-1]
    assert last["outcome"] == "failed"
    assert "403" in last["error"]
    sinks["bucket"].refuses = lambda *_: False
    project.penstock("run")
    assert_all_same(sinks, 9)


def test_frozen_sinks_hold_nothing_back_and_catch_up(project, serve, sinks):
    define(project, sinks)
    load(project, "first", events(1, 2))
    thawed, held = threading.Event(), set()

    def freeze(name):
        held.add(name)
        # The request is lost, as its sender has gone by then.
        return 503 if not thawed.is_set() and thawed.wait(DEADLINE) else None

    sinks["hook"].fault = lambda: freeze("hook")
    sinks["bucket"].refuses = lambda *_: freeze("bucket")
    server = serve(project, "serve", "--watch")
    with sinks["warehouse"].connect() as blocker, blocker.transaction():
        blocker.execute("LOCK daily")
        server.send("events", events(2, 3))
        waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
        eventually(lambda: len(held) == 2 and sinks["warehouse"].sql(waiting))
        started = time.monotonic()
        server.send("events", events(4))
        sinks["files"].await_total(15)
        project.write("test.sql", TABLE + daily(f"{DAY}, k, sum(n) * 2 AS total"))
        sinks["files"].await_total(30)
        server.stop()
        assert time.monotonic() - started < 20
        server.start()
        server.send("events", events(5))
        sinks["files"].await_total(36)
    thawed.set()
    for sink in sinks.values():
        sink.await_total(36)


def test_servers_are_killed_at_random(project, serve, sinks):
    chance, total = random.Random(1), 0
    define(project, sinks)
    sinks["hook"].fault = lambda: chance.choice([500, "no answer", None, None])
    server = serve(project)
    for _ in range(8):
        for _ in range(3):
            total += server.send("events", events(*chance.sample(range(30), 5))).counts()[0]
            time.sleep(chance.uniform(0, 0.4))
        server.kill()
        assert "panicked" not in server.log()
        server.start()
    sinks["hook"].fault = lambda: None
    for sink in sinks.values():
        sink.await_total(total)
    revisions = [it["revision"] for it in sinks["hook"].requests]
    assert revisions == sorted(revisions)


def test_sinks_come_and_go_under_a_server(project, serve, make):
    first, second = make(Hook), make(Files)
    define(project, {"first": first})
    server = serve(project)
    server.send("events", events(1, 2))
    first.await_total(6)
    define(project, {"second": second})
    project.penstock("run")
    second.assert_same(6)
    server.send("events", events(3))
    second.await_total(9)
    assert len(first.rows()) == 6
    define(project, {"first": first})
    project.penstock("run")
    first.assert_same(9)


@pytest.mark.parametrize(
    ("keys", "mention"),
    [
        ({"view": "dayly"}, "`daily`"),
        ({"view": "events"}, "not a materialized view"),
        ({"view": "daily_live"}, "not a materialized view"),
        ({"type": "kafka"}, "webhook"),
        ({"path": None}, "path"),
        ({"format": "xml"}, "csv"),
        ({"pth": "export"}, "pth"),
        ({"type": "postgres", "path": None, "connection": "nowhere"}, "nowhere"),
    ],
)
def test_plan_refuses_a_mistake(project, keys, mention):
    define(project, {"out": Sink(project, **{"type": "files", "path": "export"} | keys)})
    assert mention in failure(project, "plan")
