"""Reads what another process has used, on Linux."""

import resource
import time
from pathlib import Path


def cpu_seconds(pid: int) -> float:
    """Of all its threads, ended ones too. The counts in /proc have steps of 10 ms."""
    # What clock_getcpuclockid(3) gives, which Python lacks.
    return time.clock_gettime(~pid << 3 | 2)


def ended_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def megabytes(pid: int) -> float:
    return _memory(pid, "VmRSS")


def peak_megabytes(pid: int) -> float:
    """Unlike `ru_maxrss`, this owes nothing to the size of the parent."""
    return _memory(pid, "VmHWM")


def _memory(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6
