"""The values of `--heal-conf`."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from reknit.cli import flags
from reknit.errors import UsageError
from reknit.heal_conf import HealConf
from reknit.recipe import parse_allow

_BEFORE_A_KEY = re.compile(r",(?=\s*[\w-]+\s*=|\s*$)")
"""Any other comma is part of a value, as in `allow=changes,untracked`."""
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def parse(texts: Sequence[str], allow: frozenset[str]) -> HealConf:
    """`texts` has the value of each `--heal-conf`, and `allow` the words of `--allow`."""
    values: dict[str, Any] = {}
    for pair in (each for text in texts for each in _BEFORE_A_KEY.split(text) if each.strip()):
        spelled, _, value = (part.strip() for part in pair.partition("="))
        if (key := spelled.replace("-", "_")) not in _PARSERS:
            raise UsageError(f"--heal-conf has no key {spelled!r}. It takes KEY=VALUE, for: {', '.join(_PARSERS)}")
        if not value:
            raise UsageError(f"--heal-conf {key} has no value, as from a shell variable that is not set")
        try:
            values[key] = _PARSERS[key](value)
        except ArgumentTypeError as error:
            raise UsageError(f"--heal-conf {key}: {error}") from None
    if values.get("verify_every") and not values.get("exact"):
        raise UsageError("--heal-conf verify_every needs exact=true")
    return HealConf(**values | {"allow": allow | values.get("allow", frozenset())})


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ArgumentTypeError(f"{text!r} is not true or false")
    return _TRUTHS[text.lower()]


def _shard(text: str) -> str:
    if text.lower() not in ("optimizer", "model", "none"):
        raise ArgumentTypeError(f"{text!r} is not optimizer, model or none")
    return text.lower()


def _folder(text: str) -> str:
    """The program may change its working directory, as under Hydra."""
    return text if ":/" in text else str(Path(text).expanduser().absolute())


def _interval(text: str) -> int | timedelta:
    """A bare number counts steps."""
    return timedelta(seconds=flags.duration(text)) if text[-1].isalpha() else flags.positive_count(text)


_PARSERS: dict[str, Callable[[str], object]] = {
    "reference_world_size": flags.positive_count,
    "shard": _shard,
    "rebatch": _truth,
    "seed": flags.count,
    "exact": _truth,
    "checkpoint_dir": _folder,
    "checkpoint_every": _interval,
    "keep_checkpoints": flags.positive_count,
    "verify_every": flags.positive_count,
    "save_frozen": _truth,
    "allow": parse_allow,
}
