"""A small model whose frozen base bitsandbytes has quantized, with an adapter beside each layer."""

import bitsandbytes as bnb
import torch
from torch import nn

BASES = {
    "nf4": {"quant_type": "nf4", "compress_statistics": False},
    "fp4": {"quant_type": "fp4", "compress_statistics": False},
    "double": {"quant_type": "nf4"},
    "bf16 storage": {"quant_type": "nf4", "quant_storage": torch.bfloat16},
    "bf16 compute": {"quant_type": "nf4", "compute_dtype": torch.bfloat16},
    "int8": {"has_fp16_weights": False, "threshold": 6.0},
}


class Adapted(nn.Module):
    def __init__(self, base, width, draw):
        super().__init__()
        self.base = (bnb.nn.Linear8bitLt if base == "int8" else bnb.nn.Linear4bit)(width, width, **BASES[base])
        for parameter in self.base.requires_grad_(False).parameters():
            parameter.data.normal_(std=0.1, generator=draw)
        self.adapter = nn.Linear(width, width, bias=False)

    def forward(self, x):
        return (self.base(x) + self.adapter(x)).tanh()


def build(base, width=64, base_seed=0, device="cpu"):
    """The base comes from `base_seed`, as if from a file. The adapters come from torch's own generator."""
    draw = torch.Generator().manual_seed(base_seed)
    return nn.Sequential(Adapted(base, width, draw), Adapted(base, width, draw)).to(device)


def optimizer_for(model, name):
    kind = torch.optim.AdamW if name == "torch" else getattr(bnb.optim, name)
    return kind([each for each in model.parameters() if each.requires_grad], lr=0.01)
