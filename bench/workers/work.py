"""The models, data and optimizer, which are the same for every system."""

import gc
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.settings import Settings
from bench.trace import TraceWriter
from bench.workers.emulated import EmulatedModel

SAMPLES = 12_288
RATE = 1e-6
_FEATURES, _CLASSES = 256, 10
_VOCABULARY, _CONTEXT = 1024, 32

Batch = tuple[Tensor, Tensor]


def mlp(width: int, hidden_layers: int) -> nn.Module:
    widths = [_FEATURES, *[width] * hidden_layers]
    layers = (layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU()))
    return nn.Sequential(*layers, nn.Linear(width, _CLASSES))


class Transformer(nn.Module):
    def __init__(self, width: int = 384, heads: int = 6, layers: int = 5) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(_CONTEXT, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT, device=tokens.device)
        x = self.tokens(tokens) + self.positions
        for layer in self.layers:
            x = layer(x, src_mask=mask, is_causal=True)
        return self.head(x)


class Recurrent(nn.Module):
    """cuDNN sets its dropout up again whenever the generator is seeded, which reknit does for each micro-batch."""

    def __init__(self, width: int = 384) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, width)
        self.layers = nn.LSTM(width, width, num_layers=2, dropout=0.1, batch_first=True)
        self.head = nn.Linear(width, _VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(tokens))[0])


def points() -> Batch:
    return torch.randn(SAMPLES, _FEATURES), torch.randint(_CLASSES, (SAMPLES,))


def rows_of_one_length() -> Batch:
    inputs, targets = points()
    inputs[:, 0] = 1
    return inputs, targets


def rows_of_text() -> Batch:
    """They have the lengths of the texts that the driver has tokenized."""
    inputs, targets = points()
    lengths = itertools.cycle(len(row) for row in json.loads(Settings.inherited().texts_file.read_text()))
    inputs[:, 0] = torch.tensor(list(itertools.islice(lengths, SAMPLES)))
    return inputs, targets


def windows() -> Batch:
    return torch.randint(_VOCABULARY, (SAMPLES, _CONTEXT)), torch.randint(_VOCABULARY, (SAMPLES, _CONTEXT))


class Work(NamedTuple):
    model: Callable[[], nn.Module]
    data: Callable[[], Batch]
    micro_batch_size: int
    micro_batches_per_worker: int


WORK = {
    "A": Work(partial(mlp, 512, 4), points, 32, 1),  # 0.92M parameters
    "B": Work(Transformer, windows, 4, 4),  # 9.7M
    "10M": Work(partial(mlp, 1024, 10), points, 32, 1),  # 9.7M
    "100M": Work(partial(mlp, 2048, 25), points, 32, 1),  # 101M
    "S": Work(partial(Transformer, 768, 12, 14), windows, 4, 1),  # 101M
    "G": Work(partial(Transformer, 768, 12, 14), windows, 64, 2),  # 101M, with enough tokens to keep a GPU busy
    "LSTM": Work(Recurrent, windows, 64, 4),  # 3.2M
    "C": Work(partial(EmulatedModel, 32, 512, 0.48), points, 4, 1),  # 8.4M
    "C-long": Work(partial(EmulatedModel, 32, 512, 0.96), points, 4, 1),  # 8.4M
    "C-large": Work(partial(EmulatedModel, 24, 2048, 0.96), points, 4, 1),  # 101M
    "C-LoRA": Work(partial(EmulatedModel, 24, 2048, 0.96, adapter_rank=8), points, 4, 1),  # 101M frozen, and 0.79M
    "C-small": Work(partial(EmulatedModel, 4, 128, 0.25), points, 4, 4),  # 0.07M
    "C-even": Work(partial(EmulatedModel, 4, 128, 0.5, tokens=16), rows_of_one_length, 16, 1),  # 0.07M
    "C-text": Work(partial(EmulatedModel, 4, 128, 1.0, tokens=16 * 256), rows_of_text, 16, 1),  # 0.07M
    "empty": Work(partial(EmulatedModel, 1, 1, 0.0), points, 1, 1),
}


class Training:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        work = WORK[settings.work]
        torch.manual_seed(0)
        self.data = work.data()
        self.model = work.model().to(device)
        self.optimizer = make_optimizer(self.model)
        self.micro_batch_size, self.micro_batches_per_worker = work.micro_batch_size, work.micro_batches_per_worker
        self.samples_per_worker = work.micro_batch_size * work.micro_batches_per_worker
        micro_batches = settings.micro_batches or work.micro_batches_per_worker * settings.workers
        self.global_batch_size = micro_batches * work.micro_batch_size
        if int(os.environ.get("RANK", 0)) == 1 and settings.slowness != 1:
            self.model.seconds *= settings.slowness
        self._device, self._order = device, torch.randperm(SAMPLES)
        self._trace = TraceWriter(settings.trace_file)
        self._began: float | None = None
        self._bytes_file = Path(settings.folder, f"bytes-{os.getpid()}") if settings.counts_bytes else None

    def share(self, step: int, rank: int) -> Iterator[Batch]:
        """The peers' data path: one indexing for each tensor, by an order that was shuffled ahead of time."""
        first = step * self.global_batch_size + rank * self.samples_per_worker
        inputs, targets = self.data
        for start in range(first, first + self.samples_per_worker, self.micro_batch_size):
            rows = self._order[start % SAMPLES : start % SAMPLES + self.micro_batch_size]
            yield inputs[rows].to(self._device, non_blocking=True), targets[rows].to(self._device, non_blocking=True)

    def order_of_the_peers(self, epoch: int) -> Tensor:
        """They count their steps from 1."""
        return self._order.roll(-self.global_batch_size)

    def loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        self._began = self._began or time.monotonic()
        return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())

    def backward(self, model: nn.Module, batch: Batch) -> None:
        """The peers' way to add one micro-batch to this worker's mean gradient."""
        loss = self.loss(model, *batch)
        (loss if self.micro_batches_per_worker == 1 else loss / self.micro_batches_per_worker).backward()

    def note(self, step: int, world_size: int, samples: int) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        self._trace.append(step, world_size, samples, self._began or time.monotonic())
        self._began = None
        if self._bytes_file and step == 2:
            self._bytes_file.write_text(str(_bytes_of_tensors() - sum(each.nbytes for each in self.data)))

    def state_dict(self) -> dict[str, dict]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, dict]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def _bytes_of_tensors() -> int:
    """Of all that Python can reach, and their gradients. Memory that several share counts once."""
    gc.unfreeze()
    gc.collect()
    with torch._C.DisableTorchFunctionSubclass():
        tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
        tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
        storages = [(getattr(each, "_local_tensor", None), each) for each in tensors]  # A DTensor has none of its own.
        storages = [
            (each if local is None else local).untyped_storage() for local, each in storages if not each.is_meta
        ]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """At `RATE` the model does not fit the data. If it did, denormal gradients would slow later steps down."""
    trainable = [each for each in model.parameters() if each.requires_grad]
    return torch.optim.AdamW(trainable, lr=RATE, fused=isinstance(model, EmulatedModel))  # A GPU's takes no time.


def claim_device(settings: Settings, rank: int) -> torch.device:
    if not settings.gpus:
        return torch.device("cpu")
    layer, index = divmod(rank, settings.gpus)
    if layer:  # As under reknit: NCCL lets ranks share a GPU only if it takes them for different machines.
        os.environ["NCCL_HOSTID"] = f"bench-{layer}"
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
