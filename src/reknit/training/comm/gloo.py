"""The Gloo backend: torch's private constructor, and the one way to interrupt a collective that it is blocked in.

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
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from reknit.core.messages import Welcome
from reknit.training.comm import teardown
from reknit.training.comm.backend import Collective
from reknit.training.comm.store import GroupStore

_CONNECT_TIMEOUT_S = 2.0
"""Counted from when every member has been heard from, so it is long only for a peer that has just died."""
_LOOK_UP_EVERY = timedelta(milliseconds=10)
_QUIET_WAIT_S = 0.005


class Gloo:
    def __init__(self, store: GroupStore, rank: int, size: int, welcome: Welcome, breaks: int) -> None:
        """Each of the `breaks` before this group doubles the time that connecting may take."""
        self._store = store
        self._rank = rank
        self._size = size
        self._welcome = welcome
        self._attempt_timeout_s = (_CONNECT_TIMEOUT_S + size / 10) * 2**breaks
        self.connect_timeout_s: float = 5 * self._attempt_timeout_s
        self._group: Any = None
        self._is_aborted = False
        self._lock = threading.Lock()

    def connect(self) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        welcome = self._welcome
        if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
            options._devices = [gloo.create_device(interface=interfaces.split(",")[0], lazy_init=False)]
        else:
            options._devices = [gloo.create_device(hostname=welcome.address, lazy_init=False)]
        options._threads = 2
        options._timeout = timedelta(seconds=self._attempt_timeout_s)
        group = gloo(self._store, self._rank, self._size, options)
        # The coordinator's deadline comes first. This timeout is for ending stranded collectives. A `slow_section`
        # that lasts longer trips it too, which costs a regroup.
        group._set_default_timeout(timedelta(seconds=2 * welcome.step_timeout_s + 1))
        if welcome.address not in ("127.0.0.1", "::1"):
            _keep_alive(self._store.own_values, self._store.peer_values, welcome.heartbeat_timeout_s)
        with self._lock:
            if not self._is_aborted:
                self._group = group

    def start(self, collective: Collective) -> Any:
        return collective(self._group)

    def poll(self, work: Any) -> bool:
        if not work.is_completed():
            with contextlib.suppress(RuntimeError):  # This timeout does the collective no harm.
                work.wait(_LOOK_UP_EVERY)
        return self.is_done(work)

    def is_done(self, work: Any) -> bool:
        if not work.is_completed():
            return False
        work.wait()
        return True

    def abort(self) -> None:
        with self._lock:
            self._is_aborted = True
            if self._group is not None:
                _cut(self._store.own_values, self._store.peer_values)

    def close(self, unfinished: list[Any]) -> bool:
        deadline = time.monotonic() + _QUIET_WAIT_S
        for work in unfinished:
            with contextlib.suppress(RuntimeError):
                while not self.poll(work) and time.monotonic() < deadline:
                    pass
        is_quiet = all(work.is_completed() for work in unfinished)
        if self._group is not None:
            # The thread that drops the last reference waits 10 ms for Gloo's event loop, so it must not be this one.
            remains = [unfinished, self._group, self._store]
            self._group = None
            teardown.discard(remains, once=unfinished)
        return is_quiet


def gather(into: list[Tensor], tensor: Tensor) -> Collective:
    """To rank 0, which alone gives `into`."""
    options = dist.GatherOptions()
    options.rootRank = 0
    return lambda group: group.gather([into] if into else [], [tensor], options)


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


def _cut(own: bytes, peers: bytes) -> None:
    """Fail every collective of a group, given what this member and its peers have put in the store."""
    for connection in _connections(own, peers):
        with contextlib.suppress(OSError):
            # Gloo reads the end and closes the socket itself. A write that failed before then would be stranded.
            connection.shutdown(socket.SHUT_RD)


def _keep_alive(own: bytes, peers: bytes, timeout_s: float) -> None:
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
        near = connection.getsockname()
        far = connection.getpeername()
    except OSError:
        return False
    return _as_stored(connection.family, near) in own or _as_stored(connection.family, far) in peers


def _as_stored(family: int, address: tuple[Any, ...]) -> bytes:
    """The port and host, laid out as in a C `sockaddr`."""
    flow_label = bytes(4) if family == socket.AF_INET6 else b""
    return struct.pack("!H", address[1]) + flow_label + socket.inet_pton(family, address[0].partition("%")[0])
