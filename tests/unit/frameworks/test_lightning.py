"""`ReknitStrategy` in a world of one, against stock Lightning accumulating the same batches."""

import contextlib
import csv
import gc
import inspect
import json
import os
import shutil
import weakref
from pathlib import Path

import datasets
import lightning as L
import pytest
import torch
import torchmetrics
from datasets.distributed import split_dataset_by_node
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from support.scripts.lit import Classifier, dataset, trainer_in
from torch.utils.data import DataLoader, DistributedSampler

import reknit
from reknit.frameworks import connection
from reknit.lightning import ReknitStrategy, internals

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


def healed(folder="healed", options=(), **settings):
    return trainer_in(folder, strategy=ReknitStrategy(**{"reference_world_size": 3} | dict(options)), **settings)


def stock(**settings):
    return trainer_in("stock", **{"accumulate_grad_batches": 6} | settings)


def fitted(trainer, module=None, *args, **kwargs):
    trainer.fit(Classifier() if module is None else module, *args, **kwargs)
    return trainer


def assert_close(ours, theirs, tolerance=1e-6):
    weights = (each.lightning_module.state_dict() for each in (ours, theirs))
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)
    assert (ours.global_step, ours.current_epoch) == (theirs.global_step, theirs.current_epoch)


def logged(trainer, *, without=()):
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        return [
            {key: float(each) for key, each in row.items() if each and key not in without}
            for row in csv.DictReader(file)
        ]


def relaunch():
    connection._shared.clear()


class Interrupt(L.Callback):
    def __init__(self, step=None):
        self.at = lambda: step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.at():
            raise ZeroDivisionError


def test_weights_logs_and_the_best_checkpoint_are_stock_lightnings(capsys):
    ours, theirs = fitted(healed()), fitted(stock())
    assert "reknit" not in capsys.readouterr().err
    assert_close(ours, theirs)
    # Lightning logs only a step's last batch, which here is that of three ranks, and the learning rate for each.
    rows = (logged(each, without=("loss_step", "accuracy_step")) for each in (ours, theirs))
    for own, other in zip(*([row for row in each if "epoch" in row] for each in rows), strict=True):
        assert own == pytest.approx(other, abs=1e-5)
    assert ours.lightning_module.epoch_means == pytest.approx(theirs.lightning_module.epoch_means, abs=1e-6)
    assert Path(ours.checkpoint_callback.best_model_path).name == Path(theirs.checkpoint_callback.best_model_path).name


@pytest.mark.parametrize(
    "settings",
    [
        {"accumulate_grad_batches": 5},
        {"limit_train_batches": 7, "val_check_interval": 4},
        {"limit_train_batches": 0.5, "val_check_interval": 0.5},
        {"max_epochs": -1, "max_steps": 15},
        {"fast_dev_run": 4},
        {"overfit_batches": 4},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_with_one_workers_batch_sizes_the_settings_mean_what_they_did(settings):
    assert_close(
        fitted(healed(options={"reference_world_size": 1}, **settings)), fitted(trainer_in("stock", **settings))
    )


def test_mixed_precision_with_a_scaler():
    def plugins():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64, growth_interval=3))]

    ours, theirs = fitted(healed(plugins=plugins())), fitted(stock(plugins=plugins()))
    assert ours.precision_plugin.scaler.get_scale() == theirs.precision_plugin.scaler.get_scale() == 1024
    assert_close(ours, theirs, 2e-3)


def test_hooks_see_a_batch_and_a_whole_gradient_and_a_step_may_return_none():
    class Skipping(Classifier):
        def training_step(self, batch):
            loss = super().training_step(batch, 0)
            return {"loss": loss, "inputs": batch[0]} if batch[0].sum() > -2 else None

        def on_before_optimizer_step(self, optimizer):
            self.epoch_means.append(self.layers[0].weight.grad.norm().item())

    class Check(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            assert batch[0].equal(dataset(48, 0)[6 * batch_idx : 6 * batch_idx + 2][0])
            assert "inputs" not in outputs or outputs["inputs"].equal(batch[0])
            self.checked = getattr(self, "checked", 0) + ("inputs" in outputs)

    ours, theirs = fitted(healed(callbacks=[check := Check()]), Skipping()), fitted(stock(), Skipping())
    assert_close(ours, theirs)
    assert ours.lightning_module.epoch_means == pytest.approx(theirs.lightning_module.epoch_means, abs=1e-5)
    assert check.checked


def test_what_a_hook_is_given_does_not_depend_on_its_code():
    class Peeks(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen.append(locals()["batch"][0].sum().item())

    seen = []
    fitted(healed(options={"reference_world_size": 1}, callbacks=[Peeks()]))
    ours = seen.copy()
    seen.clear()
    fitted(trainer_in("stock", callbacks=[Peeks()]))
    assert ours and ours == seen


def test_an_output_that_cannot_travel_is_named_only_when_a_hook_uses_it():
    class Returns(Classifier):
        def training_step(self, batch, index):
            return {"loss": super().training_step(batch, index), "size": 3, "odd": range(3)}

        def on_train_batch_end(self, outputs, batch, index):
            assert outputs["size"] == 3
            if self.global_step == 2:
                outputs["odd"].count(1)

    trainer = healed()
    with pytest.raises(reknit.UsageError, match=r"outputs\['odd'\], which cannot be sent"):
        trainer.fit(Returns())
    assert trainer.global_step == 2


def test_a_deleted_trainer_frees_its_model():
    trainer = fitted(healed(max_epochs=1))
    weight = weakref.ref(next(trainer.lightning_module.parameters()))
    del trainer
    gc.collect()
    assert weight() is None


def test_metrics_of_every_kind_of_state_cover_the_epoch():
    class Measuring(Classifier):
        def __init__(self):
            super().__init__()
            kinds = (torchmetrics.PearsonCorrCoef, torchmetrics.R2Score, torchmetrics.SpearmanCorrCoef)
            self.pairs, self.most = torchmetrics.MetricCollection([kind() for kind in kinds]), torchmetrics.MaxMetric()

        def training_step(self, batch, batch_idx):
            self.pairs.update(batch[0][:, 0], batch[0][:, :2].sum(1))
            self.most(batch[0].max())
            self.log_dict({**self.pairs, "most": self.most}, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

    ours, theirs = (fitted(make(max_epochs=2), Measuring()).callback_metrics for make in (healed, stock))
    for name in ("PearsonCorrCoef", "R2Score", "SpearmanCorrCoef", "most"):
        assert float(ours[name]) == pytest.approx(float(theirs[name]), abs=1e-4)


@pytest.mark.parametrize("key", [0, "only"])
def test_a_loader_in_a_list_or_a_dict_gives_its_batches_in_one(key):
    class Nested(Classifier):
        def train_dataloader(self):
            return {key: super().train_dataloader()} if key else [super().train_dataloader()]

        def on_train_batch_start(self, batch, batch_idx):
            assert len(batch) == 1 and batch[key][0].shape == (2, 6)

        def training_step(self, batch, batch_idx):
            return super().training_step(batch[key], batch_idx)

    assert_close(*(fitted(make(max_epochs=1), Nested(samples=12)) for make in (healed, stock)))


def test_hooks_can_read_the_training_loader_and_know_the_last_batch():
    class Reading(Classifier):
        def on_train_epoch_start(self):
            loader, self.lasts = self.trainer.train_dataloader, []
            assert (len(loader), len(loader.sampler), next(iter(loader))[0].shape) == (4, 24, (2, 6))
            assert sum(1 for _ in loader) == 12

        def training_step(self, batch, batch_idx):
            self.lasts.append(self.trainer.is_last_batch)
            return super().training_step(batch, batch_idx)

    assert fitted(healed(max_epochs=2), Reading(samples=24)).lightning_module.lasts == [False] * 9 + [True] * 3


def test_a_parameter_outside_the_module_is_refused_with_a_remedy_that_works():
    class Outside(Classifier):
        def configure_optimizers(self):
            return torch.optim.SGD([*self.parameters(), torch.nn.Parameter(torch.ones(()))], 0.1)

    with pytest.raises(reknit.UsageError, match=r"Make it a part of the model$"):
        fitted(healed(), Outside())


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_model_trains_as_it_does_under_stock_lightning(whole):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Plain(Classifier):
        def training_step(self, batch, batch_idx):
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

        def on_train_epoch_end(self):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.3)

    def run(**settings):
        torch.compiler.reset()
        module = (Plain if whole else Classifier)(samples=24)
        if whole:  # Stock Lightning cannot compile `self.log`.
            module, settings["limit_val_batches"] = torch.compile(module, backend=backend), 0
        else:
            module.layers = torch.compile(module.layers, backend=backend)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        settings["use_distributed_sampler"] = False
        return fitted(L.Trainer(max_epochs=2, **quiet, **settings), module), len(graphs)

    ours, compiled = run(strategy=ReknitStrategy(reference_world_size=3))
    theirs, total = run(accumulate_grad_batches=3)
    assert 0 < compiled <= total - compiled
    assert_close(ours, theirs)


def test_a_second_fit_and_test_and_predict_work():
    ours, theirs = fitted(healed(max_epochs=1)), fitted(stock(max_epochs=1))
    for trainer in (ours, theirs):
        trainer.fit_loop.max_epochs = 2
        trainer.fit(trainer.lightning_module)
    assert_close(ours, theirs)
    assert ours.test(ckpt_path="best")[0] == pytest.approx(theirs.test(ckpt_path="best")[0], abs=1e-6)
    torch.testing.assert_close(ours.predict(ours.lightning_module), theirs.predict(theirs.lightning_module))


@pytest.mark.parametrize("saved", ["epoch=0-step=4", "epoch=1-step=6"])
def test_each_resumes_from_the_others_checkpoint(saved):
    class Steady(Classifier):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.3, momentum=0.5)

        def on_train_epoch_end(self):
            pass

    def saving(folder):
        return [callbacks.ModelCheckpoint(folder, every_n_train_steps=2, save_top_k=-1)]

    fitted(healed(callbacks=saving("ours")), Steady())
    expected = fitted(stock(callbacks=saving("theirs")), Steady())
    relaunch()
    assert_close(fitted(healed(), Steady(), ckpt_path=f"theirs/{saved}.ckpt"), expected)
    best = Path("healed/csv/version_0/checkpoints").glob("epoch=*.ckpt")
    assert_close(fitted(stock(), Steady(), ckpt_path=next(best)), expected)


@pytest.mark.parametrize("step", [4, 7])
def test_the_jobs_own_state_resumes_into_one_continuous_log(step):
    options = {"checkpoint_dir": "run", "checkpoint_every": 2, "exact": True}
    expected = fitted(healed("other", {"exact": True}, callbacks=[Interrupt()]), Classifier(0.1, shuffle=True))
    with pytest.raises(ZeroDivisionError):
        fitted(healed(options=options, callbacks=[Interrupt(step)]), Classifier(0.1, shuffle=True))
    relaunch()
    trainer = trainer_in("healed", [Interrupt()], strategy=ReknitStrategy(**options))
    assert_close(fitted(trainer, Classifier(0.1, shuffle=True)), expected, 0)
    assert logged(trainer) == logged(expected)
    assert [each.name for each in Path("healed/csv").iterdir()] == ["version_0"]


@pytest.mark.parametrize("limit", [{"max_epochs": 1}, {"max_steps": 6}])
def test_a_finished_job_trains_no_more_until_it_is_given_more(limit):
    class Steady(Classifier):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.3, momentum=0.5)

        def on_train_epoch_start(self):
            self.layers[0].bias.data += self.current_epoch

    def launch(folder, allow=(), **settings):
        relaunch()
        return fitted(healed(folder, {"checkpoint_dir": f"{folder}/run", "allow": allow}, **settings), Steady())

    rows = logged(first := launch("healed", **limit))
    assert_close(again := launch("healed", **limit), first, 0)
    assert logged(again) == rows
    with pytest.raises(reknit.UsageError, match=r"another recipe: max_"):
        launch("healed")
    assert_close(launch("healed", {"changes"}), launch("other"), 0)


@pytest.mark.parametrize(("limit", "steps"), [(1.0, 6), (4, 4)])
def test_a_stream_gives_every_sample_once_before_any_twice(limit, steps):
    rows = datasets.Dataset.from_dict({"x": dataset(29, 0).tensors[0].tolist(), "id": range(29)})

    class Streaming(Classifier):
        def training_step(self, batch, batch_idx):
            self.seen += batch["id"].tolist()
            return super().training_step((batch["x"], batch["id"] % 2), batch_idx)

    module, loader = Streaming(), DataLoader(rows.to_iterable_dataset(6).with_format("torch"), 2)
    module.seen = []
    trainer = fitted(
        healed(max_epochs=2, limit_train_batches=limit, max_steps=6), module, loader, module.val_dataloader()
    )
    assert (trainer.global_step, len(module.epoch_means)) == (steps, 2) and "val_loss" in trainer.callback_metrics
    assert sorted(module.seen[:29]) == list(range(29)) if limit == 1 else len(set(module.seen[:24])) == 24


def test_a_streams_worker_init_fn_is_called_with_the_scripts_dataset():
    def rows():
        return ({"x": [0.0] * 6, "id": int(os.environ["SET_UP_BY"])} for _ in range(8))

    def set_up(number):
        assert isinstance(torch.utils.data.get_worker_info().dataset, datasets.IterableDataset)
        os.environ["SET_UP_BY"] = str(7 + number)

    class Streaming(Classifier):
        def training_step(self, batch, batch_idx):
            self.seen += batch["id"].tolist()
            return super().training_step((batch["x"], batch["id"] % 2), batch_idx)

    module, stream = Streaming(), datasets.IterableDataset.from_generator(rows).with_format("torch")
    module.seen, loader = [], DataLoader(stream, 2, num_workers=1, worker_init_fn=set_up)
    fitted(healed(max_epochs=1), module, loader, module.val_dataloader())
    assert module.seen == [7] * 8


class Rows(L.LightningModule):
    def __init__(self, seen, size):
        super().__init__()
        self.line, self.note, self.size = torch.nn.Linear(1, 1), seen.extend, size

    def train_dataloader(self):
        return DataLoader(torch.arange(96), self.size)

    def training_step(self, batch):
        self.note(batch.tolist())
        return self.line(batch[:, None] / 99).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


@pytest.mark.parametrize(("size", "accumulation"), [(2, 1), (7, 1), (8, 1), (3, 4)])
def test_with_another_batch_every_row_comes_once_and_the_schedule_ends_with_the_last(size, accumulation):
    def launch(size, accumulation, stop=None, allow=None):
        relaunch()
        strategy = ReknitStrategy(reference_world_size=2, checkpoint_dir="run", checkpoint_every=1, allow=allow)
        settings = {"accumulate_grad_batches": accumulation, "logger": False, "enable_checkpointing": False}
        trainer = L.Trainer(strategy=strategy, max_epochs=2, callbacks=[Interrupt(stop)], **settings)
        with pytest.raises(ZeroDivisionError) if stop else contextlib.nullcontext():
            trainer.fit(Rows(seen, size))
        return trainer

    seen = []
    launch(4, 1, 5)
    launch(size, accumulation, 8, "changes")
    cycle = launch(size, accumulation).lr_scheduler_configs[0].scheduler
    assert sorted(seen[:96]) == sorted(seen[96:]) == list(range(96)) != seen[:96]
    assert cycle.last_epoch == cycle.total_steps


def test_a_job_with_state_needs_neither_its_first_file_nor_the_disk_of_its_best_model():
    def launch(folder, stop=None, **options):
        relaunch()
        trainer = healed(folder, {"exact": True} | options, callbacks=[Interrupt(stop)], max_epochs=4)
        trainer.checkpoint_callback.mode = "max"  # The first is then the best.
        return fitted(trainer, ckpt_path="first.ckpt")

    fitted(stock(max_epochs=1)).save_checkpoint("first.ckpt")
    expected = launch("whole")
    with pytest.raises(ZeroDivisionError):
        launch("lost", 13, checkpoint_dir="run")
    shutil.rmtree("lost")
    Path("first.ckpt").unlink()
    resumed = launch("lost", checkpoint_dir="run")
    assert_close(resumed, expected, 0)
    best = (torch.load(each.checkpoint_callback.best_model_path) for each in (resumed, expected))
    torch.testing.assert_close(next(best)["state_dict"], next(best)["state_dict"], rtol=0, atol=0)


def gathers_in_a_batch(self, batch, batch_idx):
    return self.all_gather(self(batch[0])).sum()


def gathers_a_counter(self):
    return self.all_gather(self.calls)


def divides_by_the_world(self):
    return self.trainer.strategy.reduce(torch.ones(()), reduce_op="sum") / self.trainer.world_size


@pytest.mark.parametrize(
    ("hooks", "words"),
    [
        ({"training_step": gathers_in_a_batch}, "gathers_in_a_batch .* calls all_gather within a batch"),
        ({"validation_step": gathers_in_a_batch}, "calls all_gather within a batch"),
        ({"on_train_epoch_end": gathers_a_counter}, "`calls`, which only this worker's batches have changed"),
        ({"on_train_epoch_end": divides_by_the_world}, "calls strategy.reduce and computes with the world size"),
    ],
)
def test_a_collective_that_would_be_untrue_is_refused_by_name(hooks, words):
    class Counting(Classifier):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    kind = type("Program", (Counting,), hooks)
    settings = {"max_epochs": 1, "logger": False, "enable_checkpointing": False}
    with pytest.raises(reknit.UsageError, match=f"{words}.*--allow local-collectives"):
        L.Trainer(strategy=ReknitStrategy(reference_world_size=2), **settings).fit(kind())


@pytest.mark.parametrize(("split", "limit", "mean"), [("sampler", 1.0, 15.5), ("stream", 1.0, 15.5), (None, 2, 7.5)])
def test_validation_covers_what_all_ranks_would(split, limit, mean):
    class Validating(Rows):
        def val_dataloader(self):
            rows, ranks = [{"row": float(at)} for at in range(32)], (self.trainer.global_rank, self.trainer.world_size)
            if split == "stream":
                rows = split_dataset_by_node(datasets.Dataset.from_list(rows).to_iterable_dataset(2), *ranks)
            return DataLoader(rows, 4, sampler=DistributedSampler(rows, *ranks[::-1]) if split == "sampler" else None)

        def on_validation_start(self):
            self.rows = []

        def validation_step(self, batch):
            self.rows.append(batch["row"])

        def on_validation_epoch_end(self):
            rows = torch.cat(self.rows)
            self.log("mean", (self.all_gather(rows) if self.trainer.world_size > 1 else rows).mean())

    settings = {"max_epochs": 1, "limit_val_batches": limit, "logger": False, "enable_checkpointing": False}
    trainer = fitted(L.Trainer(strategy=ReknitStrategy(reference_world_size=2), **settings), Validating([], 8))
    assert (trainer.callback_metrics["mean"], trainer.limit_val_batches) == (mean, limit)


def test_a_stream_that_splits_itself_is_refused_on_one_worker_too():
    class Split(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rank, self.world_size = 0, 3

        def __iter__(self):
            return iter(list(dataset(48, 0))[self.rank :: self.world_size])

    with pytest.raises(reknit.UsageError, match=r"the Split has a rank and world_size=3.*no split by rank"):
        healed().fit(Classifier(), DataLoader(Split(), 2))


class Unscheduled(Classifier):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


def test_lightnings_command_line_takes_the_options_and_keeps_one_log_folder(monkeypatch):
    def launch(epochs):
        relaunch()
        options = {"checkpoint_dir": "run", "allow": "changes", "checkpoint_every": 2, "reference_world_size": 2}
        strategy = json.dumps({"class_path": "reknit.lightning.ReknitStrategy", "init_args": options})
        words = ["fit", f"--trainer.strategy={strategy}", f"--trainer.max_epochs={epochs}"]
        return LightningCLI(Unscheduled, seed_everything_default=0, args=words).trainer

    monkeypatch.setattr("sys.argv", ["train.py"])
    assert [launch(epochs).global_step for epochs in (1, 2)] == [12, 24]
    (folder,) = Path("lightning_logs").iterdir()
    assert "max_epochs: 2" in (folder / "config.yaml").read_text()


def test_the_strategy_spells_out_every_argument_of_init():
    own, of_init = (set(inspect.signature(each).parameters) for each in (ReknitStrategy, reknit.init))
    assert own == {"reference_world_size", "shard", "rebatch", "lengths", *of_init}


class Manual(Classifier):
    automatic_optimization = False


class OwnBackward(Classifier):
    def backward(self, loss):
        loss.backward()


class WithLBFGS(Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class WithoutOptimizer(Classifier):
    def configure_optimizers(self):
        return None


class WithIterator(Classifier):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0], 0)


class TwoLoaders(Classifier):
    def train_dataloader(self):
        return [DataLoader(dataset(4, 0)), DataLoader(dataset(4, 1))]


@pytest.mark.parametrize(
    ("module", "settings", "words"),
    [
        (Manual, {"accumulate_grad_batches": 1, "gradient_clip_val": None}, "manual optimization"),
        (OwnBackward, {}, "overridden backward"),
        (WithLBFGS, {}, "LBFGS"),
        (WithoutOptimizer, {}, "configure_optimizers that returns None"),
        (WithIterator, {}, "dataloader_iter"),
        (TwoLoaders, {}, "several training loaders"),
        (Classifier, {"reload_dataloaders_every_n_epochs": 1}, "reload_dataloaders"),
        (Classifier, {"callbacks": [callbacks.GradientAccumulationScheduler({0: 2})]}, "GradientAccumulationScheduler"),
        (Classifier, {"callbacks": [callbacks.StochasticWeightAveraging(0.1)]}, "StochasticWeightAveraging"),
        (Classifier, {"sync_batchnorm": True}, "sync_batchnorm"),
    ],
)
def test_what_cannot_heal_is_refused_by_name(module, settings, words):
    trainer = healed(**settings)
    with pytest.raises(reknit.UsageError, match=f"{words}.*reknit run --max-restarts"):
        trainer.fit(module())
    assert trainer.global_step == 0


def test_the_tuner_is_refused():
    with pytest.raises(reknit.UsageError, match="the Tuner"):
        Tuner(healed()).lr_find(Classifier())


@pytest.mark.skipif(L.__version__ < "2.6", reason="older releases take no time there")
def test_validation_by_the_clock_is_refused():
    with pytest.raises(reknit.UsageError, match="val_check_interval that is a time"):
        fitted(healed(val_check_interval="00:00:01:00"))


def test_an_untested_version_gets_a_warning(monkeypatch, capsys):
    monkeypatch.setattr(internals, "TESTED", ("3.0", "3.1"))
    healed()
    assert f"lightning 3.0 to 3.1, and this is {L.__version__}" in capsys.readouterr().err


def test_the_private_names_that_are_only_written_are_still_there():
    trainer = fitted(stock(max_epochs=1))
    loop = trainer.fit_loop
    for owner, names in [
        (loop, "_combined_loader _restarting"),
        (loop.epoch_loop, "_batches_that_stepped"),
        (trainer._logger_connector, "_first_loop_iter"),
        (trainer.lightning_module, "_metric_attributes _current_fx_name"),
        (trainer.logger, "_version _experiment"),
        (trainer.checkpoint_callback, "_last_time_checked"),
        (loop.epoch_loop._results["training_step.loss"], "value cumulated_batch_size _forward_cache"),
    ]:
        assert set(names.split()) <= set(vars(owner))
