"""A TCP proxy to HOST:PORT that adds a round trip of SECONDS. It prints its own address.

A new connection costs one round trip more. There is no loss, slow start or limit on bandwidth.
"""

import socket
import sys
import time
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread

# When each chunk is due. An empty one ends the stream.
InFlight = SimpleQueue[tuple[float, bytes]]


def accept(listener: socket.socket, upstream: tuple[str, int], round_trip: float) -> None:
    while True:
        Thread(target=join, args=[listener.accept()[0], upstream, round_trip], daemon=True).start()


def join(near: socket.socket, upstream: tuple[str, int], round_trip: float) -> None:
    time.sleep(round_trip)
    with near, suppress(ConnectionRefusedError), socket.create_connection(upstream) as far:
        back = Thread(target=carry, args=[far, near, round_trip / 2], daemon=True)
        back.start()
        carry(near, far, round_trip / 2)
        back.join()


def carry(source: socket.socket, target: socket.socket, delay: float) -> None:
    in_flight = InFlight()
    Thread(target=take, args=[source, in_flight, delay], daemon=True).start()
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for due, chunk in iter(in_flight.get, None):
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            if not chunk:
                break
            target.sendall(chunk)
        target.shutdown(socket.SHUT_WR)


def take(source: socket.socket, in_flight: InFlight, delay: float) -> None:
    with suppress(OSError):
        while chunk := source.recv(1 << 20):
            in_flight.put((time.monotonic() + delay, chunk))
    in_flight.put((time.monotonic() + delay, b""))


def main(address: str, seconds: str) -> None:
    host, port = address.split(":")
    listener = socket.create_server(("127.0.0.1", 0))
    Thread(target=accept, args=[listener, (host, int(port)), float(seconds)], daemon=True).start()
    print(f"127.0.0.1:{listener.getsockname()[1]}", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
