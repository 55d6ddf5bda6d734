"""The errors that reknit raises, split by who is at fault."""

from reknit.masking import mask


class ReknitError(Exception):
    """The base of every error that reknit raises on purpose. Its message has any secrets masked."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(mask(each) if isinstance(each, str) else each for each in args))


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
