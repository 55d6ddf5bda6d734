"""Fine-tunes distilgpt2 on the lines of a text file, with padded batches and a loss that is a mean over tokens.

pip install transformers datasets
reknit run --nproc-per-node 2 examples/finetune_gpt2.py lines.txt
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import reknit

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--output", type=Path, default=Path("finetuned"))
args = parser.parse_args()

job = reknit.init(seed=0)

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
lines = [line + tokenizer.eos_token for line in args.text.read_text(encoding="utf-8").splitlines() if line.strip()]
dataset = Dataset.from_dict(dict(tokenizer(lines, truncation=True, max_length=128)))


def collate(samples: list[dict]) -> dict:
    batch = tokenizer.pad(samples, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    # Count the tokens here, on the CPU. Counting them in the loop would make it wait for the GPU.
    return {"inputs": batch, "tokens": int(batch["attention_mask"][:, 1:].sum())}


model = AutoModelForCausalLM.from_pretrained(args.model).to(job.device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
job.track(model=model, optimizer=optimizer)

for step in job.steps(dataset, global_batch_size=8, micro_batch_size=2, max_steps=args.steps, collate_fn=collate):
    for batch in step:
        # The weight makes a micro-batch with more tokens count for more, as it would in one large batch.
        step.backward(model(**batch["inputs"]).loss, weight=batch["tokens"])
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if job.is_lead:
        print(f"step {step.number}: loss {step.loss:.4f} over {step.weight:.0f} tokens")

if job.is_lead:
    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
