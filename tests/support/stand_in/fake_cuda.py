"""`torch.cuda` for the device in `device.cpp`, with its counters and its switches for faults. Import torch first.

What it takes from CUDA and torch:
- a thread starts on device 0, and setting a device, or a stream of another device, makes a context there;
- an error is sticky: every later call in the process raises it;
- `synchronize` waits for NCCL's kernels, which a stream's own `synchronize` does not;
- an event takes time, and polling it is a wait like any other;
- only events and the host's waits order two streams. A kernel that would race with another raises (`streams.h`);
- a copy to pinned memory is there only once the host has waited for it;
- in deterministic mode, an operation raises if CUDA has no deterministic kernel for it.
"""

import ctypes
import os
import threading
import time
from types import SimpleNamespace

import torch

ECC_ERROR = 1
NCCL_STREAMS = range(33, 37)
_EVENT_S = 0.0002
_PROPERTIES = SimpleNamespace(name="stand-in", major=7, minor=0, total_memory=80 << 30, multi_processor_count=1)


class State(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_long)
        for name in (
            "operations",  # Kernels and copies so far.
            "syncs",  # How often the host has waited for the device, by blocking or by polling.
            "drains",  # Those of the waits that left the default stream with nothing to do.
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
    _library.fake_set_stream(stream.stream_id)


def _synchronize(device=None):
    while check() or in_flight or hung.is_set():
        time.sleep(0.001)
    torch.ops.fake.wait_on_host(torch.ops.fake.record_all(), False)


class _Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, stream_id=None):
        number = _library.fake_new_stream() if stream_id is None else stream_id
        return super().__new__(cls, stream_id=number, device_index=_index(device), device_type=1)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def wait_event(self, event):
        event.wait(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        self.record_event().synchronize()


def current_stream(device=None):
    return _Stream(device, stream_id=_library.fake_get_stream())


class Event:
    def __init__(self, *_, **__):
        self._clock = self._reached_at = None

    def record(self, stream=None):
        check()
        self._clock, self._reached_at = torch.ops.fake.record((stream or current_stream()).stream_id), None

    def wait(self, stream=None):
        if self._clock:
            torch.ops.fake.wait((stream or current_stream()).stream_id, self._clock)

    def query(self):
        """The device lags behind the host, so the first poll always fails."""
        check()
        now = time.monotonic()
        self._reached_at = self._reached_at or now + _EVENT_S
        if hung.is_set() or now < self._reached_at:
            return False
        torch.ops.fake.wait_on_host(self._clock, True)
        return True

    def synchronize(self):
        while check() or hung.is_set():
            time.sleep(0.001)
        torch.ops.fake.wait_on_host(self._clock, False)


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
        _maybe_exchange_device=lambda index: _exchange_device(index),  # Dynamo needs two functions.
        synchronize=_synchronize,
        Stream=_Stream,
        Event=Event,
        mem_get_info=lambda device=None: ((total := state.capacity or 80 << 30) - state.allocated, total),
        current_stream=current_stream,
        default_stream=lambda device=None: _Stream(device, stream_id=0),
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
        get_device_properties=lambda device=None: _PROPERTIES,
        get_rng_state_all=lambda: [generator.get_state()],
        set_rng_state_all=lambda states: generator.set_state(states[0]),
        get_device_name=lambda device=None: "stand-in",
        empty_cache=lambda: None,
    )
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    torch.backends.cuda.is_built = lambda: True
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch._C._cuda_getCurrentRawStream = lambda index: _library.fake_get_stream()
    torch.backends.cudnn.is_available = lambda: False
    torch.UntypedStorage.clone = _clone_storage
    torch.UntypedStorage.resize_ = _resize_storage
    _kernels.impl("mse_loss", _mse_loss, "CUDA")
