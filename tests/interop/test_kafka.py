"""Tables that read a topic of a healthy cluster."""

import itertools
import json
import shutil
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from confluent_kafka import Producer
from deltalake import DeltaTable
from kafka import (
    REAL_BROKERS,
    any_cluster,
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

METADATA = """
    k TEXT WITH (metadata = 'key'), p INT WITH (metadata = 'partition'),
    o BIGINT WITH (metadata = 'offset'), t TIMESTAMP WITH (metadata = 'timestamp')
"""
OFFSET = "o BIGINT WITH (metadata = 'offset')"
# Recent, as a real broker deletes old messages.
START = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=1)


@pytest.fixture
def cluster():
    with closing(any_cluster()) as cluster:
        yield cluster


@pytest.fixture
def topic(cluster):
    return cluster.topic()


def milliseconds(time):
    return round(time.timestamp() * 1000)


def in_lake(project):
    return sorted(DeltaTable(project.table("events")).to_pyarrow_table()["n"].to_pylist())


def rejected_offsets(project):
    return [it for (it,) in rows(project, "SELECT line FROM events_rejected ORDER BY line")]


def produce_with_metadata(topic, values):
    """Gives each one's key, partition, offset and time."""
    keys = ["plain", None, 'é "\\\n', ""]
    times = [START + timedelta(milliseconds=1001 * at) for at in range(len(values))]
    expected, messages = [], []
    for at, (value, time) in enumerate(zip(values, times, strict=True)):
        key, (offset, partition) = keys[at % len(keys)], divmod(at, topic.partitions)
        expected.append((key, partition, offset, time))
        messages.append(
            {"value": value, "key": key, "partition": partition, "timestamp": milliseconds(time)}
        )
    topic.produce(messages)
    return expected


def test_run_reads_to_the_end_and_only_once(project, cluster):
    topic = cluster.topic(3)
    topic.define(project, views="CREATE MATERIALIZED VIEW total AS SELECT sum(n) AS n FROM events")
    project.penstock("run")
    assert numbers(project) == []
    topic.produce_numbers(range(300))
    project.penstock("run")
    commits = project.operations("events")
    project.penstock("run")
    assert (in_lake(project), project.operations("events")) == (list(range(300)), commits)
    topic.produce_numbers(range(300, 302))
    shutil.rmtree(project.folder / ".penstock")
    project.penstock("run")
    assert in_lake(project) == list(range(302))
    assert rows(project, "SELECT n FROM total") == [(sum(range(302)),)]
    assert topic.committed() == [101, 101, 100]


def test_a_server_follows_the_topic(project, cluster, serve):
    topic = cluster.topic(2)
    topic.define(project)
    topic.produce_numbers(range(10))
    server = serve(project)
    await_numbers(server, range(10))
    topic.produce_numbers(range(10, 20))
    project.penstock("run")
    assert in_lake(project) == list(range(20))
    assert server.send("events", [{"n": 20}]).counts() == (1, 0, 0)
    topic.produce_numbers(range(21, 23))
    await_numbers(server, range(23))
    server.stop()
    assert (in_lake(project), topic.committed()) == (list(range(23)), [11, 11])


def test_an_edit_under_a_server_loses_and_doubles_nothing(project, cluster, serve):
    first, second = cluster.topic(), cluster.topic()
    first.define(project)
    server = serve(project)
    first.produce_numbers(range(5))
    await_numbers(server, range(5))
    sql = (project.folder / "test.sql").read_text()
    second.produce_numbers(range(5, 8))
    project.write("test.sql", sql.replace(first.name, second.name))
    project.penstock("run")
    await_numbers(server, range(8))
    first.produce_numbers([8])
    project.write("test.sql", sql.replace("n BIGINT", f"n BIGINT, {OFFSET}"))
    project.penstock("run")
    await_numbers(server, range(9))
    assert server.value("SELECT o FROM events WHERE n = 8") == 5


def test_two_tables_read_one_topic_each_with_its_own_group(project, topic):
    source = f"(n BIGINT) WITH (source = 'kafka', topic = '{topic.name}');"
    project.define(f"CREATE TABLE events {source} CREATE TABLE copy {source}", name=topic.name)
    project.append("penstock.toml", topic.cluster.connection())
    topic.produce_numbers(range(3))
    project.penstock("run")
    assert rows(project, "SELECT n FROM copy ORDER BY n") == [(0,), (1,), (2,)]
    assert numbers(project) == [0, 1, 2]
    assert topic.committed(f"penstock-{topic.name}-copy") == [3]


def test_every_codec_is_read(project, topic):
    for at, codec in enumerate(["none", "gzip", "snappy", "lz4", "zstd"]):
        batch = (event(n, padding="x" * 200) for n in range(100 * at, 100 * at + 100))
        topic.produce(batch, compression_type=codec)
    topic.define(project)
    project.penstock("run")
    assert numbers(project) == list(range(500))


def test_metadata_columns(project, cluster):
    topic = cluster.topic(2)
    expected = produce_with_metadata(topic, [event(n) for n in range(8)])
    topic.define(project, f"n BIGINT, {METADATA}", "time = 't'")
    project.penstock("run")
    assert rows(project, "SELECT k, p, o, t FROM events ORDER BY n") == expected
    assert rows(project, "SELECT DISTINCT _source FROM events ORDER BY 1") == [
        (f"{topic.name}/0",),
        (f"{topic.name}/1",),
    ]


def test_rules_and_generated_columns_see_metadata(project, topic):
    topic.produce({"value": event(n), "key": key} for n, key in enumerate(["a", None, "b", "no"]))
    key = "k TEXT NOT NULL CHECK (k <> 'no') WITH (metadata = 'key')"
    topic.define(project, f"n BIGINT, {key}, loud TEXT GENERATED ALWAYS AS (upper(k))")
    project.penstock("run")
    assert rows(project, "SELECT n, loud FROM events ORDER BY n") == [(0, "A"), (2, "B")]
    assert rejected_offsets(project) == [1, 3]


def test_a_key_that_is_not_text_needs_a_binary_column(project, topic):
    keys = [b"\xff\0\x80", b"text", rb"\x41"]
    topic.produce({"value": event(n), "key": key} for n, key in enumerate(keys))
    topic.produce([{"value": event("bad"), "key": keys[0]}])
    topic.define(project, "n BIGINT, k BINARY WITH (metadata = 'key')")
    project.penstock("run")
    assert rows(project, "SELECT n, k FROM events ORDER BY n") == list(enumerate(keys))
    topic.define(project, "n TEXT, k BINARY WITH (metadata = 'key')")
    project.penstock("run")
    project.penstock("replay", "events")
    assert rows(project, "SELECT k FROM events WHERE n = 'bad'") == [(keys[0],)]


def test_a_key_is_never_bent_into_text(project, topic):
    topic.produce({"value": event(n), "key": key} for n, key in enumerate([b"a", b"\xff", b"b"]))
    topic.define(project, "n BIGINT, k TEXT WITH (metadata = 'key')")
    project.penstock("run")
    assert (numbers(project), rejected_offsets(project)) == ([0, 2], [1])


@pytest.mark.parametrize("shape", ["json", "csv"])
def test_replayed_rejects_keep_their_metadata(project, cluster, shape):
    topic = cluster.topic(2)
    values = [event(n) if shape == "json" else str(n) for n in range(8)]
    expected = produce_with_metadata(topic, values)
    topic.define(project, f"n BIGINT CHECK (n < 2), {METADATA}", f"format = '{shape}'")
    project.penstock("run")
    assert numbers(project) == [0, 1]
    for limit in (5, 8):
        topic.define(project, f"n BIGINT CHECK (n < {limit}), {METADATA}", f"format = '{shape}'")
        project.penstock("run")
        project.penstock("replay", "events")
        assert rows(project, "SELECT k, p, o, t FROM events ORDER BY n") == expected[:limit]
    assert rejected_offsets(project) == []


def test_reparsed_rows_keep_their_metadata(project, cluster):
    topic = cluster.topic(2)
    values = [event(n, ts=f"0{n + 1}/09/2024") for n in range(6)]
    expected = produce_with_metadata(topic, values)
    columns, options = f"n BIGINT, ts TIMESTAMP, {METADATA}", "time = 'ts', keep_raw = true"
    for pattern in ("%m/%d/%Y", "%d/%m/%Y"):
        topic.define(project, columns, f"{options}, time_format = '{pattern}'")
        project.penstock("run")
    project.penstock("replay", "events", "--reparse")
    times = [(datetime(2024, 9, n + 1, tzinfo=UTC),) for n in range(6)]
    assert rows(project, "SELECT ts FROM events ORDER BY n") == times
    assert rows(project, "SELECT k, p, o, t FROM events ORDER BY n") == expected


def test_a_field_does_not_pass_for_metadata(project, topic):
    fields = {"k": "field", "o": "not a number"}
    topic.produce([{"value": event(0, **fields), "key": "key"}, event(1, **fields)])
    topic.define(project, f"n BIGINT, {METADATA}")
    project.penstock("run")
    found = rows(project, "SELECT k, o, _extra FROM events ORDER BY n")
    assert [(k, o, json.loads(extra)) for k, o, extra in found] == [
        ("key", 0, fields),
        (None, 1, fields),
    ]


def test_a_new_metadata_column_is_not_filled_from_a_field(project, topic):
    topic.produce([event(0, o=77)])
    for columns in ("n BIGINT", f"n BIGINT, {OFFSET}"):
        topic.define(project, columns)
        project.penstock("run")
    assert rows(project, "SELECT o, _extra FROM events") == [(None, '{"o":77}')]


def test_tombstones_only_move_the_offset(project, topic):
    tombstone = {"key": "k", "value": None}
    topic.produce([tombstone, event(1), tombstone, b"", event(4), tombstone])
    topic.define(project, f"n BIGINT, {OFFSET}")
    project.penstock("run")
    assert rows(project, "SELECT n, o FROM events ORDER BY n") == [(1, 1), (4, 4)]
    assert (rejected_offsets(project), topic.committed()) == ([], [6])


@pytest.mark.parametrize("options", ["", "format = 'json'"])
def test_each_bad_message_is_rejected_alone(project, topic, options):
    bad = [b'{"n":', b"1}", b'{"n": "x"}', b'{"n": "open', b"\xff\xfe\0", b"]", b"7", b"null"]
    bad += [b'{"n": 1, "s": "\xff"}', b'{\n"n":', b"[" * 1000, b"\x1f\x8b\x08", b"PAR1", b"n,m"]
    topic.produce(it for at, value in enumerate(bad) for it in (value, event(2 * at + 1)))
    topic.define(project, f"n BIGINT, {OFFSET}", options)
    project.penstock("run")
    good = [(n, n) for n in range(1, 2 * len(bad), 2)]
    assert rows(project, "SELECT n, o FROM events ORDER BY n") == good
    query = "SELECT line, raw, _raw_bytes FROM events_rejected ORDER BY line"
    found = [(offset, exact or raw.encode()) for offset, raw, exact in rows(project, query)]
    assert found == [(2 * at, value) for at, value in enumerate(bad)]


def test_an_array_that_is_cut_off_is_a_reject(project, topic):
    topic.produce(["[", event(1), f"[{event(2)},", event(3), f"[{event(4)}"])
    topic.define(project)
    project.penstock("run")
    assert {1, 3} <= set(numbers(project))
    assert rejected_offsets(project) == [0, 2, 4]


def test_a_bad_first_message_does_not_decide_the_format(project, topic):
    topic.produce(["hello, world", event(1), event(2)])
    topic.define(project, "n BIGINT, note TEXT")
    project.penstock("run")
    assert (numbers(project), rejected_offsets(project)) == ([1, 2], [0])


def test_a_message_may_be_laid_out_or_hold_several_records(project, topic):
    messages = [
        json.dumps({"n": 0, "nested": {"a": [1, 2]}}, indent=2),
        json.dumps([{"n": 1}, {"n": 2}]),
        f"{event(3)}\r\n{event('bad')}\n{event(4)}\n",
        json.dumps([{"n": 5}, {"n": "bad"}, {"n": 6}], indent=1),
        "[]",
        f"\ufeff{event(7)}",
        " \n",
        f'{{\n"n": 8\n}}\n{event(9)}',
        event(10),
    ]
    topic.produce(messages)
    topic.define(project, f"n BIGINT, {OFFSET}")
    project.penstock("run")
    offsets = [0, 1, 1, 2, 2, 3, 3, 5, 7, 7, 8]
    assert rows(project, "SELECT n, o FROM events ORDER BY n") == list(enumerate(offsets))
    assert rejected_offsets(project) == [2, 3]


def test_csv_messages_match_columns_by_position(project, topic):
    topic.produce(["0,plain", '1,"open', '2,"a,b"', '3,"two\nlines"', "4", "5,x\n6,y\n", "7,a;b;c"])
    topic.define(project, f"n BIGINT, {OFFSET}, note TEXT", "format = 'csv'")
    project.penstock("run")
    assert rows(project, "SELECT n, o, note FROM events ORDER BY n") == [
        (0, 0, "plain"),
        (2, 2, "a,b"),
        (3, 3, "two\nlines"),
        (5, 5, "x"),
        (6, 5, "y"),
        (7, 6, "a;b;c"),
    ]
    assert rejected_offsets(project) == [1, 4]


def test_a_csv_message_is_read_alike_whatever_its_neighbours(project, topic):
    topic.define(project, "name TEXT, n TEXT", "format = 'csv'")
    for batch in (["a;b,1"], ["c;d", "a;b,1"]):
        topic.produce(batch)
        project.penstock("run")
    assert rows(project, "SELECT name, n FROM events WHERE name LIKE 'a%'") == [("a;b", "1")] * 2


def test_a_backlog_may_be_larger_than_the_memory_for_it(project, topic):
    topic.produce(event(n, note="x" * 1000) for n in range(3000))
    topic.define(project, "n BIGINT, note TEXT", ingest_memory="1 MiB")
    project.penstock("run")
    assert numbers(project) == list(range(3000))


def test_run_ends_while_a_producer_goes_on(project, topic):
    producer, counter = topic.cluster.client(Producer), itertools.count(100)

    def write():
        producer.produce(topic.name, event(next(counter)))
        producer.flush(DEADLINE)

    topic.define(project)
    topic.produce_numbers(range(100))
    with in_background(write):
        project.penstock("run")
    assert numbers(project)[:100] == list(range(100))
    project.penstock("run")
    assert numbers(project) == list(range(next(counter)))


def test_nginx_messages(project, topic):
    line = '192.0.2.1 - - [01/Mar/2024:12:00:00 +0100] "GET /{} HTTP/1.1" 200 5 "-" "curl"'
    topic.produce([line.format("a"), "not a log line", line.format("b") + "\n"])
    topic.define(project, f"time_local TIMESTAMP, path TEXT, {OFFSET}", "format = 'nginx'")
    project.penstock("run")
    time = datetime(2024, 3, 1, 11, tzinfo=UTC)
    found = rows(project, "SELECT time_local, path, o FROM events ORDER BY o")
    assert (found, rejected_offsets(project)) == ([(time, "/a", 0), (time, "/b", 2)], [1])


def test_a_keyed_table_holds_each_keys_last_message(project, cluster):
    topic, latest = cluster.topic(3), {}
    topic.define(project, "k TEXT PRIMARY KEY WITH (metadata = 'key'), n BIGINT")
    for batch in (range(200), range(200, 203), []):
        topic.produce({"key": f"k{n % 7}", "value": event(n)} for n in batch)
        latest |= {f"k{n % 7}": n for n in batch}
        project.penstock("run")
        assert dict(rows(project, "SELECT k, n FROM events")) == latest
        shutil.rmtree(project.folder / ".penstock")
    assert sum(topic.committed()) == 203


def test_a_keyed_table_moves_past_messages_that_change_nothing(project, topic):
    topic.define(project, "n BIGINT PRIMARY KEY")
    for _ in range(2):
        topic.produce_numbers([1])
        project.penstock("run")
    assert (numbers(project), topic.committed()) == ([1], [2])


def test_a_start_from_latest_is_fixed_by_the_first_run(project, cluster):
    topic = cluster.topic(3)
    topic.produce_numbers([0, 1, 3])
    topic.define(project, options="start_from = 'latest'")
    project.penstock("run")
    assert numbers(project) == []
    shutil.rmtree(project.folder / ".penstock")
    topic.produce_numbers([4, 5, 6])
    project.penstock("run")
    assert numbers(project) == [4, 5, 6]
    topic.define(project, options="start_from = 'earliest'")
    project.penstock("run")
    assert numbers(project) == [4, 5, 6]


@pytest.mark.parametrize(("seconds", "first"), [(-5, 0), (2, 2), (2.5, 3), (60, 5)])
def test_a_start_from_a_time(project, topic, seconds, first):
    times = [milliseconds(START) + 1000 * n for n in range(5)]
    topic.produce({"value": event(n), "timestamp": time} for n, time in enumerate(times))
    if not REAL_BROKERS:
        topic.cluster.put_behind_gateway(times=times)
    start = (START + timedelta(seconds=seconds)).isoformat()
    topic.define(project, options=f"start_from = '{start}'")
    project.penstock("run")
    assert numbers(project) == list(range(first, 5))


def test_offsets_are_in_the_lake_and_the_group_is_never_ahead(project, cluster, serve):
    topic = cluster.topic(2)
    topic.define(project, flush_after="1 hour")
    topic.produce_numbers(range(10))
    project.penstock("run")
    topic.produce_numbers(range(10, 20))
    server = serve(project)
    await_numbers(server, range(20))
    # The lag is published when the offsets are mirrored.
    eventually(lambda: metric(server, "penstock_topic_lag") == 0)
    server.kill()
    assert (in_lake(project), topic.committed()) == (list(range(10)), [5, 5])
    shutil.rmtree(project.folder / ".penstock")
    topic.define(project, flush_after="50 milliseconds")
    server = serve(project)
    eventually(lambda: topic.committed() == [10, 10])
    server.kill()
    assert in_lake(project) == list(range(20))


def test_the_groups_offsets_do_not_decide_where_a_table_starts(new_project, topic):
    topic.produce_numbers(range(3))
    for project in (new_project(), new_project()):
        topic.define(project)
        project.penstock("run")
        assert numbers(project) == [0, 1, 2]


def test_a_dropped_table_reads_its_topic_afresh(project, topic):
    topic.produce_numbers(range(3))
    topic.define(project)
    project.penstock("run")
    project.write("test.sql", "CREATE TABLE other (n BIGINT);")
    project.penstock("run", "--drop", "events")
    topic.delete_before(1)
    topic.define(project)
    project.penstock("run")
    assert numbers(project) == [1, 2]


def test_only_committed_transactions_are_read(project, topic, serve):
    producer = topic.cluster.client(Producer, transactional_id=topic.name)
    producer.init_transactions(DEADLINE)
    commit, abort = producer.commit_transaction, producer.abort_transaction
    for batch, end in [([0, 1], commit), ([2, 3], abort), ([4], commit), ([5], abort)]:
        producer.begin_transaction()
        for n in batch:
            producer.produce(topic.name, event(n))
        producer.flush(DEADLINE)
        end(DEADLINE)
    # A broker writes the last marker after it has answered.
    eventually(lambda: topic.end() == 10)
    if not REAL_BROKERS:
        topic.cluster.put_behind_gateway(aborted={3, 4, 8})
    # The mock's markers have no checksum.
    topic.define(project, connection="" if REAL_BROKERS else "properties.check.crcs = false")
    assert "deleted" not in output(project.attempt("run"))
    assert (numbers(project), topic.committed()) == ([0, 1, 4], [10])
    server = serve(project)
    eventually(lambda: metric(server, "penstock_topic_lag") == 0)


def test_new_partitions_are_read_from_their_start(project, cluster, serve):
    cluster.allow_growth()
    topic = cluster.topic()
    topic.define(project, options="start_from = 'latest'")
    project.penstock("run")
    topic.grow(2)
    topic.produce_numbers(range(4))
    server = serve(project)
    await_numbers(server, range(4))
    with paused(server):
        topic.grow(4)
        topic.produce_numbers(range(4, 12))
    await_numbers(server, range(12))


@pytest.mark.parametrize("count", [2, 5, 9])
def test_a_recreated_topic_is_read_from_its_start(project, topic, count):
    topic.define(project)
    topic.produce_numbers(range(5))
    project.penstock("run")
    topic.recreate()
    topic.produce_numbers(range(5, 5 + count))
    assert "deleted and made again" in output(project.attempt("run"))
    assert "deleted and made again" not in output(project.attempt("run"))
    assert (numbers(project), topic.committed()) == (list(range(5 + count)), [count])
    assert b"deleted and made again" in project.penstock("status")


def test_a_server_notices_a_recreated_topic(project, topic, serve):
    topic.define(project)
    topic.produce_numbers(range(5))
    server = serve(project)
    await_numbers(server, range(5))
    topic.recreate()
    topic.produce_numbers(range(5, 15))
    await_numbers(server, range(15))
    eventually(lambda: b"deleted and made again" in project.penstock("status"))


def test_offsets_lost_to_retention_are_reported(project, topic):
    topic.define(project)
    topic.produce_numbers(range(5))
    topic.delete_before(2)
    assert "deleted" not in output(project.attempt("run"))
    topic.produce_numbers(range(5, 12))
    topic.delete_before(9)
    assert "offsets 5 to 8 of partition 0 were deleted" in output(project.attempt("run"))
    assert numbers(project) == [2, 3, 4, 9, 10, 11]
    assert f"4 offsets of {topic.name}/0 were deleted" in project.penstock("status").decode()
    topic.produce_numbers(range(12, 15))
    topic.delete_before(15)
    assert "offsets 12 to 14 of partition 0 were deleted" in output(project.attempt("run"))
    assert "deleted" not in output(project.attempt("run"))
    assert f"7 offsets of {topic.name}/0 were deleted" in project.penstock("status").decode()


def test_a_server_reports_offsets_lost_to_retention(project, topic, serve):
    topic.define(project, flush_after="50 milliseconds")
    topic.produce_numbers([0])
    server = serve(project)
    await_numbers(server, [0])
    with paused(server):
        for n in range(1, 6):
            topic.produce_numbers([n])
        topic.delete_before(5)
    eventually(lambda: server.value("SELECT max(n) FROM events") == 5)
    # A fetch that was under way may have brought the first of them.
    lost = 6 - len(numbers(project))
    eventually(lambda: f"{lost} offsets of {topic.name}/0" in project.penstock("status").decode())
    assert "were deleted before they were read" in server.log()


def test_a_missing_topic_is_not_created_and_is_read_once_it_exists(project, topic, serve):
    topic.cluster.delete(topic.name)
    topic.define(project)
    done = project.attempt("run")
    assert done.returncode == 1
    assert f"cannot read the topic {topic.name}: it does not exist" in output(done)
    server = serve(project)
    eventually(lambda: "does not exist" in (status(project)["held_back_by"] or ""))
    topic.cluster.create(topic.name, 1)
    topic.produce_numbers(range(3))
    await_numbers(server, range(3))
    eventually(lambda: "does not exist" not in (status(project)["held_back_by"] or ""))
