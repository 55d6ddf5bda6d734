"""The session of a job of several machines: a thread talks to the store, so that the supervisor never waits for it."""

import contextlib
import math
import os
import threading
import time
from dataclasses import dataclass

from msgspec.structs import replace

from reknit.core.coordinator.offline import StoreOutage
from reknit.core.events import Event, Kind, Outcome
from reknit.core.record import EXIT_USAGE, JobResult, NodeView, Settings, StoreProblem, Update
from reknit.errors import ReknitError, UsageError
from reknit.rendezvous import network
from reknit.rendezvous.config import SECRET_VARIABLE, StoreSpec
from reknit.rendezvous.job_store import Envelope, JobStore
from reknit.rendezvous.network import Prober
from reknit.rendezvous.node import NodeClient, fingerprint, snapshot
from reknit.rendezvous.stores.base import Store, describe
from reknit.rendezvous.stores.tcp import TcpStore

_RETRY_S = 0.05
_HOST_NOTICE_S = 1.0
"""The delay before a host explains why it stays. If all nodes are stopped at once, it has exited by then."""


@dataclass(frozen=True)
class _PollResult:
    """What the thread found when it last polled the store."""

    update: Update
    problem: StoreProblem | None = None
    needed_as_host: bool = False


class RemoteSession:
    def __init__(self, spec: StoreSpec, settings: Settings) -> None:
        self._spec = spec
        self._name = f"{'etcd' if spec.backend == 'etcd' else 'the store'} at {spec.endpoint}"
        # A node must be able to lose two calls to dead etcd members, and still beat in time.
        longest_s = settings.heartbeat_timeout_s / 4
        self._call_timeout_s = min(spec.read_timeout_s or longest_s, longest_s if spec.backend == "etcd" else math.inf)
        self._store = _open_store(spec, self._call_timeout_s)
        envelope = Envelope(os.fsencode(os.environ.get(SECRET_VARIABLE, "")) or None)
        self._client = NodeClient(JobStore(self._store, spec.root, envelope), settings, is_id_new=spec.is_id_new)

        self.address = "127.0.0.1"
        """The numeric address at which peers reach this machine. It is final once a record has arrived."""
        self._prober: Prober | None = None
        with contextlib.suppress(OSError):  # The store's name may not resolve yet. The thread keeps trying.
            self._find_address()

        self.wake_fd, self._wake_writer = os.pipe()  # It is readable when there is a new update.
        os.set_blocking(self.wake_fd, False)
        os.set_blocking(self._wake_writer, False)
        self._thread = threading.Thread(target=self._run, name="reknit-store", daemon=True)
        self._view_changed = threading.Event()
        self._lock = threading.Lock()
        """Guards `_latest` and `_events`."""
        self._latest = _PollResult(Update())
        self._events: list[Event] = []
        self._crash: Exception | None = None
        self._offer: tuple[NodeView, float] | None = None
        self._stopped = False

        self._fingerprint = b""
        self._outage: StoreOutage | None = None
        self._hosting_since: float | None = None
        self._warned: set[str] = set()

    def exchange(self, view: NodeView, now: float) -> Update:
        """Offer this node's view and return the latest update, without blocking. Call it at least every 50 ms."""
        with contextlib.suppress(BlockingIOError):
            os.read(self.wake_fd, 1 << 16)
        if self._crash is not None:
            raise self._crash
        with self._lock:
            polled, events, self._events = self._latest, self._events, []
        if (prober := self._prober) is not None:
            prober.poll(polled.update.record, view.id, now)
            view.address, view.probe_port = self.address, prober.port
            view.probed, view.unreachable = prober.answer
        self._offer_view(view)
        update = self._update_from(polled, view, now)
        return replace(update, events=events + update.events)

    def close(self, view: NodeView) -> None:
        """Notify the other nodes that this one is gone, within a deadline."""
        if self._thread.is_alive():
            view.gone = True
            self._offer_view(view)
            self._thread.join(self._client.settings.heartbeat_timeout_s + 2 * self._call_timeout_s)
        self._stopped = True
        if self._prober is not None:
            self._prober.close()
        if not self._thread.is_alive():
            self._store.close()
            os.close(self.wake_fd)
            os.close(self._wake_writer)

    def _offer_view(self, view: NodeView) -> None:
        first = self._offer is None
        self._offer = (snapshot(view), time.monotonic())
        if first:
            self._thread.start()
        if (content := fingerprint(view)) != self._fingerprint:
            self._fingerprint = content
            self._view_changed.set()

    def _update_from(self, polled: _PollResult, view: NodeView, now: float) -> Update:
        """Return the update for the supervisor. While the store is unreachable, `StoreOutage` decides it."""
        update, outage = polled.update, self._outage
        shutting_down = outage is not None and outage.is_final
        is_out = update.result is not None or (polled.needed_as_host and view.leaving)
        if shutting_down or (polled.problem is not None and not is_out):
            outage = self._outage = outage or StoreOutage(self._name, self._client.settings, now)
            update = outage.step(update, polled.problem, view, now)
            self._stopped |= outage.is_final
            return update

        self._outage, once = None, []
        stay = polled.needed_as_host and (view.leaving or update.result is not None)
        if stay and update.result is not None:
            self._hosting_since = now if self._hosting_since is None else self._hosting_since
            if now - self._hosting_since > _HOST_NOTICE_S:
                once.append(
                    "this node is out of the job but hosts its store, so it stays until the job ends or another "
                    "signal comes. Without the store, the others train on but cannot regroup"
                )
        if update.record is not None and network.is_loopback(self.address):
            peers = (node.address for node in update.record.nodes.values() if node.address != self.address)
            if not all(map(network.is_loopback, peers)):
                once.append(f"other machines cannot reach this one at {self.address}: set --local-addr")
        warnings = [f"{self._name} answers"] if outage is not None and outage.has_warned else []
        warnings += [warning for warning in once if warning not in self._warned]
        self._warned.update(once)
        return replace(update, stay=stay, events=[Event(kind=Kind.WARNING, message=warning) for warning in warnings])

    def _find_address(self) -> None:
        if (chosen := self._spec.local_host) is None:
            address = network.own_address(self._spec.endpoints)
            prober = Prober(address)
        else:
            try:
                address = network.resolve(chosen)[0]
                prober = Prober(address)
            except OSError as error:
                raise UsageError(f"--local-addr {chosen} is not an address of this machine ({error})") from error
            if address in ("0.0.0.0", "::"):
                prober.close()
                raise UsageError(f"--local-addr {chosen} names no one address, so peers could not find this machine")
        self.address, self._prober = address, prober

    # The rest runs in the thread.

    def _run(self) -> None:
        try:
            while not self._stopped and self._poll():
                self._view_changed.wait(self._client.pause_s(time.monotonic()))
                self._view_changed.clear()
        except UsageError as error:
            self._set_latest(_PollResult(Update(result=JobResult(Outcome.FAILED, EXIT_USAGE, str(error)))))
        except Exception as error:
            self._crash = error

    def _poll(self) -> bool:
        """Poll the store once, and return whether to poll again."""
        assert self._offer is not None
        (offered, offered_at), client, now = self._offer, self._client, time.monotonic()
        if now - offered_at > client.settings.heartbeat_timeout_s:
            return True  # The supervisor is stuck. Send no heartbeat, so that the other nodes notice.
        if self._prober is None:
            try:
                self._find_address()
            except OSError as error:
                self._set_latest(_PollResult(Update(), StoreProblem(describe(error))))
                time.sleep(_RETRY_S)
        if not offered.probe_port:
            return not offered.gone

        client.step(snapshot(offered), now)
        hosting = False
        if isinstance(self._store, TcpStore):
            self._store.may_host &= not client.launched
            hosting = self._store.hosting
        needed = hosting and client.job_is_active(now)
        self._set_latest(_PollResult(client.take_update(), client.problem, needed))
        if not offered.gone:
            return True
        if client.problem is not None:
            # Retry briefly in case only one etcd member is dead, but do not wait for an outage to end.
            return self._outage is None and now - offered_at < self._call_timeout_s
        if hosting and not needed:
            self._wait_for_other_nodes(offered.id, offered_at + client.settings.heartbeat_timeout_s)
        return False

    def _wait_for_other_nodes(self, own: str, deadline: float) -> None:
        while time.monotonic() < deadline:
            with contextlib.suppress(ReknitError):
                if self._client.others_are_gone(own):
                    return
            time.sleep(_RETRY_S)

    def _set_latest(self, polled: _PollResult) -> None:
        update, before = polled.update, self._latest.update
        with self._lock:
            self._events += update.events
            self._latest = polled
        if update.record is not before.record or update.entries is not before.entries or update.result != before.result:
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake_writer, b"!")


def _open_store(spec: StoreSpec, timeout_s: float) -> Store:
    if spec.backend != "etcd":
        return TcpStore(spec.endpoints[0], timeout_s, is_host=spec.is_host)
    from reknit.rendezvous.stores.etcd import EtcdStore  # http.client and ssl cost the other back ends memory.

    return EtcdStore(spec, timeout_s)
