"""The settings of torch that exact mode depends on."""

import os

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
