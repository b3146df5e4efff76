"""A relay passes on what a server would take: at once, or from its spool."""

import base64
import gzip
import io
import random
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from agent import Agent, await_delivery, lines, relay_metrics, status_of
from link import Link
from server import ANY_PORT, eventually, keyed, positioned
from test_agent import Timeline, log_event
from test_server_guards import TOKEN, write_certificate

SQL = """
CREATE TABLE events (n BIGINT, note TEXT);
CREATE TABLE twin (n BIGINT, note TEXT);
CREATE TABLE ads.clicks (n BIGINT);
CREATE TABLE accounts (id BIGINT PRIMARY KEY, n BIGINT);
"""
SPOOL = ("--spool", "spool")
BUNDLE = {"Content-Type": "application/vnd.penstock.bundle"}
CSV = {"Content-Type": "text/csv"}


@pytest.fixture
def server(project, serve):
    project.define(SQL)
    return serve(project)


@pytest.fixture
def link_to():
    with ExitStack() as stack:
        yield lambda target: stack.enter_context(Link(target))


@pytest.fixture
def link(server, link_to):
    return link_to(server)


@pytest.fixture
def spooling(project, serve, link):
    return serve(project, "relay", "--to", link.url, *SPOOL)


def configured(project, serve, url, settings="", **client):
    routes = 'routes = [{ tables = "*", to = "core" }]'
    connection = f'connections.core = {{ type = "penstock", url = "{url}" }}'
    project.write("relay.toml", f"{settings}\n{routes}\n{connection}")
    return serve(project, "relay", "--config", "relay.toml", **client)


def numbers(server, table="events"):
    return [n for (n,) in server.rows(f"SELECT n FROM {table} ORDER BY n")]


def books(relay, table="events"):
    found = relay_metrics(relay)
    names = ["received_total", "delivered_total", "spooled", "refused_total"]
    return tuple(found[f"events_{name}", table] for name in names)


def parquet(*numbers):
    pq.write_table(pa.table({"n": numbers}), file := io.BytesIO())
    return file.getvalue()


def noise(n, size):
    """A line that compresses to about `size` bytes."""
    return [{"n": n, "note": base64.b64encode(random.Random(n).randbytes(size)).decode()}]


def size_of(folder):
    return sum(it.stat().st_size for it in folder.rglob("*.log"))


WELL_FORMED = [
    (lines(1, 2), {}),
    ('[{"n": 3}, {"n": 4}]', {"Content-Type": "application/json"}),
    ('{\n  "n": 5\n}\n', {}),
    (gzip.compress(lines(6).encode()), {"Content-Encoding": "gzip"}),
    (gzip.compress(lines(7).encode()), {}),
    (pa.compress(lines(8).encode(), "zstd", asbytes=True), {"Content-Encoding": "zstd"}),
    ('note,n\n"a\nb",9\n', CSV),
    ("n,note\n10,a\n", {}),
    ("n,note\n11,a\n".encode("utf-16"), CSV),
    (parquet(12, 13), {"Content-Type": "application/vnd.apache.parquet"}),
    (parquet(14), {}),
    (lines(15), keyed("a")),
    (lines(17), positioned("s", 9)),
    ("n\n18\n", CSV | positioned("csv", 0)),
    ("n\n19\n", CSV | positioned("csv", 5)),
    ("", {}),
]
RESENT = [
    (lines(15), keyed("a")),
    (gzip.compress(lines(15).encode()), keyed("a")),
    (lines(16, 17), positioned("s", 0)),
    ("n\n18\n19\n", CSV | positioned("csv", 0)),
]
FAULTY = [
    (lines(20, 2.6) + "{\n", {}),
    (lines(99), keyed("a")),
    (lines(99), keyed("k" * 2000)),
    (lines(99), {"Penstock-Source": "s"}),
    (lines(99), positioned("s", -1)),
    (lines(99), {"Content-Encoding": "br"}),
    (gzip.compress(lines(99).encode())[:-9], {}),
    (b"PAR1 is not Parquet PAR1", {}),
    (parquet(99), positioned("p", 0)),
    (pa.compress(b"not a bundle", "zstd", asbytes=True), BUNDLE),
]


def test_a_stateless_relay_answers_as_the_server_does(project, serve, server):
    relay = serve(project, "relay", "--to", server.url)
    for body, headers in WELL_FORMED + RESENT + FAULTY:
        direct, relayed = server.send("twin", body, headers), relay.send("events", body, headers)
        if direct.status == 200:
            assert relayed.json() == direct.json()
        else:
            assert relayed.failure() == direct.failure(), (body, headers)
            assert direct.json()["error"] in relayed.json()["error"]
    assert numbers(server) == list(range(1, 21))
    rows = "SELECT n, note, _source FROM {} ORDER BY n"
    assert server.rows(rows.format("events")) == server.rows(rows.format("twin"))
    assert relay.send("missing", lines(1)).failure() == (404, "not_found")
    assert relay.send("ads.clicks", lines(1)).counts() == (1, 0, 0)
    assert books(relay, "ads.clicks") == (1, 1, 0, 0)


def test_a_spool_stores_what_the_server_would(server, spooling):
    for body, headers in WELL_FORMED + RESENT + FAULTY:
        assert spooling.send("events", body, headers).status < 500
    await_delivery(spooling)
    assert numbers(server) == list(range(1, 21))
    assert server.value("SELECT count(*) FROM events_rejected") == 2


def test_a_spool_counts_records_as_the_server_does(server, spooling):
    def counts(it, table):
        return [it.send(table, body, headers).counts() for body, headers in WELL_FORMED]

    assert counts(spooling, "events") == counts(server, "twin")


def test_an_identity_holds_over_every_route(project, serve, server, spooling):
    stateless = serve(project, "relay", "--to", server.url)
    for route in [spooling, stateless, server]:
        route.send("events", lines(1), keyed("a")).counts()
        route.send("events", lines(2), positioned("s", 0)).counts()
    await_delivery(spooling)
    assert numbers(server) == [1, 2]


def test_a_stateless_relay_acknowledges_nothing_during_an_outage(project, serve, server, link):
    relay = serve(project, "relay", "--to", link.url)
    for fail in [link.refuse, link.drop_replies]:
        fail()
        assert relay.send("events", lines(1), keyed("a")).failure() == (503, "unavailable")
    link.heal()
    assert relay.send("events", lines(1), keyed("a")).counts() == (0, 0, 1)
    assert relay_metrics(relay)["delivery_failures_total"] == 2
    assert numbers(server) == [1]


def test_a_stateless_relay_fails_over_without_doubling(project, serve, server, link):
    relay = serve(project, "relay", "--to", link.url, "--to", server.url)
    link.drop_replies()
    assert sum(relay.send("events", lines(1)).counts()) == 1
    assert (link.dropped, numbers(server)) == (1, [1])


def test_a_relay_only_takes_events(project, serve, server):
    relay = serve(project, "relay", "--to", server.url)
    assert [relay.get(path).status for path in ["/healthz", "/readyz"]] == [200, 200]
    assert relay.get("/anything").failure() == (404, "not_found")
    relay.stop()


@pytest.mark.parametrize("spool", [(), SPOOL])
def test_routes_by_table(new_project, project, serve, server, spool):
    (other_project := new_project()).define(SQL)
    other = serve(other_project)
    config = f"""
        connections.main = {{ type = "penstock", url = "{server.url}" }}
        connections.other = {{ type = "penstock", urls = ["{other.url}"] }}
        routes = [
            {{ tables = ["ads.*", "public.twin"], to = "other" }},
            {{ tables = ["events", "ads.clicks"], to = "main" }},
        ]
    """
    project.write("relay.toml", config)
    relay = serve(project, "relay", "--config", "relay.toml", *spool)
    assert relay.send("accounts", lines(4)).failure() == (404, "not_found")
    tables = ["public.EVENTS", "ads.clicks", "twin"]
    for n, table in enumerate(tables):
        assert relay.send(table, lines(n)).counts() == (1, 0, 0)
    await_delivery(relay)
    assert [numbers(server, it) for it in tables] == [[0], [], []]
    assert [numbers(other, it) for it in tables] == [[], [1], [2]]


def test_the_token_for_upstream_is_required_of_senders(project, serve, monkeypatch):
    project.define(SQL, token=TOKEN)
    server = serve(project, token=TOKEN)
    tokenless = serve(project, "relay", "--to", server.url, token=TOKEN)
    assert tokenless.send("events", lines(1)).failure() == (503, "unavailable")
    monkeypatch.setenv("PENSTOCK_TOKEN", TOKEN)
    relay = serve(project, "relay", "--to", server.url)
    for relay.token in [None, "a-wrong-one"]:
        assert relay.send("events", lines(2)).failure() == (401, "unauthorized")
    relay.token = TOKEN
    assert relay.send("events", lines(3)).counts() == (1, 0, 0)
    assert numbers(server) == [3]
    assert TOKEN not in relay.log() + tokenless.log()


def test_tls_and_a_token_on_each_hop(project, serve):
    def trusting(stem):
        write_certificate(project, stem)
        return ssl.create_default_context(cafile=project.folder / f"{stem}.crt")

    project.define(SQL, token=TOKEN, tls_certificate="core.crt", tls_key="core.key")
    server = serve(project, token=TOKEN, tls=trusting("core"))
    config = f"""
        token = "for-the-site"
        tls_certificate = "site.crt"
        tls_key = "site.key"
        routes = [{{ tables = "*", to = "core" }}]
        [connections.core]
        type = "penstock"
        url = "{server.url}"
        token = "{TOKEN}"
        tls_ca = "core.crt"
    """
    project.write("relay.toml", config)
    relay = serve(project, "relay", "--config", "relay.toml", token=TOKEN, tls=trusting("site"))
    assert relay.send("events", lines(1)).failure() == (401, "unauthorized")
    agent = Agent(project, "a.log", to=[relay.url], environment={"PENSTOCK_TOKEN": "for-the-site"})
    agent.append("a.log", lines(2))
    agent.once("--tls-ca", project.folder / "site.crt")
    distrusting = serve(project, "relay", "--to", server.url, "--tls-ca", "site.crt")
    assert "certificate" in distrusting.send("events", lines(3)).json()["error"]
    assert numbers(server) == [2]


CORE = 'connections.core = { type = "penstock", url = "URL" }\n'


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CORE, "no [[routes]]"),
        (CORE + 'routes = [{ tables = "*", to = "cor" }]', "core"),
        (CORE + 'routes = [{ tables = "*", to = "core", key = "a" }]', "for routes to Kafka"),
        (CORE + 'routes = [{ tables = "[", to = "core" }]', "in the tables `[`"),
        (CORE + 'routes = [{ tables = "*", to = "core" }]\nspool_limit = "x"', "spool_limit"),
        ("spol = 1", "unknown field `spol`"),
    ],
)
def test_bad_settings_are_explained(project, link, config, message):
    project.write("relay.toml", config.replace("URL", link.url))
    done = project.attempt("relay", "--config", "relay.toml", *SPOOL, *ANY_PORT)
    assert (done.returncode, message in done.stderr.decode()) == (1, True), done.stderr


def test_a_spool_has_one_relay(project, link, spooling):
    done = project.attempt("relay", "--to", link.url, *SPOOL, *ANY_PORT)
    assert (done.returncode, b"another relay is using the spool" in done.stderr) == (1, True)


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_a_spool_acknowledges_during_an_outage_and_outlasts_its_process(
    server, link, spooling, end
):
    assert spooling.send("events", lines(0)).counts() == (1, 0, 0)
    await_delivery(spooling)
    link.refuse()
    for n in range(1, 7, 2):
        assert spooling.send("events", lines(n, n + 1)).counts() == (2, 0, 0)
        received, delivered, spooled, _ = books(spooling)
        assert received == delivered + spooled
        assert spooled >= n + 1
        getattr(spooling, end)()
        spooling.start()
    assert numbers(server) == [0]
    link.heal()
    await_delivery(spooling)
    assert numbers(server) == list(range(7))
    received, delivered, spooled, _ = books(spooling)
    assert (received, spooled) == (delivered, 0)


def test_a_spool_goes_on_after_it_was_emptied(project, server, link, spooling):
    for n in range(3):
        link.refuse()
        spooling.send("events", lines(n)).counts()
        spooling.kill()
        link.heal()
        await_delivery(spooling.start())
        assert numbers(server) == list(range(n + 1))
        eventually(lambda: size_of(project.folder / "spool") < 100)
        spooling.kill()
        spooling.start()


def test_a_torn_write_at_the_end_of_a_spool_costs_nothing_acknowledged(
    project, server, link, spooling
):
    link.refuse()
    for n in range(3):
        spooling.send("events", lines(n)).counts()
        spooling.kill()
        with max(project.folder.glob("spool/events/*.log")).open("ab") as segment:
            segment.write(b"half of a frame")
        spooling.start()
    link.heal()
    await_delivery(spooling)
    assert numbers(server) == [0, 1, 2]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_backlog_larger_than_memory_is_read_back_and_freed(
    project, server, link, spooling, is_restarted
):
    link.refuse()
    for n in range(40):
        spooling.send("events", noise(n, 1 << 20)).counts()
    if is_restarted:
        spooling.kill()
        spooling.start()
    assert books(spooling) == (40, 0, 40, 0)
    assert size_of(project.folder / "spool") >= relay_metrics(spooling)["spool_bytes"] > 32 << 20
    link.heal()
    for n in range(40, 50):
        spooling.send("events", lines(n)).counts()
    await_delivery(spooling)
    assert numbers(server) == list(range(50))
    assert books(spooling) == (50, 50, 0, 0)
    eventually(lambda: size_of(project.folder / "spool") < 1 << 20)


def test_a_full_spool_pushes_back(project, serve, server, link):
    relay = configured(project, serve, link.url, 'spool = "spool"\nspool_limit = "1 MiB"')
    link.refuse()
    for n in range(2):
        relay.send("events", noise(n, 600_000)).counts()
    assert relay.send("events", lines(99)).failure() == (429, "disk_full")
    agent = Agent(project, "app.log", to=[relay.url])
    agent.append("app.log", lines(2))
    with agent.following():
        agent.await_log("spool_limit")
        link.heal()
        agent.await_numbers(server, [2])
    assert numbers(server) == [0, 1, 2]


def test_requests_without_an_identity_are_stored_once_when_replies_are_lost(server, link, spooling):
    link.drop_replies()
    for _ in range(2):
        spooling.send("events", lines(1)).counts()
    eventually(lambda: numbers(server) and link.dropped > 3)
    spooling.kill()
    spooling.start().send("events", lines(1)).counts()
    link.heal()
    await_delivery(spooling)
    assert numbers(server) == [1, 1, 1]


def test_the_books_balance_under_many_senders_and_cuts(server, link, spooling):
    def send(n):
        spooling.send("events", lines(n)).counts()
        if n % 10 == 0:
            link.cut()
            received, delivered, spooled, _ = books(spooling)
            assert received == delivered + spooled

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(send, range(300)))
    await_delivery(spooling)
    assert (numbers(server), books(spooling)) == (list(range(300)), (300, 300, 0, 0))


def test_a_keyed_table_gets_its_updates_in_order(server, link, spooling):
    """Request n sets the keys from n on, so a key ends at its own number only if none overtakes."""
    for n in range(60):
        if n % 5 == 0:
            [link.heal, link.drop_replies, link.cut, link.refuse][n // 5 % 4]()
        if n == 30:
            spooling.kill()
            spooling.start()
        spooling.send("accounts", [{"id": id, "n": n} for id in range(n, 60)]).counts()
    link.heal()
    await_delivery(spooling)
    assert server.rows("SELECT id, n FROM accounts ORDER BY id") == [[n, n] for n in range(60)]


def test_a_refused_request_is_set_aside_and_can_be_posted_again(project, server, link, spooling):
    link.refuse()
    for n, key in enumerate("aab"):
        spooling.send("events", lines(n), keyed(key)).counts()
    link.heal()
    await_delivery(spooling)
    assert numbers(server) == [0, 2]
    (file,) = (project.folder / "spool/events/refused").iterdir()
    assert file.name in spooling.log()
    assert books(spooling) == (3, 2, 1, 1)
    assert server.send("twin", file.read_bytes(), BUNDLE).counts() == (1, 0, 0)
    assert numbers(server, "twin") == [1]


def test_a_spool_keeps_events_for_a_table_that_comes_later(project, serve):
    project.define("CREATE TABLE twin (n BIGINT);")
    server = serve(project, "serve", "--watch")
    relay = serve(project, "relay", "--to", server.url, *SPOOL)
    for table in ["events", "twin"]:
        relay.send(table, lines(1)).counts()
    server.await_rows("SELECT n FROM twin", [[1]])
    eventually(lambda: "cannot deliver" in relay.log())
    project.define(SQL)
    await_delivery(relay)
    assert numbers(server) == [1]


@pytest.mark.parametrize("inner", [(), ("--spool", "inner")], ids=["stateless", "spool"])
@pytest.mark.parametrize("outer", [(), SPOOL], ids=["stateless", "spool"])
def test_a_relay_behind_a_relay(project, serve, server, link_to, inner, outer):
    near = serve(project, "relay", "--to", server.url, *inner)
    link = link_to(near)
    far = serve(project, "relay", "--to", link.url, *outer)
    far.send("events", lines(1)).counts()
    agent = Agent(project, "a.csv", to=[far.url])
    agent.append("a.csv", "n\n2\n")
    link.drop_replies()
    with agent.following():
        eventually(lambda: link.dropped > 1)
        link.heal()
        agent.append("a.csv", "3\n")
        agent.await_numbers(server, [2, 3])
    agent.forget()
    agent.once()
    await_delivery(far)
    await_delivery(near)
    assert numbers(server) == [1, 2, 3]


def test_a_spool_holds_intervals_open_until_it_has_delivered(project, serve, link_to):
    timeline = Timeline(project, serve)
    link = link_to(timeline.server)
    relay = serve(project, "relay", "--to", link.url, "--name", "site", *SPOOL)
    relay.send("events", [{"ts": datetime.now(UTC), "n": 1}]).counts()
    timeline.await_senders("current")
    link.refuse()
    relay.send("events", [{"ts": (spooled_at := datetime.now(UTC)), "n": 2}]).counts()
    timeline.await_senders("behind")
    assert status_of(project, "events")["held_back_by"].startswith("waiting for relay site:")
    timeline.assert_held_before(spooled_at)
    link.heal()
    timeline.await_through(spooled_at)
    assert timeline.server.value("SELECT sum(total) FROM secondly") == 3
    await_delivery(relay)
    relay.stop()
    timeline.await_senders()


@pytest.mark.parametrize("spool", [(), SPOOL])
def test_heartbeats_pass_through(project, serve, spool):
    timeline = Timeline(project, serve)
    relay = serve(project, "relay", "--to", timeline.server.url, *spool)
    own = ["current"] if spool else []
    with Agent(project, "app.log", to=[relay.url]).following() as agent:
        timeline.await_senders("current", *own)
    unsent_at = log_event(agent, 1)
    timeline.await_senders("behind", *own)
    timeline.assert_held_before(unsent_at)
    agent.once()
    timeline.await_senders(*own)
    timeline.await_through(unsent_at)
    assert timeline.server.value("SELECT sum(total) FROM secondly") == 1
