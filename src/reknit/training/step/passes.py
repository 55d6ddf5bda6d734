"""What the rounds of one step have in common. Most steps have one round, and others have further passes or a gather.

The first round to commit *opens* the step. That fixes its samples, and its rate of learning. From then on nobody joins,
leaves or saves until the step ends, since the script holds things in its variables that are in no tracked object.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from reknit.core.effects import Maintenance
from reknit.core.member import Member
from reknit.core.messages import Place
from reknit.core.partition import WorkSplit
from reknit.core.sampling import Purpose, derive_seed
from reknit.training.comm.group import Group
from reknit.training.data.source import BatchSource, Extras, MicroBatch, Share
from reknit.training.process.stopwatch import Stopwatch
from reknit.training.reduce.buffers import Buffers
from reknit.training.rng import seed_all
from reknit.training.state.progress import LaneCursor, Progress
from reknit.training.state.training_state import TrainingState
from reknit.training.step.metrics import RoundMetrics
from reknit.training.step.optimizer_hooks import OptimizerHooks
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
        self,
        member: Member,
        state: TrainingState,
        source: BatchSource,
        optimizers: OptimizerHooks,
        stopwatch: Stopwatch,
        *,
        seed: int,
        device: torch.device,
        exact: bool,
        computes_in_step: bool,
    ) -> None:
        self._member = member
        self._state = state
        self._progress = state.progress
        self._source = source
        self._optimizers = optimizers
        self._stopwatch = stopwatch
        self._seed = seed
        self._device = device
        # A lane of a stream is costly to move, so lanes are placed by hashing. Exact mode needs contiguous blocks.
        # But a sharded model sums one micro-batch of each member at a time, and those should be neighbours.
        self._no_split = WorkSplit(
            (), not (source.has_random_access or exact), exact and computes_in_step, is_bounded=exact
        )
        self.may_be_uneven = source.has_random_access and not (computes_in_step or source.plan.micro_batches_per_worker)
        """A slow member may be given a smaller share."""
        self.cuts_for_members = source.plan.rebatch and not exact
        self.keeps_samples = False
        """This is set once the script has shown that it reads a step's samples more than once."""
        self._reset()

    def _reset(self) -> None:
        self.step = self._progress.step + 1
        self.count = 0
        """How many of the step's passes have been committed."""
        self._world_size: int | None = None
        """The size of the world when the step was opened."""
        self._start: Progress | None = None
        """The progress before the first pass, which moves the job's own on."""
        self.buffers: Buffers | None = None
        """Those of the latest round."""
        self._kept: _Kept | None = None
        self._cut_for: tuple[float, ...] = ()
        self._is_cut = False
        """A round over the micro-batches has committed. The script may know them now, so they stay as they are."""
        self.has_used_the_model = False
        """A round of this step has shared out what each member has computed with the model."""
        self._last_draw = -1
        self._last_closure = 0

    def enter_step(self) -> None:
        self._reset()
        seed_all(derive_seed(self._seed, Purpose.BEFORE_STEP, self.step), self._device)
        self._state.enter_step()

    def enter_inner_loop(self) -> Buffers:
        """Call this before any of the step's rounds. Returns the buffers that each micro-batch starts from."""
        self._state.enter_inner_loop()
        self.buffers = Buffers(self._state.tracked.index())
        return self.buffers

    @property
    def is_open(self) -> bool:
        return self._world_size is not None

    @property
    def working(self) -> int:
        """For how many members the next round is made. A worker in a hidden join counts only from the step after."""
        return self._member.planned_size - len(self._member.joining)

    @property
    def place(self) -> Place:
        return Place.CALL if self.is_open else Place.STEP

    @property
    def label(self) -> str | None:
        return "began a further pass over the step" if self.count else "began the inner loop" if self.is_open else None

    @property
    def ends_epoch(self) -> bool | None:
        """For a stream, this is known only after the first pass."""
        progress = self._progress
        if self._start is not None:
            return progress.cursor.epoch > self._start.cursor.epoch
        return self._source.ends_epoch(progress, self._world_size or self.working)

    @property
    def is_last_step(self) -> bool:
        epoch = (self._start or self._progress).cursor.epoch
        return self._source.plan.is_complete(self.step, epoch + bool(self.ends_epoch))

    @property
    def weight_per_sample(self) -> float:
        """A guess for the next pass, from the same pass of the last step."""
        progress = self._progress
        return progress.further_weights.get(min(self.count, _LAST_GUESSED), progress.weight_per_sample)

    @weight_per_sample.setter
    def weight_per_sample(self, weight: float) -> None:
        if self.count:
            self._progress.further_weights[min(self.count, _LAST_GUESSED)] = weight
        else:
            self._progress.weight_per_sample = weight

    @property
    def has_no_guess(self) -> bool:
        further = self._progress.further_weights
        return min(self.count, _LAST_GUESSED) not in further if self.count else self.step == 1

    def share(self, group: Group, also: Extras = lambda assignment: []) -> Share:
        """This member's part of the step, with the seeds of the next pass."""
        split = self._split(group)
        self.keeps_samples |= bool(self.count)
        kept, changes = self._kept, self._source.changes
        if kept and kept.valid_for == (split, changes.count()) and not also(kept.share.assignment):
            changes.begin_reading()
            share = kept.share._replace(micro_batches=map(_copied, kept.micro_batches))
        else:
            progress = self._start or self._progress
            world_size = self._world_size or self.working
            with self._stopwatch.loading():
                share = self._source.share(progress, split, group.rank, also, world_size)
            if self.keeps_samples:
                share = share._replace(micro_batches=self._keeping(share, (split, changes.count())))
        share = share._replace(micro_batches=self._stopwatch.each_loaded(share.micro_batches))
        if draw := self._next_draw():
            reseeded = (each._replace(seed=derive_seed(each.seed, Purpose.PASS, draw)) for each in share.micro_batches)
            return share._replace(micro_batches=reseeded)
        return share

    def trial_micro_batch(self, group: Group) -> MicroBatch | None:
        """Call this before the step's first pass."""
        self._stopwatch.is_disturbed = True
        return self._source.trial_micro_batch(self._progress, group.rank, self._world_size or self.working)

    def open(self, world_size: int) -> None:
        """Call this when any of the step's rounds has committed."""
        if not self.is_open:
            self._world_size = world_size
            progress = self._progress
            scaling = self._source.plan.lr_scaling
            progress.ramp = scaling.advance(progress.ramp, world_size) if scaling else None
            self._optimizers.lr_factor = progress.ramp.factor if progress.ramp else 1.0

    def complete(self, world_size: int, metrics: RoundMetrics, lanes: dict[int, LaneCursor], due: Maintenance) -> None:
        """Call this when a pass has committed. The first one moves the job on by a step."""
        self.weight_per_sample = metrics.weight / metrics.samples or self.weight_per_sample
        self.open(world_size)
        self._is_cut = True
        if self.count:
            self._source.changes.pause_reading()
        else:
            self._start = copy.copy(self._progress)
            self._source.advance(self._progress, self._world_size or world_size, lanes)
            self._progress.step += 1
            self._member.complete_step(due)
        further = (self.count,) if self.count else ()
        seed_all(derive_seed(self._seed, Purpose.AFTER_STEP, self.step, *further), self._device)
        self.count += 1
        self._last_draw = self._next_draw()
        self._last_closure = self._optimizers.closure

    def complete_gather(self, world_size: int) -> None:
        self.open(world_size)
        self._is_cut = True
        self._source.changes.pause_reading()

    def _split(self, group: Group) -> WorkSplit:
        split = self._no_split._replace(members=group.members, idle=self._member.joining)
        working = split.working.members
        paces = self._state.timings.paces.of(working) if self.may_be_uneven else ()
        if self.cuts_for_members and not self._is_cut:
            self._cut_for = paces or (1.0,) * len(working)
        return split._replace(paces=paces, cut_for=self._cut_for)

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
