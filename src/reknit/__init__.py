"""Elastic, fault-tolerant data-parallel training for PyTorch.

The names in `__all__`, here and in `reknit.core`, are the public API. They load on first use, so that
importing this package does not import torch.
"""

__version__ = "0.1.0"
