"""One node's side of the rendezvous: find the job, publish a view, follow the record, and coordinate when needed.

There is no clock or thread here, so a simulation can drive it as a live job does.
"""

import copy
import secrets
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec.structs import asdict, replace

from reknit.core.events import Event, Kind, Outcome
from reknit.core.messages import Position, StoreEntries
from reknit.core.record import EXIT_FAILED, EXIT_USAGE, JobResult, NodeView, Record, Settings, StoreProblem, Update
from reknit.rendezvous.job_store import Head, JobStore, TooLarge, Unreadable, common_head
from reknit.rendezvous.publisher import RecordPublisher, State, beat_interval_s
from reknit.rendezvous.stores.base import StoreError

_FAST_POLL_S = 0.005
_SLOW_POLL_S = 0.05
_FAST_FOR_S = 1.0
"""How long to poll quickly after a change, since more follow while nodes gather or a group forms."""
_NODES_AT_FULL_RATE = 32
"""Beyond this many nodes, each polls less often, so that the store's load stays level."""
_TAKE_OVER_STAGGER_S = 0.1
_NO_POSITION = Position()
_RANDOM_TOKEN = partial(secrets.token_hex, 8)


def snapshot(view: NodeView) -> NodeView:
    """A copy that shares nothing with the view, which its supervisor goes on changing."""
    return msgspec.msgpack.decode(msgspec.msgpack.encode(view), type=NodeView)


def fingerprint(view: NodeView) -> bytes:
    """The part of a view whose change is published at once. Positions change at every step, so they wait for a beat."""
    workers = {key: replace(worker, position=_NO_POSITION) for key, worker in view.workers.items()}
    return msgspec.msgpack.encode(replace(view, beat=0, workers=workers))


class NodeClient:
    def __init__(
        self,
        job_store: JobStore,
        settings: Settings,
        new_token: Callable[[], str] = _RANDOM_TOKEN,
        *,
        is_id_new: bool = False,
    ) -> None:
        """`new_token` returns hexadecimal text that no node has used before."""
        self.result: JobResult | None = None
        """Set once this node must end."""
        self.problem: StoreProblem | None = None
        """Set while the last step did not reach the job's record."""
        self.launched = False
        """This node has seen its job start workers. Until then, it may switch to another job with the same id."""

        self._job_store = job_store
        self._own_settings = settings
        self._new_token = new_token
        self._is_id_new = is_id_new
        self._events: list[Event] = []
        self._state: State | None = None
        self._publisher: RecordPublisher | None = None
        self._news_from = 0
        self._admitted = False
        self._over = False
        self._replaced = False

        self._seen: bytes | None = None
        self._has_read_head = False
        self._unchanged_since = 0.0
        """Since when the head has been `_seen`, with the store answering throughout."""
        self._stepped_at = float("-inf")
        self._active_at = float("-inf")

        self._beat = 0
        self._beat_due = float("-inf")
        self._published: tuple[str, bytes] | None = None

    @property
    def settings(self) -> Settings:
        return self._own_settings if self._state is None else self._state.record.settings

    def take_update(self) -> Update:
        events, self._events = self._events, []
        record, entries = (self._state.record, self._state.entries) if self._state else (None, None)
        return Update(record, entries, self.result, events, self._news_from)

    def pause_s(self, now: float) -> float:
        """How long the next step can wait, if this node's view does not change."""
        pause_s = _FAST_POLL_S if now - self._active_at < _FAST_FOR_S and self.problem is None else _SLOW_POLL_S
        nodes = len(self._state.record.nodes) if self._state else 0
        return min(pause_s * max(1.0, nodes / _NODES_AT_FULL_RATE), beat_interval_s(self.settings))

    def step(self, view: NodeView, now: float) -> None:
        """Make one pass over the store. This object keeps `view`, so the caller must not change it afterwards."""
        if self._replaced:
            return
        if self.problem is not None or now - self._stepped_at > self.settings.heartbeat_timeout_s / 2:
            # This node could not read the store for a while, so it restarts its timeouts for the other nodes.
            self._publisher = None
            self._unchanged_since = now
        self._stepped_at = now
        try:
            self._step(view, now)
            self.problem = None
        except (StoreError, Unreadable) as error:
            reason = str(error) if isinstance(error, StoreError) else f"the job there {error}"
            contested = (self.problem is not None and self.problem.contested) or self._has_nodes_outside_group()
            self.problem = StoreProblem(reason, contested, self._replaced)
        except TooLarge as error:
            self._publisher = None
            self.result = JobResult(Outcome.FAILED, EXIT_FAILED, str(error))

    def job_is_active(self, now: float) -> bool:
        """Whether the job still has working nodes, even if this node has ended its own part."""
        state = self._state
        if state is None or self._over or not state.record.nodes:
            return False
        return now - self._unchanged_since < self._dead_after_s(state.head.timeout_s)

    def others_are_gone(self, own: str) -> bool:
        """Whether every other node that has published a view has marked itself as gone."""
        if self._state is None:
            return True
        job = self._state.head.job
        views = self._job_store.read_views(job)
        return all(node == own or self._job_store.open_view(job, node, stored).gone for node, stored in views.items())

    def _has_nodes_outside_group(self) -> bool:
        if self._state is None:
            return False
        record = self._state.record
        inside = {record.workers[worker].node for worker in record.directive.group if worker in record.workers}
        return bool((record.nodes.keys() | (self._publisher.nodes if self._publisher else ())) - inside)

    def _step(self, view: NodeView, now: float) -> None:
        if not self._over:
            self._read_head(view, now)
        if self._state is not None and not self._over:
            self._publish(self._state.head.job, view, now)
            self._coordinate(self._state, view, now)
        if self._state is not None and self._over:
            view.gone = True  # The node that hosts the store waits for this.
            self._publish(self._state.head.job, view, now)
        if self.result is None and view.leaving and (self._state is None or view.id not in self._state.record.nodes):
            self.result = JobResult(Outcome.STOPPED, 0, "this node has left the job")

    def _read_head(self, view: NodeView, now: float) -> None:
        stored = self._job_store.read_head()
        changed = self._has_read_head and stored != self._seen
        if changed or not self._has_read_head:
            self._unchanged_since = now
        self._seen, self._has_read_head = stored, True
        if self._state is not None:
            self._follow(stored, view, now)
        if self._state is None and self.result is None:
            self._join_or_create(stored, changed, view, now)

    def _join_or_create(self, stored: bytes | None, changed: bool, view: NodeView, now: float) -> None:
        """Join the job with this id once its head changes. Start a new job if the old one has ended or seems dead."""
        head = None
        if stored is not None:
            common = common_head(stored)
            try:
                head = self._job_store.open_head(stored)
            except Unreadable as error:
                if changed and not common.ended:
                    self.result = JobResult(Outcome.FAILED, EXIT_USAGE, f"this node cannot join: the job {error}")
                    return
            if head is not None and (changed or head.coordinator == view.id or (self._is_id_new and common.ended)):
                self._adopt(self._load(stored, head), view, now)
                return
            if not common.ended and now - self._unchanged_since < self._dead_after_s(common.timeout_s):
                if head is not None:
                    self._publish(head.job, view, now)
                return
        if not (view.leaving or view.gone):
            self._create_job(stored, head, view, now)

    def _dead_after_s(self, timeout_s: float) -> float:
        """How long a head must stay unchanged to show that no node is left to take over."""
        return 2 * (timeout_s or self._own_settings.heartbeat_timeout_s)

    def _create_job(self, stored: bytes | None, old: Head | None, view: NodeView, now: float) -> None:
        previous = None
        garbage = self._job_store.keys()
        if old is not None:
            # The old job's nodes may still be exiting, so their keys are only deleted when this job is replaced too.
            garbage = {key for key in garbage if not key.startswith(self._job_store.job_prefix(old.job))}
            ended = self._job_store.read(self._job_store.blob_key(old.job, old.record), Record) if old.ended else None
            if ended is not None and ended.result is not None:
                previous = (old.job, replace(ended.result, detail=None))
        record = Record(job=self._new_token(), settings=self._own_settings)
        timeout_s = record.settings.heartbeat_timeout_s
        head = Head(timeout_s=timeout_s, job=record.job, coordinator=view.id, record="", previous=previous)
        self._publish(record.job, view, now)
        publisher = RecordPublisher(self._job_store, State(stored, head, record), view.id, self._new_token, garbage)
        if (state := publisher.step(view, now)) is None:
            self._job_store.delete(self._job_store.view_key(record.job, view.id))
            return
        if stored is not None:
            why = f"is over ({previous[1].reason.rstrip('.')})" if previous else "shows no sign of life"
            self._warn(f"starting a new job: the earlier one under this id {why}")
        self._publisher = publisher
        self._adopt(state, view, now)

    def _follow(self, stored: bytes | None, view: NodeView, now: float) -> None:
        assert self._state is not None
        if stored == self._state.stored:
            if not self._admitted and now - self._unchanged_since > self._dead_after_s(self._state.head.timeout_s):
                self._state = None
            return
        self._publisher = None
        head = None if stored is None else self._job_store.open_head(stored)
        if stored is not None and head is not None and head.job == self._state.head.job:
            self._adopt(self._load(stored, head), view, now)
        elif head is not None and head.previous is not None and head.previous[0] == self._state.head.job:
            self._finish(head.previous[1])
        elif not self.launched:
            self._state, self._admitted = None, False
        elif head is None:
            raise StoreError("it has lost this job's record")
        else:
            self._replaced = True
            raise StoreError("another job has taken over this id")

    def _load(self, stored: bytes, head: Head) -> State | None:
        """Fetch the blobs that `head` names. Return None if they are gone because a newer head has replaced it."""
        known = self._state
        record, entries = (None, None) if known is None else (known.record, known.entries)
        if known is None or known.head.record != head.record:
            record = self._job_store.read(self._job_store.blob_key(head.job, head.record), Record)
        if head.entries is None:
            entries = None
        elif known is None or known.head.entries != head.entries:
            entries = self._job_store.read(self._job_store.blob_key(head.job, head.entries), StoreEntries)
        if record is not None and (entries is not None or head.entries is None):
            return State(stored, head, record, entries)
        if self._job_store.read_head() == stored:
            raise StoreError("it has lost part of this job's record")
        return None

    def _adopt(self, state: State | None, view: NodeView, now: float) -> None:
        if state is None:
            return
        known, self._state = self._state, state
        self._seen, self._has_read_head = state.stored, True
        record = state.record
        if known is not None and record is known.record and state.entries is known.entries:
            return
        self._active_at = now
        logged = 0 if known is None else known.record.seq
        if known is None:
            arrivals = (
                each.seq for each in record.decisions if each.kind is Kind.NODE_JOINED and each.node == view.name
            )
            self._news_from = max(filter(None, arrivals), default=0) if view.id in record.nodes else record.seq + 1
        self._events += [copy.copy(event) for event in record.decisions if (event.seq or 0) > logged]
        if view.id in record.nodes and not self._admitted:
            self._admitted = True
            self._compare_settings(record.settings)
        self.launched |= self._admitted and record.launched
        if view.id in record.refused:
            self.result = record.refused[view.id]
        if record.result is not None:
            self._finish(record.result)

    def _compare_settings(self, settings: Settings) -> None:
        own, theirs = asdict(self._own_settings), asdict(settings)
        if differences := [f"{name} is {theirs[name]}, not {own[name]}" for name in own if own[name] != theirs[name]]:
            self._warn(f"the flags of the job's first node hold, so {', and '.join(differences)}")

    def _finish(self, result: JobResult) -> None:
        self._over = True
        late = f"the job ended before this node could join it: {result.reason}"
        self.result = self.result or (result if self._admitted else replace(result, reason=late))

    def _publish(self, job: str, view: NodeView, now: float) -> None:
        """Write the view if it has changed, or if a heartbeat is due."""
        content = (job, fingerprint(view))
        view.beat = self._beat
        if content == self._published and now < self._beat_due:
            return
        if content != self._published:
            self._active_at = now
        view.beat = self._beat = self._beat + 1
        self._published = None
        self._job_store.write(self._job_store.view_key(job, view.id), msgspec.json.encode(view))
        self._published = content
        # A new node is admitted only once its view has been seen to change, so it beats faster until then.
        is_joining = not (view.leaving or view.gone or (self._state and view.id in self._state.record.nodes))
        self._beat_due = now + beat_interval_s(self.settings) / (10 if is_joining else 1)

    def _coordinate(self, state: State, view: NodeView, now: float) -> None:
        if state.stored != self._seen or view.id in state.record.refused:
            return
        if state.head.coordinator != view.id and (view.gone or not self._should_take_over(state, view.id, now)):
            return
        if self._publisher is None:
            garbage = self._job_store.keys(self._job_store.blob_key(state.head.job, ""))
            self._publisher = RecordPublisher(self._job_store, state, view.id, self._new_token, garbage)
        after = self._publisher.step(view, now)
        if after is None or after.head.coordinator != view.id:
            self._publisher = None
        if after is not state:
            self._unchanged_since = now
        self._adopt(after, view, now)

    def _should_take_over(self, state: State, own: str, now: float) -> bool:
        """Whether this node should replace a silent coordinator now. Each waits a different time, so that few race."""
        timeout_s = state.head.timeout_s
        overdue_s = now - self._unchanged_since - timeout_s
        if overdue_s < 0 or not self._admitted:
            return False
        successors = [node for node in state.record.nodes if node != state.head.coordinator]
        place = successors.index(own) if own in successors else len(successors)
        return overdue_s >= min(place * _TAKE_OVER_STAGGER_S, timeout_s / 2)

    def _warn(self, message: str) -> None:
        self._events.append(Event(kind=Kind.WARNING, message=message))
