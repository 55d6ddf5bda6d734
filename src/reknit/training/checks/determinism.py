"""Notices a script that changes the settings on which exact mode depends on a GPU."""

import torch

from reknit.training.step.observer import Observer
from reknit.training.warn import WarnOnce


class DeterministicKernels(Observer):
    def __init__(self, warn: WarnOnce) -> None:
        self._warn = warn

    def before_pass(self, step: int) -> None:
        if torch.backends.cudnn.benchmark:
            torch.backends.cudnn.benchmark = False
            self._warn(
                "reknit has turned torch.backends.cudnn.benchmark off again: it lets each worker pick other kernels, "
                "which exact=True does not allow"
            )
        # This setting is left alone, since it is the only way to run an operation that has no deterministic kernel.
        if not torch.are_deterministic_algorithms_enabled() or torch.is_deterministic_algorithms_warn_only_enabled():
            self._warn(
                "the script has relaxed torch.use_deterministic_algorithms, so the bits may differ from run to run "
                "despite exact=True"
            )
