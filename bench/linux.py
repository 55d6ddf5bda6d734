"""What the harness needs from the kernel."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_ISOLATED = "BENCH_ISOLATED"
# torchft tells its peers the host's name, which must therefore lead to the loopback interface.
_PREPARE = 'ip link set lo up && hostname localhost && exec "$@"'
_LIBC = ctypes.CDLL(None, use_errno=True)


def die_with_parent() -> None:
    """Have the kernel end this process with its parent, even if that gets SIGKILL."""
    if _LIBC.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")


def use_sched_batch() -> None:
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def is_isolated() -> bool:
    return _ISOLATED in os.environ


def isolate() -> None:
    """Start this program again in a network namespace that has only loopback, if one can be made.

    torchft and torch's store listen on every interface. All systems run in there, so that all have the same network.
    """
    if is_isolated():
        return
    unshare = ["unshare", "-n", "-u", *(["-r"] if os.geteuid() else []), "sh", "-c", _PREPARE, "sh"]
    try:
        subprocess.run([*unshare, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return
    os.execvpe("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], os.environ | {_ISOLATED: "1"})


@contextlib.contextmanager
def limited_link(bytes_per_s: float) -> Iterator[None]:
    """Make all connections share one link of that rate. Only for the namespace that `isolate` has made."""
    if not is_isolated():
        raise RuntimeError("this is the machine's own loopback interface")
    root = ("dev", "lo", "root")
    limits = ("rate", f"{bytes_per_s:.0f}bps", "burst", "512kb", "limit", "64mb")  # So long a queue drops nothing.
    subprocess.run(["tc", "qdisc", "add", *root, "tbf", *limits], check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", *root], check=True)


def peak_memory_mb(pid: int) -> float:
    """The most that a process has had resident so far, or 0 once it has exited."""
    try:
        found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    except (FileNotFoundError, ProcessLookupError):
        return 0.0
    return int(found[1]) * 1024 / 1e6 if found else 0.0
