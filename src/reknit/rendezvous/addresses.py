"""Names and addresses: where this machine listens, and where its peers find it."""

import fcntl
import ipaddress
import os
import socket
import sys
from pathlib import Path

from reknit.rendezvous.endpoints import Endpoint

_SIOCGIFADDR = 0x8915
_BACKLOG = 4096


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


def listen(endpoint: Endpoint) -> socket.socket:
    """Raises `OSError` if the endpoint is another machine's, or is taken."""
    address = resolve(endpoint.host)[0]
    family = family_of(address)
    if _is_alias_of_loopback(endpoint.host, address):
        address = ""
    try:
        return socket.create_server((address, endpoint.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise OSError(error.errno, os.strerror(error.errno or 0)) from None  # Its own text repeats the address.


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
