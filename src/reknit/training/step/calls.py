"""The calls that every member makes together in a step: `job.run_on_lead`, `job.checkpoint` and `job.end_loop`."""

import contextlib
import traceback
from collections.abc import Callable
from typing import Any

import torch

from reknit.core.debt import ORDINARY
from reknit.core.member import Member
from reknit.core.messages import Place
from reknit.errors import UsageError
from reknit.training.comm.group import Group
from reknit.training.process import device_check
from reknit.training.rng import fork_rng
from reknit.training.rounds import outputs
from reknit.training.rounds.placement import Placement
from reknit.training.rounds.rounds import Rounds
from reknit.training.rounds.state_effects import StateEffects
from reknit.training.state.codec import find_class
from reknit.training.state.fingerprints import find_changed, fingerprint
from reknit.training.state.serialize import find_unloadable
from reknit.training.state.training_state import TrainingState
from reknit.training.step.passes import Passes


class SharedCalls:
    def __init__(
        self,
        member: Member,
        rounds: Rounds,
        passes: Passes,
        state: TrainingState,
        state_effects: StateEffects,
        placement: Placement,
        device: torch.device,
    ) -> None:
        self.ends_loop = False
        self._member = member
        self._rounds = rounds
        self._passes = passes
        self._state = state
        self._state_effects = state_effects
        self._placement = placement
        self._device = device
        self.requested: dict[str, None] = {}
        """The checkpoints that this step has asked for."""
        self._replayed = 0

    def request_end(self) -> None:
        self._require_below_inner_loop("job.end_loop")
        self.ends_loop = True

    def request_checkpoint(self, name: str | None) -> None:
        self._require_below_inner_loop("job.checkpoint")
        self.requested[name or ORDINARY] = None

    def request_checkpoint_of_this_step(self) -> None:
        """For an adapter, whose framework may save at any point of a step."""
        self.requested[ORDINARY] = None

    def save_requested(self) -> None:
        """Call this at the step's end."""
        names = list(self.requested)
        self.requested = {}
        if calls := [f"job.checkpoint({name!r})" if name else "job.checkpoint()" for name in names]:
            label = f"called {' and '.join(calls)}"
            owed = self._rounds.run(label, lambda group: self._state_effects.save_for_the_script(group, names))
            self._member.debt = self._member.debt.after_request(self._member.step, names, owed)

    def open_for_closure(self) -> None:
        """Open the step with an empty round, since state cannot be copied in the middle of an `optimizer.step`."""
        if not self._passes.is_open:
            self._state.enter_inner_loop()
            self._rounds.map("optimizer.step(closure)", lambda group: b"", Place.STEP)
            self._passes.open(self._rounds.working)

    def exchange(self, value: Any, call: str) -> list[Any]:
        """Every member's `value`, in rank order."""
        own = outputs.pack(value, call)
        # With state from the middle of a step, the others have made this call already.
        parts = [own] if self._member.mid_step else self._rounds.map(call, lambda group: own)
        return outputs.unpack_all(parts, self._device)

    def run_on_lead(self, fn: Callable[[], Any], call: str, *, is_a_save: bool = False) -> Any:
        """For a save, the lead is lent all of a sharded state."""
        own = b""
        error = None

        def compute(group: Group) -> bytes:
            nonlocal own, error
            lent = self._placement.lend_to_lead(group) if is_a_save else contextlib.nullcontext()
            if self._member.is_lead and not own:
                with lent:
                    own, error = self._call(fn, call)
            return own

        outcome = self.remembered(call, lambda: next(filter(None, self._rounds.map(call, compute))))
        result, failure = outputs.unpack(outcome, self._device)
        if failure:
            raise error or _rebuild(call, **failure)
        return result

    def remembered(self, call: str, run: Callable[[], bytes]) -> bytes:
        """For a call that one worker cannot make alone. With state from the inner loop, it gets the job's result."""
        earlier = self._state.lead_results
        if not self._member.mid_step:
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

    def _call(self, fn: Callable[[], Any], call: str) -> tuple[bytes, Exception | None]:
        tracked = self._state.tracked
        before = fingerprint(tracked)
        try:
            with fork_rng(self._device), tracked.keeping_modes(), self._rounds.without_calls(call):
                result = fn()
            if changed := find_changed(before, fingerprint(tracked)):
                raise UsageError(
                    f"the fn of {call} changed the tracked {changed}, which the other members then lack. "
                    "Return the value, and store it on every member"
                )
            return outputs.pack((result, None), call), None
        except Exception as error:
            device_check.raise_pending_error(
                self._device
            )  # A CUDA error is this worker's own, and a successor does better.
            return outputs.pack((None, _describe(error)), call), error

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


def _rebuild(
    call: str, kinds: list[tuple[str, str]], args: tuple[Any, ...], attributes: dict[str, Any], trace: str
) -> Exception:
    """An error that the same `except` catches. Nothing is imported for it, and no `__init__` is run."""
    error = Exception()
    for name in kinds:
        if kind := find_class(name, Exception):
            with contextlib.suppress(TypeError):
                error = kind.__new__(kind)
                break
    error.args = args
    for key, value in attributes.items():
        setattr(error, key, value)
    error.add_note(f"The lead raised this in {call}:\n{trace}")
    return error
