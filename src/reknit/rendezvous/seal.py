"""The envelope around every stored value: a signature, a size limit, and compression for what is large.

A value is `SIGNATURE FORM PAYLOAD`. The signature is `-` in a job with no secret, and the form is `j` for JSON
or `z` for JSON under zlib. Nodes of every protocol version must be able to open it, so it never changes.
"""

import zlib
from typing import TypeVar

import msgspec

from reknit.errors import ReknitError

MAX_STORED_BYTES = 1_000_000
"""Below etcd's default limit for one request."""
MAX_JSON_BYTES = 256_000_000
_COMPRESS_FROM_BYTES = 16_000
_UNSIGNED = b"-"

T = TypeVar("T")


class Unreadable(ReknitError):
    """A stored value is not one that this job wrote. The message completes "the job there ..."."""


class TooLarge(ReknitError):
    """A value is beyond what the store may be asked to hold."""


class Seal:
    def __init__(self, secret: bytes | None = None) -> None:
        self._secret = secret

    def wrap(self, key: str, json: bytes) -> bytes:
        body = b"j " + json if len(json) < _COMPRESS_FROM_BYTES else b"z " + zlib.compress(json)
        value = self._sign(key, body) + b" " + body
        if len(value) > MAX_STORED_BYTES or len(json) > MAX_JSON_BYTES:
            raise TooLarge(f"{key} would take {len(value):,} bytes in the store, whose limit is {MAX_STORED_BYTES:,}")
        return value

    def unwrap(self, key: str, value: bytes, kind: type[T]) -> T:
        signature, _, body = value.partition(b" ")
        if self._secret is None:
            if signature != _UNSIGNED:
                raise Unreadable("is signed, and REKNIT_SECRET is not set on this node")
        elif signature == _UNSIGNED:
            raise Unreadable("is not signed, and REKNIT_SECRET is set on this node")
        else:
            import hmac

            if not hmac.compare_digest(signature, self._sign(key, body)):
                raise Unreadable("is signed with another REKNIT_SECRET than this node's")
        return peek(value, kind)

    def _sign(self, key: str, body: bytes) -> bytes:
        if self._secret is None:
            return _UNSIGNED
        import hmac  # Loads OpenSSL, which costs a supervisor several megabytes.

        return hmac.digest(self._secret, key.encode() + b"\0" + body, "sha256").hex().encode()


def peek(value: bytes, kind: type[T]) -> T:
    """Decode a value without checking who wrote it."""
    if len(value) > MAX_STORED_BYTES:
        raise Unreadable(f"holds a value of {len(value):,} bytes, and the limit is {MAX_STORED_BYTES:,}")
    form, _, payload = value.partition(b" ")[2].partition(b" ")
    try:
        if form == b"z":
            payload = zlib.decompressobj().decompress(payload, MAX_JSON_BYTES)
        return msgspec.json.decode(payload, type=kind)
    except (zlib.error, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Unreadable(f"holds a value that reknit did not write ({error})") from error
