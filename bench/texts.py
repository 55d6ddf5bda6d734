"""A small real model, and real texts of unequal lengths: the documentation of the functions in Python's own library."""

import ast
import sysconfig
from functools import cache
from pathlib import Path

MODEL = "distilbert/distilgpt2"
MAX_LENGTH = 256


def download() -> None:
    """The measures then run without a network."""
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")


@cache
def tokenized() -> list[list[int]]:
    from transformers import AutoTokenizer

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    documented = ((each.name, ast.get_docstring(each)) for each in nodes if isinstance(each, ast.FunctionDef))
    texts = [f"What does {name} do?\n{text}" for name, text in documented if text]
    tokenizer = AutoTokenizer.from_pretrained(MODEL, local_files_only=True)
    return tokenizer(texts, truncation=True, max_length=MAX_LENGTH)["input_ids"]
