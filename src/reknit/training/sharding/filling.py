"""Gives a model that was built on the meta device its first values, without ever having it whole in memory.

Every worker fills the buffers. The weights are made only by the worker that the job starts from, and only if there is
no checkpoint. They are in mapped files until their owners have copied them.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from reknit.core.sampling import Purpose, derive_seed
from reknit.errors import UsageError
from reknit.system.mappings import Mappings
from reknit.training.rng import fork_rng, seed_all
from reknit.training.sharding.holdings import Holdings
from reknit.training.sharding.request import ModelOptions
from reknit.training.state.module_index import plain
from reknit.training.tensors import empty_in_file
from reknit.training.warn import some_of

_HOST = torch.device("cpu")


@dataclass
class Filling:
    seed: int
    device: torch.device
    spool: Path | None
    """A local folder for the mapped files."""
    on_progress: Callable[[], None]

    def prepare(self, model: nn.Module, options: ModelOptions) -> None:
        """Bring all that is not sharded to the device, with its values."""
        if blanks := {key: each for key, each in _unsharded(model).items() if each.is_meta}:
            for tensor in blanks.values():
                filled = torch.full_like(tensor, _unset(tensor), device=_HOST)
                is_parameter = isinstance(tensor, nn.Parameter)
                torch.utils.swap_tensors(tensor, nn.Parameter(filled, tensor.requires_grad) if is_parameter else filled)  # type: ignore[no-untyped-call]
            versions = {key: each._version for key, each in blanks.items()}
            with _writing_only(model, {each: each for each in blanks.values()}):
                self._initialise(model, options)
            for key, saved in _read(model, options.weights, blanks).items():
                blanks[key].detach().copy_(saved)
            # A mask or an index has no NaN to show that it is unset, and its zeros may be meant.
            untouched = (key for key, each in blanks.items() if each._version == versions[key] and each.numel())
            _require_filled(blanks, options, {key for key in untouched if not blanks[key].any()})
        for tensor in _unsharded(model).values():
            tensor.data = tensor.to(self.device)

    def find_frozen(self, model: nn.Module, options: ModelOptions) -> dict[Tensor, Tensor]:
        """Mapped copies of the frozen weights, where the script has said in which files they are."""
        frozen = {plain(key): each for key, each in model.named_parameters() if each.dim() and not each.requires_grad}
        blanks: dict[str, Tensor] = {key: each for key, each in frozen.items() if each.is_meta}
        found = {blanks[key]: each for key, each in _read(model, options.weights, blanks).items()} if blanks else {}
        if options.find_in_files:
            mappings = Mappings()
            for weight in frozen.values():
                if weight.is_meta or (weight.is_cpu and mappings.file_at(weight.data_ptr(), weight.nbytes)):
                    continue
                if (copy := options.find_in_files(weight)) is not None:
                    found[weight] = copy
        return found

    def fill(self, model: nn.Module, options: ModelOptions, holdings: Holdings) -> None:
        """Make the weights that this worker holds, but that have no values yet."""
        names = {each: plain(key) for key, each in model.named_parameters()}
        held = (each for shard, each in holdings.weights.items() if shard in holdings.held and each in names)
        if not (due := {names[each]: each for each in held if each.held is None}):
            return
        for key, saved in _read(model, options.weights, dict(due)).items():
            due.pop(key).held = saved
        if not due:
            return
        if options.weights and not options.param_init_fn:
            raise UsageError(
                f"{options.weights} lacks {some_of(list(due))}. If that is new, give job.shard a param_init_fn as well"
            )
        values: dict[Tensor, Tensor] = {}
        for weight, memory in zip(due.values(), empty_in_file(_on_meta(due.values()), self.spool), strict=True):
            values[weight] = nn.Parameter(memory.fill_(_unset(memory)), weight.requires_grad)
            self.on_progress()
        with _writing_only(model, values):
            self._initialise(model, options)
        for weight in due.values():
            weight.held = values[weight].data
        _require_filled({key: values[weight] for key, weight in due.items()}, options)

    def _initialise(self, model: nn.Module, options: ModelOptions) -> None:
        def initialise(module: nn.Module) -> None:
            if options.param_init_fn:
                options.param_init_fn(module)
            elif reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
                reset()
            self.on_progress()

        with fork_rng(self.device), torch.no_grad():
            seed_all(derive_seed(self.seed, Purpose.PARAMETER_INIT), self.device)
            model.apply(initialise)


def _read(model: nn.Module, path: Path | None, wanted: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those of `wanted` that the files have, under any of the keys that tied weights have. They stay mapped."""
    if path is None:
        return {}
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise UsageError("job.shard(weights=...) needs safetensors: run `pip install 'reknit[export]'`") from None
    if not (files := sorted(path.glob("*.safetensors")) if path.is_dir() else [path] * path.exists()):
        raise UsageError(f"there is no safetensors file at {path}")
    first_keys = {id(tensor): key for key, tensor in wanted.items()}
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    keys = {plain(key): first_keys[id(each)] for key, each in named if id(each) in first_keys}
    found: dict[str, Tensor] = {}
    for file in files:
        try:
            with safe_open(file, framework="pt") as opened:
                found |= {keys[key]: opened.get_tensor(key) for key in keys.keys() & opened.keys()}
        except (OSError, SafetensorError) as error:
            raise UsageError(f"cannot read the weights in {file}: {error}") from None
    for key, tensor in found.items():
        if tensor.shape != wanted[key].shape:
            raise UsageError(f"{key} has the shape {tuple(wanted[key].shape)}, and {tuple(tensor.shape)} in {path}")
    return found


@contextmanager
def _writing_only(model: nn.Module, targets: dict[Tensor, Tensor]) -> Iterator[None]:
    """Meanwhile the model has these tensors in place of their keys, and all others are on the meta device."""
    slots = [
        (registry, key, each)
        for module in model.modules()
        for registry in (module._parameters, module._buffers)
        for key, each in registry.items()
        if each is not None
    ]
    for registry, key, each in slots:
        (blank,) = _on_meta([each])
        registry[key] = targets.get(each, nn.Parameter(blank, False) if isinstance(each, nn.Parameter) else blank)  # type: ignore[assignment]
    try:
        yield
    finally:
        for registry, key, each in slots:
            if each in targets and (now := registry[key]) is not targets[each] and now is not None:
                targets[each].detach().copy_(now)  # The function has put another tensor there.
            registry[key] = each  # type: ignore[assignment]


def _on_meta(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in tensors]


def _unset(tensor: Tensor) -> float:
    return math.nan if tensor.is_floating_point() else 0


def _unsharded(model: nn.Module) -> dict[str, Tensor]:
    scalars = ((key, each) for key, each in model.named_parameters() if not each.dim())
    return {plain(key): each for key, each in (*scalars, *model.named_buffers())}


def _require_filled(tensors: dict[str, Tensor], options: ModelOptions, still_zero: Container[str] = ()) -> None:
    def is_empty(key: str, tensor: Tensor) -> bool:
        return bool(tensor.isnan().any()) if tensor.is_floating_point() else key in still_zero

    if empty := [key for key, each in tensors.items() if is_empty(key, each)]:
        who = "param_init_fn" if options.param_init_fn else "reset_parameters()"
        raise UsageError(
            f"{some_of(empty)} was built on the meta device, and {who} has not given it a value. Give job.shard a "
            "param_init_fn(module) that does, such as model._init_weights for a Hugging Face model"
        )
