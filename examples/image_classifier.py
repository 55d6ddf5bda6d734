"""A convolutional classifier with augmentation and BatchNorm, on pictures of shapes that it draws itself.

reknit run --nproc-per-node 4 examples/image_classifier.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import reknit

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--images", type=int, default=2000)
args = parser.parse_args()


class Shapes(torch.utils.data.Dataset):
    """Discs, squares and diamonds. Any map-style dataset, such as torchvision's, would work here too."""

    def __init__(self, count: int, *, augment: bool) -> None:
        self.labels, self.augment = torch.randint(3, (count,)), augment
        grid = torch.stack(torch.meshgrid(torch.arange(24.0), torch.arange(24.0), indexing="ij"), dim=-1)
        shapes = [
            (grid - 9 - 6 * torch.rand(2)).norm((2, torch.inf, 1)[label], dim=-1) < 5 + 3 * torch.rand(())
            for label in self.labels
        ]
        self.images = torch.stack(shapes) + 0.2 * torch.randn(count, 24, 24)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = self.images[index]
        if self.augment:  # reknit seeds torch for each sample, so every worker would augment it in the same way.
            image = image.rot90(int(torch.randint(4, ()))).roll(int(torch.randint(-2, 3, ())), 1)
        return image[None], self.labels[index]


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def measure(batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    logits, labels = model(batch[0]), batch[1]
    return {"loss": F.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()}


job = reknit.init(seed=0)
training, validation = Shapes(args.images, augment=True), Shapes(args.images // 5, augment=False)

model = nn.Sequential(
    convolution(1, 16),
    convolution(16, 32),
    convolution(32, 64),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(64, 3),
).to(job.device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

# BatchNorm sees one micro-batch of 16 at a time, however many workers there are.
steps = job.steps(training, global_batch_size=64, micro_batch_size=16, epochs=args.epochs)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(steps))
job.track(model=model, optimizer=optimizer, scheduler=scheduler)

for step in steps:
    for batch in step:
        figures = measure(batch)
        step.backward(figures["loss"])
        step.record(accuracy=figures["accuracy"])
    optimizer.step()
    scheduler.step()

    if step.ends_epoch:
        held_out = job.evaluate(validation, measure, micro_batch_size=64)
        if job.is_lead:
            print(f"epoch {step.epoch}: accuracy {step.metrics['accuracy']:.3f}, held out {held_out['accuracy']:.3f}")
