"""The `torch.distributed` store through which one group forms. The supervisors carry its entries."""

from datetime import timedelta

from torch._C._distributed_c10d import Store

from reknit.core.messages import StoreEntries
from reknit.training.process.client import Client


class GroupStore(Store):
    """A wait in it ends when the coordinator starts a new generation, which cancels the forming of the group."""

    def __init__(self, client: Client, generation: int) -> None:
        super().__init__()
        self._client = client
        self._generation = generation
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
        self._client.send(StoreEntries(self._generation, self._own))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._own[key] if key in self._own else self._all[key]

    def check(self, keys: list[str]) -> bool:
        if (entries := self._client.entries).generation == self._generation:
            self._all = entries.values
        return all(key in self._own or key in self._all for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Ignores `timeout`: if a peer never comes, the coordinator starts a new generation."""
        with self._client.changed:
            while not self.check(keys):
                if self._client.directive.generation != self._generation:
                    raise RuntimeError("the coordinator has called this group off")
                self._client.changed.wait()
