"""Topics whose brokers fail, and connections that are set up wrongly."""

import itertools
import random
import re
import shutil
import ssl
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from confluent_kafka import KafkaError, Producer
from kafka import (
    FETCH,
    LIST_OFFSETS,
    OFFSET_COMMIT,
    MockCluster,
    await_numbers,
    event,
    metric,
    numbers,
    output,
    paused,
    rows,
    status,
)
from server import DEADLINE, eventually, in_background
from test_server_guards import write_certificate

SECRET = "correct-horse-battery"
LOGIN = f'username = "reader"\npassword = "{SECRET}"\n'
TIMED = "n BIGINT, ts TIMESTAMP"
VIEW = """CREATE MATERIALIZED VIEW counts AS
SELECT date_trunc('second', ts) AS second, count(*) AS n FROM events GROUP BY 1"""
# What a broker says while its cluster is in flux.
PASSING_ERRORS = [
    KafkaError._TRANSPORT,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.REQUEST_TIMED_OUT,
    KafkaError.KAFKA_STORAGE_ERROR,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.OFFSET_NOT_AVAILABLE,
]


@pytest.fixture
def cluster():
    with closing(MockCluster()) as cluster:
        yield cluster


@pytest.fixture
def topic(cluster):
    return cluster.topic()


def failure(project, *arguments):
    done = project.attempt(*arguments or ["run"])
    assert done.returncode == 1, output(done)
    assert SECRET not in output(done)
    return output(done)


def held_back_by(project):
    return status(project)["held_back_by"] or ""


def produce_now(topic, n):
    """Gives the end of the event's second."""
    now = datetime.now(UTC)
    topic.produce([event(n, ts=now.isoformat())])
    return now.replace(microsecond=0) + timedelta(seconds=1)


def clock_passes(instant):
    eventually(lambda: datetime.now(UTC) > instant)


def tls_context(project):
    write_certificate(project, "broker")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(project.folder / "broker.crt", project.folder / "broker.key")
    return context


def test_lag_holds_intervals_open(project, cluster, topic, serve):
    topic.define(project, TIMED, "time = 'ts', wait = '0 seconds'", views=VIEW)
    end = produce_now(topic, 0)
    cluster.fail_next(FETCH, *[KafkaError.KAFKA_STORAGE_ERROR] * 1000)
    server = serve(project)
    clock_passes(end + timedelta(seconds=1))
    eventually(lambda: metric(server, "penstock_topic_lag") == 1)
    assert held_back_by(project) == f"waiting for topic {topic.name}"
    assert [it["state"] for it in status(project)["senders"]] == ["behind"]
    through = status(project, "counts")["complete_through"]
    assert through is None or datetime.fromisoformat(through) < end
    cluster.stop_failing(FETCH)
    server.await_rows("SELECT n FROM counts", [[1]])
    eventually(lambda: metric(server, "penstock_topic_lag") == 0)


def test_dead_brokers_hold_intervals_open_until_the_timeout(project, cluster, topic, serve):
    options = "time = 'ts', wait = '0 seconds', source_timeout = '{}'"
    topic.define(project, TIMED, options.format("1 hour"), views=VIEW)
    produce_now(topic, 0)
    server = serve(project)
    server.await_rows("SELECT sum(n) FROM counts", [[1]])
    cluster.set_down()
    server.send("events", [{"n": 1, "ts": datetime.now(UTC) + timedelta(seconds=1)}]).counts()
    clock_passes(datetime.now(UTC) + timedelta(seconds=3))
    eventually(lambda: f"cannot read the topic {topic.name}" in held_back_by(project))
    assert topic.name in failure(project)
    assert server.value("SELECT sum(n) FROM counts") == 1
    assert server.value("SELECT sum(n) FROM counts_live") == 2
    topic.define(project, TIMED, options.format("1 second"), views=VIEW)
    project.attempt("run")
    server.await_rows("SELECT sum(n) FROM counts", [[2]])
    assert [it["state"] for it in status(project)["senders"]] == ["timed_out"]
    cluster.set_up()
    topic.produce([event(2, ts=(datetime.now(UTC) - timedelta(minutes=1)).isoformat())])
    server.await_rows("SELECT sum(n) FROM counts", [[3]])


def test_a_server_stops_cleanly_while_its_brokers_are_down(project, cluster, topic, serve):
    topic.define(project, flush_after="50 milliseconds")
    topic.produce_numbers(range(3))
    server = serve(project)
    await_numbers(server, range(3))
    cluster.set_down()
    server.stop()
    assert numbers(project) == [0, 1, 2]


def test_reading_goes_on_without_a_broker_that_stays_down(project, serve):
    with closing(MockCluster(2)) as cluster:
        topic = cluster.topic(2)
        topic.define(project)
        server = serve(project)
        for broker, other in [(1, 2), (2, 1)]:
            cluster.set_up(broker)
            for partition in range(2):
                cluster.set_leader(topic, partition, broker)
            cluster.set_down(other)
            topic.produce_numbers([2 * broker - 2, 2 * broker - 1])
            await_numbers(server, range(2 * broker))
        server.kill()


def test_run_publishes_nothing_over_a_topic_that_it_cannot_read(project, cluster, topic):
    topic.define(project, TIMED, "time = 'ts', wait = '0 seconds'", views=VIEW)
    project.penstock("run")
    end = produce_now(topic, 0)
    cluster.set_down()
    message = failure(project)
    assert f"cannot read the topic {topic.name}" in message
    assert cluster.brokers in message
    through = status(project, "counts")["complete_through"]
    assert through is None or datetime.fromisoformat(through) < end
    cluster.set_up()
    project.penstock("run")
    assert rows(project, "SELECT n FROM counts") == [(1,)]


@pytest.mark.parametrize(
    ("request_kind", "error"),
    [
        (FETCH, KafkaError._TRANSPORT),
        (FETCH, KafkaError.NOT_LEADER_FOR_PARTITION),
        (FETCH, KafkaError.OFFSET_OUT_OF_RANGE),
        (FETCH, KafkaError.UNKNOWN),
        (LIST_OFFSETS, KafkaError._TRANSPORT),
        (LIST_OFFSETS, KafkaError.NOT_LEADER_FOR_PARTITION),
        (LIST_OFFSETS, KafkaError.OFFSET_NOT_AVAILABLE),
    ],
)
def test_run_outlasts_a_passing_error(project, cluster, topic, request_kind, error):
    topic.define(project)
    topic.produce_numbers(range(5))
    cluster.fail_next(request_kind, error)
    project.penstock("run")
    assert numbers(project) == list(range(5))


def test_a_group_that_refuses_offsets_is_only_a_warning(project, cluster, topic):
    topic.define(project)
    topic.produce_numbers(range(5))
    cluster.fail_next(OFFSET_COMMIT, KafkaError.GROUP_AUTHORIZATION_FAILED)
    done = project.attempt("run")
    assert done.returncode == 0
    assert "cannot commit the offsets to the consumer group" in output(done)
    project.penstock("run")
    assert (numbers(project), topic.committed()) == (list(range(5)), [5])


def test_a_server_says_that_its_group_refuses_offsets(project, cluster, topic, serve):
    topic.define(project, flush_after="50 milliseconds")
    topic.produce_numbers(range(5))
    cluster.fail_next(OFFSET_COMMIT, *[KafkaError.GROUP_AUTHORIZATION_FAILED] * 3)
    server = serve(project)
    eventually(lambda: topic.committed() == [5])
    assert "Group authorization failed" in server.log()


def test_a_topic_that_is_not_permitted(project, cluster, topic):
    topic.define(project)
    cluster.set_topic_error(topic, KafkaError.TOPIC_AUTHORIZATION_FAILED)
    assert "authorization failed" in failure(project)


def test_a_batch_with_a_wrong_checksum_is_not_skipped(project, cluster, topic):
    # The mock's transaction markers have no checksum.
    producer = cluster.client(Producer, transactional_id="test")
    producer.init_transactions(DEADLINE)
    producer.begin_transaction()
    producer.produce(topic.name, event(0))
    producer.commit_transaction(DEADLINE)
    topic.produce_numbers([1])
    topic.define(project)
    assert "CRC" in failure(project)
    topic.define(project, connection="properties.check.crcs = false")
    project.penstock("run")
    assert numbers(project) == [0, 1]


def test_without_ids_a_shorter_topic_is_read_again(project, cluster, topic):
    cluster.hide_topic_ids()
    topic.define(project)
    topic.produce_numbers(range(5))
    project.penstock("run")
    topic.recreate()
    topic.produce_numbers([5, 6])
    assert "now ends at offset 2, but was read up to 5" in output(project.attempt("run"))
    topic.produce_numbers(range(7, 12))
    project.penstock("run")
    assert (numbers(project), topic.committed()) == (list(range(12)), [7])
    assert b"has moved back" in project.penstock("status")


def test_without_ids_a_server_reads_a_shorter_topic_again(project, cluster, topic, serve):
    cluster.hide_topic_ids()
    topic.define(project)
    topic.produce_numbers(range(5))
    server = serve(project)
    await_numbers(server, range(5))
    with paused(server):
        topic.recreate()
        topic.produce_numbers([5, 6])
    await_numbers(server, range(7))
    topic.produce_numbers(range(7, 12))
    await_numbers(server, range(12))


def test_brokers_that_gain_ids_do_not_make_it_another_topic(project, cluster, topic):
    cluster.hide_topic_ids()
    topic.define(project)
    topic.produce_numbers(range(5))
    project.penstock("run")
    cluster.show_topic_ids()
    topic.produce_numbers([5])
    project.penstock("run")
    assert numbers(project) == list(range(6))
    topic.recreate()
    topic.produce_numbers(range(6, 20))
    project.penstock("run")
    assert numbers(project) == list(range(20))


def test_a_partition_without_a_leader_does_not_stop_the_others(project, cluster, serve):
    topic = cluster.topic(2)
    topic.define(project)
    topic.produce_numbers([0, 1])
    cluster.set_leader(topic, 1, -1)
    server = serve(project)
    eventually(lambda: server.rows("SELECT n FROM events") or "cannot" in held_back_by(project))
    eventually(lambda: topic.name in held_back_by(project))
    while_leaderless = numbers(project)
    cluster.set_leader(topic, 1, 1)
    await_numbers(server, [0, 1])
    assert while_leaderless == [0]


@pytest.mark.parametrize("seed", [1])
def test_every_acknowledged_message_is_stored_once_through_chaos(project, serve, seed):
    chance, counter, acknowledged = random.Random(seed), itertools.count(), []
    with closing(MockCluster(3)) as cluster:
        topic = cluster.topic(4)
        producer = cluster.client(Producer, linger_ms=100, reconnect_backoff_max_ms=200)

        def note(error, message):
            if not error:
                acknowledged.append(message)

        def write():
            producer.produce(topic.name, event(next(counter)), on_delivery=note)
            producer.poll(0)
            time.sleep(0.002)

        place = "p INT WITH (metadata = 'partition'), o BIGINT WITH (metadata = 'offset')"
        topic.define(project, f"n BIGINT, {place}", flush_after="200 milliseconds")
        server = serve(project)
        with in_background(write):
            for fault in chance.sample(["down", "move", "error", "kill", "wipe"] * 4, 20):
                broker = chance.randint(1, 3)
                if fault == "down":
                    cluster.set_down(broker)
                    time.sleep(chance.uniform(0, 0.4))
                    cluster.set_up(broker)
                elif fault == "move":
                    cluster.set_leader(topic, chance.randrange(4), broker)
                elif fault == "error":
                    request = chance.choice([FETCH, FETCH, LIST_OFFSETS, OFFSET_COMMIT])
                    cluster.fail_next(request, *chance.sample(PASSING_ERRORS, 2))
                else:
                    server.kill()
                    if fault == "wipe":
                        shutil.rmtree(project.folder / ".penstock")
                    server.start()
                time.sleep(chance.uniform(0.1, 0.6))
        assert producer.flush(DEADLINE) == 0
        for request in (FETCH, LIST_OFFSETS, OFFSET_COMMIT):
            cluster.stop_failing(request)
        # The producer's own retries may have doubled some, so offsets tell messages apart.
        written, expected = (
            sorted((it.partition(), it.offset(), it.value().decode()) for it in messages)
            for messages in (topic.consume(), acknowledged)
        )
        assert set(written) >= set(expected) > set()
        eventually(lambda: sum(topic.committed()) == len(written), server.log)
        server.stop()
    stored = rows(project, "SELECT p, o, n FROM events ORDER BY p, o")
    assert [(p, o, event(n)) for p, o, n in stored] == written
    assert b"deleted" not in project.penstock("status")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f'pasword = "{SECRET}"', "unknown field `pasword`"),
        (f'password = "{SECRET}', "penstock.toml"),
        (f"password = {SECRET}", "penstock.toml"),
        (f'{LOGIN}sasl = "kerberos"', "scram-sha-256"),
        ('sasl = "plain"', "SASL needs a `username` and a `password`"),
        (f'password = "{SECRET}"', "`username`"),
        ('username = "reader"\npassword = "${UNSET_PASSWORD}"', "UNSET_PASSWORD"),
        ('tls_ca = "missing.crt"', "missing.crt"),
        ('properties."isolation.level" = "read_uncommitted"', "`isolation.level` cannot be set"),
        ("properties.enable.auto.commit = true", "`enable.auto.commit` cannot be set"),
        ('properties."topic.auto.offset.reset" = "latest"', "cannot be set"),
        (f'properties.sasl.pasword = "{SECRET}"', "the property `sasl.pasword`"),
        ('properties.fetch.wait.max.ms = "soon"', "the property `fetch.wait.max.ms`"),
    ],
)
def test_wrong_connection_settings(project, topic, settings, message):
    topic.define(project, connection=settings)
    assert message in failure(project)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ("n INT", "source = 'kafak', topic = 't'", "kafak"),
        ("n INT", "source = 'kafka'", "needs both `source` and `topic`"),
        ("n INT", "group = 'g'", "needs both `source` and `topic`"),
        ("n INT", "source = 'kafka', topic = '^a.*'", "a topic's name has"),
        ("n INT", "source = 'kafka', topic = 't', start_from = 'soon'", "earliest, latest or"),
        ("n INT", "source = 'kafka', topic = 't', format = 'parquet'", "cannot be Parquet"),
        ("n INT", "source = 'kafka', topic = 't', format = 'avro'", "`schema_registry`"),
        ("n INT WITH (metadata = 'offset')", "source = 'kafka', topic = 't'", "must be BIGINT"),
        ("n INT WITH (metadata = 'header')", "source = 'kafka', topic = 't'", "partition"),
    ],
)
def test_plan_finds_wrong_table_options(project, cluster, columns, options, message):
    project.define(f"CREATE TABLE events ({columns}) WITH ({options});")
    project.append("penstock.toml", cluster.connection())
    assert message in failure(project, "plan")


def test_only_reading_needs_the_secrets(project, topic, monkeypatch):
    topic.define(project, connection='properties.client.id = "${CLIENT_NAME}"')
    topic.produce_numbers([0])
    project.penstock("plan")
    with monkeypatch.context() as environment:
        environment.setenv("CLIENT_NAME", "test")
        project.penstock("run")
    assert (numbers(project), status(project)["rows"]) == ([0], 1)


@pytest.mark.parametrize("mechanism", ["plain", "scram-sha-256", "scram-sha-512"])
def test_sasl_over_tls(project, cluster, topic, mechanism):
    topic.produce_numbers(range(3))
    cluster.put_behind_gateway(tls=tls_context(project), login=("reader", SECRET))
    topic.define(project, connection=f'{LOGIN}sasl = "{mechanism}"\ntls_ca = "broker.crt"')
    project.penstock("run")
    assert numbers(project) == [0, 1, 2]


def test_a_client_certificate(project, cluster, topic):
    topic.produce_numbers(range(3))
    context = tls_context(project)
    write_certificate(project, "client")
    context.load_verify_locations(project.folder / "client.crt")
    context.verify_mode = ssl.CERT_REQUIRED
    cluster.put_behind_gateway(tls=context)
    files = 'tls_ca = "broker.crt"\ntls_certificate = "client.crt"\ntls_key = "client.key"'
    topic.define(project, connection=files)
    project.penstock("run")
    assert numbers(project) == [0, 1, 2]


def test_a_broker_that_is_not_trusted(project, cluster, topic):
    cluster.put_behind_gateway(tls=tls_context(project), login=("reader", SECRET))
    write_certificate(project, "other")
    topic.define(project, connection=f'{LOGIN}tls_ca = "other.crt"')
    assert "certificate verify failed" in failure(project)


def test_a_password_goes_in_the_clear_only_if_the_settings_say_so(project, cluster, topic):
    topic.produce_numbers([0])
    cluster.put_behind_gateway(login=("reader", SECRET))
    topic.define(project, connection=LOGIN)
    assert re.search("SSL|TLS", failure(project))
    topic.define(project, connection=f"{LOGIN}tls = false")
    project.penstock("run")
    assert numbers(project) == [0]


def test_a_wrong_password_is_reported_and_never_shown(project, cluster, topic, serve):
    cluster.put_behind_gateway(login=("reader", "another"))
    topic.define(project, connection=f'{LOGIN}tls = false\nproperties.debug = "all"')
    server = serve(project)
    eventually(lambda: "Authentication failed" in held_back_by(project))
    assert "Authentication failed" in failure(project)
    shown = [server.log(), server.get("/metrics").body.decode()]
    shown += [output(project.attempt(command)) for command in ("plan", "status")]
    assert not any(SECRET in it for it in shown)
    server.kill()
    stored = (it for folder in ("lake", ".penstock") for it in (project.folder / folder).rglob("*"))
    assert not any(SECRET.encode() in it.read_bytes() for it in stored if it.is_file())
