"""A sharded job's checkpoints. Every member writes a part, and the lead then publishes the file that lists them."""

import secrets
from collections.abc import Callable, Sequence

from reknit.core import placement
from reknit.core.member import Member
from reknit.errors import CheckpointError, FolderError, UsageError
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.backlog import Backlog, Unwritten
from reknit.training.checkpoints.file_format import Parts
from reknit.training.checkpoints.staging import StagingMemory
from reknit.training.checkpoints.writer import SaveRequest, Writer
from reknit.training.comm.group import Group
from reknit.training.process.crashes import MismatchNote
from reknit.training.sharding.holdings import Holdings
from reknit.wording import Message


class PartWriter:
    def __init__(self, writer: Writer, holdings: Holdings, sizes: Callable[[], list[int]], member: Member) -> None:
        self._writer = writer
        self._folder = writer.folder
        self._holdings = holdings
        self._sizes = sizes
        self._member = member
        self._backlog = Backlog(self._write, writer.waits)
        self._staging = StagingMemory()
        self._problem: str | None = None
        self._writers: tuple[int, ...] = ()
        """The members that write the newest checkpoint."""

    def save(self, group: Group, request: SaveRequest) -> str | None:
        """Every member calls this, in place of `Writer.save`."""
        is_lead = self._member.is_lead
        for name in request.names_in_order:
            self._meet(group, request)
            whole, problem = self._write_parts(group, request._replace(names=[name]))
            if is_lead and problem:
                self._writer.warn(
                    f"the checkpoint that the script asked for in step {request.info.step} is lost: {problem}"
                )
            elif is_lead:
                self._writer.save(whole)
        if request.names:
            return None
        if not self._meet(group, request):
            self._writer.is_overdue = True
            return None
        is_wanted = is_lead and self._writer.make_ready(request) and not self._writer.has_saved(request)
        if not any(group.exchange("wanted", is_wanted, bool)):
            return None
        whole, problem = self._write_parts(group, request)
        return self._writer.save(whole) if is_lead and not problem else problem

    def note_members(self, members: Sequence[int]) -> None:
        if not set(self._writers) <= set(members):
            self._writers = ()
            self._writer.stop_waiting_for_parts()

    def require_shared_folder(self, group: Group, source: int) -> None:
        """Each member looks for a file that the rank `source` has just made."""
        folder = self._folder
        if folder.storage.is_remote:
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
        is_launch = any(is_initial and not has_seen for has_seen, is_initial in seen) and not self._member.round
        if is_launch or not sees:
            error = UsageError(
                Message(
                    "unshared-folder",
                    "a sharded job needs one checkpoint folder for all machines, since each worker writes a part. But "
                    "worker {blind} does not see what worker {source} writes to {folder}",
                    "Give {init} a checkpoint_dir on a shared disk, or in a bucket",
                    blind=blind[0],
                    source=group.members[source],
                    folder=folder,
                )
            )
            if not is_launch:
                error.add_note(MismatchNote("Every machine must have the job's checkpoint folder."))
            raise error

    def close(self) -> None:
        self._backlog.halt()

    def _meet(self, group: Group, request: SaveRequest) -> bool:
        """Returns whether every member's last write has ended. Training waits for that, except for a bucket."""
        progress = request.state.progress
        if is_idle := not (request.background and self._folder.storage.is_bucket) or self._backlog.halt_if_idle():
            self._backlog.halt()
        answers = group.exchange("idle", (is_idle, progress.spoiled_in), tuple[bool, int | None])
        progress.spoiled_in = min((step for _, step in answers if step is not None), default=None)
        if not (are_idle := all(each for each, _ in answers)) and is_idle:
            self._backlog.start()
        return are_idle

    def _write_parts(self, group: Group, request: SaveRequest) -> tuple[SaveRequest, str | None]:
        """Returns the request for the lead's file, which lists the parts, and why that cannot be written."""
        holdings = self._holdings
        id = self._writer.id_of(request, *request.names)
        own = id.part_name(secrets.token_hex(4))
        writers = placement.choose_one(self._sizes(), holdings.owners)
        files = group.exchange("parts", own, str)
        keys = [key for shard in holdings.in_parts() for key in holdings.keys[shard]]
        content = {"part": own, "state": holdings.capture(at for at, rank in enumerate(writers) if rank == group.rank)}
        self._writers = group.members
        self._problem = problem = None
        if request.background:
            is_retried = self._folder.storage.is_bucket
            self._backlog.entries[None] = Unwritten(id, self._staging.copy(content), is_retried=is_retried)
            self._backlog.start()
        else:
            self._backlog.entries[None] = Unwritten(id, self._staging.lend(content))
            self._backlog.write_now(insists=request.is_final or bool(request.names))
            self._backlog.entries.clear()
            problem = next(filter(None, group.exchange("written", self._problem or "", str)), None)
        return request._replace(parts=Parts(files, keys)), problem

    def _write(self, entry: Unwritten) -> bool:
        try:
            file_format.write_part(self._folder, entry.content)
        except (CheckpointError, FolderError) as error:
            if self._problem != str(error):
                self._writer.warn(f"{error}. Earlier checkpoints are kept", entry.id.step)
            self._problem = str(error)
            return False
        self._problem = None
        return True
