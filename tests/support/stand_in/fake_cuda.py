"""`torch.cuda` for the device in `device.cpp`, with its counters and its switches for faults. Import torch first.

What it takes from CUDA and torch:
- a thread starts on device 0, and setting a device, or a stream of another device, makes a context there;
- an error is sticky: every later call in the process raises it;
- `synchronize` waits for NCCL's kernels, which a stream's own `synchronize` does not.
"""

import ctypes
import os
import threading
import time
from types import SimpleNamespace

import torch

ECC_ERROR = 1


class State(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_long)
        for name in (
            "operations",  # Kernels and copies so far.
            "syncs",  # How often the host has blocked on the device.
            "allocated",  # Bytes.
            "peak",
            "pinned",
            "contexts",  # A bit for each device.
            "capacity",  # Bytes, or 0 for no limit.
            "error",  # Set it to `ECC_ERROR` to break the device.
            "miscomputes",  # Set it, and a matrix product has one wrong bit.
        )
    ]


_library = ctypes.CDLL(os.environ["FAKE_CUDA_LIBRARY"])
state = State.in_dll(_library, "fake_state")
host, check = torch.ops.fake.host, torch.ops.fake.check
in_flight = set()
"""NCCL's kernels that have not ended."""
hung = threading.Event()
"""Set it, and no later kernel of NCCL's starts, as if behind one that never ends."""


def visible():
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    return listed.split(",") if listed else []


def contexts():
    return [index for index in range(8) if state.contexts >> index & 1]


def _index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return _library.fake_get_device() if index is None else index


def _set_device(device):
    if _index(device) >= len(visible()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    state.contexts |= 1 << _index(device)
    _library.fake_set_device(_index(device))


def _exchange_device(index):
    before = _library.fake_get_device()
    if index >= 0:
        _library.fake_set_device(index)
    return before


def _set_stream(stream):
    if stream.device.index != _library.fake_get_device():
        _set_device(stream.device)


def _synchronize(device=None):
    state.syncs += 1
    while check() or in_flight or hung.is_set():
        time.sleep(0.001)


class _Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", _index(device))

    def wait_stream(self, other):
        """There is only one stream."""

    wait_event = wait_stream

    def record_event(self):
        check()
        return SimpleNamespace(query=lambda: check() or not hung.is_set())

    def synchronize(self):
        state.syncs += 1
        while check() or hung.is_set():
            time.sleep(0.001)


def _mse_loss(output, target, reduction=1):
    """The CPU's kernel resizes its result on the way, which an alias of device memory cannot do."""
    squares = (output - target) ** 2
    return [torch.clone, torch.mean, torch.sum][reduction](squares)


def _clone_storage(storage):
    """For `copy.deepcopy`. The constructor of storages in a CPU build knows no GPU."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _resize_storage(storage, size, resize=torch.UntypedStorage.resize_):
    """For FSDP2, which frees a storage and later gives it new memory. What it held is not kept."""
    if storage.device.type != "cuda":
        return resize(storage, size)
    torch.ops.fake.reallocate(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
    return storage


_kernels = torch.library.Library("aten", "IMPL")


def install():
    generator = SimpleNamespace(
        manual_seed=lambda seed: torch.ops.fake.seed(seed % 2**63),
        get_state=torch.ops.fake.get_state,
        set_state=torch.ops.fake.set_state,
    )
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: bool(visible()),
        device_count=lambda: len(visible()),
        current_device=lambda: _library.fake_get_device(),
        set_device=_set_device,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        synchronize=_synchronize,
        Stream=_Stream,
        Event=lambda: SimpleNamespace(record=lambda: None),
        mem_get_info=lambda device=None: ((total := state.capacity or 80 << 30) - state.allocated, total),
        current_stream=_Stream,
        set_stream=_set_stream,
        default_generators=(generator,) * 8,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        memory_allocated=lambda device=None: state.allocated,
        max_memory_allocated=lambda device=None: state.peak,
        reset_peak_memory_stats=lambda device=None: setattr(state, "peak", state.allocated),
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda *_, **__: True,
        get_device_capability=lambda device=None: (7, 0),
        empty_cache=lambda: None,
    )
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    torch.accelerator.current_stream = lambda *_: SimpleNamespace(is_capturing=lambda: False)
    torch.backends.cuda.is_built = lambda: True
    torch.UntypedStorage.clone = _clone_storage
    torch.UntypedStorage.resize_ = _resize_storage
    _kernels.impl("mse_loss", _mse_loss, "CUDA")
