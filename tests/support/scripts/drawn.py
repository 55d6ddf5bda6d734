"""Draws a training set-up from a seed, and trains it in plain PyTorch or in reknit. Run as a script, it is a job.

Every layer maps (batch, WIDTH, WIDTH) to the same shape, so any can follow any other. The weights are float64.
"""

import itertools
import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler as lr
from torch.optim import swa_utils
from torch.utils import data
from torch.utils.checkpoint import checkpoint

from reknit.core.sampling import Purpose, derive_seed, shuffled

WIDTH, TOKENS, SAMPLES = 6, 11, 29


class Layer(nn.Module):
    """Calls `function(x, *parts)`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


class InjectsGradient(torch.autograd.Function):
    """As the auxiliary loss of a mixture of experts does."""

    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient + 0.01)


def linear(**options):
    return nn.Linear(WIDTH, WIDTH, **options)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def hooked(change):
    layer = linear(dtype=torch.float64)
    layer.weight.register_hook(lambda gradient: change(gradient, layer.weight.detach()))
    return layer


def recurrent(kind, **options):
    return Layer(lambda x, rnn: rnn(x)[0][..., -WIDTH:], kind(WIDTH, WIDTH, batch_first=True, **options))


LAYERS = {
    "Linear": linear,
    "Conv1d": lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=2),
    "channels_last": lambda: Layer(
        lambda x, conv: conv(x.unflatten(2, (2, 3))).flatten(2),
        nn.Conv2d(WIDTH, WIDTH, 3, padding=1).to(memory_format=torch.channels_last),
    ),
    "RNN": lambda: recurrent(nn.RNN),
    "GRU": lambda: recurrent(nn.GRU, bidirectional=True),
    "LSTM": lambda: recurrent(nn.LSTM, num_layers=2, dropout=0.2),
    "attention": lambda: Layer(lambda x, attend: attend(x, x, x)[0], nn.MultiheadAttention(WIDTH, 2, batch_first=True)),
    "Transformer": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True),
    "BatchNorm": lambda: nn.BatchNorm1d(WIDTH),
    "cumulative BatchNorm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "InstanceNorm": lambda: nn.InstanceNorm1d(WIDTH, affine=True, track_running_stats=True),
    "LayerNorm": lambda: nn.LayerNorm(WIDTH),
    "GroupNorm": lambda: nn.GroupNorm(2, WIDTH),
    "RMSNorm": lambda: nn.RMSNorm(WIDTH),
    "PReLU": lambda: nn.PReLU(WIDTH),
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    "spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "spectral_norm by a hook": lambda: nn.utils.spectral_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "pruned": torch.no_grad()(lambda: prune.l1_unstructured(linear(), "bias", 0.5)),  # Or it cannot be copied.
    "tied": tied,
    "frozen": lambda: linear().requires_grad_(False),
    "unused": lambda: Layer(lambda x, unused: x, linear()),
    "seldom used": lambda: Layer(lambda x, layer: layer(x) if torch.rand(()) < 0.2 else x, linear()),
    "complex": lambda: Layer(lambda x, layer: layer(x.cdouble()).abs(), linear(dtype=torch.cdouble)),
    "checkpointed": lambda: Layer(lambda x, layer: checkpoint(layer, x, use_reentrant=False), tied()),
    "reentrant": lambda: Layer(lambda x, layer: checkpoint(layer, x, use_reentrant=True), tied()),
    "a hook that clamps": lambda: hooked(lambda gradient, weight: gradient.clamp(-0.003, 0.003)),
    "a hook that decays": lambda: hooked(lambda gradient, weight: gradient + 0.1 * weight),
    "an injected gradient": lambda: Layer(InjectsGradient.apply),
}

EMBEDDINGS = {
    "Embedding": lambda: Layer(lambda tokens, table: table(tokens), nn.Embedding(TOKENS, WIDTH)),
    "padding_idx": lambda: Layer(lambda tokens, table: table(tokens), nn.Embedding(TOKENS, WIDTH, padding_idx=0)),
    "EmbeddingBag": lambda: Layer(
        lambda tokens, table: table(torch.stack([tokens, tokens.flip(1)], 2).flatten(0, 1)).view(-1, WIDTH, WIDTH),
        nn.EmbeddingBag(TOKENS, WIDTH),
    ),
}


class NestedState(optim.Optimizer):
    """Its state is not of its parameters' dtype, to which `load_state_dict` would cast it."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                moments = self.state[parameter].setdefault("moments", {"first": [torch.zeros(parameter.shape)]})
                parameter.sub_(group["lr"] * moments["first"][0].mul_(0.9).add_(parameter.grad))


OPTIMIZERS = {
    **{name: getattr(optim, name) for name in ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD"]},
    **{name: getattr(optim, name) for name in ["Muon", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]},
    **{f"foreach {name}": partial(getattr(optim, name), foreach=True) for name in ["AdamW", "ASGD", "NAdam"]},
    **{f"fused {name}": partial(getattr(optim, name), fused=True) for name in ["Adagrad", "Adam", "AdamW"]},
    "fused SGD": partial(optim.SGD, momentum=0.9, fused=True),
    "Nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.01),
    "amsgrad": partial(optim.Adam, amsgrad=True),
    "centered RMSprop": partial(optim.RMSprop, centered=True, momentum=0.5),
    "a tensor as lr": lambda parameters, lr: optim.AdamW(parameters, torch.tensor(lr)),
    "nested state": NestedState,
}

GROUPS = {
    "one": lambda named: [parameter for _, parameter in named],
    "named": lambda named: named,
    "several": lambda named: [{"params": named[-1][1], "lr": 0.003}, {"params": [each for _, each in named[:-1]]}],
}


def has_momentum(optimizer):
    return bool({"momentum", "betas"} & optimizer.defaults.keys())


SCHEDULERS = {
    "none": lambda optimizer: None,
    "LambdaLR": partial(lr.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
    "MultiplicativeLR": partial(lr.MultiplicativeLR, lr_lambda=lambda step: 0.9),
    "StepLR": partial(lr.StepLR, step_size=3, gamma=0.5),
    "MultiStepLR": partial(lr.MultiStepLR, milestones=[3, 7], gamma=0.5),
    "ConstantLR": lr.ConstantLR,
    "LinearLR": lr.LinearLR,
    "ExponentialLR": partial(lr.ExponentialLR, gamma=0.9),
    "PolynomialLR": partial(lr.PolynomialLR, total_iters=30, power=2),
    "CosineAnnealingLR": partial(lr.CosineAnnealingLR, T_max=7),
    "CosineAnnealingWarmRestarts": partial(lr.CosineAnnealingWarmRestarts, T_0=3, T_mult=2),
    "SequentialLR": lambda each: lr.SequentialLR(each, [lr.LinearLR(each), lr.CosineAnnealingLR(each, 9)], [5]),
    "ChainedScheduler": lambda each: lr.ChainedScheduler([lr.ConstantLR(each), lr.ExponentialLR(each, 0.9)]),
    "CyclicLR": lambda each: lr.CyclicLR(each, 0.001, 0.01, 3, mode="triangular2", cycle_momentum=has_momentum(each)),
    "OneCycleLR": lambda each: lr.OneCycleLR(each, 0.01, total_steps=30, cycle_momentum=has_momentum(each)),
    "ReduceLROnPlateau": partial(lr.ReduceLROnPlateau, factor=0.5, patience=1, cooldown=1),
    "SWALR": partial(swa_utils.SWALR, swa_lr=0.002, anneal_epochs=8),
}

AVERAGES = {
    "none": lambda module: None,
    "SWA": swa_utils.AveragedModel,
    "EMA": partial(swa_utils.AveragedModel, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8), use_buffers=True),
}

CLIPPING = {
    "none": lambda parameters: None,
    "norm": partial(nn.utils.clip_grad_norm_, max_norm=0.3),
    "value": lambda parameters: [each.grad.real.clamp_(-0.02, 0.02) for each in parameters if each.grad is not None],
}


class Noisy(data.TensorDataset):
    def __getitem__(self, index):
        tokens, targets = super().__getitem__(index)
        return tokens, targets + torch.randn(WIDTH)


class Batched(data.TensorDataset):
    def __getitems__(self, indices):
        return [(tokens, -targets) for tokens, targets in map(self.__getitem__, indices)]


class ByEpoch(data.TensorDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        tokens, targets = super().__getitem__(index)
        return tokens.roll(self.epoch), targets


DATASETS = {
    "TensorDataset": data.TensorDataset,
    "dicts": lambda x, y: [{"tokens": tokens, "targets": targets} for tokens, targets in zip(x, y, strict=True)],
    "Subset": lambda x, y: data.Subset(data.TensorDataset(x, y), range(SAMPLES - 1, -1, -1)),
    "ConcatDataset": lambda x, y: data.ConcatDataset([data.TensorDataset(x[:9], y[:9]), Noisy(x[9:], y[9:])]),
    "StackDataset": lambda x, y: data.StackDataset(tokens=x, targets=y),
    "noisy": Noisy,
    "__getitems__": Batched,
    "set_epoch": ByEpoch,
}

ORDERS = {
    "shuffled": {},
    "sequential": {"shuffle": False},
    "with repeats": {"order": lambda epoch: random.Random(epoch).choices(range(SAMPLES), k=SAMPLES + epoch)},
}

LOADING = {
    "default": {},
    "collate_fn": {"collate_fn": lambda samples: data.default_collate(samples + random.sample(samples, 1))},
    "num_workers": {"num_workers": 2},
}

LIMITS = {
    "epochs": {"epochs": 4},
    "drop_last": {"epochs": 6, "drop_last": True},
    "max_steps": {"max_steps": 13},
    "both": {"epochs": 5, "max_steps": 12},
}

BATCHES = {f"{size} by {micro}": (size, micro) for size, micro in [(8, 2), (9, 3), (10, 4), (7, 1), (9, 9)]}

WEIGHTS = {
    "samples": lambda tokens: None,
    "tokens": lambda tokens: (tokens > 3).sum() + 1,
    "fractions": lambda tokens: 0.1 + tokens[0, 0].item() / 7,
    "sometimes zero": lambda tokens: tokens[0, 0].item() % 4,
}


def grow_the_embedding(setup):
    table = setup.model.embedding.parts[0]
    setup.second.state.pop(table.weight, None)
    table.weight = nn.Parameter(torch.cat([table.weight.detach(), torch.randn(2, WIDTH)]))
    table.num_embeddings += 2
    setup.second.param_groups[0]["params"][0] = table.weight


CHANGES = {
    "none": lambda setup: None,
    "add_param_group": lambda setup: setup.second.add_param_group({"params": setup.model.late.parameters(), "lr": 0.1}),
    "freezing": lambda setup: setup.model.layers[0].requires_grad_(False),
    "unfreezing": lambda setup: setup.model.head.bias.requires_grad_(True),
    "eval mode": lambda setup: setup.model.layers.eval(),
    "a rate set by hand": lambda setup: setup.second_group.update(lr=0.2),
    "pruning": lambda setup: prune.l1_unstructured(setup.model.head, "weight", 0.3),
    "more dropout": lambda setup: setattr(setup.model.dropout, "p", 0.4),
    "a plain attribute": lambda setup: setattr(setup.model, "temperature", 2.0),
    "a grown embedding": grow_the_embedding,
}

CHOICES = {
    "embedding": EMBEDDINGS,
    **dict.fromkeys(["layer 1", "layer 2", "layer 3"], LAYERS),
    "optimizer": OPTIMIZERS,
    "groups": GROUPS,
    "scheduler": SCHEDULERS,
    "average": AVERAGES,
    "clipping": CLIPPING,
    "dataset": DATASETS,
    "order": ORDERS,
    "loading": LOADING,
    "limits": LIMITS,
    "batch": BATCHES,
    "weight": WEIGHTS,
    "change": CHANGES,
    "change at": list(itertools.product(["above", "below"], [1, 2, 4, 7])),
    "exact": [False, True],
}


def draw(seed):
    """Deals each choice from a shuffled deck, so that a run of seeds from 0 soon has them all."""
    drawn = {}
    for kind, choices in CHOICES.items():
        deck, card = divmod(seed, len(choices))
        drawn[kind] = random.Random(f"{kind} {deck}").sample(list(choices), len(choices))[card]
    return drawn


class Model(nn.Module):
    def __init__(self, embedding, layers):
        super().__init__()
        self.embedding, self.layers = embedding, nn.ModuleList(layers)
        self.dropout, self.late, self.head, self.temperature = nn.Dropout(0.1), linear(), linear(), 1.0
        self.head.bias.requires_grad_(False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return self.head(self.late(self.dropout(x))).mean(1) / self.temperature


def can_update(optimizer, parameter):
    if parameter.is_complex():
        return not optimizer.startswith(("fused", "Adafactor", "Muon", "nested"))
    return optimizer != "Muon" or parameter.ndim == 2


class Setup:
    """The user's script, without its loops."""

    def __init__(self, seed):
        self.seed, self.drawn = seed, draw(seed)
        pick = self.pick
        torch.manual_seed(seed)
        self.dataset = pick("dataset")(torch.randint(TOKENS, (SAMPLES, WIDTH)), torch.randn(SAMPLES, WIDTH).double())
        self.plan = pick("order") | pick("loading") | pick("limits")
        self.model = model = Model(pick("embedding")(), [pick(f"layer {number}")() for number in (1, 2, 3)]).double()
        named = [*model.layers.named_parameters("layers"), *model.head.named_parameters("head")]
        taken = [(name, each) for name, each in named if can_update(self.drawn["optimizer"], each)]
        left = [each for _, each in named if not can_update(self.drawn["optimizer"], each)]
        self.optimizer = pick("optimizer")(pick("groups")(taken), lr=0.01)
        self.second = optim.SGD([*model.embedding.parameters(), *left], lr=0.05, momentum=0.5)
        self.second_group = self.second.param_groups[0]
        self.scheduler, self.average = pick("scheduler")(self.optimizer), pick("average")(model.layers)
        self.history = {"losses": []}

    def pick(self, kind):
        return CHOICES[kind][self.drawn[kind]]

    def tracked(self):
        names = ["model", "optimizer", "second", "scheduler", "average", "history"]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def outcome(self):
        return {name: item if isinstance(item, dict) else item.state_dict() for name, item in self.tracked().items()}

    def change(self, place, number):
        if self.drawn["change at"] == (place, number):
            self.pick("change")(self)

    def loss(self, batch):
        """The mean, and its weight."""
        tokens, targets = batch.values() if isinstance(batch, dict) else batch
        return F.mse_loss(self.model(tokens), targets), self.pick("weight")(tokens)

    def update(self, loss):
        for gradient in (each.grad for each in self.model.parameters() if each.grad is not None):
            gradient[gradient.abs() < 1e-13] = 0  # Rprop would turn the sign of a rounding error into a whole step.
        self.pick("clipping")(self.model.parameters())
        self.optimizer.step()
        self.second.step()
        if self.scheduler:
            self.scheduler.step(*[loss] if isinstance(self.scheduler, lr.ReduceLROnPlateau) else [])
        if self.average:
            self.average.update_parameters(self.model.layers)
        self.history["losses"].append(loss)


def chunks(items, size):
    return [items[first : first + size] for first in range(0, len(items), size)]


def steps_of(setup):
    """For each step, the epoch, position and index of its samples."""
    plan, (size, _), epochs = setup.plan, setup.pick("batch"), []
    for epoch in range(plan.get("epochs", 10)):
        order = shuffled(setup.seed, epoch, SAMPLES, range(SAMPLES)) if plan.get("shuffle", True) else range(SAMPLES)
        order = plan["order"](epoch) if "order" in plan else order
        epochs.append([(epoch, position, index) for position, index in enumerate(order)])
    if "epochs" not in plan:
        epochs = [list(itertools.chain(*epochs))]
    steps = [step for epoch in epochs for step in chunks(epoch, size) if len(step) == size or not plan.get("drop_last")]
    return steps[: plan.get("max_steps")]


def reseed(setup, purpose, *numbers):
    seed = derive_seed(setup.seed, purpose, *numbers)
    torch.default_generator.manual_seed(seed)
    random.seed(seed)


def fetch(setup, places):
    dataset, samples = setup.dataset, []
    for epoch, position, index in places:
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        reseed(setup, Purpose.SAMPLE, epoch, position)
        samples += dataset.__getitems__([index]) if hasattr(dataset, "__getitems__") else [dataset[index]]
    reseed(setup, Purpose.COLLATE, *places[0][:2])
    return setup.plan.get("collate_fn", data.default_collate)(samples)


def set_buffers(model, values):
    for buffer, value in zip(model.buffers(), values, strict=True):
        buffer.copy_(value)


def like_ddp(setup, micro_batches):
    """Leaves the gradients and buffers that DDP would, with one rank for each micro-batch. Returns the loss."""
    model, sums, total_loss, total_weight = setup.model, {}, 0.0, 0.0
    initial, kept = [buffer.clone() for buffer in model.buffers()], None
    for places in micro_batches:
        set_buffers(model, initial)
        batch = fetch(setup, places)
        reseed(setup, Purpose.MICRO_BATCH, *places[0][:2])
        loss, weight = setup.loss(batch)
        weight = len(places) if weight is None else float(weight)
        model.zero_grad()
        if weight:
            loss.backward()
        for parameter in (each for each in model.parameters() if each.grad is not None):
            sums[parameter] = sums.get(parameter, 0) + weight * parameter.grad
        total_loss, total_weight = total_loss + weight * loss.item(), total_weight + weight
        kept = kept or [buffer.clone() for buffer in model.buffers()]
    set_buffers(model, kept)
    for parameter, total in sums.items():
        parameter.grad = total / total_weight
    return total_loss / total_weight if total_weight else float("nan")


def reference(setup):
    for number, places in enumerate(steps_of(setup), 1):
        reseed(setup, Purpose.BEFORE_STEP, number)
        setup.change("above", number)
        loss = like_ddp(setup, chunks(places, setup.pick("batch")[1]))
        reseed(setup, Purpose.AFTER_STEP, number)
        setup.update(loss)
        setup.change("below", number)
    return setup.outcome()


def in_reknit(job, setup, stop=None, wrap=iter, at=lambda point: None):
    """With `stop`, it ends after that step, and leaves the rest to a resume."""
    job.track(**setup.tracked())
    (size, micro), plan = setup.pick("batch"), setup.plan | ({"max_steps": stop} if stop else {})
    for step in wrap(job.steps(setup.dataset, global_batch_size=size, micro_batch_size=micro, **plan)):
        setup.change("above", step.number)
        for batch in step:
            loss, weight = setup.loss(batch)
            step.backward(loss, weight=weight)
            at("backward")
        setup.update(step.loss)
        setup.change("below", step.number)
    return setup.outcome()


if __name__ == "__main__":
    from faults import OPTIONS, Faults

    import reknit

    job = reknit.init(seed=OPTIONS["seed"], exact=draw(OPTIONS["seed"])["exact"])
    faults = Faults(job)
    outcome = in_reknit(job, Setup(OPTIONS["seed"]), wrap=faults.steps, at=faults.at)
    if job.is_lead:
        torch.save(outcome, "result.pt")
