"""Embedded Debezium in a process of its own, which writes each event's value as a line of JSON."""

import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from bench.database import HOST, SUPERUSER, Postgres

PATIENCE_SECONDS = 120
PAUSE_SECONDS = 0.01


class DebeziumError(Exception):
    pass


@dataclass
class Debezium:
    """`events` has those of all tables, in order. A tombstone is the line `null`."""

    process: subprocess.Popen[bytes]
    events: Path
    log: Path
    _bytes: int = 0
    _count: int = 0

    def count(self) -> int:
        with self.events.open("rb") as file:
            file.seek(self._bytes)
            while chunk := file.read(1 << 20):
                self._bytes += len(chunk)
                self._count += chunk.count(b"\n")
        return self._count

    def await_events(self, count: int) -> None:
        """Until it has written this many since it started."""
        seen, deadline = -1, 0.0
        while (now := self.count()) < count:
            if now > seen:
                seen, deadline = now, time.monotonic() + PATIENCE_SECONDS
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure(f"Debezium gave {now:,} of {count:,} events")
            time.sleep(PAUSE_SECONDS)

    def failure(self, what: str) -> DebeziumError:
        return DebeziumError(f"{what}\n{self.log.read_text(errors='replace')[-4000:]}")


@contextmanager
def capturing(
    postgres: Postgres,
    folder: Path,
    tables: Sequence[str],
    *,
    database: str = "postgres",
    slot: str = "debezium",
    schemas: bool = False,
    properties: Mapping[str, str] | None = None,
    java_options: Sequence[str] = (),
) -> Iterator[Debezium]:
    """Takes a snapshot of `tables`, such as `public.orders`, and follows them until the block ends.

    With the same folder and slot again, it goes on from where it stopped, and `events` starts anew.
    """
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "name": slot,
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.hostname": HOST,
        "database.port": str(postgres.port),
        "database.user": SUPERUSER,
        "database.password": "",
        "database.dbname": database,
        "topic.prefix": database,
        "table.include.list": ",".join(tables),
        "plugin.name": "pgoutput",
        "slot.name": slot,
        "publication.name": slot,
        "publication.autocreate.mode": "filtered",
        "skipped.operations": "none",
        "offset.storage": "org.apache.kafka.connect.storage.FileOffsetBackingStore",
        "offset.storage.file.filename": str(folder / "offsets"),
        "converter.schemas.enable": json.dumps(schemas),
        **(properties or {}),
    }
    events, log = folder / "events.jsonl", folder / "debezium.log"
    events.write_bytes(b"")
    command = [sys.executable, "-m", __name__, json.dumps(settings), str(events), *java_options]
    with (
        log.open("wb") as output,
        subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parent.parent)},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
        ) as process,
    ):
        debezium = Debezium(process, events, log)
        try:
            yield debezium
            process.communicate(timeout=PATIENCE_SECONDS)
            if process.returncode:
                raise debezium.failure(f"Debezium exited with {process.returncode}")
        finally:
            process.kill()


def _main(settings: str, events: str, *java_options: str) -> None:
    """Runs the engine until the input is closed."""
    import_module("pydbzengine.engine.jvm").ensure_jvm_started(list(java_options))
    java = import_module("jpype").JClass
    properties = java("java.util.Properties")()
    for name, value in json.loads(settings).items():
        properties.setProperty(name, value)
    file = java("java.io.BufferedOutputStream")(java("java.io.FileOutputStream")(events), 1 << 20)
    lines = java("java.io.PrintStream")(file, False, "UTF-8")

    # This is `event -> lines.println(event.value())`. A callback into Python for each event would
    # make Debezium look slower than it is.
    handles, signature = java("java.lang.invoke.MethodHandles"), java("java.lang.invoke.MethodType")
    anything, find = java("java.lang.Object").class_, handles.publicLookup().findVirtual
    value = find(java("io.debezium.engine.ChangeEvent"), "value", signature.methodType(anything))
    takes_anything = signature.methodType(java("java.lang.Void").TYPE, anything)
    println = find(lines.getClass(), "println", takes_anything).bindTo(lines)
    consumer = java("java.lang.invoke.MethodHandleProxies").asInterfaceInstance(
        java("java.util.function.Consumer"), handles.filterReturnValue(value, println)
    )

    builder = java("io.debezium.engine.DebeziumEngine").create(
        java("io.debezium.engine.format.Json")
    )
    engine = builder.using(properties).notifying(consumer).build()
    thread = java("java.lang.Thread")(engine)
    thread.start()
    while thread.isAlive() and not select.select([sys.stdin], [], [], PAUSE_SECONDS)[0]:
        lines.flush()
    has_failed = not thread.isAlive()
    if not has_failed:
        engine.close()
    lines.close()
    java("java.lang.Runtime").getRuntime().halt(int(has_failed))


if __name__ == "__main__":
    _main(*sys.argv[1:])
