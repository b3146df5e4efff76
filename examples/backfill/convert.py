"""Converts each day's euros to dollars, at the rate that a slow service gives."""

import fcntl
import json
import sys
import time
from pathlib import Path


def ask_for_rate(day: str) -> int:
    """The service logs its calls, and answers one at a time however many slices run at once."""
    with Path("calls.log").open("a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        service = json.loads(Path("rates.json").read_text())
        time.sleep(service["seconds_to_answer"])
        log.write(f"{day}\n")
    return int(service["usd_cents_per_euro"])


for line in sys.stdin:
    row = json.loads(line)
    row["usd_cents"] = row.pop("cents") * ask_for_rate(row["day"]) // 100
    print(json.dumps(row), flush=True)
