"""`ReknitStrategy`: a single device as far as Lightning knows, which passes the hooks of a fit on to `Fit`."""

import builtins
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import torch
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from reknit.errors import ReknitError
from reknit.frameworks.connection import connect
from reknit.frameworks.preparation import one_goes_first
from reknit.lightning import internals, refusals
from reknit.lightning.fit import Fit
from reknit.training.api import bypassing_guards, keep_unpacked

T = TypeVar("T")


class ReknitStrategy(SingleDeviceStrategy):
    """Makes `trainer.fit` go on through the loss of workers.

    `reference_world_size` is the number of workers for which the script's batch sizes are meant. By default it is the
    number that the job was first launched with. `shard` divides the optimizer's state, or the model too, among the
    workers. `options` are those of `reknit.init`. `seed` defaults to that of `seed_everything`.
    """

    strategy_name = "reknit"

    def __init__(
        self,
        *,
        reference_world_size: int | None = None,
        shard: Literal["optimizer", "model"] | None = None,
        **options: Any,
    ) -> None:
        defaults = {"seed": int(os.environ.get("PL_GLOBAL_SEED", "0"))}
        self._connection = connection = connect(options, defaults, reference_world_size, shard, refusals.FRAMEWORK)
        connection.warn_if_untested(internals.TESTED)
        super().__init__(connection.worker.device)
        self._fit: Fit | None = None
        self._set_rank(connection.worker.is_lead)

    @property
    def is_global_zero(self) -> bool:
        return bool(self.global_rank == 0)

    def setup_environment(self) -> None:
        trainer = self.lightning_module.trainer
        kinds = {CPUAccelerator: "cpu", CUDAAccelerator: "cuda"}
        kind = next((name for each, name in kinds.items() if isinstance(self.accelerator, each)), None)
        refusals.FRAMEWORK.refuse({f"the {type(self.accelerator).__name__}": kind is None})
        self._connection.require_device(torch.device(kind or ""), "the Trainer's accelerator")
        super().setup_environment()
        internals.guard_prepare_data(trainer, self._prepare_data)
        if trainer.state.fn == "fit":
            self._fit = Fit(trainer, self._connection, self._set_rank)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        keep_unpacked(self.lightning_module)  # The sanity check evaluates before the module is tracked.
        if self._fit:
            refusals.check_optimizers(trainer)

    def process_dataloader(self, dataloader: Any) -> Any:
        return self._fit.take_loader(dataloader) if self._fit and self.lightning_module.trainer.training else dataloader

    def on_train_start(self) -> None:
        if self._fit:
            self._fit.start()

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        return batch if batch is internals.PLACEHOLDER else super().batch_to_device(batch, device, dataloader_idx)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """`training_step` would be too late: Lightning calls it inside `optimizer.step`, and then `zero_grad`."""
        self._require_fit().step.compute(super().training_step, batch_idx)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._require_fit().step.take_output()

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """The gradient is complete by now, so this calls only the hooks."""
        closure_loss = self.precision_plugin.pre_backward(closure_loss, self.lightning_module)
        self._require_fit().step.attach_gradients()
        return self.precision_plugin.post_backward(closure_loss, self.lightning_module)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._connection.on_every_member():
            return super().validation_step(*args, **kwargs)

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._connection.run_on_lead(lambda: obj, "strategy.broadcast")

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

        self._connection.run_on_lead(save, "trainer.save_checkpoint", is_a_save=True)

    def remove_checkpoint(self, filepath: Any) -> None:
        self._connection.run_on_lead(partial(super().remove_checkpoint, filepath), "strategy.remove_checkpoint")

    def on_exception(self, exception: BaseException) -> None:
        if isinstance(exception, ReknitError):
            exception.reword(refusals.FRAMEWORK.wording)

    def teardown(self) -> None:
        fit = self._fit
        self._fit = None
        if fit:
            fit.close()
        # Lightning would move all state to the CPU, and every worker would have to read the others' shards for that.
        if fit and self._connection.shard:
            self.precision_plugin.teardown()
            self.checkpoint_io.teardown()
        else:
            super().teardown()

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
                prepare()

    def _set_rank(self, is_lead: bool) -> None:
        self.global_rank = rank_zero_only.rank = int(not is_lead)

    def _require_fit(self) -> Fit:
        if self._fit is None:
            raise RuntimeError("reknit has a bug: Lightning trains outside a fit")
        return self._fit
