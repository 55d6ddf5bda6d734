"""etcd as a store, through the JSON gateway of its v3 API."""

import http.client
import ssl

import msgspec
from msgspec import Struct

from reknit.errors import UsageError
from reknit.rendezvous.config import StoreSpec
from reknit.rendezvous.stores.base import StoreError, describe

_MAX_REPLY_BYTES = 1 << 30
# Without a leader, a member refuses such a request at once. It would otherwise hold it for seven seconds.
_HEADERS = {"Content-Type": "application/json", "Grpc-Metadata-hasleader": "true"}


class _Pair(Struct):
    key: bytes
    value: bytes = b""


class _Reply(Struct):
    """The gateway omits what is false or empty. It spells bytes in base64, as msgspec does."""

    header: dict[str, object] | None = None
    kvs: list[_Pair] = []
    succeeded: bool = False
    message: str = ""


class EtcdStore:
    """Talks to one member until a call fails, and then to the next."""

    def __init__(self, spec: StoreSpec, timeout_s: float) -> None:
        self._endpoints = spec.endpoints
        self._tls = _tls_context(spec.options) if spec.tls else None
        self._timeout_s = timeout_s
        self._connection: http.client.HTTPConnection | None = None

    def get(self, key: str) -> bytes | None:
        pairs = self._call("range", {"key": key.encode()}).kvs
        return pairs[0].value if pairs else None

    def scan(self, prefix: str) -> dict[str, bytes]:
        start = prefix.encode()
        # UTF-8 never contains the byte 0xff, so this range covers every key with the prefix.
        pairs = self._call("range", {"key": start, "range_end": start + b"\xff"}).kvs
        return {pair.key.decode(errors="replace"): pair.value for pair in pairs}

    def put(self, key: str, value: bytes) -> None:
        self._call("put", {"key": key.encode(), "value": value})

    def swap(self, key: str, expected: bytes | None, value: bytes) -> bool:
        test = {"target": "VERSION", "version": 0} if expected is None else {"target": "VALUE", "value": expected}
        transaction = {
            "compare": [{"key": key.encode(), "result": "EQUAL", **test}],
            "success": [{"request_put": {"key": key.encode(), "value": value}}],
        }
        return self._call("txn", transaction).succeeded

    def delete(self, key: str) -> None:
        self._call("deleterange", {"key": key.encode()})

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _call(self, method: str, request: object) -> _Reply:
        endpoint = self._endpoints[0]
        if self._connection is None:
            self._connection = (
                http.client.HTTPConnection(*endpoint, timeout=self._timeout_s)
                if self._tls is None
                else http.client.HTTPSConnection(*endpoint, timeout=self._timeout_s, context=self._tls)
            )
        try:
            self._connection.request("POST", f"/v3/kv/{method}", msgspec.json.encode(request), _HEADERS)
            response = self._connection.getresponse()
            reply = msgspec.json.decode(response.read(_MAX_REPLY_BYTES), type=_Reply)
        except msgspec.DecodeError:
            problem = f"the answer (HTTP {response.status}) is not from etcd's v3 gateway"
        except (OSError, http.client.HTTPException) as error:
            problem = describe(error)
        else:
            if response.status == 200 and reply.header is not None:
                return reply
            problem = reply.message or f"the answer (HTTP {response.status}) is not from etcd's v3 gateway"
        self.close()
        self._endpoints = [*self._endpoints[1:], endpoint]
        raise StoreError(f"{endpoint}: {problem}" if len(self._endpoints) > 1 else problem)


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
