"""A host with log files and a `penstock-agent`, and what the tests of collecting share."""

import gzip
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import uuid
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import mkdtemp
from urllib.parse import urlsplit

from prometheus_client.openmetrics.parser import text_string_to_metric_families
from server import DEADLINE, eventually


class Agent:
    """Its files are in `folder`. Its name is its own, so that several can share a table."""

    def __init__(self, project, *arguments, to=(), table="events", environment=None):
        self.program = project.program.with_name("penstock-agent")
        self.folder = Path(mkdtemp(prefix="host", dir=project.folder.parent))
        self.name, self.table = uuid.uuid4().hex[:12], table
        self.arguments = ["--name", self.name, "--state", "state", *arguments]
        self.arguments += [*(["--table", table] if table else []), *(f"--to={it}" for it in to)]
        inherited = {name: it for name, it in os.environ.items() if name != "PENSTOCK_TOKEN"}
        self.environment = inherited | (environment or {})
        self.process = None

    def __truediv__(self, name):
        return self.folder / name

    def append(self, name, content):
        with (self / name).open("ab") as file:
            file.write(content.encode() if isinstance(content, str) else content)

    def rename(self, old, new):
        (self / old).rename(self / new)

    def copy_and_truncate(self, old, new):
        shutil.copyfile(self / old, self / new)
        os.truncate(self / old, 0)

    def compress(self, name):
        (self / f"{name}.gz").write_bytes(gzip.compress((self / name).read_bytes()))
        shutil.copystat(self / name, self / f"{name}.gz")
        (self / name).unlink()

    def forget(self):
        shutil.rmtree(self / "state", ignore_errors=True)

    def attempt(self, *arguments):
        """Runs it with these arguments alone."""
        return subprocess.run(
            [self.program, *arguments],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=2 * DEADLINE,
        )

    def once(self, *arguments, status=0):
        """What it has logged."""
        done = self.attempt(*self.arguments, "--once", *arguments)
        assert done.returncode == status, done.stderr
        return done.stderr

    def start(self, *arguments):
        with self._log_path.open("ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                [self.program, *self.arguments, "--metrics=127.0.0.1:0", *arguments],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.metrics_url = self.await_log(r'listening url="(\S+)"')[1]

    def stop(self, by=signal.SIGTERM):
        self.process.send_signal(by)
        assert self.process.wait(DEADLINE) == 0, self.log()
        self.process = None

    def kill(self):
        if process := self.process:
            self.process = None
            process.kill()
            assert process.wait() == -signal.SIGKILL, self.log()
            assert "panicked" not in self.log()

    @contextmanager
    def following(self, *arguments):
        try:
            self.start(*arguments)
            yield self
        finally:
            self.kill()

    @property
    def _log_path(self):
        return self.folder.with_suffix(".log")

    def log(self):
        """Since it was last started."""
        return self._log_path.read_bytes()[self._log_start :].decode(errors="replace")

    def await_log(self, pattern):
        def found():
            has_ended, match = self.process.poll() is not None, re.search(pattern, self.log())
            assert match or not has_ended, self.log()
            return match

        return eventually(found, self.log, pause=0.005)

    def metrics(self):
        return metrics(self.metrics_url, "penstock_agent_")

    def stored(self, server, columns="n"):
        assert not self.process or self.process.poll() is None, self.log()
        mine = f"starts_with(_source, '{self.name}:')"
        return sorted(server.rows(f"SELECT {columns} FROM {self.table} WHERE {mine}"))

    def numbers(self, server):
        return [n for (n,) in self.stored(server)]

    def rejected(self, server):
        mine = f"starts_with(source, '{self.name}:')"
        rows = server.rows(f"SELECT raw FROM {self.table}_rejected WHERE {mine}")
        return sorted(raw for (raw,) in rows)

    def await_numbers(self, server, expected):
        """Fails as soon as there are enough of them, and they are wrong."""
        eventually(
            lambda: len(self.stored(server)) >= len(expected),
            lambda: f"{self.numbers(server)[-50:]}, rejected {self.rejected(server)[:5]}",
        )
        assert self.numbers(server) == sorted(expected)


def lines(*numbers):
    return "".join(f'{{"n":{n}}}\n' for n in numbers)


def metrics(url, prefix):
    """By name, or by name and table."""
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=DEADLINE)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    found = {}
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            name = name.removeprefix(prefix)
            found[(name, *labels.values()) if labels else name] = value
    return found


def relay_metrics(relay):
    return metrics(relay.url, "penstock_relay_")


def await_delivery(relay):
    eventually(lambda: relay_metrics(relay)["spool_bytes"] == 0, relay.log)


def status_of(project, name):
    relations = json.loads(project.penstock("status", "--format", "json"))["relations"]
    return next(it for it in relations if it["name"] == name)
