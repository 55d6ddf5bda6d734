"""Loads a sharded checkpoint with every member reading some of its parts, and keeping the shards that are in those."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.reader import Checkpoint, Reader
from reknit.training.comm.group import Group
from reknit.training.failpoints import Failpoint
from reknit.training.sharding import moving
from reknit.training.sharding.holdings import Content, Holdings
from reknit.training.state.compatibility import ScriptSettings
from reknit.training.state.serialize import flatten_state, unflatten_state


class _Order(NamedTuple):
    """What the source asks the members to read."""

    parts: list[str]
    parameter_groups: dict[str, list[list[str]]]


class _Outcome(NamedTuple):
    damage: str | None
    shards: list[int]
    rest: bytes
    """The structure of what the parts have besides those shards, such as weights that every member keeps."""


class GroupLoad:
    def __init__(self, group: Group, source: int, reader: Reader, holdings: Holdings) -> None:
        """`source` is the rank that has found the checkpoint, and that loads all but the shards."""
        self.own: dict[int, Content] = {}
        """The shards that this member has read."""
        self.elsewhere: set[int] = set()
        """The shards that the other members have read."""
        self._group = group
        self._source = source
        self._reader = reader
        self._holdings = holdings

    def run(self, fixed: ScriptSettings) -> Checkpoint | None:
        """Every member calls this. The source gets the checkpoint, without the shards that any member has read."""
        checkpoint = None
        if self._group.rank == self._source:
            checkpoint = self._reader.read_with(partial(self._try, fixed))
            self._next_order(None)
        else:
            while order := self._next_order(None):
                self._read_parts(order, {})
        return checkpoint

    def _try(self, fixed: ScriptSettings, name: str) -> dict[str, Any]:
        content = self._reader.read_file(name)
        self.own = {}
        self.elsewhere = set()
        order = _Order(content.get("parts", []), content["parameter_groups"])
        if content.get("frozen_weights", {}).keys() - {self._holdings.names[at] for at in self._holdings.weights}:
            for part in file_format.frozen_parts_of(content):  # They are not sharded now.
                file_format.merge(content["state"], self._reader.read_part(part))
        if order.parts and content["fixed"] == fixed and self._holdings.lacks_every_shard(content):
            self._next_order(order)
            if damage := self._read_parts(order, content["state"]):
                raise file_format.Damaged(damage)
        else:  # It was sharded in another way, if at all.
            for part in order.parts:
                file_format.merge(content["state"], self._reader.read_part(part))
        return content

    def _next_order(self, order: _Order | None) -> _Order | None:
        return self._group.exchange("order", order, _Order | None)[self._source]  # type: ignore[arg-type]

    def _read_parts(self, order: _Order, state: dict[str, Any]) -> str | None:
        """The source gets the rest of all parts in `state`. Returns what is wrong with a part, if anything is."""
        group = self._group
        rest: dict[str, Any] = {}
        damage = None
        try:
            for part in order.parts[group.rank :: group.size]:
                file_format.merge(rest, self._reader.read_part(part))
        except file_format.Damaged as error:
            damage = str(error)
        self.own = self._holdings.take_out(rest, order.parameter_groups)
        structure, tensors = flatten_state(rest)
        outcomes = group.exchange("read", _Outcome(damage, sorted(self.own), structure), _Outcome)
        if damage := next(filter(None, (each.damage for each in outcomes)), None):
            self.own = {}
            return damage
        self.elsewhere = {shard for each in outcomes for shard in each.shards} - self.own.keys()
        outgoing: list[list[Tensor]] = [[] for _ in group.members]
        outgoing[self._source] = tensors
        arriving = [unflatten_state(each.rest) for each in outcomes if group.rank == self._source]
        incoming = [blanks for _, blanks in arriving] or [[] for _ in outcomes]
        moving.swap(group, outgoing, incoming, Failpoint.RESHARD)
        group.confirm()
        for each, _ in arriving:
            file_format.merge(state, each)
        return None
