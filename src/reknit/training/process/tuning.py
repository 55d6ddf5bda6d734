"""Nudges to Linux and glibc that speed up a worker. Where they do not apply, they do nothing."""

import contextlib
import os

import torch

_LARGEST_HEAP_BLOCK_BYTES = 31 << 20
_PIECE_BYTES = 1 << 20


def yield_less_often() -> None:
    """Under SCHED_BATCH a thread that wakes does not preempt a running one, so Gloo's threads cost fewer switches."""
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def keep_freed_memory() -> None:
    """Stop a step's temporaries from going back to the kernel, only to be faulted in again by the next step.

    glibc keeps twice the largest block that it has seen freed, for blocks up to 32 MB. This one is never touched.
    """
    torch.empty(_LARGEST_HEAP_BLOCK_BYTES, dtype=torch.uint8, device="cpu")


def touch_memory(size: int) -> None:
    """Take now the page faults of the next `size` bytes to be allocated, as far as `keep_freed_memory` keeps them."""
    count = min(size, 2 * _LARGEST_HEAP_BLOCK_BYTES - _PIECE_BYTES * 2) // _PIECE_BYTES
    pieces = [torch.zeros(_PIECE_BYTES, dtype=torch.uint8, device="cpu") for _ in range(count)]
    pieces.clear()
