"""`job.evaluate`: weighted means over a dataset, as one round or on this worker alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch

from reknit.core.effects import GroupBroken
from reknit.core.messages import Place
from reknit.core.partition import WorkSplit
from reknit.errors import UsageError
from reknit.training.context import Context
from reknit.training.data.loader import fork_rng, seed_all, to_device
from reknit.training.data.sequential import Description, SequentialData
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
        self._context, self._fn = context, fn
        self._data = SequentialData(
            dataset, micro_batch_size, collate_fn, num_workers, context.seed, context.device, "job.evaluate"
        )
        self._done: dict[int, MicroBatchResult] = {}
        """Kept through a regroup, since the weights do not change."""

    def run(self, *, together: bool) -> dict[str, float]:
        with fork_rng(self._context.device), closing(self._data):
            results = self._in_a_round() if together else self._evaluate(range(len(self._data)), lambda: None)
        return RoundMetrics(results).means

    def _in_a_round(self) -> list[MicroBatchResult]:
        rounds, description = self._context.rounds, self._data.describe()
        while True:
            group = rounds.begin(Place.EVALUATION)
            try:
                own = self._evaluate(WorkSplit(group.members).assign(len(self._data))[group.rank], group.check)
                rounds.publish_position(waiting=True)
                parts = group.exchange("results", (description, own), tuple[Description, list[MicroBatchResult]])
            except GroupBroken as error:
                rounds.drop_group(error)
                continue
            self._data.require_same([part[0] for part in parts], self._context.warn)
            if rounds.commit():
                rounds.publish_position(place=Place.STEP)
                return [result for _, results in parts for result in results]

    def _evaluate(self, positions: Sequence[int], check: Callable[[], None]) -> list[MicroBatchResult]:
        device = self._context.device
        missing = [position for position in positions if position not in self._done]
        with self._evaluating():
            for batch in self._data.micro_batches(missing):
                check()
                seed_all(batch.seed, device)
                result = self._fn(to_device(batch.data, device))
                self._done[batch.position] = _as_result(batch.position, batch.samples, result)
                self._context.rounds.publish_position()
        results = [self._done[position] for position in positions]
        fetch_numbers(results)
        return results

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
