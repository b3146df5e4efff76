"""Relays that write to topics, and relays that carry a site's topics."""

import io
import itertools
import json
import random
import shutil
import subprocess
import time
from contextlib import closing

import fastavro
import pytest
from confluent_kafka import KafkaError
from kafka import (
    OFFSET_COMMIT,
    PRODUCE,
    MockCluster,
    any_cluster,
    await_numbers,
    event,
    metric,
    numbers,
    output,
    rows,
    status,
)
from project import json_lines
from registry import Registry, framed, record
from server import DEADLINE, eventually, in_background, keyed, positioned

CSV = {"Content-Type": "text/csv"}
SECRET = "correct-horse-battery"


@pytest.fixture
def cluster():
    with closing(any_cluster()) as cluster:
        yield cluster


@pytest.fixture
def mock():
    with closing(MockCluster()) as cluster:
        yield cluster


@pytest.fixture
def relay(new_project, serve):
    def start(config):
        folder = new_project()
        folder.write("relay.toml", config)
        return serve(folder, "relay", "--config", "relay.toml")

    return start


def route_to(topic, key=None, connection=""):
    route = f'[[routes]]\ntables = "*"\nto = "kafka"\ntopic = "{topic.name}"\n'
    return topic.cluster.connection(connection) + route + (f'key = "{key}"\n' if key else "")


def route_to_server(server):
    connection = f'[connections.core]\ntype = "penstock"\nurl = "{server.url}"\n'
    return f'{connection}[[routes]]\ntables = "*"\nto = "core"\n'


def source(topic, settings="", connection="", group=None):
    return (
        f'{topic.cluster.connection(connection, "site")}[[sources]]\nsource = "site"\n'
        f'topic = "{topic.name}"\ntable = "events"\ngroup = "{group or topic.name}"\n{settings}\n'
    )


def start_core(project, serve, columns="n BIGINT", options="keep_raw = false"):
    project.define(f"CREATE TABLE events ({columns}) WITH ({options});")
    return serve(project)


def lines(span):
    return json_lines({"n": n, "user": f"u{n % 7}"} for n in span)


def ship_without_state(relay, name, *arguments):
    folder = relay.project.folder
    shutil.rmtree(folder / "state", ignore_errors=True)
    command = [relay.project.program.with_name("penstock-agent"), "--once", "--complete", name]
    command += ["--to", relay.url, "--table", "events", "--state", "state", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, timeout=DEADLINE)
    assert done.returncode == 0, output(done)


def test_each_record_becomes_a_message(cluster, relay):
    topic = cluster.topic()
    sender = relay(route_to(topic))
    assert sender.send("events", lines(range(3))).counts() == (3, 0, 0)
    assert sender.send("events", json.dumps([{"n": 3}, {"n": 4}], indent=2)).counts() == (2, 0, 0)
    found = [(it.key(), json.loads(it.value())["n"]) for it in topic.consume()]
    assert found == [(None, n) for n in range(5)]
    assert metric(sender, "penstock_relay_events_delivered_total") == 5


def test_a_field_is_the_key_and_lands_where_java_clients_put_it(cluster, relay):
    topic, reference = cluster.topic(5), cluster.topic(5)
    keys = {"u1": b"u1", 'é"': 'é"'.encode(), "": b"", 42: b"42", 1.5: b"1.5", None: None}
    keys |= {f"user {n}": f"user {n}".encode() for n in range(20)}
    relay(route_to(topic, "user")).send("events", [{"user": it} for it in keys] + [{}]).counts()
    messages = topic.consume()
    assert len(messages) == len(keys) + 1
    assert {json.loads(it.value()).get("user"): it.key() for it in messages} == keys
    asked = ({"key": key, "value": "x"} for key in keys.values() if key)
    placed = reference.produce(asked, partitioner="murmur2_random")
    partitions = [
        {it.key(): it.partition() for it in both if it.key()} for both in (messages, placed)
    ]
    assert partitions[0] == partitions[1]


@pytest.mark.parametrize("key", [None, "user"])
def test_resends_through_a_topic_are_stored_once(project, cluster, relay, key):
    topic = cluster.topic(3)
    topic.define(project)
    sender = relay(route_to(topic, key))

    def send_part(first, last):
        position = positioned("stream", len(lines(range(100, first))))
        sender.send("events", lines(range(first, last)), position).counts()

    for parts in ([(120, 140), (100, 110), (105, 125)], [(100, 150)]):
        for _ in range(2):
            sender.send("events", lines(range(20)), keyed("first")).counts()
        sender.send("events", [{"n": 20}, {"n": 20}, {"n": "bad"}], keyed("second")).counts()
        for part in parts:
            send_part(*part)
        project.penstock("run")
        shutil.rmtree(project.folder / ".penstock")
    assert numbers(project) == [*range(20), 20, 20, *range(100, 150)]
    assert rows(project, "SELECT count(*) FROM events_rejected") == [(1,)]
    assert rows(project, "SELECT DISTINCT _source FROM events WHERE n >= 100") == [("stream",)]


def test_a_request_by_two_routes_is_stored_once(project, cluster, relay, serve):
    topic = cluster.topic(2)
    topic.define(project)
    server, sender = serve(project), relay(route_to(topic, "user"))
    requests = [(lines(range(5)), keyed("a")), (lines(range(5, 10)), positioned("a", 0))]
    later = [(lines(range(10, 15)), keyed("b")), (lines(range(15, 20)), positioned("b", 0))]
    for request in requests:
        server.send("events", *request).counts()
    for request in requests + later:
        sender.send("events", *request).counts()
    project.penstock("run")
    assert numbers(project) == list(range(20))
    assert [server.send("events", *request).counts() for request in later] == [(0, 0, 5)] * 2


def test_a_key_that_is_used_for_another_body_loses_nothing_silently(project, cluster, relay):
    topic = cluster.topic()
    topic.define(project)
    sender = relay(route_to(topic))
    for n in (1, 2):
        sender.send("events", [{"n": n}], keyed("same")).counts()
    project.penstock("run")
    ((rejected,),) = rows(project, "SELECT count(*) FROM events_rejected")
    assert len(numbers(project)) + rejected == 2


def test_a_late_resend_does_not_undo_a_newer_row(project, cluster, relay):
    topic = cluster.topic(3)
    topic.define(project, "id TEXT PRIMARY KEY, n BIGINT")
    sender = relay(route_to(topic, "id"))
    for n in (1, 2, 1):
        sender.send("events", [{"id": it, "n": n} for it in "abcd"], keyed(f"k{n}")).counts()
    project.penstock("run")
    assert numbers(project) == [2] * 4


def test_an_avro_file_goes_through_a_topic(project, cluster, relay):
    topic, body = cluster.topic(2), io.BytesIO()
    topic.define(project, "n BIGINT, data BINARY")
    fastavro.writer(body, record(n="long", data="bytes"), [{"n": 1, "data": b"\xff\0"}])
    sender = relay(route_to(topic))
    for _ in range(2):
        sender.send("events", body.getvalue(), keyed("k")).counts()
    project.penstock("run")
    assert rows(project, "SELECT n, data FROM events") == [(1, b"\xff\0")]


def test_csv_through_a_topic_keeps_its_header(project, cluster, relay):
    topic = cluster.topic(3)
    topic.define(project, "n BIGINT, note TEXT")
    sender = relay(route_to(topic))
    header, first, second = "note;n\r\n", 'a;0\r\n"two\nlines";1\r\n', "c;2\r\n"
    for _ in range(2):
        sender.send("events", header + second, CSV | positioned("s", len(header + first))).counts()
        sender.send("events", header + first, CSV | positioned("s", 0)).counts()
        sender.send("events", "\ufeffn,note\n3,d\n", CSV | keyed("k")).counts()
    sender.send("events", "n,note\n4,e\n", CSV).counts()
    project.penstock("run")
    found = rows(project, "SELECT n, note FROM events ORDER BY n")
    assert found == list(enumerate(["a", "two\nlines", "c", "d", "e"]))
    assert rows(project, "SELECT raw FROM events_rejected") == []


def test_a_csv_header_that_is_not_utf8_loses_no_row(project, cluster, relay):
    topic = cluster.topic()
    topic.define(project)
    relay(route_to(topic)).send("events", "n,année\n1,a\n2,b\n".encode("latin-1"), CSV).counts()
    project.penstock("run")
    rejected = [raw for (raw,) in rows(project, "SELECT raw FROM events_rejected")]
    assert 1 in numbers(project) or "1,a" in rejected


def test_long_csv_rows_fit_where_each_alone_does(project, cluster, relay):
    topic = cluster.topic()
    topic.define(project)
    body = "n,note\n" + "".join(f"{n},{'x' * 200_000}\n" for n in range(10))
    assert relay(route_to(topic)).send("events", body, CSV).counts() == (10, 0, 0)
    project.penstock("run")
    assert numbers(project) == list(range(10))


def test_csv_without_a_content_type_goes_through_a_topic(project, cluster, relay):
    topic = cluster.topic()
    topic.define(project, "n TEXT, note TEXT", "format = 'csv'")
    relay(route_to(topic)).send("events", "note,n\na,0\n").counts()
    project.penstock("run")
    assert rows(project, "SELECT n, note FROM events") == [("0", "a")]


@pytest.mark.parametrize(
    ("name", "header", "line", "options", "arguments"),
    [
        ("app.jsonl", "", '{{"n": {0}, "note": "a\\nb{0}"}}\n', "", []),
        ("app.csv", "note,n\n", '"a\nb{0}",{0}\n', "", []),
        (
            "app.log",
            "",
            "#{0} a\nb{0}\n",
            r"pattern = '(?s)^#(?P<n>\d+) (?P<note>.*)$'",
            ["--record-start", "^#"],
        ),
    ],
    ids=["json", "csv", "multi-line"],
)
def test_an_agent_that_loses_its_state_is_stored_once(
    project, cluster, relay, name, header, line, options, arguments
):
    topic = cluster.topic(3)
    topic.define(project, "n BIGINT, note TEXT", options)
    sender = relay(route_to(topic, "n"))
    for count in (30, 60, 90):
        sender.project.write(name, header + "".join(line.format(n) for n in range(count)))
        ship_without_state(sender, name, *arguments)
        if count > 30:
            project.penstock("run")
    assert len(topic.consume()) >= 30 + 60 + 90
    found = rows(project, "SELECT n, note FROM events ORDER BY n")
    assert found == [(n, f"a\nb{n}") for n in range(90)]
    assert rows(project, "SELECT raw FROM events_rejected") == []


def test_a_record_that_is_too_large_refuses_its_whole_request(cluster, relay):
    topic = cluster.topic()
    sender = relay(route_to(topic, connection="properties.message.max.bytes = 2000"))
    reply = sender.send("events", [{"n": 0}, {"n": 1, "note": "x" * 2000}])
    assert reply.failure() == (413, "too_large")
    assert topic.consume() == []


def test_nothing_is_acknowledged_that_the_brokers_have_not(project, mock, relay):
    topic = mock.topic(2)
    topic.define(project)
    sender = relay(route_to(topic, "user", "properties.message.timeout.ms = 2000"))

    def send():
        return sender.send("events", lines(range(20)), keyed("k"))

    mock.set_down()
    assert send().status == 503
    mock.set_up()
    mock.fail_next(PRODUCE, KafkaError.TOPIC_AUTHORIZATION_FAILED)
    eventually(lambda: b"authorization failed" in send().body)
    eventually(lambda: send().status == 200)
    project.penstock("run")
    assert numbers(project) == list(range(20))


def test_a_relay_writes_again_after_a_fatal_error_of_its_producer(mock, relay):
    topic = mock.topic()
    sender = relay(route_to(topic))
    sender.send("events", [{"n": 0}]).counts()
    mock.fail_next(PRODUCE, KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER)
    eventually(lambda: sender.send("events", [{"n": 1}]).status == 200, sender.log)
    assert {json.loads(it.value())["n"] for it in topic.consume()} == {0, 1}


def test_a_spool_waits_for_the_brokers(project, mock, relay):
    topic = mock.topic(2)
    topic.define(project)
    mock.set_down()
    sender = relay(f'spool = "spool"\n{route_to(topic, "user")}')
    for first in range(0, 50, 10):
        sender.send("events", lines(range(first, first + 10))).counts()
    sender.kill()
    mock.set_up()
    sender.start()
    eventually(lambda: metric(sender, "penstock_relay_events_delivered_total") == 50)
    project.penstock("run")
    assert numbers(project) == list(range(50))


def test_a_sites_topic_is_carried_with_its_metadata(project, cluster, relay, serve):
    topic = cluster.topic(2)
    columns = "n BIGINT, k TEXT WITH (metadata = 'key'), o BIGINT WITH (metadata = 'offset')"
    server = start_core(project, serve, columns)
    values = [event(0), None, "broken", event(3)]
    topic.produce({"key": f"k{at}", "value": it, "partition": 1} for at, it in enumerate(values))
    relay(f'name = "site"\n{route_to_server(server)}{source(topic)}')
    server.await_rows("SELECT n, k, o FROM events ORDER BY n", [[0, "k0", 0], [3, "k3", 3]])
    assert server.rows("SELECT raw, line FROM events_rejected") == [["broken", 2]]
    eventually(lambda: topic.committed() == [0, 4])
    senders = eventually(lambda: status(project)["senders"])
    assert [it["name"] for it in senders] == [f"topic {topic.name} at site"]


@pytest.mark.parametrize("spool", ["", 'spool = "spool"\n'], ids=["stateless", "spooling"])
def test_two_relays_that_are_killed_carry_each_message_once(project, cluster, relay, serve, spool):
    topic, chance, starts = cluster.topic(3), random.Random(1), itertools.count(0, 20)
    server = start_core(project, serve)
    relays = [relay(spool + route_to_server(server) + source(topic)) for _ in range(2)]

    def write():
        topic.produce_numbers(range(first := next(starts), first + 20))
        time.sleep(0.1)

    with in_background(write):
        for _ in range(6):
            time.sleep(chance.uniform(0.1, 0.8))
            victim = chance.choice(relays)
            victim.kill()
            victim.start()
    count = next(starts)
    eventually(lambda: sum(topic.committed()) == count)
    await_numbers(server, range(count))
    assert b"deleted" not in project.penstock("status")


def test_offsets_wait_until_upstream_takes_the_messages(project, cluster, relay, serve):
    topic = cluster.topic()
    project.define("CREATE TABLE other (n BIGINT);")
    server = serve(project)
    topic.produce_numbers(range(5))
    carrier = relay(route_to_server(server) + source(topic))
    eventually(lambda: metric(carrier, "penstock_relay_delivery_failures_total") >= 2)
    carrier.kill()
    assert topic.committed() == [0]
    project.write("events.sql", "CREATE TABLE events (n BIGINT);")
    project.penstock("run")
    carrier.start()
    await_numbers(server, range(5))


def test_a_relay_starts_from_latest_only_once(project, cluster, relay, serve):
    topic, server = cluster.topic(2), start_core(project, serve)
    topic.produce_numbers([0, 2])
    carrier = relay(route_to_server(server) + source(topic, 'start_from = "latest"'))
    eventually(lambda: topic.committed() == [2, 0])
    carrier.kill()
    topic.produce_numbers([3, 4])
    carrier.start()
    await_numbers(server, [3, 4])


def test_a_refused_commit_does_not_move_a_start_from_latest(project, mock, relay, serve):
    topic, server = mock.topic(), start_core(project, serve)
    mock.fail_next(OFFSET_COMMIT, *[KafkaError.GROUP_AUTHORIZATION_FAILED] * 1000)
    carrier = relay(route_to_server(server) + source(topic, 'start_from = "latest"'))
    eventually(lambda: "cannot commit" in carrier.log())
    for n in range(10):
        topic.produce_numbers([n])
    mock.stop_failing(OFFSET_COMMIT)
    eventually(lambda: topic.committed() == [10])
    assert numbers(project) == list(range(10))


def test_the_core_reports_what_a_sites_topic_has_lost(project, cluster, relay, serve):
    topic, server = cluster.topic(), start_core(project, serve)
    topic.produce_numbers(range(3))
    carrier = relay(route_to_server(server) + source(topic))
    eventually(lambda: topic.committed() == [3])
    carrier.kill()
    topic.produce_numbers(range(3, 8))
    topic.delete_before(6)
    carrier.start()
    await_numbers(server, [0, 1, 2, 6, 7])
    topic.recreate()
    topic.produce_numbers(range(8, 20))
    await_numbers(server, [0, 1, 2, *range(6, 20)])
    project.penstock("run")
    shown = project.penstock("status").decode()
    assert f"3 offsets of {topic.name}/0 were deleted" in shown
    assert "deleted and made again" in shown


def test_a_relay_decodes_a_sites_avro(project, cluster, relay, serve):
    topic, schema = cluster.topic(), record(n="long", data="bytes")
    server = start_core(project, serve, "n BIGINT, data BINARY", "format = 'avro'")
    with closing(Registry()) as registry:
        number = registry.register(schema)
        topic.produce([framed(number, schema, {"n": 1, "data": b"\xff\0"}), b"\0\0\0\0\x09\x02"])
        connection = f'schema_registry = "{registry.url}"'
        relay(route_to_server(server) + source(topic, 'format = "avro"', connection))
        await_numbers(server, [1])
    assert rows(project, "SELECT data FROM events") == [(b"\xff\0",)]
    server.await_rows("SELECT reason FROM events_rejected", [["the registry has no schema 9"]])


def test_a_topic_that_two_relays_copy_is_stored_once(project, cluster, relay):
    site, core = cluster.topic(2), cluster.topic(3)
    core.define(project, "n BIGINT, k TEXT WITH (metadata = 'key')")
    for count, group in [(20, f"{site.name}-a"), (40, f"{site.name}-b")]:
        span = range(count - 20, count)
        site.produce({"key": f"k{n}", "value": event(n) if n % 5 else None} for n in span)
        carrier = relay(route_to(core) + source(site, group=group))
        eventually(lambda group=group, count=count: sum(site.committed(group)) == count)
        carrier.kill()
    assert len([it for it in core.consume() if it.value()]) == 16 + 32
    project.penstock("run")
    found = rows(project, "SELECT n, k FROM events ORDER BY n")
    assert found == [(n, f"k{n}") for n in range(40) if n % 5]


def test_a_copied_message_keeps_its_time(cluster, relay):
    site, core = cluster.topic(), cluster.topic()
    earlier = round(time.time() - 3600) * 1000
    site.produce([{"value": event(0), "timestamp": earlier}])
    relay(route_to(core) + source(site))
    assert [it.timestamp()[1] for it in eventually(core.consume)] == [earlier]


def test_identities_pass_through_two_topics(project, cluster, relay):
    site, core = cluster.topic(2), cluster.topic(3)
    core.define(project)
    sender = relay(route_to(site, "n"))
    for _ in range(2):
        sender.send("events", lines(range(10)), keyed("k")).counts()
        sender.send("events", "user,n\na,10\nb,11\n", CSV | positioned("s", 0)).counts()
    relay(route_to(core, "user") + source(site))
    eventually(lambda: sum(site.committed()) == len(site.consume()))
    project.penstock("run")
    assert numbers(project) == list(range(12))


@pytest.mark.parametrize(
    ("connection", "sources", "message"),
    [
        ('properties.acks = "1"', "", "`acks` cannot be set"),
        ("properties.enable.idempotence = false", "", "`enable.idempotence` cannot be set"),
        (f'pasword = "{SECRET}"', "", "unknown field `pasword`"),
        (f'password = "{SECRET}', "", "relay.toml"),
        ('username = "a"\npassword = "${UNSET_PASSWORD}"', "", "UNSET_PASSWORD"),
        ("", 'source = "kafak"', "no [connections.kafak]"),
        ("", 'source = "kafka"\nformat = "avro"', "`schema_registry`"),
        ("", 'source = "kafka"\nstart_from = "soon"', "earliest, latest or a time"),
    ],
)
def test_wrong_settings_stop_a_relay_from_starting(project, mock, connection, sources, message):
    sources = sources and f'[[sources]]\ntopic = "t"\ntable = "events"\n{sources}'
    project.write("relay.toml", route_to(mock.topic(), connection=connection) + sources)
    command = [project.program, "relay", "--config", "relay.toml", "--http", "127.0.0.1:0"]
    done = subprocess.run(command, cwd=project.folder, capture_output=True, timeout=DEADLINE)
    assert done.returncode == 1
    assert message in output(done)
    assert SECRET not in output(done)
