"""Writes a tiny Llama, its tokenizer and some data into the working directory, with this environment's transformers."""

import json
import random
from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["[pad]", "[end]", "[unknown]", *"abcdefghijklm"]
draw = random.Random(0)


def text():
    return "".join(f"{word} " for word in draw.choices(WORDS[3:], k=draw.randint(2, 7)))


inner = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[unknown]"))
inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
names = ["input_ids", "attention_mask"]
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=inner, pad_token="[pad]", eos_token="[end]", model_input_names=names
)
tokenizer.save_pretrained("model")
transformers.set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes)
transformers.LlamaForCausalLM(config).save_pretrained("model")

for name, columns in [
    ("sft", ["text"]),
    ("dpo", ["prompt", "chosen", "rejected"]),
    ("alpaca", ["instruction", "output"]),
]:
    rows = [{column: text() for column in columns} for _ in range(48)]
    Path(name).mkdir()
    Path(name, "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
info = {"file_name": "train.jsonl", "columns": {"prompt": "instruction", "query": None, "response": "output"}}
Path("alpaca/dataset_info.json").write_text(json.dumps({"alpaca": info}))
