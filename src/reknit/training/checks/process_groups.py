"""Notices code that expects `torch.distributed` to connect the workers.

reknit's groups change with every fault, so none of them is torch's default group. Whatever asks for that group, even
`dist.is_initialized()`, reads one property of a private class. That property is watched, and nothing else is changed.
"""

import dis
import functools
import itertools
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from torch.distributed import distributed_c10d as c10d

from reknit.errors import UsageError
from reknit.training.process.crashes import MismatchNote
from reknit.training.warn import WarnOnce

_COLLECTIVES = frozenset(
    [
        *("all_gather", "all_gather_into_tensor", "all_gather_object", "gather_object", "all_reduce"),
        *("all_to_all", "all_to_all_single", "reduce_scatter", "reduce_scatter_tensor", "broadcast_object_list"),
        "gather_all_tensors",  # This is torchmetrics'.
    ]
)
_COMMON_NAMES = frozenset(["broadcast", "gather", "reduce", "scatter"])
"""These count only as `dist.gather` or `distributed.gather`."""
_LOADS_A_NAME = frozenset([*dis.hasname, *dis.haslocal, *dis.hasfree])
_CALLERS = 3
"""How far above `is_initialized()` the collective may be. It is often behind a helper such as `get_world_size()`."""
understood: set[str] = set()
"""Packages whose collectives an adapter has made needless."""
_INSTEAD = (
    "For means over all workers, use step.record(...) or job.evaluate. For any other metric, use job.evaluate(..., "
    "metrics=...) or job.predict. A loss that gathers other workers' samples sees one micro-batch here: make that "
    "larger. Or give the loss the whole batch, with step.gather and step.splice"
)


def watch(warn: WarnOnce, *, is_initial: bool) -> Callable[[], None]:
    """Returns what to call when the loop ends. The watch goes on, since a metric is often computed only then."""
    original: Any = c10d._World.default_pg
    is_late = not is_initial

    def end_loop() -> None:
        nonlocal is_late
        is_late = False

    def default_pg(world: Any) -> Any:
        if (group := original.fget(world)) is None:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            for frame in itertools.islice(frames, 2 + _CALLERS):  # The first two are torch's.
                if frame.f_code.co_name == "init_process_group" and frame.f_globals is vars(c10d):
                    if is_late:
                        _refuse_to_wait(frame)
                    break
                if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
                    break  # An import, with `group.WORLD` as the default of an argument.
                if frame.f_globals.get("__name__", "").partition(".")[0] in understood:
                    break
                if frame.f_globals is not vars(c10d) and _has_collective(frame.f_code):
                    _warn_of_collective(warn, frame.f_code)
                    break
        return group

    c10d._World.default_pg = original.getter(default_pg)  # type: ignore[method-assign]
    return end_loop


def warn_of_group(warn: WarnOnce) -> None:
    """Call this when the loop starts."""
    if c10d.is_initialized() and c10d.get_world_size() > 1:
        warn(
            "the script, or a library that it calls, has started a torch.distributed process group. That group cannot "
            "heal: a replacement cannot get past init_process_group, and a collective fails once a worker is lost. "
            f"Remove the call, or the helper that makes it, such as Accelerator() or PartialState(). {_INSTEAD}"
        )


@functools.lru_cache(maxsize=1024)
def _has_collective(code: CodeType) -> bool:
    pairs = itertools.pairwise(each.argval for each in dis.get_instructions(code) if each.opcode in _LOADS_A_NAME)
    called = {name for owner, name in pairs if owner in ("dist", "distributed")}
    return not (_COLLECTIVES.isdisjoint(code.co_names) and _COMMON_NAMES.isdisjoint(called))


def _warn_of_collective(warn: WarnOnce, code: CodeType) -> None:
    warn(
        f"{code.co_qualname} in {Path(code.co_filename).name} looks for a torch.distributed process group, "
        f"and reknit starts none. So what it would gather or reduce covers this worker alone. {_INSTEAD}"
    )


def _refuse_to_wait(frame: FrameType) -> None:
    size = frame.f_locals["world_size"]
    if frame.f_locals["store"] is None and (size if size > 0 else int(os.environ.get("WORLD_SIZE", "1"))) > 1:
        error = UsageError(
            "this worker joins a running job, so init_process_group would wait for ever: the others are long past it. "
            "reknit needs no process group. Remove the call, or the helper that makes it"
        )
        error.add_note(MismatchNote("The traceback shows which library starts the process group."))
        raise error
