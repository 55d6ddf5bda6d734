"""The one module that looks at CPython's frames and bytecode. It only reads them, to see a `break` or a mistake."""

import dis
import functools
import inspect
import itertools
import re
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from reknit.system import sources

_DROPS_ITERATOR = ("POP_TOP", "POP_ITER")
_FILLS_A_TARGET = re.compile("STORE|UNPACK|EXTENDED_ARG")
_LOADS_A_NAME = frozenset([*dis.hasname, *dis.haslocal, *dis.hasfree])


class Caller(NamedTuple):
    module: str
    code: CodeType

    @property
    def names(self) -> frozenset[str]:
        """The globals and attributes that the function mentions. An attribute is also there as `owner.attribute`."""
        return _names_in(self.code)

    def computes_with(self, names: Collection[str]) -> bool:
        """Whether the function reads one of these variables, attributes or keys, other than to compare it."""
        code = _instructions_in(self.code)
        reads = (
            at for at, each in enumerate(code) if "LOAD" in each.opname and any(each.argval == one for one in names)
        )
        return any("COMPARE_OP" not in (each.opname for each in code[at + 1 : at + 3]) for at in reads)

    @property
    def is_own(self) -> bool:
        return sources.is_own_module({"__name__": self.module, "__file__": self.code.co_filename})

    @property
    def where(self) -> str:
        return f"{self.code.co_qualname} ({Path(self.code.co_filename).name}:{self.code.co_firstlineno})"


class ForStatement(NamedTuple):
    code: CodeType
    start: int
    frame: FrameType | None
    """Only a module's frame is kept, since a function's would keep its variables alive."""

    @property
    def end(self) -> int:
        return int(next(each.argval for each in _instructions_in(self.code) if each.offset == self.start))

    @property
    def has_ended_the_script(self) -> bool:
        """At the exit: whether the script has stopped in this statement's body, and so has not left it by a `break`."""
        frame = self.frame
        return frame is not None and self.start < frame.f_lasti < self.end and "RETURN" not in _instruction_of(frame)

    def reads_first(self, name: str, *, after: bool = False) -> bool | None:
        """Whether the body, or the code `after` it, reads a variable before assigning it. None if it does neither."""
        end = self.end
        code = [each for each in _instructions_in(self.code) if each.offset > self.start]
        for each in (each for each in code if (each.offset >= end) == after):
            if use := _use_of(name, each):
                is_target = all(_FILLS_A_TARGET.search(one.opname) for one in code if one.offset <= each.offset)
                return use == "LOAD" or is_target  # The index of an `enumerate` counts on from step to step.
        return None

    @property
    def line(self) -> int:
        return next(line or 0 for start, end, line in self.code.co_lines() if start <= self.start < end)

    def where_set(self, name: str) -> str | None:
        lines = (each.positions for each in _instructions_in(self.code) if _use_of(name, each) == "STORE")
        return next((f"{Path(self.code.co_filename).name}:{each.lineno}" for each in lines if each), None)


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
    return frame and _for_statement_in(frame)


def scripts_for_statements() -> list[ForStatement]:
    """Those in the project's own code that are waiting for their next item, the innermost first."""
    return list(filter(None, map(_for_statement_in, _scripts_frames())))


def scripts_files() -> list[str]:
    """Those of the project's own code that is running."""
    return [frame.f_code.co_filename for frame in _scripts_frames()]


def scripts_variables() -> dict[str, Any]:
    """The globals and locals of the project's own code that is running. An inner one hides an outer one."""
    found: dict[str, Any] = {}
    for frame in reversed(_scripts_frames()):
        found |= frame.f_globals | locals_of(frame)
    return {name: value for name, value in found.items() if str(name).isidentifier() and not name.startswith("__")}


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, reading a function's locals fills a dict that the frame keeps and `locals()` returns."""
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    if not {"locals", "vars"}.isdisjoint(frame.f_code.co_names):
        return {}
    found = dict(kept := frame.f_locals)
    kept.clear()  # It would keep the script's tensors alive.
    return found


def where_defined(function: Any) -> str:
    """As in " (train.py:12)". It is empty for what is not a function."""
    function = function.__func__ if inspect.ismethod(function) else function
    code = function.__code__ if inspect.isfunction(function) else None
    return f" ({Path(code.co_filename).name}:{code.co_firstlineno})" if code else ""


def callers(count: int) -> Iterator[Caller]:
    """The functions above the one that calls this, the nearest first."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe(2)), count)
    return (Caller(frame.f_globals.get("__name__", ""), frame.f_code) for frame, _ in frames)


def arguments_of(caller: Caller) -> Mapping[str, Any]:
    return next(frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code is caller.code)


def _scripts_frames() -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [each for each in frames if sources.is_own_module(each.f_globals)]


def _for_statement_in(frame: FrameType) -> ForStatement | None:
    if _instruction_of(frame) != "FOR_ITER":
        return None
    return ForStatement(frame.f_code, frame.f_lasti, None if frame.f_code.co_flags & inspect.CO_OPTIMIZED else frame)


def _use_of(name: str, instruction: dis.Instruction) -> str | None:
    return next((use for use, each in _uses_in(instruction) if each == name), None)


def _uses_in(instruction: dis.Instruction) -> list[tuple[str, str]]:
    """LOAD or STORE, with a variable. One instruction may stand for two, and a comprehension is code of its own."""
    argument = instruction.argval
    if isinstance(argument, CodeType):
        inner = (use for each in dis.get_instructions(argument) for use in _uses_in(each))
        return [use for use in inner if use[1] not in argument.co_varnames]
    if instruction.opcode not in _LOADS_A_NAME or re.search("ATTR|METHOD", instruction.opname):
        return []
    names = argument if isinstance(argument, tuple) else [argument]
    return list(zip(re.findall("LOAD|STORE", instruction.opname), names, strict=False))


@functools.lru_cache(maxsize=16)
def _instructions_in(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _instruction_of(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    loaded = (each.argval for each in dis.get_instructions(code) if each.opcode in _LOADS_A_NAME)
    return frozenset([*code.co_names, *(f"{owner}.{name}" for owner, name in itertools.pairwise(loaded))])
