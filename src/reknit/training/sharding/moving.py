"""Copies shards to their new owners, and any other tensors from each member to each other, in bounded memory."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from reknit.core import placement
from reknit.training import failpoints
from reknit.training.comm.group import Group
from reknit.training.failpoints import Failpoint
from reknit.training.sharding.holdings import Content, Holdings
from reknit.training.state.serialize import flatten_state, unflatten_state
from reknit.training.tensors import byte_chunks, copy_all

_WAVE_BYTES = 32 << 20


def move_shards(group: Group, holdings: Holdings, moves: Sequence[placement.Move]) -> None:
    """This returns only once every member has all of its new shards."""

    def allocate(blanks: list[Tensor]) -> list[Tensor]:
        return [torch.empty_like(each, device=group.device) if each.is_meta else each for each in blanks]

    for shard, content in copy_shards(group, holdings, moves, allocate).items():
        holdings.put(shard, content)
    group.exchange("moved", 0, int)


def copy_shards(
    group: Group,
    holdings: Holdings,
    moves: Sequence[placement.Move],
    allocate: Callable[[list[Tensor]], list[Tensor]],
) -> dict[int, Content]:
    """Returns what this member has received. `moves` has ranks, and `allocate` gives memory to blank tensors."""
    sent = {shard: flatten_state(tuple(holdings.content(shard))) for shard, by, _ in moves if by == group.rank}
    structures = group.exchange("moves", {shard: each[0] for shard, each in sent.items()}, dict[int, bytes])
    senders = {shard: sender for shard, sender, receiver in moves if receiver == group.rank}
    blanks = {shard: unflatten_state(structures[sender][shard])[1] for shard, sender in senders.items()}
    memory = iter(allocate(_joined(blanks.values())) if blanks else ())
    outgoing: list[list[Tensor]] = [[] for _ in group.members]
    incoming: list[list[Tensor]] = [[] for _ in group.members]
    arriving = {}
    for shard, sender, receiver in moves:
        if sender == group.rank:
            outgoing[receiver] += sent[shard][1]
        elif receiver == group.rank:
            tensors = [next(memory) for _ in blanks.pop(shard)]
            arriving[shard] = Content(*unflatten_state(structures[sender][shard], tensors)[0])
            incoming[sender] += tensors
    swap(group, outgoing, incoming, Failpoint.RESHARD)
    group.confirm()
    return arriving


def swap(
    group: Group, outgoing: Sequence[Iterable[Tensor]], incoming: Sequence[Sequence[Tensor]], failpoint: Failpoint
) -> None:
    """Send the bytes of `outgoing[rank]` to that rank, where they fill the dense tensors of its `incoming[sender]`.

    As after `Group.wait`, those are not confirmed yet.
    """
    per_pair = _WAVE_BYTES // group.size
    longest = max(sum(tensor.nbytes for tensor in tensors) for tensors in incoming)
    longest = max(group.exchange("swap", longest, int))
    sources = [byte_chunks(tensors, per_pair) for tensors in outgoing]
    targets = [byte_chunks(tensors, per_pair) for tensors in incoming]
    out, into = torch.empty(2, min(longest, per_pair) * group.size, dtype=torch.uint8, device=group.device)
    for _ in range(0, longest, per_pair):
        sent = [next(each, []) for each in sources]
        received = [next(each, []) for each in targets]
        own_sent = sent[group.rank]
        own_received = received[group.rank]
        sent[group.rank] = []
        received[group.rank] = []
        _copy([out], _joined(sent))
        sizes, into_sizes = ([sum(map(len, pieces)) for pieces in side] for side in (sent, received))
        group.all_to_all(into[: sum(into_sizes)], out[: sum(sizes)], into_sizes, sizes)
        _copy(own_received, own_sent)
        failpoints.reach(failpoint)
        group.wait()
        _copy(_joined(received), [into[: sum(into_sizes)]])
        group.note_progress()


def _joined(lists: Iterable[list[Tensor]]) -> list[Tensor]:
    return [piece for pieces in lists for piece in pieces]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Between two runs of bytes that are cut at different places, as far as `sources` goes."""
    pairs = []
    rest = iter(targets)
    room = torch.empty(0)
    for source in sources:
        while len(source):
            room = room if len(room) else next(rest)
            size = min(len(room), len(source))
            pairs.append((room[:size], source[:size]))
            room = room[size:]
            source = source[size:]
    if pairs:
        copy_all(*zip(*pairs, strict=True))
