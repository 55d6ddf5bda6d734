"""What the script's functions return in `predict`, `gather` and `run_on_lead`: as bytes, shared out, and joined."""

import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import msgpack
from torch import Tensor

from reknit.errors import UsageError
from reknit.training.comm.group import Group
from reknit.training.state.serialize import as_python, find_unloadable, flatten_state, unflatten_state
from reknit.training.tensors import copy_all, fetch_bytes, memory_of

MAX_BYTES = 1 << 30
"""The limit for one call's results. Every member holds them in host memory, three times over while it joins them."""
_INLINE_BYTES = 4096
_HOST = torch.device("cpu")


class Unfetched(NamedTuple):
    """A copy of a result, whose tensors are still on their devices. `fetch` makes bytes of it."""

    structure: bytes
    contents: list[Tensor]
    """The bytes of each tensor."""


def capture(value: Any, caller: str, batch: Any = None) -> Unfetched:
    """`batch` is the micro-batch for which `value` was computed, if the results are to be concatenated."""
    value = _simplify(value, _string_columns(batch))
    if problem := find_unloadable(value, "the result"):
        raise UsageError(
            f"in {caller}, {problem}, which cannot be sent to the other members. Return tensors, numbers, strings "
            "and None, in lists, tuples and dicts"
        )
    structure, tensors = flatten_state(value)
    require_size(sum(tensor.nbytes for tensor in tensors), caller)
    return Unfetched(structure, [_bytes_of(tensor).clone() for tensor in tensors])


def can_send(value: Any) -> bool:
    return not find_unloadable(_simplify(value), "")


def fetch(results: Sequence[Unfetched]) -> list[bytes]:
    """This waits for the GPU once."""
    return encode(results, iter(fetch_bytes([content for result in results for content in result.contents])))


def encode(results: Sequence[Unfetched], fetched: Iterator[Tensor]) -> list[bytes]:
    """`fetched` gives their contents on the host. Checkpoints from the middle of a step have this format."""
    return [msgpack.encode((each.structure, [next(fetched).numpy().data for _ in each.contents])) for each in results]


def pack(value: Any, caller: str, batch: Any = None) -> bytes:
    return fetch([capture(value, caller, batch)])[0]


def unpack(data: bytes, device: torch.device = _HOST) -> Any:
    return unpack_all([data], device)[0]


def unpack_all(parts: Iterable[bytes], device: torch.device) -> list[Any]:
    """Tensors that were on a GPU go to `device`, in one copy that the host does not wait for."""
    values = []
    targets = []
    upload = bytearray()
    for part in parts:
        structure, contents = msgpack.decode(part, type=tuple[bytes, list[bytearray]])
        _, blanks = unflatten_state(structure)
        tensors = [torch.empty_like(each, device=device) if each.is_meta else each for each in blanks]
        for tensor, content in zip(tensors, contents, strict=True):
            if content and tensor.is_cpu:
                _bytes_of(tensor).copy_(torch.frombuffer(content, dtype=torch.uint8))
            elif content:
                targets.append(_bytes_of(tensor))
                upload += content
        values.append(unflatten_state(structure, tensors)[0])
    if targets:
        uploaded = torch.frombuffer(upload, dtype=torch.uint8).to(device, non_blocking=True)
        copy_all(targets, torch.split(uploaded, list(map(len, targets))))
    return values


def require_size(size: int, caller: str) -> None:
    if size > MAX_BYTES:
        raise UsageError(
            f"the results of {caller} take more than {MAX_BYTES / 2**30:g} GiB, which is the limit, since every "
            "member gets all of them. Return less, such as a class in place of its logits, or make several calls"
        )


def all_gather(group: Group, own: bytes, caller: str) -> list[bytes]:
    """Give every member every member's bytes, in rank order. `Group.exchange` alone would pad all to the longest."""
    parts = group.exchange("results", (len(own), own if len(own) <= _INLINE_BYTES else b""), tuple[int, bytes])
    require_size(sum(size for size, _ in parts), caller)
    results = []
    for rank, (size, inline) in enumerate(parts):
        if size > _INLINE_BYTES:
            received = bytearray(own if rank == group.rank else size)
            group.broadcast(torch.frombuffer(received, dtype=torch.uint8), rank)
            group.wait()
            group.note_progress()
        results.append(bytes(received) if size > _INLINE_BYTES else inline)
    return results


def concatenate(parts: list[Any], caller: str, path: str = "the result") -> Any:
    """Join the micro-batches' results. Tuples and dicts are structure. Tensors and lists have the samples' items."""
    first = parts[0]
    if other := next((each for each in map(_outline, parts) if each != _outline(first)), None):
        raise UsageError(
            f"in {caller}, {path} is {_outline(first)} for one micro-batch and {other} for another, so they cannot be "
            "concatenated. Make them alike, for example by padding, or return a list with an item for each sample"
        )
    if isinstance(first, dict):
        return {key: concatenate([part[key] for part in parts], caller, f"{path}[{key!r}]") for key in first}
    if isinstance(first, tuple):
        return tuple(concatenate([part[at] for part in parts], caller, f"{path}[{at}]") for at in range(len(first)))
    if isinstance(first, Tensor):
        return torch.cat(parts) if first.dim() else torch.stack(parts)
    if isinstance(first, list):
        return list(itertools.chain.from_iterable(parts))
    return None if all(part is None for part in parts) else parts


def _outline(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape ({', '.join(['n', *map(str, value.shape[1:])] if value.dim() else [])})"
    if isinstance(value, dict):
        return f"a dict with the keys {', '.join(sorted(map(repr, value)))}"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    return "a list" if isinstance(value, list) else "one value"


def _string_columns(batch: Any) -> set[int]:
    """The ids of its tuples of strings. `default_collate` gives those, with a string for each sample."""
    if isinstance(batch, tuple) and batch and all(isinstance(item, str | bytes) for item in batch):
        return {id(batch)}
    items = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return {column for item in items for column in _string_columns(item)}


def _simplify(value: Any, columns: Container[int] = ()) -> Any:
    """Without the classes of its containers, such as a model's output, which could not be rebuilt safely."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy()) if value.dtype.kind in "biufc" else _simplify(value.tolist())
    if isinstance(value, Tensor):
        return value.detach().resolve_conj().resolve_neg()
    if isinstance(value, Mapping):
        return {as_python(key): _simplify(item, columns) for key, item in value.items()}
    if isinstance(value, list | tuple):
        kind = list if isinstance(value, list) or id(value) in columns else tuple
        return kind(_simplify(item, columns) for item in value)
    return as_python(value)


def _bytes_of(tensor: Tensor) -> Tensor:
    return memory_of(tensor).view(torch.uint8)
