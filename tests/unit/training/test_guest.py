"""reknit is a guest in the script's process: it sees a `break` by reading alone, and leaves nothing behind."""

import contextlib
import gc
import re
import subprocess
import sys
import textwrap
import weakref
from pathlib import Path

import pytest
from support.small_job import Script

import reknit
from reknit.core.member import Member
from reknit.training.process import frames


def steps(seen):
    try:
        yield from range(3)
    except GeneratorExit:
        seen.append(frames.is_closed_by_break())


def like_tqdm(items):
    try:
        for item in items:  # noqa: UP028 (as tqdm does it)
            yield item
    finally:
        pass


LOOPS = {
    "plain": "for step in steps(seen):\n    if step == 1:\n        LEAVE",
    "one-line for": "for step in steps(seen): LEAVE",
    "else": "for step in steps(seen):\n    if step: LEAVE\nelse:\n    seen.append('else')",
    "wrapper": "for step in like_tqdm(enumerate(steps(seen))):\n    LEAVE",
    "inner with": "for step in steps(seen):\n    with contextlib.suppress(KeyError): LEAVE",
    "in a handler": "for step in steps(seen):\n    try: 1 / 0\n    except ZeroDivisionError as error: LEAVE",
    "long": "for step in steps(seen):\n" + "    with contextlib.nullcontext(): step += 1\n" * 200 + "    LEAVE",
}


@pytest.mark.parametrize("leave", ["break", "return", "return [step]", "raise ValueError", "int('')"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_break_is_told_from_an_exception(loop, leave):
    seen = []
    source = f"def main():\n{textwrap.indent(LOOPS[loop].replace('LEAVE', leave), '    ')}\nmain()"
    with contextlib.suppress(ValueError):
        exec(source, globals() | {"seen": seen})
    assert seen == [leave.startswith(("break", "return"))]


def test_a_failure_at_a_break_is_raised_once_by_the_next_use_of_the_job(monkeypatch, capsys):
    def fail(self):
        raise reknit.CheckpointError("the disk is full")

    monkeypatch.setattr(Member, "end_loop", fail)
    tracer = sys.gettrace()
    script = Script(None).train(9, lambda number: "break")
    assert sys.gettrace() is tracer and "the disk is full" in capsys.readouterr().err
    with pytest.raises(reknit.CheckpointError, match="the disk is full"):
        assert script.job.is_lead
    assert script.job.is_lead


def test_a_script_that_never_meets_that_failure_does_not_exit_with_0():
    source = """
        import reknit
        for step in reknit.init().steps(range(4), global_batch_size=2, micro_batch_size=1):
            for batch in step:
                break
            break
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True)
    assert done.returncode == 1 and "the inner loop of step 1 was left early" in done.stderr


def test_a_model_that_the_next_loop_replaces_is_freed(tmp_path):
    script = Script(tmp_path).train(2)
    first = weakref.ref(script.model)
    other = Script(None)
    script.model, script.optimizer = other.model, other.optimizer
    script.job.track(model=script.model, optimizer=script.optimizer)
    script.train(1)
    gc.collect()
    assert first() is None


LEFT_BEHIND = """
import gc, signal, sys, threading, torch, reknit
from torch.distributed import distributed_c10d as c10d
from torch.nn.modules import module
from torch.optim import optimizer as optimizers
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
optimizer.step()
def process():
    owners = [sys, torch, torch.Tensor, torch.autograd, torch.nn.Module, torch.optim.SGD, c10d, c10d._World]
    found = {(owner.__name__, name): each for owner in owners for name, each in vars(owner).items()}
    hooks = {name: len(each) for owner in (module, optimizers, model, optimizer) for name, each in vars(owner).items()
             if name.endswith("_hooks") and isinstance(each, dict)}
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    callables = {key: id(each) for key, each in found.items() if callable(each) or isinstance(each, property)}
    return callables | hooks | handlers | {"frozen": gc.get_freeze_count(), "tracer": sys.gettrace()}
before = process()
job = reknit.init()
job.track(model=model, optimizer=optimizer)
for step in job.steps(torch.ones(4, 1), global_batch_size=2, micro_batch_size=1, epochs=1):
    for batch in step:
        step.backward(model(batch).mean())
    optimizer.step()
    during = process()
after = process()
assert any(during[key] != each for key, each in before.items())
print([key for key, each in before.items() if after[key] != each])
"""


def test_after_the_loop_torch_and_python_are_as_they_were():
    done = subprocess.run([sys.executable, "-c", LEFT_BEHIND], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


def test_only_one_module_looks_at_frames_and_none_traces():
    sources = {path.name: path.read_text() for path in Path(reknit.__file__).parent.rglob("*.py")}
    assert [name for name, text in sources.items() if re.search(r"import dis\b|_getframe|f_back", text)] == [
        "frames.py"
    ]
    assert not [name for name, text in sources.items() if re.search(r"settrace|pythonapi|from_address", text)]
