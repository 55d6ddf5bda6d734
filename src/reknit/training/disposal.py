"""Gets rid of old groups off the training path, and keeps them from harming the interpreter's exit."""

import atexit
import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any

_EXIT_WAIT_S = 20.0

_threads: list[threading.Thread] = []
_stranded: list[tuple[list[Any], list[Any]]] = []


def in_background(work: Callable[[], None]) -> None:
    _threads[:] = [thread for thread in _threads if thread.is_alive()]
    _threads.append(threading.Thread(target=work, name="reknit-group", daemon=True))
    _threads[-1].start()


def discard(remains: list[Any], *, once: list[Any]) -> None:
    """Empty `remains` once those collectives have ended. Destroying a back end blocks until they have."""
    _stranded.append((remains, once))
    sweep()


def sweep() -> None:
    for index in reversed(range(len(_stranded))):
        if all(work.is_completed() for work in _stranded[index][1]):
            in_background(_stranded.pop(index)[0].clear)


@atexit.register
def _prepare_for_exit() -> None:
    # A reference that is never given back, or the interpreter would wait for a stranded collective's timeout.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_stranded))
    # A thread that came back from Gloo while the interpreter shuts down would abort the process.
    deadline = time.monotonic() + _EXIT_WAIT_S
    for thread in _threads:
        thread.join(max(0.0, deadline - time.monotonic()))
