"""Random generators: the global ones of torch, NumPy and `random`, and the state of a script's own."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
"""Checkpoints name a kind by its place here."""


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed the CPU's generators and `device`'s. `torch.manual_seed` would visit every GPU of the machine."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed >> 32)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def fork_rng(device: torch.device | None = None) -> Iterator[None]:
    """Leave the generators as they were found."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng([device] if device is not None and device.type == "cuda" else []):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(seed >> 32)
    else:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


def generator_state(generator: Any) -> str:
    """The state is JSON, and checkpoints hold it."""
    if isinstance(generator, torch.Generator):
        return json.dumps(generator.get_state().numpy().tobytes().hex())
    if isinstance(generator, random.Random):
        return json.dumps(generator.getstate())
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return json.dumps(state, default=np.ndarray.tolist)


def set_generator_state(generator: Any, text: str) -> None:
    state = json.loads(text)
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def new_generator(number: int, text: str, device_type: str) -> Any:
    """`number` is a place in `GENERATORS`, and `text` is from `generator_state`."""
    kind: Any = GENERATORS[number]
    if kind in (torch.Generator, random.Random):
        generator = kind(device_type) if kind is torch.Generator else kind()
    else:
        algorithms = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
        generator = kind(algorithms[json.loads(text)["bit_generator"]]())
    set_generator_state(generator, text)
    return generator
