"""Refuses code that expects `torch.distributed` to connect the workers.

reknit's groups change with every fault, so none of them is torch's default group. Whatever asks for that group, even
`dist.is_initialized()`, reads one property of a private class. That property is watched, and nothing else is changed.
"""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed import distributed_c10d as c10d

from reknit.errors import UsageError
from reknit.recipe import LOCAL_COLLECTIVES, unless_allowed
from reknit.training.process import frames
from reknit.training.process.crashes import MismatchNote
from reknit.wording import Message

_COLLECTIVES = frozenset(
    [
        *("all_gather", "all_gather_into_tensor", "all_gather_object", "gather_object", "all_reduce"),
        *("all_to_all", "all_to_all_single", "reduce_scatter", "reduce_scatter_tensor", "broadcast_object_list"),
        "gather_all_tensors",  # This is torchmetrics'.
        *(
            f"{owner}.{name}"
            for owner in ("dist", "distributed")
            for name in ("broadcast", "gather", "reduce", "scatter")
        ),
    ]
)
_QUESTIONS = frozenset(["get_world_size", "get_rank"])
"""A framework's program expects torchrun's answers."""
_CALLERS = 5
"""The first two are torch's. The collective is often further up, behind a helper such as `get_world_size()`."""
_INSTEAD = (
    "For means over all workers, use step.record(...) or job.evaluate. For any other metric, use job.evaluate(..., "
    "metrics=...) or job.predict. A loss that gathers other workers' samples sees one micro-batch here: make that "
    "larger. Or give the loss the whole batch, with step.gather and step.splice"
)


@contextmanager
def watched(
    refuse: Callable[[UsageError], None], understood: Collection[str], *, is_late: bool, in_libraries: bool = True
) -> Iterator[None]:
    """An adapter has made the collectives of the `understood` packages needless. A replacement `is_late`."""
    original: Any = c10d._World.default_pg

    def default_pg(world: Any) -> Any:
        group = original.fget(world)
        for caller in frames.callers(_CALLERS) if group is None else ():
            function = caller.code.co_name
            if (caller.module, function) == (c10d.__name__, "init_process_group"):
                if is_late:
                    _refuse_to_wait(caller)
                break
            is_import = function == "<module>" and caller.module != "__main__"  # An argument's default may be `WORLD`.
            if is_import or caller.module.partition(".")[0] in understood:
                break
            is_watched = caller.module != c10d.__name__ and (in_libraries or caller.is_own)
            if is_watched and _uses_a_mesh(caller):
                break
            if is_watched and not _COLLECTIVES.isdisjoint(caller.names):
                refuse(_skipped(caller))
                break
            if understood and caller.is_own and not _QUESTIONS.isdisjoint(caller.names):
                refuse(_asked(caller))
                break
        return group

    c10d._World.default_pg = original.getter(default_pg)  # type: ignore[method-assign]
    try:
        yield
    finally:
        c10d._World.default_pg = original  # type: ignore[method-assign]


def require_no_group() -> None:
    """Call this when the loop starts."""
    if c10d.is_initialized() and c10d.get_world_size() > 1:
        message = Message(
            "process-group",
            "the script, or a library that it calls, has started a torch.distributed process group. That group cannot "
            "heal: a replacement cannot get past init_process_group, and a collective fails once a worker is lost",
            f"Remove the call, or the helper that makes it, such as Accelerator() or PartialState(). {_INSTEAD}",
        )
        raise UsageError(unless_allowed(LOCAL_COLLECTIVES, message))


def _uses_a_mesh(caller: frames.Caller) -> bool:
    """Without a process group there is no mesh. Such a collective is for tensor parallelism, as in PEFT's layers."""
    return "get_group" in caller.names and any("mesh" in name for name in (*caller.names, *caller.code.co_varnames))


def _skipped(caller: frames.Caller) -> UsageError:
    message = Message(
        "local-collective",
        "{where} looks for a torch.distributed process group, and reknit starts none. So what it "
        "would gather or reduce would cover this worker alone",
        _INSTEAD,
        where=caller.where,
    )
    return UsageError(unless_allowed(LOCAL_COLLECTIVES, message))


def _asked(caller: frames.Caller) -> UsageError:
    message = Message(
        "asked-the-group",
        "{where} asks torch.distributed for the rank or the world size, and reknit starts no process group. So every "
        "worker would take itself for the only one",
        "Ask the trainer, or read RANK and WORLD_SIZE from the environment",
        where=caller.where,
    )
    return UsageError(unless_allowed(LOCAL_COLLECTIVES, message))


def _refuse_to_wait(init_process_group: frames.Caller) -> None:
    arguments = frames.arguments_of(init_process_group)
    size = arguments["world_size"]
    if arguments["store"] is None and (size if size > 0 else int(os.environ.get("WORLD_SIZE", "1"))) > 1:
        error = UsageError(
            "this worker joins a running job, so init_process_group would wait for ever: the others are long past it. "
            "reknit needs no process group. Remove the call, or the helper that makes it"
        )
        error.add_note(MismatchNote("The traceback shows which library starts the process group."))
        raise error
