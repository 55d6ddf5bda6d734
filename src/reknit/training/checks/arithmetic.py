"""`verify_every`: members compute some of each other's micro-batches too, to find a device that computes wrongly.

A wrong gradient is shared by all, so the audit of the weights cannot see it. `core.voting` decides who is wrong.
A member computes its extra micro-batch last, so a fault that begins in the middle of a step shows in that step.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from reknit.core import voting
from reknit.core.effects import GroupBroken
from reknit.core.messages import Verdict
from reknit.core.partition import Assignment
from reknit.core.voting import Result, Standing
from reknit.training.comm.group import Group
from reknit.training.context import Context
from reknit.training.data.loader import MicroBatch
from reknit.training.state.checksums import checksum

_MOST_DISPUTED = 2
"""One wrong member is in two disputes: over its own micro-batch, and over the one that it has checked."""


class SpotChecks:
    """The methods are in the order in which an attempt at a step calls them. Without `verify_every`, none is due."""

    def __init__(self, context: Context) -> None:
        self._context, self._every = context, context.verify_every or 0
        self._is_due = False
        self._step = self._rank = self._generation = 0
        self._watched: set[int] = set()
        self._results: dict[int, Result] = {}
        self._disputes: dict[int, list[Result]] = {}
        """From the last attempt of this same group. Every member now computes these micro-batches."""

    @property
    def results(self) -> list[Result]:
        return list(self._results.values())

    @property
    def reads_gradients(self) -> bool:
        return self._is_due or self._context.client.is_corrupt

    @property
    def wants_checkpoint(self) -> bool:
        """The first verified step is saved, so that there is one to go back to."""
        return self._is_due and not self._context.state.progress.verified

    def begin(self, group: Group, step: int, *, is_last_step: bool) -> None:
        progress = self._context.state.progress
        if progress.verified is None or not self._every:
            progress.verified = progress.step if self._every else None
        self._disputes = self._disputes if group.generation == self._generation else {}
        self._step, self._rank, self._generation = step, group.rank, group.generation
        self._watched, self._results = set(), {}
        self._is_due = bool(self._every) and (self._step % self._every == 0 or is_last_step)
        if self._is_due and group.size == 1:
            self._is_due = False
            self._context.warn("verify_every checks nothing while the job has only one worker")

    def choose_extras(self, assignment: Assignment) -> list[int]:
        if not self._is_due:
            return []
        checks = voting.spot_checks(assignment, self._step // self._every)
        self._watched = set(self._disputes) or {position for position in checks if position is not None}
        wanted = self._disputes or self._watched & {checks[self._rank]}
        return [position for position in wanted if position not in assignment[self._rank]]

    def note_inputs(self, batch: MicroBatch) -> None:
        if batch.position in self._watched:
            worker = self._context.client.worker
            self._results[batch.position] = Result(worker, batch.position, checksum(batch.data), gradient=0)

    def note_gradient(self, position: int, buckets: list[Tensor]) -> None:
        if self._context.client.is_corrupt and buckets:
            buckets[0].view(torch.uint8)[1:2].bitwise_xor_(1)
        if position in self._results:
            self._results[position] = self._results[position]._replace(gradient=checksum(buckets))

    def judge(self, members: Sequence[Standing], results: list[Result]) -> bool:
        """Return whether the step may be committed. If not, it is done again to settle a dispute."""
        earlier, self._disputes = self._disputes, {}
        if not earlier:
            self._disputes = dict(itertools.islice(voting.find_disputed(results).items(), _MOST_DISPUTED))
            return not self._disputes
        for position, first in earlier.items():
            odd = voting.judge_gradients([*first, *(each for each in results if each.position == position)])
            if odd is not None:
                raise GroupBroken(verdict=self._convict(members, odd, position))
        has_same_inputs = all(len({each.inputs for each in first}) == 1 for first in earlier.values())
        seen = "gave three different gradients" if has_same_inputs else "had different inputs on different workers"
        self._context.warn(
            f"verify_every can find no faulty device, because the script is not deterministic: one micro-batch {seen}. "
            "Look for a random generator that reknit does not seed, or for a use of the rank or the time"
        )
        return True

    def publish(self) -> None:
        if self._is_due:
            self._context.state.progress.verified = self._step

    def _convict(self, members: Sequence[Standing], odd: list[int], position: int) -> Verdict:
        verified = self._context.state.progress.verified or 0
        suspects = [member for member in members if member.worker in odd or not odd]
        if is_tainted := any(member.last_gradient > verified for member in suspects):
            self._context.checkpointer.set_aside(after=verified)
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
            reason += ". Code under `if job.is_lead` that draws random numbers or changes the loss would do this too"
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
