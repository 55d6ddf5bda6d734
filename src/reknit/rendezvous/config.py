"""Parses and validates the rendezvous flags, which say where a job's store is."""

import ipaddress
import os
import re
import urllib.parse
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from reknit.errors import UsageError

C10D_PORT = 29400
PASSWORD_VARIABLE = "REKNIT_ETCD_PASSWORD"
SECRET_VARIABLE = "REKNIT_SECRET"
_TTL_S = 7200.0
_LONGEST_S = 9e9
"""etcd grants no longer lease."""
_DEFAULT_PORTS = {"c10d": C10D_PORT, "static": 29500, "etcd": 2379}
_OPTIONS = {
    "memory": (),
    "c10d": ("is_host", "read_timeout"),
    "static": ("is_host", "read_timeout"),
    "etcd": ("protocol", "ca_cert", "ssl_cert", "ssl_cert_key", "etcd_prefix", "read_timeout", "user", "ttl"),
}
# torchrun's two etcd back ends name the same files differently.
_ALIASES = {"cacert": "ca_cert", "cert": "ssl_cert", "key": "ssl_cert_key"}
_FLAG_INSTEAD = {
    "timeout": "--join-timeout",
    "join_timeout": "--join-timeout",
    "password": f"the variable {PASSWORD_VARIABLE}, since other users can read a command line",
    "keep_alive_interval": "--heartbeat-timeout",
    "keep_alive_max_attempt": "--heartbeat-timeout",
}
_BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y"), True) | dict.fromkeys(("0", "false", "f", "no", "n"), False)
_LABEL = r"[A-Za-z0-9_][A-Za-z0-9_-]{0,62}"
_HOST_NAME = re.compile(rf"{_LABEL}(\.{_LABEL})*\.?")
_ENDPOINT = re.compile(r"(?:\[(?P<ipv6>[^]]+)]|(?P<name>[^:]+))(?::(?P<port>[0-9]{1,5}))?")


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_endpoint(text: str, default_port: int) -> Endpoint:
    """Read `HOST`, `HOST:PORT`, `[IPV6]` or `[IPV6]:PORT`."""
    match = _ENDPOINT.fullmatch(text.strip())
    if match is None or not (_is_ipv6(match["ipv6"]) if match["ipv6"] else _HOST_NAME.fullmatch(match["name"])):
        raise UsageError(f"{text!r} is not an endpoint: write HOST:PORT, with an IPv6 address in brackets")
    port = int(match["port"] or default_port)
    if port > 65535:
        raise UsageError(f"{text!r} is not an endpoint: ports end at 65535")
    return Endpoint(match["ipv6"] or match["name"], port)


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


@dataclass(frozen=True, kw_only=True)
class StoreSpec:
    """The store that a job's nodes share. Raises `UsageError` for flags that cannot work."""

    backend: str = "memory"
    endpoint: str = ""
    """As on the command line. For etcd it may list several, with commas."""
    run_id: str = "none"
    conf: dict[str, str] = field(default_factory=dict)
    """`--rdzv-conf`."""
    node_rank: int | None = None
    local_addr: str | None = None
    is_id_new: bool = False
    """A launcher has drawn `run_id` for this job alone, so a node that finds the job ended starts no new one."""

    def __post_init__(self) -> None:
        if self.backend not in _OPTIONS:
            raise UsageError(f"--rdzv-backend {self.backend} is not supported: choose c10d, static or etcd")
        if not 0 < len(self.run_id) <= 256 or not self.run_id.isprintable():
            raise UsageError("--rdzv-id must be 1 to 256 printable characters")
        if self.node_rank is not None and self.node_rank < 0:
            raise UsageError(f"--node-rank cannot be negative, and is {self.node_rank}")
        if (local := self.local_host) is not None and not (_is_ipv6(local) or _HOST_NAME.fullmatch(local)):
            raise UsageError(f"--local-addr {self.local_addr!r} is not a host name or an address")
        self._check_options()
        if self.backend != "memory":
            self._check_endpoints()

    @property
    def endpoints(self) -> list[Endpoint]:
        return [parse_endpoint(url.rpartition("://")[2], _DEFAULT_PORTS[self.backend]) for url in self._urls]

    @property
    def local_host(self) -> str | None:
        return None if self.local_addr is None else self.local_addr.removeprefix("[").removesuffix("]")

    @property
    def options(self) -> dict[str, str]:
        """`conf`, with each key under its main name."""
        return {_ALIASES.get(key, key): value for key, value in self.conf.items()}

    @property
    def is_host(self) -> bool | None:
        """Whether this node is to host the TCPStore. None: it does if it can bind the endpoint."""
        if "is_host" in self.conf:
            return _BOOLEANS[self.conf["is_host"].lower()]
        return not self.node_rank if self.backend == "static" else None

    @property
    def read_timeout_s(self) -> float | None:
        return float(self.conf["read_timeout"]) if "read_timeout" in self.conf else None

    @property
    def ttl_s(self) -> float:
        """For how long etcd keeps the keys of a job that no node writes to."""
        return float(self.conf.get("ttl", _TTL_S))

    @property
    def root(self) -> str:
        """The prefix of the job's keys in the store."""
        return f"{self.conf.get('etcd_prefix', '/reknit').rstrip('/')}/{urllib.parse.quote(self.run_id, safe='')}"

    @property
    def tls(self) -> bool:
        return "https" in self._schemes or bool(self.options.keys() & _ALIASES.values())

    @property
    def _urls(self) -> list[str]:
        return [url.strip().rstrip("/") for url in self.endpoint.split(",")]

    @property
    def _schemes(self) -> set[str]:
        schemes = {url.rpartition("://")[0] for url in self._urls if "://" in url}
        return schemes | ({self.conf["protocol"].lower()} if "protocol" in self.conf else set())

    def _check_options(self) -> None:
        known = _OPTIONS[self.backend]
        for key, value in self.conf.items():
            if key in _FLAG_INSTEAD:
                raise UsageError(f"--rdzv-conf {key} is not supported: use {_FLAG_INSTEAD[key]}")
            if _ALIASES.get(key, key) not in known:
                choice = f"{self.backend} takes {', '.join(known)}" if known else "a job of one machine has no store"
                raise UsageError(f"--rdzv-conf {key} is not supported: {choice}")
            if _ALIASES.get(key, key) in _ALIASES.values() and not Path(value).is_file():
                raise UsageError(f"--rdzv-conf {key}: there is no file {value!r}")
        if self.conf.get("is_host", "1").lower() not in _BOOLEANS:
            raise UsageError(f"--rdzv-conf is_host must be true or false, not {self.conf['is_host']!r}")
        if "ssl_cert_key" in self.options and "ssl_cert" not in self.options:
            raise UsageError("--rdzv-conf ssl_cert_key needs ssl_cert")
        if "user" in self.conf and PASSWORD_VARIABLE not in os.environ:
            raise UsageError(f"--rdzv-conf user needs the password in the variable {PASSWORD_VARIABLE}")
        for key in self.conf.keys() & {"read_timeout", "ttl"}:
            try:
                valid = 0 < float(self.conf[key]) < _LONGEST_S
            except ValueError:
                valid = False
            if not valid:
                raise UsageError(f"--rdzv-conf {key} must be a positive number, not {self.conf[key]!r}")

    def _check_endpoints(self) -> None:
        if not self.endpoint.strip():
            raise UsageError(f"--rdzv-backend {self.backend} needs --rdzv-endpoint HOST:PORT")
        if "@" in self.endpoint:
            raise UsageError(
                "--rdzv-endpoint takes no user or password. To log in to etcd, add user=NAME to --rdzv-conf, and put "
                f"the password in the variable {PASSWORD_VARIABLE}"
            )
        if any(endpoint.port == 0 for endpoint in self.endpoints):
            raise UsageError(f"other nodes cannot find a store at {self.endpoint}: give a port other than 0")
        if self.backend != "etcd" and (len(self._urls) > 1 or self._schemes):
            raise UsageError(f"{self.backend} takes one HOST:PORT, not {self.endpoint!r}; lists and URLs are for etcd")
        if unknown := self._schemes - {"http", "https"}:
            raise UsageError(f"etcd is reached by http or https, not {unknown.pop()!r}")
        if self.tls and "http" in self._schemes:
            raise UsageError("the etcd flags ask for both TLS and plain http")
