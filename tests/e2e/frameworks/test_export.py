import pytest
import torch

import reknit
from reknit.cli import main

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_an_export_with_tied_weights_loads_in_transformers(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    from transformers import AutoConfig, AutoModelForCausalLM

    job = reknit.init(checkpoint_dir=tmp_path / "checkpoints")
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, tie_word_embeddings=True, **sizes))
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(32, (8, 6))
    job.track(model=model, optimizer=optimizer)
    for step in job.steps(tokens, global_batch_size=4, micro_batch_size=4, max_steps=2):
        for x in step:
            step.backward(model(x, labels=x).loss)
        optimizer.step()

    model.config.save_pretrained(tmp_path / "out")
    assert main(["checkpoint", "export", str(tmp_path), str(tmp_path / "out/model.safetensors")]) == 0
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
