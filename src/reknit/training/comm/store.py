"""The `torch.distributed` store through which one group forms. The supervisors carry its entries."""

from datetime import timedelta

from torch._C._distributed_c10d import Store

from reknit.core.messages import Entries
from reknit.training.client import Link, SoloLink


class TurnStore(Store):
    """A wait in it ends when the coordinator starts a new generation, which cancels the forming of the group."""

    def __init__(self, link: Link | SoloLink, turn: int) -> None:
        super().__init__()
        self._link, self._turn = link, turn
        self._own: dict[str, bytes] = {}
        self._all: dict[str, bytes] = {}

    @property
    def own_values(self) -> bytes:
        return b"".join(self._own.values())

    @property
    def peer_values(self) -> bytes:
        return b"".join(value for key, value in self._all.items() if key not in self._own)

    def set(self, key: str, value: str | bytes) -> None:
        self._own = {**self._own, key: value.encode() if isinstance(value, str) else bytes(value)}
        self._link.send(Entries(self._turn, self._own))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._own[key] if key in self._own else self._all[key]

    def check(self, keys: list[str]) -> bool:
        if (entries := self._link.entries).turn == self._turn:
            self._all = entries.values
        return all(key in self._own or key in self._all for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Ignores `timeout`: if a peer never comes, the coordinator ends the turn."""
        with self._link.changed:
            while not self.check(keys):
                if self._link.order.turn != self._turn:
                    raise RuntimeError("the coordinator has called this group off")
                self._link.changed.wait()
