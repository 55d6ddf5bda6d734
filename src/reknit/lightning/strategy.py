"""`ReknitStrategy`: one rank of the reference world as far as Lightning knows. It passes a fit's hooks on to `Fit`."""

import builtins
import functools
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from lightning_utilities.core.rank_zero import rank_zero_only
from torch import Tensor

from reknit import heal_conf
from reknit.errors import ReknitError
from reknit.frameworks import collectives, data
from reknit.frameworks.connection import connect, refuse_collective
from reknit.frameworks.deepspeed import Sharding
from reknit.frameworks.devices import weights_staying
from reknit.frameworks.patching import replaced
from reknit.frameworks.preparation import one_goes_first
from reknit.frameworks.world import WORLD
from reknit.lightning import internals, packages, refusals
from reknit.lightning.evaluation import EvaluationLoop
from reknit.lightning.fit import Fit
from reknit.training.api import bypassing_guards, callers, keep_unpacked

T = TypeVar("T")
_DEEPEST = 8
_SingleDeviceStrategy: Any = object
"""Stands for the base class, which is that of the package whose `Trainer` takes the strategy."""


class ReknitStrategy(_SingleDeviceStrategy):
    """Makes `trainer.fit` go on through the loss of workers.

    `reference_world_size` is the number of workers for which the script's batch sizes are meant. By default it is the
    number that the job was first launched with. `shard` divides the optimizer's state, or the model too, among the
    workers. `rebatch` and `lengths` are as for `job.steps`. The other arguments are those of `reknit.init`. `seed`
    defaults to that of `seed_everything`.
    """

    strategy_name = "reknit"
    _accelerator: Any = None
    _precision_plugin = _checkpoint_io = None

    def __init__(
        self,
        *,
        reference_world_size: int | None = None,
        shard: Literal["optimizer", "model"] | None = None,
        rebatch: bool | None = None,
        lengths: Sequence[float] | None = None,
        seed: int | None = None,
        exact: bool | None = None,
        checkpoint_dir: str | Path | None = None,
        checkpoint_every: int | timedelta | None = None,
        keep_checkpoints: int | None = None,
        verify_every: int | None = None,
        save_frozen: bool | None = None,
        allow: set[str] | str | None = None,
    ) -> None:
        """They are spelled out for LightningCLI, which reads this signature."""
        options = {name: each for name, each in locals().items() if name != "self"}
        self._connect(options)

    @classmethod
    def in_place_of(cls, asked: Sharding | None) -> "ReknitStrategy":
        """For `reknit run --heal`. The program has `asked` one of Lightning's strategies to shard."""
        strategy = cls.__new__(cls)
        strategy._connect({}, asked)
        return strategy

    def _connect(self, options: dict[str, Any], asked: Sharding | None = None) -> None:
        defaults = {"seed": int(os.environ.get("PL_GLOBAL_SEED", "0"))}
        self._connection = connect(heal_conf.added_to(options), defaults, refusals.FRAMEWORK, asked)
        self._fit: Fit | None = None
        self._evaluation: EvaluationLoop | None = None
        self._undo = ExitStack()
        self.world_size = self._connection.reference_world_size
        self._set_rank(self._connection.worker.is_lead)

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        """This is the first that a `Trainer` tells its strategy."""
        if self._accelerator is None:
            package = packages.package_of(accelerator)
            connection = self._connection
            connection.warn_if_untested({package.__name__.partition(".")[0]: internals.TESTED})
            own: Any = type(self)
            self.__class__ = _with_base(own, base := package.strategies.SingleDeviceStrategy)
            base.__init__(self, self.root_device)
            self.world_size = connection.reference_world_size
            self.parallel_devices = [self.root_device] * self.world_size
            self._set_rank(connection.worker.is_lead)
        self._accelerator = accelerator

    @property
    def root_device(self) -> torch.device:
        return self._connection.worker.device

    @property
    def is_global_zero(self) -> bool:
        return bool(self.global_rank == 0)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": min(self.global_rank, self.world_size - 1)}

    @property
    def has_skipped_batch(self) -> bool:
        return self._require_fit().step.has_skipped_batch

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return nullcontext()

    def setup_environment(self) -> None:
        trainer = self.lightning_module.trainer
        self._connection.take_over()
        kinds = {packages.each(f"accelerators.{name.upper()}Accelerator"): name for name in ("cpu", "cuda")}
        kind = next((name for each, name in kinds.items() if isinstance(self.accelerator, each)), None)
        refusals.FRAMEWORK.refuse({f"the {type(self.accelerator).__name__}": kind is None})
        self._connection.require_device(torch.device(kind or ""), "the Trainer's accelerator")
        super().setup_environment()
        internals.guard_prepare_data(trainer, self._prepare_data)
        for name in ("limit_val_batches", "limit_test_batches", "limit_predict_batches"):
            if isinstance(limit := getattr(trainer, name), int) and internals.adds_distributed_sampler(trainer):
                self._undo.enter_context(replaced(trainer, name, limit * self.world_size))  # It is that of one rank.
        if trainer.state.fn == "fit":
            self._fit = Fit(trainer, self._connection, self._set_rank)
        if self._shards_model and self.root_device.type != "cpu":  # The check would come before the model is sharded.
            self._undo.enter_context(replaced(trainer, "num_sanity_val_steps", 0))
        step = super().test_step if trainer.state.fn == "test" else super().validation_step
        self._evaluation = EvaluationLoop(trainer, self._connection, step, self._undo)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        keep_unpacked(self.lightning_module)  # The sanity check evaluates before the module is tracked.
        if self._fit:
            refusals.check_optimizers(trainer)

    def model_to_device(self) -> None:
        with weights_staying(self.lightning_module) if self._shards_model else nullcontext():
            super().model_to_device()

    def process_dataloader(self, dataloader: Any) -> Any:
        if self._fit and self.lightning_module.trainer.training:
            return self._fit.take_loader(dataloader)
        return data.made_whole(dataloader)

    def on_validation_start(self) -> None:
        if self._fit:
            self._fit.compare_validation_data()

    def on_train_start(self) -> None:
        if self._fit:
            self._fit.start()

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        return batch if batch is internals.PLACEHOLDER else super().batch_to_device(batch, device, dataloader_idx)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """`training_step` would be too late: Lightning calls it inside `optimizer.step`, and then `zero_grad`."""
        self._require_fit().step.begin_batch(super().training_step)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._require_fit().step.take_output()

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """The gradient is complete by now, so this calls only the hooks, once in a step."""
        step = self._require_fit().step
        if not step.is_last_batch:
            return closure_loss
        closure_loss = self.precision_plugin.pre_backward(closure_loss, self.lightning_module)
        step.attach_gradients()
        return self.precision_plugin.post_backward(closure_loss, self.lightning_module)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return cast(EvaluationLoop, self._evaluation).step(*args, **kwargs)

    test_step = validation_step

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        caller = next(each for each in callers(_DEEPEST) if not packages.is_lightnings(each.module))
        self._connection.review_collective("all_gather", caller)
        return tensor.unsqueeze(0) if self.world_size > 1 else tensor

    def reduce(self, tensor: T, *args: Any, **kwargs: Any) -> T:
        if not packages.is_lightnings((caller := next(callers(1))).module):
            self._connection.review_collective("strategy.reduce", caller)
        return tensor

    def broadcast(self, obj: T, src: int = 0) -> T:
        """After a fit the workers have the same state, unless only the lead has put a value in."""
        connection, caller = self._connection, next(callers(1))
        is_alike = (
            connection.worker.loops_completed and not connection.loop and (obj is not None or self.is_global_zero)
        )
        is_shared = connection.loop and connection.loop.can_share
        if connection.worker.is_launched and not (is_shared or is_alike or packages.is_lightnings(caller.module)):
            refuse_collective(collectives.unshared_broadcast("strategy.broadcast", caller))
        return connection.run_on_lead(lambda: obj, "strategy.broadcast")

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = self._connection.exchange(bool(decision), "strategy.reduce_boolean_decision")
        return builtins.all(votes) if all else any(votes)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Every member makes a checkpoint. What is sharded is put into it only by the one that saves it."""
        with bypassing_guards() if self._is_sharded else nullcontext():
            return cast(dict[str, Any], super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: Any) -> dict[str, Tensor]:
        with bypassing_guards() if self._is_sharded else nullcontext():
            return cast(dict[str, Tensor], super().optimizer_state(optimizer))

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        stock = super().save_checkpoint

        def save() -> None:
            stock(self._made_whole(checkpoint) if self._is_sharded else checkpoint, filepath, storage_options)

        if self._fit:
            self._fit.checkpoints.save(save, filepath)
        else:
            save()

    def remove_checkpoint(self, filepath: Any) -> None:
        self._connection.run_on_lead(partial(super().remove_checkpoint, filepath), "strategy.remove_checkpoint")

    def on_exception(self, exception: BaseException) -> None:
        if isinstance(exception, ReknitError):
            exception.reword(refusals.FRAMEWORK.wording)

    def teardown(self) -> None:
        self._undo.close()
        fit = self._fit
        self._fit = self._evaluation = None
        if fit:
            fit.close()
        # Lightning would move all state to the CPU, and every worker would have to read the others' shards for that.
        if fit and self._connection.shard:
            self.precision_plugin.teardown()
            self.checkpoint_io.teardown()
        else:
            super().teardown()

    @property
    def _shards_model(self) -> bool:
        return self._connection.shard == "model" and self._fit is not None

    @property
    def _is_sharded(self) -> bool:
        return bool(self._connection.shard) and self._connection.worker.is_in_loop

    def _made_whole(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        whole = checkpoint | {
            "state_dict": apply_to_collection(checkpoint.get("state_dict", {}), Tensor, Tensor.detach)
        }
        if "optimizer_states" in checkpoint:
            whole["optimizer_states"] = [optimizer.state_dict() for optimizer in self.optimizers]
        return whole

    def _prepare_data(self, prepare: Callable[[], None], is_per_node: bool) -> None:
        run_dir = Path(self._connection.worker.client.welcome.run_dir)
        with one_goes_first(None if is_per_node else run_dir) as is_first:
            if is_first:
                with replaced(self, "local_rank", 0):
                    prepare()

    def _set_rank(self, is_lead: bool) -> None:
        WORLD.follow(is_lead)
        self.global_rank = rank_zero_only.rank = WORLD.rank
        self.local_rank = WORLD.local_rank

    def _require_fit(self) -> Fit:
        if self._fit is None:
            raise RuntimeError("reknit has a bug: Lightning trains outside a fit")
        return self._fit


@functools.cache
def _with_base(own: type, base: type) -> Any:
    return type(own.__name__, (own, base), {"__module__": own.__module__})


def register() -> None:
    """Lightning counts the devices only of a `ParallelStrategy`."""
    for strategies in packages.each("strategies"):
        strategies.SingleDeviceStrategy.register(ReknitStrategy)
        strategies.ParallelStrategy.register(ReknitStrategy)
        strategies.StrategyRegistry.register(
            "reknit", ReknitStrategy, "Heals through the loss of workers", override=True
        )


def prepare_worker() -> None:
    if WORLD.enter():
        rank_zero_only.rank = WORLD.rank
