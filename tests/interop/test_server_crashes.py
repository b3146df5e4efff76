"""Producers and readers carry on through `kill -9`. Each event is stored once, and seen once."""

import http.client
import json
import random
import time
from datetime import UTC, datetime, timedelta

import pyarrow as pa
from readers import READERS, assert_same_rows
from server import eventually, in_background, keyed, positioned

KILLS = 100
SQL = """
CREATE TABLE events (ts TIMESTAMP NOT NULL, producer TEXT, n BIGINT) WITH (time = 'ts');
CREATE MATERIALIZED VIEW hourly AS
SELECT date_trunc('hour', ts) AS hour, producer, count(*) AS events, sum(n) AS total
FROM events GROUP BY 1, 2;
"""
# Each gives every producer's count and the sum of its numbers.
TABLE = "SELECT producer, count(*), sum(n) FROM events GROUP BY 1"
LIVE = "SELECT producer, sum(events), sum(total) FROM hourly_live GROUP BY 1"
REJECTS = """
SELECT split_part(raw, ' ', 1), count(*), sum(split_part(raw, ' ', 2)::BIGINT)
FROM events_rejected GROUP BY 1
"""


def despite_kills(call):
    def attempt():
        try:
            return call()
        except (ConnectionError, http.client.HTTPException):
            return None

    return eventually(attempt, pause=0.01)


class Producer:
    """Numbers its events from 0, and its bad lines too. It sends one batch at a time."""

    def __init__(self, server, name):
        self.server, self.name, self.random = server, name, random.Random(name)
        self.lines, self.times = [], []
        self.sent = self.acknowledged = {"events": 0, "rejects": 0}

    def step(self):
        first, (events, rejects) = len(self.lines), self.sent.values()
        for _ in range(self.random.randint(1, 20)):
            if self.random.random() < 0.1:
                self.lines.append(f"{self.name} {rejects}\n")
                rejects += 1
                continue
            # Late events make the published hours stale while the open one fills.
            self.times.append(datetime.now(UTC) - timedelta(hours=self.random.choice([0, 0, 2, 3])))
            event = {"ts": self.times[-1].isoformat(), "producer": self.name, "n": events}
            self.lines.append(json.dumps(event) + "\n")
            events += 1
        self.sent = {"events": events, "rejects": rejects}
        self.deliver(first)
        self.acknowledged = self.sent
        time.sleep(self.random.uniform(0, 0.04))

    def send(self, lines, headers):
        headers = headers | {"Content-Type": "application/x-ndjson"}
        counts = despite_kills(lambda: self.server.send("events", "".join(lines), headers)).counts()
        assert sum(counts) == len(lines)
        return counts[2]


class KeyedProducer(Producer):
    def __init__(self, server, name):
        super().__init__(server, name)
        self.batches = []

    def deliver(self, first):
        self.batches.append((self.lines[first:], keyed(f"{self.name}-{first}")))
        assert self.send(*self.batches[-1]) in (0, len(self.lines) - first)
        if self.random.random() < 0.2:
            lines, key = self.random.choice(self.batches)
            assert self.send(lines, key) == len(lines)


class PositionedProducer(Producer):
    def deliver(self, first):
        start = max(0, first - self.random.randint(0, 30))
        position = positioned(self.name, sum(map(len, self.lines[:start])))
        assert self.send(self.lines[start:], position) in (first - start, len(self.lines) - start)


class Reader:
    def __init__(self, server, producers, sql, kind):
        self.server, self.producers, self.sql, self.kind = server, producers, sql, kind
        self.seen, self.answers = {it.name: 0 for it in producers}, 0

    def step(self):
        before = [it.acknowledged[self.kind] for it in self.producers]
        reply = despite_kills(lambda: self.server.ask(self.sql))
        assert reply.status == 200, reply.body
        found = {name: (count, total) for name, count, total in reply.json()["rows"]}
        for producer, acknowledged in zip(self.producers, before, strict=True):
            count, total = found.get(producer.name, (0, 0))
            least = max(acknowledged, self.seen[producer.name])
            assert least <= count <= producer.sent[self.kind], self.sql
            assert total == sum(range(count)), self.sql
            self.seen[producer.name] = count
        self.answers += 1
        time.sleep(0.02)


def test_every_acknowledged_event_is_there_once(project, serve):
    project.define(SQL, flush_after="30 milliseconds")
    server, moments = serve(project), random.Random(1)
    producers = [KeyedProducer(server, name) for name in "abc"] + [PositionedProducer(server, "d")]
    queries = {TABLE: "events", LIVE: "events", REJECTS: "rejects"}
    readers = [Reader(server, producers, sql, kind) for sql, kind in queries.items()]

    def progress():
        return [it.answers for it in readers] + [len(it.lines) for it in producers]

    def await_progress():
        then = progress()
        eventually(lambda: all(a > b for a, b in zip(progress(), then, strict=True)), pause=0.01)

    with in_background(*(it.step for it in producers + readers)):
        for kill in range(KILLS):
            # On a slow machine the random moments alone might let no request finish.
            if kill % 5 == 0:
                await_progress()
            time.sleep(moments.uniform(0, 0.5))
            server.kill()
            assert "panicked" not in server.log()
            assert '"level":"ERROR"' not in server.log()
            server.start()

    operations = project.operations("events")
    assert operations.count("STREAMING UPDATE") >= 50
    assert operations.count("OPTIMIZE") >= 3
    assert project.delta_log("events", "*.checkpoint.parquet")

    for reader in readers:
        reader.step()
        assert reader.seen == {it.name: it.sent[reader.kind] for it in producers}
    closed = datetime.fromisoformat(server.ask("SELECT * FROM hourly").json()["complete_through"])
    numbers = {it.name: [n for n, ts in enumerate(it.times) if ts < closed] for it in producers}
    server.await_rows(
        f"SELECT producer, sum(events), sum(total) FROM hourly WHERE hour < '{closed.isoformat()}' "
        "GROUP BY 1 ORDER BY 1",
        [[name, len(them), sum(them)] for name, them in numbers.items()],
    )

    server.stop()
    events = [
        {"ts": ts, "producer": it.name, "n": n} for it in producers for n, ts in enumerate(it.times)
    ]
    rejects = [f"{it.name} {n}" for it in producers for n in range(it.sent["rejects"])]
    for name, read in READERS.items():
        assert_same_rows(read(project.table("events")), pa.Table.from_pylist(events), name)
        assert_same_rows(read(project.table("events_rejected")), pa.table({"raw": rejects}), name)
