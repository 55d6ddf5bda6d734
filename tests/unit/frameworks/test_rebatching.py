"""`rebatch` under both adapters, in a world of one."""

import datasets
import lightning as L
import pytest
import torch
import torch.nn.functional as F
import transformers
from support.scripts import lit
from support.scripts.hf_trainers import build, history
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import reknit
from reknit.frameworks import connection
from reknit.lightning import ReknitStrategy
from reknit.transformers import heal, rebatching

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")
QUIET = {"eval_strategy": "no", "save_strategy": "no", "load_best_model_at_end": False, "logging_steps": 1}


def trained(kind, options=None, **arguments):
    """Returns the trainer, and the shape of each micro-batch."""
    connection._shared.clear()
    trainer, shapes = build(kind, "out", samples=53, **QUIET | arguments), []
    embedding = getattr(trainer.model, "encoder", trainer.model).get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    (trainer if options is None else heal(trainer, **options)).train()
    return trainer, shapes


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=5e-6)
    for own, other in zip(history(ours), history(theirs), strict=True):
        names = own.keys() & {"loss", "step", "epoch", "learning_rate", "num_tokens"}
        assert [own[name] for name in names] == pytest.approx([other[name] for name in names], rel=1e-4)


@pytest.mark.parametrize("kind", ["trainer", "sft"])
def test_the_trainer_finds_the_lengths_and_has_the_plain_gradient(kind):
    plain, before = trained(kind, {"reference_world_size": 3}, per_device_train_batch_size=4)
    ours, after = trained(kind, {"reference_world_size": 3, "rebatch": True}, per_device_train_batch_size=4)
    assert_alike(ours, plain)
    assert sum(each.numel() for each in after) < 0.9 * sum(each.numel() for each in before)


@pytest.mark.parametrize("kind", ["seq2seq", "dpo"])
def test_a_loss_that_is_a_mean_does_not_depend_on_the_cut(kind):
    options = {"reference_world_size": 3}
    cuts = [[1 + at % 9 for at in range(53)], [1 + at % 2 * 20 for at in range(53)]]
    (first, before), (second, after) = (trained(kind, options | {"lengths": lengths}) for lengths in cuts)
    assert before != after
    assert_alike(first, second)


def test_a_causal_models_weight_leaves_out_the_first_label():
    batch = {"labels": torch.tensor([[4, 5, -100], [-100, 6, 7]])}
    assert [rebatching.count_labels(batch, is_shifted=each) for each in (False, True)] == [4, 3]


@pytest.mark.skipif(not hasattr(transformers.trainer, "BatchRebalanceSampler"), reason="it came in a later release")
@pytest.mark.parametrize("drops", [False, True])
def test_batch_rebalance_has_the_stock_steps(drops):
    arguments = {"train_sampling_strategy": "batch_rebalance", "dataloader_drop_last": drops}
    arguments |= {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 2}
    assert_alike(trained("trainer", {"reference_world_size": 1}, **arguments)[0], trained("trainer", **arguments)[0])


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"labels": [[1], [2, 3]], "weight": [0.5, 2.0]}, [1, 2]),
        ({"length": [7, 9], "pixel_values": [[[0.0]], [[0.0]]]}, [7, 9]),
        ({"length": [70, 9]}, [1, 2]),
        ({"length": ["long", "short"], "pixel_values": [[[0.0]], [[0.0]]]}, None),
        ({"pixel_values": [[[0.0]], [[0.0]]]}, None),
        ({"labels": [[1, 1, 1], [2]]}, None),
    ],
)
def test_the_inputs_length_is_taken_only_where_it_stands_for_the_whole_sample(columns, expected):
    table = datasets.Dataset.from_dict({"input_ids": [[1], [2, 3]], **columns})
    trainer = build("trainer", "out", given={"train_dataset": table})
    lengths = rebatching.lengths_of(trainer, table, None)
    assert (None if lengths is None else list(lengths)) == expected


def fitted(module=None, callbacks=(), **options):
    connection._shared.clear()
    trainer = lit.trainer_in("out", callbacks, strategy=ReknitStrategy(reference_world_size=3, **options))
    trainer.fit(module or lit.Classifier(samples=54))
    return trainer


def test_lightning_has_the_plain_gradient_and_the_plain_means():
    plain, ours = fitted(), fitted(lengths=[1 + at % 7 * 3 for at in range(54)])
    torch.testing.assert_close(*(each.lightning_module.state_dict() for each in (ours, plain)), rtol=0, atol=2e-6)
    for name in ("loss_epoch", "largest", "accuracy_epoch", "auc", "val_loss"):
        assert float(ours.callback_metrics[name]) == pytest.approx(float(plain.callback_metrics[name]), abs=1e-5)


class Tokens(lit.Classifier):
    LENGTHS = tuple(1 + at * 7 % 11 for at in range(48))

    def train_dataloader(self):
        rows = [lit.dataset(length, at).tensors for at, length in enumerate(self.LENGTHS)]
        return DataLoader(
            rows, 2, collate_fn=lambda own: [pad_sequence(each, True, -1) for each in zip(*own, strict=True)]
        )

    def training_step(self, batch):
        loss = F.cross_entropy(self(batch[0]).transpose(1, 2), batch[1], ignore_index=-1)
        return {"loss": loss, "weight": (batch[1] >= 0).sum(), "targets": batch[1]}

    def on_train_epoch_end(self):
        pass


def test_under_lightning_a_mean_over_tokens_is_given_its_weight():
    by_length, by_count = fitted(Tokens(), lengths=Tokens.LENGTHS), fitted(Tokens(), rebatch=True)
    weights = (each.lightning_module.state_dict() for each in (by_length, by_count))
    torch.testing.assert_close(*weights, rtol=0, atol=2e-6)


def test_a_hook_is_not_given_outputs_that_belong_to_another_batch():
    class Reads(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            outputs["targets"].sum()

    with pytest.raises(reknit.UsageError, match=r"outputs\['targets'\], which under rebatch does not belong"):
        fitted(Tokens(), [Reads()], rebatch=True)
