"""Finds state that does not travel, whatever its kind, by computing one micro-batch more than once.

- A joiner must get what the other members get, before its gradient counts. If it lacks a counter that flows into
  training, that may matter only later, so such a joiner proves itself in every step, and cannot go on alone.
- In exact mode every member must get the same bits, twice.
- When another check has seen something that may or may not matter, a trial shows whether it does.

A script may be random in ways that reknit cannot seed. So outside exact mode, a difference counts only if the members
can repeat their own result.
"""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch

from reknit.core.effects import GroupBroken
from reknit.core.member import Member
from reknit.core.messages import Verdict
from reknit.core.phases import Commits
from reknit.errors import UsageError
from reknit.recipe import UNTRACKED, unless_allowed
from reknit.training.checks import is_review_step
from reknit.training.comm.group import Group
from reknit.training.rounds.audit import Sums, Suspicion
from reknit.training.state.checksums import checksums
from reknit.training.state.variables import TRACK_IT, ScriptVariables, Summaries, find_differing
from reknit.training.step.observer import Attempt, Observer
from reknit.training.step.passes import Passes
from reknit.training.step.trial import Trial
from reknit.training.warn import some_of
from reknit.wording import Message, Wording

_EXACT_STEP = 2
"""Layers and kernels may set themselves up in the first."""
_TRIALS_OF_A_JOINER = 6
"""A joiner is kept out only if it differs this often, so that a few random flips cannot do that by chance."""
_ROUNDING = {"cpu": 1e-5, "cuda": 1e-2}
"""Two GPUs may choose other kernels, in 16 bits."""


class _Standing(NamedTuple):
    """What a member tells a new group."""

    is_joiner: bool
    is_exact: bool
    counters: dict[str, int]
    lacks: list[str]
    """The counters in which it has differed from a member."""


class _Due(NamedTuple):
    """What the next trials are to show."""

    joiners: tuple[int, ...] = ()
    is_exact: bool = False
    suspicion: Suspicion | None = None


class _Comparison(NamedTuple):
    """Of the members' last two trials."""

    repeats: bool
    """Each member has computed the same both times."""
    agree: bool
    """All have computed the same."""
    loads_alike: bool
    """Each has loaded the same both times."""
    has_same_inputs: bool
    """All have loaded the same."""

    def confirms(self, suspicion: Suspicion) -> bool:
        if suspicion.is_uneven:
            return self.loads_alike and self.repeats and not (self.agree and self.has_same_inputs)
        return self.loads_alike and not self.repeats


class Proofs(Observer):
    report_type = tuple[Suspicion | None, Sums]
    """The second has the numbers and strings that the script has changed in its objects, in a review step."""

    def __init__(
        self,
        member: Member,
        passes: Passes,
        variables: ScriptVariables,
        settings: Callable[[], dict[str, object]],
        device: torch.device,
        wording: Wording,
        *,
        is_late: bool,
        exact: bool,
        trusts_devices: bool,
    ) -> None:
        """Without `trusts_devices`, `verify_every` looks into a difference between members."""
        self._member = member
        self._passes = passes
        self._variables = variables
        self._settings = settings
        self._wording = wording
        self._exact = exact
        self._trusts_devices = trusts_devices
        self._tolerance = 0.0 if exact else _ROUNDING[device.type]
        self._is_joiner = is_late and member.phases.commits is Commits.NEVER
        self._has_shown_exact = not exact
        self._generation: int | None = None
        self._due = _Due()
        self._doubted: tuple[int, ...] = ()
        """The joiners that prove themselves in every step."""
        self._lacks: list[str] = []
        self._step = 0
        self._trials: list[dict[int, Trial]] = []
        self._summary: Summaries = {}
        self._suspicions: list[Suspicion] = []
        self._cleared: set[str] = set()

    def suspect(self, suspicion: Suspicion) -> None:
        """Any member may call this. The trial comes in a later step."""
        if suspicion.name not in self._cleared and suspicion not in self._suspicions:
            self._suspicions.append(suspicion)

    def wants_trial(self, group: Group, step: int) -> bool:
        if self._passes.count or self._member.joining:
            return False
        is_exact = step == _EXACT_STEP and not self._has_shown_exact
        if group.generation != self._generation:
            self._agree(group, step, is_exact=is_exact)
        elif step != self._step and (is_exact or self._doubted):
            self._due = self._due._replace(joiners=self._doubted, is_exact=is_exact)
        self._step = step
        return any(self._due)

    def judge_trial(self, group: Group, own: Trial | None) -> None:
        trials = [each for (each,) in group.exchange("trial", (own,), tuple[Trial | None]) if each]
        if len(trials) < group.size:
            self._conclude()
            return
        self._trials.append(dict(zip(group.members, trials, strict=True)))
        members = [worker for worker in group.members if worker not in self._due.joiners]
        if (self._due.is_exact or self._due.suspicion) and not self._is_settled(group, members):
            return
        if odd := self._find_odd_joiners(members):
            if len(self._trials) == _TRIALS_OF_A_JOINER:
                raise GroupBroken(verdict=self._convict(group, odd, members[0]))
            return
        self._conclude()

    def report(self, attempt: Attempt) -> tuple[Suspicion | None, Sums]:
        settings = self._settings() if is_review_step(attempt.step) and attempt.group.size > 1 else {}
        changed = checksums({name: each for name, each in settings.items() if each is not None})
        return self._suspicions[0] if self._suspicions else None, changed

    def judge(self, attempt: Attempt, reports: dict[int, tuple[Suspicion | None, Sums]]) -> bool:
        suspicions, settings = zip(*reports.values(), strict=True)
        self._due = self._due._replace(suspicion=next(filter(None, suspicions), None))
        if any(settings) and (uneven := {name for each in settings for name, _ in each.items() ^ settings[0].items()}):
            self.suspect(Suspicion(some_of(sorted(uneven)), is_uneven=True))
        return True

    def _agree(self, group: Group, step: int, *, is_exact: bool) -> None:
        """In a new group. If all its members are late, as after a resume, there is nobody to compare them with."""
        self._is_joiner &= (self._member.loop, step) != (1, 1)
        own = _Standing(self._is_joiner, is_exact, self._variables.counters(), self._lacks)
        answers = dict(zip(group.members, group.exchange("proofs", own, _Standing), strict=True))
        member = next((each for each in answers.values() if not each.is_joiner), None)
        joiners = tuple(worker for worker, each in answers.items() if member and each.is_joiner)
        if member is None and (lost := [name for each in answers.values() for name in each.lacks]):
            raise UsageError(unless_allowed(UNTRACKED, _lost_with_the_members(self._variables.describe(lost))))
        self._is_joiner &= member is not None
        self._doubted = tuple(each for each in joiners if member and answers[each].counters != member.counters)
        self._lacks = sorted(dict(member.counters.items() ^ own.counters.items())) if member and self._is_joiner else []
        self._cleared = set()
        self._due = _Due(joiners, any(each.is_exact for each in answers.values()))
        self._trials = []
        self._generation = group.generation

    def _conclude(self) -> None:
        self._is_joiner = self._member.worker in self._doubted
        self._has_shown_exact |= self._due.is_exact
        if suspicion := self._due.suspicion:
            self._cleared.add(suspicion.name)
            self._suspicions = [each for each in self._suspicions if each.name != suspicion.name]
        self._due = _Due()
        self._trials = []

    def _are_alike(self, trials: list[Trial]) -> bool:
        return all(each.is_like(trials[0], self._tolerance) for each in trials)

    def _find_odd_joiners(self, members: list[int]) -> list[int]:
        """There are none if the members cannot repeat their own result."""
        if not self._are_alike([trial[member] for trial in self._trials for member in members]):
            return []
        joiners = self._due.joiners
        return [each for each in joiners if not any(self._are_alike([at[members[0]], at[each]]) for at in self._trials)]

    def _compare(self, members: list[int]) -> _Comparison:
        before, latest = self._trials[-2:]
        return _Comparison(
            repeats=all(self._are_alike([before[member], latest[member]]) for member in members),
            agree=self._are_alike([latest[member] for member in members]),
            loads_alike=all(before[member].inputs == latest[member].inputs for member in members),
            has_same_inputs=len({trial[member].inputs for trial in (before, latest) for member in members}) == 1,
        )

    def _is_settled(self, group: Group, members: list[int]) -> bool:
        """False asks for another trial. After a difference, a third one shows which variables a trial changes."""
        if len(self._trials) < 2:
            return False
        found, suspicion = self._compare(members), self._due.suspicion
        is_inexact = self._due.is_exact and not (found.repeats and (found.agree or not self._trusts_devices))
        if not (is_inexact or (suspicion and found.confirms(suspicion))):
            return True
        summary = self._variables.summarize()
        if len(self._trials) == 2:
            self._summary = summary
            return False
        everyone = group.exchange("variables", (self._summary, summary), tuple[Summaries, Summaries])
        changed = [path for each in everyone for path in find_differing(list(each))]
        if is_inexact:
            differing = list(find_differing([now for _, now in everyone]))
            self._refuse_exact_mode(found.repeats, found.has_same_inputs, differing if found.repeats else changed)
        if suspicion and not any(now[path].is_generator for _, now in everyone for path in changed if path in now):
            raise UsageError(unless_allowed(UNTRACKED, _confirmed(suspicion)))
        return True

    def _refuse_exact_mode(self, repeats: bool, has_same_inputs: bool, variables: list[str]) -> NoReturn:
        what = "another loss or gradient" if has_same_inputs else "other samples"
        causes = f"these variables: {self._variables.describe(variables)}. Or for " if variables else ""
        message = Message(
            "not-repeatable",
            "exact=True cannot hold: one micro-batch gave {what} {when}. Look for {causes}a generator that reknit does "
            "not seed, state that one micro-batch leaves for the next, or a use of the rank or the time",
            "Use the global generators, and change state after {inner_loop}",
            what=what,
            when="on different workers" if repeats else "when it was loaded and computed again",
            causes=causes,
        )
        raise UsageError(unless_allowed(UNTRACKED, message))

    def _convict(self, group: Group, odd: list[int], member: int) -> Verdict:
        everyone = dict(zip(group.members, group.exchange("odd", self._variables.summarize(), Summaries), strict=True))
        differing = find_differing([everyone[member], everyone[odd[0]]])
        has_same_inputs = self._trials[-1][member].inputs == self._trials[-1][odd[0]].inputs
        message = Message(
            "untracked-state",
            "the script has untracked state: worker {joiner} has joined, and in step {step} it {deed} than worker "
            "{member}. {causes}",
            TRACK_IT,
            joiner=odd[0],
            member=member,
            step=self._passes.step,
            deed="computes another loss or gradient for a micro-batch" if has_same_inputs else "loads other samples",
            causes=(
                f"These variables differ: {self._variables.describe(differing)}"
                if differing
                else "None of the script's variables differs, so look at files, libraries and uses of the rank"
            ),
        )
        return Verdict(
            generation=group.generation,
            step=self._passes.step,
            reason=self._wording(unless_allowed(UNTRACKED, message)),
            odd=tuple(odd),
            # A gather has already shared out what the joiner made of its samples.
            is_tainted=self._passes.has_used_the_model or (self._passes.is_open and not has_same_inputs),
            sound_after=self._passes.step - 1,
            is_untracked=True,
        )


def _lost_with_the_members(counters: str) -> Message:
    problem = "the script trains with the untracked {counters}, and the last worker that had the job's value is gone"
    return Message("untracked-state", problem, TRACK_IT, counters=counters)


def _confirmed(suspicion: Suspicion) -> Message:
    if suspicion.is_uneven:
        return Message(
            "differing-setting",
            "{name} differs between members, and so does what they load or compute for one micro-batch",
            "Change it alike on every member, and not under `if {is_lead}`",
            name=suspicion.name,
        )
    return Message(
        "written-attribute",
        "{inner_loop} keeps changing {name}, and a micro-batch gives another result when it is computed again. So the "
        "weights would depend on the members and their faults",
        "Change it after {inner_loop}, or put it in the batch",
        name=suspicion.name,
    )
