"""Tells a `break` out of the loop from an exception passing through it. CPython only.

Both merely close the loop's generator. The difference shows in the instruction that the script's frame is at:
`break` and `return` drop the iterator with an instruction of their own, which can raise nothing.
"""

import ctypes
import dis
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

_DROPS_ITERATOR = ("POP_TOP", "POP_ITER")
# In a PyCodeObject, co_exceptiontable follows ob_size, co_consts and co_names.
_TABLE_OFFSET = object.__basicsize__ + 3 * ctypes.sizeof(ctypes.c_void_p)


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
    generator = sys._getframe(1)
    frame = generator.f_back
    while frame is not None and frame.f_globals is generator.f_globals:  # An iterator of the same module's.
        frame = frame.f_back
    if frame is None or dis.opname[frame.f_code.co_code[frame.f_lasti]] != "FOR_ITER":
        return None
    return frame.f_code, frame.f_lasti


def raise_in(frame: FrameType, error: BaseException) -> None:
    """Raise `error` in the frame from `find_break`, as if its loop had. Python discards a closing generator's errors.

    A trace function can raise at the next instruction at the earliest, which may lie outside the loop's `try`. So
    that instruction borrows the loop's handler for a moment. Jumping back with `f_lineno` would need a line event,
    and none comes between a `break` and the end of a function.
    """
    code, dropped_at, table = frame.f_code, frame.f_lasti, frame.f_code.co_exceptiontable
    tracer, frame_tracer, traces_opcodes = sys.gettrace(), frame.f_trace, frame.f_trace_opcodes

    def interrupt(_: FrameType, event: str, argument: Any) -> None:
        if event != "line":  # An opcode event follows, and Python may send it even if this one raises.
            _set_exception_table(code, _extend_handler(code, dropped_at))
            raise error

    def restore(_: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":  # Python has yet to look up the handler.
            return None
        _set_exception_table(code, table)
        frame.f_trace, frame.f_trace_opcodes = frame_tracer, traces_opcodes
        sys.settrace(tracer)
        if tracer is None or frame_tracer is None or (event == "opcode" and not traces_opcodes):
            return None
        return frame_tracer(frame, event, argument)  # Tracers keep a stack of calls, so they must see a return.

    # When a trace function raises, Python turns tracing off and then releases the function: our cue to turn it on
    # again. The traceback keeps `interrupt` itself alive, hence the wrapper.
    wrapper = functools.partial(interrupt)
    weakref.finalize(wrapper, _trace, frame, restore)
    _trace(frame, wrapper)


def _trace(frame: FrameType, function: Callable[[FrameType, str, Any], Any]) -> None:
    frame.f_trace, frame.f_trace_opcodes = function, True
    sys.settrace(lambda *_: None)


def _extend_handler(code: CodeType, offset: int) -> bytes:
    """Return an exception table in which the instruction after `offset` has the same handler, or none likewise.

    The stack suits that handler, since the instruction at `offset` pops only what was pushed inside its block.
    """
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handlers = {at: entry for entry in entries for at in range(entry.start, entry.end, 2)}
    handlers[offset + 2] = handlers.get(offset)
    table = bytearray()
    for at, entry in sorted(handlers.items()):
        if entry is not None:
            # The format is in CPython's InternalDocs/exception_handling.md: 128 starts an entry, 64 continues a number.
            for mark, number in (128, at // 2), (0, 1), (0, entry.target // 2), (0, entry.depth * 2 + entry.lasti):
                table += bytes([mark | 64 | number >> 18, 64 | number >> 12 & 63, 64 | number >> 6 & 63, number & 63])
    return bytes(table)


def _set_exception_table(code: CodeType, table: bytes) -> None:
    field = ctypes.c_void_p.from_address(id(code) + _TABLE_OFFSET)
    if field.value == id(code.co_exceptiontable):  # With another layout the error is still raised, only less exactly.
        # The old table is leaked on purpose: another thread may be reading it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))
        field.value = id(table)
