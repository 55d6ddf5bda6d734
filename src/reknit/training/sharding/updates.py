"""`optimizer.step()` of a sharded optimizer: each owner updates its shards, and sees no other gradient.

Weights that every member keeps are then sent out by one of their owners, in a round of its own. Neither part needs the
other members to succeed for good: an update takes no peer, and a copy can be made again.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reknit.core import placement
from reknit.core.effects import GroupBroken
from reknit.core.member import Member
from reknit.errors import UsageError
from reknit.training import failpoints
from reknit.training.comm.group import Group
from reknit.training.failpoints import Failpoint
from reknit.training.rounds.rounds import Rounds
from reknit.training.sharding.holdings import Holdings
from reknit.training.sharding.request import parameters_of
from reknit.training.state import guards
from reknit.training.state.guards import ShardedGradient, ShardedWeight
from reknit.training.step.observer import Observer
from reknit.training.tensors import memory_of, strides_when_dense

_WAVE_BYTES, _WAVE_BYTES_ON_CPU = 128 << 20, 32 << 20
"""An owner needs this much scratch memory. On the CPU a wait is cheap."""


class Updates(Observer):
    def __init__(self, holdings: Holdings, member: Member, rounds: Rounds, on_update: Callable[[], None]) -> None:
        self._member = member
        self._holdings = holdings
        self._rounds = rounds
        self._on_update = on_update
        self._depth = 0
        """How many calls of `step` are under way, since one may call its parent class's."""
        self._gradients: dict[nn.Parameter, Tensor] = {}
        """During a step, the gradients that the script had."""
        self._shown: list[ShardedWeight] = []
        self._group: Group | None = None

    def install(self, undo: ExitStack) -> None:
        """The script's own hooks run outside these, where they see the same on every member."""
        for optimizer in self._holdings.optimizers.values():
            undo.enter_context(optimizer.register_step_pre_hook(self._before))
            after = undo.enter_context(optimizer.register_step_post_hook(self._after))
            cast(Any, after.hooks_dict_ref()).move_to_end(after.id, last=False)
        undo.callback(self._close)

    def leave_step(self, step: int) -> None:
        if self._depth:
            raise UsageError(
                "an error in optimizer.step() was caught, but the owners of the sharded state may now differ. "
                "Let it through: the worker is replaced"
            )

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        if self._rounds.runs_alone_in:
            raise UsageError(f"a sharded optimizer cannot step inside {self._rounds.runs_alone_in}")
        self._open(optimizer)
        if not callable(closure := args[1] if args[1:] else kwargs.get("closure")):
            return None

        def guarded() -> Any:
            self._close()
            depth = self._depth
            self._depth = 0
            loss = closure()
            self._depth = depth
            self._open(optimizer)
            return loss

        return ((optimizer, guarded, *args[2:]), kwargs) if args[1:] else (args, kwargs | {"closure": guarded})

    def _after(self, *_: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        holdings = self._holdings
        updated = [holdings.numbers[parameter] for parameter in self._gradients]
        self._close()
        self._on_update()
        failpoints.reach(Failpoint.UPDATED)
        everyone = self._member.world_size
        due = [shard for shard in updated if shard not in holdings.weights and len(holdings.owners[shard]) < everyone]
        if due:
            self._group = None
            self._rounds.run("called optimizer.step()", lambda group: self._share(group, due))

    def _open(self, optimizer: Optimizer) -> None:
        holdings = self._holdings
        holdings.require_guarded_states()
        optimizer.state = guards.state_of(optimizer)  # type: ignore[assignment]
        self._gradients = {each: each.grad for each in parameters_of(optimizer) if each.grad is not None}
        for parameter, gradient in self._gradients.items():
            parameter.grad = None
            if holdings.numbers[parameter] not in holdings.held:
                continue
            if isinstance(parameter, ShardedWeight):
                self._shown.append(parameter)
                holdings.show(parameter)
            parameter.grad = gradient.held if isinstance(gradient, ShardedGradient) else gradient

    def _close(self) -> None:
        for weight in self._shown:
            weight.held = weight.data  # The optimizer may have put another tensor there.
            self._holdings.hide(weight)
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        self._gradients = {}
        self._shown = []
        self._holdings.guard_states()

    def _share(self, group: Group, shards: list[int]) -> None:
        holdings = self._holdings
        parameters = [holdings.parameters[shard] for shard in shards]
        is_stranded = self._group is not None and not self._group.is_quiet
        self._group = group
        for parameter in parameters:
            # A collective of the last group may yet write to the old memory.
            if is_stranded or parameter.stride() != strides_when_dense(parameter):
                parameter.data = parameter.detach().clone()
        if len(set(map(tuple, group.exchange("updated", shards, list[int])))) > 1:
            raise GroupBroken("members have updated different parameters")
        senders = placement.choose_one([each.nbytes for each in parameters], [holdings.owners[each] for each in shards])
        size = 0
        for shard, parameter, sender in zip(shards, parameters, senders, strict=True):
            memory = memory_of(parameter.detach())
            if shard in holdings.held:  # A broken collective may leave garbage, and this may be the last good copy.
                memory = memory.clone() if sender == group.rank else torch.empty_like(memory)
            group.broadcast(memory, sender)
            failpoints.reach(Failpoint.SHARE)
            if (size := size + memory.nbytes) >= (_WAVE_BYTES_ON_CPU if memory.is_cpu else _WAVE_BYTES):
                group.wait()
                group.note_progress()
                size = 0
        group.wait()
