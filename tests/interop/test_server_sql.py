"""`POST /v1/sql`: parameters, formats, completeness, limits, and how a query ends."""

import csv
import http.client
import io
import json
import select
import socket
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
from server import eventually, reply_on, response_on

SQL = """
CREATE TABLE events (ts TIMESTAMP NOT NULL, n BIGINT, note TEXT) WITH (time = 'ts');
CREATE MATERIALIZED VIEW hourly AS
SELECT date_trunc('hour', ts) AS hour, count(*) AS events FROM events GROUP BY 1;
"""
NOTES = ["plain", "it's", 'a "b", c', "two\nlines", "naïve ☃", "' OR '1'='1", "$2", "007"]
ENDLESS = "SELECT max(value % 7) FROM generate_series(1, 1000000000000000)"
MANY = "SELECT value AS n FROM generate_series(1, 100000)"
# It fails well past the first rows to go out.
FAILING = "SELECT value AS n, 1 / (150000 - value) AS x FROM generate_series(1, 200000)"


def from_json(body):
    answer = json.loads(body)
    names = [column["name"] for column in answer["columns"]]
    return [dict(zip(names, row, strict=True)) for row in answer["rows"]]


def from_csv(body):
    rows = csv.DictReader(io.StringIO(body.decode(), newline=""), strict=True)
    return [row | {"n": int(row["n"])} for row in rows]


def from_arrow(body):
    return pa.ipc.open_stream(body).read_all().to_pylist()


PARSERS = {
    "application/json": from_json,
    "application/x-ndjson": lambda body: [json.loads(line) for line in body.splitlines()],
    "text/csv": from_csv,
    "application/vnd.apache.arrow.stream": from_arrow,
}


@pytest.fixture(scope="module")
def server(new_project, serve_for_module):
    project = new_project()
    project.define(SQL, flush_after="50 milliseconds")
    server = serve_for_module(project)
    rows = [{"ts": "2026-03-01T12:30:00Z", "n": n, "note": it} for n, it in enumerate(NOTES)]
    assert server.send("events", rows).counts() == (len(NOTES), 0, 0)
    return server


def begin_query(server, sql, accept="*/*", version="1.1"):
    body = json.dumps({"sql": sql}).encode()
    client = server.begin("/v1/sql", len(body), f"Accept: {accept}\r\n", version)
    client.sendall(body)
    return client


def outcomes(server, sql):
    logged = "SELECT outcome FROM system.queries WHERE sql = $1"
    return eventually(lambda: [outcome for (outcome,) in server.rows(logged, params=[sql])])


def test_text_parameters_stay_text(server):
    for n, note in enumerate(NOTES):
        assert server.rows("SELECT n, $1 FROM events WHERE note = $1", params=[note]) == [[n, note]]


def test_parameters_of_each_type(server):
    values = [None, True, 2**63 - 1, -2.5, "", ["a", None]]
    sql = "SELECT " + ", ".join(f"${n + 1} AS c{n}" for n in range(len(values)))
    assert server.rows(sql, params=values) == [values]
    named = (
        "SELECT n FROM events WHERE ts > $since AND array_has($wanted, n) ORDER BY n LIMIT $most"
    )
    params = {"since": "2026-03-01T12:00:00Z", "wanted": [5, 1, 3], "most": 2}
    assert server.rows(named, params=params) == [[1], [3]]


@pytest.mark.parametrize(
    ("question", "code"),
    [
        ({"sql": "SELECT $1"}, "query_failed"),
        ({"sql": "SELECT $1", "params": [1, 2]}, "query_failed"),
        ({"sql": "SELECT $1", "params": [{"a": 1}]}, "query_failed"),
        ({"sql": "SELECT 1; SELECT 2"}, "query_failed"),
        ({"sql": "SELECT nope FROM events"}, "query_failed"),
        ({"sql": "SELECT 1 / (n - 3) FROM events"}, "query_failed"),
        ({"sql": "SELECT 1", "params": 1}, "invalid"),
        ({"query": "SELECT 1"}, "invalid"),
    ],
    ids=str,
)
def test_a_wrong_question_gets_a_status(server, question, code):
    assert server.request("POST", "/v1/sql", json.dumps(question)).failure() == (400, code)


@pytest.mark.parametrize("media_type", PARSERS)
def test_formats(server, media_type):
    def ask(sql):
        reply = server.ask(sql, {"Accept": media_type})
        assert (reply.status, reply.headers.get_content_type()) == (200, media_type)
        return PARSERS[media_type](reply.body)

    assert ask("SELECT n, note FROM events ORDER BY n") == [
        {"n": n, "note": note} for n, note in enumerate(NOTES)
    ]
    assert ask("SELECT n FROM events WHERE n < 0") == []
    with begin_query(server, MANY, media_type) as client:
        rows = PARSERS[media_type](reply_on(client).body)
    assert sorted(row["n"] for row in rows) == list(range(1, 100_001))


def test_json_names_the_types(server):
    answer = server.ask("SELECT * FROM events WHERE n = 0").json()
    assert [it["type"] for it in answer["columns"]] == ["TIMESTAMP", "BIGINT", "TEXT"]
    assert answer["rows"] == [["2026-03-01T12:30:00Z", 0, "plain"]]


def test_accept_is_weighed(server):
    weighed = server.ask("SELECT 1", {"Accept": "application/json;q=0.5, text/csv, text/html"})
    assert weighed.headers.get_content_type() == "text/csv"
    assert server.ask("SELECT 1", {"Accept": "text/html"}).failure() == (406, "not_acceptable")


def test_csv_disarms_formulas_unless_verbatim(server):
    for verbatim, cell in [(False, "'=1+1"), (True, "=1+1")]:
        reply = server.ask("SELECT '=1+1' AS a", {"Accept": "text/csv"}, verbatim=verbatim)
        assert list(csv.reader(reply.body.decode().splitlines())) == [["a"], [cell]]


def test_answers_say_through_when_they_are_complete(server):
    def through(sql):
        reply = server.ask(sql)
        assert reply.headers["Penstock-Complete-Through"] == reply.json()["complete_through"]
        return (text := reply.json()["complete_through"]) and datetime.fromisoformat(text)

    wait, before = timedelta(minutes=1), datetime.now(UTC)
    server.await_rows("SELECT events FROM hourly", [[len(NOTES)]])
    table, view = through("SELECT * FROM events"), through("SELECT * FROM hourly, events")
    after = datetime.now(UTC)
    # The server keeps time by a steady clock, which may stray a little from this one.
    assert before - 2 * wait < table < after - wait / 2
    assert before - 2 * wait - timedelta(hours=1) < view < after - wait / 2
    assert view == view.replace(minute=0, second=0, microsecond=0)
    assert through("SELECT 1") is None
    assert "Penstock-Complete-Through" in server.ask("FROM events", {"Accept": "text/csv"}).headers


def test_a_query_is_stopped_at_its_time_limit(server):
    assert server.ask(ENDLESS, timeout_ms=300).failure() == (504, "timeout")
    assert outcomes(server, ENDLESS) == ["timeout"]


def test_a_caller_cannot_raise_the_time_limit(project, serve):
    project.define(SQL, query_timeout="300 milliseconds")
    assert serve(project).ask(ENDLESS, timeout_ms=10**9).failure() == (504, "timeout")


def test_a_disconnect_cancels_a_query_that_has_sent_nothing(server):
    sql = f"{ENDLESS} AS silent"
    with begin_query(server, sql):
        # Nothing shows a query while it runs, so a few later ones give it time to start.
        for _ in range(5):
            assert server.value("SELECT count(*) FROM events") == len(NOTES)
    assert outcomes(server, sql) == ["cancelled"]


def test_a_disconnect_cancels_a_query_in_mid_stream(server):
    sql = "SELECT value FROM generate_series(1, 1000000000000000)"
    with begin_query(server, sql, "text/csv") as client, response_on(client) as response:
        assert response.readline() == b"value\n"
        assert server.value("SELECT count(*) FROM events") == len(NOTES)
    assert outcomes(server, sql) == ["cancelled"]


@pytest.mark.parametrize("version", ["1.1", "1.0"])
@pytest.mark.parametrize("media_type", PARSERS)
def test_an_error_in_mid_stream_does_not_look_like_a_whole_result(server, media_type, version):
    with begin_query(server, FAILING, media_type, version) as client:
        response = response_on(client)
        assert response.status == 200
        if version == "1.1":
            with pytest.raises(http.client.IncompleteRead) as cut:
                response.read()
            body = cut.value.partial
        else:
            # HTTP/1.0 cannot tell a cut from an end, so the bytes alone must.
            body = response.read()
    assert b"by zero" in body[-200:]
    with pytest.raises((json.JSONDecodeError, csv.Error, pa.ArrowInvalid)):
        PARSERS[media_type](body)


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO events VALUES (now(), 1, 'a')",
        "EXPLAIN ANALYZE INSERT INTO events VALUES (now(), 1, 'a')",
        "DELETE FROM events",
        "UPDATE events SET n = 0",
        "DROP TABLE events",
        "CREATE TABLE made AS SELECT 1",
        "SELECT 1 AS n INTO made",
        "CREATE VIEW made AS SELECT 1",
        "COPY events TO 'made.csv'",
        "CREATE EXTERNAL TABLE made STORED AS CSV LOCATION 'private.csv'",
        "SELECT * FROM 'private.csv'",
        'SELECT * FROM "private.csv"',
        "SELECT (SELECT max(word) FROM '{folder}/private.csv')",
        "SELECT * FROM 'file://{folder}/private.csv'",
        "SELECT * FROM read_csv('private.csv')",
        "DESCRIBE 'private.csv'",
        "SELECT * FROM '{url}/private.csv'",
        "SET datafusion.execution.batch_size = 1",
        "SHOW ALL",
        "SELECT * FROM information_schema.df_settings",
    ],
)
def test_a_query_only_reads_the_project(server, sql):
    folder = server.project.folder
    server.project.write("private.csv", "word\nswordfish\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        reply = server.ask(sql.format(folder=folder, url=url))
        assert select.select([listener], [], [], 0)[0] == []
    assert reply.failure() == (400, "query_failed")
    assert b"swordfish" not in reply.body
    assert not (folder / "made.csv").exists()
    assert server.value("SELECT sum(n) FROM events") == sum(range(len(NOTES)))


def test_a_long_question_is_refused(server):
    assert server.ask("SELECT 1" + " " * (1 << 20)).failure() == (413, "too_large")
