"""The calls that every member makes together in a step: `job.run_on_lead`, `job.checkpoint` and `job.end_loop`."""

import contextlib
import sys
import traceback
from collections.abc import Callable
from typing import Any

from reknit.core.effects import Audit, StateInfo
from reknit.core.messages import Place
from reknit.errors import UsageError
from reknit.training.comm.group import Group
from reknit.training.context import Context
from reknit.training.process import device_check
from reknit.training.rng import fork_rng
from reknit.training.rounds import outputs
from reknit.training.state.fingerprints import find_changed, fingerprint
from reknit.training.state.serialize import find_unloadable
from reknit.training.step.passes import Passes

_RUN_ON_LEAD = "job.run_on_lead"


class SharedCalls:
    def __init__(self, context: Context, passes: Passes) -> None:
        self._context, self._rounds, self._passes = context, context.rounds, passes
        self.ends_loop = False
        self._names: dict[str | None, None] = {}
        """The checkpoints that this step has asked for."""
        self._replayed = 0

    def request_end(self) -> None:
        self._require_below_inner_loop("job.end_loop")
        self.ends_loop = True

    def request_checkpoint(self, name: str | None) -> None:
        self._require_below_inner_loop("job.checkpoint")
        self._names[name] = None

    def save_requested(self) -> None:
        """At the step's end. The write is a round's work, so a new lead does it again if the last one is lost in it."""
        if not (names := list(self._names)):
            return
        rounds, member = self._rounds, self._rounds.member

        def work(group: Group) -> None:
            rounds.publish_position(waiting=True)
            rounds.audit(group, Audit(member.joining, are_ready=False))
            rounds.publish_position(waiting=False)
            info = StateInfo(member.round + 1, member.step)
            if rounds.sharding:
                rounds.sharding.parts.save_requested(group, info, member.version, names)
            elif member.is_lead or (member.keeps_copy and member.holds_state):
                self._context.checkpointer.save_requested(info, member.version, names)
            rounds.publish_position(waiting=True)
            group.exchange("saved", 0, int)

        self._names = {}
        calls = (f"job.checkpoint({name!r})" if name else "job.checkpoint()" for name in names)
        rounds.run(Place.CALL, f"called {' and '.join(calls)}", work)

    def exchange(self, value: Any, call: str) -> list[Any]:
        """Every member's `value`, in rank order."""
        own = outputs.pack(value, call)

        def work(group: Group) -> list[bytes]:
            self._rounds.publish_position(waiting=True)
            return outputs.all_gather(group, own, call)

        # With state from the middle of a step, the others have made this call already.
        parts = [own] if self._rounds.member.mid_step else self._rounds.run(Place.CALL, f"called {call}", work)
        return outputs.unpack_all(parts, self._context.device)

    def run_on_lead(self, fn: Callable[[], Any], call: str = _RUN_ON_LEAD, *, is_a_save: bool = False) -> Any:
        """For a save, the lead is lent all of a sharded state."""
        rounds = self._rounds
        own, error = b"", None

        def work(group: Group) -> bytes:
            nonlocal own, error
            lent: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
            if is_a_save and rounds.sharding:
                rounds.publish_position(waiting=True)
                lent = rounds.sharding.lend_to_lead(group)
                rounds.publish_position(waiting=False)
            if rounds.member.is_lead and not own:
                with lent:
                    own, error = self._call(fn)
            rounds.publish_position(waiting=True)
            return next(filter(None, outputs.all_gather(group, own, _RUN_ON_LEAD)))

        outcome = self.remembered(_RUN_ON_LEAD, lambda: rounds.run(Place.CALL, f"called {call}", work))
        result, failure = outputs.unpack(outcome, self._context.device)
        if failure:
            raise error or _rebuild(**failure)
        return result

    def remembered(self, call: str, run: Callable[[], bytes]) -> bytes:
        """For a call that one worker cannot make alone. With state from the inner loop, it gets the job's result."""
        earlier = self._context.state.lead_results
        if not self._rounds.member.mid_step:
            outcome = run()
            if not self._passes.is_open:
                earlier.append(outcome)
            return outcome
        if self._replayed == len(earlier):
            raise UsageError(
                f"this worker called {call} above the inner loop of step {self._passes.step}, where the job "
                "had not. Move the call below the inner loop"
            )
        self._replayed += 1
        return earlier[self._replayed - 1]

    def _call(self, fn: Callable[[], Any]) -> tuple[bytes, Exception | None]:
        context, tracked = self._context, self._context.state.tracked
        before = fingerprint(tracked)
        try:
            with fork_rng(context.device), tracked.keeping_modes(), self._rounds.without_calls(_RUN_ON_LEAD):
                result = fn()
            if changed := find_changed(before, fingerprint(tracked)):
                raise UsageError(
                    f"the fn of {_RUN_ON_LEAD} changed the tracked {changed}, which the other members then lack. "
                    "Return the value, and store it on every member"
                )
            return outputs.pack((result, None), _RUN_ON_LEAD), None
        except Exception as error:
            device_check.raise_pending_error(context.device)  # That is this worker's own, and a successor does better.
            return outputs.pack((None, _describe(error)), _RUN_ON_LEAD), error

    def _require_below_inner_loop(self, call: str) -> None:
        if not self._passes.count:
            raise UsageError(f"{call} was called above the inner loop: call it below, since it is about the step's end")


def _describe(error: Exception) -> dict[str, Any]:
    names = {"errno", "strerror", "filename"} if isinstance(error, OSError) else set()
    attributes = {name: getattr(error, name) for name in (*names, *vars(error))}
    return {
        "kinds": [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__],
        "args": (str(error),) if find_unloadable(error.args, "") else error.args,
        "attributes": {
            key: each for key, each in attributes.items() if each is not None and not find_unloadable(each, "")
        },
        "trace": "".join(traceback.format_exception(error)).rstrip(),
    }


def _rebuild(kinds: list[tuple[str, str]], args: tuple[Any, ...], attributes: dict[str, Any], trace: str) -> Exception:
    """An error that the same `except` catches. Nothing is imported for it, and no `__init__` is run."""
    error = Exception()
    for module, name in kinds:
        kind: Any = sys.modules.get(module)
        for part in name.split("."):
            kind = getattr(kind, "__dict__", {}).get(part)
        if isinstance(kind, type) and issubclass(kind, Exception):
            with contextlib.suppress(TypeError):
                error = kind.__new__(kind)
                break
    error.args = args
    for key, value in attributes.items():
        setattr(error, key, value)
    error.add_note(f"The lead raised this in {_RUN_ON_LEAD}:\n{trace}")
    return error
