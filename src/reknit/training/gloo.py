"""Gloo's private constructor, and the one way to interrupt a collective that it is blocked in.

`abort()` does nothing on Gloo. Shutting down the group's sockets fails its collectives within milliseconds.
Every connection of a group ends at one member's listener, and each member puts its listener's address in the
store, so the store's values tell the group's sockets from any that the script has opened.

One case is left. When a connection ends in the middle of a message, by our cut or by a peer's death, Gloo forgets
to tell the collective that owns the message. That collective is *stranded*: it sleeps until its timeout, and its
back end cannot be destroyed before then. So nothing here waits for a collective without a way out.
"""

import contextlib
import os
import socket
import stat
import struct
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store

_LOOK_UP_EVERY = timedelta(milliseconds=10)


def connect(store: Store, rank: int, size: int, address: str, timeout_s: float, collective_timeout_s: float) -> Any:
    """Form a group. With a dead peer this blocks for up to five times `timeout_s`, and nothing can end it sooner."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        options._devices = [gloo.create_device(interface=interfaces.split(",")[0], lazy_init=False)]
    else:
        options._devices = [gloo.create_device(hostname=address, lazy_init=False)]
    options._threads = 2
    options._timeout = timedelta(seconds=timeout_s)
    backend = gloo(store, rank, size, options)
    backend._set_default_timeout(timedelta(seconds=collective_timeout_s))
    return backend


def wait(work: Any, is_aborted: Callable[[], bool]) -> None:
    """Return once `work` has finished, or an abort is asked. The caller must then check which."""
    while not work.is_completed():
        with contextlib.suppress(RuntimeError):  # This timeout does the collective no harm.
            work.wait(_LOOK_UP_EVERY)
        if is_aborted() and not work.is_completed():
            return
    work.wait()


class Transfers:
    """Gives sends and receives the face of a collective. They have no thread of their own, and cannot be polled."""

    def __init__(self, works: list[Any]) -> None:
        self._error: RuntimeError | None = None
        self._thread = threading.Thread(target=self._run, args=(works,), name="reknit-transfer", daemon=True)
        self._thread.start()

    def is_completed(self) -> bool:
        return not self._thread.is_alive()

    def wait(self, timeout: timedelta | None = None) -> None:
        self._thread.join(None if timeout is None else timeout.total_seconds())
        if self._error:
            raise self._error

    def _run(self, works: list[Any]) -> None:
        try:
            for work in works:
                work.wait()
        except RuntimeError as error:
            self._error = error.with_traceback(None)


def cut(own: bytes, peers: bytes) -> None:
    """Fail every collective of a group, given what this member and its peers have put in the store."""
    for connection in _connections(own, peers):
        with contextlib.suppress(OSError):
            # Gloo reads the end and closes the socket itself. A write that failed before then would be stranded.
            connection.shutdown(socket.SHUT_RD)


def keep_alive(own: bytes, peers: bytes, timeout_s: float) -> None:
    """Make the kernel fail a connection whose other end has been unreachable for about `timeout_s`."""
    if not hasattr(socket, "TCP_USER_TIMEOUT"):
        return
    for connection in _connections(own, peers):
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, max(1, int(timeout_s / 2)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(timeout_s * 1000))


def _connections(own: bytes, peers: bytes) -> Iterator[socket.socket]:
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208 (only the names are wanted)
        # Only sockets are copied: closing a copy of a file would drop the script's POSIX locks on it.
        # The copy cannot be closed and reused by another thread between the look and the cut.
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            # Told that it is non-blocking, Python leaves alone the mode that it shares with the original.
            connection = socket.socket(type=socket.SOCK_STREAM | _NON_BLOCKING, fileno=os.dup(descriptor))
        except OSError:
            continue
        with connection:
            if _belongs(connection, own, peers):
                yield connection


_NON_BLOCKING = getattr(socket, "SOCK_NONBLOCK", 0)


def _belongs(connection: socket.socket, own: bytes, peers: bytes) -> bool:
    if connection.family not in (socket.AF_INET, socket.AF_INET6):
        return False
    try:
        near, far = connection.getsockname(), connection.getpeername()
    except OSError:
        return False
    return _as_stored(connection.family, near) in own or _as_stored(connection.family, far) in peers


def _as_stored(family: int, address: tuple[Any, ...]) -> bytes:
    """The port and host, laid out as in a C `sockaddr`."""
    flow_label = bytes(4) if family == socket.AF_INET6 else b""
    return struct.pack("!H", address[1]) + flow_label + socket.inet_pton(family, address[0].partition("%")[0])
