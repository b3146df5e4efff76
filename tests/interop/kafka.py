"""Brokers to test against: librdkafka's mock cluster, or those in PENSTOCK_KAFKA_BROKERS."""

import ctypes
import hashlib
import hmac
import json
import os
import signal
import socket
import socketserver
import struct
import threading
import uuid
from base64 import b64decode, b64encode
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path

import confluent_kafka
from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from server import DEADLINE, eventually

REAL_BROKERS = os.environ.get("PENSTOCK_KAFKA_BROKERS")

# The numbers of requests in Kafka's protocol.
PRODUCE, FETCH, LIST_OFFSETS, METADATA, OFFSET_COMMIT, OFFSET_FETCH = 0, 1, 2, 3, 8, 9
SASL_HANDSHAKE, API_VERSIONS, SASL_AUTHENTICATE = 17, 18, 36


def any_cluster():
    return RealCluster(REAL_BROKERS) if REAL_BROKERS else MockCluster()


class Cluster:
    def __init__(self, brokers):
        self.brokers = brokers

    def topic(self, partitions=1):
        name = f"penstock-test-{uuid.uuid4().hex[:12]}"
        self.create(name, partitions)
        return Topic(self, name, partitions)

    def client(self, kind, **properties):
        """In the names of `properties`, an underscore stands for a dot."""
        dotted = {name.replace("_", "."): value for name, value in properties.items()}
        return kind({"bootstrap.servers": self.brokers, "log_level": 0} | dotted)

    def connection(self, settings="", name="kafka"):
        return f'[connections.{name}]\ntype = "kafka"\nbrokers = "{self.brokers}"\n{settings}\n'


class RealCluster(Cluster):
    def __init__(self, brokers):
        super().__init__(brokers)
        self.admin, self.names = self.client(AdminClient), set()

    def create(self, name, partitions):
        self.admin.create_topics([NewTopic(name, partitions)])[name].result(DEADLINE)
        self.names.add(name)
        eventually(lambda: self._led_partitions(name) == partitions)

    def delete(self, name):
        self.admin.delete_topics([name])[name].result(DEADLINE)
        self.names.remove(name)
        eventually(lambda: self._led_partitions(name) == 0)

    def delete_records(self, name, partition, before):
        (done,) = self.admin.delete_records([TopicPartition(name, partition, before)]).values()
        done.result(DEADLINE)

    def allow_growth(self):
        pass

    def grow(self, topic, partitions):
        asked = [NewPartitions(topic.name, partitions)]
        self.admin.create_partitions(asked)[topic.name].result(DEADLINE)
        eventually(lambda: self._led_partitions(topic.name) == partitions)

    def _led_partitions(self, name):
        topic = self.admin.list_topics(timeout=DEADLINE).topics.get(name)
        return sum(it.leader >= 0 for it in topic.partitions.values()) if topic else 0

    def close(self):
        for name in list(self.names):
            self.delete(name)


@cache
def _librdkafka():
    wheel = Path(confluent_kafka.__file__).parents[1] / "confluent_kafka.libs"
    library = ctypes.CDLL(str(next(wheel.glob("librdkafka*"))))
    for name in ("conf_new", "new", "mock_cluster_new"):
        getattr(library, f"rd_kafka_{name}").restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    return library


class MockCluster(Cluster):
    def __init__(self, size=1):
        library, self.size, self.gateway = _librdkafka(), size, None
        settings, no_text = ctypes.c_void_p(library.rd_kafka_conf_new()), (None, ctypes.c_size_t())
        library.rd_kafka_conf_set(settings, b"log_level", b"0", *no_text)
        self.owner = ctypes.c_void_p(library.rd_kafka_new(0, settings, *no_text))
        self.handle = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(self.owner, size))
        super().__init__(self._call("cluster_bootstraps").decode())

    def _call(self, name, *arguments):
        arguments = (it.encode() if isinstance(it, str) else it for it in arguments)
        return getattr(_librdkafka(), f"rd_kafka_mock_{name}")(self.handle, *arguments)

    def _do(self, name, *arguments):
        assert self._call(name, *arguments) == 0, name

    def create(self, name, partitions):
        self._do("topic_create", name, partitions, self.size)

    def delete(self, name):
        self._do("topic_delete", name)

    def delete_records(self, name, partition, before):
        self._do("partition_delete_records", name, partition, ctypes.c_int64(before))

    def set_down(self, broker=1):
        self._do("broker_set_down", broker)

    def set_up(self, broker=1):
        self._do("broker_set_up", broker)

    def set_leader(self, topic, partition, broker):
        self._do("partition_set_leader", topic.name, partition, broker)

    def set_topic_error(self, topic, error):
        self._call("topic_set_error", topic.name, error)

    def fail_next(self, request, *errors):
        codes = (ctypes.c_int * len(errors))(*errors)
        self._call("push_request_errors_array", request, ctypes.c_size_t(len(errors)), codes)

    def stop_failing(self, request):
        self._call("clear_request_errors", request)

    def limit_version(self, request, highest):
        self._do("set_apiversion", request, 0, highest)

    def hide_topic_ids(self):
        """As brokers before Kafka 2.8 do."""
        self.limit_version(METADATA, 9)
        self.limit_version(FETCH, 11)

    def show_topic_ids(self):
        self.limit_version(METADATA, 12)
        self.limit_version(FETCH, 16)

    allow_growth = hide_topic_ids

    def grow(self, topic, partitions):
        """The mock cannot add partitions. Without ids, a wider copy passes for the same topic."""
        messages = topic.consume()
        self.delete(topic.name)
        self.create(topic.name, partitions)
        topic.produce({"value": it.value(), "partition": it.partition()} for it in messages)

    def put_behind_gateway(self, **abilities):
        self.limit_version(LIST_OFFSETS, 2)
        self.limit_version(FETCH, 4)
        self.gateway = Gateway(self.brokers, **abilities)
        self._call("broker_set_host_port", 1, *self.gateway.server_address)
        self.brokers = "{}:{}".format(*self.gateway.server_address)

    def close(self):
        self._call("cluster_destroy")
        _librdkafka().rd_kafka_destroy(self.owner)
        if self.gateway:
            self.gateway.shutdown()
            self.gateway.server_close()


class Topic:
    def __init__(self, cluster, name, partitions):
        self.cluster, self.name, self.partitions = cluster, name, partitions

    def produce(self, messages, **properties):
        """Each is a value, or the arguments of `Producer.produce`. Gives them as acknowledged."""
        producer, reports = self.cluster.client(Producer, **properties), []
        producer.list_topics(self.name, DEADLINE)
        for message in messages:
            arguments = message if isinstance(message, dict) else {"value": message}
            producer.produce(self.name, on_delivery=lambda *it: reports.append(it), **arguments)
        assert producer.flush(DEADLINE) == 0
        assert not any(error for error, _ in reports)
        return [message for _, message in reports]

    def produce_numbers(self, numbers, **properties):
        spread = ({"value": event(n), "partition": n % self.partitions} for n in numbers)
        return self.produce(spread, **properties)

    def consume(self):
        settings = {"group_id": "test", "enable_auto_commit": False, "enable_partition_eof": True}
        with closing(self.cluster.client(Consumer, fetch_wait_max_ms=10, **settings)) as consumer:
            consumer.list_topics(self.name, DEADLINE)
            consumer.assign(self._partitions(confluent_kafka.OFFSET_BEGINNING))
            messages, ended = [], set()
            while len(ended) < self.partitions:
                message = consumer.poll(DEADLINE)
                if message.error():
                    assert message.error().code() == KafkaError._PARTITION_EOF, message.error()
                    ended.add(message.partition())
                else:
                    messages.append(message)
        return messages

    def committed(self, group=None):
        """The group's offset in each partition, or 0."""
        with closing(self.cluster.client(Consumer, group_id=group or self.name)) as consumer:
            return [max(it.offset, 0) for it in consumer.committed(self._partitions(), DEADLINE)]

    def end(self, partition=0):
        with closing(self.cluster.client(Consumer, group_id="test")) as consumer:
            return consumer.get_watermark_offsets(TopicPartition(self.name, partition), DEADLINE)[1]

    def _partitions(self, *offset):
        return [TopicPartition(self.name, it, *offset) for it in range(self.partitions)]

    def recreate(self):
        self.cluster.delete(self.name)
        self.cluster.create(self.name, self.partitions)

    def grow(self, partitions):
        self.cluster.grow(self, partitions)
        self.partitions = partitions

    def delete_before(self, offset, partition=0):
        self.cluster.delete_records(self.name, partition, offset)

    def define(self, project, columns="n BIGINT", options="", connection="", views="", **settings):
        """Makes `events` a table that reads this topic, with the topic's name as its group."""
        source = f"source = 'kafka', topic = '{self.name}', group = '{self.name}'"
        options = ", ".join(filter(None, [source, options]))
        project.define(f"CREATE TABLE events ({columns}) WITH ({options});\n{views}", **settings)
        project.append("penstock.toml", self.cluster.connection(connection))


class Gateway(socketserver.ThreadingTCPServer):
    """Stands before one mock broker, and adds what that lacks. Topics must have one partition.

    `tls` is a server's context, `login` a user and a password, `times` each offset's time in
    milliseconds, and `aborted` the offsets that are in aborted transactions.
    """

    daemon_threads = True

    def __init__(self, broker, tls=None, login=None, times=(), aborted=()):
        super().__init__(("127.0.0.1", 0), _GatewayConnection)
        self.broker, self.tls, self.login = tuple(broker.split(":")), tls, login
        self.times, self.aborted = times, aborted
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _GatewayConnection(socketserver.BaseRequestHandler):
    def handle(self):
        tls, self.is_admitted = self.server.tls, self.server.login is None
        with suppress(OSError, EOFError), socket.create_connection(self.server.broker) as broker:
            client = tls.wrap_socket(self.request, server_side=True) if tls else self.request
            with client:
                while True:
                    _send(client, self._answer(_receive(client), broker))

    def _answer(self, request, broker):
        kind, _, number, name_length = struct.unpack_from(">hh4sh", request)
        body = request[10 + name_length :]
        if kind == SASL_HANDSHAKE:
            self.exchange = self._log_in(body[2:].decode())
            next(self.exchange)
            return number + struct.pack(">hi", 0, 1) + body
        if kind == SASL_AUTHENTICATE:
            reply = self.exchange.send(body[4:].decode())
            if reply is None:
                why = b"Authentication failed"
                code = KafkaError.SASL_AUTHENTICATION_FAILED
                return number + struct.pack(">hh", code, len(why)) + why + bytes(4)
            return number + struct.pack(">hhi", 0, -1, len(reply)) + reply.encode()
        if not self.is_admitted and kind != API_VERSIONS:
            raise EOFError
        _send(broker, request)
        amend = {API_VERSIONS: self._offer_sasl, LIST_OFFSETS: self._find_time, FETCH: self._abort}
        response = _receive(broker)
        return amend[kind](body, response) if kind in amend else response

    def _offer_sasl(self, _, response):
        error, count = struct.unpack_from(">hi", response, 4)
        offers = struct.pack(">i6h", count + 2, SASL_HANDSHAKE, 0, 1, SASL_AUTHENTICATE, 0, 0)
        return response if error else response[:6] + offers + response[10:]

    def _find_time(self, request, response):
        time = int.from_bytes(request[-8:], signed=True)
        offset = next((at for at, it in enumerate(self.server.times) if it >= time), -1)
        return response if time < 0 else response[:-8] + struct.pack(">q", offset)

    def _abort(self, request, response):
        """The mock sends one batch at a time, and never lists aborted transactions."""
        list_at = 14 + int.from_bytes(response[12:14]) + 26
        batch, reads_committed = response[list_at + 8 :], request[16]
        first_offset, producer = batch[:8], batch[43:51]
        if not (batch and reads_committed and int.from_bytes(first_offset) in self.server.aborted):
            return response
        listed = struct.pack(">i", 1) + producer + first_offset
        return response[:list_at] + listed + response[list_at + 4 :]

    def _log_in(self, mechanism):
        """RFC 4616 and RFC 5802. Yields each reply, or None to refuse."""
        (user, password), first = self.server.login, (yield)
        if mechanism == "PLAIN":
            self.is_admitted = first.split("\0")[1:] == [user, password]
            yield "" if self.is_admitted else None
            return
        digest, first, salt = f"sha{mechanism[-3:]}", first.removeprefix("n,,"), os.urandom(16)
        name, nonce = first.split(",")
        challenge = f"{nonce}{salt.hex()},s={b64encode(salt).decode()},i=4096"
        final, proof = (yield challenge).split(",p=")
        said = f"{first},{challenge},{final}".encode()
        salted = hashlib.pbkdf2_hmac(digest, password.encode(), salt, 4096)
        key = hmac.digest(salted, b"Client Key", digest)
        signature = hmac.digest(hashlib.new(digest, key).digest(), said, digest)
        expected = bytes(a ^ b for a, b in zip(key, signature, strict=True))
        self.is_admitted = (name, b64decode(proof)) == (f"n={user}", expected)
        own = hmac.digest(hmac.digest(salted, b"Server Key", digest), said, digest)
        yield f"v={b64encode(own).decode()}" if self.is_admitted else None


def _send(peer, frame):
    peer.sendall(len(frame).to_bytes(4) + frame)


def _receive(peer):
    def exactly(size):
        received = b""
        while len(received) < size:
            if not (more := peer.recv(size - len(received))):
                raise EOFError
            received += more
        return received

    return exactly(int.from_bytes(exactly(4)))


def event(n, **fields):
    return json.dumps({"n": n} | fields)


def rows(project, query):
    return [tuple(row.values()) for row in project.sql(query).to_pylist()]


def numbers(project):
    return [n for (n,) in rows(project, "SELECT n FROM events ORDER BY n")]


def await_numbers(server, expected):
    """Fails at once, not at the deadline, if a number is doubled or does not belong."""

    def stored():
        return [n for (n,) in server.rows("SELECT n FROM events ORDER BY n")]

    expected = sorted(expected)
    eventually(lambda: len(stored()) >= len(expected), lambda: f"{stored()}\n{server.log()}")
    assert stored() == expected


def output(done):
    return (done.stdout + done.stderr).decode()


def status(project, name="events"):
    relations = json.loads(project.penstock("status", "--format", "json"))["relations"]
    return next(it for it in relations if it["name"].split(".")[-1] == name)


def metric(server, name):
    families = text_string_to_metric_families(server.get("/metrics").body.decode())
    return next((it.value for family in families for it in family.samples if it.name == name), None)


@contextmanager
def paused(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)
