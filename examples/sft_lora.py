"""Fine-tunes distilgpt2 with LoRA or QLoRA on the lines of a text file, with TRL's SFTTrainer.

pip install '.[transformers]' trl peft bitsandbytes
reknit run --nproc-per-node 2 --run-dir runs/sft examples/sft_lora.py lines.txt
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

import reknit.transformers

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--output", default="sft-lora")
parser.add_argument("--qlora", action="store_true", help="keep the base model in 4 bits, and the optimizer in 8")
parser.add_argument("--exact", action="store_true", help="get the same bits, whichever workers come and go")
args = parser.parse_args()

lines = [line for line in args.text.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
data = Dataset.from_dict({"text": lines}).train_test_split(test_size=0.1, seed=0)

bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
four_bits = BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=torch.bfloat16 if bf16 else torch.float32,
)
config = SFTConfig(
    output_dir=args.output,
    max_steps=args.steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    optim="paged_adamw_8bit" if args.qlora else "adamw_torch_fused",
    max_length=128,
    bf16=bf16,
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
    quantization_config=four_bits if args.qlora else None,
)
reknit.transformers.heal(trainer, exact=args.exact).train()
trainer.save_model()
