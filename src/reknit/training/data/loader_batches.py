"""Loads each step's micro-batches as a script's `DataLoader` would: each of its batches is one."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

from reknit.core.sampling import Cursor, Span
from reknit.errors import UsageError
from reknit.training.data.batches import Sampling
from reknit.training.data.changes import DatasetChanges
from reknit.training.data.fetching import FetchTask
from reknit.training.data.from_loader import take_apart
from reknit.training.data.loader import Loader
from reknit.training.data.map_style import MapStyleData
from reknit.training.data.outline import SAMPLER_RULES, Outline
from reknit.training.data.plan import BatchPlan
from reknit.training.state.progress import LaneCursor, Progress
from reknit.training.warn import WarnOnce


class LoaderData(MapStyleData):
    """The positions of a span are batches here. The cursor counts samples, so that a resume may cut them anew."""

    def __init__(
        self, loader: DataLoader[Any], plan: BatchPlan, seed: int, device: torch.device, warn: WarnOnce
    ) -> None:
        fetcher, processes = take_apart(loader, "job.steps")
        super().__init__(loader.dataset, plan, seed, device, warn)
        self._fetcher, self._loader = fetcher, Loader(fetcher, loader.dataset, processes, device)
        self._collate_fn, self._keeps_processes = loader.collate_fn, loader.persistent_workers
        self._sampling = Sampling(loader, seed, device)

    @property
    def counts_steps_cheaply(self) -> bool:
        return self._plan.wraps or self._sampling.is_regular

    def describe(self) -> dict[str, object]:
        return super().describe() | {"data_order": "loader"}

    def advance(self, progress: Progress, world_size: int, lanes: dict[int, LaneCursor]) -> None:
        super().advance(progress, world_size, lanes)
        progress.sampler_generators = self._sampling.generators_before(progress.cursor.epoch)

    def _follow_changes(self) -> DatasetChanges:
        sampling = self._sampling
        changes = DatasetChanges(self._dataset, self._collate_fn, self._seed, self._warn, sampling)
        sampling.dataset_epochs = changes.epochs
        return changes

    def _foresee_lengths(self, epochs: int) -> Iterable[int]:
        return map(self._limited, self._sampling.foresee_lengths(epochs))

    def _review_order(self, progress: Progress, *, is_further_pass: bool) -> None:
        is_begun = bool(progress.cursor.offset)
        if not is_further_pass:
            self._sampling.move_to(progress.cursor.epoch, progress.sampler_generators, is_begun=is_begun)

    def _take(self, cursor: Cursor, step: int, world_size: int) -> tuple[list[Span], Cursor]:
        if (position := self._sampling.of(cursor.epoch).beginning_at(cursor.offset)) is None:
            raise UsageError(
                f"the job has trained on {cursor.offset} samples of epoch {cursor.epoch}, and none of the DataLoader's "
                f"batches begins there now. {SAMPLER_RULES}"
            )
        spans, (epoch, position) = super()._take(Cursor(cursor.epoch, position), step, world_size)
        return spans, Cursor(epoch, position and self._sampling.of(epoch).edges[position])

    def _length_of(self, epoch: int) -> int:
        return self._limited(len(self._sampling.of(epoch)))

    def _limited(self, batches: int) -> int:
        return min(batches, self._plan.max_batches or batches)

    def _samples(self, spans: list[Span]) -> list[Span]:
        return [Span(epoch, self._sampling.of(epoch).samples(positions)) for epoch, positions in spans]

    def _task(self, piece: list[Span], may_batch: bool) -> FetchTask:
        ((epoch, positions),) = piece
        return self._sampling.of(epoch).task(epoch, positions.start, self._seed)

    def _outline(self, spans: list[Span], samples: int) -> Outline:
        batches = [(self._sampling.of(epoch).edges, at) for epoch, positions in spans for at in positions]
        sizes = [edges[at + 1] - edges[at] for edges, at in batches]
        return Outline(None, self._fingerprints(spans), self._listings, sizes)

    def _fingerprints(self, spans: list[Span]) -> dict[int, int]:
        return {epoch: self._sampling.of(epoch).fingerprint for epoch, _ in spans}
