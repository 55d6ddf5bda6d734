"""etcd as a store, through the JSON gateway of its v3 API.

All keys of one `--rdzv-id` share a lease, which every node renews. So they go away some time after the job has ended,
however it ended.
"""

import hashlib
import http.client
import math
import os
import re
import ssl
import time

import msgspec
from msgspec import Struct

from reknit.errors import UsageError
from reknit.rendezvous.config import PASSWORD_VARIABLE, Endpoint, StoreSpec
from reknit.rendezvous.stores.base import StoreError, describe

_MAX_REPLY_BYTES = 1 << 30
# Without a leader, a member refuses such a request at once. It would otherwise hold it for seven seconds.
_HEADERS = {"Content-Type": "application/json", "Grpc-Metadata-hasleader": "true"}
_RENEWALS = 10
"""How often a lease is renewed within its time to live."""
_NEEDS_TOKEN = re.compile("user name is empty|invalid auth token|revision of auth store is old")
_FROM_EVERY_MEMBER = re.compile("user name is empty|authentication failed|permission denied")
_HOPELESS = (
    ("user name is empty", f"Give --rdzv-conf user=NAME, and put the password into {PASSWORD_VARIABLE}"),
    ("authentication failed", f"Check --rdzv-conf user and {PASSWORD_VARIABLE}"),
    ("permission denied", "Let the user read and write below --rdzv-conf etcd_prefix, which is /reknit by default"),
    ("CommonName", "With authentication, etcd's gateway takes only a client certificate that has no CommonName"),
    ("CERTIFICATE_VERIFY_FAILED", "Give --rdzv-conf ca_cert the authority that signed etcd's certificate"),
    ("(HTTP 404)", "Check the port. An etcd 3.4 with a configuration file needs `enable-grpc-gateway: true`"),
)
"""What no further try can change, each with its remedy."""


class _Refused(Exception):
    """The server has answered, but not with a result."""


class _Pair(Struct):
    key: bytes
    value: bytes = b""


class _Renewal(Struct):
    ttl_s: str = msgspec.field(name="TTL", default="0")


class _Reply(Struct):
    """The gateway omits what is false or empty. It spells bytes in base64, as msgspec does."""

    header: dict[str, object] | None = None
    kvs: list[_Pair] = []
    succeeded: bool = False
    token: str = ""
    result: _Renewal | None = None
    message: str = ""


class EtcdStore:
    """Talks to one member until a call fails, and then to the next."""

    def __init__(self, spec: StoreSpec, timeout_s: float) -> None:
        self._endpoints = spec.endpoints
        self._tls = _tls_context(spec.options) if spec.tls else None
        self._timeout_s = timeout_s
        self._connection: http.client.HTTPConnection | None = None
        self._headers, user = dict(_HEADERS), spec.conf.get("user")
        self._login = user and {"name": user, "password": os.environ[PASSWORD_VARIABLE]}
        self._lease = int.from_bytes(hashlib.sha256(spec.root.encode()).digest()[:7]) + 1
        self._ttl_s, self._renew_at = math.ceil(spec.ttl_s), -math.inf
        self._has_written = False
        self._refusing: set[Endpoint] = set()

    def get(self, key: str) -> bytes | None:
        pairs = self._call("kv/range", {"key": key.encode()}).kvs
        return pairs[0].value if pairs else None

    def scan(self, prefix: str) -> dict[str, bytes]:
        start = prefix.encode()
        # UTF-8 never contains the byte 0xff, so this range covers every key with the prefix.
        pairs = self._call("kv/range", {"key": start, "range_end": start + b"\xff"}).kvs
        return {pair.key.decode(errors="replace"): pair.value for pair in pairs}

    def put(self, key: str, value: bytes) -> None:
        self._write("kv/put", {"key": key.encode(), "value": value, "lease": self._lease})

    def swap(self, key: str, expected: bytes | None, value: bytes) -> bool:
        test = {"target": "VERSION", "version": 0} if expected is None else {"target": "VALUE", "value": expected}
        transaction = {
            "compare": [{"key": key.encode(), "result": "EQUAL", **test}],
            "success": [{"request_put": {"key": key.encode(), "value": value, "lease": self._lease}}],
        }
        return self._write("kv/txn", transaction).succeeded

    def delete(self, key: str) -> None:
        self._call("kv/deleterange", {"key": key.encode()})

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _write(self, path: str, request: object) -> _Reply:
        if time.monotonic() >= self._renew_at:
            # A node that is granted a lease which exists is refused, and renews it instead, for as long as it was made.
            self._call("lease/grant", {"ID": self._lease, "TTL": self._ttl_s}, harmless="lease already exists")
            renewed = self._call("lease/keepalive", {"ID": self._lease}).result
            self._renew_at = time.monotonic() + (int(renewed.ttl_s) if renewed else 0) / _RENEWALS
        reply = self._call(path, request)
        self._has_written = True
        return reply

    def _call(self, path: str, request: object, harmless: str = "") -> _Reply:
        endpoint = self._endpoints[0]
        try:
            try:
                return self._post(path, request, harmless)
            except _Refused as error:
                if not (self._login and _NEEDS_TOKEN.search(str(error))):
                    raise
            self._headers.pop("Authorization", None)
            self._headers["Authorization"] = self._post("auth/authenticate", self._login).token
            return self._post(path, request, harmless)
        except (_Refused, OSError, http.client.HTTPException) as error:
            problem = describe(error)
        self.close()
        self._endpoints, self._renew_at = [*self._endpoints[1:], endpoint], -math.inf
        # A job that is under way takes a refusal for an outage, and so gets to save.
        if not self._has_written and (remedy := next((said for sign, said in _HOPELESS if sign in problem), None)):
            self._refusing.add(endpoint)
            if self._refusing == set(self._endpoints) or _FROM_EVERY_MEMBER.search(problem):
                raise UsageError(f"etcd at {endpoint} refuses this node: {problem}. {remedy}")
        raise StoreError(f"{endpoint}: {problem}" if len(self._endpoints) > 1 else problem)

    def _post(self, path: str, request: object, harmless: str = "") -> _Reply:
        if self._connection is None:
            self._connection = (
                http.client.HTTPConnection(*self._endpoints[0], timeout=self._timeout_s)
                if self._tls is None
                else http.client.HTTPSConnection(*self._endpoints[0], timeout=self._timeout_s, context=self._tls)
            )
        self._connection.request("POST", f"/v3/{path}", msgspec.json.encode(request), self._headers)
        response = self._connection.getresponse()
        body = response.read(_MAX_REPLY_BYTES)
        try:
            reply = msgspec.json.decode(body, type=_Reply)
        except msgspec.DecodeError:
            reply = _Reply(message=body.decode(errors="replace") if b"CommonName" in body else "")
        if response.status == 200 and (reply.header or reply.result) is not None:
            return reply
        if harmless and harmless in reply.message:
            return reply
        raise _Refused(reply.message or f"the answer (HTTP {response.status}) is not from etcd's v3 gateway")


def _tls_context(options: dict[str, str]) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=options.get("ca_cert"))
    except OSError as error:
        raise UsageError(f"--rdzv-conf ca_cert: {options['ca_cert']} holds no PEM certificate ({error})") from error
    if "ssl_cert" in options:
        try:
            # With no password given, OpenSSL would stop to ask for one.
            context.load_cert_chain(options["ssl_cert"], options.get("ssl_cert_key"), password="")
        except OSError as error:
            raise UsageError(
                f"--rdzv-conf ssl_cert and ssl_cert_key must be a PEM certificate and its unencrypted key ({error})"
            ) from error
    return context
