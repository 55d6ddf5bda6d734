"""A supervisor's link to its job. `open_session` is the way in."""

from typing import Protocol

from reknit.core.record import NodeView, Settings, Update
from reknit.rendezvous.config import StoreSpec
from reknit.rendezvous.job_store import Envelope, JobStore
from reknit.rendezvous.node import NodeClient, snapshot
from reknit.rendezvous.stores.base import MemoryStore

__all__ = ["Session", "Update", "open_session"]


class Session(Protocol):
    @property
    def address(self) -> str:
        """The numeric address at which peers reach this machine. It is settled once a record has arrived."""

    @property
    def wake_fd(self) -> int | None:
        """Readable when there is news."""

    def exchange(self, view: NodeView, now: float) -> Update:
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
        self._client = NodeClient(JobStore(MemoryStore(), "", Envelope()), settings)

    def exchange(self, view: NodeView, now: float) -> Update:
        self._client.step(snapshot(view), now)
        return self._client.take_update()

    def close(self, view: NodeView) -> None:
        """There is nobody to tell."""
