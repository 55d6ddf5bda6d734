"""One loop's sharded state, as the rest of reknit deals with it."""

from collections import defaultdict
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

from rich.filesize import decimal

from reknit.core import placement
from reknit.core.events import Event, Kind, count
from reknit.core.messages import Action, Directive, Holding
from reknit.errors import CheckpointError, UsageError
from reknit.training.comm.group import Group
from reknit.training.context import Context
from reknit.training.process.client import LocalClient
from reknit.training.sharding import filling, moving
from reknit.training.sharding.holdings import Holdings
from reknit.training.sharding.memory import Memory
from reknit.training.sharding.request import Request, probe
from reknit.training.sharding.saving import PartWriter
from reknit.training.sharding.slices import ShardedModels
from reknit.training.sharding.updates import Updates
from reknit.training.tensors import empty_in_file


class Sharding:
    def __init__(self, context: Context, request: Request, undo: ExitStack) -> None:
        """Make it when the loop starts, before any state is restored. This worker then holds every shard."""
        self._context, self._request, self._copies = context, request, request.copies or 1
        tracked, device = context.state.tracked, context.device
        weights = request.sharded_weights(tracked)
        optimizers = request.sharded_optimizers(tracked, weights)
        ratios = {name: probe(optimizer, device) for name, optimizer in optimizers.items()}
        if weights and context.verify_every:
            raise UsageError("verify_every cannot go with a sharded model, whose members compute in step")
        for model, options in request.models.items():
            filling.prepare(model, options, context)
        self.holdings = holdings = Holdings(tracked, optimizers, weights, device)
        self._is_completed = self._has_stepped = False
        self._announced: int | None = None
        undo.callback(self._end)
        context.state.holdings, context.rounds.sharding = holdings, self
        if context.checkpointer.initial_weights.forget(key for each in holdings.weights for key in holdings.keys[each]):
            context.warn("save_frozen=False does not apply to a sharded model, whose checkpoints have all its weights")
        self.models = ShardedModels(context, holdings, request.models, undo) if weights else None
        self._memory = Memory(holdings, ratios, self._copies, device, self.models.working_bytes if self.models else 0)
        self._require_room()
        self.parts = PartWriter(context, holdings, self._memory.sizes)
        undo.callback(self.parts.close)
        self._updates = Updates(holdings, context.rounds, self._note_change)
        self._updates.install(undo)

    def describe(self) -> dict[str, object]:
        """What must be alike on all members."""
        blocks = [(len(options.blocks), options.dtype) for options in self._request.models.values()]
        sharded = [*self.holdings.optimizers, *(f"a model of {size} blocks in {dtype}" for size, dtype in blocks)]
        return {"job.shard": f"{', '.join(sharded)} with copies={self._copies}"}

    def holding(self) -> Holding:
        return Holding.of(self.holdings.held, len(self.holdings.parameters), self._memory.fewest_workers or 1)

    def reshard(self, group: Group, directive: Directive, *, may_move: bool) -> None:
        """Every member calls this when a group has formed. A shard is dropped only once all its owners have it."""
        holdings, sizes = self.holdings, self._memory.sizes()
        self._note_change()
        self.parts.note_members(group.members)
        if directive.source is not None and directive.joiners and directive.spans_nodes:
            self.parts.require_shared_folder(group, group.members.index(directive.source))
        for model, options in self._request.models.items():
            filling.fill(model, options, holdings, self._context)
        ranks = (rank for rank, worker in enumerate(group.members) if worker not in directive.leaving)
        machines = {rank: directive.machines[rank] for rank in ranks}
        own = sorted(holdings.held), self._memory.capacity(len(machines))
        inventories, capacities = zip(*group.exchange("shards", own, tuple[list[int], int]), strict=True)
        found = defaultdict[int, list[int]](list)
        for rank, shards in enumerate(inventories):
            for shard in shards:
                found[shard].append(rank)
        owners = holders = [found[shard] for shard in range(len(sizes))]
        if may_move:
            owners = placement.place(sizes, holders, machines, self._copies, min(capacities))
            moving.move_shards(group, holdings, placement.moves(sizes, holders, owners))
        elif directive.action is Action.TRAIN:
            owners = placement.trim(sizes, holders, machines, self._copies)
        holdings.drop(shard for shard, ranks in enumerate(owners) if group.rank not in ranks)
        holdings.owners = owners
        holdings.guard_states()
        if directive.action is Action.TRAIN:
            holdings.settle(group.on_progress)
        if self._announced is None and self._context.client.welcome.is_initial:
            self._announce(is_lead=directive.lead == group.members[group.rank])

    def lend_to_lead(self, group: Group) -> AbstractContextManager[None]:
        """Every member calls this. In the block that it returns, the lead has the whole state, partly in a file."""
        holdings, member = self.holdings, self._context.rounds.member
        lead = group.exchange("lead", member.is_lead, bool).index(True)
        moves = placement.moves(self._memory.sizes(), holdings.owners, [[lead]] * len(holdings.owners))
        others = moving.copy_shards(group, holdings, moves, partial(empty_in_file, folder=self._context.state.folder))
        return holdings.lent(others) if member.is_lead else nullcontext()

    def leave_step(self) -> None:
        self._updates.require_finished()
        self.holdings.require_guarded_states()
        member, parameters = self._context.rounds.member, self._context.state.tracked.index().parameters
        if list(map(id, parameters)) != list(map(id, self.holdings.parameters)):
            raise UsageError(
                "the loop has added, removed or replaced a parameter, which a sharded job cannot follow. Build the "
                "whole model before the loop, or make the change between two loops"
            )
        if not self._has_stepped:
            self._has_stepped, before = True, self._memory.fewest_workers
            self._memory.measure(member.world_size)
            if self._memory.fewest_workers != before:
                self._announce(is_lead=member.is_lead)

    def complete(self) -> None:
        """Call this once the loop's final checkpoint is published."""
        self._is_completed = True

    def _note_change(self) -> None:
        if self.models:
            self.models.forget_slices()

    def _require_room(self) -> None:
        fewest = self._memory.fewest_workers
        if fewest is None:
            remedy = "Split it into more blocks" if self.models else "Shard the model too, with job.shard(model)"
            raise UsageError(
                f"this model does not fit on {self._context.device} with any number of workers, since each needs room "
                f"for the largest parameter's shard, and for the weights and gradients that it computes with. {remedy}"
            )
        if fewest > 1 and isinstance(self._context.client, LocalClient):
            raise UsageError(f"the sharded state needs {fewest} workers to fit in memory: launch it with `reknit run`")

    def _announce(self, *, is_lead: bool) -> None:
        self._announced = fewest = self._memory.fewest_workers or 1
        if is_lead:
            size = decimal(sum(self._memory.sizes()))
            message = f"{size} of state is sharded, with copies={self._copies}. It fits on {count(fewest, 'worker')}"
            message += "; with fewer, the job saves and waits" * (fewest > 1)
            self._context.client.log_event(Event(kind=Kind.SHARDED, message=message, world_size=fewest))

    def _end(self) -> None:
        """The script gets the whole state back. What others held is read only if the script turns out to use it."""
        context, holdings = self._context, self.holdings
        loop, step = context.rounds.member.loop, context.state.progress.step
        context.state.holdings = context.rounds.sharding = None
        missing = set(range(len(holdings.parameters))) - holdings.held

        def fetch_rest() -> None:
            if missing:
                if (content := context.checkpointer.read_final(loop, step)) is None:
                    raise CheckpointError(
                        f"the sharded state is whole only in the final checkpoint, of step {step}, and this worker "
                        f"cannot read that from {context.checkpointer.folder}"
                    )
                holdings.take_from(content, missing)
            holdings.give_back(fits_on_device=self._memory.fewest_workers == 1)
            holdings.fetch_rest = None

        is_built = all(each.held is not None for shard, each in holdings.weights.items() if shard in holdings.held)
        if not missing and is_built and self._has_stepped:
            fetch_rest()
        elif self._is_completed or (not missing and is_built):
            holdings.fetch_rest = fetch_rest
