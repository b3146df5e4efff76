"""A private PostgreSQL on the loopback interface, with logical replication turned on."""

import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg

HOST = "127.0.0.1"
SUPERUSER = "postgres"
PATIENCE_SECONDS = 60


class DatabaseError(Exception):
    pass


class Postgres:
    """`with Postgres(fsync="off") as postgres:` makes and starts one, and removes it afterwards.

    Keywords are server settings. Changes to `settings` count from the next start.
    """

    def __init__(self, **settings: str | int) -> None:
        self.port = _free_port()
        self.settings = {"wal_level": "logical", "timezone": "UTC"} | settings
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Postgres":
        # Not under the caller's folder, which the server's account may be unable to enter.
        self.folder = Path(tempfile.mkdtemp(prefix="penstock-postgres-"))
        self.data = self.folder / "data"
        try:
            if os.geteuid() == 0:
                shutil.chown(self.folder, SUPERUSER)
            options = ["--auth=trust", "--no-sync", "--encoding=UTF8", "--locale=C"]
            if self._spawn("initdb", "-D", str(self.data), "-U", SUPERUSER, *options).wait():
                raise DatabaseError(self.log())
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.folder)

    def start(self) -> None:
        place = {"listen_addresses": HOST, "port": self.port, "unix_socket_directories": ""}
        options = [f"--{name}={value}" for name, value in (self.settings | place).items()]
        self._process = self._spawn("postgres", "-D", str(self.data), *options)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError), self.connect():
                return
            time.sleep(0.02)
        raise DatabaseError(f"PostgreSQL did not start:\n{self.log()[-2000:]}")

    def stop(self) -> None:
        self._end(signal.SIGINT)

    def kill(self) -> None:
        """Every process exits at once with no checkpoint, so the next start is a crash recovery."""
        self._end(signal.SIGQUIT)

    def restart(self) -> None:
        self.stop()
        self.start()

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def url(self, database: str = "postgres", user: str = SUPERUSER) -> str:
        return f"postgres://{user}@{HOST}:{self.port}/{database}"

    def connect(self, database: str = "postgres") -> psycopg.Connection[tuple[Any, ...]]:
        return psycopg.connect(self.url(database), autocommit=True)

    def sql(self, statements: str, database: str = "postgres") -> list[tuple[Any, ...]]:
        """Runs them as one transaction, and gives the rows of the first."""
        with self.connect(database) as connection:
            cursor = connection.execute(statements.encode())
            return cursor.fetchall() if cursor.description else []

    def value(self, query: str, database: str = "postgres") -> Any:
        return self.sql(query, database)[0][0]

    def pgbench(self, *arguments: str | int | Path, database: str = "postgres") -> str:
        """Runs it to its end, and gives its report."""
        with self.pgbench_running(*arguments, database=database) as process:
            report = process.communicate()[0]
        if process.returncode:
            raise DatabaseError(report)
        return report

    @contextmanager
    def pgbench_running(
        self, *arguments: str | int | Path, database: str = "postgres"
    ) -> Iterator[subprocess.Popen[str]]:
        command = [program("pgbench"), *map(str, arguments), self.url(database)]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def _spawn(self, name: str, *arguments: str) -> subprocess.Popen[bytes]:
        # PostgreSQL refuses to run as root.
        user = SUPERUSER if os.geteuid() == 0 else None
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(
                [program(name), *arguments],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                user=user,
                group=user,
            )

    def _end(self, how: signal.Signals) -> None:
        if self._process:
            self._process.send_signal(how)
            self._process.wait(PATIENCE_SECONDS)


def program(name: str) -> str:
    """Debian keeps the server's programs off the PATH."""
    folders = Path("/usr/lib/postgresql").glob("*/bin")
    newest_first = sorted(folders, key=lambda it: -float(it.parent.name))
    path = os.pathsep.join([*map(str, newest_first), *os.get_exec_path()])
    if not (found := shutil.which(name, path=path)):
        raise DatabaseError(f"{name} was not found: install PostgreSQL")
    return found


def _free_port() -> int:
    """Below those that the system hands out, so that it is still free after a restart."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with suppress(OSError), socket.create_server((HOST, port)):
            return port
