"""Gloo's private constructor, and the one way to interrupt a collective that it is blocked in.

`abort()` does nothing on Gloo. Shutting down the group's sockets fails its collectives within milliseconds.
Every connection of a group ends at one member's listener, and each member puts its listener's address in the
store, so the store's values tell the group's sockets from any that the script has opened.
"""

import contextlib
import os
import socket
import stat
import struct
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store

NO_TIMEOUT = timedelta(days=30)
"""The coordinator keeps the deadlines, since only it can tell who is to blame."""


def connect(store: Store, rank: int, size: int, address: str, timeout_s: float) -> Any:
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
    backend._set_default_timeout(NO_TIMEOUT)
    return backend


def cut(own: bytes, peers: bytes) -> None:
    """Fail every collective of a group, given what this member and its peers have put in the store."""
    for connection in _connections(own, peers):
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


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
