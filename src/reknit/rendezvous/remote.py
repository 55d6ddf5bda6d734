"""The session of a job of several machines: a thread talks to the store, so that the supervisor never waits for it."""

import contextlib
import os
import threading
import time
import urllib.parse
from dataclasses import dataclass, replace

from reknit.core.coordinator.offline import Outage
from reknit.core.events import Event, Kind, Outcome
from reknit.core.record import EXIT_USAGE, News, NodeView, Settings, Trouble, Verdict
from reknit.errors import ReknitError, UsageError
from reknit.rendezvous import network
from reknit.rendezvous.config import StoreSpec
from reknit.rendezvous.job_store import Ledger, Seal
from reknit.rendezvous.network import Prober
from reknit.rendezvous.node import Participant, gist, snapshot
from reknit.rendezvous.stores.base import Store, describe
from reknit.rendezvous.stores.tcp import TcpStore

_RETRY_S = 0.05
_HOST_NOTICE_S = 1.0
"""When every node is stopped at once, the host is through before it has anything to explain."""


@dataclass(frozen=True)
class _Standing:
    """What the thread last found."""

    news: News
    trouble: Trouble | None = None
    needed_as_host: bool = False


class RemoteSession:
    def __init__(self, spec: StoreSpec, settings: Settings) -> None:
        self._spec = spec
        self._name = f"{'etcd' if spec.backend == 'etcd' else 'the store'} at {spec.endpoint}"
        # A node must be able to lose two calls to dead etcd members, and still beat in time.
        self._call_timeout_s = spec.read_timeout_s or settings.heartbeat_timeout_s / 4
        self._store = _open_store(spec, self._call_timeout_s)
        prefix = spec.conf.get("etcd_prefix", "/reknit").rstrip("/")
        root = f"{prefix}/{urllib.parse.quote(spec.run_id, safe='')}"
        seal = Seal(os.fsencode(os.environ.get("REKNIT_SECRET", "")) or None)
        self._participant = Participant(Ledger(self._store, root, seal), settings)

        self.address = "127.0.0.1"
        self._prober: Prober | None = None
        with contextlib.suppress(OSError):  # The store's name may not resolve yet. The thread keeps trying.
            self._find_address()

        self.wake_fd, self._wake_writer = os.pipe()
        os.set_blocking(self.wake_fd, False)
        os.set_blocking(self._wake_writer, False)
        self._thread = threading.Thread(target=self._run, name="reknit-store", daemon=True)
        self._nudge = threading.Event()
        self._lock = threading.Lock()
        """Guards `_standing` and `_events`."""
        self._standing = _Standing(News())
        self._events: list[Event] = []
        self._crash: Exception | None = None
        self._offer: tuple[NodeView, float] | None = None
        self._stopped = False

        self._gist = b""
        self._outage: Outage | None = None
        self._hosting_since: float | None = None
        self._warned: set[str] = set()

    def exchange(self, view: NodeView, now: float) -> News:
        with contextlib.suppress(BlockingIOError):
            os.read(self.wake_fd, 1 << 16)
        if self._crash is not None:
            raise self._crash
        with self._lock:
            standing, events, self._events = self._standing, self._events, []
        if (prober := self._prober) is not None:
            prober.attend(standing.news.record, view.id, now)
            view.address, view.probe_port = self.address, prober.port
            view.probed, view.unreachable = prober.answer
        self._hand_over(view)
        news = self._judge(standing, view, now)
        return replace(news, events=events + news.events)

    def close(self, view: NodeView) -> None:
        if self._thread.is_alive():
            view.gone = True
            self._hand_over(view)
            self._thread.join(self._participant.settings.heartbeat_timeout_s + 2 * self._call_timeout_s)
        self._stopped = True
        if self._prober is not None:
            self._prober.close()
        if not self._thread.is_alive():
            self._store.close()
            os.close(self.wake_fd)
            os.close(self._wake_writer)

    def _hand_over(self, view: NodeView) -> None:
        first = self._offer is None
        self._offer = (snapshot(view), time.monotonic())
        if first:
            self._thread.start()
        if (content := gist(view)) != self._gist:
            self._gist = content
            self._nudge.set()

    def _judge(self, standing: _Standing, view: NodeView, now: float) -> News:
        """What the supervisor is to act on, given how the store is faring."""
        news, outage = standing.news, self._outage
        retreating = outage is not None and outage.is_final
        out = news.verdict is not None or (standing.needed_as_host and view.leaving)
        if retreating or (standing.trouble is not None and not out):
            outage = self._outage = outage or Outage(self._name, self._participant.settings, now)
            news = outage.step(news, standing.trouble, view, now)
            self._stopped |= outage.is_final
            return news

        self._outage, warnings = None, []
        if outage is not None and outage.announced:
            warnings.append(f"{self._name} answers")
        stay = standing.needed_as_host and (view.leaving or news.verdict is not None)
        if stay and news.verdict is not None:
            self._hosting_since = now if self._hosting_since is None else self._hosting_since
            if now - self._hosting_since > _HOST_NOTICE_S:
                warnings += self._once(
                    "this node is out of the job but hosts its store, so it stays until the job ends or another "
                    "signal comes. Without the store, the others train on but cannot regroup"
                )
        if news.record is not None and network.is_loopback(self.address):
            peers = (node.address for node in news.record.nodes.values() if node.address != self.address)
            if not all(map(network.is_loopback, peers)):
                warnings += self._once(f"other machines cannot reach this one at {self.address}: set --local-addr")
        return replace(news, stay=stay, events=[Event(kind=Kind.WARNING, message=warning) for warning in warnings])

    def _once(self, warning: str) -> list[str]:
        fresh = warning not in self._warned
        self._warned.add(warning)
        return [warning] if fresh else []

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
            while not self._stopped and self._pass():
                self._nudge.wait(self._participant.pause_s(time.monotonic()))
                self._nudge.clear()
        except UsageError as error:
            self._post(_Standing(News(verdict=Verdict(Outcome.FAILED, EXIT_USAGE, str(error)))))
        except Exception as error:
            self._crash = error

    def _pass(self) -> bool:
        """Return whether another is needed."""
        assert self._offer is not None
        (offered, offered_at), participant, now = self._offer, self._participant, time.monotonic()
        if now - offered_at > participant.settings.heartbeat_timeout_s:
            return True  # The supervisor is stuck, and the others should notice.
        if self._prober is None:
            try:
                self._find_address()
            except OSError as error:
                self._post(_Standing(News(), Trouble(describe(error))))
                time.sleep(_RETRY_S)
        if not offered.probe_port:
            return not offered.gone

        participant.step(snapshot(offered), now)
        hosting = False
        if isinstance(self._store, TcpStore):
            self._store.may_host &= not participant.launched
            hosting = self._store.hosting
        needed = hosting and participant.goes_on(now)
        self._post(_Standing(participant.take_news(), participant.trouble, needed))
        if not offered.gone:
            return True
        if participant.trouble is not None:
            # One failed call may be one dead etcd member, but there is no time to sit out an outage.
            return self._outage is None and now - offered_at < self._call_timeout_s
        if hosting and not needed:
            self._wait_for_guests(offered.id, offered_at + participant.settings.heartbeat_timeout_s)
        return False

    def _wait_for_guests(self, own: str, deadline: float) -> None:
        while time.monotonic() < deadline:
            with contextlib.suppress(ReknitError):
                if self._participant.others_are_gone(own):
                    return
            time.sleep(_RETRY_S)

    def _post(self, standing: _Standing) -> None:
        news, before = standing.news, self._standing.news
        with self._lock:
            self._events += news.events
            self._standing = standing
        if news.record is not before.record or news.entries is not before.entries or news.verdict != before.verdict:
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake_writer, b"!")


def _open_store(spec: StoreSpec, timeout_s: float) -> Store:
    if spec.backend != "etcd":
        return TcpStore(spec.endpoints[0], timeout_s, is_host=spec.is_host)
    from reknit.rendezvous.stores.etcd import EtcdStore  # http.client and ssl cost the other back ends memory.

    return EtcdStore(spec, timeout_s)
