"""Gets rid of old groups off the training path, and keeps them from harming the interpreter's exit."""

import atexit
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_EXIT_WAIT_S = 20.0
_GRACE_S = 0.5

_threads: dict[threading.Thread, float] = {}
"""Each thread, with the time at which its call times out if a dead peer has left it blocked."""
_stranded: list[tuple[list[Any], list[Any], threading.Event]] = []


def in_background(work: Callable[[], None], timeout_s: float = 0.0) -> None:
    """`timeout_s` is how long `work` blocks if a peer has died."""
    for ended in [thread for thread in _threads if not thread.is_alive()]:
        del _threads[ended]
    thread = threading.Thread(target=work, name="reknit-group", daemon=True)
    thread.start()
    _threads[thread] = time.monotonic() + timeout_s


def discard(remains: list[Any], *, once: list[Any]) -> None:
    """Empty `remains` once those collectives have ended. Destroying a back end blocks until they have."""
    _stranded.append(entry := (remains, once, threading.Event()))
    sweep()
    if not entry[2].is_set():
        # Python frees nothing that a daemon thread holds. Freeing these at the exit would wait for their timeout.
        threading.Thread(target=lambda: entry[2].wait(), name="reknit-stranded", daemon=True).start()


def sweep() -> None:
    for index in reversed(range(len(_stranded))):
        if all(work.is_completed() for work in _stranded[index][1]):
            remains, _, has_ended = _stranded.pop(index)
            has_ended.set()
            in_background(remains.clear)


@contextmanager
def optional_at_exit() -> Iterator[None]:
    """Python 3.12.0 to 3.12.2 start no thread once the script has ended. The last step must be saved all the same."""
    try:
        yield
    except RuntimeError as error:
        if "new thread at interpreter shutdown" not in str(error):
            raise


@atexit.register
def _prepare_for_exit() -> None:
    # A thread that came back from torch while the interpreter shuts down would abort the process. One that is
    # stranded for long is better left asleep.
    began = time.monotonic()
    for thread, due in _threads.items():
        patience_s = _EXIT_WAIT_S if due - began < _EXIT_WAIT_S else _GRACE_S
        thread.join(max(0.0, began + patience_s - time.monotonic()))
