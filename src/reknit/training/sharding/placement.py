"""One loop's sharded state, as the rest of reknit deals with it."""

from collections import defaultdict
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from rich.filesize import decimal

from reknit.core import placement
from reknit.core.events import Event, Kind, count
from reknit.core.member import Member
from reknit.core.messages import Action, Directive, Holding
from reknit.errors import CheckpointError, UsageError
from reknit.training.checkpoints.reader import Checkpoint, Reader
from reknit.training.comm.group import Group
from reknit.training.process.client import Client, LocalClient
from reknit.training.rounds.placement import Part, Placement, RunRound
from reknit.training.sharding import moving
from reknit.training.sharding.filling import Filling
from reknit.training.sharding.frozen import FrozenWeights
from reknit.training.sharding.holdings import Content, Holdings
from reknit.training.sharding.loading import GroupLoad
from reknit.training.sharding.memory import Memory
from reknit.training.sharding.request import Request, probe
from reknit.training.sharding.slices import ShardedModels
from reknit.training.state import guards
from reknit.training.state.checksums import checksums
from reknit.training.state.compatibility import ScriptSettings
from reknit.training.state.tracked import TrackedObjects
from reknit.training.step.observer import Observer
from reknit.training.tensors import empty_in_file
from reknit.wording import Message


class ShardedPlacement(Placement, Observer):
    is_sharded = True

    def __init__(
        self,
        request: Request,
        tracked: TrackedObjects,
        member: Member,
        client: Client,
        reader: Reader | None,
        filling: Filling,
        device: torch.device,
        undo: ExitStack,
        *,
        saves_frozen: bool,
    ) -> None:
        """Make it when the loop starts, before any state is restored. This worker then holds every shard."""
        self._request = request
        self._copies = request.copies or 1
        self._tracked = tracked
        self._member = member
        self._client = client
        self._reader = reader
        self._filling = filling
        self._device = device
        self._has_stepped = False
        self._announced: int | None = None
        self._final_step: int | None = None
        self._load: GroupLoad | None = None
        weights = request.sharded_weights(tracked)
        optimizers = request.sharded_optimizers(tracked, weights)
        ratios = {name: probe(optimizer, device) for name, optimizer in optimizers.items()}
        self._machines: dict[int, int] = {}
        """For each rank of the newest group that is not leaving."""
        self._rank = 0
        in_files: dict[torch.Tensor, torch.Tensor] = {}
        for model, options in request.models.items():
            filling.prepare(model, options)
            in_files |= filling.find_frozen(model, options)
        self.holdings = Holdings(tracked, optimizers, weights, device)
        self._frozen = FrozenWeights(self.holdings, in_files, reader, saves_all=saves_frozen)
        self._has_handed_over = False
        """This member is leaving, and the others know where the frozen weights are."""
        undo.callback(self._give_back)
        self.models = ShardedModels(self.holdings, self._frozen, request.models, device, undo) if weights else None
        self.computes_in_step = self.models is not None
        self._memory = Memory(
            self.holdings, ratios, self._copies, device, self.models.working_bytes if self.models else 0
        )
        self._require_room()

    def describe(self) -> dict[str, object]:
        blocks = [(len(options.blocks), options.dtype) for options in self._request.models.values()]
        sharded = [*self.holdings.optimizers, *(f"a model of {size} blocks in {dtype}" for size, dtype in blocks)]
        return {"job.shard": f"{', '.join(sharded)} with copies={self._copies}"}

    def holding(self) -> Holding:
        held = self.holdings.held.union(() if self._has_handed_over else self._frozen.table)
        return Holding.of(held, len(self.holdings.parameters), self._memory.fewest_workers or 1)

    def reshard(self, group: Group, directive: Directive, *, may_move: bool) -> None:
        """A shard is dropped only once all its owners have it."""
        holdings = self.holdings
        self.note_change()
        for model, options in self._request.models.items():
            self._filling.fill(model, options, holdings)
        if self.models:
            before = set(holdings.frozen)
            self._frozen.agree(group)
            if holdings.frozen != before:
                self._memory.recount(group.size)
        sizes = self._memory.sizes()
        ranks = (rank for rank, worker in enumerate(group.members) if worker not in directive.leaving)
        machines = {rank: directive.machines[rank] for rank in ranks}
        self._machines = machines
        self._rank = group.rank
        own = sorted(holdings.held | holdings.frozen), self._memory.capacity(len(machines))
        inventories, capacities = zip(*group.exchange("shards", own, tuple[list[int], int]), strict=True)
        found = defaultdict[int, list[int]](list)
        for rank, shards in enumerate(inventories):
            for shard in shards:
                found[shard].append(rank)
        owners = holders = [found[shard] for shard in range(len(sizes))]
        if may_move:
            owners = placement.place(sizes, holders, machines, self._copies, min(capacities))
            moving.move_shards(group, holdings, placement.moves(sizes, holders, owners))
            self._has_handed_over = group.rank not in machines
        elif directive.action is Action.TRAIN:
            owners = placement.trim(sizes, holders, machines, self._copies)
        holdings.drop(shard for shard, ranks in enumerate(owners) if group.rank not in ranks)
        holdings.owners = [holders[at] if at in holdings.frozen else each for at, each in enumerate(owners)]
        holdings.guard_states()
        if directive.action is Action.TRAIN:
            holdings.settle(group.note_progress)
        if self._announced is None and self._client.welcome.is_initial:
            self._announce(is_lead=directive.lead == group.members[group.rank])

    def drop_shards(self) -> None:
        self.holdings.drop(self.holdings.held)
        self._frozen.forget()
        self._keep_read_shards()

    def shard_checksums(self) -> dict[str, int]:
        holdings = self.holdings
        weights = {shard: guards.weight_of(holdings.parameters[shard]) for shard in holdings.held}
        return checksums({holdings.names[at]: (each, holdings.content(at).states) for at, each in weights.items()})

    def capture_part(self, rank: int) -> Part:
        holdings = self.holdings
        writers = placement.choose_one(self._memory.sizes(), holdings.owners)
        keys = [key for shard in holdings.in_parts() for key in holdings.keys[shard]]
        own = (shard for shard, writer in enumerate(writers) if writer == rank and shard not in holdings.frozen)
        return Part(holdings.capture(own), keys, self._frozen.capture() if self.models else {})

    def read_together(self, group: Group, source: int, fixed: ScriptSettings) -> Checkpoint | None:
        if self._reader is None:
            raise CheckpointError("told to resume, but this worker has no checkpoint folder")
        self._load = GroupLoad(group, group.members.index(source), self._reader, self.holdings)
        return self._load.run(fixed)

    def forget_read(self) -> None:
        self._load = None

    def take_shards(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        self.holdings.take_from(checkpoint, range(len(self.holdings.parameters)))
        self._keep_read_shards()
        self._frozen.restore(checkpoint)
        return checkpoint

    def after_load(self) -> None:
        self.holdings.guard_states()  # An optimizer's own `load_state_dict` may have replaced its guard.

    def require_intact(self) -> None:
        self.holdings.require_guarded_states()
        if list(map(id, self._tracked.index().parameters)) != list(map(id, self.holdings.parameters)):
            raise UsageError(
                "the loop has added, removed or replaced a parameter, which a sharded job cannot follow. Build the "
                "whole model before the loop, or make the change between two loops"
            )

    def lend_to_lead(self, group: Group) -> AbstractContextManager[None]:
        """What other members own is in a file meanwhile."""
        holdings = self.holdings
        lead = group.exchange("lead", self._member.is_lead, bool).index(True)
        moves = placement.moves(self._memory.sizes(), holdings.owners, [[lead]] * len(holdings.owners))
        others = moving.copy_shards(group, holdings, moves, partial(empty_in_file, folder=self._filling.spool))
        if not self._member.is_lead:
            return nullcontext()
        frozen = ((at, self._frozen.whole(at).to(holdings.parameters[at].dtype)) for at in self._frozen.table)
        return holdings.lent(others | {shard: Content(each, {}, is_settled=True) for shard, each in frozen})

    def sharing(self, group: Group) -> AbstractContextManager[None]:
        return self.models.sharing(group) if self.models else nullcontext()

    def micro_batch(self) -> AbstractContextManager[None]:
        return self.models.micro_batch() if self.models else nullcontext()

    def in_lockstep(self, run_round: RunRound) -> AbstractContextManager[None]:
        return self.models.in_lockstep(run_round) if self.models else nullcontext()

    def before_pass(self, step: int) -> None:
        """A weight that the script has unfrozen gets its owners. Each member works out the same, with no message."""
        holdings = self.holdings
        if not (due := [shard for shard in holdings.frozen if holdings.parameters[shard].requires_grad]):
            return
        holdings.frozen.difference_update(due)
        owners = placement.trim(self._memory.sizes(), holdings.owners, self._machines, self._copies)
        for shard in due:
            holdings.owners[shard] = owners[shard]
            if (weight := self._frozen.thaw(shard, is_owner=self._rank in owners[shard])) is not None:
                holdings.put(shard, Content(weight, {}, is_settled=False))
        holdings.settle(self._filling.on_progress)
        self._memory.recount(self._member.world_size)
        self.note_change()

    def before_attempt(self, group: Group, step: int) -> None:
        self.before_pass(step)  # The last attempt may have unfrozen one.

    def leave_step(self, step: int) -> None:
        self.require_intact()
        if not self._has_stepped:
            self._has_stepped = True
            before = self._memory.fewest_workers
            self._memory.measure(self._member.world_size)
            if self._memory.fewest_workers != before:
                self._announce(is_lead=self._member.is_lead)

    def complete(self, step: int) -> None:
        self._final_step = step

    def note_change(self) -> None:
        """The weights, or their owners, have changed."""
        if self.models:
            self.models.forget_slices()

    def _keep_read_shards(self) -> None:
        if self._load:
            self.holdings.drop(self._load.elsewhere)
            for shard, content in self._load.own.items():
                self.holdings.put(shard, content)
        self.forget_read()

    def _require_room(self) -> None:
        fewest = self._memory.fewest_workers
        if fewest is None:
            raise UsageError(
                Message(
                    "model-too-large",
                    "this model does not fit on {device} with any number of workers, since each needs room for the "
                    "largest parameter's shard, and for the weights and gradients that it computes with",
                    "Split it into more blocks" if self.models else "Shard the model too, with {shard_model}",
                    device=self._device,
                )
            )
        if fewest > 1 and isinstance(self._client, LocalClient):
            raise UsageError(f"the sharded state needs {fewest} workers to fit in memory: launch it with `reknit run`")

    def _announce(self, *, is_lead: bool) -> None:
        self._announced = fewest = self._memory.fewest_workers or 1
        if is_lead:
            size = decimal(sum(self._memory.sizes()))
            frozen = sum(self.holdings.parameters[shard].nbytes for shard in self.holdings.frozen)
            message = f"{size} of state is sharded, with copies={self._copies}"
            message += f", and {decimal(frozen)} of frozen weights with one" * bool(frozen)
            message += f". It fits on {count(fewest, 'worker')}"
            message += "; with fewer, the job saves and waits" * (fewest > 1)
            self._client.log_event(Event(kind=Kind.SHARDED, message=message, world_size=fewest))

    def _give_back(self) -> None:
        """The script gets the whole state back. What others held is read only if the script turns out to use it."""
        holdings = self.holdings
        missing = set(range(len(holdings.parameters))) - holdings.held - self._frozen.values.keys()
        fits_on_device = self._memory.fewest_workers == 1
        holdings.give_back_frozen(self._frozen.table, self._frozen.whole, fits_on_device=fits_on_device)

        def fetch_rest() -> None:
            if missing:
                if not (content := self._reader and self._reader.read_final(self._final_step or 0)):
                    raise CheckpointError(
                        f"the sharded state is whole only in the final checkpoint, of step {self._final_step}, and "
                        f"this worker cannot read that from {self._reader and self._reader.folder}"
                    )
                holdings.take_from(content, missing)
            holdings.give_back(fits_on_device=fits_on_device)
            holdings.fetch_rest = None

        is_built = all(each.held is not None for shard, each in holdings.weights.items() if shard in holdings.held)
        if not missing and is_built and self._has_stepped:
            fetch_rest()
        elif self._final_step is not None or (not missing and is_built):
            holdings.fetch_rest = fetch_rest
