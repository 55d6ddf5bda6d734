"""Whether this worker's GPU works.

Most CUDA errors are sticky: after one, every call in the process fails, and only a new process can use the GPU.
"""

import re
import threading
from concurrent.futures import Future

import torch

from reknit.core.messages import Blame

_CHECK_TIMEOUT_S = 300.0
"""The first CUDA call of a process can take minutes, if the driver must compile torch's kernels for the GPU."""
_SIDE = 512


class UnfitDeviceError(RuntimeError):
    """The GPU has failed its check."""


class HungDeviceError(RuntimeError):
    """Kernels on the GPU do not end."""


def check(device: torch.device) -> None:
    """Allocate, compute and compare, in a thread that can be left behind if the driver hangs."""
    outcome: Future[bool] = Future()

    def run() -> None:
        try:
            outcome.set_result(_multiplies_correctly(device))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="reknit-check", daemon=True).start()
    try:
        is_correct = outcome.result(_CHECK_TIMEOUT_S)
    except TimeoutError:
        raise UnfitDeviceError(f"{device} did not answer within {_CHECK_TIMEOUT_S:g} s") from None
    except RuntimeError as error:
        raise UnfitDeviceError(f"{device} cannot be used: {error}") from error
    if not is_correct:
        raise UnfitDeviceError(f"{device} got a matrix product wrong")


def raise_pending_error(device: torch.device) -> None:
    """A collective fails alike whether a peer or this GPU is at fault. In the second case, this raises the cause."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def blame(device: torch.device, error: BaseException) -> Blame | None:
    """Whether the GPU is at fault. Libraries report that in many ways, so this asks the GPU, without waiting."""
    if isinstance(error, HungDeviceError):
        return Blame.DEVICE
    if isinstance(error, UnfitDeviceError):
        # The last worker's memory may not be free yet, so a GPU that is only full or busy gets a second try.
        return Blame.DEVICE if re.search("out of memory|busy or unavailable", str(error)) else Blame.UNFIT_DEVICE
    try:
        torch.cuda.current_stream(device).record_event().query()
    except RuntimeError as sticky:
        # An assert is the script's doing, as with an index that is out of range.
        return None if "device-side assert" in str(sticky) else Blame.DEVICE
    return None


def _multiplies_correctly(device: torch.device) -> bool:
    torch.cuda.set_device(device)
    # Such small whole numbers give the same product in any order of addition, and at any of torch's precisions.
    matrix = (torch.arange(_SIDE * _SIDE, device="cpu") ** 2 % 509 % 7 - 3).view(_SIDE, _SIDE).float()
    on_device = matrix.to(device)
    return torch.equal((on_device @ on_device).cpu(), matrix @ matrix)
