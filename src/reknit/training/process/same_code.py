"""Keeps out a replacement that would train with other code than the job was launched with."""

from collections.abc import Mapping

from reknit.errors import UsageError
from reknit.system import sources
from reknit.training.process.crashes import MismatchNote
from reknit.training.warn import WarnOnce, some_of


def require_same_code(expected: Mapping[str, int]) -> None:
    if changed := sources.find_changed(expected):
        error = UsageError(
            f"{some_of(changed)} has changed since the job was launched, so this worker would train with other code "
            "than the rest. Put the file back, or stop the job and resume it with the new code"
        )
        error.add_note(MismatchNote("To edit freely, launch the job from a copy of the project."))
        raise error


def note_code(warn: WarnOnce) -> None:
    """Call this as soon as the script has done its imports."""
    if edited := sources.find_edited_since_start():
        warn(
            f"{some_of(edited)} was written while a worker was starting, so workers may have different code and "
            "reknit cannot tell. If that was an edit, stop the job and launch it again"
        )
