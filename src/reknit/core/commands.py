"""What a person can ask of a running job, and its answer. Each is one line of JSON on the control socket."""

from enum import StrEnum

from msgspec import Struct


class Scale(Struct, frozen=True, tag="scale"):
    workers: int
    """On the node that is asked."""


class Drain(Struct, frozen=True, tag="drain"):
    worker: int


class Stop(Struct, frozen=True, tag="stop"):
    pass


Command = Scale | Drain | Stop


class Result(StrEnum):
    DONE = "done"
    REFUSED = "refused"
    """Nothing was changed."""
    FAILED = "failed"


class Answer(Struct, frozen=True):
    result: Result
    message: str
