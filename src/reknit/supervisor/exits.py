"""Works out why a worker ended, from its return code and the traceback that it left.

A traceback is masked before it is summarised, since a secret that has been cut in two would not be found.
"""

import signal
from pathlib import Path

from msgspec.structs import replace

from reknit.core.events import Cause
from reknit.core.messages import Crash
from reknit.core.record import Exit
from reknit.masking import Masker
from reknit.supervisor.output import tracebacks
from reknit.supervisor.output.tracebacks import TracebackFilter


def shell_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def killed(summary: str, cause: Cause = Cause.KILLED, unnoticed_s: float = 0.0) -> Exit:
    return Exit(cause=cause, status=128 + signal.SIGKILL, summary=summary, unnoticed_s=unnoticed_s)


def crashed(crash: Crash, mask: Masker) -> Exit:
    return replace(_from_traceback(mask(crash.traceback.rstrip()), crash.status), blame=crash.blame)


def raised(traceback: str, stderr: TracebackFilter, mask: Masker, returncode: int = 1) -> Exit:
    traceback = mask(traceback)
    abort = ", and was killed by SIGABRT" if returncode == -signal.SIGABRT else ""
    ending = _from_traceback(traceback, shell_status(returncode), abort)
    return replace(ending, is_secondary=tracebacks.is_secondary(traceback), onset=round(1e6 * (stderr.since or 0)))


def _from_traceback(traceback: str, status: int, sequel: str = "") -> Exit:
    summary = f"raised {tracebacks.summarise(traceback)}{sequel}"
    signature = tracebacks.own_signature(traceback)
    return Exit(cause=Cause.RAISED, status=status, summary=summary, detail=traceback, signature=signature)


def diagnose(returncode: int, stderr: TracebackFilter, error_file: Path, mask: Masker) -> Exit:
    # An uncaught exception exits with 1. An abort often follows it, when Gloo's threads outlive the interpreter.
    if returncode in (1, -signal.SIGABRT, -signal.SIGINT) and (stderr.held or stderr.is_from_the_top):
        traceback = stderr.traceback
    else:
        traceback = tracebacks.recorded(error_file) if returncode > 0 or returncode == -signal.SIGABRT else None
    if traceback:
        return raised(traceback, stderr, mask, returncode)
    if returncode < 0:
        name = next((known.name for known in signal.Signals if known == -returncode), f"signal {-returncode}")
        return Exit(cause=Cause.KILLED, status=shell_status(returncode), summary=f"was killed by {name}")
    summary = f"exited with status {returncode}"
    is_secondary = bool(returncode) and tracebacks.is_secondary(stderr.traceback or "")
    return Exit(cause=Cause.EXITED, status=returncode, summary=summary, is_secondary=is_secondary)


def adds_nothing(stderr: TracebackFilter, returncode: int, known_errors: set[str]) -> bool:
    """Whether the traceback of a worker that was told to end was cut off by that, or repeats a known error."""
    traceback = stderr.traceback or ""
    was_cut_off = returncode < 0 and (stderr.is_from_the_top or tracebacks.is_unfinished(traceback))
    return was_cut_off or tracebacks.signature(traceback) in known_errors
