"""`job.evaluate`: weighted means over a dataset, as one round or on this worker alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch

from reknit.core.effects import GroupBroken
from reknit.core.messages import Place
from reknit.core.partition import WorkSplit
from reknit.core.sampling import Purpose, Span, derive_seed
from reknit.core.scaling import require_count
from reknit.errors import UsageError
from reknit.training.checks.same_data import Listings, listings_of, warn_if_listings_differ
from reknit.training.context import Context
from reknit.training.data.fetching import Fetcher, FetchTask, length_of_dataset
from reknit.training.data.loader import Loader, fork_rng, seed_all, to_device
from reknit.training.metrics import MicroBatchResult, RoundMetrics, as_numbers, as_weight, fetch_numbers
from reknit.training.state.tracked import set_modes


class Evaluation:
    def __init__(
        self,
        context: Context,
        dataset: Any,
        fn: Callable[[Any], Mapping[str, Any]],
        micro_batch_size: int,
        collate_fn: Callable[[list[Any]], Any] | None,
        num_workers: int,
    ) -> None:
        require_count("micro_batch_size", micro_batch_size)
        require_count("num_workers", num_workers, least=0)
        self._context, self._dataset, self._fn = context, dataset, fn
        self._length, self._size = length_of_dataset(dataset, "job.evaluate"), int(micro_batch_size)
        self._count = -(-self._length // self._size)
        self._seed = derive_seed(context.seed, Purpose.EVALUATION)
        self._loader = Loader(Fetcher(dataset, collate_fn), dataset, num_workers, context.device)
        self._done: dict[int, MicroBatchResult] = {}
        """Kept through a regroup, since the weights do not change."""

    def run(self, *, together: bool) -> dict[str, float]:
        with fork_rng(self._context.device), closing(self._loader):
            results = self._in_a_round() if together else self._evaluate(range(self._count), lambda: None)
        return RoundMetrics(results).means

    def _in_a_round(self) -> list[MicroBatchResult]:
        rounds, listings = self._context.rounds, listings_of(self._dataset)
        while True:
            group = rounds.begin(Place.EVALUATION)
            try:
                own = self._evaluate(WorkSplit(group.members).assign(self._count)[group.rank], group.check)
                rounds.publish_position(waiting=True)
                parts = group.exchange(
                    "results",
                    (self._length, self._size, listings, own),
                    tuple[int, int, Listings, list[MicroBatchResult]],
                )
            except GroupBroken as error:
                rounds.drop_group(error)
                continue
            if len({part[:2] for part in parts}) > 1:
                raise UsageError("members gave job.evaluate different datasets: give each the whole, reknit shares it")
            warn_if_listings_differ([part[2] for part in parts], "members", self._context.warn)
            if rounds.commit():
                rounds.publish_position(place=Place.STEP)
                return [result for *_, results in parts for result in results]

    def _evaluate(self, positions: Sequence[int], check: Callable[[], None]) -> list[MicroBatchResult]:
        device = self._context.device
        missing = {position: self._samples_at(position) for position in positions if position not in self._done}
        tasks = (FetchTask(list(samples), [Span(0, samples)], self._seed) for samples in missing.values())
        with self._evaluating():
            for (position, samples), data in zip(missing.items(), self._loader.start(tasks, self._seed), strict=True):
                check()
                seed_all(derive_seed(self._seed, Purpose.MICRO_BATCH, position), device)
                self._done[position] = _as_result(position, len(samples), self._fn(to_device(data, device)))
                self._context.rounds.publish_position()
        results = [self._done[position] for position in positions]
        fetch_numbers(results)
        return results

    def _samples_at(self, position: int) -> range:
        return range(self._length)[position * self._size : (position + 1) * self._size]

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        tracked = self._context.state.tracked
        modes = [
            (part, part.training) for module in tracked.of_type(torch.nn.Module).values() for part in module.modules()
        ]
        for module in tracked.of_type(torch.nn.Module).values():
            module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            set_modes(modes)


def _as_result(position: int, samples: int, result: object) -> MicroBatchResult:
    if not isinstance(result, Mapping):
        raise UsageError(
            f"the fn of job.evaluate must return a dict such as {{'loss': loss}}, not a {type(result).__name__}"
        )
    values = dict(result)
    return MicroBatchResult(position, samples, as_weight(values.pop("weight", samples)), values=as_numbers(values))
