"""Hides what a process has imported from Python's garbage collector."""

import atexit
import gc
import sys


def freeze() -> None:
    gc.freeze()
    atexit.unregister(_thaw)
    atexit.register(_thaw)


def _thaw() -> None:
    """Triton, which comes with torch's CUDA builds, lists each object of its own that the last collection has missed.

    Without it, the exit is quicker if they stay hidden.
    """
    if "triton" in sys.modules:
        gc.unfreeze()
