"""Decides whether a collective that a program calls through its framework can be given its true result.

Between two steps every member has all that the ranks together would have: the whole step's loss, every batch's outputs,
the whole of a validation. So a gather or a sum is right as it stands, as if one rank had everything. Within a batch
there is nothing to wait for, since one member may compute all of a step's batches in turn.
"""

from collections.abc import Collection

from reknit.errors import UsageError
from reknit.recipe import LOCAL_COLLECTIVES, unless_allowed
from reknit.training.api import Caller
from reknit.wording import Message

_SIZES = ("world_size", "num_processes", "num_devices", "WORLD_SIZE")


def find_untrue(call: str, caller: Caller, *, is_in_batch: bool, written: Collection[str]) -> UsageError | None:
    """`written` has the attributes that each member's own batches have set."""
    if is_in_batch:
        return refusal(
            call,
            caller,
            "within a batch, so it would cover that batch alone",
            "For a metric, log the batch's value, or append it to a list and gather that when the epoch ends. For a "
            "loss, make the batch as large as the loss needs, or use step.gather in a loop of your own",
        )
    if names := sorted(caller.names.intersection(written)):
        return refusal(
            call,
            caller,
            f"and uses `{names[0]}`, which only this worker's batches have changed",
            "Append each batch's value to a list, which reaches all workers",
        )
    if caller.computes_with(_SIZES):
        return refusal(
            call,
            caller,
            "and computes with the world size, but each worker already has the whole",
            "Use the result's own mean, sum or shape",
        )
    return None


def refusal(call: str, caller: Caller, problem: str, remedy: str) -> UsageError:
    text = "{where} calls {call} {problem}"
    message = Message("framework-collective", text, remedy, where=caller.where, call=call, problem=problem)
    return UsageError(unless_allowed(LOCAL_COLLECTIVES, message))


def unshared_broadcast(call: str, caller: Caller) -> UsageError:
    problem = "where the workers are not connected, so each would keep its own value"
    return refusal(call, caller, problem, "Compute that value on every worker, from the seed or the arguments")
