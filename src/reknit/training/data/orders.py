"""The order of an epoch's samples. Here are the plain ones and that of `order=`. A `DataLoader` has `sampler_order`."""

import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from reknit.core.sampling import Cursor, Purpose, Span, derive_seed, shuffled
from reknit.errors import UsageError
from reknit.training.data.epochs import Epochs, EpochTaker
from reknit.training.data.fetching import FetchTask, length_of_dataset
from reknit.training.data.outline import Outline
from reknit.training.data.same_data import spread
from reknit.training.rng import fork_rng, seed_all
from reknit.training.state.objects import Owners
from reknit.training.state.progress import Progress

_PROBES = 4096
"""How many of an epoch's indices go into its fingerprint. An order may be lazy, and have billions."""


class EpochOrder:
    """An epoch is a row of *positions*, which steps take in turn. A position is a sample, or a `DataLoader`'s batch."""

    name: str
    """Checkpoints store it."""
    is_regular = False
    """Every epoch has as many positions as the first."""
    sampler: Any = None
    takers: Sequence[EpochTaker] = ()

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.samplers: Owners = {}
        self.dataset_epochs = Epochs(None, seed)
        """The loop's own takes its place when the loop starts. A curriculum's length may depend on the epoch."""

    def move_to(self, progress: Progress, *, is_further_pass: bool) -> None:
        """Call this for each new epoch, and when the script has changed something. A further pass keeps its samples."""
        raise NotImplementedError

    def length(self, epoch: int) -> int:
        raise NotImplementedError

    def foresee_lengths(self, epochs: int) -> Iterable[int]:
        """This keeps nothing, since the script may change the order before an epoch comes."""
        raise NotImplementedError

    def task(self, piece: list[Span], may_batch: bool) -> FetchTask:
        """How to read the micro-batch at these positions."""
        raise NotImplementedError

    def position_of(self, cursor: Cursor) -> Cursor:
        """A job's cursor counts samples, so that a resume may cut them into batches anew."""
        return cursor

    def cursor_at(self, position: Cursor) -> Cursor:
        return position

    def samples(self, spans: list[Span]) -> list[Span]:
        """Where the samples at these positions stand in their epochs."""
        return spans

    def outline(self, spans: list[Span]) -> Outline:
        return Outline(self.length(spans[0].epoch), sizes=[sum(len(span.positions) for span in spans)])

    def note(self, progress: Progress) -> None:
        """After a step, put into `progress` what a joiner needs in order to find the same order."""


class PlainOrder(EpochOrder):
    """Every sample once, shuffled or in the dataset's own sequence."""

    is_regular = True

    def __init__(self, dataset: Any, seed: int, *, shuffle: bool) -> None:
        super().__init__(seed)
        self.name = "shuffled" if shuffle else "sequential"
        self._dataset = dataset
        self._shuffle = shuffle
        self._first_length = len(dataset)
        self._lengths: dict[int, int] = {}
        """The dataset's length when each epoch began."""

    def move_to(self, progress: Progress, *, is_further_pass: bool) -> None:
        epoch, offset = progress.cursor
        if not is_further_pass:
            self._lengths = {epoch: progress.epoch_length or self._first_length} if offset else {}
        if self.length(epoch) > len(self._dataset):
            raise UsageError(
                f"the dataset shrank from {self.length(epoch)} samples to {len(self._dataset)} in the middle of "
                f"epoch {epoch}. Change it when step.ends_epoch, and give job.steps epochs=N so that no step has two"
            )

    def length(self, epoch: int) -> int:
        if epoch not in self._lengths:
            self.dataset_epochs.set(epoch)
            self._lengths[epoch] = length_of_dataset(self._dataset)
        return self._lengths[epoch]

    def foresee_lengths(self, epochs: int) -> Iterable[int]:
        return itertools.repeat(self._first_length, epochs)

    def task(self, piece: list[Span], may_batch: bool) -> FetchTask:
        indices: list[int] = []
        for epoch, positions in piece:
            indices += shuffled(self._seed, epoch, self.length(epoch), positions) if self._shuffle else positions
        return FetchTask(indices, piece, self._seed, may_batch)

    def note(self, progress: Progress) -> None:
        progress.epoch_length = self._lengths.get(progress.cursor.epoch) if progress.cursor.offset else None


class _Drawn(NamedTuple):
    indices: Any
    fingerprint: int


class CustomOrder(EpochOrder):
    """The script's own, from `order=`."""

    name = "custom"

    def __init__(self, order: Callable[[int], Iterable[int]], seed: int, device: torch.device) -> None:
        super().__init__(seed)
        self._order = order
        self._device = device
        self._sets_epoch = False
        self._of = lru_cache(maxsize=3)(self._make)
        self._foresee_length = cache(lambda epoch: len(self._make(epoch).indices))

    def move_to(self, progress: Progress, *, is_further_pass: bool) -> None:
        self._sets_epoch = progress.loads_like_torch

    def length(self, epoch: int) -> int:
        return len(self._of(epoch).indices)

    def foresee_lengths(self, epochs: int) -> Iterable[int]:
        return map(self._foresee_length, range(epochs))

    def task(self, piece: list[Span], may_batch: bool) -> FetchTask:
        indices: list[int] = []
        for epoch, positions in piece:
            indices += map(operator.index, self._of(epoch).indices[positions.start : positions.stop])
        return FetchTask(indices, piece, self._seed, may_batch)

    def outline(self, spans: list[Span]) -> Outline:
        outline = super().outline(spans)
        outline.orders = {epoch: self._of(epoch).fingerprint for epoch, _ in spans}
        return outline

    def _make(self, epoch: int) -> _Drawn:
        with fork_rng(self._device):
            indices = self._call(epoch)
            if self._sets_epoch and EpochTaker.fits(indices):
                indices = self._call_for_sampler(indices, epoch)
            indices = _own_copy(indices)
        if not (length := len(indices)):
            raise UsageError(f"order({epoch}) returned no indices")
        probes = (indices[position] for position in spread(length, _PROBES))
        try:
            return _Drawn(indices, zlib.crc32(str([length, *map(operator.index, probes)]).encode()))
        except TypeError:
            raise UsageError(
                f"order({epoch}) must return integers, but the first is a {type(indices[0]).__name__}. "
                "Flatten a batch sampler with itertools.chain.from_iterable"
            ) from None

    def _call(self, epoch: int) -> Any:
        seed_all(derive_seed(self._seed, Purpose.ORDER, epoch), self._device)
        return self._order(epoch)

    def _call_for_sampler(self, sampler: Any, epoch: int) -> Any:
        """A second call shows whether `order` sees to the epoch: it may call `set_epoch`, or make a new sampler."""
        with (taker := EpochTaker(sampler)).noting_calls():
            again = self._call(epoch)
        if again is sampler and taker.scripts_call is None:
            sampler.set_epoch(epoch)
        return again


def _own_copy(indices: Any) -> Any:
    """A script may shuffle the same list again for the next epoch, while this one is still in use."""
    if isinstance(indices, torch.Tensor):
        return indices.cpu().numpy().copy()
    if isinstance(indices, np.ndarray):
        return indices.copy() if indices.flags.writeable else indices
    is_lazy = isinstance(indices, Sequence) and not isinstance(indices, list)
    return indices if is_lazy else list(indices)  # A sampler draws its random numbers only now.
