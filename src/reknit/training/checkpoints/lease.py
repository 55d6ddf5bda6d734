"""Keeps a second job out of a bucket, which has no locks.

The holder's lead keeps replacing an empty file, whose name has a term, the job and a count. A job that sees the count
stand still takes over, with the next term. The highest term holds, so a holder that was only frozen can undo nothing
when it wakes up. No clocks are compared.
"""

import contextlib
import re
import secrets
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from reknit.errors import FolderError
from reknit.training.checkpoints.storage import Storage

_NAME = re.compile(r"\.lease-(\d+)-(\w+)-(\d+)(\.free)?")
_BEAT_S = 2.0
_EXPIRY_BEATS = 5


class _Entry(NamedTuple):
    term: int
    job: str
    beat: int
    is_free: bool

    def __str__(self) -> str:
        return f".lease-{self.term}-{self.job}-{self.beat}{'.free' * self.is_free}"


class Lease:
    def __init__(self, storage: Storage, job: str, is_lead: Callable[[], bool]) -> None:
        self._storage = storage
        self._job = re.sub(r"\W", "_", job)
        self._is_lead = is_lead
        self._term = 1
        self._closed = threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="reknit-lease", daemon=True)

    def take(self) -> None:
        """Wait out a holder that has vanished, and refuse one that is alive."""
        first = holder = self._holder()
        deadline = time.monotonic() + _BEAT_S * _EXPIRY_BEATS
        while holder and holder.job != self._job and not holder.is_free:
            if holder != first:
                raise self._in_use(holder)
            if time.monotonic() > deadline:
                break
            time.sleep(_BEAT_S / 4)
            holder = self._holder()
        if holder is None or holder.job != self._job:
            # Several workers of this job may get here at once, and a mount refuses two writers of one file.
            self._put(own := _Entry(holder.term + 1 if holder else 1, self._job, secrets.randbelow(10**6), False))
            if rivals := [entry for entry in self._entries() if entry.term >= own.term and entry.job != own.job]:
                self._storage.remove(str(own))
                raise self._in_use(rivals[0])
        self.require()

    def keep(self) -> None:
        self._keeper.start()

    def require(self) -> None:
        """Call this just before publishing or deleting anything."""
        self._own_entries()

    def close(self) -> None:
        self._closed.set()
        if self._keeper.is_alive():
            self._keeper.join(_BEAT_S)

    def _keep(self) -> None:
        is_free = False
        while True:
            with contextlib.suppress(OSError, FolderError):  # The next checkpoint will report it.
                if self._is_lead():
                    self._beat(is_free)
            if is_free:
                return
            is_free = self._closed.wait(_BEAT_S)

    def _beat(self, is_free: bool) -> None:
        old = self._own_entries()
        self._put(_Entry(self._term, self._job, old[-1].beat + 1 if old else 0, is_free))
        for entry in old:
            self._storage.remove(str(entry))

    def _own_entries(self) -> list[_Entry]:
        """All of them, if the last is this job's."""
        entries = self._entries()
        if entries and entries[-1].job != self._job:
            raise FolderError(
                f"job {entries[-1].job} has taken over the folder {self._storage.location}, so this job cannot write "
                "to it. Give each job a checkpoint_dir of its own"
            )
        self._term = entries[-1].term if entries else self._term
        return entries

    def _in_use(self, entry: _Entry) -> FolderError:
        return FolderError(f"the folder {self._storage.location} is in use by job {entry.job}")

    def _holder(self) -> _Entry | None:
        return max(self._entries(), default=None)

    def _entries(self) -> list[_Entry]:
        names = filter(None, map(_NAME.fullmatch, self._storage.sizes()))
        return sorted(_Entry(int(name[1]), name[2], int(name[3]), bool(name[4])) for name in names)

    def _put(self, entry: _Entry) -> None:
        with self._storage.create(str(entry)):
            pass
