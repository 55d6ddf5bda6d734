"""Notices what the inner loop writes into the modules, other than gradients.

Members run different micro-batches, and run them again after a fault. So such a write can make members differ, be
lost, or be made twice.
"""

from collections import Counter
from collections.abc import Callable, Mapping

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from reknit.errors import UsageError
from reknit.recipe import UNTRACKED, unless_allowed
from reknit.training.checks import is_review_step
from reknit.training.comm.group import Group
from reknit.training.data.source import MicroBatch
from reknit.training.rounds.audit import Suspicion
from reknit.training.state.checksums import LazyChecksums
from reknit.training.state.data_flow import counts_toward_result
from reknit.training.state.guards import ShardedWeight
from reknit.training.state.module_attributes import ModuleAttributes, Snapshot
from reknit.training.state.module_index import ModuleIndex
from reknit.training.state.objects import Key
from reknit.training.state.serialize import DTYPES
from reknit.training.state.tracked import TrackedObjects
from reknit.training.step.observer import Attempt, Committed, Observer
from reknit.training.warn import some_of
from reknit.wording import Message

_SMALL = 4096
"""A layer that sets itself up from a batch writes a scale or a shift. These are cheap to read in every step."""
_REVIEWS_OF_A_CACHE = 2
"""An attribute that changes in more reviews than this is not just a cache that is filling up."""


class Writes(Struct, array_like=True):
    """What one member saw of a step."""

    parameters: dict[str, int]
    """The checksums of the parameters that may have been written."""
    set_up_twice: list[str]
    """Parameters written under a flag in a buffer. That is rewound, so every micro-batch takes itself for the first."""
    casts: dict[str, str]
    """The new dtypes of the parameters that were given one, as a quantized layer gives its bias that of its input."""


class ForwardWrites(Observer):
    report_type = Writes

    def __init__(
        self,
        tracked: TrackedObjects,
        attributes: ModuleAttributes,
        suspect: Callable[[Suspicion], None],
        *,
        refuses_counters: bool,
    ) -> None:
        self._refuses_counters = refuses_counters
        self._tracked = tracked
        self._attributes = attributes
        self._suspect = suspect
        self._index: ModuleIndex | None = None
        self._parameters: dict[str, Tensor] = {}
        self._flags: dict[str, torch.dtype] = {}
        """The buffers that have one element, other than a layer's statistics."""
        self._suspects: set[str] = set()
        """Parameters that are read in every step, since a write through `.data` shows only in a checksum."""
        self._versions: list[int] = []
        self._dtypes: dict[str, torch.dtype] = {}
        self._before: Mapping[str, int] | None = None
        """In a review step, the checksum of every parameter."""
        self._after_first: Mapping[str, int] | None = None
        self._attributes_before: Snapshot | None = None
        self._attributes_after: Snapshot | None = None
        self._has_run = False
        self._reviews: Counter[Key] = Counter()
        self._copies: dict[str, Tensor] = {}

    def before_pass(self, step: int) -> None:
        self._read_index()
        self._versions = [parameter._version for parameter in self._parameters.values()]
        is_review = is_review_step(step)
        self._dtypes = {name: each.dtype for name, each in self._parameters.items()} if is_review else {}
        self._before = LazyChecksums(self._parameters) if is_review else None
        self._after_first = None
        # A joiner's modules set themselves up in its own first step.
        self._attributes_before = self._attributes.take_snapshot() if is_review or not self._has_run else None

    def after_micro_batch(self, batch: MicroBatch) -> None:
        if self._after_first is None and not batch.is_extra:
            self._after_first = _checksums_of(self._candidates())
            self._has_run = True

    def report(self, attempt: Attempt) -> Writes:
        """All checksums are begun before any is read, so that they share one wait for the GPU."""
        if self._attributes_before is not None:
            self._attributes_after = self._attributes.take_snapshot()
        if not (last := _checksums_of(self._candidates())) and self._before is None:
            return Writes({}, [], {})
        buffers_before, buffers_after = attempt.buffers.checksums()
        written, first = (_changed(self._before or {}, each) for each in (last, self._after_first or {}))
        rewritten = [name for name, checksum in written.items() if first.get(name, checksum) != checksum]
        names = list(_changed(buffers_before, buffers_after)) if rewritten else []
        set_up_twice = [name for name in rewritten if any(self._is_guarded_by(name, buffer) for buffer in names)]
        dtypes = {name: self._parameters[name].dtype for name in written}
        casts = {name: str(dtype) for name, dtype in dtypes.items() if self._dtypes.get(name, dtype) != dtype}
        return Writes(written, set_up_twice, casts)

    def judge(self, attempt: Attempt, reports: dict[int, Writes]) -> bool:
        by_rank = list(reports.values())
        self._copies = {}
        if not any(each.parameters for each in by_rank):
            return True
        results = attempt.results_by_rank
        self._review([each for each, own in zip(by_rank, results, strict=True) if own], attempt.step)
        self._share(attempt.group, by_rank, attempt.first_rank)
        return True

    def after_commit(self, attempt: Attempt, committed: Committed) -> None:
        while self._copies:
            name, copy = self._copies.popitem()
            if (parameter := self._parameters[name]).dtype != copy.dtype:
                parameter.data = parameter.data.to(copy.dtype)
            parameter.detach().copy_(copy)
        if self._attributes_before and self._attributes_after:
            self._review_attributes(self._attributes_before, self._attributes_after)

    def _review(self, reports: list[Writes], step: int) -> None:
        """`reports` are those of the members that had a micro-batch."""
        names = list(dict.fromkeys(name for each in reports for name in each.parameters))
        self._suspects.update(names)
        wrong = [name for each in reports for name in each.set_up_twice]
        wrong += [name for name in names if len({each.parameters.get(name) for each in reports} - {None}) > 1]
        if wrong:
            raise UsageError(
                f"in step {step}, the forward pass wrote to the parameter "
                f"{some_of(list(dict.fromkeys(wrong)))}, and each micro-batch wrote something else. If the layer "
                "sets itself up from its first batch, run one forward pass before the loop, on the same batch on "
                "every worker. Any other change to a parameter, such as max_norm's, belongs after optimizer.step()"
            )
        names = [name for name in names if not any(name in each.casts for each in reports)]  # A cast can be repeated.
        if names and self._before is not None:
            self._suspect(Suspicion(f"the parameter {some_of(names)}", is_uneven=False))

    def _share(self, group: Group, reports: list[Writes], owner: int) -> None:
        """Begin to hand out the written parameters, if some member had no micro-batch with which to write them."""
        names = (
            reports[owner].parameters if any(each.parameters != reports[owner].parameters for each in reports) else ()
        )
        self._copies = {name: self._parameters[name].detach().contiguous().clone() for name in names}
        for name in self._copies.keys() & reports[owner].casts.keys():
            self._copies[name] = self._copies[name].to(DTYPES[reports[owner].casts[name]])
        for copy in self._copies.values():
            group.broadcast(copy, owner)

    def _read_index(self) -> None:
        if (index := self._tracked.index()) is self._index:
            return
        self._index = index
        self._parameters = {
            name: each for each, name in index.parameters.items() if not isinstance(each, ShardedWeight)
        }
        homes = {name: home for home, name in index.buffers.items() if not _keeps_statistics(home[0])}
        buffers = {name: getattr(*home) for name, home in homes.items()}
        self._flags = {name: buffer.dtype for name, buffer in buffers.items() if buffer.numel() == 1}
        flagged = set(map(_module_of, self._flags))
        self._suspects.update(
            name for name, each in self._parameters.items() if _module_of(name) in flagged and each.numel() <= _SMALL
        )

    def _is_guarded_by(self, parameter: str, buffer: str) -> bool:
        """A number in an outer module is more likely a counter than a flag."""
        if self._flags.get(buffer) in (torch.bool, torch.uint8):
            return parameter.startswith(f"{_module_of(buffer)}.")
        return buffer in self._flags and _module_of(parameter) == _module_of(buffer)

    def _candidates(self) -> dict[str, Tensor]:
        """The parameters that may have been written."""
        if self._before is not None:
            self._read_index()  # A layer may have made a new parameter in place of its old one.
            return self._parameters
        pairs = zip(self._parameters.items(), self._versions, strict=True)
        return {name: each for (name, each), version in pairs if each._version != version or name in self._suspects}

    def _review_attributes(self, before: Snapshot, after: Snapshot) -> None:
        self._reviews.update(written := self._attributes.note_inner_loop(before, after))
        if names := sorted(".".join(key) for key in written if self._reviews[key] > _REVIEWS_OF_A_CACHE):
            self._suspect(Suspicion(f"the attribute {some_of(names)}", is_uneven=False))
        modules = dict(self._tracked.index().modules) if self._refuses_counters else {}
        for path, name in (key for key in sorted(written) if self._reviews[key] > _REVIEWS_OF_A_CACHE):
            if type(getattr(modules.get(path), name, None)) is int and counts_toward_result(type(modules[path]), name):
                raise UsageError(unless_allowed(UNTRACKED, _counts_micro_batches(f"{path}.{name}")))


def _counts_micro_batches(name: str) -> Message:
    return Message(
        "written-attribute",
        "{inner_loop} keeps changing the attribute {name}, and computes with it. Members run different numbers of "
        "micro-batches, so the weights would depend on the members and their faults",
        "Change it after {inner_loop}, or put it in the batch",
        name=name,
    )


def _checksums_of(tensors: dict[str, Tensor]) -> Mapping[str, int]:
    return LazyChecksums(tensors) if tensors else {}


def _changed(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    return {name: checksum for name, checksum in after.items() if checksum != before.get(name)}


def _keeps_statistics(module: nn.Module) -> bool:
    """For BatchNorm's and spectral norm's buffers, one micro-batch is as good as all."""
    hooks = module._forward_pre_hooks.values()
    return isinstance(module, _NormBase | _SpectralNorm) or any(isinstance(hook, SpectralNorm) for hook in hooks)


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]
