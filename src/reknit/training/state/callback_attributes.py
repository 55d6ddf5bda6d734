"""The attributes of a framework's callbacks and of its trainer, even if those offer no state of their own."""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from reknit.training.state import codec, loading
from reknit.training.state.carrier import MAX_HELPERS, Carrier, Values
from reknit.training.state.checksums import checksums
from reknit.training.state.extra_entries import load_module
from reknit.training.state.objects import Key, Owners, find_owners, is_helper
from reknit.training.warn import WarnOnce


class CallbackAttributes(Carrier):
    """Their plain data, and the modules that are not a part of the model, such as its moving average."""

    def __init__(
        self,
        callbacks: Iterable[object],
        model: nn.Module,
        device: torch.device,
        warn: WarnOnce,
        *,
        ignored: Collection[str] = (),
        opaque: tuple[type, ...] = (),
        has_own_modules: bool = True,
    ) -> None:
        """Make it before the framework calls its first hook.

        Attributes with an `ignored` name, and objects of an `opaque` class, are for the adapter to see to. Without
        `has_own_modules`, a module travels only once it has changed, which spares a frozen reference model.
        """
        self._model = model
        self._ignored = ignored
        self._opaque = opaque
        self._roots: Owners = {}
        counts = Counter[str]()
        for callback in callbacks:
            counts[kind := type(callback).__name__] += 1
            self._roots[f"{kind}#{counts[kind]}"] = callback
        super().__init__(device, warn)
        states = self._all_module_states().items()
        self._first_modules = checksums(
            {key: each for key, each in states if not (has_own_modules and self._is_root(key))}
        )

    def owners(self) -> Owners:
        return self._roots | find_owners(self._roots, self._is_followed, MAX_HELPERS)

    def read(self) -> Values:
        values = super().read().items()
        return {key: each for key, each in values if not (self._is_root(key) and key[1] in self._ignored)}

    def changed(self) -> Values:
        """A callback's own tensor always travels, since it may be a copy of the weights that it was built with."""
        tensors = {key: each for key, each in self.read().items() if self._is_root(key) and _has_tensor(each)}
        return super().changed() | tensors

    def is_strict(self, owner: Any) -> bool:
        """A callback may time the steps, or open a writer on the lead alone."""
        return False

    def capture(self) -> dict[str, Any]:
        return super().capture() | {"modules": self._module_states()}

    def audited(self) -> dict[str, Any]:
        return super().audited() | {".".join(key): state for key, state in self._module_states().items()}

    @contextmanager
    def restoring(self, captured: dict[Any, Any]) -> Iterator[None]:
        captured = captured if "values" in captured else self._from_format_2(captured)
        with super().restoring(captured):
            yield
            for (path, name), module in self._modules().items():
                if (path, name) in captured["modules"]:
                    load_module(module, captured["modules"][path, name], f"{path}.{name}")

    def _find_originals(self, values: Values) -> list[str]:
        """A container that `on_train_begin` has made counts too, since a joiner has made one there as well."""
        made = {key: each for key, each in values.items() if isinstance(each, list | dict | set | deque)}
        new = loading.find_identities(made, width=0).keys() - self._identities.keys()
        return [*super()._find_originals(values), *new]

    def _is_followed(self, value: Any) -> bool:
        return is_helper(value) and not isinstance(value, self._opaque)

    def _modules(self) -> Values:
        return {key: each for key, each in self.read().items() if isinstance(each, nn.Module)}

    def _is_root(self, key: Key) -> bool:
        return key[0] in self._roots

    def _module_states(self) -> Values:
        """A helper's module travels only once it has changed."""
        states = self._all_module_states()
        now = checksums({key: states[key] for key in self._first_modules if key in states})
        return {key: each for key, each in states.items() if key not in now or now[key] != self._first_modules[key]}

    def _all_module_states(self) -> Values:
        own = set(self._model.parameters())
        return {key: each.state_dict() for key, each in self._modules().items() if own.isdisjoint(each.parameters())}

    def _from_format_2(self, saved: Values) -> dict[str, Any]:
        """That format has bare values, with lists and dicts for all containers. This worker's own supply the types."""
        own = self.read()
        modules = {key: each for key, each in saved.items() if isinstance(own.get(key), nn.Module)}
        values = {key: codec.encode(_with_arrays(each)) for key, each in saved.items() if key not in modules}
        for key in (key for key in values if isinstance(own.get(key), deque)):
            values[key] = {codec.DEQUE: (values[key], own[key].maxlen)}
        containers = {key: each for key, each in own.items() if key in values and not isinstance(each, Tensor)}
        return {"values": values, "modules": modules, "originals": loading.find_identities(containers), "deleted": []}


def _with_arrays(value: Any) -> Any:
    """Format 2 has each NumPy array as a tensor with a mark."""
    if type(value) is dict:
        return (
            value[codec.ARRAY].numpy()
            if codec.ARRAY in value
            else {at: _with_arrays(each) for at, each in value.items()}
        )
    return type(value)(map(_with_arrays, value)) if type(value) in (list, tuple) else value


def _has_tensor(value: Any, depth: int = 8) -> bool:
    if depth and issubclass(type(value), dict | list | tuple | deque):
        return any(_has_tensor(each, depth - 1) for each in (value.values() if isinstance(value, dict) else value))
    return type(value) is Tensor
