"""What the steps share: JSON lines in, and JSON lines out."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def pipe(step: Callable[[Row], Row]) -> None:
    count = 0
    for line in sys.stdin:
        print(json.dumps(step(json.loads(line))))
        count += 1
    # Only so that the story can show which steps ran, and on how many rows.
    with Path("calls.log").open("a") as log:
        log.write(f"{os.environ['PENSTOCK_VIEW']} {count}\n")
