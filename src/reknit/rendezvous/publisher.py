"""The coordinator's role: read every view, decide, and publish the next record by compare-and-set."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from reknit.core.coordinator.rules import Coordinator
from reknit.core.messages import StoreEntries
from reknit.core.record import NodeView, Record, Settings
from reknit.rendezvous.job_store import Head, JobStore, Unreadable


@dataclass(frozen=True)
class State:
    """One head and what it names. Nothing in it is ever changed."""

    stored: bytes | None
    """The head's bytes, which the next write must expect. For a job not yet stored, those that it replaces."""
    head: Head
    record: Record
    entries: StoreEntries | None = None


@dataclass
class _SeenView:
    stored: bytes
    view: NodeView | None
    """None if it is unreadable."""
    changed_at: float


def beat_interval_s(settings: Settings) -> float:
    """Positions travel with the beats, so beats must be frequent against the step timeout too."""
    return min(1.0, settings.heartbeat_timeout_s / 5, settings.step_timeout_s / 5)


class RecordPublisher:
    """One term as coordinator. After a lost race or a failed call it is discarded, with anything it had not stored.

    A new publisher restarts its timers, so that no node is blamed for the time in which the store was unreachable.
    """

    def __init__(
        self, job_store: JobStore, state: State, node: str, new_token: Callable[[], str], garbage: set[str]
    ) -> None:
        """`garbage` holds keys that were in the store before the next write, and are useless once it succeeds."""
        self._job_store = job_store
        self._state = state
        self._node = node
        self._new_token = new_token
        self._garbage = garbage
        self._record_json = msgspec.json.encode(state.record)
        self._coordinator = Coordinator(msgspec.json.decode(self._record_json, type=Record))
        self._seen: dict[str, _SeenView] = {}
        self._beat_due = float("-inf")

    @property
    def nodes(self) -> set[str]:
        """The job's nodes, including any that were admitted by a write whose answer was lost."""
        return set(self._coordinator.record.nodes)

    def step(self, own: NodeView, now: float) -> State | None:
        """Return what is in the store now, or None if another node wrote first."""
        self._read_views(now)
        self._coordinator.observe(own, now)
        record = self._coordinator.record
        predecessor, record.coordinator = record.coordinator, self._node
        if predecessor != self._node and predecessor in record.nodes:
            self._coordinator.evict_unheard(predecessor)
        self._coordinator.decide(now)
        record.coordinator = self._successor(own) or self._node
        if not self._write(record, self._coordinator.entries(), now):
            return None
        self._collect_garbage(now)
        return self._state

    def _read_views(self, now: float) -> None:
        record = self._coordinator.record
        for node, stored in self._job_store.read_views(record.job).items():
            earlier = self._seen.get(node)
            if node == self._node or (earlier is not None and earlier.stored == stored):
                continue
            view = None
            with contextlib.suppress(Unreadable):
                view = self._job_store.open_view(record.job, node, stored)
            if earlier is not None and earlier.view is not None and (view is None or view.beat <= earlier.view.beat):
                continue  # A write that timed out can land after its successor.
            self._seen[node] = _SeenView(stored, view, now)
            # The view of an unknown node may be left over from a dead one, so it only counts once it has changed.
            if view is not None and (earlier is not None or node in record.nodes):
                self._coordinator.observe(view, now)

    def _successor(self, own: NodeView) -> str | None:
        """The node that takes over as coordinator, if this one is leaving."""
        record = self._coordinator.record
        staying = own.id in record.nodes and not own.gone
        if (staying and not own.leaving) or record.result is not None:
            return None
        candidates = [
            (not seen.view.leaving, seen.changed_at, node)
            for node, seen in self._seen.items()
            if node in record.nodes and seen.view and not seen.view.gone and not (staying and seen.view.leaving)
        ]
        return max(candidates)[2] if candidates else None

    def _write(self, record: Record, entries: StoreEntries | None, now: float) -> bool:
        state = self._state
        changed = msgspec.json.encode(record) != self._record_json
        if not changed and entries == state.entries and now < self._beat_due:
            return True

        head = replace(state.head, coordinator=record.coordinator, beat=state.head.beat + 1, ended=bool(record.result))
        published = state.record
        if changed:
            record.writer = self._new_token()
            self._record_json = msgspec.json.encode(record)
            published = msgspec.json.decode(self._record_json, type=Record)
            head = replace(head, record=self._store_blob(record.writer, self._record_json))
        if entries != state.entries:
            token = None if entries is None else self._store_blob(self._new_token(), msgspec.json.encode(entries))
            head = replace(head, entries=token)
        stored = self._job_store.swap_head(state.stored, head)
        if stored is None:
            for key in self._blobs(head) - self._blobs(state.head):
                self._job_store.delete(key)
            return False

        self._state = State(stored, head, published, entries)
        self._garbage = (self._garbage | self._blobs(state.head)) - self._blobs(head)
        self._beat_due = now + beat_interval_s(record.settings)
        return True

    def _store_blob(self, token: str, json: bytes) -> str:
        self._job_store.write(self._job_store.blob_key(self._state.head.job, token), json)
        return token

    def _blobs(self, head: Head) -> set[str]:
        return {self._job_store.blob_key(head.job, token) for token in (head.record, head.entries) if token}

    def _collect_garbage(self, now: float) -> None:
        """Delete at most one key in each pass, so that cleaning up never delays a recovery or a heartbeat."""
        record = self._state.record
        for node, seen in self._seen.items():
            if node not in record.nodes and now - seen.changed_at > record.settings.heartbeat_timeout_s:
                self._job_store.delete(self._job_store.view_key(record.job, node))
                del self._seen[node]
                return
        if self._garbage:
            key = min(self._garbage)
            self._job_store.delete(key)
            self._garbage.remove(key)
