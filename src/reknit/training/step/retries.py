"""The reasons to do a pass again in which no worker is lost."""

from torch.optim import Optimizer

from reknit.training.reduce.gradients import GradientSum
from reknit.training.state.progress import Progress
from reknit.training.state.tracked import TrackedObjects
from reknit.training.step.metrics import RoundMetrics
from reknit.training.step.observer import Attempt, Observer
from reknit.training.step.passes import Passes


class LateGradients(Observer):
    """A gradient may come after its bucket's sum has begun. From then on, the sums wait for the backward pass."""

    report_type = bool

    def __init__(self, gradients: GradientSum) -> None:
        self._gradients = gradients

    def report(self, attempt: Attempt) -> bool:
        return self._gradients.has_late_gradient

    def judge(self, attempt: Attempt, reports: dict[int, bool]) -> bool:
        if any(reports.values()):
            self._gradients.overlaps = False
        return not any(reports.values())


class SwitchedParameters(Observer):
    """A micro-batch may choose which parameters to train, as PEFT's `set_adapter` does, and leave them so.

    Members then differ in `requires_grad`. So from the first such change on, the buckets do not go by that flag.
    """

    report_type = tuple[bool, bool]
    """Whether any flag has changed, and whether a parameter that has no bucket may have got a gradient."""

    def __init__(self, tracked: TrackedObjects, progress: Progress, gradients: GradientSum) -> None:
        self._tracked = tracked
        self._progress = progress
        self._gradients = gradients
        self._before: list[bool] = []

    def before_pass(self, step: int) -> None:
        self._gradients.takes_any = self._progress.switches_parameters
        self._before = self._flags()

    def report(self, attempt: Attempt) -> tuple[bool, bool]:
        after = self._flags()
        if len(after) != len(self._before) or after == self._before:
            return False, False
        groups = (group for each in self._tracked.of_type(Optimizer).values() for group in each.param_groups)
        updated = {each for group in groups for each in group["params"]}
        flags = zip(self._tracked.index().parameters, self._before, strict=True)
        return True, any(each.requires_grad and not (before or each in updated) for each, before in flags)

    def judge(self, attempt: Attempt, reports: dict[int, tuple[bool, bool]]) -> bool:
        if any(has_changed for has_changed, _ in reports.values()):
            self._gradients.takes_any = self._progress.switches_parameters = True
        return not any(is_missed for _, is_missed in reports.values())

    def _flags(self) -> list[bool]:
        return [] if self._gradients.takes_any else [each.requires_grad for each in self._tracked.index().parameters]


class WeightGuess(Observer):
    """The first step can only guess its weight. If a low guess makes a sum in float16 overflow, it is corrected."""

    report_type = float

    def __init__(self, passes: Passes, gradients: GradientSum) -> None:
        self._passes = passes
        self._gradients = gradients

    def report(self, attempt: Attempt) -> float:
        return self._passes.weight_per_sample

    def judge(self, attempt: Attempt, reports: dict[int, float]) -> bool:
        """The guesses differ if the group broke after only some members had corrected theirs."""
        if len(set(reports.values())) == 1:
            return True
        self._passes.weight_per_sample = max(reports.values())
        return False

    def judge_sum(self, attempt: Attempt, metrics: RoundMetrics) -> bool:
        if self._passes.has_no_guess and metrics.weight > 2 * attempt.expected_weight:
            attempt.group.confirm()  # The new guess outlasts this attempt, so stale bytes must not decide it.
            if self._gradients.has_overflowed():
                self._passes.weight_per_sample = metrics.weight / metrics.samples
                return False
        return True
