"""A few bytes of shared memory through which a worker publishes its heartbeat and position to its supervisor.

Writing them costs no system call and wakes nobody, and they can still be read after the worker is killed.
"""

import mmap
import signal
import struct
import time
from pathlib import Path

from msgspec.structs import astuple

from reknit.core.messages import Place, Position

STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGURG)
"""Makes a worker write its stack to `Welcome.stack_file`."""

_BEAT = struct.Struct("d")
_POSITION = struct.Struct("qqq??qdqqd")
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
        """A time from `time.monotonic`, which is the same in all processes of a machine. 0 before the first beat."""
        return float(_BEAT.unpack(self._read()[: _BEAT.size])[0])

    @property
    def position(self) -> Position:
        round_, step, place, *rest = _POSITION.unpack(self._read()[_BEAT.size :])
        return Position(round_, step, _PLACES[place], *rest)

    @position.setter
    def position(self, at: Position) -> None:
        round_, step, place, *rest = astuple(at)
        # Copy finished bytes, because `pack_into` first zeroes the memory and the reader could see that.
        self._memory[_BEAT.size :] = _POSITION.pack(round_, step, _PLACES.index(place), *rest)

    def close(self) -> None:
        self._memory.close()

    def _read(self) -> bytes:
        """Read until two copies agree, since a write may be half done."""
        seen = self._memory[:]
        while (again := self._memory[:]) != seen:
            seen = again
        return seen
