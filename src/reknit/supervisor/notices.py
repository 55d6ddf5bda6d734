"""`--notice-command`: runs the user's command again and again, to learn that this machine is about to be taken away."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress

from reknit.masking import Masker

_EVERY_S = 2.0
_LONGEST_S = 10.0
_READ_BYTES = 1 << 16
_LONGEST_COMPLAINT = 200


class Notices:
    def __init__(self, command: str, warn: Callable[[str], None]) -> None:
        self._command, self._warn = command, warn
        self._process: subprocess.Popen[bytes] | None = None
        self._began = -_EVERY_S
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        """A pipe could fill up, or stay open in a grandchild."""
        self._has_warned = False

    def has_come(self, now: float) -> bool:
        """Call this in every pass of the loop. It never waits for the command."""
        if self._process is None:
            if now - self._began >= _EVERY_S:
                self._start(now)
            return False
        if (status := self._process.poll()) is None and now - self._began < _LONGEST_S:
            return False
        if status is None:
            self._complain(f"was ended after {_LONGEST_S:g} s")
        elif status and (said := os.pread(self._errors.fileno(), _READ_BYTES, 0).decode(errors="replace").strip()):
            line = Masker(["sh", "-c", self._command])(said).splitlines()[0]
            self._complain(f"has failed ({line[:_LONGEST_COMPLAINT]})")
        self._stop()
        return status == 0

    def close(self) -> None:
        self._stop()
        self._errors.close()

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None and process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start(self, now: float) -> None:
        self._began, quiet = now, subprocess.DEVNULL
        self._errors.seek(0)
        self._errors.truncate()
        try:
            self._process = subprocess.Popen(
                self._command, shell=True, stdin=quiet, stdout=quiet, stderr=self._errors, start_new_session=True
            )
        except OSError as error:
            self._complain(f"could not be started ({error.strerror})")

    def _complain(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"--notice-command {problem}, so this node may miss a notice. It is tried again")
