"""The two reasons to do a pass again in which no worker is lost."""

from reknit.training.reduce.gradients import GradientSum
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
