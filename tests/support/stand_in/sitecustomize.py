"""With this folder on `PYTHONPATH`, every process that imports torch gets the stand-in device, and no other pays."""

import ctypes
import importlib
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class _Torch(SourceFileLoader):
    def exec_module(self, module):
        ctypes.CDLL(os.environ["FAKE_CUDA_LIBRARY"])
        super().exec_module(module)
        importlib.import_module("fake_cuda").install()
        importlib.import_module("fake_nccl").install()

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name)
        spec.loader = _Torch(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Torch)
if PathFinder.find_spec("triton"):  # It comes with torch's CUDA builds, and its kernels need a real driver.
    sys.modules["triton"] = None
