"""Linux's ways to inspect and control processes. On other systems they do nothing and find nothing."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Stat(NamedTuple):
    state: str
    parent: int
    cpu_ticks: int
    start_ticks: int
    is_killed: bool
    """It was sent SIGKILL. This shows at once, whereas its parent learns only once its memory has been freed."""


def signal_on_parent_death(number: int) -> None:
    """Signal 0 cancels the request. It survives `exec` but not `fork`, and fires when the parent *thread* ends."""
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans(adopt: bool = True) -> None:
    """Become the parent of each descendant whose own parent dies. This too survives `exec` but not `fork`."""
    _prctl(_PR_SET_CHILD_SUBREAPER, adopt)


def stat(pid: int) -> Stat | None:
    try:
        # The fields follow the process's name, which is in brackets and may contain any character.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        is_killed = fields[49:50] == [b"%d" % signal.SIGKILL]  # The exit code, which a sandbox may leave out.
        return Stat(fields[0].decode(), int(fields[1]), int(fields[11]) + int(fields[12]), int(fields[19]), is_killed)
    except (OSError, IndexError):
        return None


def age_s(pid: int) -> float:
    if sys.platform != "linux" or (found := stat(pid)) is None:
        return 0.0
    return time.clock_gettime(time.CLOCK_BOOTTIME) - found.start_ticks / os.sysconf("SC_CLK_TCK")


def children() -> set[int]:
    me = os.getpid()
    try:
        return {
            int(pid) for task in Path(f"/proc/{me}/task").iterdir() for pid in (task / "children").read_text().split()
        }
    except OSError:  # Not every kernel is built with that file.
        pids = (int(folder.name) for folder in Path("/proc").glob("[0-9]*"))
        return {pid for pid in pids if (found := stat(pid)) and found.parent == me}


def kill_children(spared: Container[int]) -> set[int]:
    """Return the pids that were signalled. A child's pid cannot be reused until this process reaps it."""
    targets = {pid for pid in children() if pid not in spared}
    for pid in targets:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    return targets


def end_descendants(timeout_s: float, spared: Container[int] = ()) -> set[int]:
    """In a process that adopts orphans, kill and reap children until none are left. Return any that survive."""
    deadline = time.monotonic() + timeout_s
    while (targets := kill_children(spared)) and time.monotonic() < deadline:
        time.sleep(0.002)
        for pid in targets:
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
    return targets


def boot_id() -> str:
    """Differs between machines that have one name, and is empty where the system does not say."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def read_deleted(path: Path) -> Iterator[bytes]:
    """The content of each deleted file that had this path, and that one of this user's processes still has open."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for link in (process / "fd").iterdir():
                with suppress(OSError):
                    if str(link.readlink()) == f"{path} (deleted)":
                        yield link.read_bytes()


def memory_bytes() -> int:
    """The memory of this machine, or of this container if that is limited to less."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        zero = ctypes.c_ulong(0)
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), zero, zero, zero)
