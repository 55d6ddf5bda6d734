"""Notices what the inner loop writes into the modules, other than gradients.

Members run different micro-batches, and run them again after a fault. So such a write can make members differ, be
lost, or be made twice.
"""

from collections import Counter

from msgspec import Struct
from torch import Tensor

from reknit.errors import UsageError
from reknit.training.checks import is_review_step
from reknit.training.comm.group import Group
from reknit.training.reduce.buffers import Buffers
from reknit.training.state.attributes import Key
from reknit.training.state.checksums import checksums
from reknit.training.state.manager import StateManager
from reknit.training.warn import some_of

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked", "_u", "_v")
"""The ends of the names of BatchNorm's and spectral norm's buffers, for which one micro-batch is as good as all."""
_REVIEWS_OF_A_CACHE = 2
"""An attribute that changes in more reviews than this is not just a cache that is filling up."""


class Writes(Struct, array_like=True):
    """What one member saw of a step."""

    parameters: dict[str, int]
    """The checksums of those that may have been written."""
    rewritten: list[str]
    """Those that a later micro-batch left otherwise than the first."""
    buffers: list[str]


class ForwardWrites:
    def __init__(self, state: StateManager) -> None:
        self._state = state
        self._parameters: dict[str, Tensor] = {}
        self._versions: list[int] = []
        self._suspects: set[str] = set()
        """Parameters that have been written before. A write through `.data` shows only in a checksum."""
        self._before: dict[str, int] | None = None
        """In a review step, the checksum of every parameter."""
        self._after_first: dict[str, int] | None = None
        self._attributes: dict[Key, object] = {}
        self._reviews: Counter[Key] = Counter()
        self._copies: dict[str, Tensor] = {}

    def enter_inner_loop(self) -> None:
        self._parameters = {name: parameter for parameter, name in self._state.tracked.index().parameters.items()}
        self._versions = [parameter._version for parameter in self._parameters.values()]
        self._before = self._after_first = None
        if is_review_step(self._state.progress.step + 1):
            self._before, self._attributes = checksums(self._parameters), self._state.attributes.glances()

    def after_micro_batch(self) -> None:
        if self._after_first is None:
            self._after_first = self._find_written()

    def report(self, buffers: Buffers) -> Writes:
        written, first = self._find_written(), self._after_first or {}
        rewritten = [name for name, checksum in written.items() if first.get(name, checksum) != checksum]
        names = buffers.find_written() if rewritten or self._before is not None else []
        return Writes(written, rewritten, [name for name in names if not name.endswith(_STATISTICS)])

    def judge(self, reports: list[Writes], micro_batches: int) -> None:
        """`reports` are those of the members that had a micro-batch."""
        names = list(dict.fromkeys(name for each in reports for name in each.parameters))
        buffers = list(dict.fromkeys(name for each in reports for name in each.buffers))
        self._suspects.update(names)
        # Under a flag in a buffer, which is rewound, every micro-batch takes itself for the first.
        wrong = [name for each in reports for name in each.rewritten if each.buffers]
        wrong += [name for name in names if len({each.parameters.get(name) for each in reports} - {None}) > 1]
        if wrong:
            raise UsageError(
                f"in step {self._state.progress.step + 1}, the forward pass wrote to the parameter "
                f"{some_of(list(dict.fromkeys(wrong)))}, and each micro-batch wrote something else. If the layer "
                "sets itself up from its first batch, run one forward pass before the loop, on the same batch on "
                "every worker. Any other change to a parameter, such as max_norm's, belongs after optimizer.step()"
            )
        if names and self._before is not None:
            self._state.warn(
                f"the forward pass writes to the parameter {some_of(names)}. If that write depends on the batch, or "
                "gives another result when it is repeated, the weights will depend on the members and their faults. "
                "Run one forward pass before the loop if it sets the layer up, or else write after optimizer.step()",
                topic="written parameters",
            )
        if buffers and micro_batches > 1:
            self._state.warn(
                f"the forward pass writes to the buffer {some_of(buffers)}. Each micro-batch starts from the step's "
                "initial buffers, and only the first one's writes are kept, as DDP keeps rank 0's. If all must count, "
                "collect them with step.record(...) and update the buffer after the inner loop, or use one "
                "micro-batch for each step",
                topic="written buffers",
            )

    def share(self, group: Group, reports: list[Writes], owner: int) -> None:
        """Begin to hand out the written parameters, if some member had no micro-batch with which to write them."""
        names = (
            reports[owner].parameters if any(each.parameters != reports[owner].parameters for each in reports) else ()
        )
        self._copies = {name: self._parameters[name].detach().contiguous().clone() for name in names}
        for copy in self._copies.values():
            group.broadcast(copy, owner)

    def publish(self) -> None:
        while self._copies:
            name, copy = self._copies.popitem()
            self._parameters[name].detach().copy_(copy)
        if self._before is not None:
            self._review_attributes()

    def _find_written(self) -> dict[str, int]:
        if (before := self._before) is not None:
            return {name: each for name, each in checksums(self._parameters).items() if each != before[name]}
        pairs = zip(self._parameters.items(), self._versions, strict=True)
        due = {name: each for (name, each), version in pairs if each._version != version or name in self._suspects}
        return checksums(due) if due else {}

    def _review_attributes(self) -> None:
        attributes = self._state.attributes
        written = attributes.changed_since(self._attributes).keys() - attributes.pruned()
        attributes.written_by_inner_loop |= written
        self._reviews.update(written)
        if names := sorted(".".join(key) for key in written if self._reviews[key] > _REVIEWS_OF_A_CACHE):
            self._state.warn(
                f"the inner loop keeps changing the attribute {some_of(names)}, so it differs between members. That "
                "does no harm if nothing reads it later. But state that one micro-batch leaves for another makes the "
                "weights depend on the members and their faults: change it after the inner loop, "
                "or put it in the batch",
                topic="written attributes",
            )
