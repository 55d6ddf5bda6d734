"""All that the adapter knows of private and undocumented names in `transformers`, Accelerate and TRL."""

import dataclasses
import inspect
import logging
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import Any

import torch
from accelerate import PartialState
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import GradientState
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_pt_utils import find_batch_size

from reknit.frameworks.data import Reading, is_stream
from reknit.frameworks.patching import replaced, wrap_for_good, wrapped
from reknit.training.api import Tallies, is_configuration

Hook = Callable[..., None]
_SOURCE = inspect.unwrap(Trainer.num_examples).__code__.co_filename
_TESTED = {
    "transformers": ("4.57", "5.27"),
    "accelerate": ("1.10", "1.16"),
    "trl": ("0.24", "1.20"),
    "sentence-transformers": ("5.1", "6.3"),
}
_LOOP = ("_inner_training_loop", "_run_epoch")
SUMS = ("_total_train_tokens", "accum_loss_components")
"""The running totals of TRL and of sentence-transformers."""
OPAQUE = (AcceleratedScheduler,)
"""A callback may refer to these, but their state travels in another way."""
_NO_RECIPE = re.compile(
    r"^(_|(ddp|debug|deepspeed|disable|do|fsdp|hub|include|log|logging|push|report|resume|run|save|skip|torch)(_|$))"
    r"|^(dataloader_(?!drop_last)|accelerator|parallelism|trackio|project|local_rank|use_cpu|no_cuda|use_mps|use_cache)"
    r"|(_dir|_path|_token|_num_proc|_init_kwargs)$"
    r"|(^|_)(eval(uation)?|gradient_checkpointing|best_model|greater_is|cache|offload(ing)?)(_|$)"
)
"""Where things go, what is logged and evaluated, and how the same result is computed on this machine."""
_COUNTERS = (
    *("current_flos", "_total_loss_scalar", "_globalstep_last_logged"),
    *("_initial_global_step", "_initial_num_input_tokens_seen", "initial_num_input_tokens_seen_for_session"),
)
_PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
"""The rest of a `TrainerState` follows from the arguments, which a resume may change."""


def tested_versions() -> dict[str, tuple[str, str]]:
    return {name: versions for name, versions in _TESTED.items() if name.replace("-", "_") in sys.modules}


def has_own_loop(trainer: Any) -> bool:
    return _overrides(trainer, *_LOOP) or not vars(trainer).keys().isdisjoint(_LOOP)


def counts_in_its_own_way(trainer: Any) -> bool:
    return _overrides(trainer, "get_batch_samples", "_get_num_items_in_batch")


def has_own_loss(trainer: Any) -> bool:
    return _overrides(trainer, "compute_loss", "training_step") or trainer.compute_loss_func is not None


def shifts_labels(trainer: Any) -> bool:
    """Older releases do not say, and count a causal model's first label themselves."""
    return bool(getattr(trainer, "_loss_shifts_labels", False))


def choosing_sampler(trainer: Any, choose: Callable[..., Any]) -> AbstractContextManager[None]:
    return wrapped(trainer, "_get_train_sampler", choose)


def _overrides(trainer: Any, *names: str) -> bool:
    """A subclass may have, and so may a library that rewrites the methods of `Trainer` itself, as Unsloth does."""
    methods = [inspect.unwrap(each) for name in names if (each := getattr(type(trainer), name, None))]
    return any(getattr(each, "__code__", None) is None or each.__code__.co_filename != _SOURCE for each in methods)


def modules_of(trainer: Any) -> list[nn.Module]:
    """The model, and such as a reference model or the losses of sentence-transformers."""
    values = [each for value in vars(trainer).values() for each in (value.values() if type(value) is dict else [value])]
    return [each for each in values if isinstance(each, nn.Module)]


def is_from_the_base_model(key: str, parameter: Tensor) -> bool:
    """PEFT keeps a frozen original of a head that it trains, and a new head is random in each process."""
    return not parameter.requires_grad and ".original_module." not in key


def move_to(trainer: Any, device: torch.device) -> None:
    """A Trainer that sees several GPUs has taken the first, and would use `DataParallel`."""
    args, before = trainer.args, trainer.args.device
    if args.n_gpu > 1 or (before.index or 0) != (device.index or 0):
        vars(args).update(_setup_devices=device, _n_gpu=1)
        trainer._train_batch_size = args.train_batch_size
        PartialState().device = trainer.accelerator.state.device = device
        for module in modules_of(trainer):
            if any(each.device == before for each in module.parameters()):
                module.to(device)


def wrap_move_to_device(move: Callable[..., None]) -> None:
    """`move(stock, trainer, model, device)` is called as a Trainer is made."""
    wrap_for_good(Trainer, "_move_model_to_device", move)


def set_main_process(trainer: Any, is_main: bool) -> None:
    trainer.state.is_world_process_zero = trainer.state.is_local_process_zero = is_main


def counts_across_devices(trainer: Any) -> bool:
    takes_count = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
    return bool(trainer.args.average_tokens_across_devices and takes_count)


def count_items(trainer: Any, batch: Any) -> Any:
    """Of this batch alone."""
    count = getattr(type(trainer), "_get_num_items_in_batch", None)
    return count and count(trainer, [batch], torch.device("cpu"))


def counting(trainer: Any, across_devices: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """`across_devices` stands in for the sum over the ranks, by which a loss is divided before it is scaled up."""

    def count(*args: Any, **kwargs: Any) -> Any:
        own = type(trainer)._get_num_items_in_batch(trainer, *args, **kwargs)
        return across_devices(own) if own is not None and trainer.args.average_tokens_across_devices else own

    return replaced(trainer, "_get_num_items_in_batch", count)


def reading_of(trainer: Any) -> Reading:
    settings = trainer.accelerator.dataloader_config
    return Reading(True, settings.dispatch_batches is not False, settings.split_batches)


def copy_generators(checkpoint: Path, ranks: int) -> None:
    """Each rank of a stock resume looks for a file of its own."""
    for rank in range(1, ranks) if (first := checkpoint / "rng_state_0.pth").exists() else ():
        shutil.copyfile(first, checkpoint / f"rng_state_{rank}.pth")


def fix_data_seed(trainer: Any) -> None:
    """Or a sampler would take the global generator's latest seed, which reknit sets for every step."""
    settings = trainer.accelerator.dataloader_config
    settings.data_seed = trainer.args.seed if settings.data_seed is None else settings.data_seed


def settle_lazy_attributes(model: nn.Module) -> None:
    """sentence-transformers would set this one on the lead alone, for the model card."""
    getattr(model, "similarity_fn_name", None)


def bare_loader(loader: Any) -> Any:
    """Without Accelerate's wrapper, which only moves batches to the device."""
    return getattr(loader, "base_dataloader", loader)


def bare_optimizer(optimizer: Any) -> Any:
    return bare_optimizer(optimizer.optimizer) if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def install(
    trainer: Any, undo: ExitStack, *, after_step: Hook, save: Hook, load_optimizer: Hook, load_best: Hook
) -> None:
    """`after_step(stock, running_loss, ...)` logs, evaluates and saves, after each step and after each epoch."""
    undo.enter_context(wrapped(trainer, "_maybe_log_save_evaluate", after_step))
    undo.enter_context(wrapped(trainer, "_save_checkpoint", save))
    undo.enter_context(wrapped(trainer, "_load_optimizer_and_scheduler", load_optimizer))
    undo.enter_context(wrapped(trainer, "_load_best_model", load_best))


def evaluate_on_start(trainer: Any, ignore_keys: list[str] | None) -> None:
    trainer._evaluate(None, ignore_keys, skip_scheduler=True)


def hide_warning_of_an_empty_epoch(undo: ExitStack) -> None:
    def is_wanted(record: logging.LogRecord) -> bool:
        return "not to be a single sample" not in str(record.msg)

    logger = logging.getLogger(Trainer.__module__)
    logger.addFilter(is_wanted)
    undo.callback(logger.removeFilter, is_wanted)


def accumulating(trainer: Any, batches: float, backward: Callable[[Tensor], None]) -> AbstractContextManager[None]:
    """Have `training_step` scale its loss as a rank would that has this many batches in the step."""
    accelerator = trainer.accelerator
    trainer.current_gradient_accumulation_steps = int(batches) if batches.is_integer() else batches
    return replaced(accelerator, "backward", lambda loss, **_: backward(loss / accelerator.gradient_accumulation_steps))


@contextmanager
def keeping_configs(model: nn.Module) -> Iterator[None]:
    """A save makes notes in them, such as the dtype or a model card's name, and only the lead saves."""
    found = (value for each in model.modules() for value in vars(each).values())
    configs = {id(each): (each, dict(vars(each))) for each in found if is_configuration(each)}
    yield
    for config, attributes in configs.values():
        vars(config).update(attributes)


class TrainerTallies(Tallies):
    def __init__(self, trainer: Any, device: torch.device) -> None:
        super().__init__(trainer, device, SUMS)
        self._trainer = trainer

    def add(self, done: list[Any]) -> None:
        """TRL logs the running total of tokens, which a micro-batch has seen as if it were the first."""
        super().add(done)
        for metrics in getattr(self._trainer, "_metrics", {}).values():
            if metrics.get("num_tokens"):
                metrics["num_tokens"] = [self._trainer._total_train_tokens]


def recipe_of(arguments: Any, model: nn.Module) -> dict[str, object]:
    """The `TrainingArguments` that bear on the weights. A subclass's own are among them, unless their names say not."""
    values = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(arguments)}
    recipe = {name: getattr(each, "value", each) for name, each in values.items() if not _NO_RECIPE.search(name)}
    return recipe | {"the base model": PurePath(str(getattr(model, "name_or_path", ""))).name}


def own_attributes(trainer: Any) -> set[str]:
    """The attributes that are the stock Trainer's own, or that `capture` sees to."""
    private = {"_signature_columns", "_tr_loss", "_created_lr_scheduler", "_loggers_initialized", "_trial"}
    transient = {"is_in_train", "current_gradient_accumulation_steps", "model_preparation_time"}
    return {*private, *transient, *_COUNTERS, "model", "model_wrapped", "train_dataset", "eval_dataset"}


def capture(trainer: Any) -> dict[str, Any]:
    return {
        "state": {name: getattr(trainer.state, name) for name in _PROGRESS},
        "counters": {name: getattr(trainer, name) for name in _COUNTERS if hasattr(trainer, name)},
    }


def restore(trainer: Any, captured: dict[str, Any]) -> None:
    vars(trainer.state).update(captured["state"])
    vars(trainer).update(captured["counters"])


def control_flags(trainer: Any) -> dict[str, bool]:
    return dict(dataclasses.asdict(trainer.control))


class Replay(DataLoaderStateMixin):
    """Passes for an evaluation's loader. Accelerate trims the last batch's losses by what it learns from this."""

    def __init__(self, loader: Any, batches: Iterator[tuple[Any, bool]]) -> None:
        """Each batch comes with whether it is the last."""
        self._loader = loader
        self._batches = batches
        self.gradient_state = GradientState()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self.begin()
        for batch, is_last in self._batches:
            self.end_of_dataloader = is_last
            if is_last and is_stream(self._loader):
                self.remainder = find_batch_size(batch) or -1
            yield batch
        self.end()
