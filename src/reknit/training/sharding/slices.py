"""The passes over a sharded model. Each member keeps a slice of every block's weights, which is a copy from the owners.

A gather needs all members, but they have different numbers of micro-batches. So before each collective they exchange
what they *ask* for. Those that compute must ask for the same, and the others serve them until all have come to the end
of a micro-batch, or of their shares. An embedding or a head is gathered `on_demand`, and is served before any other
ask. Whatever else is in no block, or in several, is gathered once for the whole round.

The slices of the `frozen` weights come from their files, and are kept from step to step.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from reknit.core import placement
from reknit.core.effects import GroupBroken
from reknit.errors import UsageError
from reknit.training import failpoints
from reknit.training.comm.group import Group
from reknit.training.failpoints import Failpoint
from reknit.training.rounds.placement import RunRound
from reknit.training.sharding import fsdp, moving, on_demand
from reknit.training.sharding.frozen import FrozenWeights
from reknit.training.sharding.holdings import Holdings
from reknit.training.sharding.layout import Layout, Piece, lay_out
from reknit.training.sharding.request import ModelOptions
from reknit.training.state import guards
from reknit.training.state.checksums import checksums
from reknit.training.warn import some_of
from reknit.wording import Message

Weights = dict[nn.Parameter, Tensor]
REST = 0
"""The number of the unit that has all that is in no block."""
_COPIES_OF_A_BLOCK = 3
"""One as it has arrived, FSDP2's copy of that, and the next block."""


class Kind(IntEnum):
    GATHER = 0
    REDUCE = 1
    PAUSE = 2
    """The member is at the end of a micro-batch."""
    DONE = 3


class Ask(NamedTuple):
    kind: Kind
    unit: int = REST
    position: int = 0
    """For REDUCE, the micro-batch's position."""
    given: list[int] | None = None
    """For REDUCE, the shards for which the member has a gradient."""


class Unit(NamedTuple):
    name: str
    parameters: list[nn.Parameter]


class ShardedModels:
    def __init__(
        self,
        holdings: Holdings,
        frozen: FrozenWeights,
        models: dict[nn.Module, ModelOptions],
        device: torch.device,
        undo: ExitStack,
    ) -> None:
        self.holdings = holdings
        self._frozen = frozen
        self._on_demand: dict[int, on_demand.OnDemand] = {}
        self._device = device
        self.take_gradients: Callable[[int, Weights], None] = lambda unit, gradients: None
        """This is given a block's gradients, during a backward pass."""
        self.serve_reduce: Callable[[list[Ask]], None] = lambda asks: None
        self.units = [Unit("the rest of the model", [])]
        self._dtypes: dict[nn.Parameter, torch.dtype] = {}
        self._watched: set[int] = set()
        """The units that a step has been seen to leave as they were."""
        self._resets = [self._apply_fsdp(model, options, undo) for model, options in models.items()]
        self._slots = [slot for model in models for slot in fsdp.slots_of(model, self.units[REST].parameters)]
        self.working_bytes = self._count_working_bytes()
        self._slices: list[dict[Layout, Tensor]] = []
        """This member's slices of each unit. They are good for one group, and until the next update."""
        self._frozen_slices: list[dict[Layout, Tensor]] = []
        self._frozen_for: object = None
        """The rank, the size and the shards for which they were read."""
        self._group: Group | None = None
        self.rest: dict[nn.Parameter, nn.Parameter] = {}
        """During a round, what the micro-batches use for the weights that are in no block."""
        self._is_computing = self._is_training = False
        self._run_round: RunRound | None = None
        """This is set during `in_lockstep`."""
        self._served: Callable[[], object] = lambda: None

    def forget_slices(self) -> None:
        self._slices = []

    def begin(self, group: Group, *, is_training: bool) -> None:
        """Begin a round's work. If the group breaks, a micro-batch raises `GroupBroken`.

        But in training it goes on with zeros, since no exception can be taken out of the script's inner loop.
        """
        self._group = group
        self._is_training = is_training
        self.rest = {}
        self._served = lambda: None
        with self.unless_broken():
            self._refresh(group)
            self.rest = self._as_parameters(self._begin_gather(group, REST)())

    def finish(self) -> None:
        """Call this when this member's share has ended."""
        self._serve(Kind.DONE)
        self._group = None
        self.rest = {}
        self._served = lambda: None

    @contextmanager
    def sharing(self, group: Group) -> Iterator[None]:
        """For the work of a round without gradients."""
        self.begin(group, is_training=False)
        yield
        self.finish()

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        with self._computing():
            require_unwritten = self._watch(REST, self.rest)
            yield
            require_unwritten()
        self._serve(Kind.PAUSE)

    @contextmanager
    def in_lockstep(self, run_round: RunRound) -> Iterator[None]:
        """For forward passes that all members make alike, and cannot make again. Each gather is a round of its own."""
        self.rest = self._as_parameters(self._gather_as_round(run_round, REST))
        self._run_round = run_round
        try:
            with self._computing():
                yield
        finally:
            self.rest = {}
            self._run_round = None

    def ask(self, own: Ask) -> list[Ask]:
        """Returns what every member asks for."""
        while True:
            asks = cast(Group, self._group).exchange("ask", own, Ask)
            urgent = [each[:2] for each in asks if each.kind < Kind.PAUSE and each.unit in self._on_demand]
            if urgent:
                asks = [each if each[:2] == min(urgent) else Ask(Kind.PAUSE) for each in asks]
            if not urgent or own[:2] == min(urgent) or own.kind >= Kind.PAUSE:
                break
            self._serve_first(asks)
        wanted = {(each.kind, each.unit): rank for rank, each in enumerate(asks) if each.kind < Kind.PAUSE}
        if len(wanted) > 1:
            members = cast(Group, self._group).members
            verbs = ("needs the weights of", "has the gradient of")
            deeds = (
                f"worker {members[at]} {verbs[kind]} {self.units[unit].name}" for (kind, unit), at in wanted.items()
            )
            raise UsageError(
                f"{' while '.join(deeds)}. In a sharded model, all micro-batches must go through the same blocks in "
                "the same order. Make what a micro-batch may skip a part of a larger block, or shard only the optimizer"
            )
        return asks

    @contextmanager
    def unless_broken(self) -> Iterator[None]:
        try:
            yield
        except GroupBroken as error:
            if not self._is_training:
                raise
            cast(Group, self._group).fail(error.failure)

    def _apply_fsdp(self, model: nn.Module, options: ModelOptions, undo: ExitStack) -> Callable[[], None]:
        weights = [each for each in model.parameters() if isinstance(each, guards.ShardedWeight)]
        self._dtypes |= {each: (each.is_floating_point() and options.dtype) or each.dtype for each in weights}
        for norm in (each for each in model.modules() if isinstance(each, _BatchNorm)):
            # Its kernels take an input of lower precision, but need the weights in the dtype of the running statistics.
            self._dtypes |= {each: each.dtype for each in norm.parameters()}
        names = {module: name for name, module in model.named_modules()}
        homes: dict[nn.Parameter, set[nn.Module | None]] = {each: set() for each in weights}
        for parameter, block in _uses(model, None, set(options.blocks)):
            homes.get(parameter, set()).add(block)
        blocks = []
        for module in options.blocks:
            if own := [each for each in module.parameters() if homes.get(each) == {module}]:
                unit = len(self.units)
                self.units.append(Unit(names[module], own))
                ask = partial(self._ask_for, unit)
                take = partial(self._take, unit)
                blocks.append(fsdp.Block(module, own, ask, take, partial(self._watch, unit)))
        uses = Counter(parameter for parameter, _ in _uses(model, None, set()))
        block_size = max((sum(each.numel() for each in block.parameters) for block in blocks), default=math.inf)
        for module in on_demand.find(names, lambda each: homes.get(each) == {None} and uses[each] == 1, block_size):
            self._add_on_demand(module, names[module], weight := cast(nn.Parameter, module.weight))
            homes[weight] = {module}
        self.units[REST].parameters.extend(each for each in weights if len(homes[each]) > 1 or None in homes[each])
        return fsdp.apply(model, blocks, options.dtype, self._device, undo)

    def _add_on_demand(self, module: nn.Module, name: str, weight: nn.Parameter) -> None:
        unit = len(self.units)
        self.units.append(Unit(name, [weight]))
        self._on_demand[unit] = on_demand.OnDemand(
            module,
            self._dtypes[weight],
            gather=lambda: self._ask_for(unit)()[weight],
            give=lambda gradient: self._take(unit, {weight: gradient}),
            watch=lambda gathered: self._watch(unit, {weight: gathered}),
        )

    def _count_working_bytes(self) -> int:
        """What is gathered at one time with its gradients, and one unit's gradient as it is sent and as it arrives."""

        def gathered(unit: int) -> int:
            copies = 1 if unit == REST or unit in self._on_demand else _COPIES_OF_A_BLOCK
            parameters = self.units[unit].parameters
            return sum(
                each.numel() * self._dtypes[each].itemsize * (copies + each.requires_grad) for each in parameters
            )

        largest = max(sum(each.nbytes for each in unit.parameters if each.requires_grad) for unit in self.units)
        return gathered(REST) + max(map(gathered, range(1, len(self.units))), default=0) + 2 * largest

    @contextmanager
    def _computing(self) -> Iterator[None]:
        if not self.rest:  # The group broke before they were gathered.
            self.rest = self._as_parameters(self._zeros(REST))
        for registry, key, parameter in self._slots:
            registry[key] = self.rest[parameter]
        self._is_computing = True
        try:
            with ExitStack() as installed:
                for each in self._on_demand.values():
                    installed.enter_context(each.installed())
                yield
        finally:
            self._is_computing = False
            for registry, key, parameter in self._slots:
                registry[key] = parameter
            for reset in self._resets:
                reset()

    def _ask_for(self, unit: int) -> Callable[[], Weights]:
        if not self._is_computing:
            weight = cast(guards.ShardedWeight, self.units[unit].parameters[0])
            weight.on_use(weight)
        for each in self._on_demand.values():
            each.free()
        if self._run_round:
            return partial(self._gather_as_round, self._run_round, unit)
        arrival: Callable[[], Weights] | None = None
        with self.unless_broken():
            self.ask(Ask(Kind.GATHER, unit))
            arrival = self._begin_gather(cast(Group, self._group), unit)

        def wait() -> Weights:
            with self.unless_broken():
                if arrival is not None:
                    return arrival()
            return self._zeros(unit)

        return wait

    def _take(self, unit: int, gradients: Weights) -> None:
        self.take_gradients(unit, gradients)

    def _watch(self, unit: int, weights: Mapping[nn.Parameter, Tensor]) -> Callable[[], None]:
        """A write through `.data` shows only in a checksum, so only a unit's first use in a step's pass is checked."""
        if unit in self._watched or not self._is_training or self._run_round:
            return lambda: None
        named = {self.holdings.names[self.holdings.numbers[each]]: weight for each, weight in weights.items()}
        before = checksums(named)

        def require_unwritten() -> None:
            if written := [name for name, checksum in checksums(named).items() if checksum != before[name]]:
                raise UsageError(
                    Message(
                        "written-shard",
                        "{inner_loop} wrote to {name}, but a sharded model computes with copies of its weights, so "
                        "that write would be lost",
                        "If a layer sets itself up from its first batch, run one forward pass before the loop. For any "
                        "other write, such as max_norm's, shard only the optimizer",
                        name=some_of(written),
                    )
                )
            self._watched.add(unit)

        return require_unwritten

    def _serve(self, kind: Kind) -> None:
        with self.unless_broken():
            while self._serve_first(self.ask(Ask(kind))) is not kind:
                pass

    def _serve_first(self, asks: list[Ask]) -> Kind:
        first = min(asks, key=lambda each: each.kind)
        if first.kind is Kind.GATHER:
            self._served()
            self._served = self._begin_gather(cast(Group, self._group), first.unit)
        elif first.kind is Kind.REDUCE:
            self.serve_reduce(asks)
        return first.kind

    def _gather_as_round(self, run_round: RunRound, unit: int) -> Weights:
        def work(group: Group) -> Weights:
            self._refresh(group)
            return self._begin_gather(group, unit)()

        return cast(Weights, run_round(f"needed the weights of {self.units[unit].name}", work))

    def _begin_gather(self, group: Group, unit: int) -> Callable[[], Weights]:
        slices = self._frozen_slices[unit] | self._slices[unit]
        wholes = {layout: own.new_empty(layout.length) for layout, own in slices.items()}
        begun = [group.all_gather(wholes[layout], own) for layout, own in slices.items()]
        failpoints.reach(Failpoint.GATHER)

        def wait() -> Weights:
            group.wait_for(begun)
            return {each: view for layout, whole in wholes.items() for each, view in layout.views(whole).items()}

        return wait

    def _refresh(self, group: Group) -> None:
        """Have the owners fill every member's slices, unless nothing has changed."""
        holdings = self.holdings
        frozen_for = group.rank, group.size, sorted(holdings.frozen)
        standing = bool(self._slices), self._frozen_for == frozen_for
        are_fresh, have_frozen = zip(*group.exchange("slices", standing, tuple[bool, bool]), strict=True)
        if not all(have_frozen):
            self._read_frozen(group)
            self._frozen_for = frozen_for
        if all(are_fresh):
            return
        self._slices = []
        slices = self._empty_slices(group, are_frozen=False)
        senders = placement.choose_one([each.nbytes for each in holdings.parameters], holdings.owners)
        outgoing: list[list[Piece]] = [[] for _ in group.members]
        incoming: list[list[Tensor]] = [[] for _ in group.members]
        for layout, own in (each for unit in slices for each in unit.items()):
            for rank, pieces in enumerate(layout.pieces):
                for piece in pieces:
                    sender = senders[holdings.numbers[piece.parameter]]
                    if sender == group.rank:
                        outgoing[rank].append(piece)
                    if rank == group.rank:
                        incoming[sender].append(own[piece.in_slice])
        moving.swap(group, [map(self._cast, pieces) for pieces in outgoing], incoming, Failpoint.SHARE)
        self._slices = slices

    def _read_frozen(self, group: Group) -> None:
        self._frozen_slices = []  # Their memory is needed for the new ones.
        self._frozen_for = None
        slices = self._empty_slices(group, are_frozen=True)
        pieces = (
            (piece, own) for unit in slices for layout, own in unit.items() for piece in layout.pieces[group.rank]
        )
        self._frozen.read(group, pieces, sorted(self.holdings.frozen))
        self._frozen_slices = slices

    def _empty_slices(self, group: Group, *, are_frozen: bool) -> list[dict[Layout, Tensor]]:
        def of(unit: Unit) -> dict[Layout, Tensor]:
            chosen = (
                each for each in unit.parameters if (self.holdings.numbers[each] in self.holdings.frozen) == are_frozen
            )
            layouts = lay_out(chosen, self._dtypes.__getitem__, group.size)
            with torch.inference_mode(False):
                return {each: torch.empty(each.width, dtype=each.dtype, device=group.device) for each in layouts}

        return list(map(of, self.units))

    def _cast(self, piece: Piece) -> Tensor:
        weight = cast(Tensor, guards.weight_of(piece.parameter))
        return weight.reshape(-1)[piece.in_parameter].to(self._dtypes[piece.parameter])

    def _zeros(self, unit: int) -> Weights:
        parameters = self.units[unit].parameters
        return {each: torch.zeros(each.shape, dtype=self._dtypes[each], device=each.device) for each in parameters}

    def _as_parameters(self, weights: Weights) -> dict[nn.Parameter, nn.Parameter]:
        return {each: nn.Parameter(weight, each.requires_grad) for each, weight in weights.items()}


def _uses(
    module: nn.Module, block: nn.Module | None, blocks: set[nn.Module]
) -> Iterator[tuple[nn.Parameter, nn.Module | None]]:
    """Each parameter with the block that it is in, once for every way to it."""
    block = module if module in blocks else block
    yield from ((each, block) for each in module.parameters(recurse=False))
    for child in module.children():
        yield from _uses(child, block, blocks)
