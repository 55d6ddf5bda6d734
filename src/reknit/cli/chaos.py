"""The flags of `reknit run` that inject faults."""

import math
import secrets
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable

from reknit.cli import flags
from reknit.errors import UsageError
from reknit.supervisor.chaos import FAULTS
from reknit.supervisor.config import RandomFaults, Replay

_NEEDS = {"chaos_every": "chaos", "chaos_seed": "chaos", "chaos_speed": "chaos_trace", "chaos_time_unit": "chaos_trace"}


def declare(flag: Callable[..., None]) -> None:
    flag("--chaos", "LIST", f"inject these faults at random: {', '.join(FAULTS)}", type=_faults)
    flag("--chaos-every", "TIME", "from one fault to the next (default: 30)", type=flags.duration)
    flag("--chaos-seed", "N", "decides the faults and their targets (default: a new one)", type=flags.count)
    flag("--chaos-trace", "FILE", "replay a trace, as `reknit simulate` reads it, scaled to this machine's workers")
    flag("--chaos-speed", "FACTOR", "how much faster than it happened (default: 1)", type=_speed)
    flag("--chaos-time-unit", "UNIT", "of the trace's times, such as ms (default: its header's, else s)")


def plan(options: Namespace) -> RandomFaults | Replay | None:
    for given, needed in _NEEDS.items():
        if getattr(options, given) is not None and getattr(options, needed) is None:
            raise UsageError(f"--{given} needs --{needed}".replace("_", "-"))
    if options.chaos_trace is not None:
        from reknit.simulate.times import SECONDS_PER_UNIT
        from reknit.simulate.trace import read_trace

        if options.chaos:
            raise UsageError("--chaos cannot go with --chaos-trace")
        if options.chaos_time_unit not in (None, *SECONDS_PER_UNIT):
            raise UsageError(f"--chaos-time-unit must be one of {', '.join(SECONDS_PER_UNIT)}")
        return Replay(read_trace(options.chaos_trace, options.chaos_time_unit), options.chaos_speed or 1.0)
    if options.chaos:
        seed = secrets.randbelow(10**6) if options.chaos_seed is None else options.chaos_seed
        return RandomFaults(options.chaos, options.chaos_every or 30.0, seed)
    return None


def _faults(text: str) -> tuple[str, ...]:
    faults = tuple(name.strip() for name in text.split(","))
    for fault in faults:
        if fault not in FAULTS:
            raise ArgumentTypeError(f"{fault!r} is not one of {', '.join(FAULTS)}")
    return faults


def _speed(text: str) -> float:
    try:
        speed = float(text)
    except ValueError:
        speed = math.nan
    if not 1e-6 <= speed <= 1e12:
        raise ArgumentTypeError(f"{text!r} is not a positive factor such as 200")
    return speed
