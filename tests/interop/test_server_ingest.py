"""`POST /v1/tables/NAME/events`: formats, resends and limits."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import json_lines
from server import eventually, keyed, positioned, reply_on

MIB = 1 << 20
PLAIN = "CREATE TABLE events (n BIGINT, note TEXT);"
SQL = rf"""
{PLAIN}
CREATE TABLE ops.nested (n BIGINT, doc JSON);
CREATE TABLE web (status BIGINT, path TEXT) WITH (format = 'nginx');
CREATE TABLE journal (pid BIGINT, message TEXT) WITH (format = 'syslog');
CREATE TABLE app (n BIGINT, note TEXT) WITH (pattern = '^(?P<n>\d+): (?P<note>.*)$');
CREATE TABLE prices (id BIGINT PRIMARY KEY, price BIGINT);
CREATE VIEW notes AS SELECT note FROM events;
"""
COMPRESSORS = {
    "identity": bytes,
    "gzip": lambda body: gzip.compress(body, 1),
    "zstd": lambda body: pa.compress(body, "zstd", asbytes=True),
}


@pytest.fixture(scope="module")
def server(new_project, serve_for_module):
    project = new_project()
    project.define(SQL)
    return serve_for_module(project)


@pytest.fixture
def note(request):
    """Tells a test's rows from the others in a shared table."""
    return request.node.name.replace("/", "-")


def numbers(server, note):
    rows = server.rows("SELECT n FROM events WHERE note = $1 ORDER BY 1", params=[note])
    return [n for (n,) in rows]


def lines(note, values):
    return json_lines({"n": n, "note": note} for n in values)


def parquet(note, values):
    out = pa.BufferOutputStream()
    pq.write_table(pa.table({"n": values, "note": [note] * len(values)}), out)
    return out.getvalue().to_pybytes()


def text(line, header=""):
    return lambda note, values: (header + "".join(line.format(n, note) for n in values)).encode()


NGINX = '127.0.0.1 - - [01/Mar/2026:12:00:00 +0000] "GET {1} HTTP/1.1" {0} 5 "-" "curl"\n'
SYSLOG = "<34>1 2026-03-01T12:00:00Z box app {0} - - {1}\n"
# The table, the media type, how to write a body, and the line of its second record.
FORMATS = {
    "json": ("events", "application/x-ndjson", lambda *it: lines(*it).encode(), 2),
    "csv": ("events", "text/csv; charset=utf-8", text("{},{}\n", "n,note\n"), 3),
    "parquet": ("events", "application/vnd.apache.parquet", parquet, 2),
    "nginx": ("web", "text/plain", text(NGINX), 2),
    "syslog": ("journal", "text/plain", text(SYSLOG), 2),
    # The table's format counts for more than the media type.
    "regex": ("app", "application/json", text("{}: {}\n"), 2),
}


@pytest.mark.parametrize("encoding", COMPRESSORS)
@pytest.mark.parametrize("name", FORMATS)
def test_formats(server, note, name, encoding):
    table, media_type, write, bad_line = FORMATS[name]
    body = COMPRESSORS[encoding](write(note, ["200", "2.6", "404"]))
    reply = server.send(table, body, {"Content-Type": media_type, "Content-Encoding": encoding})
    assert reply.counts() == (2, 1, 0)
    (reject,) = reply.json()["rejects"]
    assert reject["line"] == bad_line
    stored = f"SELECT n FROM {table} AS t(n, note) WHERE note = $1 ORDER BY 1"
    assert server.rows(stored, params=[note]) == [[200], [404]]
    rejected = f"SELECT line, reason FROM {table}_rejected WHERE contains(raw, $1)"
    assert server.rows(rejected, params=[note]) == [[bad_line, reject["reason"]]]


@pytest.mark.parametrize("name", ["json", "csv", "parquet"])
def test_an_unlabelled_body_is_known_by_its_start(server, note, name):
    body = gzip.compress(FORMATS[name][2](note, [1, 2]))
    as_curl_does = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.send("events", body, as_curl_does).counts() == (2, 0, 0)
    assert numbers(server, note) == [1, 2]


def test_a_json_array_and_an_empty_body(server, note):
    body = json.dumps([{"n": n, "note": note} for n in range(3)], indent=2)
    assert server.send("events", body, {"Content-Type": "application/json"}).counts() == (3, 0, 0)
    assert server.send("events", "").json() == {"accepted": 0, "rejected": 0, "duplicate": 0}
    assert numbers(server, note) == [0, 1, 2]


def test_the_reply_names_the_first_ten_rejects(server, note):
    reply = server.send("events", lines(note, [n / 2 for n in range(50)]))
    assert reply.counts() == (25, 25, 0)
    assert reply.json()["rejects"] == [
        {"line": 2 * n + 2, "reason": f"column `n`: `{n}.5` is not a whole number"}
        for n in range(10)
    ]


def test_a_key_stores_its_body_once(server, note):
    body = lines(note, [1, 2, 2.6]).encode()
    with ThreadPoolExecutor(8) as pool:
        counts = pool.map(lambda _: server.send("events", body, keyed(note)).counts(), range(8))
    assert sorted(counts) == [(0, 0, 3)] * 7 + [(2, 1, 0)]
    assert server.send("events", gzip.compress(body), keyed(note)).counts() == (0, 0, 3)
    assert server.send("events", lines(note, [3]), keyed(note)).failure() == (409, "key_reused")
    assert numbers(server, note) == [1, 2]


def test_overlapping_positions_are_trimmed(server, note):
    source = lines(note, range(12)).splitlines(keepends=True)
    known = set()
    for start, end in [(0, 3), (2, 5), (8, 10), (0, 5), (4, 12)]:
        position = positioned(note, len("".join(source[:start])))
        new = set(range(start, end)) - known
        reply = server.send("events", "".join(source[start:end]), position)
        assert reply.counts() == (len(new), 0, end - start - len(new))
        known |= new
    assert numbers(server, note) == list(range(12))
    assert server.value("SELECT count(*) FROM events WHERE _source = $1", params=[note]) == 12


def test_a_repeated_csv_header_takes_up_no_place(server, note):
    write = FORMATS["csv"][2]
    assert server.send("events", write(note, [1, 2]), positioned(note, 0)).counts() == (2, 0, 0)
    second = positioned(note, len(write(note, [1])))
    assert server.send("events", write(note, [2, 3]), second).counts() == (1, 0, 1)
    assert numbers(server, note) == [1, 2, 3]


def test_a_keyed_table_shows_the_latest_row_at_once(server):
    latest = {}
    for batch in range(4):
        rows = [{"id": (batch + n * n) % 6, "price": 10 * batch + n} for n in range(5)]
        assert server.send("prices", rows, keyed(f"batch {batch}")).counts() == (5, 0, 0)
        latest |= {row["id"]: row["price"] for row in rows}
        assert dict(server.rows("SELECT * FROM prices")) == latest
    assert server.send("prices", [{"id": 3, "price": -1}]).counts() == (1, 0, 0)
    assert server.send("prices", rows, keyed("batch 3")).counts() == (0, 0, 5)
    assert dict(server.rows("SELECT * FROM prices")) == latest | {3: -1}


@pytest.mark.parametrize(
    ("table", "headers", "failure"),
    [
        ("evnts", {}, (404, "not_found")),
        ("notes", {}, (404, "not_found")),
        ("events", {"Content-Encoding": "br"}, (415, "unknown_encoding")),
        ("events", {"Content-Encoding": "gzip"}, (400, "invalid")),
        ("events", {"Content-Type": "application/vnd.apache.parquet"}, (400, "invalid")),
        ("events", {"Penstock-Source": "a"}, (400, "invalid")),
        ("events", positioned("a", -1), (400, "invalid")),
        ("events", positioned("a", 0) | keyed("a"), (400, "invalid")),
        ("events", keyed("k" * 1025), (400, "invalid")),
    ],
)
def test_a_wrong_request_stores_nothing(server, note, table, headers, failure):
    assert server.send(table, lines(note, [1]), headers).failure() == failure
    assert numbers(server, note) == []


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_a_truncated_archive_stores_nothing(server, note, encoding):
    body = COMPRESSORS[encoding](lines(note, range(5000)).encode())
    assert server.send("events", body[:-20]).failure() == (400, "invalid")
    assert numbers(server, note) == []


def test_a_large_body_is_refused_before_it_is_sent(server):
    with server.begin("/v1/tables/events/events", 64 * MIB + 1) as client:
        assert reply_on(client).failure() == (413, "too_large")


def test_a_large_body_of_unstated_length_is_refused(server):
    pieces = (b"\n" * MIB for _ in range(65))
    assert server.send("events", pieces).failure() == (413, "too_large")


@pytest.mark.parametrize(
    ("filler", "mebibytes", "limit"),
    [(b"\n", 257, "256 MiB"), (b"x", 65, "64 MiB")],
    ids=["content", "line"],
)
def test_limits_after_decompression(server, note, filler, mebibytes, limit):
    # A debug build takes most of a minute to inflate this much gzip.
    compress = COMPRESSORS["zstd"]
    body = compress(lines(note, [1]).encode()) + compress(filler * MIB) * mebibytes
    reply = server.send("events", body)
    assert reply.failure() == (413, "too_large")
    assert limit in reply.json()["error"]
    assert numbers(server, note) == []


def test_deep_nesting_is_a_reject(server):
    body = "".join(f'{{"n": {n}, "doc": {"[" * n}{"]" * n}}}\n' for n in (100, 100_000, 1))
    reply = server.send("ops.nested", body)
    assert reply.counts() == (2, 1, 0)
    assert reply.json()["rejects"][0]["line"] == 2
    assert server.rows("SELECT n FROM ops.nested ORDER BY 1") == [[1], [100]]


def test_slow_clients_hold_nothing_up(server, note):
    body = lines(note, [1, 2]).encode()
    key = f"Idempotency-Key: {note}\r\n"
    slow = [server.begin("/v1/tables/events/events", len(body), key) for _ in range(50)]
    for client in slow:
        client.sendall(body[:-5])
    assert server.send("events", lines(note, [3])).counts() == (1, 0, 0)
    assert numbers(server, note) == [3]
    slow[0].sendall(body[-5:])
    assert reply_on(slow[0]).counts() == (2, 0, 0)
    for client in slow:
        client.close()
    assert numbers(server, note) == [1, 2, 3]


def test_a_full_ingest_memory_refuses_until_a_flush_frees_it(project, serve):
    project.define(PLAIN, ingest_memory="1 MiB", flush_after="50 milliseconds")
    server, note = serve(project), "x" * 200
    assert server.send("events", lines(note, range(20_000))).failure() == (413, "too_large")

    # A file in the place of the table's folder makes every flush fail.
    table, aside = project.table("events"), project.folder / "aside"
    table.rename(aside)
    table.touch()
    stored = 0

    def send():
        nonlocal stored
        reply = server.send("events", lines(note, range(stored, stored + 250)))
        stored += 250 * (reply.status == 200)
        return reply

    eventually(lambda: send().status != 200, pause=0)
    assert send().failure() == (429, "memory_full")
    assert int(send().headers["Retry-After"]) > 0
    assert "ingest_memory" in send().json()["error"]
    eventually(lambda: "flush of events" in send().json()["error"], lambda: send().body)

    table.unlink()
    aside.rename(table)
    eventually(lambda: send().status == 200)
    assert numbers(server, note) == list(range(stored))


def test_a_full_disk_refuses_until_there_is_room(project, serve):
    project.define(PLAIN, disk_reserve="1000000000 GiB")
    server = serve(project, "serve", "--watch")
    reply = server.send("events", lines("a", [1]), keyed("a"))
    assert reply.failure() == (429, "disk_full")
    assert int(reply.headers["Retry-After"]) > 0
    assert "disk_reserve" in reply.json()["error"]
    assert numbers(server, "a") == []

    project.configure(disk_reserve="1 MiB")
    eventually(lambda: server.send("events", lines("a", [1]), keyed("a")).status == 200)
    assert numbers(server, "a") == [1]
