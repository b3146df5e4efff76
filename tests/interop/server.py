"""A running `penstock serve`, and a client that holds each reply to the OpenAPI description."""

import http.client
import json
import re
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple
from urllib.parse import urlsplit

from description import assert_described
from project import json_lines

DEADLINE = 60
ANY_PORT = ("--http", "127.0.0.1:0")


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    def counts(self):
        assert self.status == 200, self.body
        return tuple(self.json()[name] for name in ("accepted", "rejected", "duplicate"))

    def failure(self):
        assert self.status >= 400, self.body[:200]
        return self.status, self.json()["code"]


class Server:
    def __init__(self, project, *arguments, token=None, tls=None):
        self.project, self.token, self.tls = project, token, tls
        self.arguments = arguments or ("serve",)
        self.process = self.url = None

    def start(self):
        with NamedTemporaryFile(suffix=".log", dir=self.project.folder.parent, delete=False) as log:
            self.log_path = Path(log.name)
            self.process = subprocess.Popen(
                [self.project.program, *self.arguments, *ANY_PORT],
                cwd=self.project.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
            )
        self.url = eventually(self._announced_url, pause=0.005)
        return self

    def _announced_url(self):
        assert self.process.poll() is None, self.log()
        found = re.search(r'(?:"listening","url":"|Serving on )(\S+?)[",]', self.log())
        return found and found[1]

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(DEADLINE) == 0, self.log()

    def kill(self):
        self.url = None
        if self.process:
            self.process.kill()
            self.process.wait()

    def log(self):
        return self.log_path.read_text(errors="replace")

    def log_records(self):
        return [json.loads(line) for line in self.log().split("\n")[:-1]]

    @property
    def address(self):
        url = urlsplit(self.url)
        # The port of a server that was killed may belong to another program by now.
        if not url.port:
            raise ConnectionRefusedError("the server is not running")
        return url.hostname, url.port

    @property
    def postgres(self):
        return self._listener("postgres")

    @property
    def flight(self):
        return self._listener("flight")

    def _listener(self, name):
        """Its "host:port", which is logged before the server announces its URL."""
        if not self.url:
            raise ConnectionRefusedError("the server is not running")
        records = self.log_records()
        return next(r["address"] for r in records if r["message"] == f"{name} listening")

    def connect(self):
        if self.tls:
            return http.client.HTTPSConnection(*self.address, timeout=DEADLINE, context=self.tls)
        return http.client.HTTPConnection(*self.address, timeout=DEADLINE)

    def begin(self, path, length, headers="", version="1.1"):
        """A socket on which a POST's head has been sent, for clients that misbehave."""
        client = socket.create_connection(self.address, DEADLINE)
        head = f"POST {path} HTTP/{version}\r\nHost: localhost\r\nContent-Length: {length}\r\n"
        client.sendall(f"{head}{headers}\r\n".encode())
        return client

    def request(self, method, path, body=None, headers=None):
        bearer = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        body = body.encode() if isinstance(body, str) else body
        with closing(self.connect()) as connection:
            connection.request(method, path, body, bearer | (headers or {}))
            reply = _whole(connection.getresponse())
        assert_described(method, path, reply)
        return reply

    def get(self, path, headers=None):
        return self.request("GET", path, headers=headers)

    def send(self, table, body, headers=None):
        body = json_lines(body) if isinstance(body, list) else body
        return self.request("POST", f"/v1/tables/{table}/events", body, headers)

    def ask(self, sql, headers=None, **fields):
        return self.request("POST", "/v1/sql", json.dumps({"sql": sql, **fields}), headers)

    def rows(self, sql, **fields):
        reply = self.ask(sql, **fields)
        assert reply.status == 200, reply.body
        return reply.json()["rows"]

    def value(self, sql, **fields):
        ((value,),) = self.rows(sql, **fields)
        return value

    def await_rows(self, sql, expected):
        eventually(lambda: self.rows(sql) == expected, lambda: f"{sql} gives {self.rows(sql)}")


def response_on(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response


def reply_on(client):
    return _whole(response_on(client))


def _whole(response):
    return Reply(response.status, response.headers, response.read())


def keyed(key):
    return {"Idempotency-Key": key}


def positioned(source, position):
    return {"Penstock-Source": source, "Penstock-Position": str(position)}


def eventually(probe, explain=lambda: "", pause=0.05):
    """The first true value that `probe` gives."""
    deadline = time.monotonic() + DEADLINE
    while not (found := probe()):
        assert time.monotonic() < deadline, f"still waiting after {DEADLINE} s: {explain()}"
        time.sleep(pause)
    return found


@contextmanager
def in_background(*steps):
    """Repeats each step on a thread of its own until the block ends, and raises what one raised."""
    ended = threading.Event()

    def repeat(step):
        while not ended.is_set():
            step()

    with ThreadPoolExecutor(len(steps)) as pool:
        running = [pool.submit(repeat, step) for step in steps]
        try:
            yield
        finally:
            ended.set()
            for thread in running:
                thread.result()
