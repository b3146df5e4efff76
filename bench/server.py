"""Runs `penstock serve` or `penstock relay`, and talks to it."""

import json
import re
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from bench import meters
from bench.penstock import Penstock

PATIENCE_SECONDS = 120
LOG = "server.jsonl"


class ServerError(Exception):
    pass


@dataclass(frozen=True)
class Server:
    project: Path
    address: str
    pid: int
    token: str | None = None

    def listener(self, interface: str) -> str:
        """The address of `postgres` or `flight`."""
        records = map(json.loads, (self.project / LOG).read_text().split("\n")[:-1])
        return str(
            next(it for it in records if it["message"] == f"{interface} listening")["address"]
        )

    def send(self, table: str, lines: bytes) -> int:
        """Returns how many events were accepted."""
        key = {"Idempotency-Key": uuid.uuid4().hex}
        return int(json.loads(self._ask(f"/v1/tables/{table}/events", lines, key))["accepted"])

    def rows(self, sql: str) -> list[list[Any]]:
        return list(json.loads(self._query(sql, "application/json"))["rows"])

    def value(self, sql: str) -> Any:
        return self.rows(sql)[0][0]

    def arrow(self, sql: str) -> bytes:
        return self._query(sql, "application/vnd.apache.arrow.stream")

    def metrics(self) -> dict[str, float]:
        """By name with labels, as written, less `penstock_`."""
        samples = re.findall(r"(?m)^penstock_(\S+) (\S+)$", self._ask("/metrics").decode())
        return {name: float(value) for name, value in samples}

    def await_events(self, table: str, count: int, pause: float = 0.02) -> None:
        """Until the table has accepted this many since the start."""
        accepted = f'events_accepted_total{{table="{table}"}}'
        wait_for(f"{count:,} events", lambda: self.metrics().get(accepted, 0) >= count, pause)

    def megabytes(self) -> float:
        return meters.megabytes(self.pid)

    def peak_megabytes(self) -> float:
        return meters.peak_megabytes(self.pid)

    def is_flushed(self) -> bool:
        return not any(n for it, n in self.metrics().items() if it.startswith("unflushed_bytes"))

    def is_ready(self) -> bool:
        return self._exchange("/readyz", None, {})[0] == 200

    def _query(self, sql: str, media_type: str) -> bytes:
        headers = {"Accept": media_type, "Content-Type": "application/json"}
        return self._ask("/v1/sql", json.dumps({"sql": sql}).encode(), headers)

    def _ask(
        self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> bytes:
        deadline = time.monotonic() + PATIENCE_SECONDS
        status, reply = self._exchange(path, body, headers or {})
        while status == 429 and time.monotonic() < deadline:
            time.sleep(1)
            status, reply = self._exchange(path, body, headers or {})
        if status != 200:
            raise ServerError(f"{path} answered {status}: {reply.decode()}")
        return reply

    def _exchange(
        self, path: str, body: bytes | None, headers: dict[str, str]
    ) -> tuple[int, bytes]:
        if self.token:
            headers = headers | {"Authorization": f"Bearer {self.token}"}
        try:
            with closing(HTTPConnection(self.address, timeout=PATIENCE_SECONDS)) as connection:
                connection.request("GET" if body is None else "POST", path, body, headers)
                response = connection.getresponse()
                return response.status, response.read()
        except (OSError, HTTPException) as error:
            raise ServerError(f"{path} gave no whole answer: {error!r}") from error


def serve(penstock: Penstock, project: Path, *options: str) -> AbstractContextManager[Server]:
    """Ends with SIGTERM, after which every event is in the lake. A logged error fails the case."""
    return _listen(penstock, project, "serve", *options)


def relay(
    penstock: Penstock, folder: Path, upstream: str, *options: str
) -> AbstractContextManager[Server]:
    folder.mkdir(exist_ok=True)
    return _listen(penstock, folder, "relay", "--to", f"http://{upstream}", *options)


@contextmanager
def _listen(penstock: Penstock, project: Path, *arguments: str) -> Iterator[Server]:
    log = project / LOG
    command = [str(penstock.program), "-C", str(project), *arguments, "--http", "127.0.0.1:0"]
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=file)
    try:
        listening = re.compile(r'"url":"http://([^"/]+)/?"')
        wait_for(
            "the server's start",
            lambda: process.poll() is not None or bool(listening.search(log.read_text())),
        )
        if not (found := listening.search(log.read_text())):
            raise ServerError("the server did not start")
        server = Server(project, found[1], process.pid)
        wait_for("the server's first pass", server.is_ready)
        yield server
        process.terminate()
        wait_for("the server's exit", lambda: process.poll() is not None)
        if process.returncode or '"level":"ERROR"' in log.read_text():
            raise ServerError(f"the server had errors, and exited with {process.returncode}")
    except ServerError as error:
        notable = [line for line in log.read_text().splitlines() if '"level":"INFO"' not in line]
        raise ServerError("\n".join([str(error), *notable[-10:]])) from error
    finally:
        process.kill()
        process.wait()


def wait_for(what: str, has_happened: Callable[[], bool], pause: float = 0.02) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not has_happened():
        if time.monotonic() > deadline:
            raise ServerError(f"waited {PATIENCE_SECONDS} s for {what}")
        time.sleep(pause)
