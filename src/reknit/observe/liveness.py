"""Whether the supervisor that began a log is still running."""

import os
import socket
from pathlib import Path

from reknit.core.events import Event


def identity(pid: int) -> str | None:
    """What no other process with this pid will ever share; empty where there is no /proc. None if it is not running."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return "" if _exists(pid) else None
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return "" if _exists(pid) else None  # /proc can be mounted to hide other users' processes.
    # The name, in brackets, may hold anything. After it come the state and, 19 fields on, the start time.
    fields = stat.rpartition(b")")[2].decode().split()
    return None if fields[0] in "ZX" else f"{boot}/{fields[19]}"


def is_running(started: Event) -> bool | None:
    """For a JOB_STARTED event. None if that supervisor is on another machine, where we cannot look."""
    if not (started.start and started.pid and started.start.host == socket.gethostname()):
        return None
    return identity(started.pid) in (started.start.process, "")


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (ProcessLookupError, OverflowError):
        return False
    return True
