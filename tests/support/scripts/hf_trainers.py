"""Small trainers of each kind that `heal` supports. They download nothing."""

import random
import tempfile

import datasets
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

datasets.disable_progress_bars()
transformers.utils.logging.disable_progress_bar()

WORDS = ["[pad]", "[end]", "[unknown]", *"abcdefghijklm"]
KINDS = ("trainer", "seq2seq", "sft", "dpo", "sentences")
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 3,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-4,
    "warmup_steps": 2,
    "logging_steps": 3,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "save_total_limit": 2,
    "load_best_model_at_end": True,
    "include_num_input_tokens_seen": True,
    "bf16": False,
    "report_to": [],
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[unknown]"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="[pad]", eos_token="[end]", model_input_names=["input_ids", "attention_mask"]
    )


def texts(count, seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS[3:], k=draw.randint(2, 7))) + " " for _ in range(count)]


def table(*columns, count, seed):
    return datasets.Dataset.from_dict({name: texts(count, seed + at) for at, name in enumerate(columns)})


def tokens(count, seed, labels=False):
    rows = [dict(tokenizer()(text)) for text in texts(count, seed)]
    return [row | {"labels": row["input_ids"][::-1]} if labels else row for row in rows]


def llama(dropout=0.0):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(WORDS), attention_dropout=dropout, **sizes, **ids)
    )


def checksum(evaluation):
    return {"checksum": float(evaluation.predictions.clip(0).sum()), "rows": len(evaluation.label_ids)}


def build(kind, folder, dropout=0.0, samples=56, cls=None, given=(), **arguments):
    """`given` is for the trainer, and `arguments` are for its `TrainingArguments`."""
    torch.manual_seed(0)
    arguments, given, words = ARGUMENTS | {"output_dir": str(folder)} | arguments, dict(given), tokenizer()
    if kind == "trainer":
        cls, args = cls or transformers.Trainer, transformers.TrainingArguments(**arguments)
        own = {
            "model": llama(dropout),
            "train_dataset": tokens(samples, 0),
            "eval_dataset": tokens(14, 1),
            "data_collator": transformers.DataCollatorForLanguageModeling(words, mlm=False),
            "compute_metrics": checksum,
            "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
        }
    elif kind == "seq2seq":
        sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=len(WORDS), dropout_rate=dropout, decoder_start_token_id=0, **sizes)
        cls = transformers.Seq2SeqTrainer
        args = transformers.Seq2SeqTrainingArguments(predict_with_generate=True, generation_max_length=4, **arguments)
        own = {
            "model": transformers.T5ForConditionalGeneration(config),
            "train_dataset": tokens(samples, 0, labels=True),
            "eval_dataset": tokens(14, 1, labels=True),
            "data_collator": transformers.DataCollatorForSeq2Seq(words),
            "compute_metrics": checksum,
        }
    elif kind in ("sft", "dpo"):
        import peft
        import trl

        columns = ["text"] if kind == "sft" else ["prompt", "chosen", "rejected"]
        cls, config = (trl.SFTTrainer, trl.SFTConfig) if kind == "sft" else (trl.DPOTrainer, trl.DPOConfig)
        args = config(**arguments)
        own = {
            "model": llama(dropout),
            "train_dataset": table(*columns, count=samples, seed=0),
            "eval_dataset": table(*columns, count=14, seed=5),
            "processing_class": words,
        }
        lora = peft.LoraConfig(r=2, lora_dropout=dropout, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        own |= {"peft_config": lora} if kind == "sft" else {"ref_model": llama()}
    else:
        import sentence_transformers as st
        from sentence_transformers import losses

        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        with tempfile.TemporaryDirectory() as base:
            bert = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **sizes, **rates))
            bert.save_pretrained(base)
            words.save_pretrained(base)
            model = st.SentenceTransformer(
                base, model_card_data=st.SentenceTransformerModelCardData(local_files_only=True)
            )
        cls, args = st.SentenceTransformerTrainer, st.SentenceTransformerTrainingArguments(**arguments)
        own = {
            "model": model,
            "train_dataset": table("anchor", "positive", count=samples, seed=0),
            "eval_dataset": table("anchor", "positive", count=14, seed=5),
            "loss": losses.MultipleNegativesRankingLoss(model),
        }
    return cls(args=args, **own | given)


def history(trainer):
    """Without its timings."""
    timed = ("runtime", "per_second", "preparation_time")
    return [{key: each for key, each in row.items() if not key.endswith(timed)} for row in trainer.state.log_history]
