"""The process that runs torch's TCPStore for a supervisor, which must not import torch and cannot interrupt its calls.

    python -m reknit.rendezvous.stores.tcp_server SOCKET_FD HOST PORT [LISTENER_FD]

It answers each `Request` on the socket with a `Reply`, and exits when its stdin is closed.
"""

import os
import signal
import socket
import sys
import threading
from datetime import timedelta
from typing import Any

from msgspec import Struct

from reknit.errors import UsageError
from reknit.rendezvous import network
from reknit.rendezvous.config import Endpoint
from reknit.rendezvous.stores.base import describe
from reknit.system.ipc import Connection
from reknit.system.poll import SCHEDULER_SIGNALS

_CONNECT_TIMEOUT = timedelta(seconds=5)
_MISSING_KEY_TIMEOUT = timedelta(milliseconds=100)
_NOTHING = b"\0no such key"
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}

Request = tuple[str, str, bytes, bytes]
"""The name of a `Store` method, the key, the new value and the expected value. Unused values are empty."""


class Reply(Struct, omit_defaults=True):
    problem: str | None = None
    value: bytes | None = None
    """For `get` and `swap`: the key's value after the call."""
    values: dict[str, bytes] = {}
    """For `scan`."""


class Client:
    def __init__(self, host: str, port: int) -> None:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        address = network.resolve(host)[0]
        # Connect once without torch, which would retry silently instead of reporting the error.
        socket.create_connection((address, port), _CONNECT_TIMEOUT.total_seconds()).close()
        self._store: Any = TCPStore(address, port, timeout=_CONNECT_TIMEOUT)
        self._store.set_timeout(_MISSING_KEY_TIMEOUT)

    def call(self, method: str, key: str, value: bytes, expected: bytes) -> Reply:
        match method:
            case "get":
                return Reply(value=self._get(key))
            case "scan":
                return Reply(values=self._scan(key))
            case "swap":
                return Reply(value=self._store.compare_set(key, expected, value))
            case "put":
                self._store.set(key, value)
                self._store.check([key])  # The server does not acknowledge `set`, so wait for a call that it answers.
            case "delete":
                self._store.delete_key(key)
        return Reply()

    def _get(self, key: str) -> bytes | None:
        # torch's `get` waits for a missing key, whereas `compare_set` returns the expected value at once.
        value = self._store.compare_set(key, _NOTHING, _NOTHING)
        return None if value == _NOTHING else value

    def _scan(self, prefix: str) -> dict[str, bytes]:
        from torch.distributed import DistStoreError

        keys = [key for key in self._store.list_keys() if key.startswith(prefix)]
        try:
            return dict(zip(keys, self._store.multi_get(keys), strict=True)) if keys else {}
        except DistStoreError:  # One was deleted since the listing.
            return {key: value for key in keys if (value := self._get(key)) is not None}


def serve_until_signal(endpoint: Endpoint) -> None:
    """Host a TCPStore that belongs to no node, for `reknit rendezvous`."""
    # Block the signals before torch starts its threads, so that none of those threads receives one.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    _server, endpoint = host_store(endpoint)
    print(f"reknit: serving the store at {endpoint}", flush=True)
    signal.sigwait(_STOP_SIGNALS)


def host_store(endpoint: Endpoint) -> tuple[object, Endpoint]:
    """Returns a server, which runs for as long as it is referenced, and where it listens."""
    try:
        listener = network.listen(endpoint)
    except OSError as error:
        raise UsageError(f"cannot listen at {endpoint}: {error.strerror}") from error
    endpoint = Endpoint(endpoint.host, listener.getsockname()[1])
    return _serve(listener.detach(), *endpoint), endpoint


def main(socket_fd: str, host: str, port: str, listener_fd: str | None = None) -> None:
    # A scheduler signals every process of a job, and the store is still needed while the workers drain.
    for number in SCHEDULER_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    import torch.distributed  # noqa: F401

    _server = None if listener_fd is None else _serve(int(listener_fd), host, int(port))
    connection = Connection(socket.socket(fileno=int(socket_fd)))
    connection.send(Reply())
    client = None
    while True:
        request = connection.receive(Request)
        try:
            client = client or Client(host, int(port))
            reply = client.call(*request)
        except (OSError, RuntimeError) as error:
            client, reply = None, Reply(problem=describe(error))
        connection.send(reply)


def _serve(listener: int, host: str, port: int) -> object:
    """Serve on a socket that is already listening. The server runs for as long as the result is referenced."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
