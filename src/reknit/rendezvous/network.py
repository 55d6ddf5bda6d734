"""Where this machine listens, where its peers find it, and which of them it can reach.

The store cannot answer the last question, since a partition may leave it reachable by all.
"""

import contextlib
import errno
import fcntl
import ipaddress
import os
import selectors
import socket
import sys
import threading
import time
from pathlib import Path

from reknit.core.record import Record
from reknit.rendezvous.config import Endpoint

_SIOCGIFADDR = 0x8915
_BACKLOG = 4096
_MAX_SOCKETS = 256
"""How many probe sockets are open at a time. This is well within the usual limit on file descriptors."""
_MIN_TIMEOUT_S = 1.5
"""Long enough for one lost SYN to be sent again."""
_REPEAT_S = 0.5


def resolve(host: str) -> list[str]:
    """A name's numeric addresses, IPv4 first, so that every node picks the same family."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return sorted(dict.fromkeys(str(entry[4][0]) for entry in found), key=lambda address: ":" in address)


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def own_address(endpoints: list[Endpoint]) -> str:
    """The address of the interface that reaches the first of `endpoints` to which there is a route."""
    failure = OSError()
    for endpoint in endpoints:
        try:
            target = resolve(endpoint.host)[0]
            if _is_alias_of_loopback(endpoint.host, target):
                return _default_route_address() or target
            with socket.socket(family_of(target), socket.SOCK_DGRAM) as probe:
                probe.connect((target, endpoint.port))  # Chooses a route, and sends nothing.
                return str(probe.getsockname()[0])
        except OSError as error:
            failure = error
    raise failure


def listen(endpoint: Endpoint, *, is_ours: bool = False) -> socket.socket:
    """Raises `OSError` if the endpoint is another machine's, or is taken.

    If it `is_ours` though no interface has its address, as behind a Service or NAT, this listens on all of them.
    """
    address = resolve(endpoint.host)[0]
    family = family_of(address)
    if _is_alias_of_loopback(endpoint.host, address):
        address = ""
    try:
        return socket.create_server((address, endpoint.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if is_ours and error.errno == errno.EADDRNOTAVAIL:
            return listen(endpoint._replace(host="::" if family == socket.AF_INET6 else "0.0.0.0"))
        # The original error's text repeats the address.
        raise OSError(error.errno, os.strerror(error.errno or 0)) from None


def _is_alias_of_loopback(host: str, address: str) -> bool:
    """Debian and Ubuntu resolve a machine's own name to 127.0.1.1, while its peers resolve it to a real address."""
    return is_loopback(address) and host != address and "localhost" not in host.lower() and ":" not in host


def _default_route_address() -> str | None:
    if sys.platform != "linux":
        return None
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:])
    interface = next((route[0] for route in routes if route[1] == route[7] == "00000000"), None)
    if interface is None:
        return None
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        request = fcntl.ioctl(handle, _SIOCGIFADDR, interface.encode().ljust(40, b"\0"))
    return socket.inet_ntoa(request[20:24])


class Prober:
    """Listens for other nodes' probes, and makes this node's own in the background."""

    def __init__(self, address: str) -> None:
        self._listener = socket.create_server((address, 0), family=family_of(address), backlog=_BACKLOG)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self.answer: tuple[int, list[str]] = (0, [])
        """The `Record.probe` that was last answered, and the nodes that were out of reach."""
        self._thread: threading.Thread | None = None
        self._repeat_at = 0.0

    def poll(self, record: Record | None, own: str, now: float) -> None:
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
        for start in range(0, len(keys), _MAX_SOCKETS):
            reached |= _reach({key: peers[key] for key in keys[start : start + _MAX_SOCKETS]}, timeout_s)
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
