"""Tells a `break` out of the loop from an exception passing through it. CPython only.

Both merely close the loop's generator. The difference shows in the instruction that the script's frame is at:
`break` and `return` drop the iterator with an instruction of their own, which can raise nothing.
"""

import dis
import inspect
import sys
from types import CodeType, FrameType
from typing import Any, NoReturn

_DROPS_ITERATOR = ("POP_TOP", "POP_ITER")


def find_break() -> FrameType | None:
    """Call this from a generator that is being closed. Return the frame that is leaving its loop on purpose."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] in _DROPS_ITERATOR:
            return frame
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return None
        frame = frame.f_back  # A wrapper such as tqdm's, which is being closed as well.
    return None


def find_loop() -> tuple[CodeType, int] | None:
    """Call this from a generator. Return the `for` statement that is resuming or closing it, if one is.

    If the statement that takes its items is also what closes it, an iterator around it has run out.
    """
    frame = sys._getframe(1).f_back
    if frame is None or dis.opname[frame.f_code.co_code[frame.f_lasti]] != "FOR_ITER":
        return None
    return frame.f_code, frame.f_lasti


def raise_in(frame: FrameType, error: BaseException) -> None:
    """Raise `error` in `frame` as soon as it goes on. Python discards whatever a closing generator raises itself."""

    def interrupt(*_: Any) -> NoReturn:
        raise error

    frame.f_trace, frame.f_trace_opcodes = interrupt, True
    sys.settrace(lambda *_: None)
