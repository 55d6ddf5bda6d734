"""A resume proves itself: the steps that it does again must give the losses and the rates that the log has for them."""

import math
from collections.abc import Callable

from reknit.errors import ReplicaError
from reknit.recipe import UNTRACKED, unless_allowed
from reknit.training.rounds.logged_steps import OTHER_KERNELS, Logged
from reknit.training.state.progress import Progress
from reknit.training.state.variables import TRACK_IT, ScriptVariables
from reknit.training.step.metrics import RoundMetrics
from reknit.training.step.observer import Attempt, Committed, Observer
from reknit.wording import Message

_NEARLY_ZERO = 1e-4


class RedoneSteps(Observer):
    report_type = Logged | None

    def __init__(
        self,
        logged: dict[int, Logged],
        progress: Progress,
        variables: ScriptVariables,
        learning_rate: Callable[[], float | None],
        *,
        compares_losses: bool,
    ) -> None:
        """`logged` is filled in the member that loads a checkpoint.

        Dropout gives other losses for other micro-batches, and the log does not say how a rebatched step was cut.
        """
        self._compares_losses = compares_losses
        self._logged = logged
        self._progress = progress
        self._variables = variables
        self._learning_rate = learning_rate
        self._expected: Logged | None = None
        self._doubted: tuple[int, float] | None = None
        """The generation and the loss of a pass that is being done again, to see whether it repeats itself."""

    def report(self, attempt: Attempt) -> Logged | None:
        return None if self._progress.further_weights else self._logged.get(attempt.step)

    def judge(self, attempt: Attempt, reports: dict[int, Logged | None]) -> bool:
        self._expected = next(filter(None, reports.values()), None)
        return True

    def after_commit(self, attempt: Attempt, committed: Committed) -> None:
        """Another number of members sums in another order, and in 16 bits that soon shows in the loss."""
        expected = self._expected
        if expected and expected.tolerance and expected.world_size != committed.world_size:
            self._logged |= {step: each._replace(tolerance=OTHER_KERNELS) for step, each in self._logged.items()}

    def judge_sum(self, attempt: Attempt, metrics: RoundMetrics) -> bool:
        expected = self._expected
        doubted = self._doubted
        self._doubted = None
        if expected is None:
            return True
        if metrics.samples != expected.samples or not math.isfinite(metrics.loss):
            self._logged.clear()
        elif self._compares_losses and not _is_close(metrics.loss, expected.loss, expected.tolerance):
            if doubted is None or doubted[0] != attempt.group.generation:
                self._doubted = attempt.group.generation, metrics.loss
                return False
            if _is_close(metrics.loss, doubted[1], expected.tolerance / 100):
                raise self._refusal(attempt.step, "loss", metrics.loss, expected.loss)
            self._logged.clear()  # The script is random, so the log is no measure.
        elif expected.rate and (rate := self._learning_rate()) and not math.isclose(rate, expected.rate, rel_tol=1e-5):
            raise self._refusal(attempt.step, "learning rate", rate, expected.rate)
        return True

    def _refusal(self, step: int, what: str, now: float, before: float) -> ReplicaError:
        changed = self._variables.describe(self._variables.suspects())
        message = Message(
            "untracked-state",
            "after the resume, step {step} has the {what} {now}, but it had {before} before. If you have "
            "edited code or a configuration, launch with `--allow changes`. If not, the script has untracked state, "
            "which the resume has lost{changed}",
            TRACK_IT,
            step=step,
            what=what,
            now=f"{now:.9g}",
            before=f"{before:.9g}",
            changed=f". These variables change in the loop: {changed}" * bool(changed),
        )
        return ReplicaError(unless_allowed(UNTRACKED, message))


def _is_close(own: float, other: float, tolerance: float) -> bool:
    return math.isclose(own, other, rel_tol=tolerance, abs_tol=tolerance * _NEARLY_ZERO)
