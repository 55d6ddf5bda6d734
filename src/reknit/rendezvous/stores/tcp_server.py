"""The process that holds torch's TCPStore for a supervisor, which may not import torch and cannot interrupt it.

    python -m reknit.rendezvous.stores.tcp_server LINK_FD HOST PORT [LISTENER_FD]

It answers each `[method, *arguments]` on the link with `[problem, result]`, and exits when its input closes.
"""

import os
import signal
import socket
import sys
import threading
from datetime import timedelta
from typing import TYPE_CHECKING

from reknit.errors import UsageError
from reknit.rendezvous import network
from reknit.rendezvous.config import Endpoint
from reknit.rendezvous.network import resolve
from reknit.rendezvous.stores.base import describe
from reknit.system.ipc import Frames

if TYPE_CHECKING:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

_CONNECT_TIMEOUT = timedelta(seconds=5)
_MISSING_KEY_TIMEOUT = timedelta(milliseconds=100)
_NOTHING = b"\0no such key"
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


def serve(listener: int, host: str, port: int) -> "TCPStore":
    """Serve on a socket that is already listening, for as long as the result is kept."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)


class Client:
    def __init__(self, host: str, port: int) -> None:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        address = resolve(host)[0]
        # torch would retry in silence, where this fails at once and says why.
        socket.create_connection((address, port), _CONNECT_TIMEOUT.total_seconds()).close()
        self._store = TCPStore(address, port, timeout=_CONNECT_TIMEOUT)
        self._store.set_timeout(_MISSING_KEY_TIMEOUT)

    def get(self, key: str) -> bytes | None:
        # torch's `get` waits for a missing key. `compare_set` does not: it echoes what was expected.
        value = self._compare_set(key, _NOTHING, _NOTHING)
        return None if value == _NOTHING else value

    def scan(self, prefix: str) -> dict[str, bytes]:
        from torch.distributed import DistStoreError

        keys = [key for key in self._store.list_keys() if key.startswith(prefix)]
        try:
            return dict(zip(keys, self._store.multi_get(keys), strict=True)) if keys else {}
        except DistStoreError:  # One was deleted since the listing.
            return {key: value for key in keys if (value := self.get(key)) is not None}

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)  # type: ignore[arg-type]
        self._store.check([key])  # `set` is not acknowledged.

    def swap(self, key: str, expected: bytes | None, value: bytes) -> bool:
        return self._compare_set(key, expected or b"", value) == value

    def delete(self, key: str) -> None:
        self._store.delete_key(key)

    def _compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        return self._store.compare_set(key, expected, value)  # type: ignore[arg-type]


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main(link_fd: str, host: str, port: str, listener_fd: str | None = None) -> None:
    # A scheduler signals every process of a job, and the store must outlast the drain that follows.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    import torch.distributed  # noqa: F401

    _server = None if listener_fd is None else serve(int(listener_fd), host, int(port))
    frames = Frames(socket.socket(fileno=int(link_fd)))
    frames.send([None, None])
    client = None
    while True:
        method, *arguments = frames.receive()
        try:
            client = client or Client(host, int(port))
            reply = [None, getattr(client, method)(*arguments)]
        except (OSError, RuntimeError) as error:
            client = None
            reply = [describe(error), None]
        frames.send(reply)


if __name__ == "__main__":
    main(*sys.argv[1:])


def serve_until_signal(endpoint: Endpoint) -> None:
    """Host a TCPStore that belongs to no node, for `reknit rendezvous`."""
    try:
        listener = network.listen(endpoint)
    except OSError as error:
        raise UsageError(f"cannot listen at {endpoint}: {error.strerror}") from error
    endpoint = Endpoint(endpoint.host, listener.getsockname()[1])
    # Blocked before torch starts its threads, so that none of them takes the signal.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    _server = serve(listener.detach(), *endpoint)
    print(f"reknit: serving the store at {endpoint}", flush=True)
    signal.sigwait(_STOP_SIGNALS)
