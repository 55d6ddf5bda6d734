"""The manual's pieces of Python run inside a script that fits their page, and its signatures are the real ones."""

import inspect
import pkgutil
import re
import sys
import textwrap
from datetime import timedelta

import pytest
from support.manual import PAGES, fragments
from support.servers import S3

BEFORE = """
import json, random, types
import torch, torch.nn.functional as F
import reknit
torch.manual_seed(0)
dataset = torch.utils.data.TensorDataset(torch.randn(128, 16), torch.randint(2, (128,)))
model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 2))
optimizer = torch.optim.AdamW(model.parameters())
def train(steps=2):
    for step in job.steps(dataset, global_batch_size=64, micro_batch_size=32, max_steps=steps):
        for x, y in step:
            step.backward(F.cross_entropy(model(x.to(model[0].weight.dtype)), y))
        optimizer.step()
        yield step
"""
INIT = "job = reknit.init()\n"
TRACK = "job.track(model=model, optimizer=optimizer)\n"
TRAINS = "assert len(list(train())) == 2\n"

# Each fragment goes where its number stands in braces, as in {0}. The last line of each script checks what it did.
SCRIPTS = [
    ("docs/how-to/get-identical-results.md", "{0}\n" + TRACK + TRAINS),
    (
        "docs/how-to/checkpoint-and-resume.md",
        """
        job = reknit.init(checkpoint_dir="saved")
        args, cosine = types.SimpleNamespace(lr=0.5), lambda step: 0.5
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, cosine)
        job.track(model=model, optimizer=optimizer, scheduler=scheduler)
        {0}
        is_first = not os.path.exists("again")
        rates = [optimizer.param_groups[0]["lr"] for _ in train(1 if is_first else 2)]
        if is_first:
            mark("again")
            os.execv(sys.executable, [sys.executable, *sys.argv])
        assert rates == [0.25]
        """,
    ),
    (
        "docs/how-to/convert-a-ddp-script.md",
        """
        download_if_missing = os.mkdir
        {0}
        assert os.path.isdir("data")
        """,
    ),
    (
        "docs/how-to/convert-a-ddp-script.md",
        """
        job = reknit.init()
        job.track(model=model, optimizer=optimizer)
        for step in job.steps(dataset, global_batch_size=64, micro_batch_size=32, max_steps=1):
            for number_of_tokens, (x, _) in zip((1, 3), step, strict=True):
                loss = model(x).sum() * 0 + number_of_tokens
                {1}
            assert step.loss == 2.5
        """,
    ),
    (
        "docs/how-to/convert-a-ddp-script.md",
        INIT + 'scaler = torch.amp.GradScaler("cpu", 8)\n{2}\nassert scaler.state_dict()["_growth_tracker"] == 6',
    ),
    (
        "docs/how-to/convert-a-ddp-script.md",
        INIT + TRACK + "def inner():\n    for x, y in step:\n        step.backward(F.cross_entropy(model(x), y))\n"
        '{3}\nassert totals["samples"] == 3 * 128',
    ),
    (
        "docs/how-to/evaluate.md",
        INIT
        + TRACK
        + """
{0}
for _ in train(1):
    trained, model = model, lambda x: types.SimpleNamespace(loss=x)
    rows = [dict(inputs=dict(x=float(count)), tokens=count) for count in (1, 3)]
    result = job.evaluate(rows, measure, micro_batch_size=1)
assert result["loss"] == 2.5
""",
    ),
    (
        "docs/how-to/keep-roll-back-and-export.md",
        """
        from functools import partial
        reknit.init = partial(reknit.init, checkpoint_dir="saved")
        model[0].requires_grad_(False)
        load_the_base_model_and_add_an_adapter = lambda: model
        {0}
        list(train())
        assert list(reknit.load_checkpoint("saved")["model"]) == ["1.weight", "1.bias"]
        """,
    ),
    (
        "docs/how-to/log-metrics.md",
        INIT + TRACK + "uploads = []\nupload = uploads.append\nfor _ in train():\n    {0}\nassert len(uploads) == 2",
    ),
    (
        "docs/how-to/save-to-a-bucket.md",
        "{0}\n" + TRACK + TRAINS + 'assert reknit.load_checkpoint("s3://my-bucket/runs/a")["model"]',
    ),
    ("docs/how-to/shard-a-large-model.md", INIT + TRACK + "{0}\n" + TRAINS),
    (
        "docs/how-to/shard-a-large-model.md",
        INIT + "model.__dict__['layers'] = list(model)\n" + TRACK + "{1}\n" + TRAINS,
    ),
    (
        "docs/how-to/stream-data.md",
        """
        job = reknit.init()
        job.track(model=model, optimizer=optimizer)
        paths, orders = [Path("shard")], []
        paths[0].write_text("\\n".join(map(str, range(16))))
        {0}
        for step in job.steps(dataset, global_batch_size=16, micro_batch_size=16, max_steps=2):
            for numbers in step:
                step.backward(model(numbers.float()).sum())
                orders.append(numbers.tolist())
        assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1])
        """,
    ),
    (
        "docs/how-to/take-several-passes.md",
        """
        job = reknit.init()
        images, generator = torch.randn(64, 16), torch.nn.Linear(4, 16)
        optimizer_d, optimizer_g = optimizer, torch.optim.AdamW(generator.parameters())
        job.track(model=model, generator=generator, optimizer_d=optimizer_d, optimizer_g=optimizer_g)
        fake = lambda count: generator(torch.randn(count, 4))
        generator_loss = lambda fakes: F.softplus(-model(fakes)).mean()
        discriminator_loss = lambda real, fakes: generator_loss(real) + F.softplus(model(fakes)).mean()
        {0}
        assert optimizer_g.state[generator.bias]["step"] == 500
        """,
    ),
    ("docs/how-to/use-lightning.md", "{0}\nassert isinstance(trainer.strategy, reknit.lightning.ReknitStrategy)"),
    (
        "docs/how-to/use-the-trainer.md",
        """
        from transformers import TrainerCallback
        class Scores(TrainerCallback):
            {0}
        Scores().on_lead_change(None, None, None, model=model)
        assert os.path.exists("scores.txt")
        """,
    ),
    (
        "README.md",
        """
        import lightning as L, reknit.lightning, reknit.transformers
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
        rows = [dict(input_ids=row, labels=row) for row in torch.randint(8, (8, 4))]
        trainer = Trainer(model, TrainingArguments("out", report_to="none"), train_dataset=rows)
        {0}
        assert trainer.state.global_step == 3
        """,
    ),
    (
        "README.md",
        """
        import lightning as L, reknit.lightning
        {1}
        assert isinstance(trainer.strategy, reknit.lightning.ReknitStrategy)
        """,
    ),
    (
        "docs/reference/checkpoint-format.md",
        """
        job = reknit.init(checkpoint_dir="runs/a/checkpoints")
        job.track(model=model, optimizer=optimizer)
        list(train())
        next(Path("runs/a/checkpoints").glob("*.pt")).rename("runs/a/checkpoints/step-000001200-v7.pt")
        bias, model[1].bias.data = model[1].bias.detach().clone(), torch.zeros(2)
        {0}
        assert model[1].bias.equal(bias)
        """,
    ),
    (
        "docs/reference/datasets.md",
        INIT
        + TRACK
        + "dataset.transform = types.SimpleNamespace(size=0)\nfor step in train(4):\n    {0}\n"
        + "assert dataset.transform.size == 64",
    ),
    (
        "docs/reference/guarantees.md",
        INIT + TRACK + "def inner():\n    step.backward(F.cross_entropy(model(batch[0]), batch[1]))\n{0}\n"
        "    optimizer.step()\n    break\nassert step.number == 1",
    ),
    (
        "docs/reference/python-api.md",
        INIT + "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)\n{0}\n" + TRAINS,
    ),
]


def is_signature(code):
    return "*, " in code or "Scaling(" in code


def pieces_of(page):
    """Lines that the page offers as alternatives count one by one."""
    codes = [code for code in fragments(page) if not is_signature(code)]
    return codes[0].splitlines() if page.endswith("shard-a-large-model.md") else codes


def test_every_fragment_has_a_script():
    used = {(page, int(number)) for page, script in SCRIPTS for number in re.findall(r"{(\d)}", script)}
    assert used == {(page, number) for page in PAGES for number in range(len(pieces_of(page)))}


@pytest.mark.soak
@pytest.mark.parametrize(("page", "script"), SCRIPTS, ids=[page for page, _ in SCRIPTS])
def test_a_fragment_does_what_its_page_says(launch, page, script):
    pieces = [re.sub(r"\.\.\.(?=  # The inner loop)", "inner()", code) for code in pieces_of(page)]
    script = re.sub(r"( *){(\d)}", lambda at: textwrap.indent(pieces[int(at[2])], at[1]), textwrap.dedent(script))
    command = sys.executable, launch.script(BEFORE + script)
    if "s3://" not in script:
        launch.start(*command).succeed()
        return
    with S3(launch.folder) as s3:
        s3.request("PUT", "/my-bucket")
        launch.start(*command, env=s3.environment).succeed()


SIGNATURES = [
    line
    for page in PAGES
    for code in filter(is_signature, fragments(page))
    for line in re.sub(r"\n +", " ", code).splitlines()
]


@pytest.mark.parametrize("line", SIGNATURES, ids=lambda line: line.partition("(")[0])
def test_a_signature_is_the_real_one(line):
    name, parenthesis, rest = line.partition("(")
    shown = {"timedelta": timedelta}
    exec(f"def function{parenthesis}{rest.replace(', ...)', ')')}: ...", shown)
    real = inspect.signature(pkgutil.resolve_name(re.sub(r"^job\.", "reknit:Job.", name))).parameters
    for each in inspect.signature(shown["function"]).parameters.values():
        if name != "job.shard" or each.kind is each.KEYWORD_ONLY:  # Its first argument has two meanings.
            assert (each.kind, each.default) == (real[each.name].kind, real[each.name].default)
