"""How a supervisor exchanges its view for the job's record. Start with `open_session`."""

from typing import TYPE_CHECKING

from reknit.core.record import NodeView, Settings, Update
from reknit.rendezvous.config import StoreSpec
from reknit.rendezvous.job_store import Envelope, JobStore
from reknit.rendezvous.node import NodeClient, snapshot
from reknit.rendezvous.stores.base import MemoryStore

if TYPE_CHECKING:
    from reknit.rendezvous.remote import RemoteSession


def open_session(spec: StoreSpec, settings: Settings) -> "LocalSession | RemoteSession":
    if spec.backend == "memory":
        return LocalSession(settings)
    # Sockets, TLS and threads would cost a job on one machine memory and start-up time.
    from reknit.rendezvous.remote import RemoteSession

    return RemoteSession(spec, settings)


class LocalSession:
    """`RemoteSession`'s interface, for a job on one machine. Each update already reflects the view just offered."""

    address = "127.0.0.1"
    wake_fd = None

    def __init__(self, settings: Settings) -> None:
        self._client = NodeClient(JobStore(MemoryStore(), "", Envelope()), settings)

    def exchange(self, view: NodeView, now: float) -> Update:
        self._client.step(snapshot(view), now)
        return self._client.take_update()

    def close(self, view: NodeView) -> None:
        """There are no other nodes to notify."""
