"""A sharded job's checkpoints. Every member writes a part, and the lead then publishes the file that lists them."""

import secrets
from collections.abc import Callable, Sequence
from typing import TypeVar

from reknit.core import placement
from reknit.core.effects import StateInfo
from reknit.core.events import Event, Kind
from reknit.errors import CheckpointError, FolderError, UsageError
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.backlog import Backlog, Unwritten
from reknit.training.checkpoints.file_format import Parts
from reknit.training.checkpoints.staging import StagingMemory
from reknit.training.comm.group import Group
from reknit.training.context import Context
from reknit.training.process.crashes import MismatchNote
from reknit.training.sharding.holdings import Holdings

T = TypeVar("T")


class PartWriter:
    def __init__(self, context: Context, holdings: Holdings, sizes: Callable[[], list[int]]) -> None:
        self._context, self._holdings, self._sizes = context, holdings, sizes
        self._checkpointer, self._rounds = context.checkpointer, context.rounds
        self._folder = context.checkpointer.folder
        self._backlog, self._staging = Backlog(self._write), StagingMemory()
        self._checkpointer.backlogs.append(self._backlog)
        self._problem: str | None = None
        self._writers: tuple[int, ...] = ()
        """Of the newest checkpoint."""

    def save(self, group: Group, info: StateInfo, version: int, *, background: bool, is_final: bool) -> str | None:
        """Every member calls this, in place of `Checkpointer.save`."""
        if self._folder is None:
            return self._checkpointer.save(info, version, background=background, is_final=is_final)
        may_skip = background and self._folder.storage.is_bucket
        if not self._meet(group, may_skip=may_skip):
            self._checkpointer.postpone()
            return None
        is_wanted = self._rounds.member.is_lead and self._checkpointer.wants(info, may_skip=may_skip)
        if not any(self._exchange(group, "wanted", is_wanted, bool)):
            return None
        parts, problem = self._write_parts(group, info, version, None, background=background, is_final=is_final)
        if problem or not self._rounds.member.is_lead:
            return problem
        return self._checkpointer.save(info, version, background=background, is_final=is_final, parts=parts)

    def save_requested(self, group: Group, info: StateInfo, version: int, names: Sequence[str | None]) -> None:
        """Every member calls this, in place of `Checkpointer.save_requested`."""
        for name in sorted(names, key=lambda name: (name is None, name)) if self._folder else ():
            self._meet(group, may_skip=False)
            parts, problem = self._write_parts(group, info, version, name, background=False, is_final=True)
            if self._rounds.member.is_lead and problem:
                self._warn(f"the checkpoint that the script asked for in step {info.step} is lost: {problem}")
            elif self._rounds.member.is_lead:
                self._checkpointer.save_requested(info, version, [name], parts)

    def note_members(self, members: Sequence[int]) -> None:
        if not set(self._writers) <= set(members):
            self._writers = ()
            self._checkpointer.stop_waiting_for_parts()

    def require_shared_folder(self, group: Group, source: int) -> None:
        """Each member looks for a file that the rank `source` has just made."""
        folder = self._folder
        if folder is None or "://" in str(folder):
            return
        word = secrets.token_hex(8) if group.rank == source else ""
        try:
            if word:
                folder.write_note("shared", word)
        except OSError:
            word = ""  # The next checkpoint will report it.
        word = group.exchange("note", word, str)[source]
        sees = not word or folder.has_note("shared", word)
        seen = group.exchange("seen", (sees, group.welcome.is_initial), tuple[bool, bool])
        blind = [worker for worker, (has_seen, _) in zip(group.members, seen, strict=True) if not has_seen]
        is_launch = any(is_initial and not has_seen for has_seen, is_initial in seen) and not self._rounds.member.round
        if is_launch or not sees:
            error = UsageError(
                f"a sharded job needs one checkpoint folder for all machines, since each worker writes a part. But "
                f"worker {blind[0]} does not see what worker {group.members[source]} writes to {folder}. Give "
                "reknit.init a checkpoint_dir on a shared disk, or in a bucket"
            )
            if not is_launch:
                error.add_note(MismatchNote("Every machine must have the job's checkpoint folder."))
            raise error

    def close(self) -> None:
        self._backlog.halt(self._checkpointer.on_progress)
        self._checkpointer.backlogs.remove(self._backlog)

    def _meet(self, group: Group, *, may_skip: bool) -> bool:
        """Returns whether every member's last write has ended, which it waits for unless it `may_skip`."""
        state = self._context.state
        if is_idle := not may_skip or self._backlog.halt_if_idle():
            self._backlog.halt(self._checkpointer.on_progress)
            state.finite_weights.require(state.progress)
        answers = self._exchange(group, "idle", (is_idle, state.progress.spoiled_in), tuple[bool, int | None])
        state.progress.spoiled_in = min((step for _, step in answers if step is not None), default=None)
        if not (are_idle := all(each for each, _ in answers)) and is_idle:
            self._backlog.start()
        return are_idle

    def _write_parts(
        self, group: Group, info: StateInfo, version: int, name: str | None, *, background: bool, is_final: bool
    ) -> tuple[Parts, str | None]:
        """Returns what the lead's file is to list, and why it cannot be written."""
        holdings, id = self._holdings, self._checkpointer.id_of(info, version, name)
        own = id.part_name(secrets.token_hex(4))
        writers = placement.choose_one(self._sizes(), holdings.owners)
        files = self._exchange(group, "parts", own, str)
        keys = [key for shard in holdings.in_parts() for key in holdings.keys[shard]]
        content = {"part": own, "state": holdings.capture(at for at, rank in enumerate(writers) if rank == group.rank)}
        self._writers, self._problem, problem = group.members, None, None
        if background:
            is_retried = self._folder is not None and self._folder.storage.is_bucket
            self._backlog.entries[None] = Unwritten(id, self._staging.copy(content), is_retried=is_retried)
            self._backlog.start()
        else:
            self._backlog.entries[None] = Unwritten(id, self._staging.lend(content))
            self._checkpointer.write_now(self._backlog, insists=is_final)
            self._backlog.entries.clear()
            problem = next(filter(None, self._exchange(group, "written", self._problem or "", str)), None)
        return Parts(files, keys), problem

    def _write(self, entry: Unwritten) -> bool:
        try:
            if self._folder is not None:
                file_format.write_part(self._folder, entry.content)
        except (CheckpointError, FolderError) as error:
            if self._problem != str(error):
                self._warn(f"{error}. Earlier checkpoints are kept", entry.id.step)
            self._problem = str(error)
            return False
        self._problem = None
        return True

    def _exchange(self, group: Group, topic: str, value: T, kind: type[T]) -> list[T]:
        self._rounds.publish_position(waiting=True)
        answers = group.exchange(topic, value, kind)
        self._rounds.publish_position(waiting=False)
        return answers

    def _warn(self, message: str, step: int | None = None) -> None:
        self._context.client.log_event(Event(kind=Kind.WARNING, message=message, step=step))
