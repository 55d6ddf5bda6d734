"""A few bytes of shared memory in which a worker shows its supervisor its heartbeat and its position.

Writing them costs no system call and wakes nobody, and they can still be read after the worker is killed.
"""

import mmap
import signal
import struct
import time
from pathlib import Path

from reknit.core.messages import Place, Position

STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGURG)
"""Makes a worker write its stack to `Welcome.stack_file`."""

_BEAT = struct.Struct("d")
_POSITION = struct.Struct("qqq??qdqq")
_PLACES = list(Place)


class SharedStatus:
    def __init__(self, path: Path) -> None:
        """Map the file, creating it if need be."""
        size = _BEAT.size + _POSITION.size
        with path.open("a+b") as file:
            file.truncate(size)
            self._memory = mmap.mmap(file.fileno(), size)

    def beat(self) -> None:
        self._memory[: _BEAT.size] = _BEAT.pack(time.monotonic())

    @property
    def last_beat(self) -> float:
        """On the clock of `time.monotonic`, which the processes of one machine share. 0 before the first."""
        return float(_BEAT.unpack(self._read()[: _BEAT.size])[0])

    @property
    def position(self) -> Position:
        round_, step, place, *rest = _POSITION.unpack(self._read()[_BEAT.size :])
        return Position(round_, step, _PLACES[place], *rest)

    @position.setter
    def position(self, at: Position) -> None:
        # One copy of finished bytes: `pack_into` would first blank the memory under the reader's eyes.
        self._memory[_BEAT.size :] = _POSITION.pack(
            at.round,
            at.step,
            _PLACES.index(at.place),
            at.forming,
            at.waiting,
            at.moves,
            at.allowance_s,
            at.collectives,
            at.label,
        )

    def close(self) -> None:
        self._memory.close()

    def _read(self) -> bytes:
        """Read until two looks agree, since a write may be half done."""
        seen = self._memory[:]
        while (again := self._memory[:]) != seen:
            seen = again
        return seen
