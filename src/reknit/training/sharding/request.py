"""What the script has asked `job.shard` for, and which optimizers and models cannot be sharded."""

import copy
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Adagrad, Optimizer

from reknit.core.scaling import require_count
from reknit.errors import UsageError
from reknit.training.rng import fork_rng
from reknit.training.state import bnb
from reknit.training.state.tracked import TrackedObjects
from reknit.training.tensors import tensors_in
from reknit.wording import Message

_PROBE_SHAPE = (32, 32)


class ModelOptions(NamedTuple):
    blocks: list[nn.Module]
    dtype: torch.dtype | None
    param_init_fn: Callable[[nn.Module], object] | None
    weights: Path | None
    find_in_files: Callable[[Tensor], Tensor | None] | None
    """An adapter's way to a mapped copy of a weight that its framework has cast or moved."""


@dataclass
class Request:
    copies: int | None = None
    """None until the script has asked for anything."""
    optimizers: list[Optimizer] = field(default_factory=list)
    models: dict[nn.Module, ModelOptions] = field(default_factory=dict)

    def add(
        self,
        item: object,
        copies: int = 2,
        blocks: Iterable[nn.Module] | None = None,
        dtype: torch.dtype | None = None,
        param_init_fn: Callable[[nn.Module], object] | None = None,
        weights: str | os.PathLike[str] | None = None,
        find_in_files: Callable[[Tensor], Tensor | None] | None = None,
    ) -> None:
        require_count("copies", copies)
        if self.copies not in (None, copies):
            raise UsageError(f"job.shard got copies={copies} after copies={self.copies}: a job has one such number")
        if isinstance(item, nn.Module):
            if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
                raise UsageError(f"dtype must be a floating-point type such as torch.bfloat16, got {dtype!r}")
            if not (param_init_fn is None or callable(param_init_fn)):
                raise UsageError(f"param_init_fn must be a function, not a {type(param_init_fn).__name__}")
            if (weights or param_init_fn) and not any(each.is_meta for each in item.parameters()):
                raise UsageError(
                    "job.shard got `weights` or `param_init_fn`, but the model already has its values. Build it inside "
                    "`with torch.device('meta'):`, or leave those arguments out"
                )
            path = None if weights is None else Path(weights).expanduser()
            self.models[item] = ModelOptions(_choose_blocks(item, blocks), dtype, param_init_fn, path, find_in_files)
        elif not isinstance(item, Optimizer):
            raise UsageError(f"job.shard takes an optimizer or a model, not a {type(item).__name__}")
        elif any(each is not None for each in (blocks, dtype, param_init_fn, weights)):
            raise UsageError("for an optimizer, job.shard takes only `copies`. The other arguments are for a model")
        else:
            _require_plain(item)
            self.optimizers.append(item)
        self.copies = int(copies)

    def forget(self, items: Iterable[object]) -> None:
        """For objects that an earlier loop tracked, and this one does not."""
        gone = set(map(id, items))
        self.optimizers = [each for each in self.optimizers if id(each) not in gone]
        self.models = {model: options for model, options in self.models.items() if id(model) not in gone}

    def sharded_weights(self, tracked: TrackedObjects) -> list[nn.Parameter]:
        """A parameter of no dimension, such as a temperature, stays whole on every member."""
        names = tracked.index().parameters
        weights = []
        for model in self.models:
            for key, parameter in model.named_parameters():
                if parameter not in names:
                    raise UsageError("job.shard got a model that is not tracked: pass it to job.track(...) as well")
                if parameter.dim():
                    _require_shardable(key, parameter)
                    weights.append(parameter)
        if len(set(weights)) < len(weights):
            raise UsageError("two sharded models share a parameter: put both into one module, and shard that")
        return weights

    def sharded_optimizers(self, tracked: TrackedObjects, weights: Iterable[nn.Parameter]) -> dict[str, Optimizer]:
        """The keys are tracked names. An optimizer of sharded weights is sharded without being asked."""
        known = tracked.of_type(Optimizer)
        sharded = set(weights)
        if any(each not in known.values() for each in self.optimizers):
            raise UsageError("job.shard got an optimizer that is not tracked: pass it to job.track(...) as well")
        return {
            name: each
            for name, each in known.items()
            if each in self.optimizers or not sharded.isdisjoint(parameters_of(each))
        }


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def probe(optimizer: Optimizer, device: torch.device) -> float:
    """Try a copy of the optimizer on two small parameters. Returns the size of its state, over that of a weight.

    Owners see only their own gradients, so what happens to one parameter must not depend on the other.
    """
    _require_plain(optimizer)
    kind = type(optimizer).__name__
    try:
        with fork_rng(device):
            (together, _), state_bytes = _trial(optimizer, device, steps_both=True)
            (alone, idle), _ = _trial(optimizer, device, steps_both=False)
    except Exception as error:
        raise UsageError(
            f"a {kind} cannot be sharded, since a trial step on two small parameters raised {error!r}"
        ) from error
    if not (together.equal(alone) and idle.eq(1).all()):
        raise UsageError(
            Message(
                "unshardable-optimizer",
                "a {kind} cannot be sharded: its update of one parameter depends on the others, or on random numbers, "
                "and an owner sees only its own parameters",
                "Use an optimizer such as AdamW, or leave out {shard}",
                kind=kind,
            )
        )
    return state_bytes / together.nbytes


def _trial(optimizer: Optimizer, device: torch.device, *, steps_both: bool) -> tuple[list[Tensor], int]:
    parameters = [nn.Parameter(torch.ones(_PROBE_SHAPE, device=device, dtype=torch.float32)) for _ in range(2)]
    settings = copy.deepcopy({key: each for key, each in optimizer.param_groups[0].items() if key != "params"})
    if "lr" in settings and not settings["lr"]:  # A warm-up may begin at zero.
        settings["lr"] += 0.01
    clone = object.__new__(type(optimizer))
    attributes = {key: each for key, each in vars(optimizer).items() if key not in ("step", "state", "param_groups")}
    vars(clone).update({key: {} if key.endswith("_hooks") else copy.copy(each) for key, each in attributes.items()})
    clone.state = defaultdict(dict)
    clone.param_groups = [settings | {"params": parameters}]
    if isinstance(optimizer, Adagrad):  # In torch 2.11, only its constructor makes its state.
        clone.state |= {each: {"step": torch.zeros(()), "sum": torch.zeros_like(each)} for each in parameters}
    pattern = torch.arange(parameters[0].numel(), dtype=torch.float32).cos().view(_PROBE_SHAPE).to(device)
    for step in range(1, 4):
        for number, parameter in enumerate(parameters[: 1 + steps_both]):
            parameter.grad = pattern * (step + 100 * number) + 1
        clone.step()
    return [each.detach() for each in parameters], sum(each.nbytes for each in tensors_in(clone.state[parameters[0]]))


def _require_plain(optimizer: Optimizer) -> None:
    kind = type(optimizer)
    if isinstance(optimizer, LBFGS):
        raise UsageError(
            Message(
                "unshardable-optimizer",
                "L-BFGS cannot be sharded, since it treats all parameters as one vector",
                "leave out {shard}",
            )
        )
    if bnb.is_optimizer(optimizer):
        raise UsageError(
            Message(
                "unshardable-optimizer",
                "bitsandbytes' {kind} cannot be sharded, since reknit cannot split its 8-bit or paged state by "
                "parameter",
                "Shard an optimizer of torch's, such as AdamW, or leave out {shard}",
                kind=kind.__name__,
            )
        )
    if kind.state_dict is not Optimizer.state_dict:
        raise UsageError(
            f"a {kind.__name__} cannot be sharded, since it has a state_dict() of its own, which reknit cannot split "
            "by parameter. If it wraps another optimizer, use that one"
        )


def _require_shardable(key: str, parameter: nn.Parameter) -> None:
    if type(parameter) is not nn.Parameter or parameter.layout is not torch.strided:
        problem = f"is a {type(parameter).__name__} and not a plain, dense parameter"
    elif not parameter.is_contiguous():
        problem = "is not contiguous, as with channels_last"
    elif parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        problem = "has a gradient hook, which would never be called"
    else:
        return
    raise UsageError(f"the model cannot be sharded, because {key} {problem}. Shard only the optimizer")


def _choose_blocks(model: nn.Module, given: Any) -> list[nn.Module]:
    if not _has_forward(model):
        raise UsageError(
            Message(
                "no-forward", "{shard} needs a model with a forward(), and a {kind} has none", kind=type(model).__name__
            )
        )
    if given is None:
        return list(dict.fromkeys(_listed(model)))
    blocks = given.values() if isinstance(given, nn.ModuleDict | dict) else given
    blocks = list(dict.fromkeys(blocks)) if isinstance(blocks, Iterable) else [None]
    parts = set(model.modules()) - {model}
    if not all(block in parts and _has_forward(block) for block in blocks):
        raise UsageError("blocks must list modules inside the model that it calls, as in blocks=model.layers")
    if any(part in blocks for block in blocks for part in block.modules() if part is not block):
        raise UsageError("one of the blocks is inside another: list only the outer or only the inner ones")
    return blocks


def _listed(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists, which is where nearly every model keeps its layers.

    A `Sequential` may also hold a whole transformer and its head, as in sentence-transformers.
    """
    for child in module.children():
        has_list = any(isinstance(part, nn.ModuleList) for part in child.modules())
        is_listed = isinstance(module, nn.ModuleList) or (isinstance(module, nn.Sequential) and not has_list)
        if is_listed and _has_forward(child):
            yield child
        else:
            yield from _listed(child)


def _has_forward(module: nn.Module) -> bool:
    return not (isinstance(module, nn.ModuleList | nn.ModuleDict) and type(module).forward is nn.Module.forward)
