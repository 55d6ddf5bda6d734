"""What a group asks of the library that carries its collectives. `gloo` and `nccl` each have an implementation."""

import re
from collections.abc import Callable
from typing import Any, Protocol

Collective = Callable[[Any], Any]
"""Takes torch's process group, begins one operation on it, and returns torch's `Work`."""


class Backend(Protocol):
    """Serves one group. Every failure is a `RuntimeError`, as in torch."""

    connect_timeout_s: float
    """How long `connect` can go on after a peer has died."""

    def connect(self) -> None:
        """Meet the peers. An abort does not end this call, so make it in a thread that can be left behind."""

    def start(self, collective: Collective) -> Any:
        """Begin a collective without waiting for the peers, and return a handle for `poll`."""

    def poll(self, work: Any) -> bool:
        """Wait for a moment at most, and return whether the result is in place."""

    def is_done(self, work: Any) -> bool:
        """This asks what `poll` asks, without waiting at all."""

    def abort(self) -> None:
        """Begin to end every collective. Any thread may call this, at any time, and it does not block."""

    def close(self, unfinished: list[Any]) -> bool:
        """After `abort`, give up all resources. Return False if a collective may still write to its tensors."""


def in_brief(error: Exception) -> str:
    """Gloo's errors open with a path in its source, and close with advice. NCCL's close with their cause."""
    text = str(error).rpartition("Last error:\n")[2].strip() or str(error)
    return re.sub(r"^\[.*?\] *", "", text.partition("\n")[0]).partition(". This is")[0][:200] or repr(error)
