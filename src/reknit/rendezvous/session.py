"""A supervisor's link to its job. `open_session` is the way in."""

import os
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from reknit.core.events import Event
from reknit.core.messages import Entries
from reknit.core.record import NodeView, Record, Settings, Verdict
from reknit.rendezvous.endpoints import StoreSpec
from reknit.rendezvous.ledger import Ledger
from reknit.rendezvous.participant import Participant
from reknit.rendezvous.seal import Seal
from reknit.rendezvous.store import MemoryStore


@dataclass(frozen=True)
class News:
    record: Record | None = None
    """Not to be changed. It is the same object for as long as the record is the same."""
    entries: Entries | None = None
    verdict: Verdict | None = None
    """This node must end."""
    events: list[Event] = field(default_factory=list)
    """Each is given once."""


class Session(Protocol):
    @property
    def address(self) -> str:
        """The numeric address at which peers reach this machine. It is settled once a record has arrived."""

    @property
    def wake_fd(self) -> int | None:
        """Readable when there is news."""

    def exchange(self, view: NodeView, now: float) -> News:
        """Offer this node's view, and hear the latest. It never blocks. Call it at least every 50 ms."""

    def close(self, view: NodeView) -> None:
        """Tell the other nodes that this one is gone, within a deadline."""


def open_session(spec: StoreSpec, settings: Settings) -> Session:
    if spec.backend == "memory":
        return LocalSession(settings)
    # Sockets, TLS and threads would cost a job of one machine memory and start-up time.
    from reknit.rendezvous.remote import RemoteSession

    return RemoteSession(spec, settings)


class LocalSession:
    """A job of one machine. Each answer already reflects the view that was offered."""

    address = "127.0.0.1"
    wake_fd = None

    def __init__(self, settings: Settings) -> None:
        self._participant = Participant(Ledger(MemoryStore(), "", Seal()), settings, mint)

    def exchange(self, view: NodeView, now: float) -> News:
        self._participant.step(snapshot(view), now)
        return news_of(self._participant)

    def close(self, view: NodeView) -> None:
        """There is nobody to tell."""


def mint() -> str:
    return os.urandom(8).hex()


def snapshot(view: NodeView) -> NodeView:
    """A copy that shares nothing with the view, which its supervisor goes on changing."""
    return msgspec.msgpack.decode(msgspec.msgpack.encode(view), type=NodeView)


def news_of(participant: Participant) -> News:
    return News(participant.record, participant.entries, participant.verdict, participant.take_events())
