"""Sums a sharded model's gradients.

As soon as a backward pass has left a block, each member is sent its slice of that gradient, and adds it to its own sum.
Before the commit the sums go to the owners, and every member learns their norms. So nothing travels after the commit.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from reknit.core.partition import Assignment, UnorderedTreeSum
from reknit.errors import UsageError
from reknit.training import failpoints
from reknit.training.comm.group import Group
from reknit.training.failpoints import Failpoint
from reknit.training.reduce.gradients import CAUGHT_IN_BACKWARD, NOT_STEP_BACKWARD, SPARSE, GradientSum, Show
from reknit.training.sharding import moving
from reknit.training.sharding.layout import Layout, lay_out
from reknit.training.sharding.slices import REST, Ask, Kind, ShardedModels, Weights
from reknit.training.state.guards import ShardedGradient
from reknit.training.tensors import add_all


class ShardedGradients(GradientSum):
    def __init__(self, models: ShardedModels, *, exact: bool) -> None:
        self._models = models
        self._holdings = models.holdings
        self._exact = exact
        models.take_gradients = self._give
        models.serve_reduce = self._begin_reduce
        self._group: Group | None = None
        self._layout: object = None
        self._layouts: list[list[Layout]] = []
        """The layouts of each unit. The first also has the parameters that are not sharded."""
        self._leaves = 0
        self._backward: tuple[int, float] | None = None
        """During a backward pass, its micro-batch and the factor for its gradients."""
        self._backward_failed = False
        self._given: set[tuple[int, int]] = set()
        """The shards and the micro-batches, of all members, that have given a gradient."""
        self._sums: dict[nn.Parameter, _Sum] = {}
        self._finish_last: Callable[[], None] = lambda: None
        self._results: dict[nn.Parameter, Tensor] = {}
        self._show: Show | None = None

    @contextmanager
    def in_trial(self, group: Group, show: Show) -> Iterator[None]:
        self.begin(group, (), may_accumulate=False)
        self._show = show
        yield
        self._show = None
        self._models.finish()

    def begin(self, group: Group, assignment: Assignment, *, may_accumulate: bool) -> None:
        holdings = self._holdings
        for parameter in holdings.parameters:
            parameter.grad = None
        trainable = [each.requires_grad for each in holdings.parameters]
        if self._layout != (layout := (trainable, group.size)):
            whole = [each for shard, each in enumerate(holdings.parameters) if shard not in holdings.weights]
            units = [unit.parameters + whole * (number == REST) for number, unit in enumerate(self._models.units)]
            self._layouts = [
                lay_out((each for each in unit if each.requires_grad), lambda each: each.dtype, group.size)
                for unit in units
            ]
            self._layout = layout
            self.layout_checksum = zlib.crc32(bytes(trainable))
        self._group = group
        self._leaves = sum(map(len, assignment))
        self._given = set()
        self._sums = {}
        self._results = {}
        self._finish_last = lambda: None
        self._models.begin(group, is_training=True)

    def backward(self, loss: Tensor, factor: float, position: int, *, is_last: bool, is_extra: bool) -> Tensor | float:
        """Returns 0 in place of a sample of the gradient."""
        self._require_undisturbed()
        self._backward = position, factor
        try:
            loss.backward()  # type: ignore[no-untyped-call]
            self._give(REST, self._take_rest())
        except BaseException:
            self._backward_failed = True
            raise
        finally:
            self._backward = None
        return 0.0

    def flush(self) -> bytes:
        self._require_undisturbed()
        self._models.finish()
        cast(Group, self._group).check()
        self._finish_last()
        return b""  # Every member has seen which gradients the others gave.

    def reduce(self, group: Group, touched: list[bytes], factor: float) -> None:
        holdings = self._holdings
        everyone = range(group.size)
        given = {holdings.parameters[shard] for shard, _ in self._given}
        receivers = {
            each: holdings.owners[at] if (at := holdings.numbers[each]) in holdings.weights else everyone
            for each in given
        }
        own = {
            each: torch.empty(each.shape, dtype=each.dtype, device=each.device)
            for each in given
            if group.rank in receivers[each]
        }
        outgoing: list[list[Tensor]] = [[] for _ in everyone]
        incoming: list[list[Tensor]] = [[] for _ in everyone]
        for layout in (layout for unit in self._layouts for layout in unit):
            for rank, pieces in enumerate(layout.pieces):
                for parameter, in_parameter, _ in (piece for piece in pieces if piece.parameter in given):
                    if parameter in own:
                        incoming[rank].append(own[parameter].view(-1)[in_parameter])
                    if rank == group.rank:
                        total = self._sums.pop(parameter).finish()
                        total = total if factor == 1.0 else total.mul_(factor)
                        for receiver in receivers[parameter]:
                            outgoing[receiver].append(total)
        moving.swap(group, outgoing, incoming, Failpoint.DELIVER)
        self._results = own | self._with_norms(group, {each: own.get(each) for each in given})

    def has_overflowed(self) -> bool:
        halves = (each for each in self._results.values() if each.dtype is torch.float16)
        return not all(each.norm().isfinite() for each in halves)

    def publish(self) -> bool:
        results = self._results
        self._results = {}
        for parameter, gradient in results.items():
            parameter.grad = (
                gradient if isinstance(gradient, ShardedGradient) else torch.empty_like(parameter).copy_(gradient)
            )
        return bool(results)

    def close(self) -> None:
        self._group = None
        self._sums = {}
        self._results = {}
        self._finish_last = lambda: None

    def _take_rest(self) -> Weights:
        gradients = {}
        for parameter in (each for layout in self._layouts[REST] for each in layout.parameters):
            used = self._models.rest.get(parameter, parameter)
            if used.grad is not None:
                gradients[parameter] = used.grad
                used.grad = None
        return gradients

    def _give(self, unit: int, gradients: Weights) -> None:
        if self._backward is None:
            if gradients:
                raise UsageError(NOT_STEP_BACKWARD)
            return  # This is `torch.autograd.grad`.
        if not self._layouts[unit]:
            return
        numbers = self._holdings.numbers
        (position, factor) = self._backward
        for parameter, gradient in gradients.items():
            if gradient.is_sparse:
                raise UsageError(SPARSE.format(self._holdings.names[numbers[parameter]]))
            if self._show:
                self._show(self._holdings.names[numbers[parameter]], gradient)
        if self._show:
            return
        with self._models.unless_broken():
            asks = self._models.ask(Ask(Kind.REDUCE, unit, position, [numbers[each] for each in gradients]))
            self._begin_reduce(asks, gradients, factor)

    def _begin_reduce(self, asks: list[Ask], gradients: Weights | None = None, factor: float = 1.0) -> None:
        """One sum is under way at a time, beside the gather of the next block."""
        group = cast(Group, self._group)
        givers = [ask for ask in asks if ask.given]
        if not givers:
            return
        self._note(givers)
        self._finish_last()
        rows = {}
        begun = []
        for layout in self._layouts[givers[0].unit]:
            rows[layout] = into = torch.empty(len(givers), layout.width, dtype=layout.dtype, device=group.device)
            sent = _weighted(layout, gradients, factor, group.device) if gradients else into.new_empty(0)
            sizes = [layout.width * bool(ask.given) for ask in asks], [len(sent) // group.size] * group.size
            begun.append(group.all_to_all(into.view(-1), sent, *sizes) if group.size > 1 else None)
            rows[layout] = into if group.size > 1 else sent.view(1, -1)
        failpoints.reach(Failpoint.ALL_REDUCE)

        def finish() -> None:
            self._finish_last = lambda: None
            group.wait_for(begun)
            for layout, arrived in rows.items():
                for parameter, _, in_slice in layout.pieces[group.rank]:
                    for ask, row in zip(givers, arrived, strict=True):
                        if self._holdings.numbers[parameter] in (ask.given or ()):
                            total = self._sums.setdefault(parameter, _Sum(self._leaves if self._exact else 0))
                            total.add(ask.position, row[in_slice])

        self._finish_last = finish

    def _note(self, givers: list[Ask]) -> None:
        given = {(shard, ask.position) for ask in givers for shard in ask.given or ()}
        if self._exact and (twice := given & self._given):
            raise UsageError(
                f"{self._holdings.names[min(twice)[0]]} got two gradients in one backward pass, which exact mode "
                "cannot sum in a sharded model. Use activation checkpointing with use_reentrant=False"
            )
        self._given |= given

    def _with_norms(self, group: Group, gradients: dict[nn.Parameter, Tensor | None]) -> dict[nn.Parameter, Tensor]:
        """The norms are taken as `clip_grad_norm_` takes them, which gives the bits of an unsharded job."""
        numbers = self._holdings.numbers
        sharded = {each: gradient for each, gradient in gradients.items() if numbers[each] in self._holdings.weights}
        held = {numbers[each]: gradient for each, gradient in sharded.items() if gradient is not None}
        norms = [each.double() for each in torch._foreach_norm(list(held.values()), 2.0)] if held else []
        own = dict(zip(held, torch.stack(norms).tolist() if held else (), strict=True))
        known = {shard: norm for each in group.exchange("norms", own, dict[int, float]) for shard, norm in each.items()}
        on_host = torch.tensor([known[numbers[each]] for each in sharded], dtype=torch.float64)
        on_device = on_host.to(group.device, non_blocking=True)
        return {
            each: ShardedGradient.of(each, gradient, norm.to(each.dtype.to_real(), copy=True))
            for (each, gradient), norm in zip(sharded.items(), on_device, strict=True)
        }

    def _require_undisturbed(self) -> None:
        if self._backward_failed:
            raise UsageError(CAUGHT_IN_BACKWARD)
        if self._take_rest():
            raise UsageError(NOT_STEP_BACKWARD)


class _Sum:
    """The sum of one member's slice of one gradient. With `leaves`, it is summed in the order of exact mode."""

    def __init__(self, leaves: int) -> None:
        self._tree = UnorderedTreeSum(leaves, Tensor.add_) if leaves else None
        self._total: Tensor | None = None

    def add(self, position: int, part: Tensor) -> None:
        if self._tree is not None:
            self._total = part.new_zeros(()).expand_as(part)
            self._tree.push(position, part.clone())
        else:
            self._total = part.clone() if self._total is None else self._total.add_(part)

    def finish(self) -> Tensor:
        total = cast(Tensor, self._total)
        return total if self._tree is None else self._tree.finish(lambda: total.new_zeros(total.shape))


def _weighted(layout: Layout, gradients: Weights, factor: float, device: torch.device) -> Tensor:
    """Apply `factor` exactly as `Gradients` does. Where there is no gradient, the result is never read."""
    flat = torch.empty(layout.length, dtype=layout.dtype, device=device)
    pairs = [(view, gradients[each].to(view)) for each, view in layout.views(flat).items() if each in gradients]
    if flat.is_cpu:
        for view, gradient in pairs:
            torch.mul(gradient, factor, out=view)
    elif pairs:
        flat.zero_()
        add_all([view for view, _ in pairs], [gradient for _, gradient in pairs], factor)
    return flat
