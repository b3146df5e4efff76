"""rsyslog as a peer: `imfile` follows a file, and `omfwd` sends its bare lines over TCP."""

import os
import shutil
import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Thread

from bench import background, check
from bench.server import PATIENCE_SECONDS, wait_for

# Large batches that linger for as long as the agent's do. The defaults cost more CPU a line.
CONFIG = """
global(workDirectory="{folder}")
module(load="imfile" mode="inotify")
template(name="bare" type="string" string="%msg%\\n")
ruleset(name="forward" queue.type="FixedArray" queue.size="100000" queue.workerThreads="1"
        queue.dequeueBatchSize="4096" queue.minDequeueBatchSize="1024"
        queue.minDequeueBatchSize.timeout="20") {{
    action(type="omfwd" target="127.0.0.1" port="{port}" protocol="tcp" template="bare")
}}
input(type="imfile" file="{file}" tag="bench" ruleset="forward")
"""


@dataclass
class Sink:
    """Counts and sums the lines of one connection."""

    lines: int = 0
    checksum: int = 0

    def receive(self, listener: socket.socket) -> None:
        with listener.accept()[0] as connection:
            while chunk := connection.recv(1 << 20):
                self.add(chunk)

    def add(self, chunk: bytes) -> None:
        self.checksum = zlib.crc32(chunk, self.checksum)
        self.lines += chunk.count(b"\n")


@dataclass(frozen=True)
class Rsyslog:
    pid: int
    sink: Sink

    def await_lines(self, count: int) -> None:
        wait_for(f"{count:,} lines from rsyslog", lambda: self.sink.lines >= count)


def program() -> str | None:
    return shutil.which("rsyslogd", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))


@contextmanager
def following(folder: Path, file: Path) -> Iterator[Rsyslog]:
    """The sink must end with exactly the file's bytes."""
    folder.mkdir()
    config, sink = folder / "rsyslog.conf", Sink()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE_SECONDS)
        port = listener.getsockname()[1]
        config.write_text(CONFIG.format(folder=folder, file=file, port=port))
        receiving = Thread(target=sink.receive, args=[listener], daemon=True)
        receiving.start()
        options = ["-n", "-f", str(config), "-i", str(folder / "rsyslog.pid")]
        with background.running(folder / "output", str(program()), *options) as pid:
            yield Rsyslog(pid, sink)
        receiving.join()
    written = Sink()
    with file.open("rb") as source:
        while chunk := source.read(1 << 20):
            written.add(chunk)
    check.equal("what rsyslog sent", sink, written)
