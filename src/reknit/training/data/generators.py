"""Seeds the random generators that a dataset or a collate function has of its own, as the global ones are seeded."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from reknit.core.sampling import Purpose, derive_seed
from reknit.training.data.parts import inner_datasets, makes_samples
from reknit.training.rng import GENERATORS, generator_state, seed_all, seed_generator, set_generator_state
from reknit.training.state.objects import is_helper
from reknit.training.state.reach import reach

_MOST_VALUES = 2000
_GLOBAL = (torch.default_generator, random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]


class OwnGenerators:
    """Those in the attributes of `root` and of its parts, and in the closures and globals of the project's own code."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._found: list[Any] = []
        self._valid_for: object = None

    def __getstate__(self) -> dict[str, Any]:
        """A spawned loader process has globals of its own."""
        return vars(self) | {"_found": []}

    def forget(self) -> None:
        """The script has changed the dataset."""
        self._valid_for = None

    @contextmanager
    def seeding(self, epoch: int) -> Iterator[Callable[[int], None]]:
        """Gives a function that seeds these and the global ones. The script may use them too, so they are put back."""
        if self._valid_for != (os.getpid(), epoch):  # `set_epoch` may make new ones.
            self._found = list({id(each): each for each in _find(self._root)}.values())
            self._valid_for = os.getpid(), epoch
        states = list(map(generator_state, self._found))
        try:
            yield partial(_seed, self._found) if self._found else seed_all
        finally:
            for generator, state in zip(self._found, states, strict=True):
                set_generator_state(generator, state)


def _find(root: Any) -> Iterator[Any]:
    if parts := inner_datasets(root):  # There may be thousands, which one search would not get through.
        yield from (each for part in parts for each in _find(part))
    if not parts or not type(root).__module__.startswith("torch."):
        values = reach({"": root}, lambda each: makes_samples(each) or is_helper(each), _MOST_VALUES)
        yield from (each for _, each in values if type(each) in GENERATORS and each not in _GLOBAL)


def _seed(generators: list[Any], seed: int) -> None:
    seed_all(seed)
    for number, generator in enumerate(generators):
        seed_generator(generator, derive_seed(seed, Purpose.SAMPLE, number))
