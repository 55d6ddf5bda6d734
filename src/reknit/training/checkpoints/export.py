"""Writes one tracked object of a checkpoint as a safetensors file."""

import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from reknit.errors import CheckpointError, UsageError
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.initial_weights import describe_left_out
from reknit.training.tensors import is_plain
from reknit.training.warn import some_of


def export(source: str, target: Path, tracked_name: str, name: str | None, warn: Callable[[str], None]) -> str:
    """Returns what was done, in words."""
    try:
        from safetensors import SafetensorError
        from safetensors.torch import save_file
    except ImportError:
        raise UsageError("an export needs safetensors: run `pip install 'reknit[export]'`") from None
    if target.is_dir() or target.suffix == ".pt" or not target.parent.is_dir():
        raise UsageError(f"cannot export to {target}: name a file such as model.safetensors, in a folder that exists")
    path, content = file_format.read_any(source, name, warn, is_mapped=True)
    if tracked_name not in content["state"]:
        tracked = ", ".join(content["state"])
        raise UsageError(f"{path} has no object {tracked_name!r}. Choose one with --object: {tracked}")
    state = content["state"][tracked_name]
    entries = state if isinstance(state, Mapping) else {}
    tensors = {key: value for key, value in entries.items() if _fits(key, value)}
    left_out = describe_left_out(content, path, tracked_name)
    if not tensors:
        raise UsageError(left_out or f"{tracked_name} in {path} is not a dict of tensors, as a module's state is")
    if left_out:
        warn(left_out)
    if others := [str(key) for key in entries if key not in tensors]:
        warn(f"safetensors holds only dense tensors, so the export lacks {some_of(others)}")

    partial = target.with_name(f"{target.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors ignores the umask, and lets only the owner read its file.
        save_file(_unshared(tensors), partial, metadata={"format": "pt"})  # transformers asks for this key.
        with suppress(OSError):  # Some mounts have no modes.
            partial.chmod(mode)
        partial.replace(target)
    except (OSError, SafetensorError, KeyError) as error:  # The last is for a dtype that safetensors lacks.
        raise CheckpointError(f"could not write {target}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)
    return f"wrote {tracked_name} from {path} to {target}"


def _fits(key: object, value: object) -> bool:
    return isinstance(key, str) and isinstance(value, Tensor) and is_plain(value)


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory. Tied weights are written under each key, so none is missing."""
    seen = set()
    result = {}
    for key, tensor in tensors.items():
        memory = tensor.untyped_storage().data_ptr()
        is_copied = memory in seen or tensor.nbytes != tensor.untyped_storage().nbytes()
        result[key] = tensor.clone(memory_format=torch.contiguous_format) if is_copied else tensor.contiguous()
        seen.add(memory)
    return result
