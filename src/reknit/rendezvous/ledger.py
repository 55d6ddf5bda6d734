"""How one `--rdzv-id` is laid out in a store.

    head                  small; polled by every node; the only key that is changed by compare-and-set
    JOB/blobs/TOKEN       records and group entries; written once, and in force only while the head names them
    JOB/views/NODE        written by that node alone, and read by the coordinator alone

A blob is stored before the head that names it, so one compare-and-set publishes a record whatever its size,
and a node downloads each record at most once.
"""

from typing import TypeVar

import msgspec
from msgspec import Struct

from reknit.core.record import NODE_PROTOCOL, NodeView, Verdict
from reknit.rendezvous.seal import Seal, Unreadable, peek
from reknit.rendezvous.store import Store

T = TypeVar("T")


class Notice(Struct, frozen=True, kw_only=True):
    """The part of the head that is the same in every protocol version."""

    protocol: int = NODE_PROTOCOL
    timeout_s: float = 0.0
    """A head that stays the same for this long has lost its coordinator."""
    ended: bool = False


class Head(Notice, frozen=True, kw_only=True):
    job: str
    coordinator: str
    pulse: int = 0
    """Rises with every write, so no head is ever stored twice. It is the coordinator's heartbeat."""
    record: str
    entries: str | None = None
    previous: tuple[str, Verdict] | None = None
    """The job that this one replaced and how it ended, for any of its nodes that had yet to hear."""


def notice_in(head: bytes) -> Notice:
    """What can be told about a job from a head that this node may not be able to verify."""
    try:
        return peek(head, Notice)
    except Unreadable:
        return Notice()


class Ledger:
    """Typed, signed access to the keys of one id."""

    def __init__(self, store: Store, root: str, seal: Seal) -> None:
        self._store = store
        self._root = root
        self._seal = seal
        self._head_key = f"{root}/head"

    def read_head(self) -> bytes | None:
        return self._store.get(self._head_key)

    def open_head(self, stored: bytes) -> Head:
        if (protocol := notice_in(stored).protocol) != NODE_PROTOCOL:
            raise Unreadable(f"speaks protocol version {protocol}, and this node's reknit speaks {NODE_PROTOCOL}")
        return self._seal.unwrap(self._head_key, stored, Head)

    def swap_head(self, expected: bytes | None, head: Head) -> bytes | None:
        """Return the head as stored, or None if another node wrote first."""
        stored = self._seal.wrap(self._head_key, msgspec.json.encode(head))
        return stored if self._store.swap(self._head_key, expected, stored) else None

    def job_prefix(self, job: str) -> str:
        return f"{self._root}/{job}/"

    def blob_key(self, job: str, token: str) -> str:
        return f"{self.job_prefix(job)}blobs/{token}"

    def view_key(self, job: str, node: str) -> str:
        return f"{self.job_prefix(job)}views/{node}"

    def read(self, key: str, kind: type[T]) -> T | None:
        stored = self._store.get(key)
        return None if stored is None else self._seal.unwrap(key, stored, kind)

    def write(self, key: str, json: bytes) -> None:
        self._store.put(key, self._seal.wrap(key, json))

    def delete(self, key: str) -> None:
        self._store.delete(key)

    def read_views(self, job: str) -> dict[str, bytes]:
        prefix = self.view_key(job, "")
        return {key.removeprefix(prefix): stored for key, stored in self._store.scan(prefix).items()}

    def open_view(self, job: str, node: str, stored: bytes) -> NodeView:
        view = self._seal.unwrap(self.view_key(job, node), stored, NodeView)
        if view.id != node:
            raise Unreadable(f"holds the view of {view.id} under the key of {node}")
        return view

    def blob_keys(self, job: str) -> list[str]:
        return list(self._store.scan(self.blob_key(job, "")))

    def all_keys(self) -> list[str]:
        """Every blob and view, of any job."""
        return [key for key in self._store.scan(f"{self._root}/") if key != self._head_key]
