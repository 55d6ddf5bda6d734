"""Tells the supervisor of the error that ends the script. It prints that once, however many workers raise it."""

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from reknit.core.messages import Blame, Crash
from reknit.core.record import EXIT_FAILED, EXIT_USAGE
from reknit.errors import CheckpointError, FolderError, NonFiniteError, ReplicaError, UsageError


class MismatchNote(str):
    """Added to an error's notes to say that the fault lies in how this worker differs from the group."""


class CrashReporter:
    """An error can end a script in three ways: through this hook, through one set later, or through `sys.exit`."""

    def __init__(self, send: Callable[[Crash], None]) -> None:
        self.blame_device: Callable[[BaseException], Blame | None] = lambda error: None
        """Says whether the error that ends the script is the GPU's fault."""
        self.hints: dict[str, str] = {}
        """Notes to add to that error, by a phrase in its message."""
        self.handled: Crash | None = None
        """The error that was being handled at the last `sys.exit`. Hydra prints an error, and then exits."""
        self._send, self._pid = send, os.getpid()
        self._reporting, self._has_reported = threading.Lock(), False
        self._print_exception, sys.excepthook = sys.excepthook, self._hook
        sys.exit = self._noting_error(sys.exit)

    def report_uncaught(self) -> None:
        """For an error that went to another hook, such as rich's or Typer's. Python keeps it in `sys.last_value`."""
        if not threading.main_thread().is_alive() and isinstance(error := getattr(sys, "last_value", None), Exception):
            self._report(error)

    def _hook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != self._pid or isinstance(error, KeyboardInterrupt):
            self._print_exception(kind, error, trace)
        else:
            self._report(error)

    def _report(self, error: BaseException) -> None:
        with self._reporting:
            if not self._has_reported:
                self._has_reported = True
                message = traceback.format_exception_only(error)[0]
                for phrase, hint in self.hints.items():
                    if phrase in message:
                        error.add_note(hint)
                self._send(self._describe(error))

    def _noting_error(self, exit: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        @functools.wraps(exit)
        def noting(*status: object) -> NoReturn:
            if os.getpid() == self._pid and threading.current_thread() is threading.main_thread():
                error = sys.exception()
                self.handled = self._describe(error) if any(status) and isinstance(error, Exception) else None
            exit(*status)

        return noting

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


def _blame(error: BaseException) -> Blame:
    if any(isinstance(note, MismatchNote) for note in getattr(error, "__notes__", ())):
        return Blame.NODE
    if isinstance(error, ReplicaError | NonFiniteError):
        return Blame.STATE
    return Blame.JOB if isinstance(error, UsageError | CheckpointError) else Blame.WORKER
