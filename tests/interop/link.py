"""A loopback port that stays the same while the process behind it restarts, and that can fail."""

import socket
import threading
from contextlib import suppress


class Link:
    """Leads to whatever `target.address` is when a connection comes in."""

    def __init__(self, target, scheme="http"):
        self.target = target
        self.drops_replies = False
        self.dropped = self.refused = 0
        self._refuses = False
        self._sockets, self._lock = set(), threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{scheme}://127.0.0.1:{self._listener.getsockname()[1]}"
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._accepting.join()
        self._listener.close()
        self.cut()

    def cut(self):
        """Ends the connections that are open."""
        with self._lock:
            _hang_up(*self._sockets)

    def refuse(self):
        self._refuses = True
        self.cut()

    def drop_replies(self):
        """Requests get through, and the connection ends in place of each answer."""
        self._refuses, self.drops_replies = False, True

    def heal(self):
        self._refuses = self.drops_replies = False

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=[client], daemon=True).start()

    def _carry(self, client):
        with client, socket.socket() as upstream, suppress(OSError):
            with self._lock:
                if self._refuses:
                    self.refused += 1
                    return
                upstream.connect(self.target.address)
                self._sockets |= {client, upstream}
            requests = threading.Thread(target=self._copy, args=[client, upstream], daemon=True)
            requests.start()
            self._copy(upstream, client, is_reply=True)
            requests.join()
            with self._lock:
                self._sockets -= {client, upstream}

    def _copy(self, source, sink, is_reply=False):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if is_reply and self.drops_replies:
                    self.dropped += 1
                    break
                sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for it in sockets:
        with suppress(OSError):
            it.shutdown(socket.SHUT_RDWR)
