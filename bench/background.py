"""Runs programs beside a case, and ends them with it."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.server import ServerError, wait_for


@contextmanager
def running(log: Path, *command: str | Path) -> Iterator[int]:
    """Gives the process's id. Ends it with SIGTERM, and fails the case unless it exits cleanly."""
    name = Path(command[0]).name
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        yield process.pid
        process.terminate()
        wait_for(f"the exit of {name}", lambda: process.poll() is not None)
        if process.returncode:
            raise ServerError(f"{name} exited with {process.returncode}")
    except ServerError as error:
        raise ServerError("\n".join([str(error), *log.read_text().splitlines()[-10:]])) from error
    finally:
        process.kill()
        process.wait()


@contextmanager
def listening(script: str, *arguments: str) -> Iterator[str]:
    """Gives the address that one of these scripts prints. It lasts until its input is closed."""
    command = [sys.executable, "-I", str(Path(__file__).with_name(script)), *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        if not (address := process.stdout.readline().decode().strip()):
            raise ServerError(f"{script} did not start")
        yield address
