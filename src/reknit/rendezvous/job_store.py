"""How one `--rdzv-id` is laid out in a store.

    head                  small; polled by every node; the only key that is changed by compare-and-set
    JOB/blobs/TOKEN       records and group entries; written once, and valid only while the head names them
    JOB/views/NODE        written by that node alone, and read by the coordinator alone

A blob is stored before the head that names it, so one compare-and-set publishes a record whatever its size,
and a node downloads each record at most once.
"""

import hmac
import zlib
from typing import TypeVar

import msgspec
from msgspec import Struct

from reknit.core.record import NODE_PROTOCOL, JobResult, NodeView
from reknit.errors import ReknitError
from reknit.rendezvous.stores.base import Store

T = TypeVar("T")
MAX_STORED_BYTES = 1_000_000
"""Below etcd's default limit for one request."""
MAX_JSON_BYTES = 256_000_000
_COMPRESS_FROM_BYTES = 400
"""A view is written with every heartbeat, and etcd keeps each until it compacts."""
_UNSIGNED = b"-"


class Unreadable(ReknitError):
    """A stored value is not one that this job wrote. The message completes "the job there ..."."""


class TooLarge(ReknitError):
    """A value is beyond what the store may be asked to hold."""


class Envelope:
    """Wraps every stored value: it adds a signature, compresses what is large, and enforces a size limit.

    A value is `SIGNATURE FORM PAYLOAD`. The signature is `-` in a job with no secret, and the form is `j` for JSON
    or `z` for JSON under zlib. Nodes of every protocol version must be able to read it, so this never changes.
    """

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
        elif not hmac.compare_digest(signature, self._sign(key, body)):
            raise Unreadable("is signed with another REKNIT_SECRET than this node's")
        return peek(value, kind)

    def _sign(self, key: str, body: bytes) -> bytes:
        if self._secret is None:
            return _UNSIGNED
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


class CommonHead(Struct, frozen=True, kw_only=True):
    """The part of the head that is the same in every protocol version."""

    protocol: int = NODE_PROTOCOL
    timeout_s: float = 0.0
    """If the head does not change for this long, its coordinator is taken to be dead."""
    ended: bool = False


class Head(CommonHead, frozen=True, kw_only=True):
    job: str
    coordinator: str
    beat: int = 0
    """Rises with every write, so no head is ever stored twice. It is the coordinator's heartbeat."""
    record: str
    entries: str | None = None
    previous: tuple[str, JobResult] | None = None
    """The job that this one replaced and how it ended, for any of its nodes that have not seen its result yet."""


def common_head(head: bytes) -> CommonHead:
    """Decode the common part of a head, even if this node cannot verify or fully understand it."""
    try:
        return peek(head, CommonHead)
    except Unreadable:
        return CommonHead()


class JobStore:
    """Typed, signed access to the keys of one id."""

    def __init__(self, store: Store, root: str, envelope: Envelope) -> None:
        self._store = store
        self._root = root
        self._envelope = envelope
        self._head_key = f"{root}/head"

    def read_head(self) -> bytes | None:
        return self._store.get(self._head_key)

    def open_head(self, stored: bytes) -> Head:
        if (protocol := common_head(stored).protocol) != NODE_PROTOCOL:
            raise Unreadable(f"speaks protocol version {protocol}, and this node's reknit speaks {NODE_PROTOCOL}")
        return self._envelope.unwrap(self._head_key, stored, Head)

    def swap_head(self, expected: bytes | None, head: Head) -> bytes | None:
        """Return the head as stored, or None if another node wrote first."""
        stored = self._envelope.wrap(self._head_key, msgspec.json.encode(head))
        return stored if self._store.swap(self._head_key, expected, stored) else None

    def job_prefix(self, job: str) -> str:
        return f"{self._root}/{job}/"

    def blob_key(self, job: str, token: str) -> str:
        return f"{self.job_prefix(job)}blobs/{token}"

    def view_key(self, job: str, node: str) -> str:
        return f"{self.job_prefix(job)}views/{node}"

    def read(self, key: str, kind: type[T]) -> T | None:
        stored = self._store.get(key)
        return None if stored is None else self._envelope.unwrap(key, stored, kind)

    def write(self, key: str, json: bytes) -> None:
        self._store.put(key, self._envelope.wrap(key, json))

    def delete(self, key: str) -> None:
        self._store.delete(key)

    def read_views(self, job: str) -> dict[str, bytes]:
        prefix = self.view_key(job, "")
        return {key.removeprefix(prefix): stored for key, stored in self._store.scan(prefix).items()}

    def open_view(self, job: str, node: str, stored: bytes) -> NodeView:
        view = self._envelope.unwrap(self.view_key(job, node), stored, NodeView)
        if view.id != node:
            raise Unreadable(f"holds the view of {view.id} under the key of {node}")
        return view

    def keys(self, prefix: str | None = None) -> set[str]:
        """The blobs and views under `prefix`, or by default those of every job with this id."""
        return self._store.scan(prefix or f"{self._root}/").keys() - {self._head_key}
