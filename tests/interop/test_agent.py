"""What the agent ships, where to, what it says when it cannot, and what its heartbeats hold."""

import json
import os
import signal
import ssl
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from agent import Agent, lines, status_of
from link import Link
from server import eventually
from test_server_guards import TLS, TOKEN, write_certificate

SQL = r"""
CREATE TABLE events (n BIGINT, note TEXT);
CREATE TABLE ads.clicks (n BIGINT);
CREATE TABLE positional (n BIGINT, note TEXT) WITH (format = 'csv', header = false);
CREATE TABLE sheets (n BIGINT, note TEXT) WITH (format = 'csv');
CREATE TABLE traces (level TEXT, message TEXT)
WITH (format = 'regex', pattern = '(?s)^\d+ (?P<level>[A-Z]+) (?P<message>.*)$');
CREATE TABLE access (remote_addr TEXT, path TEXT, status BIGINT) WITH (format = 'nginx');
CREATE TABLE messages (ts TIMESTAMP, host TEXT, app TEXT, message TEXT) WITH (format = 'syslog');
CREATE TABLE accounts (n BIGINT PRIMARY KEY, note TEXT);
"""
TIMED = """
CREATE TABLE events (ts TIMESTAMP NOT NULL, n BIGINT)
WITH (time = 'ts', wait = '0 seconds', source_timeout = '{timeout}');
CREATE MATERIALIZED VIEW secondly AS
SELECT date_trunc('second', ts) AS second, sum(n) AS total FROM events GROUP BY 1;
"""


@pytest.fixture(scope="module")
def server(new_project, serve_for_module):
    project = new_project()
    project.define(SQL)
    return serve_for_module(project)


def agent_for(server, *arguments, **settings):
    return Agent(server.project, *arguments, **{"to": [server.url]} | settings)


def ship_in_parts(agent, name, parts):
    """Each in a run of its own, and then all of it again without the state."""
    for part in parts:
        agent.append(name, part)
        agent.once()
    agent.forget()
    assert "accepted=0 rejected=0" in agent.once()


def test_once_ships_what_is_there_and_names_its_source(server):
    agent = agent_for(server, "*.jsonl")
    agent.append("a.jsonl", lines(1, 2))
    agent.append("ä b.jsonl", lines(3))
    agent.append("other.txt", lines(4))
    assert "files=2 accepted=3 rejected=0 duplicate=0" in agent.once()
    assert "accepted=0 rejected=0 duplicate=0" in agent.once()
    a, b = (f"{agent.name}:{agent / name}" for name in ["a.jsonl", "ä b.jsonl"])
    assert agent.stored(server, "n, _source") == [[1, a], [2, a], [3, b]]


def test_hosts_with_the_same_file_are_both_stored(server):
    agent = agent_for(server, "app.log")
    agent.append("app.log", lines(1, 2))
    for name in ["one", "two"]:
        agent.forget()
        agent.name = agent.arguments[1] = f"{agent.name}-{name}"
        agent.once()
        assert agent.numbers(server) == [1, 2]


def test_more_files_than_one_bundle_holds(server):
    agent = agent_for(server, "*.log")
    for n in range(2100):
        agent.append(f"{n}.log", lines(n))
    agent.once()
    assert agent.numbers(server) == list(range(2100))


def test_a_last_line_without_a_newline_needs_complete(server):
    agent = agent_for(server, "app.log")
    agent.append("app.log", lines(1) + '{"n":2}')
    assert "add --complete" in agent.once()
    assert agent.numbers(server) == [1]
    assert "add --complete" not in agent.once("--complete")
    assert agent.numbers(server) == [1, 2]
    ship_in_parts(agent, "app.log", ["\n" + lines(3)])
    assert (agent.numbers(server), agent.rejected(server)) == ([1, 2, 3], [])


def test_the_state_is_lost_after_a_complete_file_of_one_line_has_grown(server):
    agent = agent_for(server, "app.log")
    agent.append("app.log", '{"n":1}')
    agent.once("--complete")
    ship_in_parts(agent, "app.log", ["\n" + lines(2)])
    assert agent.numbers(server) == [1, 2]


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("name", ["app.jsonl", "app.log"])
@pytest.mark.parametrize(
    ("line", "raw"),
    [(b'{"note":"\xff"}', r'{"note":"\xFF"}'), (b'{"n":7,"no', '{"n":7,"no'), (b"{", "{")],
)
def test_a_broken_line_is_rejected_alone(server, name, line, raw, is_first):
    agent = agent_for(server, name)
    parts = [line + b"\n" + lines(1, 2).encode(), lines(3).encode()]
    ship_in_parts(agent, name, parts if is_first else reversed(parts))
    assert agent.numbers(server) == [1, 2, 3]
    assert [it.lower() for it in agent.rejected(server)] == [raw.lower()]


@pytest.mark.parametrize("first", ["\ufeff", "\n", "  ", "Starting up\n"])
def test_json_in_a_log_that_does_not_start_with_a_brace(server, first):
    agent = agent_for(server, "app.log", *(["--format", "json"] if "up" in first else []))
    ship_in_parts(agent, "app.log", [first + lines(1), lines(2), lines(3).replace("\n", "\r\n")])
    assert agent.numbers(server) == [1, 2, 3]
    assert agent.rejected(server) == (["Starting up"] if "up" in first else [])


def test_a_json_log_that_starts_in_the_middle_of_a_line(server):
    """As copytruncate leaves it, when its writer has a buffer."""
    agent = agent_for(server, "app.log")
    ship_in_parts(agent, "app.log", ['7,"note":"cut"}\n' + lines(1, 2), lines(3)])
    assert (agent.numbers(server), agent.rejected(server)) == ([1, 2, 3], ['7,"note":"cut"}'])


def test_a_name_that_is_not_utf8_stops_nothing(server):
    agent = agent_for(server, "*.log")
    agent.append(os.fsdecode(b"caf\xe9.txt"), lines(1))
    agent.append("app.log", lines(2))
    agent.once()
    assert agent.numbers(server) == [2]


def test_a_line_of_five_megabytes(server):
    agent = agent_for(server, "app.log")
    long = json.dumps({"n": 2, "note": "x" * 5_000_000}) + "\n"
    ship_in_parts(agent, "app.log", [lines(1) + long[:3_000_000], long[3_000_000:] + lines(3)])
    assert agent.stored(server, "n, length(note)") == [[1, None], [2, 5_000_000], [3, None]]


@pytest.mark.parametrize(
    ("table", "name", "head"),
    [
        ("events", "a.csv", "note,n\n"),
        ("events", "a.csv", "\ufeffnote,n\n"),
        ("events", "a.csv", "Export of 1 March\n\nnote,n\n"),
        ("events", "a.csv", "".join(f"# remark {it}\n" for it in range(12)) + "note,n\n"),
        ("events", "a.log", "note,n\n"),
        ("sheets", "a.log", "note,n\n"),
        ("sheets", "a.log", "\ufeffExport\nnote,n\n"),
    ],
    ids=["plain", "bom", "title", "long title", "sniffed", "by table", "by table with a title"],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_a_csv_header_applies_to_its_whole_file(server, table, name, head, newline):
    agent = agent_for(server, name, table=table)
    many = "".join(f"row,{n}\n" for n in range(4, 20))
    parts = [head, "one,1\n", '"two, ""2""",2\n5" disk,3\n', many, "last,20\n"]
    ship_in_parts(agent, name, [it.replace("\n", newline) for it in parts])
    middle = [[n, "row"] for n in range(4, 20)]
    expected = [[1, "one"], [2, 'two, "2"'], [3, '5" disk'], *middle, [20, "last"]]
    assert (agent.stored(server, "n, note"), agent.rejected(server)) == (expected, [])


@pytest.mark.parametrize(
    ("table", "name", "flags"),
    [("events", "a.csv", []), ("events", "a.log", ["--format", "csv"]), ("sheets", "a.log", [])],
)
def test_a_quoted_newline_does_not_end_a_csv_record(server, table, name, flags):
    agent = agent_for(server, name, *flags, table=table)
    agent.append(name, 'n,note\n1,"a\n')
    with agent.following():
        eventually(lambda: agent.metrics().get(("bytes_sent_total", table)))
        agent.append(name, 'b"\n')
        agent.stop()
    tall = "\n".join("abcdefghijkl")
    ship_in_parts(agent, name, [f'2,"{tall}"\n', '3,"c"\n'])
    expected = [[1, "a\nb"], [2, tall], [3, "c"]]
    assert (agent.stored(server, "n, note"), agent.rejected(server)) == (expected, [])


def test_each_csv_file_has_its_own_header_over_many_bundles(server):
    agent, padding = agent_for(server, "*.csv"), "x" * 500
    agent.append("a.csv", "n;note\n" + "".join(f'{n};"\n{padding}"\n' for n in range(6000)))
    agent.append("b.csv", "note,n\n" + "".join(f"{padding},{n}\n" for n in range(6000, 12_000)))
    agent.once()
    assert (agent.numbers(server), agent.rejected(server)) == (list(range(12_000)), [])


def test_csv_without_a_header(server):
    agent = agent_for(server, "a.csv", table="positional")
    ship_in_parts(agent, "a.csv", ["1,a\n", "2,b\n3,c\n", "4,d\n"])
    assert agent.stored(server, "n, note") == [[1, "a"], [2, "b"], [3, "c"], [4, "d"]]


def test_records_of_several_lines(server):
    agent = agent_for(server, "app.log", "--record-start", r"^\d+ ", table="traces")
    trace = "failed\n  at main\n\n  at start"
    expected = [["ERROR", trace], ["INFO", "up"], ["WARN", "slow\n  for long"]]
    agent.append("app.log", f"1 INFO up\n2 ERROR {trace}\n3 WARN slow\n  for lo")
    with agent.following():
        eventually(lambda: len(agent.stored(server, "level")) >= 2)
        agent.append("app.log", "ng\n")
        eventually(lambda: len(agent.stored(server, "level")) >= 3)
    ship_in_parts(agent, "app.log", [f"4 FATAL {trace}\n"])
    assert agent.stored(server, "level, message") == sorted([*expected, ["FATAL", trace]])
    assert agent.rejected(server) == []


def test_records_of_several_lines_over_many_bundles(server):
    agent = agent_for(server, "app.log", "--record-start", r"^\d+ ", table="traces")
    trace = "failed" + "\n  at some.function(File.java:1)" * 30
    agent.append("app.log", "".join(f"{n} ERROR {trace}\n" for n in range(5000)))
    agent.once("--complete")
    assert agent.stored(server, f"message = '{trace}'") == [[True]] * 5000
    assert agent.rejected(server) == []


def test_nginx(server):
    agent = agent_for(server, "access.log", table="access")
    line = '192.0.2.{0} - - [01/Mar/2026:12:00:00 +0000] "GET /{0} HTTP/1.1" 200 5 "-" "curl"\n'
    ship_in_parts(agent, "access.log", [line.format(1), "nonsense\n", line.format(2)])
    expected = [["192.0.2.1", "/1", 200], ["192.0.2.2", "/2", 200]]
    assert agent.stored(server, "remote_addr, path, status") == expected
    assert agent.rejected(server) == ["nonsense"]


def test_syslog(server):
    agent = agent_for(server, "syslog", table="messages")
    parts = ["Mar  1 12:00:00 a cron[7]: ran\n", "<34>1 2026-03-01T12:00:00Z b su - - - failed\n"]
    ship_in_parts(agent, "syslog", parts)
    expected = [["a", "cron", "ran"], ["b", "su", "failed"]]
    assert agent.stored(server, "host, app, message") == expected


def test_a_keyed_table_gets_rotated_files_oldest_first(server):
    agent = agent_for(server, "app.log", table="accounts")
    agent.once()
    agent.append("app.log", '{"n":1,"note":"first"}\n')
    agent.once()
    for note, name in [("second", "app.log.2"), ("third", "app.log.1")]:
        agent.append("app.log", json.dumps({"n": 1, "note": note}) + "\n")
        agent.rename("app.log", name)
    agent.append("app.log", '{"n":1,"note":"last"}\n')
    for _ in range(2):
        agent.once()
        assert server.value("SELECT note FROM accounts WHERE n = 1") == "last"
        agent.forget()


def test_a_keyed_table_gets_the_last_line_of_a_rotated_file_first(server):
    agent = agent_for(server, "app.log", table="accounts")
    agent.append("app.log", '{"n":2,"note":"first"}\n')
    agent.once()
    agent.append("app.log", '{"n":2,"note":"has no newline"}')
    agent.rename("app.log", "app.log.1")
    agent.append("app.log", '{"n":2,"note":"last"}\n')
    agent.once()
    assert server.value("SELECT note FROM accounts WHERE n = 2") == "last"


def test_a_config_file_with_several_inputs(server):
    agent = Agent(server.project, table=None, environment={"UPSTREAM": server.url})
    (agent / "etc").mkdir()
    config = f"""
        to = "${{UPSTREAM}}"
        name = "{agent.name}"
        state = "../state"
        inputs = [
            {{ table = "events", files = ["../a.log", "../b.log"] }},
            {{ table = "public.Events", files = "../c.log", format = "csv" }},
            {{ table = "ads.clicks", files = "../d.log" }},
            {{ table = "traces", files = "../e.log", record_start = '^\\d' }},
        ]
    """
    agent.append("etc/agent.toml", config)
    texts = [lines(1), lines(2), "n\n3\n", lines(4), "1 INFO a\n b\n"]
    for stem, text in zip("abcde", texts, strict=True):
        agent.append(f"{stem}.log", text)
    done = agent.attempt("--config", "etc/agent.toml", "--once")
    assert done.returncode == 0, done.stderr
    assert (agent / "state").is_dir()
    for agent.table, column, expected in [
        ("events", "n", [[1], [2], [3]]),
        ("ads.clicks", "n", [[4]]),
        ("traces", "message", [["a\n b"]]),
    ]:
        assert agent.stored(server, column) == expected


def test_a_token_from_the_environment_or_a_file(project, serve):
    project.define(SQL, token=TOKEN)
    server = serve(project, token=TOKEN)
    agent = agent_for(server, "app.log")
    agent.append("app.log", lines(1))
    assert "token" in agent.once(status=1)
    agent.environment["PENSTOCK_TOKEN"] = "a-wrong-one"
    refusal = agent.once(status=1)
    assert "token" in refusal
    assert "a-wrong-one" not in refusal
    assert agent.numbers(server) == []
    agent.append("token", f"{TOKEN}\n")
    agent.once("--token-file", "token")
    agent.append("app.log", lines(2))
    agent.environment["PENSTOCK_TOKEN"] = TOKEN
    agent.once()
    assert agent.numbers(server) == [1, 2]


def test_tls_trusts_only_the_given_certificate(project, serve):
    write_certificate(project, "server")
    write_certificate(project, "other")
    project.define(SQL, **TLS)
    server = serve(project, tls=ssl.create_default_context(cafile=project.folder / "server.crt"))
    agent = agent_for(server, "app.log")
    agent.append("app.log", lines(1))
    for trust in [[], ["--tls-ca", project.folder / "other.crt"]]:
        with agent.following(*trust):
            agent.await_log("cannot send.*certificate")
    assert agent.numbers(server) == []
    agent.once("--tls-ca", project.folder / "server.crt")
    assert agent.numbers(server) == [1]


@contextmanager
def answering(*replies):
    """A stand-in for a server, and when each request came. The last reply is repeated."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(
                (time.monotonic(), self.rfile.read(int(self.headers["Content-Length"])))
            )
            status, headers, body = replies[min(len(requests), len(replies)) - 1]
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body), "Connection": "close"}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{mock.server_port}", requests
        finally:
            mock.shutdown()


def test_retry_after_is_honoured(project):
    busy = 429, {"Retry-After": "2"}, b'{"error": "full", "code": "memory_full"}'
    stored = 200, {}, b'{"accepted": 1, "rejected": 0, "duplicate": 0}'
    with answering(busy, stored) as (url, requests):
        agent = Agent(project, "app.log", to=[url])
        agent.append("app.log", lines(1))
        agent.once()
    (refused_at, refused), (resent_at, resent), *_ = requests
    assert resent == refused
    # A lower bound, which a slow machine cannot break.
    assert resent_at - refused_at >= 2


@pytest.mark.parametrize("status", [200, 302, 404, 502])
def test_an_address_that_gives_no_receipt_is_passed_over(server, status):
    with answering((status, {"Location": "/"}, b"<html>Welcome</html>")) as (url, requests):
        agent = agent_for(server, "app.log", to=[url, server.url])
        agent.append("app.log", lines(1))
        agent.once()
    assert (len(requests), agent.numbers(server)) == (1, [1])


def test_failover_stores_once_what_was_not_acknowledged(server):
    with Link(server) as first, Link(server) as second:
        agent = agent_for(server, "app.log", to=[first.url, second.url])
        with agent.following():
            for n, (failing, working) in enumerate([(first, second), (second, first)]):
                working.refuse()
                failing.drop_replies()
                agent.append("app.log", lines(n))
                eventually(lambda it=failing: it.dropped)
                working.heal()
                agent.await_numbers(server, range(n + 1))
            agent.append("app.log", lines(2))
            agent.await_numbers(server, range(3))


@pytest.mark.parametrize("fate", ["delete", "compress"])
def test_files_that_are_rotated_away_during_an_outage(server, fate):
    with Link(server) as link:
        link.refuse()
        agent = agent_for(server, "app.log", to=[link.url])
        with agent.following():
            agent.await_log("cannot send")
            for n in range(3):
                agent.append("app.log", lines(n))
                eventually(lambda n=n: agent.metrics().get(("files", "events"), 0) > n)
                agent.rename("app.log", rotated := f"app.log-2026030{n}")
                if fate == "compress":
                    agent.compress(rotated)
                else:
                    (agent / rotated).unlink()
            link.heal()
            agent.await_numbers(server, range(3))
        agent.once()
    assert agent.numbers(server) == [0, 1, 2]


def test_an_unknown_table_fails_once_and_is_waited_for_while_following(project, serve):
    project.define("CREATE TABLE other (n BIGINT);")
    server = serve(project, "serve", "--watch")
    agent = agent_for(server, "app.log")
    agent.append("app.log", lines(1))
    assert "events" in agent.once(status=1)
    with agent.following():
        agent.await_log("cannot send.*events")
        project.define(SQL)
        agent.await_log("sending works again")
        agent.await_numbers(server, [1])


def test_a_file_that_cannot_be_read_fails_alone(server):
    agent = agent_for(server, "*.log*")
    agent.append("good.log", lines(1))
    agent.append("bad.log.gz", b"\x1f\x8b\x08 is not gzip")
    assert "bad.log.gz" in agent.once(status=1)
    assert agent.numbers(server) == [1]


def test_a_file_that_is_refused_fails_alone_and_is_named(server):
    agent = agent_for(server, "*.csv")
    agent.append("good.csv", "n\n1\n")
    agent.append("bad.csv", "n\n2\n".encode("utf-16"))
    assert "bad.csv is refused" in agent.once(status=1)
    assert agent.numbers(server) == [1]


def test_a_file_that_the_glob_no_longer_names_is_left_alone(server):
    agent = agent_for(server, "a.log")
    agent.append("a.log", lines(1))
    agent.append("b.log", lines(2))
    agent.once("b.log")
    agent.append("b.log", lines(3))
    agent.once()
    assert agent.numbers(server) == [1, 2]
    agent.once("b.log")
    assert agent.numbers(server) == [1, 2, 3]


def test_once_says_when_nothing_matches(server):
    assert "no file" in agent_for(server, "mistyped.log").once()


def test_a_state_folder_has_one_agent(server):
    with agent_for(server, "app.log").following() as agent:
        assert "another agent is using state" in agent.once(status=1)


@pytest.mark.parametrize("name", ["events.json", "agent-name.json"])
@pytest.mark.parametrize("content", ["", '{"format": 1, "state": 5}'])
def test_damaged_state_is_named_and_can_be_deleted(server, name, content):
    agent = agent_for(server, "app.log")
    agent.append("app.log", lines(1, 2))
    agent.once()
    (agent / "state" / name).write_text(content)
    assert f"{name} is damaged; delete it" in agent.once(status=1)
    (agent / "state" / name).unlink()
    agent.append("app.log", lines(3))
    agent.once()
    assert agent.numbers(server) == [1, 2, 3]


def test_state_from_a_newer_release_is_left_alone(server):
    agent, newer = agent_for(server, "app.log"), '{"format": 99, "state": {}}'
    agent.once()
    (agent / "state/events.json").write_text(newer)
    assert "newer release" in agent.once(status=1)
    assert (agent / "state/events.json").read_text() == newer


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "Usage"),
        ("--table events --state s a.log", 2, "--to"),
        ("--to URL --state s a.log", 2, "--table"),
        ("--to URL --table events a.log", 2, "--state"),
        ("--to URL --table events --state s", 2, "GLOB"),
        ("VALID --complete", 2, "--once"),
        ("VALID --once --record-start (", 2, "unclosed group"),
        ("VALID --once --format xml", 2, "json, csv"),
        ("VALID --once --name=", 1, "the name must be"),
        ("VALID --once [", 1, "not a valid glob"),
        ("VALID --once .", 1, "is a folder"),
        ("VALID --once --token-file missing", 1, "missing"),
        ("VALID --once --token-file empty.toml", 1, "not empty"),
        ("VALID --once --tls-ca empty.toml", 1, "holds no certificate"),
        ("VALID --once --metrics nonsense", 1, "cannot listen on nonsense"),
        ("--config empty.toml --to 127.0.0.1", 1, "is not an address such as"),
        ("--config empty.toml --to http://127.0.0.1:99999", 1, "is not an address such as"),
        ("--to URL --table ../x --state s a.log --once", 1, "not a table's name"),
        ("--config missing.toml", 1, "missing.toml"),
        ("--config empty.toml", 1, "say where to send"),
        ("--config empty.toml --to URL", 1, "say what to send"),
        ("--config empty.toml --to URL --table events a.log", 1, "--state"),
        ("--config mistyped.toml", 1, "unknown field `too`"),
        ("--config unset.toml", 1, "UNSET_IN_THIS_TEST is not set"),
    ],
)
def test_bad_settings_are_explained(server, arguments, status, message):
    agent = agent_for(server)
    agent.append("empty.toml", "")
    agent.append("mistyped.toml", "too = 1")
    agent.append("unset.toml", 'token = "${UNSET_IN_THIS_TEST}"')
    arguments = arguments.replace("VALID", "--to URL --table events --state s a.log")
    done = agent.attempt(*arguments.replace("URL", server.url).split())
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr


@pytest.mark.parametrize("by", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_with_its_state_saved(server, by):
    agent = agent_for(server, "app.log")
    with agent.following():
        for n in range(2):
            agent.append("app.log", lines(n))
            agent.await_numbers(server, range(n + 1))
        agent.stop(by)
    assert "accepted=0 rejected=0 duplicate=0" in agent.once()


def test_a_signal_stops_it_during_an_outage(server):
    with Link(server) as link:
        link.refuse()
        agent = agent_for(server, "app.log", to=[link.url])
        agent.append("app.log", lines(1))
        with agent.following():
            agent.await_log("cannot send")
            agent.stop()
        with agent.following("--once"):
            agent.await_log("cannot send")
            agent.process.terminate()
            agent.await_log("stopped before all was sent")
            assert agent.process.wait() == 1
            agent.process = None
        link.heal()
        agent.once()
    assert agent.numbers(server) == [1]


def test_metrics(server):
    def await_metrics(**expected):
        def found():
            return {name: agent.metrics().get((name, "events")) for name in expected}

        eventually(lambda: found() == expected, found)

    with Link(server) as link:
        agent, text = agent_for(server, "*.log", to=[link.url]), lines(1, 2, 2.5)
        agent.append("a.log", text)
        agent.once()
        agent.forget()
        agent.append("b.log", lines(3, 3.5))
        link.refuse()
        size, started_at = len(text + lines(3, 3.5)), time.time()
        with agent.following():
            await_metrics(files=2, backlog_bytes=size, bytes_sent_total=0)
            assert agent.metrics()["send_failures_total", "events"] > 0
            link.heal()
            await_metrics(backlog_bytes=0, bytes_sent_total=size, files_failing=0)
            await_metrics(
                events_accepted_total=1, events_rejected_total=1, events_duplicate_total=3
            )
            eventually(lambda: agent.metrics()["sent_through_seconds", "events"] > started_at)


class Timeline:
    """A server whose view has an interval for each second."""

    def __init__(self, project, serve, timeout="1 hour"):
        project.define(TIMED.format(timeout=timeout), flush_after="100 milliseconds")
        self.project, self.server, self.reached = project, serve(project), {}

    def through(self, relation="events"):
        """Also checks that it never moves back."""
        text = self.server.ask(f"SELECT count(*) FROM {relation}").json()["complete_through"]
        # After a restart it names no time, until its senders are heard again.
        if text is None:
            return datetime.min.replace(tzinfo=UTC)
        through = datetime.fromisoformat(text)
        assert through >= self.reached.get(relation, through)
        self.reached[relation] = through
        return through

    def await_through(self, instant):
        eventually(lambda: self.through("secondly") > instant and self.through() > instant)

    def await_senders(self, *states):
        def senders():
            self.through()
            return status_of(self.project, "events")["senders"]

        eventually(lambda: sorted(it["state"] for it in senders()) == sorted(states), senders, 0.2)
        return senders()

    def assert_held_before(self, instant):
        assert self.through() <= instant
        assert self.through("secondly") <= instant


def log_event(agent, n):
    now = datetime.now(UTC)
    agent.append("app.log", json.dumps({"ts": now.isoformat(), "n": n}) + "\n")
    return now


def test_a_stopped_agent_holds_intervals_open_visibly_and_across_a_restart(project, serve):
    timeline = Timeline(project, serve)
    server = timeline.server
    with Link(server) as link:
        agent = agent_for(server, "app.log", to=[link.url])
        with agent.following():
            timeline.await_senders("current")
            timeline.await_through(log_event(agent, 1))
            agent.stop()
        unsent_at = log_event(agent, 2)
        server.send("events", [{"ts": unsent_at, "n": 10}])
        for restart in [server.kill, server.stop, None]:
            (sender,) = timeline.await_senders("behind")
            assert sender["name"] == f"{agent.name}:{agent / 'app.log'}"
            assert datetime.fromisoformat(sender["through"]) <= unsent_at
            assert f"events: waiting for {sender['name']}" in project.penstock("status").decode()
            timeline.assert_held_before(unsent_at)
            assert (server.value("SELECT sum(total) FROM secondly") or 0) <= 1
            if restart:
                restart()
                server.start()
        with agent.following():
            timeline.await_through(unsent_at)
            assert server.value("SELECT sum(total) FROM secondly") == 13
            timeline.await_senders("current")


def test_an_agent_that_is_cut_off_holds_back_those_that_are_not(project, serve):
    timeline = Timeline(project, serve)
    with Link(timeline.server) as link:
        near = agent_for(timeline.server, "app.log")
        far = agent_for(timeline.server, "app.log", to=[link.url])
        with near.following(), far.following():
            timeline.await_senders("current", "current")
            link.refuse()
            unsent_at = log_event(far, 1)
            log_event(near, 2)
            timeline.await_senders("behind", "current")
            assert far.name in status_of(project, "events")["held_back_by"]
            timeline.assert_held_before(unsent_at)
            link.heal()
            timeline.await_through(unsent_at)
            assert far.numbers(timeline.server) == [1]


def test_a_silent_agent_lets_go_after_source_timeout(project, serve):
    timeline = Timeline(project, serve, timeout="4 seconds")
    with agent_for(timeline.server, "app.log").following() as agent:
        timeline.await_senders("current")
    unsent_at = log_event(agent, 1)
    timeline.await_senders("timed_out")
    assert "by `source_timeout` it is not waited for" in project.penstock("status").decode()
    timeline.await_through(unsent_at + timedelta(seconds=1))
    with agent.following():
        timeline.await_senders("current")
        timeline.await_through(datetime.now(UTC))
        timeline.server.await_rows("SELECT total FROM secondly", [[1]])


def test_an_agent_that_ran_once_holds_nothing(project, serve):
    timeline = Timeline(project, serve)
    agent = agent_for(timeline.server, "app.log")
    log_event(agent, 1)
    agent.once()
    assert status_of(project, "events")["senders"] == []
    timeline.await_through(datetime.now(UTC))


def test_completeness_does_not_move_back_for_a_newcomer_or_a_restart(project, serve):
    timeline = Timeline(project, serve)
    timeline.server.send("events", [{"ts": datetime.now(UTC), "n": 1}])
    timeline.await_through(datetime.now(UTC))
    with Link(timeline.server) as link, agent_for(timeline.server, "a", to=[link.url]).following():
        timeline.await_senders("current")
        timeline.await_through(datetime.now(UTC))
        link.refuse()
        before = timeline.through()
        timeline.server.kill()
        timeline.server.start()
        timeline.through()
        link.heal()
        timeline.await_through(before)
