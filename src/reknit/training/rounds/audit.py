"""The audit: checks by checksums that the members hold the same state, and says what it saw if they do not."""

import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from reknit.core.effects import Audit, GroupBroken
from reknit.core.messages import Verdict
from reknit.core.voting import Standing, judge_states
from reknit.errors import UsageError
from reknit.recipe import UNTRACKED, unless_allowed
from reknit.training.comm.agreement import details_if_unequal
from reknit.training.comm.group import Group
from reknit.training.rounds.placement import Placement
from reknit.training.state import guards
from reknit.training.state.checksums import checksums, quick_checksum
from reknit.training.state.module_index import plain
from reknit.training.state.serialize import as_python
from reknit.training.state.tracked import Bookkeeping, TrackedObjects
from reknit.training.state.training_state import TrainingState
from reknit.training.state.variables import ScriptVariables, Summaries, find_differing
from reknit.training.tensors import tensors_in
from reknit.training.warn import WarnOnce, some_of
from reknit.wording import Message, Wording

_TIME_SHARE = 1 / 500
"""How much of the training time the periodic comparison of weights may take."""

Sums = dict[str, int]


class Checksums(NamedTuple):
    dicts: Sums
    tensors: Sums
    """Weights, buffers, and the optimizers' state for each parameter."""
    settings: Sums
    """All else: learning rates, schedulers, the script's own objects. These may differ without harm."""
    attributes: Sums
    """Plain numbers and strings of modules and of the dataset. Only those that every member lists count."""


class _Details(NamedTuple):
    """What a member tells the others once they have found that they differ."""

    sums: Checksums
    standing: Standing
    has_checkpoint: bool
    carried: Sums
    """All that is carried. Members may differ in it without harm, so it is only named as a possible cause."""
    variables: Summaries
    """The same holds for these."""


class Suspicion(NamedTuple):
    """Something that may or may not bear on what a member computes. `checks.proofs` finds out."""

    name: str
    is_uneven: bool
    """It differs between members. Otherwise the inner loop keeps changing it."""


class Auditor:
    def __init__(
        self,
        state: TrainingState,
        placement: Placement,
        variables: ScriptVariables,
        worker: int,
        has_checkpoint: Callable[[], bool],
        warn: WarnOnce,
    ) -> None:
        self.standing = Standing(worker)
        self.suspect: Callable[[Suspicion], None] = lambda suspicion: None
        self._state = state
        self._variables = variables
        self._placement = placement
        self._has_checkpoint = has_checkpoint
        self._warn = warn
        self._next = 0.0
        self._differed_after: int | None = None

    def is_due(self, step: int, *, is_lead: bool) -> bool:
        """Right after a member's first update, a difference has yet to taint the others. So it is after an eviction."""
        is_urgent = not self.standing.has_vote or step - 1 == self._differed_after
        return is_urgent or (is_lead and time.monotonic() >= self._next)

    def compare(self, group: Group, step: int, audit: Audit) -> None:
        """Raises `GroupBroken`, with a verdict, if the members' tensors differ."""
        began = time.monotonic()
        members = [self.standing]
        absent = () if audit.are_ready else audit.joining
        is_absent = self.standing.worker in absent
        if group.size > 1:
            own = Checksums({}, {}, {}, {}) if is_absent else self.checksums()
            shards = self._placement.shard_checksums()
            whole = _as_one(own)
            spent_s = time.monotonic() - began
            answers = group.exchange("audit", (whole, self.standing), tuple[int, Standing])
            members = [standing for _, standing in answers if standing.worker not in absent]
            if self._placement.is_sharded:
                self._compare_owners(group, own, shards, step)
            sums = {standing.worker: each for each, standing in answers if standing.worker not in absent}
            if details := details_if_unequal(group, "checksums", sums, lambda: self._describe(own), _Details):
                self._require_true_copies(group, details, audit.joining if audit.are_ready else (), step)
                self._explain(group, list(details.values()), step)
            self._next = time.monotonic() + max(spent_s, 0.001) / _TIME_SHARE
        if not is_absent:
            self.standing.pass_audit(step, members)

    def check_copies(self, group: Group, step: int, joining: tuple[int, ...]) -> None:
        """Raises `GroupBroken`, with a verdict, unless these joiners have the state of the other members."""
        group.wait()  # The weights may still be on their way.
        own = self.checksums()
        sums = dict(zip(group.members, group.exchange("copies", _as_one(own), int), strict=True))
        if details := details_if_unequal(group, "copy", sums, lambda: self._describe(own), _Details):
            self._require_true_copies(group, details, joining, step)

    @guards.bypassed()
    def checksums(self) -> Checksums:
        tracked = self._state.tracked
        kinds = [dict(_entries(tracked)), {}, {}, self._state.carried_settings()]
        for name, value, is_tensor in _parts(tracked):
            kinds[1 if is_tensor else 2][name] = value
        sums = checksums({(kind, name): value for kind, values in enumerate(kinds) for name, value in values.items()})
        return Checksums(*({name: sums[kind, name] for name in values} for kind, values in enumerate(kinds)))

    def _describe(self, own: Checksums) -> _Details:
        carried = checksums(self._state.carried_values())
        return _Details(own, self.standing, self._has_checkpoint(), carried, self._variables.summarize())

    def _require_true_copies(
        self, group: Group, details: dict[int, _Details], joining: tuple[int, ...], step: int
    ) -> None:
        original = next(each.sums for worker, each in details.items() if worker not in joining)
        for worker in joining:
            dicts, tensors, settings, attributes = zip(original, details[worker].sums, strict=True)
            if names := _differing(dicts) + _differing(tensors) + _differing_causes(settings, attributes):
                raise bad_copy(group, worker, some_of(names), step, self._warn.wording)

    def _compare_owners(self, group: Group, own: Checksums, shards: Sums, step: int) -> None:
        """An owner's weights reach all members in every step. So if two differ, no member's state can be trusted."""
        everyone = group.exchange("owners", shards, Sums)
        values = defaultdict[str, set[int]](set)
        for name, value in (item for sums in everyone for item in sums.items()):
            values[name].add(value)
        if not (names := [name for name, each in values.items() if len(each) > 1]):
            return
        details = group.exchange("causes", self._describe(own), _Details)
        members = [each.standing for each in details]
        owners = [rank for rank, sums in enumerate(everyone) if names[0] in sums]
        camps = _camps([members[rank] for rank in owners], [everyone[rank] for rank in owners], names[0])
        seen = f"the shard of {some_of(names)} differs between its owners, {_name_camps(camps)}"
        verdict = judge_states(members, [member.worker for member in members], group.generation, step)
        raise self._broken(replace(verdict, odd=(), is_tainted=True), details, seen, camps, [])

    def _explain(self, group: Group, details: list[_Details], step: int) -> None:
        members = [each.standing for each in details]
        dicts, tensors, settings, attributes = zip(*(each.sums for each in details), strict=True)
        require_same_dicts(members, dicts, step)
        if names := _differing(tensors):
            self._differed_after = step
            camps = _camps(members, tensors, names[0])
            seen = f"{some_of(names)} differs between {_name_camps(camps)}"
            verdict = judge_states(members, [frozenset(each.items()) for each in tensors], group.generation, step)
            raise self._broken(verdict, details, seen, camps, self._suspects(names[0]))
        if causes := _differing_causes(settings, attributes):
            self.suspect(Suspicion(some_of(causes), is_uneven=True))

    def _broken(
        self, verdict: Verdict, details: list[_Details], seen: str, camps: list[list[Standing]], suspects: list[str]
    ) -> GroupBroken:
        settings = _differing_causes(
            [each.sums.settings for each in details], [each.sums.attributes for each in details]
        )
        causes = list(dict.fromkeys(settings + _differing([each.carried for each in details])))
        joiners = _newest_camp(camps)
        variables = find_differing([each.variables for each in details]) if joiners else {}
        reason = (
            f"after step {verdict.step}, {seen}. "
            + (f"So does {some_of(causes)}, which may be the cause. " if causes else "")
            + _since([each.standing for each in details])
            + (f"These untracked variables differ: {self._variables.describe(variables)}. " if variables else "")
            + self._warn.wording(_advice(camps, suspects))
        )
        has_loaded = joiners and all(member.equal_after is not None for member in joiners)
        if has_loaded and (settings or variables) and not self._state.terms.allows_untracked:
            reason = self._warn.wording(unless_allowed(UNTRACKED, reason))
            # A faulty device changes no setting. A counter may be harmless, so it decides only where the job would
            # otherwise go back to a checkpoint, and lose the state for good.
            is_lost = verdict.is_tainted or set(verdict.odd) != {member.worker for member in joiners}
            is_untracked = bool(settings) or (is_lost and any(variables.values()))
            is_tainted = verdict.is_tainted or (is_untracked and is_lost)
            verdict = replace(verdict, is_untracked=is_untracked, may_be_untracked=True, is_tainted=is_tainted)
        has_checkpoint = any(each.has_checkpoint for each in details)
        return GroupBroken(verdict=replace(verdict, reason=reason, has_checkpoint=has_checkpoint))

    def _suspects(self, tensor: str) -> list[str]:
        """What this member has seen that may have made a tensor differ."""
        wording = self._warn.wording
        suspects = []
        if tensor in self._state.tracked.index().buffers.values():
            suspects.append(wording(Message("suspect", "a forward pass outside {inner_loop} without model.eval()")))
        if written := sorted(map(".".join, self._state.attributes.written_by_inner_loop)):
            use = "a use of {name}, which {inner_loop} has written on each member"
            suspects.append(wording(Message("suspect", use, name=some_of(written))))
        return suspects


def bad_copy(group: Group, joiner: int, what: str, step: int, wording: Wording) -> GroupBroken:
    message = Message(
        "bad-copy",
        "worker {joiner} got the weights while the others computed a step, and its {what} then differed from theirs. "
        "Perhaps the script reads or replaces weights above {inner_loop}, or writes to them inside it. The joiner "
        "has computed nothing yet. Training will now pause until each new worker has the weights",
        joiner=joiner,
        what=what,
    )
    return GroupBroken(
        verdict=Verdict(generation=group.generation, step=step, reason=wording(message), is_bad_copy=True)
    )


def dict_checksums(tracked: TrackedObjects) -> Sums:
    """One for each entry of each tracked dict, and for each scheduler. They cover what a fingerprint does."""
    steps = {name: int(getattr(each, "last_epoch", 0)) for name, each in tracked.of_type(LRScheduler).items()}
    return {name: quick_checksum(value) for name, value in _entries(tracked)} | steps


def require_same_dicts(members: list[Standing], sums: Sequence[Sums], step: int) -> None:
    if names := _differing(sums):
        camps = _camps(members, sums, names[0])
        raise UsageError(
            Message(
                "differing-dict",
                "at step {step}, the tracked {name} differs between {camps}. {advice}",
                step=step,
                name=some_of(names),
                camps=_name_camps(camps),
                advice=_advice(camps, []),
            )
        )


def _entries(tracked: TrackedObjects) -> Iterator[tuple[str, Any]]:
    for name, entries in tracked.of_type(dict).items():
        for key, value in entries.items():
            yield f"{name}[{as_python(key)!r}]", value


def _parts(tracked: TrackedObjects) -> Iterator[tuple[str, Any, bool]]:
    """Each named part of the tracked objects other than dicts, and whether it counts among the tensors."""
    for name, module in tracked.of_type(nn.Module).items():
        for key, value in module.state_dict().items():
            if not isinstance(value, guards.ShardedWeight):
                yield f"{name}.{plain(key)}", value, isinstance(value, Tensor)
    names: Mapping[Any, str] = tracked.index().parameters
    for name, item in tracked.objects.items():
        if isinstance(item, Optimizer):
            for parameter, state in item.state.items():
                if parameter in names and state:  # Merely looking at a parameter's state makes an empty one.
                    tensors = [tensors_in(state[key]) for key in sorted(state, key=repr)]
                    yield f"the state of {name} for {names[parameter]}", tensors, True
            for number, group in enumerate(item.param_groups):
                for key in group.keys() - {"params"}:
                    yield f"{name}.param_groups[{number}][{key!r}]", group[key], False
        elif not isinstance(item, nn.Module | dict | Bookkeeping):
            yield f"{name}.state_dict()", item.state_dict(), False


def _differing(sums: Sequence[Sums]) -> list[str]:
    names = dict.fromkeys(name for each in sums for name in each)
    return [name for name in names if len({each.get(name) for each in sums}) > 1]


def _differing_causes(settings: Sequence[Sums], attributes: Sequence[Sums]) -> list[str]:
    everywhere = set.intersection(*map(set, attributes))
    return _differing(settings) + [name for name in _differing(attributes) if name in everywhere]


def _as_one(own: Checksums) -> int:
    return zlib.crc32(ascii([sorted(sums.items()) for sums in own]).encode())


def _camps(members: list[Standing], sums: Sequence[Sums], name: str) -> list[list[Standing]]:
    """The members, grouped by the value that they hold."""
    camps: dict[int | None, list[Standing]] = {}
    for member, each in zip(members, sums, strict=True):
        camps.setdefault(each.get(name), []).append(member)
    return list(camps.values())


def _name_camps(camps: list[list[Standing]]) -> str:
    names = [("workers " if camp[1:] else "worker ") + ", ".join(str(each.worker) for each in camp) for camp in camps]
    return " and ".join(names)


def _since(members: list[Standing]) -> str:
    audits = [member.equal_after for member in members if member.equal_after is not None]
    if len(audits) < len(members):
        return ""
    when = f"after step {min(audits)}" if min(audits) else "when the loop began"
    return f"The members were last found equal {when}. "


def _newest_camp(camps: list[list[Standing]]) -> list[Standing]:
    """The members on one side, if they have all joined late, and later than one on another side."""

    def oldest(camp: list[Standing]) -> int:
        return min(-1 if member.joined_after is None else member.joined_after for member in camp)

    newest = max(camps, key=oldest)
    return newest if oldest(newest) > min(map(oldest, camps)) else []


def _advice(camps: list[list[Standing]], suspects: list[str]) -> Message:
    """The likeliest cause, from who is on which side."""
    alike = "must change it alike: look for {suspects}"
    if len(camps) == 2 and any(len(camp) == 1 and camp[0].is_lead for camp in camps):
        alike += "a change under `if {is_lead}`, or "
    alike += "a value that is each member's own, such as its last `loss`{use_the_steps_loss}, its rank or the time"
    advice = f"Every member {alike}"
    newest = max(_newest_camp(camps), key=lambda member: member.joined_after or 0, default=None)
    if newest and newest.equal_after is None:
        advice = (
            f"Worker {newest.worker} has just joined, and its copy came out different: "
            "make that object's load_state_dict() put back all that its state_dict() gives"
        )
    elif newest:
        advice = (
            f"Worker {newest.worker} joined after step {newest.joined_after}, so it may lack something that the "
            "update depends on: track every counter, schedule or average that the script keeps from step to step"
        ) + (f". Also, every member {alike}" if suspects or newest.equal_after != newest.joined_after else "")
    elif any(member.equal_after is None for camp in camps for member in camp):
        advice = (
            "It was different as soon as it was loaded: make load_state_dict() put back all that state_dict() gives"
        )
    return Message("differing-state", advice, suspects="".join(f"{each}, or " for each in suspects))
