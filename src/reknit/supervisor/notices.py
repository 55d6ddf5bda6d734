"""`--notice-command`: runs the user's command again and again, to learn that this machine is about to be taken away."""

import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress

_EVERY_S = 2.0
_LONGEST_S = 10.0
_SHELL_ERRORS = {126: "cannot be executed", 127: "was not found"}


class Notices:
    def __init__(self, command: str, warn: Callable[[str], None]) -> None:
        self._command, self._warn = command, warn
        self._process: subprocess.Popen[bytes] | None = None
        self._began = -_EVERY_S
        self._problems: set[str] = set()

    def has_come(self, now: float) -> bool:
        """Call this in every pass of the loop. It never waits for the command."""
        if self._process is None:
            if now - self._began >= _EVERY_S:
                self._start(now)
            return False
        if (status := self._process.poll()) is None and now - self._began < _LONGEST_S:
            return False
        if problem := f"was ended after {_LONGEST_S:g} s" if status is None else _SHELL_ERRORS.get(status):
            self._complain(problem)
        self.close()
        return status == 0

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None and process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start(self, now: float) -> None:
        self._began, quiet = now, subprocess.DEVNULL
        try:
            self._process = subprocess.Popen(
                self._command, shell=True, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
            )
        except OSError as error:
            self._complain(f"could not be started ({error.strerror})")

    def _complain(self, problem: str) -> None:
        if problem not in self._problems:
            self._problems.add(problem)
            self._warn(f"--notice-command {problem}, so this node may miss a notice. It is tried again")
