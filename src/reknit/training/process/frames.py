"""The one module that looks at CPython's frames and bytecode. It only reads them, to see a `break` or a mistake."""

import dis
import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

_DROPS_ITERATOR = ("POP_TOP", "POP_ITER")
_LOADS_A_NAME = frozenset([*dis.hasname, *dis.haslocal, *dis.hasfree])


class Caller(NamedTuple):
    module: str
    code: CodeType

    @property
    def names(self) -> frozenset[str]:
        """The globals and attributes that the function mentions. An attribute is also there as `owner.attribute`."""
        return _names_in(self.code)


class ForStatement(NamedTuple):
    code: CodeType
    start: int
    frame: FrameType | None
    """Only a module's frame is kept, since a function's would keep its variables alive."""

    @property
    def end(self) -> int:
        return int(next(each.argval for each in dis.get_instructions(self.code) if each.offset == self.start))

    @property
    def has_ended_the_script(self) -> bool:
        """At the exit: whether the script has stopped in this statement's body, and so has not left it by a `break`."""
        frame = self.frame
        return frame is not None and self.start < frame.f_lasti < self.end and "RETURN" not in _instruction_of(frame)


def is_closed_by_break() -> bool:
    """Call this from a generator that is being closed.

    A `break` and an exception both merely close the loop's generator. The difference shows in the instruction that the
    script is at: `break` and `return` drop the iterator with an instruction of their own, which can raise nothing.
    """
    frame = sys._getframe(1).f_back
    while frame is not None:
        if _instruction_of(frame) in _DROPS_ITERATOR:
            return True
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return False
        frame = frame.f_back  # This frame was a wrapper such as tqdm's, which is being closed as well.
    return False


def find_for_statement() -> ForStatement | None:
    """Call this from a generator. Returns the `for` statement that is resuming or closing it, if one is.

    If the statement that takes a generator's items also closes it, an iterator around it has run out.
    """
    generator = sys._getframe(1)
    frame = generator.f_back
    while frame is not None and frame.f_globals is generator.f_globals:  # Skip the iterators of the same module.
        frame = frame.f_back
    if frame is None or _instruction_of(frame) != "FOR_ITER":
        return None
    return ForStatement(frame.f_code, frame.f_lasti, None if frame.f_code.co_flags & inspect.CO_OPTIMIZED else frame)


def callers(count: int) -> Iterator[Caller]:
    """The functions above the one that calls this, the nearest first."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe(2)), count)
    return (Caller(frame.f_globals.get("__name__", ""), frame.f_code) for frame, _ in frames)


def arguments_of(caller: Caller) -> Mapping[str, Any]:
    return next(frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code is caller.code)


def _instruction_of(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    loaded = (each.argval for each in dis.get_instructions(code) if each.opcode in _LOADS_A_NAME)
    return frozenset([*code.co_names, *(f"{owner}.{name}" for owner, name in itertools.pairwise(loaded))])
