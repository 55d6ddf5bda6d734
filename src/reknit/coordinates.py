"""What a worker inherits from its supervisor: its place in the job, as `REKNIT_*` variables."""

import os
import re
from dataclasses import dataclass, fields

from reknit.errors import UsageError

PROTOCOL = 1
"""The version of these variables."""

_NONCE = re.compile(r"[0-9a-fA-F-]{1,96}")
_DECIMAL = re.compile(r"[0-9]{1,18}")
_DEVICE = re.compile(r"cpu|cuda:[0-9]{1,9}")


@dataclass(frozen=True, kw_only=True)
class Coordinates:
    """A worker's place at its launch. In a job that heals, `Job` has the present rank and world size."""

    protocol: int
    job: str
    """A nonce, unique to the job."""
    rank: int
    world_size: int
    device: str
    """`cpu` or `cuda:N`, as torch in this worker numbers the devices."""
    lead_rank: int
    control: str
    """The path of the supervisor's socket."""
    worker: int
    """An id that no other process of the job has had."""

    def environment(self) -> dict[str, str]:
        return {variable: str(getattr(self, name)) for name, variable in VARIABLES.items()}


VARIABLES = {field.name: f"REKNIT_{field.name.upper()}" for field in fields(Coordinates)}


def coordinates() -> Coordinates | None:
    """Read what this process inherited, or return None if no supervisor started it."""
    given = {name: os.environ[variable] for name, variable in VARIABLES.items() if variable in os.environ}
    if not given:
        return None

    def checked(name: str, pattern: re.Pattern[str], expected: str) -> str:
        if not pattern.fullmatch(given[name]):
            raise UsageError(f"{VARIABLES[name]} must be {expected}, not {given[name]!r}")
        return given[name]

    def number(name: str) -> int:
        return int(checked(name, _DECIMAL, "a decimal number"))

    # Another protocol may have other variables, so it is the better explanation of any that are missing.
    if "protocol" in given and number("protocol") != PROTOCOL:
        raise UsageError(
            f"REKNIT_PROTOCOL is {given['protocol']}, but this reknit speaks protocol {PROTOCOL}: "
            "launch with the version that the script imports"
        )
    if missing := [variable for name, variable in VARIABLES.items() if name not in given and name != "worker"]:
        raise UsageError(f"the REKNIT_* coordinates are incomplete: missing {', '.join(missing)}")
    world_size = number("world_size")
    for name in ("rank", "lead_rank"):
        if number(name) >= world_size:
            raise UsageError(f"{VARIABLES[name]} is {given[name]}, outside a world of {world_size}")
    if not given["control"]:
        raise UsageError("REKNIT_CONTROL must be the path of a socket, but it is empty")
    return Coordinates(
        protocol=PROTOCOL,
        job=checked("job", _NONCE, "1 to 96 hex digits and dashes"),
        rank=number("rank"),
        world_size=world_size,
        device=checked("device", _DEVICE, "cpu or cuda:N"),
        lead_rank=number("lead_rank"),
        control=given["control"],
        worker=number("worker" if "worker" in given else "rank"),
    )
