"""Calls `set_epoch` on a dataset or a sampler, unless the script does that itself."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from reknit.core.sampling import Purpose, derive_seed
from reknit.training.data.parts import inner_datasets
from reknit.training.rng import fork_rng, seed_all

Call = tuple[Any, ...]
"""Positional and keyword arguments. It is empty if they are not known."""
_is_noting = ContextVar("is_noting", default=True)


@contextmanager
def unnoted() -> Iterator[None]:
    """Calls of `set_epoch` in this block do not count as the script's."""
    token = _is_noting.set(False)
    try:
        yield
    finally:
        _is_noting.reset(token)


class EpochTaker:
    """An object that has `set_epoch`."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.epoch = -1
        self.scripts_call: Call | None = None
        """The last one. Once there is one, the epoch is the script's to set."""

    @staticmethod
    def fits(owner: Any) -> bool:
        try:
            inspect.signature(owner.set_epoch).bind(0)
        except (AttributeError, TypeError, ValueError):
            return False
        return True

    @contextmanager
    def noting_calls(self) -> Iterator[None]:
        """The class is patched, since an attribute of the object would go into the script's copies of it."""
        kind = type(self.owner)
        method = inspect.getattr_static(kind, "set_epoch", None)
        is_own = "set_epoch" in vars(kind)
        if not inspect.isfunction(method):
            yield
            return

        @functools.wraps(method)
        def set_epoch(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if owner is self.owner and _is_noting.get():
                self.scripts_call = args, kwargs
            return method(owner, *args, **kwargs)

        kind.set_epoch = set_epoch
        try:
            yield
        finally:
            kind.set_epoch = method
            if not is_own:
                del kind.set_epoch


class Epochs:
    """Tells a dataset the epoch of the samples that are about to be read. Each loader process has a copy."""

    def __init__(self, dataset: Any, seed: int, samplers: Sequence[EpochTaker] = ()) -> None:
        """The script's calls on `samplers` are noted and repeated too. They are told the epoch when it is drawn."""
        self._seed = seed
        self._takers = [EpochTaker(each) for each in _find_takers(dataset)]
        self._noted = [*self._takers, *samplers]
        self.scripts_settings: list[tuple[Any, str]] = []
        """The numbers and strings that the script has changed, each as its owner and its name."""

    def __getstate__(self) -> dict[str, Any]:
        """A spawned loader process needs no sampler, and one may not be picklable."""
        return vars(self) | {"_noted": self._takers}

    @property
    def is_automatic(self) -> bool:
        return any(taker.scripts_call is None for taker in self._takers)

    def set(self, epoch: int) -> None:
        for taker in self._takers:
            if taker.scripts_call is None and taker.epoch != epoch:
                self._call(taker, epoch)

    def scripts_calls(self) -> list[Call | None]:
        return [taker.scripts_call for taker in self._noted]

    def repeat(self, calls: list[Call | None]) -> None:
        for taker, call in zip(self._noted, calls, strict=False):
            if call:
                taker.owner.set_epoch(*call[0], **call[1])
            if call is not None:
                taker.scripts_call = call

    def install(self, undo: ExitStack) -> None:
        for taker in self._noted:
            undo.enter_context(taker.noting_calls())

    def _call(self, taker: EpochTaker, epoch: int) -> None:
        settings = [(vars(owner), name, vars(owner).get(name)) for owner, name in self.scripts_settings]
        with fork_rng():
            seed_all(derive_seed(self._seed, Purpose.EPOCH, epoch))
            taker.owner.set_epoch(epoch)
        taker.epoch = epoch
        taker.scripts_call = None
        # The script may have set the epoch unseen: by an assignment, or with a method that it bound before the loop.
        for attributes, name, value in settings:
            if attributes.get(name) != value:
                attributes[name] = value
                taker.scripts_call = ()


def _find_takers(dataset: Any) -> list[Any]:
    if EpochTaker.fits(dataset):
        return [dataset]
    return list({id(each): each for inner in inner_datasets(dataset) for each in _find_takers(inner)}.values())
