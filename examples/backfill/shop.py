"""Sends new orders to the address in the file `url`, until there is a file `closed`.

A batch is sent again under its key until it is acknowledged, and then added to `acknowledged.log`.
"""

import json
import time
from datetime import UTC, datetime
from http.client import HTTPConnection, HTTPException
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

BATCH = 10


def send(body: str, key: str) -> bool:
    try:
        server = HTTPConnection(urlsplit(Path("url").read_text().strip()).netloc, timeout=10)
        server.request("POST", "/v1/tables/orders/events", body, {"Idempotency-Key": key})
        return server.getresponse().status == 200
    except (OSError, HTTPException):
        return False


for first in count(1_000_000, BATCH):
    if Path("closed").exists():
        break
    now = datetime.now(UTC).isoformat()
    orders = ({"ts": now, "order_id": first + n, "cents": 1000} for n in range(BATCH))
    body = "".join(json.dumps(order) + "\n" for order in orders)
    while not send(body, key=str(first)):
        time.sleep(0.1)
    with Path("acknowledged.log").open("a") as log:
        log.write(body)
    time.sleep(0.1)
