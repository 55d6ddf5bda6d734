"""The frozen weights of a sharded model. They have no owners, since a file has a copy of each.

That file is the one from which the script has mapped the weight, as `from_pretrained` and `job.shard(weights=...)` do.
Any other frozen weight is written to the checkpoint folder, once. Each member reads only its own slices, which
together must have the checksum that they had the first time.

A weight begins as an ordinary shard, and its holder gives it up when the first group forms. Once the script unfreezes
it, it is an ordinary shard for good.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from reknit.core.effects import GroupBroken
from reknit.errors import CheckpointError, UsageError
from reknit.system.mappings import Mappings
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.folder import frozen_part_name
from reknit.training.checkpoints.reader import Reader
from reknit.training.comm.group import Group
from reknit.training.sharding.holdings import Holdings
from reknit.training.sharding.layout import Piece
from reknit.training.state.checksums import MODULUS, additive_checksum

_READ_BYTES = 16 << 20


class Entry(NamedTuple):
    is_in_scripts_file: bool
    part: str
    """The file in the checkpoint folder that has the weight, if one does."""
    checksum: int | None
    """None until the members have first read their slices."""


class _Standing(NamedTuple):
    """What a member tells a new group."""

    table: dict[int, Entry]
    thawed: list[int]
    offers: list[int]
    """The shards that it holds, and that should be frozen."""


class FrozenWeights:
    def __init__(
        self, holdings: Holdings, in_files: Mapping[Tensor, Tensor], reader: Reader | None, *, saves_all: bool
    ) -> None:
        """`in_files` has mapped copies of some weights. With `saves_all`, checkpoints must not need those files."""
        self.table: dict[int, Entry] = {}
        self.values: dict[int, Tensor] = {}
        """For each shard in `table`, on the host and in the dtype of its file."""
        self._holdings = holdings
        self._reader = reader
        self._saves_all = saves_all
        self._thawed: set[int] = set()
        self._candidates = {shard for shard, weight in holdings.weights.items() if not weight.requires_grad}
        holdings.frozen = set(self._candidates)
        for shard in self._candidates:
            weight = holdings.weights[shard]
            weight.held = in_files.get(weight, weight.held)
        held = ((shard, holdings.weights[shard].held) for shard in self._candidates)
        self._own = {shard: each for shard, each in held if each is not None}
        """As the script has them."""
        mappings = Mappings()
        on_host = ((shard, each) for shard, each in self._own.items() if each.is_cpu and each.is_contiguous())
        found = ((shard, mappings.file_at(each.data_ptr(), each.nbytes)) for shard, each in on_host)
        self._files = {shard: file for shard, file in found if file}

    def agree(self, group: Group) -> None:
        """Every member calls this when a group has formed."""
        holdings = self._holdings
        own = _Standing(self.table, sorted(self._thawed), sorted(filter(self._should_freeze, holdings.held)))
        standings = group.exchange("frozen", own, _Standing)
        thawed = {shard for each in standings for shard in each.thawed}
        table: dict[int, Entry] = {}
        for shard, entry in (item for each in standings for item in each.table.items()):
            if shard not in thawed and (shard not in table or entry.checksum is not None):
                table[shard] = entry
        givers: dict[int, int] = {}
        for rank, each in enumerate(standings):
            for shard in set(each.offers) - table.keys() - thawed:
                givers.setdefault(shard, rank)
        if givers:
            table |= self._freeze(group, dict(sorted(givers.items())))
        self._thawed = thawed
        self._adopt(table)

    def forget(self) -> None:
        """This member has been sent another's state."""
        self.table = {}
        self.values = {}
        self._thawed = set()

    def thaw(self, shard: int, *, is_owner: bool) -> Tensor | None:
        """Returns the weight, for an owner."""
        entry = self.table[shard]
        if is_owner and entry.checksum not in (None, self._checksum_of(shard)):
            raise self._changed(shard)
        del self.table[shard]
        self._thawed.add(shard)
        self._own.pop(shard, None)
        value = self.values.pop(shard)
        return value if is_owner else None

    def read(self, group: Group, pieces: Iterable[tuple[Piece, Tensor]], shards: list[int]) -> None:
        """Every member fills its own pieces of these `shards`. Each piece comes with the slice that it is a part of."""
        sums = dict.fromkeys(shards, 0)
        for piece, into in pieces:
            shard = self._holdings.numbers[piece.parameter]
            sums[shard] += self._read(shard, piece.in_parameter, into[piece.in_slice])
            group.note_progress()
        everyones = group.exchange("frozen slices", [sums[shard] % MODULUS for shard in shards], list[int])
        for shard, *own in zip(shards, *everyones, strict=True):
            entry, found = self.table[shard], sum(own) % MODULUS
            if entry.checksum not in (None, found):
                self._blame(group, shard)
            self.table[shard] = entry._replace(checksum=found)

    def whole(self, shard: int) -> Tensor:
        """For the script, as for a save. It is on the host, in the dtype of its file."""
        if self._is_in_a_written_file(shard) and self.table[shard].checksum not in (None, self._checksum_of(shard)):
            raise self._changed(shard)
        return self.values[shard]

    def capture(self) -> dict[str, Any]:
        """Entries of a checkpoint's main file. `in_files` has the checksums of the weights that no part has."""
        holdings = self._holdings
        in_files: dict[str, dict[str, int | None]] = {}
        for shard, entry in self.table.items():
            for name, key in () if entry.part else holdings.keys[shard]:
                in_files.setdefault(name, {})[key] = entry.checksum
        table = {holdings.names[shard]: (entry.part, entry.checksum) for shard, entry in self.table.items()}
        thawed = [holdings.names[shard] for shard in sorted(self._thawed)]
        return {"frozen_weights": table, "in_files": in_files, "thawed": thawed}

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        shards = {self._holdings.names[shard]: shard for shard in self._holdings.weights}
        saved = ((shards[name], each) for name, each in checkpoint.get("frozen_weights", {}).items() if name in shards)
        self.forget()
        self._thawed = {shards[name] for name in checkpoint.get("thawed", ()) if name in shards}
        self._adopt({shard: Entry(not part, part, saved_sum) for shard, (part, saved_sum) in saved})

    def _should_freeze(self, shard: int) -> bool:
        parameter = self._holdings.parameters[shard]
        is_untrained = not (
            parameter.requires_grad or parameter.grad is not None or self._holdings.content(shard).states
        )
        return shard in self._candidates and shard not in self._thawed and is_untrained

    def _freeze(self, group: Group, givers: dict[int, int]) -> dict[int, Entry]:
        """`givers` has the rank whose value counts, for each shard. Members may have loaded other ones."""
        held = {shard: self._holdings.content(shard).weight for shard, rank in givers.items() if rank == group.rank}
        given = {shard: each for shard, each in held.items() if each is not None}
        mapped = [shard for shard in givers if shard in self._files and self._is_own(shard, given.get(shard))]
        in_files = self._alike_in_all_files(group, mapped)
        due = {shard: each for shard, each in given.items() if self._saves_all or shard not in in_files}
        entries = dict.fromkeys(given, Entry(True, "", None))
        if self._reader is None:  # Without a folder there is no other worker, and no resume.
            self._own |= {shard: each.cpu() for shard, each in given.items()}
        elif due:
            sums = {}
            for shard, each in due.items():
                sums[shard] = additive_checksum(each, self._holdings.parameters[shard].dtype)
                group.note_progress()
            part = self._write(self._reader, due, sums)
            entries |= {shard: Entry(shard in in_files, part, sums[shard]) for shard in due}
        everyones = group.exchange("frozen entries", entries, dict[int, Entry])
        return {shard: entry for each in everyones for shard, entry in each.items()}

    def _alike_in_all_files(self, group: Group, mapped: list[int]) -> set[int]:
        """Those shards that every member has in a file, with the same values.

        If there are several copies of the file, the members that share one divide the reading of it.
        """
        own = {shard: self._files[shard].identity for shard in mapped}
        files = group.exchange("frozen files", own, dict[int, str])
        common = [shard for shard in mapped if all(shard in each for each in files)]
        sums = {}
        for shard in common:
            sharers = [rank for rank, each in enumerate(files) if each[shard] == own[shard]]
            if len(sharers) < group.size and sharers[shard % len(sharers)] == group.rank:
                sums[shard] = additive_checksum(self._own[shard], self._holdings.parameters[shard].dtype)
                group.note_progress()
        everyones = group.exchange("frozen copies", sums, dict[int, int])
        return {shard for shard in common if len({each[shard] for each in everyones if shard in each}) <= 1}

    def _is_own(self, shard: int, value: Tensor | None) -> bool:
        """A value from a checkpoint may or may not be the script's."""
        own = self._own[shard]
        return value is None or value is own or value.cpu().equal(own.to(value.dtype))

    def _write(self, reader: Reader, weights: dict[int, Tensor], sums: dict[int, int]) -> str:
        holdings = self._holdings
        state: dict[str, dict[str, Tensor]] = {}
        for shard, weight in weights.items():
            for name, key in holdings.keys[shard]:
                state.setdefault(name, {})[key] = weight
        facts = [(holdings.keys[shard], tuple(each.shape), each.dtype, sums[shard]) for shard, each in weights.items()]
        part = frozen_part_name(hashlib.sha256(ascii(facts).encode()).hexdigest())
        if not reader.waits.insist(lambda: reader.folder.has_whole(part)):
            reader.waits.insist(lambda: file_format.write_part(reader.folder, {"part": part, "state": state}))
        return part

    def _adopt(self, table: dict[int, Entry]) -> None:
        holdings = self._holdings
        values = {shard: self.values.get(shard) for shard in table}
        parts: dict[str, Any] = {}
        for shard, entry in table.items():
            if values[shard] is not None:
                continue
            if entry.is_in_scripts_file and shard in self._own:
                values[shard] = self._own[shard]
                continue
            if entry.part not in parts:
                parts[entry.part] = self._read_part(entry.part, shard)
            name, key = holdings.keys[shard][0]
            values[shard] = parts[entry.part][name][key]
        self.table = table
        self.values = {shard: each for shard, each in values.items() if each is not None}
        self._own = {at: each for at, each in self._own.items() if at in self._files or each is self.values.get(at)}
        holdings.frozen = set(table)
        holdings.drop(table)

    def _read_part(self, part: str, shard: int) -> dict[str, Any]:
        name = self._holdings.names[shard]
        if not (part and self._reader):
            raise UsageError(
                f"the job has the frozen {name} from a file that its script loaded, but this worker's script has not "
                "given it a value. Load the same weights as when the job began, and freeze them before the loop"
            )
        try:
            return self._reader.read_part(part)
        except file_format.Damaged as damage:
            raise CheckpointError(f"cannot read the frozen {name} from {self._reader.folder}: {damage}") from None

    def _read(self, shard: int, elements: slice, into: Tensor | None) -> int:
        """Returns the checksum of these elements."""
        if self._is_in_a_written_file(shard):
            if part := self.table[shard].part:
                name, key = self._holdings.keys[shard][0]
                self.values[shard] = self._read_part(part, shard)[name][key]
            elif self._files[shard].is_cut_short():
                raise self._changed(shard)
        dtype = self._holdings.parameters[shard].dtype
        wanted = self.values[shard].reshape(-1)[elements]
        total = 0
        for start in range(0, len(wanted), count := _READ_BYTES // dtype.itemsize):
            chunk = wanted[start : start + count].to(dtype)
            total += additive_checksum(chunk, dtype, first=elements.start + start)
            if into is not None:
                into[start : start + count].copy_(chunk)
        return total % MODULUS

    def _is_in_a_written_file(self, shard: int) -> bool:
        file = self._files.get(shard)
        return file is not None and self.values[shard] is self._own.get(shard) and file.may_have_changed()

    def _checksum_of(self, shard: int) -> int:
        return self._read(shard, slice(0, None), None)

    def _blame(self, group: Group, shard: int) -> None:
        """Only one member raises, the newest that has a wrong file, so that the others can still save."""
        is_wrong = self._checksum_of(shard) != self.table[shard].checksum
        wrong = [rank for rank, each in enumerate(group.exchange("frozen file", is_wrong, bool)) if each]
        if wrong[-1:] == [group.rank]:
            raise self._changed(shard)
        raise GroupBroken(f"a member has read another {self._holdings.names[shard]} than the job began with")

    def _changed(self, shard: int) -> UsageError:
        file = self._files.get(shard)
        source = f"in {file.path}" if file and self.table[shard].is_in_scripts_file else "that this worker has"
        return UsageError(
            f"the frozen {self._holdings.names[shard]} {source} has changed since the job began. Put the same "
            "file back, or use another checkpoint folder to start a new run"
        )
