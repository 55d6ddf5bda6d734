"""The members' checkpoint folders. On several machines each may be another disk, and all must have what counts."""

import secrets
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from reknit.core.member import Member
from reknit.core.messages import Directive
from reknit.errors import CheckpointError, FolderError, UsageError
from reknit.training.checkpoints.folder import CheckpointFolder, CheckpointId
from reknit.training.comm.group import Group
from reknit.training.process.crashes import MismatchNote
from reknit.training.rounds import outputs
from reknit.training.state.progress import Progress
from reknit.wording import Message

_PIECE_BYTES = 16 << 20


class _File(NamedTuple):
    id: CheckpointId
    size: int


class Folders:
    def __init__(self, folder: CheckpointFolder, member: Member) -> None:
        self._folder = folder
        self._member = member
        self._identities: dict[int, str] = {}
        """For each member of the group, a word that is equal for those that share a folder."""
        self._newcomers: Collection[int] = ()

    @property
    def are_separate(self) -> bool:
        return len(set(self._identities.values())) > 1

    @property
    def has_new(self) -> bool:
        return bool(self._newcomers)

    @property
    def is_new(self) -> bool:
        """Whether this member is the first of a folder that no holder of the state has."""
        return self._member.worker in self._newcomers

    def compare(self, group: Group, directive: Directive) -> None:
        """Every member calls this when a group has connected."""
        if not (directive.keeps_group and self._identities):
            own = self._folder.identity
            identities = group.exchange("folders", own, str) if directive.spans_nodes else [own] * group.size
            self._identities = dict(zip(group.members, identities, strict=True))
        known = {each for worker, each in self._identities.items() if worker not in directive.joiners}
        self._newcomers = {
            each: worker for worker, each in reversed(self._identities.items()) if each not in known
        }.values()

    def choose_writers(self, directive: Directive) -> None:
        """One member for each folder writes every checkpoint. A folder that is new to the job is owed one."""
        member, identities = self._member, self._identities
        in_order = sorted(identities, key=lambda worker: (worker != directive.lead, worker in directive.joiners))
        writer = next(worker for worker in in_order if identities[worker] == identities[member.worker])
        member.keeps_copy = member.worker == writer != directive.lead
        if self._newcomers and member.holds_state and member.round:
            member.debt = member.debt.owing(member.step + 1)

    def copy_finals(self, group: Group, loop: int) -> None:
        """Every member calls this, with the loop that it knows the job to be at."""
        loop = max(group.exchange("loop", loop, int))
        files = reversed([file for file in self._files() if not file.id.name and file.id.loop < loop])
        self._copy(group, {str(file.id.loop): file for file in files})

    def copy_named(self, group: Group, progress: Progress) -> None:
        """Every member calls this, once all have the state. A name's newest file may be on any disk."""
        own = progress.version_base
        with suppress(OSError):
            own = max(own, self._folder.next_version())
        progress.version_base = max(group.exchange("versions", own, int))
        position = self._member.loop, progress.step
        files = [file for file in self._files() if file.id.name and (file.id.loop, file.id.step) <= position]
        self._copy(group, {str(file.id.name): file for file in reversed(files)})

    def require_shared(self, group: Group, source: int) -> None:
        """For a sharded job. Each member looks for a file that the worker `source` has just made."""
        folder = self._folder
        if folder.storage.is_remote:
            return
        word = secrets.token_hex(8) if self._member.worker == source else ""
        try:
            if word:
                folder.write_note("shared", word)
        except OSError:
            word = ""  # The next checkpoint will report it.
        word = group.exchange("note", word, str)[group.members.index(source)]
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
                    source=source,
                    folder=folder,
                )
            )
            if not is_launch:
                error.add_note(MismatchNote("Every machine must have the job's checkpoint folder."))
            raise error

    def _files(self) -> list[_File]:
        """The checkpoints on this member's disk, the newest first. All members see the same bucket."""
        with suppress(OSError):
            files = [] if self._folder.storage.is_bucket else self._folder.files()
            return sorted(
                (_File(each.id, each.size) for each in files if not each.status), key=lambda each: each.id.age
            )[::-1]
        return []

    def _copy(self, group: Group, own: dict[str, _File]) -> None:
        """Give every folder the newest file that any has under each key. A disk that fails only ends its own copy."""
        folder = self._folder
        found = group.exchange("files", own, dict[str, _File])
        is_first = list(self._identities.values()).index(self._identities[self._member.worker]) == group.rank
        for key in sorted({key for each in found for key in each}):
            ranks = [rank for rank, each in enumerate(found) if key in each]
            source = max(ranks, key=lambda rank: found[rank][key].id.age)
            id, size = found[source][key]
            lacks = [key not in each or not _is_as_good(each[key].id, id) for each in found]
            if not any(lacks):
                continue
            pieces = _pieces(group, folder if group.rank == source else None, id.file_name, size)
            with suppress(OSError, CheckpointError, FolderError):
                if is_first and lacks[group.rank]:
                    with folder.write_file(id.file_name) as copy:
                        for piece in pieces:
                            copy.write(piece)
                    if id.name:
                        folder.prune(id, 1, {})
            with suppress(OSError):
                all(pieces)  # The others go on, whatever has happened to this worker's disk.


def _is_as_good(own: CheckpointId, newest: CheckpointId) -> bool:
    """A loop's final checkpoint may have been saved under several versions."""
    return own == newest if own.name else own.step == newest.step


def _pieces(group: Group, source: CheckpointFolder | None, name: str, size: int) -> Iterator[bytes]:
    """If the source cannot read on, every member gets an `OSError`."""
    for start in range(0, size, _PIECE_BYTES):
        own = b""
        if source is not None:
            with suppress(OSError), source.read_file(name) as file:
                file.seek(start)
                own = file.read(_PIECE_BYTES)
        piece = b"".join(outputs.all_gather(group, own, "the copy of a checkpoint"))
        if len(piece) < min(_PIECE_BYTES, size - start):
            raise OSError(f"{name} could not be read")
        yield piece
