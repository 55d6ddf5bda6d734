"""Decides whether a backward pass may be left unfinished, once its group has broken and its gradient is of no use.

That frees a survivor sooner. But the script must not be able to tell. Code after `step.backward` could look for a
gradient that never came, and Python code in the graph, such as an offloader's, could count on being run.
"""

import dis
from functools import lru_cache
from types import CodeType
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction


class LeaveBackward(Exception):
    """Raised in a gradient's hook, and caught around the backward pass."""


@lru_cache(maxsize=16)
def ends_loop_body(code: CodeType, call_at: int, loop: tuple[CodeType, int] | None) -> bool:
    """Whether the call at that offset is the last thing in the body of `loop`, which comes from `find_loop`."""
    later = [each for each in dis.get_instructions(code) if each.offset > call_at and each.opname != "EXTENDED_ARG"]
    if loop is None or loop[0] is not code or [each.opname for each in later[:2]] != ["POP_TOP", "JUMP_BACKWARD"]:
        return False
    head = (each for each in dis.get_instructions(code) if each.offset >= later[1].argval)
    return next(each.offset for each in head if each.opname != "EXTENDED_ARG") == loop[1]


def has_only_builtin_nodes(loss: Tensor) -> bool:
    """Whether its graph has no custom autograd function, and no hook on a saved tensor."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        if isinstance(node, BackwardCFunction) or any(map(_has_hook, _saved_by(node))):
            return False
        seen.add(node)
        waiting += (each for each, _ in node.next_functions)
    return True


def _saved_by(node: Any) -> list[Any]:
    try:
        found = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    except RuntimeError:  # The pass has been through this node, and has freed them.
        return []
    return [each for part in found for each in (part if isinstance(part, tuple) else (part,))]


def _has_hook(saved: Any) -> bool:
    return getattr(saved, "unpack_hook", True) is not None  # An older torch does not say.
