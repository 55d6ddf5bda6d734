"""Tells the supervisor of the error that ends the script. It prints that once, however many workers raise it."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from reknit import errors
from reknit.core.messages import Blame, Crash
from reknit.core.record import EXIT_FAILED, EXIT_USAGE
from reknit.errors import CheckpointError, FolderError, NonFiniteError, ReknitError, ReplicaError, Stopped, UsageError


class MismatchNote(str):
    """Added to an error's notes to say that the fault lies in how this worker differs from the group."""


class CrashReporter:
    """An error can end a script in three ways: through this hook, through one set later, or by being caught."""

    def __init__(self, send: Callable[[Crash], None]) -> None:
        self.blame_device: Callable[[BaseException], Blame | None] = lambda error: None
        """Says whether the error that ends the script is the GPU's fault."""
        self.hints: dict[str, str] = {}
        """Notes to add to that error, by a phrase in its message."""
        self.latest: ReknitError | None = None
        """reknit's newest error since the last step. If the script exits with a status, this is taken as the cause."""
        self._send = send
        self._pid = os.getpid()
        self._reporting = threading.Lock()
        self.has_reported = False
        self._print_exception = sys.excepthook
        sys.excepthook = self._hook
        errors.watchers.append(self._note)
        os.environ.setdefault("HYDRA_FULL_ERROR", "1")  # Hydra would catch every error, print it, and exit.

    def describe_caught(self) -> Crash | None:
        return self._describe(self.latest) if self.latest else None

    def report_uncaught(self) -> None:
        """For an error that went to another hook, such as rich's or Typer's. Python keeps it in `sys.last_value`."""
        if not threading.main_thread().is_alive() and isinstance(error := getattr(sys, "last_value", None), Exception):
            self.report(error)

    def _hook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != self._pid or isinstance(error, KeyboardInterrupt):
            self._print_exception(kind, error, trace)
        else:
            self.report(error)

    def report(self, error: BaseException) -> None:
        with self._reporting:
            if not self.has_reported:
                self.has_reported = True
                message = traceback.format_exception_only(error)[0]
                for phrase, hint in self.hints.items():
                    if phrase in message:
                        error.add_note(hint)
                self._send(self._describe(error))

    def _note(self, error: ReknitError) -> None:
        if threading.current_thread() is threading.main_thread():
            self.latest = error

    def _describe(self, error: BaseException) -> Crash:
        blame = self.blame_device(error) or _blame(error)
        text = "".join(traceback.format_exception(error)).encode(errors="replace").decode()
        return Crash(text, blame, EXIT_USAGE if isinstance(error, FolderError) else EXIT_FAILED)


def exit_as_the_launcher_would(error: FolderError) -> None:
    """With no supervisor: if nothing catches this error, the status is 2 and not Python's 1."""
    print_exception = sys.excepthook

    def hook(kind: type[BaseException], uncaught: BaseException, trace: TracebackType | None) -> None:
        print_exception(kind, uncaught, trace)
        if uncaught is error and not sys.flags.inspect and not hasattr(sys, "ps1"):
            sys.exit(EXIT_USAGE)

    sys.excepthook = hook


def exit_at_once(error: BaseException) -> NoReturn:
    """End the process with the status that this error would give it."""
    sys.stdout.flush()
    sys.stderr.flush()
    if isinstance(error, Stopped):
        os._exit(int(error.code or 0))
    os._exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else EXIT_FAILED)


def _blame(error: BaseException) -> Blame:
    if any(isinstance(note, MismatchNote) for note in getattr(error, "__notes__", ())):
        return Blame.NODE
    if isinstance(error, ReplicaError | NonFiniteError):
        return Blame.STATE
    return Blame.JOB if isinstance(error, UsageError | CheckpointError) else Blame.WORKER
