"""Trains a small character-level transformer. Usage: train.py TEXT STEPS FOLDER"""

import hashlib
import json
import signal
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import reknit

CONTEXT, WIDTH, HEADS, LAYERS = 32, 64, 4, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.05)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]


class Transformer(nn.Module):
    def __init__(self, alphabet_size: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet_size, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.Sequential(
            *(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet_size)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(self.characters(tokens) + self.positions[: tokens.shape[1]])  # type: ignore[no-any-return]


def main(text_file: Path, steps: int, folder: Path) -> None:
    job = reknit.init(seed=0, exact=True)
    # An assert that fails on a GPU leaves the process with a sticky CUDA error, as failing hardware does.
    signal.signal(signal.SIGUSR2, lambda *_: torch._assert_async(torch.zeros((), device=job.device), "a demo"))
    text = text_file.read_text(encoding="utf-8")
    alphabet = sorted(set(text))
    codes = {character: code for code, character in enumerate(alphabet)}
    tokens = torch.tensor([codes[character] for character in text])
    windows = TensorDataset(tokens.unfold(0, CONTEXT + 1, 1))

    model = Transformer(len(alphabet)).to(job.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    job.track(model=model, optimizer=optimizer, scheduler=scheduler)

    for step in job.steps(windows, global_batch_size=64, micro_batch_size=16, max_steps=steps):
        for (window,) in step:
            step.backward(F.cross_entropy(model(window[:, :-1]).flatten(0, 1), window[:, 1:].flatten()))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if (folder / "slow").exists():
            time.sleep(0.2)

    if job.is_lead:
        sample = "".join(alphabet[code] for code in generate(model, tokens[:1].to(job.device), 300))
        weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
        result = {"hash": hashlib.sha256(weights).hexdigest(), "sample": sample}
        (folder / "result.json").write_text(json.dumps(result))


@torch.no_grad()
def generate(model: nn.Module, tokens: Tensor, count: int) -> list[int]:
    model.eval()
    for _ in range(count):
        logits = model(tokens[None, -CONTEXT:])[0, -1]
        tokens = torch.cat([tokens, torch.multinomial(F.softmax(logits / 0.6, dim=0), 1)])
    return tokens.tolist()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
