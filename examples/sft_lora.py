"""Fine-tunes distilgpt2 with LoRA on the lines of a text file, with TRL's SFTTrainer.

pip install '.[transformers]' trl peft
reknit run --nproc-per-node 2 --run-dir runs/sft examples/sft_lora.py lines.txt
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import reknit.transformers

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--output", default="sft-lora")
args = parser.parse_args()

lines = [line for line in args.text.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
data = Dataset.from_dict({"text": lines}).train_test_split(test_size=0.1, seed=0)

config = SFTConfig(
    output_dir=args.output,
    max_steps=args.steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    max_length=128,
    bf16=torch.cuda.is_available(),
    logging_steps=0.1,
    eval_strategy="steps",
    eval_steps=0.5,
    save_steps=0.5,
    load_best_model_at_end=True,
    report_to="none",
)
trainer = SFTTrainer(
    model=args.model,
    args=config,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=LoraConfig(r=8, task_type="CAUSAL_LM"),
)
reknit.transformers.heal(trainer).train()
trainer.save_model()
