"""Refuses the untracked state that is plain to see, so that the job need not lose a worker to find out.

`proofs` covers whatever bears on a loss. This adds what bears on none, such as an EMA, and comes sooner.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from reknit.errors import UsageError
from reknit.recipe import UNTRACKED, unless_allowed
from reknit.training.checks import is_review_step
from reknit.training.checks.weight_copies import WeightCopies
from reknit.training.comm.group import Group
from reknit.training.state import guards, schedulers
from reknit.training.state.checksums import checksums
from reknit.training.state.training_state import TrainingState
from reknit.training.state.variables import ScriptVariables
from reknit.training.step.observer import Observer
from reknit.training.tensors import identity, tensors_in
from reknit.wording import Message


class UntrackedState(Observer):
    def __init__(self, state: TrainingState, variables: ScriptVariables, mark: Callable[[Message], None]) -> None:
        """`mark` notes of the checkpoints that they lack something."""
        self._state = state
        self._tracked = state.tracked
        self._variables = variables
        self._mark = mark
        self._copies = WeightCopies(state.tracked, variables, self._is_in_state)
        self._is_due = True
        self._generation: int | None = None
        self._hook_id = RemovableHandle.next_id
        self._index = state.tracked.index()
        self._dataset_changes = 0
        self._lacking: dict[str, int] | None = None

    def enter_step(self, step: int) -> None:
        if self._lacking is None:
            self._lacking = self._checksums_of(self._tracked.lacking)
            self._copies.look(step - 1)

    def before_attempt(self, group: Group, step: int) -> None:
        self._is_due |= group.generation != self._generation
        self._generation = group.generation

    @guards.bypassed()
    def leave_step(self, step: int) -> None:
        is_due = self._is_due or is_review_step(step)
        self._is_due = False
        if found := self._find_changed_objects(is_due=is_due):
            _refuse(_stranded(found))
        if (is_due or self._copies.is_watching(step)) and (copy := self._copies.look(step)):
            _refuse(copy)
        if is_due:
            self._review_schedulers()
            self._review_wrapped_optimizers()

    @guards.bypassed()
    def before_save(self, is_final: bool) -> None:
        """An error here would lose the steps since the last checkpoint."""
        if found := self._state.find_stranded():
            self._mark(_stranded(found))
            self._is_due = True
        elif copy := self._copies.look(self._state.progress.step):
            self._mark(copy)
        if counters := self._variables.counters():
            self._state.progress.lost_counters = self._variables.describe(sorted(counters))

    def _find_changed_objects(self, *, is_due: bool) -> str | None:
        """What costs nothing to notice is looked at in every step."""
        index = self._tracked.index()
        changes = self._state.dataset.changes_seen
        if is_due or index is not self._index or changes != self._dataset_changes:
            found = self._state.find_stranded()
        else:
            found = self._state.attributes.find_new_hook() if RemovableHandle.next_id != self._hook_id else None
        self._index = index
        self._dataset_changes = changes
        self._hook_id = RemovableHandle.next_id
        return found

    def _review_schedulers(self) -> None:
        values = self._variables.read()
        for scheduler in schedulers.find_untracked(self._tracked, values.values()).values():
            problem = "the scheduler {name} was made in the loop, so a joiner or a resume would lack it"
            remedy = "Make it before the loop. A SequentialLR goes from one schedule to the next"
            name = self._variables.describe(path for path, each in values.items() if each is scheduler)
            _refuse(Message("untracked-scheduler", problem, remedy, name=name))
        if self._lacking and self._checksums_of(self._lacking) != self._lacking:
            problem = "the checkpoint has no state for {name}, so its schedule has started over"
            remedy = "Set it to where it was, in a function that you give to job.on_resume"
            _refuse(Message("lacking-scheduler", problem, remedy, name=min(self._lacking)))

    def _review_wrapped_optimizers(self) -> None:
        tracked = self._tracked.of_type(Optimizer).values()
        for name, wrapper in self._tracked.objects.items():
            for key, inner in getattr(wrapper, "__dict__", {}).items():
                if not issubclass(type(inner), Optimizer):
                    continue
                problem = "{name}.state_dict() leaves out {what}, so a joiner or a resume would lose that"
                if inner not in tracked and not self._is_in_state(_some_state(inner.state)):
                    remedy = "Track it as well, as in job.track(inner={name}.{key})"
                    what = f"the state of {name}.{key}"
                    _refuse(Message("untracked-inner-optimizer", problem, remedy, name=name, key=key, what=what))
                if isinstance(own := vars(wrapper).get("state"), dict) and not self._is_in_state(_some_state(own)):
                    remedy = "Add it to that class's state_dict() and load_state_dict()"
                    _refuse(Message("incomplete-state-dict", problem, remedy, name=name, what=f"{name}.state"))

    def _checksums_of(self, names: Iterable[str]) -> dict[str, int]:
        return checksums({name: self._tracked.objects[name].state_dict() for name in names})

    def _is_in_state(self, tensors: list[Tensor]) -> bool:
        """Whether what travels has these, or copies of them, other than as the modules' weights."""
        held: list[Tensor] = []
        for each in self._tracked.objects.values():
            if not isinstance(each, nn.Module):  # A further `state_dict` may cost a wait for the GPU, so stop early.
                held += tensors_in(each if isinstance(each, dict) else each.state_dict())
            if set(map(identity, tensors)) <= set(map(identity, held)):
                return True
        held += tensors_in(self._state.carried_values())
        held += [each for module in self._tracked.of_type(nn.Module).values() for each in _extra_tensors(module)]
        shapes = {each.shape for each in tensors}
        alike = dict(enumerate(each for each in held if each.shape in shapes))
        return set(checksums(dict(enumerate(tensors))).values()) <= set(checksums(alike).values())


def _refuse(message: Message) -> NoReturn:
    raise UsageError(unless_allowed(UNTRACKED, message))


def _stranded(change: str) -> Message:
    return Message(
        "stranded-change",
        "in the loop, {change}. A joiner or a resume would have it as it was when the loop began",
        "Make every hook, module and transform before the loop, and switch between them with an attribute that is a "
        "number, a string or a flag. Keep a large tensor in a tracked dict",
        change=change,
    )


def _some_state(state: dict[Any, Any]) -> list[Tensor]:
    """The tensors that an optimizer keeps for one of its parameters."""
    return next(filter(None, map(tensors_in, state.values())), [])


def _extra_tensors(module: nn.Module) -> list[Tensor]:
    """Those in a module's `state_dict` that are not its parameters."""
    return [each for each in tensors_in(module.state_dict(keep_vars=True)) if not isinstance(each, nn.Parameter)]
