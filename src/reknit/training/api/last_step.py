"""Saves the last step of a loop that the script leaves without ending it, as by `sys.exit(0)` or a hidden `break`.

When the script leaves, nothing shows whether it is done, has failed half way through a step, or will come back. So the
worker only takes a copy of the state then, and writes that to a temporary folder when the process exits. The files
count only once the exit status is known to be 0, which is after the process has ended. So the supervisor publishes
them. Plain `python` has no supervisor, and publishes at once where it has seen that the script meant to leave.
"""

import atexit
import builtins
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from reknit.core.messages import Unpublished
from reknit.errors import CheckpointError
from reknit.training.checkpoints import file_format, publish
from reknit.training.checkpoints.folder import EXIT_SPOOL, CheckpointFolder, root_cause
from reknit.training.checkpoints.staging import StagingMemory
from reknit.training.checkpoints.writer import Unwritten, saved_event
from reknit.training.process.client import Client, SupervisorClient

_SYS_EXIT = sys.exit
"""A script may have imported this by its name."""


@contextmanager
def noting_a_clean_exit(note: Callable[[], None]) -> Iterator[None]:
    """For plain `python`, where nobody else learns the exit status. `note` is called by `exit(0)` in this block."""

    def exit(stock: Callable[[Any], None], status: Any = None, /) -> None:
        if status in (None, 0):
            note()
        stock(status)

    with ExitStack() as undo:
        for module in (sys, builtins, sys.modules["__main__"]):
            for name in vars(module).keys() & {"exit", "quit"}:
                if (stock := getattr(module, name)) is _SYS_EXIT or module is not sys.modules["__main__"]:
                    undo.callback(setattr, module, name, stock)
                    setattr(module, name, partial(exit, stock))
        yield


class LastStep:
    def __init__(self, client: Client, folder: CheckpointFolder, job: str, keep: int) -> None:
        self.at_exit: Callable[[], None] | None = None
        """Leaves the loop that is open, if the script exits with one."""
        self._client = client
        self._folder = folder
        self._job = job
        self._keep = keep
        self._pid = os.getpid()
        self._staging = StagingMemory()
        self._copy: list[Unwritten] | None = None
        self._problem: str | None = None

    @property
    def is_taken(self) -> bool:
        return self._copy is not None

    def watch(self, at_exit: Callable[[], None]) -> None:
        """Call this when a loop begins."""
        self.close()
        self.at_exit = at_exit
        self._client.has_saved = False
        atexit.register(self._exit)

    def take(self, copy: Callable[[StagingMemory], list[Unwritten]]) -> None:
        self.forget()
        try:
            self._copy = copy(self._staging)
        except Exception as error:  # The script may be leaving because its state or its device is broken.
            self._copy = []
            self._problem = f"{type(error).__name__}: {error}"

    def forget(self) -> None:
        """The script has come back to its loop."""
        self._copy = self._problem = None

    def close(self) -> None:
        """There is nothing to save."""
        self.forget()
        self.at_exit = None
        self._staging = StagingMemory()
        atexit.unregister(self._exit)

    def save(self) -> None:
        """The script will not come back."""
        try:
            if self._problem:
                raise CheckpointError(self._problem)
            if self._copy:
                self._hand_over(self._spool(self._copy))
            self._client.has_saved = self.is_taken
        except (CheckpointError, OSError) as error:
            self._client.fail_if_successful(
                CheckpointError(
                    f"the script has left its loop without ending it, and its last step could not be saved: "
                    f"{root_cause(error)}. End the loop with `break` or job.end_loop()"
                )
            )
        finally:
            self.close()

    def _exit(self) -> None:
        if os.getpid() != self._pid:
            return
        if self.at_exit and not self._client.has_failed:
            self.at_exit()
        if self._client.has_failed and isinstance(self._client, SupervisorClient):
            self.forget()
        self.save()

    def _spool(self, entries: list[Unwritten]) -> Unpublished:
        """This starts no thread, which Python may refuse at its exit."""
        spool = Path(tempfile.mkdtemp(prefix=EXIT_SPOOL, dir=self._folder.spool))
        if isinstance(self._client, SupervisorClient):
            self._client.send(Unpublished(str(spool)))
        checkpoints = []
        try:
            for entry in entries:
                main = entry.main or {}
                own_part = entry.part["part"] if entry.part else None
                for name, content in ((own_part, entry.part), (entry.id.file_name, main)):
                    if name and content:
                        file_format.write_to(spool / name, content)
                progress = main.get("progress", {})
                checkpoints.append(publish.Checkpoint(entry.id, own_part, bool(main), main.get("parts", []), progress))
        except BaseException:
            shutil.rmtree(spool, ignore_errors=True)
            raise
        request = publish.Request(os.fsencode(self._folder.location), self._job, self._keep, bytes(spool), checkpoints)
        return Unpublished(
            folder=str(spool),
            command=[sys.executable, "-m", publish.__name__],
            stdin=msgspec.json.encode(request),
            environment={name: os.fsencode(value) for name, value in os.environ.items() if name.isascii()},
            events=[saved_event(self._folder, each.id, each.id.file_name, 0.0) for each in entries if each.main],
        )

    def _hand_over(self, files: Unpublished) -> None:
        if isinstance(self._client, SupervisorClient):
            self._client.send(files)
            return
        done = subprocess.run(files.command, input=files.stdin, stderr=subprocess.PIPE)
        shutil.rmtree(files.folder, ignore_errors=True)
        if done.returncode:
            raise CheckpointError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
