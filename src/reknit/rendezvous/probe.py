"""Which other nodes this one can reach. The store cannot tell, since a partition may leave it reachable by all."""

import contextlib
import errno
import selectors
import socket
import threading
import time

from reknit.core.record import Record
from reknit.rendezvous.addresses import family_of

_AT_ONCE = 256
"""Sockets, well within the usual limit on descriptors."""
_MIN_TIMEOUT_S = 1.5
"""Long enough for one lost SYN to be sent again."""
_REPEAT_S = 0.5


class Prober:
    """Listens for other nodes' probes, and makes this node's own in the background."""

    def __init__(self, address: str) -> None:
        self._listener = socket.create_server((address, 0), family=family_of(address), backlog=4096)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self.answer: tuple[int, list[str]] = (0, [])
        """The `Record.probe` that was last answered, and the nodes that were out of reach."""
        self._thread: threading.Thread | None = None
        self._repeat_at = 0.0

    def attend(self, record: Record | None, own: str, now: float) -> None:
        """Start a probe if the record calls for one. It never blocks."""
        with contextlib.suppress(OSError):
            while True:
                self._listener.accept()[0].close()
        if record is None or own not in record.nodes or (self._thread is not None and self._thread.is_alive()):
            return
        if record.probe != self.answer[0] or (record.nodes[own].cut_off and now >= self._repeat_at):
            self._repeat_at = now + _REPEAT_S
            self._thread = threading.Thread(target=self._probe, args=(record, own), name="reknit-probe", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._listener.close()

    def _probe(self, record: Record, own: str) -> None:
        peers = {key: (node.address, node.probe_port) for key, node in record.nodes.items() if key != own}
        timeout_s = max(_MIN_TIMEOUT_S, record.settings.heartbeat_timeout_s / 4)
        keys, reached = list(peers), set[str]()
        for start in range(0, len(keys), _AT_ONCE):
            reached |= _reach({key: peers[key] for key in keys[start : start + _AT_ONCE]}, timeout_s)
        self.answer = (record.probe, sorted(peers.keys() - reached))


def _reach(peers: dict[str, tuple[str, int]], timeout_s: float) -> set[str]:
    reached = set()
    deadline = time.monotonic() + timeout_s
    with contextlib.ExitStack() as sockets, selectors.DefaultSelector() as selector:
        for key, target in peers.items():
            with contextlib.suppress(OSError, OverflowError):
                attempt = sockets.enter_context(socket.socket(family_of(target[0])))
                attempt.setblocking(False)
                if attempt.connect_ex(target) in (0, errno.EINPROGRESS):
                    selector.register(attempt, selectors.EVENT_WRITE, (key, attempt))
        while selector.get_map() and (left_s := deadline - time.monotonic()) > 0:
            for selected, _ in selector.select(left_s):
                key, attempt = selected.data
                selector.unregister(attempt)
                if attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0:
                    reached.add(key)
    return reached
