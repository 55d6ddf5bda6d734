"""The errors that reknit raises, split by who is at fault."""

from collections.abc import Callable

from reknit.masking import mask
from reknit.wording import OWN_LOOP, Message, Wording

watchers: list[Callable[["ReknitError"], None]] = []
"""Each is shown every error as it is made. A worker thereby knows of one that its script catches before it exits."""


class ReknitError(Exception):
    """The base of every error that reknit raises on purpose. Its message has any secrets masked."""

    def __init__(self, *args: object) -> None:
        self._message = args[0] if args and isinstance(args[0], Message) else None
        super().__init__(*(mask(OWN_LOOP(each)) if isinstance(each, str | Message) else each for each in args))
        self.code = self._message and self._message.code
        """Names the mistake, if its words or its remedy depend on whether the script has a loop of its own."""
        self.fields = self._message.fields if self._message else {}
        for watch in watchers:
            watch(self)

    def reword(self, wording: Wording) -> None:
        if self._message is not None:
            self.args = (mask(wording(self._message)),)


class UsageError(ReknitError):
    """The script or the command line breaks a rule of use. Trying again cannot help."""


class ConfigError(UsageError, ValueError):
    """A setting is outside its range."""


class FolderError(UsageError):
    """A folder is in use by another job, or cannot be written. It ends a job with status 2, wherever it is found."""


class CheckpointError(ReknitError):
    """A checkpoint could not be read or written."""


class ReplicaError(ReknitError):
    """Members that should hold the same weights do not."""


class NonFiniteError(ReknitError):
    """A weight has become NaN or infinite."""


class Stopped(SystemExit):
    """Raised from the loop when this worker is drained, the job is stopped, or a joiner comes too late."""

    def __init__(self, reason: str = "", status: int = 0) -> None:
        super().__init__(status)
        self.reason = reason

    def __str__(self) -> str:
        return self.reason
