"""A cache of the names of everything in the tracked modules. Every step needs them, and they are slow to build."""

import operator
import zlib

import torch
from torch import nn


class ModuleIndex:
    def __init__(self, roots: dict[str, nn.Module]) -> None:
        self.parameters: dict[nn.Parameter, str] = {}
        """Each parameter is here once, under its first name."""
        for name, root in roots.items():
            for key, parameter in root.named_parameters(prefix=name):
                self.parameters.setdefault(parameter, plain(key))
        parts = [part for name, root in roots.items() for part in root.named_modules(prefix=name)]
        self.modules = [(plain(key), module) for key, module in parts if not hasattr(module, "_orig_mod")]
        buffers = {
            (module, key): f"{name}.{key}"
            for name, module in self.modules
            for key, buffer in module._buffers.items()
            if buffer is not None and buffer.layout is torch.strided and key not in module._non_persistent_buffers_set
        }
        self.buffers = dict(sorted(buffers.items(), key=operator.itemgetter(1)))
        """The persistent, dense ones, by where they are kept. A script may register them in any order."""
        self.buffers_checksum = zlib.crc32(ascii(list(self.buffers.values())).encode())
        self._parts = [module for _, module in parts]
        self._contents = self._look()

    def is_current(self) -> bool:
        """Whether no module, parameter or buffer has been added, removed or replaced."""
        contents = self._look()
        return len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))

    def _look(self) -> list[object]:
        return [
            item
            for module in self._parts
            for registry in (module._modules, module._parameters, module._buffers)
            for _, item in registry.items()  # A scripted module's registries have no `values`.
        ]


def plain(key: str) -> str:
    """A key as it would be without `torch.compile`."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")
