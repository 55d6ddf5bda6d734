"""What the rounds of one step have in common. Most steps have one round, and others have further passes or a gather.

The first round to commit *opens* the step. That fixes its samples, and its rate of learning. From then on nobody joins,
leaves or saves until the step ends, since the script holds things in its variables that are in no tracked object.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from reknit.core.messages import Place
from reknit.core.partition import WorkSplit
from reknit.core.sampling import Purpose, derive_seed
from reknit.training.comm.group import Group
from reknit.training.context import Context
from reknit.training.data.loader import Extras, MicroBatch, Share
from reknit.training.data.map_style import MapStyleData
from reknit.training.data.plan import BatchPlan
from reknit.training.data.streaming import StreamingData
from reknit.training.rng import seed_all
from reknit.training.state.progress import LaneCursor, Progress
from reknit.training.step.optimizer_hooks import OptimizerHooks
from reknit.training.step.pacing import Pacing
from reknit.training.tensors import tensors_in

_LAST_GUESSED = 8
"""All passes from this one on share one guess at their weight."""


class _Kept(NamedTuple):
    """This member's share of the step, so that a further round need not load it again."""

    valid_for: object
    share: Share
    micro_batches: list[MicroBatch]


class Passes:
    def __init__(
        self, context: Context, plan: BatchPlan, data: MapStyleData | StreamingData, optimizers: OptimizerHooks
    ) -> None:
        self._context, self._state, self._plan, self._data = context, context.state, plan, data
        self._optimizers = optimizers
        is_even = isinstance(data, StreamingData) or bool(context.rounds.sharded_models)
        self.pacing = Pacing(context, is_batch_fixed=not plan.micro_batches_per_worker, may_be_uneven=not is_even)
        self.keeps_samples = False
        """Is set once the script has shown that it reads a step's samples more than once."""
        self.enter_step()

    def enter_step(self) -> None:
        self.step = self._state.progress.step + 1
        self.count = 0
        """The passes that have been committed."""
        self._world_size: int | None = None
        """When the step was opened."""
        self._start: Progress | None = None
        """From before the first pass, which moves the job's own on."""
        self._kept: _Kept | None = None
        self._last_draw, self._last_closure = -1, 0

    @property
    def is_open(self) -> bool:
        return self._world_size is not None

    @property
    def working(self) -> int:
        """How many members share the next round. A worker in a hidden join counts only from the step after."""
        member = self._context.rounds.member
        return member.world_size - len(member.joining)

    @property
    def place(self) -> Place:
        return Place.CALL if self.is_open else Place.STEP

    @property
    def label(self) -> str | None:
        return "began a further pass over the step" if self.count else "began the inner loop" if self.is_open else None

    @property
    def ends_epoch(self) -> bool | None:
        """For a stream, this is known only after the first pass."""
        progress = self._state.progress
        if self._start is not None:
            return progress.cursor.epoch > self._start.cursor.epoch
        return self._data.ends_epoch(progress, self._world_size or self.working)

    @property
    def is_last_step(self) -> bool:
        epoch = (self._start or self._state.progress).cursor.epoch
        return self._plan.is_complete(self.step, epoch + bool(self.ends_epoch))

    @property
    def weight_per_sample(self) -> float:
        """A guess for the next pass, from the same pass of the last step."""
        progress = self._state.progress
        return progress.further_weights.get(min(self.count, _LAST_GUESSED), progress.weight_per_sample)

    @weight_per_sample.setter
    def weight_per_sample(self, weight: float) -> None:
        if self.count:
            self._state.progress.further_weights[min(self.count, _LAST_GUESSED)] = weight
        else:
            self._state.progress.weight_per_sample = weight

    @property
    def has_no_guess(self) -> bool:
        further = self._state.progress.further_weights
        return min(self.count, _LAST_GUESSED) not in further if self.count else self.step == 1

    def share(self, group: Group, also: Extras = lambda assignment: []) -> Share:
        """This member's part of the step, with the seeds of the next pass."""
        split = self._split(group)
        self.keeps_samples |= bool(self.count)
        kept, changes = self._kept, self._data.changes
        if kept and kept.valid_for == (split, changes.count()) and not also(kept.share.assignment):
            changes.begin_reading()
            share = kept.share._replace(micro_batches=map(_copied, kept.micro_batches))
        else:
            progress, world_size = self._start or self._state.progress, self._world_size or self.working
            share = self._data.share(progress, split, group.rank, also, world_size)
            if self.keeps_samples:
                share = share._replace(micro_batches=self._keeping(share, (split, changes.count())))
        if draw := self._next_draw():
            reseeded = (each._replace(seed=derive_seed(each.seed, Purpose.PASS, draw)) for each in share.micro_batches)
            return share._replace(micro_batches=reseeded)
        return share

    def open(self, world_size: int) -> None:
        """Call this when any of the step's rounds has committed."""
        if not self.is_open:
            progress, scaling, self._world_size = self._state.progress, self._plan.lr_scaling, world_size
            progress.ramp = scaling.advance(progress.ramp, world_size) if scaling else None
            self._optimizers.lr_factor = progress.ramp.factor if progress.ramp else 1.0

    def open_for_closure(self) -> None:
        """With a round that does no work, since state cannot be copied from the middle of an `optimizer.step`."""
        if not self.is_open:
            self._state.enter_inner_loop()
            rounds, label = self._context.rounds, "called optimizer.step(closure)"
            rounds.run(Place.STEP, label, lambda group: group.exchange("open", 0, int))
            self.open(rounds.working)

    def complete(self, world_size: int, lanes: dict[int, LaneCursor]) -> None:
        """Call this when a pass has committed."""
        context, progress = self._context, self._state.progress
        self.open(world_size)
        if self.count:
            self._data.changes.pause_reading()
        else:
            self._start = copy.copy(progress)
            self._data.advance(progress, self._world_size or world_size, lanes)
            progress.step += 1
        further = (self.count,) if self.count else ()
        seed_all(derive_seed(context.seed, Purpose.AFTER_STEP, self.step, *further), context.device)
        self.count, self._last_draw, self._last_closure = self.count + 1, self._next_draw(), self._optimizers.closure

    def complete_gather(self, world_size: int) -> None:
        self.open(world_size)
        self._data.changes.pause_reading()

    def _split(self, group: Group) -> WorkSplit:
        # A lane of a stream is costly to move, so lanes are placed by hashing. Exact mode needs contiguous blocks.
        # But a sharded model sums one micro-batch of each member at a time, and those should be neighbours.
        exact, rounds = self._context.exact, self._context.rounds
        hashed, in_turn = isinstance(self._data, StreamingData) and not exact, exact and bool(rounds.sharded_models)
        split = WorkSplit(group.members, hashed, in_turn, is_bounded=exact, idle=rounds.member.joining)
        return split._replace(paces=paces) if (paces := self.pacing.paces(split.working.members)) else split

    def _next_draw(self) -> int:
        """Numbers the sets of random numbers. A line search needs the same ones in each call of its closure."""
        is_same_closure = 0 != self._optimizers.closure == self._last_closure
        return self._last_draw + (not is_same_closure)

    def _keeping(self, share: Share, valid_for: object) -> Iterator[MicroBatch]:
        copies = []
        for batch in share.micro_batches:
            copies += [] if batch.is_extra else [_copied(batch)]
            yield batch
        self._kept = _Kept(valid_for, share, copies)


def _copied(batch: MicroBatch) -> MicroBatch:
    """The script may change a batch in place. `deepcopy` alone would copy the whole storage behind a slice."""
    clones: dict[int, Any] = {id(tensor): tensor.clone() for tensor in tensors_in(batch.data)}
    return batch._replace(data=copy.deepcopy(batch.data, clones))
