"""Takes checkpoints, replicated or sharded, and pays what `core.debt` says that the job owes."""

import copy
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from reknit.core.debt import ORDINARY, Named, choose_payers
from reknit.core.effects import GroupBroken, SaveCheckpoint, StateInfo
from reknit.core.member import Member
from reknit.training.checkpoints.folder import CheckpointId
from reknit.training.checkpoints.initial_weights import InitialWeights
from reknit.training.checkpoints.staging import StagingMemory
from reknit.training.checkpoints.writer import Unwritten, Writer
from reknit.training.comm.group import Group
from reknit.training.rounds.placement import Placement
from reknit.training.state.training_state import TrainingState


class _Left(NamedTuple):
    """The names for which a member has yet to write a file."""

    mains: list[str]
    parts: list[str]


class Saver:
    """In a sharded job every member writes a part, and the lead then publishes the main file, which lists them."""

    def __init__(
        self,
        member: Member,
        state: TrainingState,
        placement: Placement,
        writer: Writer,
        initial_weights: InitialWeights,
        job: str,
    ) -> None:
        """`job` is the id of this launch."""
        self.writer = writer
        self._member = member
        self._state = state
        self._placement = placement
        self._initial_weights = initial_weights
        self._job = job
        self._staging = StagingMemory()
        self._spares: dict[str, Unwritten] = {}
        """Copies of the named checkpoints that are owed, in case this member becomes the lead."""
        self._members: tuple[int, ...] = ()
        """The group that took the last checkpoint."""

    def save(self, group: Group, effect: SaveCheckpoint) -> str | None:
        """Returns why a checkpoint has failed that training has waited for."""
        self.follow_debt()
        try:
            if effect.background:
                self._save_in_background(group, effect.info)
                return None
            self._await_earlier(group, is_urgent=effect.is_urgent)
            with self._lent(self._prepare(group, effect.info, [ORDINARY], skips_saved=True)):
                return self._write_now(group, insists=effect.is_final, is_last_chance=effect.is_final)
        finally:
            self.writer.go_on()

    def save_for_the_script(self, group: Group, names: Sequence[str]) -> list[Named]:
        """The work of a round, for every member. Returns the checkpoints that the job will owe if that round stands."""
        member, writer = self._member, self.writer
        info = StateInfo(member.round + 1, member.step)
        self.follow_debt()
        try:
            self._await_earlier(group)
            was_failing = any(entry.problem for entry in writer.unwritten.values())
            entries = self._prepare(group, info, names) if member.writes_checkpoints else []
            with self._lent(entries):
                self._write_now(group, insists=not was_failing)
                own = _Left([each.name for each in entries if each.main], [each.name for each in entries if each.part])
                left = dict(zip(group.members, group.exchange("saved", own, _Left), strict=True))
            self._keep_copies(entries)
        finally:
            writer.go_on()
        return self._note_owed(info, left)

    def follow_debt(self) -> None:
        """Drop the spare copies that are no longer owed. A member that has become the lead writes the others."""
        if not self._spares:
            return
        owed = {(each.name, each.step) for each in self._member.debt.named}
        self._spares = {name: each for name, each in self._spares.items() if (name, each.id.step) in owed}
        if self._member.is_lead:
            self.writer.wait()
            for name, spare in self._spares.items():
                self.writer.unwritten.setdefault(name, spare).main = spare.main
            self._spares = {}
            self.writer.go_on()

    def note_members(self, members: Sequence[int]) -> None:
        if self._placement.is_sharded and not set(self._members) <= set(members):
            self._members = ()
            self.writer.stop_waiting_for_parts()

    def take_alone(self, info: StateInfo, names: Sequence[str], staging: StagingMemory) -> list[Unwritten]:
        """Copies of this member's files for these checkpoints, an ordinary one, and the named ones that are owed.

        The other members are not asked, since they may have gone on, or away.
        """
        self.follow_debt()
        names = [*filter(None, names), *[ORDINARY] * self._is_worth_a_file(info)]
        owed = [copy.copy(each) for name, each in self.writer.unwritten.copy().items() if name and name not in names]
        return owed + _copied(self._capture(info, names, with_main=self._writes_main), staging.copy)

    def moment(self, info: StateInfo) -> object:
        return info.round, info.mid_step, self._state.progress.broke_out

    @property
    def _writes_main(self) -> bool:
        return self._member.is_lead or self._member.keeps_copy

    def _save_in_background(self, group: Group, info: StateInfo) -> None:
        """Training waits for the copy, and on a disk for the write before. In a bucket this one stays owed instead."""
        writer = self.writer
        if not writer.folder.storage.is_bucket:
            self._await_earlier(group)
        else:
            is_idle = writer.halt_if_idle()
            if not all(group.exchange("idle", is_idle, bool) if self._placement.is_sharded else [is_idle]):
                return
        began = time.monotonic()
        for entry in _copied(self._prepare(group, info, [ORDINARY], skips_saved=True), self._staging.copy):
            entry.stall_s = time.monotonic() - began
            writer.unwritten[ORDINARY] = entry
        if self._placement.is_sharded:
            try:
                group.exchange("begun", 0, int)
            except GroupBroken:
                writer.stop_waiting_for_parts()
                raise

    def _await_earlier(self, group: Group, *, is_urgent: bool = False) -> None:
        self.writer.wait(is_urgent=is_urgent)
        if self._placement.is_sharded:
            group.exchange("idle", True, bool)
            if not is_urgent:
                self.writer.finish_waiting_for_parts()

    def _prepare(
        self, group: Group, info: StateInfo, names: Sequence[str], *, skips_saved: bool = False
    ) -> list[Unwritten]:
        """The result shares its tensors with the live objects."""
        is_sharded = self._placement.is_sharded
        # The lead drops its unwritten one first, so that it never waits for a part that another member has dropped.
        if ORDINARY in names and (self._member.is_lead or not is_sharded):
            self.writer.unwritten.pop(ORDINARY, None)
        is_needless = skips_saved and (self.writer.has_saved(self.moment(info)) or not self._is_worth_a_file(info))
        if is_sharded:
            progress = self._state.progress
            own = is_needless and self._member.is_lead, progress.spoiled_in
            answers = group.exchange("saving", own, tuple[bool, int | None])
            is_needless = any(each for each, _ in answers)
            progress.spoiled_in = min((step for _, step in answers if step is not None), default=None)
            if ORDINARY in names:
                self.writer.unwritten.pop(ORDINARY, None)
                self._members = group.members
        if self._member.keeps_copy and self._lacks_what_is_owed():
            names = [name for name in names if name]
        if is_needless:
            self.writer.published[ORDINARY] = info.step
            return []
        return self._capture(info, names, with_main=self._writes_main)

    def _lacks_what_is_owed(self) -> bool:
        """On a disk that has come since, an ordinary checkpoint would overtake a named one."""
        writer = self.writer
        owed = (each for each in self._member.debt.named if each.step > writer.published.get(each.name, 0))
        return any(each.name not in writer.unwritten for each in owed)

    def _is_worth_a_file(self, info: StateInfo) -> bool:
        """The script's own initial state is not, since a file would bind the folder to a mistaken first try.

        But shards that have been dealt out are whole nowhere else.
        """
        return bool(info.round or self._state.progress.broke_out or self._placement.is_sharded)

    def _capture(self, info: StateInfo, names: Sequence[str], *, with_main: bool) -> list[Unwritten]:
        member = self._member
        main = self._initial_weights.leave_out(self._state.capture(info)) if with_main and names else None
        part = self._placement.capture_part(member.rank)
        if main and part:
            main |= part.of_main
            for name, key in part.keys:
                if key in main.get("in_files", {}).get(name, ()):
                    del main["state"][name][key]
                elif key in main["state"][name]:
                    main["state"][name][key] = None  # It keeps its place in the order.
        entries = []
        for name in names:
            id = CheckpointId(info.step, self._state.progress.version_base + member.version, member.loop, name or None)
            entry = Unwritten(id, main, None, self.moment(info))
            if part:
                # Every member knows these names, and no other try at this checkpoint has them.
                tries = (f"{self._job} {member.generation} {info[:3]} {rank}" for rank in range(member.world_size))
                files = [id.part_name(f"{zlib.crc32(each.encode()):08x}") for each in tries]
                entry.part = {"part": files[member.rank], "state": part.state}
                entry.main = main and main | {"parts": files}
            entries.append(entry)
        return entries

    @contextmanager
    def _lent(self, entries: list[Unwritten]) -> Iterator[None]:
        """The writer has these only while training waits, since they may share memory with the live objects."""
        unwritten = self.writer.unwritten
        staging = StagingMemory() if ORDINARY in unwritten else self._staging  # That checkpoint is in its memory.
        unwritten.update({entry.name: entry for entry in _copied(entries, staging.lend)})
        try:
            yield
        finally:
            for entry in entries:
                unwritten.pop(entry.name, None)

    def _write_now(self, group: Group, *, insists: bool, is_last_chance: bool = False) -> str | None:
        if self._placement.is_sharded:
            own = self.writer.write_now(only_parts=True, insists=insists, is_last_chance=is_last_chance)
            if problem := next(filter(None, group.exchange("written", own or "", str)), None):
                return problem
        return self.writer.write_now(only_parts=False, insists=insists, is_last_chance=is_last_chance)

    def _keep_copies(self, entries: list[Unwritten]) -> None:
        """What has failed is tried again in the background."""
        for entry in _copied([each for each in entries if each.main or each.part], StagingMemory().copy):
            entry.stall_s = None if entry.id.name else 0.0
            self.writer.unwritten[entry.name] = entry

    def _note_owed(self, info: StateInfo, left: dict[int, _Left]) -> list[Named]:
        member = self._member
        payers = choose_payers(member.lead, left.keys() - set(member.joining))
        if not (names := left[member.lead].mains):
            return []
        if member.is_lead:
            self.writer.warn(
                f"the checkpoint that the script asked for in step {info.step} is not saved yet. Training goes on, "
                "while the workers keep a copy and keep trying",
                info.step,
            )
        elif member.worker in payers and not self._writes_main:
            spares = self._capture(info, [name for name in names if name], with_main=True)
            for spare in spares:
                spare.part = None
            self._spares |= {spare.name: spare for spare in _copied(spares, StagingMemory().copy)}
        return [
            Named(name, info.step, payers, tuple(worker for worker in left if name in left[worker].parts))
            for name in names
        ]


def _copied(entries: list[Unwritten], make_copy: Callable[[Any], Any]) -> list[Unwritten]:
    """Put copies in place of the entries' contents. What several entries share is copied once."""
    contents = make_copy([(entry.main, entry.part) for entry in entries]) if entries else ()
    for entry, (main, part) in zip(entries, contents, strict=True):
        entry.main = main
        entry.part = part
    return entries
