"""What bitsandbytes and TRL ask of a GPU, and the stand-in device lacks. Import this before either of them."""

import ctypes
import os
import sys
from types import ModuleType

import torch
from torch.utils._pytree import tree_map_only

paged_blocks = []
"""As in bitsandbytes, paged memory is never freed."""


def _allocate_paged(size):
    paged_blocks.append(block := ctypes.create_string_buffer(size.value))
    return ctypes.addressof(block)


def _host(tensor):
    assert tensor.is_cuda or getattr(tensor, "is_paged", False), "a CUDA kernel was given the host's memory"
    return torch.ops.fake.host(tensor.detach()) if tensor.is_cuda else tensor


def _on_the_host(operator):
    def kernel(*args, **kwargs):
        torch.ops.fake.check()
        on_host, kwargs = tree_map_only(torch.Tensor, _host, (args, kwargs))
        return tree_map_only(torch.Tensor, torch.Tensor.cuda, operator(*on_host, **kwargs))

    return kernel


def _addmm_in_dtype(start, left, right, out_dtype, *, beta=1, alpha=1, out):
    return torch.addmm(start, left.to(out_dtype), right.to(out_dtype), beta=beta, alpha=alpha, out=out)


def _install_for_bitsandbytes(kernels):
    # Its CUDA kernels need a native library. Without them, an operator runs its default kernel, written in torch.
    sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("ops")
    from bitsandbytes.cextension import lib

    vars(lib).update(dict.fromkeys(["cfill_fp32", "cfill_uint8", "cprefetch"], lambda *_: None))
    lib.cget_managed_ptr = _allocate_paged
    # The default kernels of the first two are slow. The others get paged tensors, which torch takes for the host's.
    names = "dequantize_4bit", "dequantize_blockwise", "optimizer_update_32bit", "optimizer_update_8bit_blockwise"
    for name in names:
        kernels.impl(name, _on_the_host(getattr(torch.ops.bitsandbytes, name).default), "CUDA")


def _install_for_trl(kernels):
    # Many CPUs are a hundred times slower in bfloat16, so a real model uses that only where a test asks for it.
    torch.cuda.is_bf16_supported = lambda including_emulation=True: including_emulation or "NATIVE_BF16" in os.environ
    kernels.impl("addmm.dtype_out", _addmm_in_dtype, "CUDA")


if "FAKE_CUDA_LIBRARY" in os.environ:
    _install_for_bitsandbytes(_of_bitsandbytes := torch.library.Library("bitsandbytes", "IMPL"))
    _install_for_trl(_of_aten := torch.library.Library("aten", "IMPL"))
