"""torch's TCPStore as a store. Its client, and its server if this node hosts it, run in a `tcp_server` process."""

import socket
import subprocess
import sys
import tempfile
import time

from reknit.errors import UsageError
from reknit.rendezvous import network
from reknit.rendezvous.config import Endpoint
from reknit.rendezvous.stores import tcp_server
from reknit.rendezvous.stores.base import StoreError
from reknit.rendezvous.stores.tcp_server import Reply, Request
from reknit.system.ipc import Connection

_IMPORT_TIMEOUT_S = 300.0
_HANG_TIMEOUT_S = 10.0
"""How long a late call may take before its process is replaced, which costs an import of torch."""


class TcpStore:
    def __init__(self, endpoint: Endpoint, timeout_s: float, *, is_host: bool | None) -> None:
        """With `is_host` None, this node hosts the store if it can bind the endpoint."""
        self.may_host = is_host is not False
        """Clear this once the job has started: hosting an empty store in place of the lost one would not help it."""
        self._endpoint = endpoint
        self._timeout_s = timeout_s
        self._must_host = is_host is True
        self._child: _Child | None = None

    @property
    def hosting(self) -> bool:
        return (child := self._child) is not None and child.hosting

    def get(self, key: str) -> bytes | None:
        return self._call("get", key).value

    def scan(self, prefix: str) -> dict[str, bytes]:
        return self._call("scan", prefix).values

    def put(self, key: str, value: bytes) -> None:
        self._call("put", key, value)

    def swap(self, key: str, expected: bytes | None, value: bytes) -> bool:
        return self._call("swap", key, value, expected or b"").value == value

    def delete(self, key: str) -> None:
        self._call("delete", key)

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.end()

    def _call(self, method: str, key: str, value: bytes = b"", expected: bytes = b"") -> Reply:
        child = self._child = self._child or _Child(self._endpoint, self._bind())
        try:
            reply = child.call((method, key, value, expected), self._timeout_s)
        except TimeoutError:
            if child.is_hung() and not child.hosting:
                self.close()
            raise StoreError(f"no answer in {self._timeout_s:g} s" if child.ready else "torch is loading") from None
        except OSError:
            startup_error = child.startup_error()
            self.close()
            raise StoreError(f"the process that holds the TCPStore has exited{startup_error}") from None
        if reply.problem is None:
            return reply
        if not child.hosting and (listener := self._bind()) is not None:
            self.close()
            self._child = _Child(self._endpoint, listener)
        raise StoreError(reply.problem)

    def _bind(self) -> socket.socket | None:
        if not self.may_host:
            return None
        try:
            return network.listen(self._endpoint, is_ours=self._must_host)
        except socket.gaierror:
            return None  # A name may resolve once its pod is up.
        except OSError as error:
            if self._must_host:
                raise UsageError(
                    f"this node is to host the store, and cannot listen at {self._endpoint}: {error.strerror}. "
                    "Give each node its own --node-rank, or use --rdzv-backend c10d"
                ) from error
            return None


class _Child:
    def __init__(self, endpoint: Endpoint, listener: socket.socket | None) -> None:
        self.hosting = listener is not None
        self.ready = False
        ours, theirs = socket.socketpair()
        ours.settimeout(_HANG_TIMEOUT_S)
        self._connection = Connection(ours)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._waiting_since: float | None = time.monotonic()
        """Since when an answer has been outstanding. The child's first message says that it is ready."""
        passed = [theirs] if listener is None else [theirs, listener]
        own, *listening = descriptors = [each.fileno() for each in passed]
        arguments = map(str, (own, *endpoint, *listening))
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", tcp_server.__name__, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=descriptors,
                start_new_session=True,
            )
        except OSError as error:
            raise StoreError(f"the process for the TCPStore cannot start: {error}") from error
        finally:
            for each in passed:
                each.close()

    def call(self, request: Request, timeout_s: float) -> Reply:
        if self._waiting_since is not None:
            self._connection.receive(Reply, timeout_s)
            self.ready, self._waiting_since = True, None
        try:
            self._connection.send(request)
        except TimeoutError:
            raise BrokenPipeError from None  # Half a request may have been sent.
        self._waiting_since = time.monotonic()
        reply: Reply = self._connection.receive(Reply, timeout_s)
        self._waiting_since = None
        return reply

    def is_hung(self) -> bool:
        limit_s = _HANG_TIMEOUT_S if self.ready else _IMPORT_TIMEOUT_S
        return self._waiting_since is not None and time.monotonic() - self._waiting_since > limit_s

    def startup_error(self) -> str:
        """The error that stopped it from starting. Once it is ready, it prints only torch's warnings."""
        self._errors.seek(0)
        lines = [] if self.ready else self._errors.read().decode(errors="replace").strip().splitlines()
        return f": {lines[-1]}" if lines else ""

    def end(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._connection.socket.close()
        self._errors.close()
