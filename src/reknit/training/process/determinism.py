"""The settings of torch that exact mode depends on."""

import os
from collections.abc import Callable
from functools import cache

import torch

HINTS = {
    "does not have a deterministic implementation": (
        "exact=True has turned torch's deterministic algorithms on. Use another operation, compute this one on the "
        "CPU, or train without exact=True"
    )
}
"""For `CrashReporter.hints`."""


def turn_on(device: torch.device) -> None:
    """Call this before the GPU is first used, since cuBLAS reads its variable only once."""
    if "OMP_NUM_THREADS" not in os.environ:
        # The number of threads changes the bits, and one is what each of several workers gets.
        torch.set_num_threads(1)
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ["FLASH_ATTENTION_DETERMINISTIC"] = "1"  # transformers passes this on to FlashAttention.
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)


class Watch:
    """Notices a script that changes those settings afterwards, and warns once about each."""

    def __init__(self, device: torch.device, warn: Callable[[str], None]) -> None:
        self._device, self._warn = device, cache(warn)

    def review(self) -> None:
        if self._device.type != "cuda":
            return
        if torch.backends.cudnn.benchmark:
            torch.backends.cudnn.benchmark = False
            self._warn(
                "reknit has turned torch.backends.cudnn.benchmark off again: it lets each worker pick other kernels, "
                "which exact=True does not allow"
            )
        # This one is left alone, since it is the only way to run an operation that has no deterministic kernel.
        if not torch.are_deterministic_algorithms_enabled() or torch.is_deterministic_algorithms_warn_only_enabled():
            self._warn(
                "the script has relaxed torch.use_deterministic_algorithms, so the bits may differ from run to run "
                "despite exact=True"
            )
