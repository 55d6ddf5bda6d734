"""An error from the end of the loop reaches the script as if the `for` statement had raised it."""

import contextlib
import sys
import textwrap

import pytest
import torch

import reknit
from reknit.training.process import frames as break_detection
from reknit.training.process.frames import find_break, raise_in
from reknit.training.rounds.rounds import Rounds


class SaveError(Exception):
    pass


def steps():
    try:
        yield from range(3)
    except GeneratorExit:
        if frame := find_break():
            raise_in(frame, SaveError())


def like_tqdm(items):
    try:
        for item in items:  # noqa: UP028 (as tqdm does it)
            yield item
    finally:
        pass


@contextlib.contextmanager
def watch(seen):
    try:
        yield
    except SaveError:
        seen.append("caught")


LOOPS = {
    "plain": "for step in steps():\n    if step == 1:\n        LEAVE",
    "one-line if": "for step in steps():\n    if step == 1: LEAVE",
    "one-line for": "for step in steps(): LEAVE",
    "else": "for step in steps():\n    if step: LEAVE\nelse:\n    seen.append('else')",
    "nested": "for _ in range(2):\n    for step in steps():\n        for _ in range(2): pass\n        LEAVE",
    "wrapper": "for step in like_tqdm(enumerate(steps())):\n    LEAVE",
    "inner try": "for step in steps():\n    try:\n        if step: LEAVE\n    except SaveError: seen.append('inner')",
    "inner with": "for step in steps():\n    with contextlib.suppress(SaveError): LEAVE",
    "in a handler": "for step in steps():\n    try: 1 / 0\n    except ZeroDivisionError as error: LEAVE",
    "try follows": "for step in steps(): LEAVE\ntry: seen.append('after')\nexcept SaveError: seen.append('later')",
    "long": "for step in steps():\n" + "    with watch([]): step += 1\n" * 200 + "    LEAVE",
}
BLOCKS = {
    "nothing": ("if seen is not None:\nLOOP", ["escaped"]),
    "except": ("try:\nLOOP\nexcept SaveError:\n    seen.append('caught')", ["caught"]),
    "except, then more": ("try:\nLOOP\nexcept SaveError: seen.append('caught')\nseen.append(1)", ["caught", 1]),
    "try's else": ("try:\nLOOP\nexcept SaveError: seen.append('caught')\nelse: seen.append('else')", ["caught"]),
    "other except": ("try:\nLOOP\nexcept KeyError:\n    seen.append('caught')", ["escaped"]),
    "finally": ("try:\nLOOP\nfinally:\n    seen.append('finally')", ["finally", "escaped"]),
    "with": ("with watch(seen):\nLOOP", ["caught"]),
}


@pytest.fixture
def events():
    """Trace as a debugger does. The list grows while a test reads it, so loop over a copy."""
    seen, before = [], sys.gettrace()

    def tracer(frame, event, argument):
        seen.append(
            (frame.f_code.co_name, event, frame.f_lineno - frame.f_code.co_firstlineno if frame.f_lineno else 0)
        )
        return tracer

    sys.settrace(tracer)
    yield seen
    sys.settrace(before)


@pytest.mark.parametrize("leave", ["break at module level", "break", "return", "return [step]"])
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("loop", LOOPS)
def test_the_error_goes_where_one_from_the_loop_would(loop, block, leave):
    (source, expected), seen, tracer = BLOCKS[block], [], sys.gettrace()
    source = source.replace("LOOP", textwrap.indent(LOOPS[loop], "    "))
    if leave == "break at module level":
        source = source.replace("LEAVE", "break")
    else:
        source = f"def main():\n{textwrap.indent(source.replace('LEAVE', leave), '    ')}\nmain()"
    try:
        exec(source, globals() | {"seen": seen})
    except SaveError:
        seen.append("escaped")
    assert seen == expected
    assert sys.gettrace() is tracer


def catches():
    try:
        for _ in steps():
            break
    except SaveError:
        return sys._getframe().f_trace, sys._getframe().f_trace_opcodes


def does_not_catch():
    for _ in steps():
        break


def test_the_code_is_left_as_it_was():
    table = catches.__code__.co_exceptiontable
    for _ in range(100):  # Often enough for Python to specialize it.
        assert catches()
        assert catches.__code__.co_exceptiontable is table


def test_a_tracer_goes_on_in_the_handler(events):
    tracer = sys.gettrace()
    assert catches() == (tracer, False)
    assert sys.gettrace() is tracer
    assert [event[1:] for event in events.copy() if event[0] == "catches"][-3:] == [
        ("line", 4),
        ("line", 5),
        ("return", 5),
    ]


def test_a_tracer_sees_the_frame_end(events):
    tracer = sys.gettrace()
    with pytest.raises(SaveError):
        does_not_catch()
    assert sys.gettrace() is tracer
    assert [event for name, event, _ in events.copy() if name == "does_not_catch"][-1] == "return"


def test_a_tracer_of_opcodes_stays_one(events):
    frame = sys._getframe()
    frame.f_trace_opcodes = True
    with pytest.raises(SaveError):
        for _ in steps():
            break
    assert frame.f_trace_opcodes
    assert events[-1][1] == "opcode"


def test_with_an_unknown_layout_of_code_the_error_is_still_raised(monkeypatch):
    monkeypatch.setattr(break_detection, "_TABLE_OFFSET", 0)
    with pytest.raises(SaveError):
        catches()


def test_a_script_catches_a_failure_at_the_end_of_its_job(monkeypatch):
    def fail(self):
        raise SaveError

    def main():
        job, model = reknit.init(), torch.nn.Linear(1, 1)
        job.track(model=model)
        try:
            for step in job.steps(torch.ones(8, 1), global_batch_size=4, micro_batch_size=4):
                for x in step:
                    step.backward(model(x).mean())
                break
        except SaveError:
            return "caught"

    monkeypatch.setattr(Rounds, "end_loop", fail)
    assert main() == "caught"
