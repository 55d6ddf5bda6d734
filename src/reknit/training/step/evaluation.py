"""`job.evaluate` and `job.predict`: a function over a whole dataset, as one round or on this worker alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from msgspec import msgpack

from reknit.core.messages import Place
from reknit.core.partition import TreeSum, WorkSplit
from reknit.errors import UsageError
from reknit.training.comm.group import Group
from reknit.training.context import Context
from reknit.training.data.loader import MicroBatch
from reknit.training.data.sequential import Description, SequentialData
from reknit.training.rng import fork_rng, seed_all
from reknit.training.rounds import outputs
from reknit.training.step.calls import SharedCalls
from reknit.training.step.metric_states import MetricStates
from reknit.training.step.metrics import MicroBatchResult, RoundMetrics, as_numbers, as_weight, fetch_results
from reknit.training.tensors import to_device

T = TypeVar("T")

_ROUND_BYTES, _ROUND_BATCHES = 64 << 20, 256
"""The most that one round of `each_output` aims for."""
_Subtree = tuple[int, int, bytes]
"""The metrics' state over the micro-batches from the first number to before the second."""


class Evaluation:
    def __init__(
        self, context: Context, data: SequentialData, fn: Callable[[Any], Any], calls: SharedCalls | None
    ) -> None:
        """Outside the loop there are no `calls`."""
        self._context, self._data, self._fn, self._calls = context, data, fn, calls
        self._models = context.rounds.sharded_models if calls else None
        self._together = together = calls is not None and not context.rounds.member.mid_step
        self._group: Group | None = None
        self._description: Any = data.describe() if together else None

    def __len__(self) -> int:
        return len(self._data)

    def evaluate(self, metrics: MetricStates | None) -> dict[str, Any]:
        kept: dict[int, MicroBatchResult] = {}

        def compute(positions: Sequence[int]) -> bytes:
            done = self._reusable(kept)
            states = TreeSum(len(self._data), metrics.merge) if metrics else None
            for batch in self._micro_batches([at for at in positions if metrics or at not in done]):
                if metrics:
                    metrics.reset()
                with metrics.unsynchronised() if metrics else nullcontext():
                    done[batch.position] = _as_result(batch, self._call(batch), has_metrics=bool(metrics))
                if metrics and states:
                    states.push(range(batch.position, batch.position + 1), metrics.take())
            fetch_results(results := [done[position] for position in positions])
            subtrees = states.subtrees if states else []
            packed = [(span.start, span.stop, outputs.pack(state, "job.evaluate")) for span, state in subtrees]
            return msgpack.encode((results, packed))

        detail = f" with the metrics {metrics.names}" if metrics else ""
        shares = self._run(range(len(self)), compute, tuple[list[MicroBatchResult], list[_Subtree]], detail)
        means = RoundMetrics(result for results, _ in shares for result in results).means
        if not metrics:
            return means
        values = self._join(metrics, [subtree for _, subtrees in shares for subtree in subtrees])
        if twice := means.keys() & values.keys():
            raise UsageError(f"job.evaluate got {min(twice)!r} both from its fn and from its metrics: rename one")
        return means | values

    def predict(self) -> Any:
        return outputs.concatenate(list(map(outputs.unpack, self._outputs(range(len(self))))), self._data.caller)

    def each_output(self, first_count: int) -> Iterator[Any]:
        """What `fn` returns for each micro-batch. It takes as many rounds as keep the memory bounded."""
        start, count = 0, first_count
        while start < len(self):
            # After a round, every member knows the same group and the same sizes.
            count = max(count, self._group.size if self._group else 1)
            parts = self._outputs(range(start, min(start + count, len(self))))
            yield from (outputs.unpack(part, self._context.device) for part in parts)
            start, count = start + len(parts), min(_ROUND_BYTES // max(map(len, parts)), _ROUND_BATCHES)

    def _outputs(self, among: range) -> list[bytes]:
        kept: dict[int, bytes] = {}

        def compute(positions: Sequence[int]) -> bytes:
            done = self._reusable(kept)
            size = sum(len(done.get(position, b"")) for position in positions)
            for batch in self._micro_batches([at for at in positions if at not in done]):
                done[batch.position] = outputs.pack(self._call(batch), self._data.caller, batch.data)
                outputs.require_size(size := size + len(done[batch.position]), self._data.caller)
            return msgpack.encode([done[position] for position in positions])

        return [part for share in self._run(among, compute, list[bytes]) for part in share]

    def _reusable(self, results: dict[int, T]) -> dict[int, T]:
        """Results outlast a regroup, except a sharded model's: a group that breaks can deliver wrong weights."""
        return {} if self._models else results

    def _run(self, among: range, compute: Callable[[Sequence[int]], bytes], kind: Any, detail: str = "") -> list[Any]:
        """What each member has computed for its block of these micro-batches, in their order.

        `detail` goes into the round's label, so all members must have the same.
        """
        context, rounds, caller = self._context, self._context.rounds, self._data.caller

        def evaluating(positions: Sequence[int]) -> bytes:
            with context.state.tracked.keeping_modes(), torch.no_grad():
                for module in context.state.tracked.of_type(torch.nn.Module).values():
                    module.eval()
                return compute(positions)

        def work(group: Group) -> list[bytes]:
            self._group = group
            with self._models.sharing(group) if self._models else nullcontext():
                split = WorkSplit(group.members, idle=rounds.member.joining)
                own = evaluating([among[at] for at in split.assign(len(among))[group.rank]])
            rounds.publish_position(waiting=True)
            self._data.require_same(group.exchange("dataset", self._description, Description), context.warn)
            return outputs.all_gather(group, own, caller)

        def together() -> list[bytes]:
            with rounds.without_calls(f"the fn of {caller}"):
                return rounds.run(Place.EVALUATION, f"called {caller}{detail}", work)

        with fork_rng(context.device):
            if self._models and self._calls:
                shares = msgpack.decode(self._calls.remembered(caller, lambda: msgpack.encode(together())))
            else:
                shares = together() if self._together else [evaluating(among)]
        return [msgpack.decode(share, type=kind) for share in shares]

    def _call(self, batch: MicroBatch) -> Any:
        result = self._fn(batch.data)
        if self._models and self._group is not None:
            self._group.check()  # A sharded model raises if its weights do not arrive, and `fn` may have caught that.
        return result

    def _micro_batches(self, positions: list[int]) -> Iterator[MicroBatch]:
        for batch in self._data.micro_batches(positions):
            if self._group is not None:
                self._group.check()
            seed_all(batch.seed, self._context.device)
            with self._models.micro_batch() if self._models else nullcontext():
                yield batch._replace(data=to_device(batch.data, self._context.device))
            self._context.rounds.publish_position()

    def _join(self, metrics: MetricStates, subtrees: list[_Subtree]) -> dict[str, Any]:
        whole = TreeSum(len(self._data), metrics.merge)
        for start, stop, state in subtrees:
            whole.push(range(start, stop), outputs.unpack(state, self._context.device))
        ((_, total),) = whole.subtrees
        with fork_rng(self._context.device), torch.no_grad():
            return metrics.compute(total)


def _as_result(batch: MicroBatch, result: object, *, has_metrics: bool) -> MicroBatchResult:
    if not (isinstance(result, Mapping) or (has_metrics and result is None)):
        raise UsageError(
            f"the fn of job.evaluate must return a dict such as {{'loss': loss}}, not a {type(result).__name__}"
        )
    values = dict(result or {})
    weight = as_weight(values.pop("weight", batch.samples))
    return MicroBatchResult(batch.position, batch.samples, weight, values=as_numbers(values))
