"""Reads the stacks that a worker's `faulthandler` writes on request."""

from pathlib import Path

from reknit.supervisor.output import tracebacks

_WAIT_S = 5.0
_SETTLED_S = 0.1
"""A dump is written in pieces and has no end marker, so it counts as complete after this long unchanged."""


class StackDumps:
    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b", buffering=0)
        """Held open, since a cleaner of /tmp may delete it."""
        self._asked_at: float | None = None
        self._text, self._grew_at = b"", 0.0

    @property
    def is_awaited(self) -> bool:
        return self._asked_at is not None

    def expect(self, now: float) -> None:
        """Call this just before the worker is signalled."""
        self._file.read()
        self._asked_at, self._text = now, b""

    def poll(self, now: float) -> str | None:
        """Return the dump once it is complete, or an empty text if none has come in time."""
        if self._asked_at is None:
            return None
        if more := self._file.read():
            self._text, self._grew_at = self._text + more, now
        if now - self._asked_at < _WAIT_S and not (self._text and now - self._grew_at >= _SETTLED_S):
            return None
        self._asked_at = None
        return tracebacks.without_launcher(self._text.decode(errors="replace").rstrip())

    def close(self) -> None:
        self._file.close()
