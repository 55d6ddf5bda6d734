"""`job.evaluate` and `job.predict`: a function over a whole dataset, as one round or on this worker alone."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from msgspec import msgpack

from reknit.core.member import Member
from reknit.core.messages import Place
from reknit.core.partition import TreeSum, WorkSplit
from reknit.errors import UsageError
from reknit.training.comm.agreement import details_if_unequal
from reknit.training.comm.group import Group
from reknit.training.data.sequential import Description, SequentialData
from reknit.training.data.source import MicroBatch
from reknit.training.process.status import Status
from reknit.training.rng import fork_rng, seed_all
from reknit.training.rounds import outputs
from reknit.training.rounds.last_group import LastGroup
from reknit.training.rounds.placement import Placement
from reknit.training.rounds.rounds import Rounds
from reknit.training.state.tracked import TrackedObjects
from reknit.training.step.calls import SharedCalls
from reknit.training.step.metric_states import MetricStates
from reknit.training.step.metrics import MicroBatchResult, RoundMetrics, as_numbers, as_weight, fetch_results
from reknit.training.tensors import to_device
from reknit.training.warn import WarnOnce

T = TypeVar("T")

_ROUND_BYTES, _ROUND_BATCHES = 64 << 20, 256
"""The most that one round of `each_round` aims for."""
_Subtree = tuple[int, int, bytes]
"""The metrics' state over the micro-batches from the first number to before the second."""


class Peers(NamedTuple):
    """What it takes to share an evaluation out, inside a loop."""

    member: Member
    rounds: Rounds
    calls: SharedCalls
    placement: Placement
    after_round: Callable[[], None]


class Evaluation:
    def __init__(
        self,
        data: SequentialData,
        fn: Callable[[Any], Any],
        peers: Peers | LastGroup | None,
        tracked: TrackedObjects,
        status: Status,
        device: torch.device,
        warn: WarnOnce,
        *,
        is_bare: bool = False,
    ) -> None:
        """With `is_bare`, the caller sees to the modules' modes, to `no_grad` and to the batch's device."""
        self._is_bare = is_bare
        self.position = 0
        """That of the micro-batch which `fn` has been given."""
        self._data = data
        self._fn = fn
        self._peers = peers
        self._placement = peers.placement if isinstance(peers, Peers) else Placement()
        self._tracked = tracked
        self._status = status
        self._device = device
        self._warn = warn
        self._group: Group | None = None
        self._description: Any = isinstance(peers, Peers) and data.describe()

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
        """What `fn` returns for each micro-batch."""
        return itertools.chain.from_iterable(self.each_round(range(len(self)), first_count))

    def each_round(self, among: range, first_count: int) -> Iterator[list[Any]]:
        """The same for these micro-batches, in as many rounds as keep the memory bounded."""
        count = first_count
        while among:
            # After a round, every member knows the same group and the same sizes. Even shares leave nobody waiting.
            size = self._group.size if self._group else 1
            parts = self._outputs(among[: max(count - count % size, size)])
            yield outputs.unpack_all(parts, self._device)
            among = among[len(parts) :]
            count = min(_ROUND_BYTES // max(map(len, parts)), _ROUND_BATCHES)

    def read(self, positions: range) -> Iterator[tuple[Any, int]]:
        """For this worker alone: each batch and its position, with the generators seeded as they are for `fn`."""
        for batch in self._data.micro_batches(positions):
            seed_all(batch.seed, self._device)
            yield batch.data, batch.position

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
        return {} if self._placement.computes_in_step else results

    def _run(self, among: range, compute: Callable[[Sequence[int]], bytes], kind: Any, detail: str = "") -> list[Any]:
        """What each member has computed for its block of these micro-batches, in their order.

        `detail` goes into the round's label, so all members must have the same.
        """
        peers = self._peers
        caller = self._data.caller

        def evaluating(positions: Sequence[int]) -> bytes:
            if self._is_bare:
                return compute(positions)
            with self._tracked.keeping_modes(), torch.no_grad():
                for module in self._tracked.of_type(torch.nn.Module).values():
                    module.eval()
                return compute(positions)

        def own_block(group: Group, idle: tuple[int, ...] = ()) -> bytes:
            self._group = group
            with self._placement.sharing(group):
                block = WorkSplit(group.members, idle=idle).assign(len(among))[group.rank]
                return evaluating([among[at] for at in block])

        def together(peers: Peers) -> list[bytes]:
            def share(group: Group) -> bytes:
                own = own_block(group, peers.member.joining)
                self._require_same_data(group)
                return own

            shares = peers.rounds.map(caller, share, Place.EVALUATION, detail)
            peers.after_round()
            return shares

        with fork_rng(self._device):
            if isinstance(peers, LastGroup):
                if not (shares := peers.map(caller, own_block)):
                    self._group = None
                    shares = [evaluating(among)]
            elif peers and self._placement.computes_in_step:
                shares = msgpack.decode(peers.calls.remembered(caller, lambda: msgpack.encode(together(peers))))
            else:  # With state from the middle of a step, the others have made this call already.
                shares = together(peers) if peers and not peers.member.mid_step else [evaluating(among)]
        return [msgpack.decode(share, type=kind) for share in shares]

    def _require_same_data(self, group: Group) -> None:
        own = zlib.crc32(msgpack.encode(self._description))
        sums = dict(zip(group.members, group.exchange("dataset", own, int), strict=True))
        if descriptions := details_if_unequal(group, "description", sums, lambda: self._description, Description):
            self._data.require_same(list(descriptions.values()), self._warn)

    def _call(self, batch: MicroBatch) -> Any:
        self.position = batch.position
        result = self._fn(batch.data)
        if self._placement.computes_in_step and self._group is not None:
            self._group.check()  # A sharded model raises if its weights do not arrive, and `fn` may have caught that.
        return result

    def _micro_batches(self, positions: list[int]) -> Iterator[MicroBatch]:
        for batch in self._data.micro_batches(positions):
            if self._group is not None:
                self._group.check()
            seed_all(batch.seed, self._device)
            with self._placement.micro_batch():
                yield batch if self._is_bare else batch._replace(data=to_device(batch.data, self._device))
            self._status.update()

    def _join(self, metrics: MetricStates, subtrees: list[_Subtree]) -> dict[str, Any]:
        whole = TreeSum(len(self._data), metrics.merge)
        for start, stop, state in subtrees:
            whole.push(range(start, stop), outputs.unpack(state, self._device))
        ((_, total),) = whole.subtrees
        with fork_rng(self._device), torch.no_grad():
            return metrics.compute(total)


def _as_result(batch: MicroBatch, result: object, *, has_metrics: bool) -> MicroBatchResult:
    if not (isinstance(result, Mapping) or (has_metrics and result is None)):
        raise UsageError(
            f"the fn of job.evaluate must return a dict such as {{'loss': loss}}, not a {type(result).__name__}"
        )
    values = dict(result or {})
    weight = as_weight(values.pop("weight", batch.samples))
    return MicroBatchResult(batch.position, batch.samples, weight, values=as_numbers(values))
