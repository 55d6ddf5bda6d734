"""Training set-ups, each with a one-process reference in plain PyTorch. Run as a script, it trains one in reknit."""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

SAMPLES, GLOBAL, MICRO, EPOCHS = 46, 16, 4, 6


class Case:
    """A classifier of token sequences. Subclasses each change one thing."""

    tolerance = 1e-5
    scaler = None
    device = torch.device("cpu")

    def __init__(self):
        torch.manual_seed(3)
        self.data = [{"tokens": torch.randint(11, (6,)), "length": 1 + index % 6} for index in range(SAMPLES)]
        self.model = self.build().to(self.device)
        self.optimizers = self.build_optimizers()
        self.extra = {}

    def build(self):
        return nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 11))

    def build_optimizers(self):
        return [torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)]

    def forward(self, tokens):
        return self.model(tokens)

    def loss(self, batch):
        """The mean, and what it is a mean over."""
        tokens = batch["tokens"]
        return F.cross_entropy(self.forward(tokens).flatten(0, 1).float(), tokens.roll(1, 1).flatten()), len(tokens)

    def before_step(self, number):
        pass

    def update(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def should_stop(self, evaluate):
        return False

    def tracked(self):
        return {"model": self.model, **{f"optimizer{n}": each for n, each in enumerate(self.optimizers)}, **self.extra}

    def outcome(self):
        return {name: item if isinstance(item, dict) else item.state_dict() for name, item in self.tracked().items()}


class TokenWeights(Case):
    def loss(self, batch):
        tokens = batch["tokens"]
        places = torch.arange(6, device=self.device)
        counted = (places < batch["length"][:, None]) & (batch["length"][0] != 3)  # Sometimes none: a NaN.
        return F.cross_entropy(self.forward(tokens)[counted].float(), tokens.roll(1, 1)[counted]), counted.sum()


class BatchNorm(Case):
    def build(self):
        return nn.Sequential(nn.Embedding(11, 8), nn.BatchNorm1d(6), nn.Linear(8, 11))


class TiedUnusedAndFrozen(Case):
    def build(self):
        model = super().build()
        model[3].weight = model[0].weight
        model[1].bias.requires_grad_(False)
        model[2].never = nn.Parameter(torch.ones(3))
        model[2].seldom = nn.Parameter(torch.ones(11))
        return model

    def forward(self, tokens):
        return super().forward(tokens) * (self.model[2].seldom if tokens[0, 0] % 4 == 2 else 1)


class UnfrozenMidRun(Case):
    def build_optimizers(self):
        self.model[0].requires_grad_(False)
        return [torch.optim.SGD(self.model[1:].parameters(), lr=0.1, momentum=0.9)]

    def before_step(self, number):
        if number == 3:
            self.model[0].requires_grad_(True)
            self.optimizers[0].add_param_group({"params": [self.model[0].weight], "lr": 0.05})


class MixedDtypes(Case):
    def build(self):
        model = super().build()
        model[1].double()
        return model

    def forward(self, tokens):
        return self.model[2:](self.model[1](self.model[0](tokens).double()).float())


class Autocast(Case):
    tolerance = 2e-2

    def forward(self, tokens):
        with torch.autocast(self.device.type, torch.bfloat16):
            return super().forward(tokens)


class Scaled(Case):
    """The scale grows until half precision overflows, so some steps are skipped."""

    tolerance = 5e-3

    def __init__(self):
        super().__init__()
        self.scaler = self.extra["scaler"] = torch.amp.GradScaler(
            self.device.type, 2.0**6, 2.0**10, 2.0**-20, growth_interval=2
        )

    def forward(self, tokens):
        return super().forward(tokens).half()

    def update(self):
        self.scaler.step(self.optimizers[0])
        self.scaler.update()


class ActivationCheckpoints(Case):
    """Reentrant, with a large layer that two segments share, so its gradient arrives twice in one backward pass."""

    def build(self):
        return nn.Sequential(nn.Embedding(11, 512), nn.Linear(512, 512, bias=False), nn.Linear(512, 11))

    def forward(self, tokens):
        x = checkpoint(self.model[1], self.model[0](tokens), use_reentrant=True)
        x = checkpoint(self.model[1], x.tanh(), use_reentrant=True)
        return checkpoint(self.model[2], x.tanh(), use_reentrant=False)


class Compiled(Case):
    def build(self):
        return torch.compile(super().build(), backend="aot_eager")


class SeveralOptimizers(Case):
    tolerance = 1e-4

    def build_optimizers(self):
        return [torch.optim.AdamW(self.model[0].parameters(), 0.01), torch.optim.SGD(self.model[1:].parameters(), 0.1)]


class Ema(Case):
    def __init__(self):
        super().__init__()
        self.extra["ema"] = copy.deepcopy(self.model)

    def update(self):
        super().update()
        with torch.no_grad():
            for average, current in zip(self.extra["ema"].parameters(), self.model.parameters(), strict=True):
                average.lerp_(current, 0.1)


class EarlyStopping(Case):
    def __init__(self):
        super().__init__()
        self.extra["patience"] = {"best": 1e9, "left": 4}

    def should_stop(self, evaluate):
        patience = self.extra["patience"]
        loss = evaluate(lambda batch: dict(zip(("loss", "weight"), self.loss(batch), strict=True)))["loss"]
        patience["left"] -= loss > patience["best"] - 0.5
        patience["best"] = min(loss, patience["best"])
        return patience["left"] == 0


class Structure(TokenWeights, TiedUnusedAndFrozen, UnfrozenMidRun, Ema, EarlyStopping):
    def build_optimizers(self):
        self.model[0].requires_grad_(False)
        return [torch.optim.SGD(self.model[1:3].parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)]


class Mixture(SeveralOptimizers, MixedDtypes):
    def build(self):
        model = super().build()
        model[2] = nn.BatchNorm1d(6)
        can_trace = "fake_cuda" not in sys.modules  # The stand-in device gets the same wrapper, with no tracing.
        model[3] = torch.compile(model[3], backend="aot_eager") if can_trace else torch.compiler.disable(model[3])
        return model


class Precision(Scaled, Autocast):
    tolerance = Autocast.tolerance


def reference(case):
    """Gradient accumulation as anyone would write it, with DDP's rule for buffers."""
    data, losses = case.data, []

    def batches(start, stop):
        return [default_collate(data[first : first + MICRO]) for first in range(start, min(stop, SAMPLES), MICRO)]

    def evaluate(fn):
        with torch.no_grad():
            results = [result for result in map(fn, batches(0, SAMPLES)) if result["weight"]]
        total = sum(float(result["weight"]) for result in results)
        return {"loss": sum(float(result["loss"]) * float(result["weight"]) for result in results) / total}

    for start in [*range(0, SAMPLES, GLOBAL)] * EPOCHS:
        case.before_step(len(losses) + 1)
        case.model.zero_grad()
        initial, kept, parts = [buffer.clone() for buffer in case.model.buffers()], None, []
        for batch in batches(start, start + GLOBAL):
            for buffer, value in zip(case.model.buffers(), initial, strict=True):
                buffer.data = value.clone()
            parts.append(case.loss(batch))
            kept = kept or [buffer.clone() for buffer in case.model.buffers()]
        total = sum(weight for _, weight in parts)
        loss = sum(mean * weight / total for mean, weight in parts if weight)
        (case.scaler.scale(loss) if case.scaler else loss).backward()
        for buffer, value in zip(case.model.buffers(), kept, strict=True):
            buffer.data = value
        case.update()
        losses.append(loss.item())
        if start + GLOBAL >= SAMPLES and case.should_stop(evaluate):
            break
    return case.outcome(), losses


def in_reknit(job, case, wrap=iter, at=lambda point: None, report=lambda step, **values: None):
    job.track(**case.tracked())
    losses = []
    steps = job.steps(case.data, global_batch_size=GLOBAL, micro_batch_size=MICRO, epochs=EPOCHS, shuffle=False)
    for step in wrap(steps):
        case.before_step(step.number)
        for batch in step:
            loss, weight = case.loss(batch)
            step.backward(loss, weight=weight, scaler=case.scaler)
            at("backward")
        case.update()
        losses.append(step.loss)
        report(step, loss=step.loss)
        if step.ends_epoch and case.should_stop(lambda fn: job.evaluate(case.data, fn, micro_batch_size=MICRO)):
            break
    return case.outcome(), losses


if __name__ == "__main__":
    from faults import OPTIONS, Faults

    import reknit

    job = reknit.init(exact=OPTIONS["exact"])
    faults, Case.device = Faults(job), job.device
    outcome, _ = in_reknit(job, globals()[OPTIONS["case"]](), faults.steps, faults.at, faults.write_row)
    if job.is_lead:
        torch.save(outcome, "result.pt")
