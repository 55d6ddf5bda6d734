"""When the lead writes a checkpoint, and the thread in which it does."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from reknit.core.events import Event, Kind
from reknit.errors import CheckpointError
from reknit.training import checkpoints
from reknit.training.checkpoints import Stamp
from reknit.training.nested import map_distinct
from reknit.training.staging import Stage


class Saver:
    def __init__(self, folder: Path | None, every: int | timedelta, keep: int, note: Callable[[Event], None]) -> None:
        self.folder = folder
        self.problem: str | None = None
        """Why the last checkpoint was not written."""
        self._every, self._keep, self._note = every, keep, note
        self._writer: threading.Thread | None = None
        self._stage = Stage()
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self.folder is None:
            return False
        if isinstance(self._every, timedelta):
            return time.monotonic() - self._since >= self._every.total_seconds()
        return step % self._every == 0

    def save(self, stamp: Stamp, content: dict[str, Any], *, background: bool) -> None:
        """Write `content`. In the background, that is from a copy, and training waits only for the copying."""
        began = time.monotonic()
        self.wait()
        if background:
            arguments = (stamp, self._stage.copy(content), time.monotonic() - began)
            self._writer = threading.Thread(target=self._write, args=arguments, name="reknit-checkpoint")
            self._writer.start()
        else:
            self._write(stamp, map_distinct(lambda tensor: tensor.detach().cpu(), content), None)

    def wait(self) -> None:
        if self._writer is not None:
            self._writer.join()
            self._writer = None

    def _write(self, stamp: Stamp, content: dict[str, Any], stall_s: float | None) -> None:
        if self.folder is None:
            return
        began = time.monotonic()
        try:
            path = checkpoints.write(self.folder, stamp, content, self._keep)
        except CheckpointError as error:
            self.problem = str(error)
            self._note(Event(kind=Kind.WARNING, message=f"{error}. Earlier checkpoints are kept", step=stamp.step))
            return
        self.problem = None
        seconds = time.monotonic() - began if stall_s is None else stall_s
        message = f"saved step {stamp.step} to {path}"
        self._note(Event(kind=Kind.CHECKPOINT, message=message, step=stamp.step, path=str(path), seconds=seconds))
