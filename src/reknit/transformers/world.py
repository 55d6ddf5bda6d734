"""Shows the Trainer and Accelerate the reference world, although they have no process group."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import operations
from transformers import Trainer, TrainingArguments

from reknit.frameworks import collectives
from reknit.frameworks.connection import Connection, latest_connection, refuse_collective
from reknit.frameworks.patching import replaced, wrapped_function
from reknit.frameworks.world import UNDERSTOOD, WORLD
from reknit.training.api import callers
from reknit.transformers import evaluation, internals

_OF_A_PROCESS_GROUP = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_COLLECTIVES = {"gather": "gather", "gather_object": "gather_object", "_reduce_across_processes": "reduce"}
_BROADCASTS = ("broadcast", "broadcast_object_list")
_ONLY_FOR_METRICS = tuple(f".{name}_trainer" for name in ("sft", "dpo", "reward", "orpo", "cpo"))
"""These modules of TRL gather only what they log. Others, such as KTO's, gather a part of the loss."""
_DEEPEST = 12


@contextmanager
def shown_to(trainer: Any, connection: Connection) -> Iterator[None]:
    """Encloses a call of a healed trainer. Under a supervisor the world is installed already."""
    with ExitStack() as undo:
        connection.take_over()
        if "num_processes" not in vars(PartialState):
            install(undo)
        undo.enter_context(internals.counting(trainer, lambda items: items * WORLD.size))
        yield


def install(undo: ExitStack) -> None:
    for state in (PartialState, AcceleratorState):
        undo.enter_context(replaced(state, "num_processes", _shown("num_processes", _size)))
        undo.enter_context(replaced(state, "process_index", _shown("process_index", _process_index)))
        undo.enter_context(replaced(state, "local_process_index", _shown("local_process_index", _local_rank)))
    for owner, name, value in [
        (PartialState, "is_main_process", property(lambda _: WORLD.is_lead)),
        (PartialState, "is_local_main_process", property(lambda _: WORLD.is_lead)),
        (PartialState, "on_main_process", _on_main_process),
        (PartialState, "on_local_main_process", _on_main_process),
        (PartialState, "split_between_processes", _unsplit),
        (TrainingArguments, "process_index", property(lambda _: WORLD.rank)),
        (TrainingArguments, "local_process_index", property(lambda _: WORLD.rank)),
        (operations, "PartialState", _state_for_an_operation),
    ]:
        undo.enter_context(replaced(owner, name, value))
    undo.enter_context(wrapped_function(PartialState, "__init__", _without_a_process_group))
    undo.enter_context(wrapped_function(Accelerator, "prepare_data_loader", _unsharded))
    undo.enter_context(wrapped_function(Trainer, "evaluation_loop", evaluation.evaluation_loop))


def _shown(name: str, read: Callable[[], int]) -> property:
    """Accelerate's own value stays where it was put, for when this is taken away."""
    return property(lambda _: read(), lambda state, value: vars(state).update({name: value}))


def _size() -> int:
    if not WORLD.is_settled:
        asking = (
            each for each in callers(_DEEPEST) if each.code.co_name not in ("<lambda>", "world_size", "num_processes")
        )
        WORLD.was_read |= next(asking).module.partition(".")[0] not in UNDERSTOOD
    return WORLD.size


def _local_rank() -> int:
    return WORLD.local_rank


def _process_index() -> int:
    """Before they have a trainer, programs take this too for the index of their GPU."""
    return WORLD.rank if WORLD.is_settled else WORLD.local_rank


def _on_main_process(state: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def on_the_lead(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if WORLD.is_lead else None

    return on_the_lead


@contextmanager
def _unsplit(state: Any, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
    """Each worker does all of the work, so the gather that follows has all of it."""
    yield inputs


def _without_a_process_group(stock: Callable[..., None], state: Any, *args: Any, **kwargs: Any) -> None:
    """Accelerate would form one if it saw these variables, and a replacement would wait in that for ever."""
    kwargs.pop("backend", None)  # The Trainer's `ddp_backend`.
    names = () if PartialState._shared_state else _OF_A_PROCESS_GROUP
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        stock(state, *args, **kwargs)
    finally:
        os.environ.update(hidden)


def _unsharded(stock: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """A prepared loader has the batches of all ranks, which reknit then shares out."""
    with replaced(WORLD, "size", 1), replaced(accelerator.dataloader_config, "dispatch_batches", False):
        return stock(accelerator, *args, **kwargs)


def _state_for_an_operation() -> Any:
    """Each of Accelerate's collectives begins by asking for the state, under whatever name the program imported it."""
    stack = callers(_DEEPEST)
    name = next(stack).code.co_name
    if name in _COLLECTIVES or name in _BROADCASTS:
        caller = next((each for each in stack if not each.module.startswith("accelerate.")), None)
        if caller and not _is_understood(caller.module):
            if name in _BROADCASTS:
                refuse_collective(collectives.unshared_broadcast(name, caller))
            elif connection := latest_connection():
                connection.review_collective(_COLLECTIVES[name], caller)
    return PartialState()


def _is_understood(module: str) -> bool:
    package = module.partition(".")[0]
    return module.endswith(_ONLY_FOR_METRICS) if package == "trl" else package in (*UNDERSTOOD, "reknit")
