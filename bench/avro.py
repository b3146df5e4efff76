"""Writes auctions as Avro with fastavro, and measures the load of a container file."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from statistics import median
from threading import Thread
from typing import Any

import fastavro

from bench import clickhouse, data, duck
from bench.check import Digest
from bench.example import Example, Table
from bench.harness import Bench
from bench.report import Result

TYPES = {
    "BIGINT": "long",
    "BOOLEAN": "boolean",
    "DOUBLE": "double",
    "TEXT": "string",
    "TIMESTAMP": {"type": "long", "logicalType": "timestamp-micros"},
}
SCHEMA_ID = 1


def load(bench: Bench) -> list[Result]:
    as_json = bench.example("adtech").only("auctions")
    as_avro = _as_container(as_json)
    data.warm(as_json)
    data.warm(as_avro)
    avro: list[float] = []
    lines: list[float] = []
    chdb = []
    with bench.duckdb() as db:
        digest = Digest.of(db, duck.scan(as_json.tables["auctions"]))
        for _ in range(bench.runs):
            for example, seconds in [(as_avro, avro), (as_json, lines)]:
                project, usage = bench.first_run(example)
                seconds.append(usage.seconds)
                digest.check(db, project.folder, "auctions")
            folder = bench.emptied("clickhouse")
            source, target = as_avro.tables["auctions"].file, folder / "auctions.parquet"
            chdb.append(clickhouse.avro_to_parquet(folder, source, target))
            digest.check_files(db, [str(target)], "ClickHouse's file")
    return [
        Result("Avro load", median(avro), {"ClickHouse": median(chdb)}),
        Result("Avro load, against the same rows", median(avro), {"as JSON": median(lines)}),
    ]


def _as_container(auctions: Example) -> Example:
    """Uncompressed, as the JSON is, and in blocks of the size that Avro's Java library writes."""
    table, file = auctions.tables["auctions"], auctions.folder / "auctions.avro"
    if not file.exists():
        unfinished = auctions.folder / "unfinished"
        with unfinished.open("wb") as target:
            fastavro.writer(target, _schema(table), _records(table), sync_interval=64_000)
        unfinished.rename(file)
    statement = table.statement.replace("*.jsonl", "*.avro")
    return replace(auctions, tables={table.name: replace(table, file=file, statement=statement)})


def messages(table: Table) -> Iterator[bytes]:
    """In Confluent's framing."""
    schema = fastavro.parse_schema(_schema(table))
    for record in _records(table):
        message = io.BytesIO()
        message.write(b"\0" + SCHEMA_ID.to_bytes(4))
        fastavro.schemaless_writer(message, schema, record)
        yield message.getvalue()


@contextmanager
def registry(table: Table) -> Iterator[str]:
    """Gives the URL of a schema registry that knows the schema of `messages`."""
    answer = json.dumps({"schema": json.dumps(_schema(table))}).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200 if self.path == f"/schemas/ids/{SCHEMA_ID}" else 404)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        def log_message(self, format: str, *args: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _schema(table: Table) -> dict[str, Any]:
    fields = [
        {"name": name, "type": TYPES[kind] if kind == "TIMESTAMP" else ["null", TYPES[kind]]}
        for name, kind in table.columns.items()
    ]
    return {"type": "record", "name": table.name, "fields": fields}


def _records(table: Table) -> Iterator[dict[str, Any]]:
    with duck.connect() as db:
        db.execute("SET preserve_insertion_order = true")
        db.execute(f"SELECT * REPLACE (epoch_us(ts) AS ts) FROM ({duck.scan(table)})")
        while rows := db.fetchmany(10_000):
            yield from (dict(zip(table.columns, row, strict=True)) for row in rows)
