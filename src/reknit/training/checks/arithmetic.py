"""`verify_every`: members compute some of each other's micro-batches too, to find a device that computes wrongly.

A wrong gradient is shared by all, so the audit of the weights cannot see it. `core.voting` decides who is wrong.
A member computes its extra micro-batch last, so a fault that begins in the middle of a step shows in that step.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from reknit.core import voting
from reknit.core.effects import GroupBroken, Maintenance
from reknit.core.messages import Verdict
from reknit.core.partition import Assignment
from reknit.core.voting import Result, Standing
from reknit.training.comm.group import Group
from reknit.training.data.source import MicroBatch
from reknit.training.process.client import Client
from reknit.training.reduce.gradients import GradientSum
from reknit.training.rounds.audit import Auditor
from reknit.training.state.checksums import checksum
from reknit.training.state.progress import Progress
from reknit.training.step.observer import Attempt, Committed, Observer
from reknit.training.step.passes import Passes
from reknit.training.warn import WarnOnce
from reknit.wording import Message

_MOST_DISPUTED = 2
"""One wrong member is in two disputes: over its own micro-batch, and over the one that it has checked."""


class SpotChecks(Observer):
    report_type = tuple[Standing, list[Result]]

    def __init__(
        self,
        every: int,
        client: Client,
        progress: Progress,
        passes: Passes,
        gradients: GradientSum,
        auditor: Auditor,
        set_aside_after: Callable[[int], None],
        warn: WarnOnce,
    ) -> None:
        self._every = every
        self._client = client
        self._progress = progress
        self._passes = passes
        self._gradients = gradients
        self._auditor = auditor
        self._set_aside_after = set_aside_after
        self._warn = warn
        self._is_due = False
        self._step = self._rank = self._generation = 0
        self._watched: set[int] = set()
        self._results: dict[int, Result] = {}
        self._disputes: dict[int, list[Result]] = {}
        """The disputed micro-batches of this same group's last attempt. Every member now computes them."""

    def before_attempt(self, group: Group, step: int) -> None:
        if self._progress.verified is None:
            self._progress.verified = self._progress.step
        if group.generation != self._generation:
            self._disputes = {}
        self._step = step
        self._rank = group.rank
        self._generation = group.generation
        self._watched = set()
        self._results = {}
        self._is_due = step % self._every == 0 or self._passes.is_last_step
        if self._is_due and group.size == 1:
            self._is_due = False
            self._warn("verify_every checks nothing while the job has only one worker")
        self._gradients.inspect = self._note_gradient if self._is_due or self._client.is_corrupt else None

    def extra_micro_batches(self, assignment: Assignment) -> list[int]:
        if not self._is_due:
            return []
        checks = voting.spot_checks(assignment, self._step // self._every)
        self._watched = set(self._disputes) or {position for position in checks if position is not None}
        wanted = self._disputes or self._watched & {checks[self._rank]}
        return [position for position in wanted if position not in assignment[self._rank]]

    def before_micro_batch(self, batch: MicroBatch) -> None:
        if batch.position in self._watched:
            self._results[batch.position] = Result(
                self._client.worker, batch.position, checksum(batch.data), gradient=0
            )

    def report(self, attempt: Attempt) -> tuple[Standing, list[Result]]:
        return self._auditor.standing, list(self._results.values())

    def maintenance_after(self, step: int) -> Maintenance:
        """The first verified step is saved, so that there is one to go back to."""
        return Maintenance.CHECKPOINT if self._is_due and not self._progress.verified else Maintenance.NOTHING

    def judge(self, attempt: Attempt, reports: dict[int, tuple[Standing, list[Result]]]) -> bool:
        """A dispute is settled by doing the pass again."""
        members = [standing for standing, _ in reports.values()]
        results = [result for _, each in reports.values() for result in each]
        earlier = self._disputes
        self._disputes = {}
        if not earlier:
            self._disputes = dict(itertools.islice(voting.find_disputed(results).items(), _MOST_DISPUTED))
            return not self._disputes
        for position, first in earlier.items():
            odd = voting.judge_gradients([*first, *(each for each in results if each.position == position)])
            if odd is not None:
                raise GroupBroken(verdict=self._convict(members, odd, position))
        has_same_inputs = all(len({each.inputs for each in first}) == 1 for first in earlier.values())
        seen = "gave three different gradients" if has_same_inputs else "had different inputs on different workers"
        self._warn(
            f"verify_every can find no faulty device, because the script is not deterministic: one micro-batch {seen}. "
            "Look for a random generator that reknit does not seed, or for a use of the rank or the time"
        )
        return True

    def after_commit(self, attempt: Attempt, committed: Committed) -> None:
        if self._is_due:
            self._progress.verified = self._step

    def before_save(self, is_final: bool) -> None:
        step = self._progress.step
        if is_final and (verified := self._progress.verified) is not None and verified < step:
            self._warn(f"the job ends with steps {verified + 1} to {step} not verified by verify_every")

    def _note_gradient(self, position: int, buckets: list[Tensor]) -> None:
        if self._client.is_corrupt and buckets:
            buckets[0].view(torch.uint8)[1:2].bitwise_xor_(1)
        if position in self._results:
            self._results[position] = self._results[position]._replace(gradient=checksum(buckets))

    def _convict(self, members: Sequence[Standing], odd: list[int], position: int) -> Verdict:
        verified = self._progress.verified or 0
        suspects = [member for member in members if member.worker in odd or not odd]
        is_tainted = any(member.last_gradient > verified for member in suspects)
        if is_tainted:
            self._set_aside_after(verified)
        names = " and ".join(f"worker {member.worker}" for member in suspects)
        seen = f"in step {self._step}, {names} computed"
        if odd:
            reason = f"{seen} another gradient for micro-batch {position} than the others did from the same inputs"
        else:
            reason = (
                f"{seen} different gradients for micro-batch {position} from the same inputs. One of their devices "
                "computes wrongly, and it takes a third worker to tell which"
            )
        if any(member.is_lead for member in suspects):
            hint = "Code under `if {is_lead}` that draws random numbers or changes the loss would do this too"
            reason += f". {self._warn.wording(Message('differing-lead', hint))}"
        return Verdict(
            generation=self._generation,
            step=self._step,
            reason=reason,
            odd=tuple(odd),
            is_tainted=is_tainted,
            sound_after=verified,
            is_arithmetic=True,
            may_start_over=verified <= self._every,
        )
