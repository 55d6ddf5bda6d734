"""What `reknit run --heal` hands to its workers, and how the hook gets into their processes."""

import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import msgspec

from reknit.errors import UsageError

VARIABLE = "REKNIT_HEAL"
PROGRAM = "REKNIT_HEAL_PROGRAM"
"""What follows the flags of `reknit run`, for a message that shows a better command."""
STARTED = "REKNIT_HEAL_STARTED"
"""When this machine's supervisor started, in seconds since the epoch."""
OWNER = "REKNIT_HEAL_PID"
"""The process that has the hook. `autoheal/boot/sitecustomize.py` spells this name too."""
_BOOT = str(Path(__file__).parent / "autoheal" / "boot")


class HealConf(msgspec.Struct, frozen=True, kw_only=True):
    """The arguments of `heal` and `ReknitStrategy`. None leaves one to the program."""

    reference_world_size: int | None = None
    shard: Literal["optimizer", "model", "none"] | None = None
    rebatch: bool | None = None
    seed: int | None = None
    exact: bool | None = None
    checkpoint_dir: str | None = None
    checkpoint_every: int | timedelta | None = None
    keep_checkpoints: int | None = None
    verify_every: int | None = None
    save_frozen: bool | None = None
    allow: frozenset[str] = frozenset()
    """With the words of `--allow`."""

    @property
    def arguments(self) -> dict[str, Any]:
        """Without `allow`, which the supervisor tells each worker itself."""
        values = msgspec.structs.asdict(self)
        return {name: each for name, each in values.items() if each is not None and name != "allow"}

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


def given() -> HealConf | None:
    """None without `--heal`."""
    text = os.environ.get(VARIABLE)
    return msgspec.json.decode(text, type=HealConf) if text else None


def added_to(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a script gives to an adapter itself, together with those of `--heal-conf`."""
    own = {name: each for name, each in arguments.items() if each is not None}
    added = conf.arguments if (conf := given()) else {}
    for name in own.keys() & added.keys():
        if own[name] != added[name]:
            raise UsageError(f"{name} is {own[name]} in the program, and {added[name]} in --heal-conf. Remove one")
    return own | added | ({"shard": None} if added.get("shard") == "none" else {})


def path_with_hook() -> str:
    """A `PYTHONPATH` with which any Python, behind any wrapper, waits for its program to import torch."""
    return os.pathsep.join(filter(None, [_BOOT, os.environ.get("PYTHONPATH")]))


def keep_hook_from_children() -> None:
    path = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    if rest := os.pathsep.join(each for each in path if each != _BOOT):
        os.environ["PYTHONPATH"] = rest
