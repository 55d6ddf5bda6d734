"""reknit's own loop with Hugging Face's models and datasets."""

import os
import re
import signal
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from support.launching import until

import reknit

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]

EXAMPLE = Path(__file__).parents[3] / "examples/finetune_gpt2.py"


def losses(job):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+) over", job.stdout)}


def test_the_fine_tune_learns_the_same_through_a_kill(launch):
    (launch.folder / "lines").write_text("\n".join([line for line in topics["assert"].splitlines() if line][:8]))
    calm = launch("--nproc-per-node 1", EXAMPLE, "lines", "--steps", "8").succeed()
    stormy = launch("--nproc-per-node 2 --run-dir run", EXAMPLE, "lines", "--steps", "8", "--output", "stormy")
    until(lambda: losses(stormy) or stormy.process.poll() is not None)
    os.kill(stormy.events("worker_started")[-1]["pid"], signal.SIGKILL)

    assert "was killed by SIGKILL in step" in stormy.succeed().stderr
    assert losses(stormy) == pytest.approx(losses(calm), abs=2e-3)
    assert losses(calm)[8] < losses(calm)[1] - 0.5
    assert (launch.folder / "stormy/model.safetensors").exists()


def test_a_hugging_face_dataset_is_map_style():
    from datasets import Dataset

    dataset = Dataset.from_dict({"index": range(10), "text": list("abcdefghij")}).with_format("torch")
    steps = reknit.init().steps(dataset, global_batch_size=4, micro_batch_size=2, epochs=1, num_workers=1)
    seen = [
        pair for step in steps for batch in step for pair in zip(batch["index"].tolist(), batch["text"], strict=True)
    ]
    assert sorted(seen) == list(enumerate("abcdefghij"))
