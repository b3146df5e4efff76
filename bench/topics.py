"""What is measured of Kafka sources, against librdkafka's mock cluster in another process."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from confluent_kafka import Consumer, Producer, TopicPartition

from bench import avro, background, check, data, duck, meters
from bench.check import Digest
from bench.example import Example
from bench.harness import Bench
from bench.report import Result, medians
from bench.server import PATIENCE_SECONDS, Server

FORMATS = {"JSON": "json", "Avro": "avro"}
BATCH_EVENTS = 2000
HTTP_CONNECTIONS = 4
# The mock keeps 5 MiB of a partition, which is about 25,000 auctions with lz4.
PARTITION_EVENTS = 16_000


def kafka(bench: Bench) -> list[Result]:
    adtech, events = bench.example("adtech").only("auctions"), max(bench.rows // 4, 1)
    auctions = data.first_lines(adtech.tables["auctions"], events, bench.scratch)
    lines = auctions.file.read_bytes().splitlines()
    partitions = math.ceil(events / PARTITION_EVENTS)
    with bench.duckdb() as db:
        digest = Digest.of(db, duck.scan(auctions))
    with (
        background.listening("broker.py", str(partitions), *FORMATS.values()) as brokers,
        avro.registry(auctions) as registry,
    ):
        _fill(brokers, "json", partitions, lines)
        _fill(brokers, "avro", partitions, avro.messages(auctions))
        settings = f"""
            [connections.mock]
            type = "kafka"
            brokers = "{brokers}"
            schema_registry = "{registry}"
        """
        runs = [_one_run(bench, adtech, settings, lines, digest) for _ in range(bench.runs)]
    return medians(runs)


def _one_run(
    bench: Bench, adtech: Example, settings: str, lines: list[bytes], digest: Digest
) -> list[Result]:
    def server_microseconds(example: Example, feed: Callable[[Server], None]) -> float:
        """The CPU for each event, from the start to the exit, so with the last flush."""
        before = meters.ended_children_cpu_seconds()
        with bench.serve(example, settings) as server:
            feed(server)
        seconds = meters.ended_children_cpu_seconds() - before
        with bench.duckdb() as db:
            digest.check(db, server.project, "auctions")
        return seconds / len(lines) * 1e6

    def run_rate(example: Example) -> float:
        project = bench.emptied("penstock")
        example.write_definitions(project, settings)
        seconds = bench.penstock.measure(project, "run").seconds
        with bench.duckdb() as db:
            digest.check(db, project, "auctions")
        return len(lines) / seconds

    http, results = server_microseconds(adtech, partial(_post, lines)), []
    for kind, topic in FORMATS.items():
        source = f"source = 'mock', topic = '{topic}', format = '{topic}', start_from = 'earliest'"
        reading = adtech.edited("auctions", "files = 'data/auctions*.jsonl'", source)
        cpu = server_microseconds(reading, lambda it: it.await_events("auctions", len(lines), 0.1))
        results += [
            Result(f"Kafka, {kind}: server's CPU an event", cpu, {"JSON over HTTP": http}, "µs"),
            Result(f"Kafka, {kind}: run on a filled topic", run_rate(reading), unit="/s"),
        ]
    return results


def _post(lines: list[bytes], server: Server) -> None:
    def send(start: int) -> int:
        return server.send("auctions", b"\n".join(lines[start : start + BATCH_EVENTS]))

    with ThreadPoolExecutor(HTTP_CONNECTIONS) as threads:
        accepted = sum(threads.map(send, range(0, len(lines), BATCH_EVENTS)))
    check.equal("the number of accepted events", accepted, len(lines))


def _fill(brokers: str, topic: str, partitions: int, messages: Iterable[bytes]) -> None:
    """Deals the messages round the partitions, and checks that the mock has kept them all."""
    client = {"bootstrap.servers": brokers, "log_level": 3}
    batching = {"batch.num.messages": BATCH_EVENTS, "batch.size": 4 << 20, "linger.ms": 60_000}
    room = {"queue.buffering.max.messages": 0, "message.max.bytes": 4 << 20}
    producer, sent = Producer({**client, **batching, **room, "compression.type": "lz4"}), 0
    for message in messages:
        producer.produce(topic, message, partition=sent % partitions)
        sent += 1
        if sent % BATCH_EVENTS == 0:
            producer.poll(0)
    producer.flush(PATIENCE_SECONDS)
    with closing(Consumer({**client, "group.id": "bench"})) as consumer:
        parts = [TopicPartition(topic, number) for number in range(partitions)]
        ends = [consumer.get_watermark_offsets(part, PATIENCE_SECONDS) for part in parts]
    check.equal(f"the length of the topic {topic}", sum(high - low for low, high in ends), sent)


CASES = {"kafka": kafka}
